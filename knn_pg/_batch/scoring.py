"""Read the rows that a model is scored on, and score it."""

from numbers import Integral
from typing import Any

from knn_pg._batch import examples
from knn_pg._db.steps import Steps
from knn_pg._recipe.recipe import CalibrationParameters
from knn_pg._search.handle import Handle
from knn_pg._search.labels import check_task
from knn_pg._store.catalog import Stored
from knn_pg._tuning import evaluation, tuning
from knn_pg._tuning.choosing import recalibrate
from knn_pg.results import Evaluation, Tuning


def evaluate_model(handle: Handle, model: Stored, cv: Any, seed: int, groups: Any) -> Steps[Evaluation]:
    check_task(model.recipe, None, "evaluate")
    return evaluation.evaluate(*(yield from examples.read_for_evaluation(handle, model, groups)), cv=cv, seed=seed)


def tune_model(
    handle: Handle, model: Stored, options: dict[str, Any], groups: Any, apply: bool
) -> Steps[tuple[Tuning, CalibrationParameters | None]]:
    """Return the result and, with `apply`, the calibration of a calibrated model for the best parameters."""
    check_task(model.recipe, None, "tune")
    # A splitter may depend on the indices of the rows, or on their number.
    read = examples.sampled if isinstance(options["cv"], Integral | str) else examples.whole
    recipe, rows = yield from read(handle, model, (yield from examples.columns_of(model, groups)))
    result = tuning.tune(recipe, rows, **options)
    return result, recalibrate(tuning.applied(recipe, result.best_params), rows).calibration if apply else None
