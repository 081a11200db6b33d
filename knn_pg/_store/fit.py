"""Store what was fitted on a model's rows, and read it back through the gate."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from knn_pg._db.steps import Query, Steps, row, value
from knn_pg._inputs.values import as_json, parser
from knn_pg._math.encoding import MOST_SLOTS, Encoding
from knn_pg._math.rows import Rows
from knn_pg._math.scaling import Space
from knn_pg._math.sketch import Sketcher
from knn_pg._recipe.recipe import Recipe
from knn_pg._store.catalog import Stored
from knn_pg._store.contents import Contents
from knn_pg._store.labels import spelled
from knn_pg.errors import InvalidInput


@dataclass(frozen=True, eq=False)
class Fit:
    recipe: Recipe  # With the class weights that the public recipe leaves out.
    space: Space
    encoding: Encoding
    class_weights: list[dict[str, float]] | None  # For each target, by the text of its labels.

    def scores(self, rows: Rows) -> np.ndarray | None:
        """What the votes are adjusted by, if they are."""
        return self.space.shapes.scores(rows) if self.space.shapes and self.recipe.adjust else None


def store(model: Stored, side: str, sketcher: Sketcher, rows: int) -> Steps[str]:
    """For the index of so many `rows` on that side. Returns the layout to publish."""
    recipe, encoding = model.recipe, sketcher.encoding
    sketching = {
        "vocabulary": [code for known in encoding.vocabularies for code in known.tolist()],
        "known": [len(known) for known in encoding.vocabularies],
        "spare": encoding.spares,
        "origin": sketcher.origin.tolist(),
        "lossless": bool(encoding.lossless),
        "half": sketcher.half,
        "rows": rows,
    }
    layout = yield from value(
        "SELECT knn._set_fit($1, $2::jsonb, $3, ($4::jsonb, $5::jsonb, $6::text[]::knn._vector[], $7::jsonb))::text",
        model.id,
        as_json(recipe.to_json()),
        side,
        as_json(encoding.space.to_json()) if rows or recipe.pinned or not recipe.needs_rows else None,
        as_json(sketching),
        None if sketcher.basis is None else [as_json(axis) for axis in sketcher.basis.tolist()],
        (yield from _pinned(recipe))[1] if recipe.pinned else (yield from class_weights(recipe)),
    )
    yield Query(f"UPDATE {model.named('state')} SET row_count = $1 WHERE one", (rows,))
    return str(layout)


def pinned_space(recipe: Recipe) -> Steps[Space | None]:
    """That of an exported model, which a refresh keeps."""
    return Space.from_json(recipe, json.loads((yield from _pinned(recipe))[0])) if recipe.pinned else None


def _pinned(recipe: Recipe) -> Steps[tuple[str, str | None]]:
    query = "SELECT scaling::text, class_weights::text FROM knn._pinned_fit(knn._model($1), $2::jsonb)"
    return tuple((yield from row(query, recipe.name, as_json(recipe.to_json()))))


def load(model: Stored) -> Steps[Fit]:
    """As much of it as the caller may see."""
    found = yield from row(
        "SELECT version, scaling::text, class_weights::text, (sketching - 'origin')::text,"
        f" scaling IS NOT NULL OR knn._refuse($1, NULL, NULL, NULL) FROM {model.named('gate')}",
        model.recipe.name,
    )
    model.check_current(found)
    scaling, weights, sketching = (json.loads(each or "null") for each in found[1:4])
    recipe = model.recipe
    if recipe.class_weight == "balanced" and weights is None:
        weights = json.loads((yield from _balanced(recipe)))
    weights = weights and [each or {} for each in weights]
    recipe = with_class_weights(recipe, weights)
    space = Space.from_json(recipe, scaling)
    return Fit(recipe, space, _encoding(space, sketching), weights)


def with_class_weights(recipe: Recipe, weights: list[dict[str, float]] | None) -> Recipe:
    if not weights or recipe.class_weight == "balanced":
        return recipe
    pairs = zip(recipe.targets, weights, strict=True)
    return replace(recipe, class_weight={parser(t)(label): w for t, each in pairs for label, w in each.items()})


def _encoding(space: Space, stored: dict[str, Any] | None) -> Encoding:
    count = sum(feature.slotted for feature in space.recipe.features)
    stored = stored or {"vocabulary": [], "known": [0] * count, "spare": [MOST_SLOTS] * count}
    vocabularies = np.split(np.array(stored["vocabulary"], np.int64), np.cumsum(stored["known"], dtype=int))
    return Encoding(space, tuple(vocabularies[:count]), tuple(stored["spare"]), lossless=False)


def class_weights(recipe: Recipe) -> Steps[str | None]:
    """As they are stored."""
    given = recipe.class_weight
    if given is None:
        return None
    if isinstance(given, str):
        return (yield from _balanced(recipe))
    weights = []
    for target in recipe.targets:
        labels = yield from spelled(target, list(given))
        weights.append(dict(zip(labels, map(float, given.values()), strict=True)))
    return as_json(weights)


def _balanced(recipe: Recipe) -> Steps[str]:
    return str((yield from value("SELECT knn._balanced($1::jsonb)::text", as_json(recipe.to_json()))))


def check_class_weights(recipe: Recipe, contents: Contents) -> Steps[None]:
    """A label that no row has is most likely misspelled."""
    if not isinstance(recipe.class_weight, dict) or not len(contents.keys):
        return
    unknown = set(recipe.class_weight)
    for target, labels in zip(recipe.targets, contents.targets.labels, strict=True):
        texts = yield from spelled(target, list(recipe.class_weight))
        unknown -= {label for label, text in zip(recipe.class_weight, texts, strict=True) if text in labels}
    if unknown:
        known = ", ".join(contents.targets.labels[0][:20])
        raise InvalidInput(f"class_weight names {unknown.pop()!r}, which no row has. The labels are: {known}.")
