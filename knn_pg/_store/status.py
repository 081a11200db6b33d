"""How a model is doing: its recipe, and its row of knn.status."""

import json
from datetime import datetime
from typing import Any

from knn_pg._db.steps import Steps, value
from knn_pg._recipe.recipe import CompositeKey
from knn_pg._store import catalog
from knn_pg._store.catalog import Stored
from knn_pg.results import Status

_MEASURED = """
SELECT (to_jsonb(s.*) || jsonb_build_object('fitted_at', knn._text(fitted_at)))::text FROM knn.status s WHERE name = $1
"""
_SHOWN = (
    *("search", "reason", "rows", "skipped", "without_target", "pending", "drift"),
    *("measured_recall", "bytes", "fitted_at", "problem"),
)


def status(name: str) -> Steps[tuple[Stored, Status]]:
    model = yield from catalog.get(name)
    recipe, targets = model.recipe, [target.name for target in model.recipe.targets]
    if (found := (yield from value(_MEASURED, name))) is None:
        yield from model.check_rights()
        raise model.changed()
    measured: dict[str, Any] = {column: json.loads(found)[column] for column in _SHOWN}
    drift = measured["drift"] or {}
    measured["drift"] = {each.name: float(drift[each.name]) for each in recipe.features if each.name in drift}
    measured["fitted_at"] = measured["fitted_at"] and datetime.fromisoformat(measured["fitted_at"])
    measured["measured_recall"] = measured["measured_recall"] and float(measured["measured_recall"])
    features = dict(zip(recipe.names, recipe.features, strict=False))
    return model, Status(
        name=name,
        table=recipe.table,
        key=[part.name for part in recipe.key.parts] if isinstance(recipe.key, CompositeKey) else recipe.key.name,
        where=None if recipe.where is None else dict(recipe.where),
        features=recipe.names,
        location=[each.name for each in recipe.located] or None,
        target=targets if recipe.multi_output else next(iter(targets), None),
        scaling={name: each.scaling for name, each in features.items() if each.rules.scaled or each.scaling != "none"},
        adjust=recipe.adjust,
        before=next((column.name for column in recipe.before), None),
        chosen=list(recipe.chosen),
        left_out=dict(recipe.left_out),
        feature_weights={name: each.weight for name, each in features.items()},
        **{option: getattr(recipe, option) for option in ("task", "k", "metric", "p", "weights", "search_recall")},
        **measured,
    )
