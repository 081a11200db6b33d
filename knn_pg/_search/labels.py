"""What a model predicts: its task, and the labels that its rows have."""

import json
import time
from typing import Any

from knn_pg._db.steps import Query, Steps, value
from knn_pg._recipe.recipe import TASKS, Recipe, check_choice
from knn_pg._search.handle import Handle
from knn_pg._store.catalog import Stored, row_sql
from knn_pg._store.labels import in_order, spelled
from knn_pg._store.versions import version_of
from knn_pg.errors import InvalidInput, NotFound, Option

type Classes = tuple[list[str], ...]  # For each target, its labels in ascending order.


def check_task(recipe: Recipe, task: str | None, method: str) -> None:
    if recipe.task is None:
        raise InvalidInput(
            f'Model "{recipe.name}" has no target, which {method} needs.', "Create it with {}.", Option("target")
        )
    check_choice("task", recipe.task, TASKS)
    if task not in (None, recipe.task):
        raise InvalidInput(f'Model "{recipe.name}" is for {recipe.task}, and {method} is for {task}. Use predict.')


def classes(handle: Handle, model: Stored) -> Steps[tuple[list[str], ...]]:
    """For each target, the labels of the rows that can vote."""
    recipe, version = model.recipe, (yield from version_of(model))
    seen, known = handle.classes
    if version is None or version != seen:
        started = time.perf_counter()
        labels = yield from _read_labels(model)
        handle.classes = _, known = version, tuple(map(in_order, recipe.targets, labels, strict=True))
        handle.seconds_in_sql += time.perf_counter() - started
    return tuple(known)


def get_calibrated_classes(model: Stored, read_classes: Steps[Classes]) -> Steps[Classes]:
    """Return the classes that share the probability, or () for a model without calibration."""
    return (yield from read_classes) if model.recipe.calibration else ()


def _read_labels(model: Stored) -> Steps[list[set[str]]]:
    if model.recipe.calibration:
        labels_json = yield from value(f"SELECT {model.named('list_classes')}()::text")
        return list(map(set, json.loads(labels_json))) if labels_json else [set() for _ in model.recipe.targets]
    sql, labels = (yield from row_sql(model.recipe)), []
    for label_sql in sql.targets:
        rows = yield Query(f"SELECT {label_sql} FROM {sql.rows} WHERE {sql.usable} AND {sql.votes} GROUP BY 1")
        labels.append({label for (label,) in rows})
    return labels


def known_spellings(model: Stored, label: Any, known: tuple[list[str], ...]) -> Steps[list[str]]:
    """For each target. A label that no row has is most likely misspelled."""
    spellings = []
    for target in model.recipe.targets:
        spellings += yield from spelled(target, [label], "probability_of")
    if not any(each in labels for each, labels in zip(spellings, known, strict=True)):
        raise NotFound(f"No row has the label {label!r}. The labels are: {', '.join(known[0][:20])}.")
    return spellings
