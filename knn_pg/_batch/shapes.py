"""A model's shapes as users get them. Labels are stored as codes, so the table's rows name them."""

import numpy as np

from knn_pg._db.steps import Query, Steps
from knn_pg._math.additive import Additive, slots_among
from knn_pg._math.rows import codes_of
from knn_pg._recipe.recipe import Column, Recipe
from knn_pg._store import fit
from knn_pg._store.catalog import RowSql, Stored, row_sql
from knn_pg._store.contents import typed
from knn_pg.errors import InvalidInput, Option
from knn_pg.results import Output, Shape, Shapes


def shapes_of(model: Stored) -> Steps[Shapes]:
    recipe, stored = model.recipe, (yield from fit.load(model)).space.shapes
    if stored is None:
        raise InvalidInput(
            f'Model "{recipe.name}" has learned no shapes.',
            "Create it with {} or {}.",
            Option("scaling", "learned"),
            Option("adjust", True),
        )
    sql, features = (yield from row_sql(recipe)), {}
    for j, (feature, values) in enumerate(zip(recipe.by_kind, stored.values, strict=False)):
        if feature.kind == "number":
            at = stored.knots[j].astype(bool if feature.form == "bool" else float).tolist()
            kept = np.arange(values.shape[1])
        else:
            codes = stored.codes[j - len(stored.knots)]
            labels = yield from _labels(feature, sql, sql.features[j], codes)
            at, kept = list(labels.values()), np.array([*labels, len(codes)])
        effects = (values[1:, kept] * stored.units[:, None]).tolist()
        dates = feature.kind == "number" and feature.form in ("date", "timestamp")
        features[feature.name] = Shape(feature.kind, at, values[0, kept].tolist(), effects, dates)
    ranked = [list(features.items())[j] for j in np.argsort(-stored.spreads, kind="stable")]
    return Shapes(
        outputs=(yield from _outputs(recipe, sql, stored)),
        features={n: each for n, each in ranked if n in recipe.names},
    )


def _outputs(recipe: Recipe, sql: RowSql, stored: Additive) -> Steps[list[Output]]:
    if not stored.classes:
        return [Output(t.name, relative=each) for t, each in zip(recipe.targets, stored.relative.tolist(), strict=True)]
    outputs = []
    for j, (target, codes) in enumerate(zip(recipe.targets, stored.classes, strict=True)):
        order = np.argsort(codes)
        found = yield from _labels(target, sql, sql.targets[j], codes[order])
        labels = {int(order[slot]): label for slot, label in found.items()}
        intercepts = stored.intercepts[stored.outputs_of(j)].tolist()
        outputs += [Output(target.name, labels.get(i), labels.get(0), each) for i, each in enumerate(intercepts, 1)]
    return outputs


def _labels(column: Column, sql: RowSql, label: str, codes: np.ndarray) -> Steps[dict[int, object]]:
    """By their places among the ascending codes."""
    rows = yield Query(
        f"SELECT x FROM (SELECT DISTINCT {label} FROM {sql.rows} WHERE {sql.member}) labels (x)"
        " WHERE knn._code(x) = ANY ($1::bigint[]) ORDER BY x",
        (codes.tolist(),),
    )
    texts = [text for (text,) in rows]
    slots = slots_among(codes, codes_of(texts)).tolist()
    return {slot: text and typed(column, [text]).tolist()[0] for slot, text in zip(slots, texts, strict=True)}
