"""exist_ok: create a model only if that very one is not there."""

import json
from collections.abc import Callable
from dataclasses import replace

from knn_pg._db.steps import Steps, atomic, guarded, value
from knn_pg._inputs.values import as_json
from knn_pg._recipe.recipe import Recipe
from knn_pg._store import catalog
from knn_pg._store.catalog import Stored
from knn_pg.errors import AlreadyExists, ModelChanged, Option

Resolver = Callable[[Recipe], Steps[Recipe]]
# How a model came about, which has no bearing on its answers.
_HISTORY = (
    "learned",
    "chosen",
    "scoring",
    "automatic",
    "pinned",
    "left_out",
    "where_columns",
    "restricted_auto",
    "calibration",
)
_CALLED = {"targets": "target", "multi_output": "target"}


def find_or_create(
    name: str, resolve: Resolver, create: Callable[[bool], Steps[Stored]], replacing: bool
) -> Steps[Stored]:
    """`create` is told whether to replace."""
    stored, differences = yield from _compare(name, resolve)
    if stored and not differences and stored.version is not None:
        return stored
    if not differences or replacing:
        try:  # A model that is broken, or was restored without its data, is built again.
            return (yield from guarded(create(replacing or (stored is not None and not stored.recipe.pinned))))
        except AlreadyExists, ModelChanged:
            stored, differences = yield from _compare(name, resolve)  # Another process may have got there first.
            if stored and not differences and stored.version is not None:
                return stored
            if not differences or replacing:
                raise
    raise AlreadyExists(
        f'Model "{name}" already exists, and differs in {", ".join(differences)}.',
        "Pass {}, or choose another name.",
        Option("replace", True),
    )


def _compare(name: str, resolve: Resolver) -> Steps[tuple[Stored | None, list[str]]]:
    """The model of that name if it has its table, and the options in which it is not the one asked for.

    It has no version unless it can answer.
    """
    stored = (yield from catalog.find(name)) if isinstance(name, str) and "\0" not in name else None
    if not stored or not (
        yield from value("SELECT knn._is_attached(recipe, id) FROM knn._catalog WHERE id = $1", stored.id)
    ):
        return None, []
    if (yield from value("SELECT knn._is_broken(c) FROM knn._catalog c WHERE id = $1", stored.id)):
        stored = replace(stored, version=None)
    asked = yield from atomic(resolve(stored.recipe))
    ours, theirs = (_settings(each) for each in (_settled(asked, stored.recipe), stored.recipe))
    differences = [_CALLED.get(option, option) for option in ours if ours[option] != theirs[option]]
    if not differences and isinstance(asked.class_weight, dict) and stored.version is not None:
        from knn_pg._store.fit import class_weights

        same = f"SELECT class_weights = $1::jsonb FROM {stored.named('gate')}"
        differences += [] if (yield from value(same, (yield from class_weights(asked)))) else ["class_weight"]
    if "features" in differences:  # Their settings then differ as a matter of course.
        differences = [each for each in differences if each not in ("scaling", "feature_weights")]
    left_open = _left_open(asked)
    differences += sorted(left_open - _left_open(stored.recipe))
    differences += ["scoring"] if left_open and asked.scoring != stored.recipe.scoring else []
    return stored, list(dict.fromkeys(differences))


def _left_open(recipe: Recipe) -> set[str]:
    """The options that cross-validation settles."""
    return {*recipe.chosen, *recipe.automatic} - {"features", "task"}


def _settled(asked: Recipe, stored: Recipe) -> Recipe:
    """With what was chosen for the stored recipe, wherever this one leaves the choice open."""
    left_open = _left_open(asked)
    settled = replace(asked, **{each: getattr(stored, each) for each in left_open - {"scaling", "feature_weights"}})
    parts = [part for option, part in (("scaling", "scaling"), ("feature_weights", "weight")) if option in left_open]
    others = {feature.name: feature for feature in stored.features}
    features = (
        replace(feature, **{part: getattr(others.get(feature.name, feature), part) for part in parts})
        for feature in asked.features
    )
    return replace(settled, features=tuple(features))


def _settings(recipe: Recipe) -> dict[str, object]:
    """By the names of the options, and as JSON would keep them."""
    settings = {name: each for name, each in json.loads(as_json(recipe.to_json())).items() if name not in _HISTORY}
    features = recipe.features
    return settings | {
        "missing": recipe.imputes,
        "groups": sorted(column.name for column in recipe.groups),
        "shared_fit": recipe.shared_fit,
        "features": [(each.name, each.kind, each.dims) for each in features],
        "scaling": [each.pin or each.scaling for each in features],
        "feature_weights": [each.weight for each in features],
    }
