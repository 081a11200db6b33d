"""Conformal prediction intervals, wider where the neighbours disagree. Arrays are (rows, k)."""

import math
from dataclasses import dataclass

import numpy as np

from knn_pg._math.examples import Examples
from knn_pg._math.voting import regress
from knn_pg._recipe.recipe import Recipe, is_number
from knn_pg._tuning.folds import plan_folds, plan_internal_folds, sampled, scorable
from knn_pg._tuning.validation import Validation, Voting
from knn_pg.errors import InvalidInput

CALIBRATION_ROWS = 5000


@dataclass(frozen=True, eq=False)
class Calibration:
    floor: float  # Added to every spread: a few neighbours can agree by luck.
    errors: np.ndarray  # Ascending leave-one-out errors, each as a multiple of its spread plus the floor.

    def interval(self, values: np.ndarray, weights: np.ndarray, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        """The low and the high end for each query; NaN for one that has no neighbour."""
        multiple = self._multiple(coverage)
        prediction, spread = _prediction_and_spread(values, weights)
        reach = multiple * (spread + self.floor)
        return prediction - reach, prediction + reach

    def _multiple(self, coverage: float) -> float:
        if not is_number(coverage, 0, 1) or coverage in (0, 1):
            raise InvalidInput(f"coverage is {coverage!r}. Give a share between 0 and 1, such as 0.9.")
        # The new row counts as one more among the errors; that is what guarantees the coverage.
        rank = math.ceil((len(self.errors) + 1) * coverage - 1e-9)
        if rank > len(self.errors):
            raise InvalidInput(
                f"A coverage of {coverage} takes {math.ceil(coverage / (1 - coverage) - 1e-9):,} rows to "
                f"calibrate, and there are {len(self.errors):,}. Ask for less, or add rows."
            )
        return float(self.errors[max(rank, 1) - 1])


def calibrate(values: np.ndarray, weights: np.ndarray, actual: np.ndarray) -> Calibration:
    """From the targets and vote weights of some rows' neighbours, each row left out of its own."""
    voted = weights.any(axis=1)
    if not voted.any():
        raise InvalidInput("No row has a neighbour to calibrate an interval on. Add rows that have a target.")
    prediction, spread = _prediction_and_spread(values[voted], weights[voted])
    errors = np.abs(actual[voted] - prediction)
    floor = float(errors.mean()) / 2 or 1.0
    return Calibration(floor, np.sort(errors / (spread + floor)))


def calibrate_by_folds(recipe: Recipe, examples: Examples, k: int) -> list[Calibration]:
    """For each target, with shapes and voters that include neither a scored row nor its group."""
    examples = scorable(recipe, examples)
    if examples.clusters is None:
        plan = plan_folds(recipe, examples, "loo", 0, learning=True)
    else:
        plan = plan_internal_folds(recipe, examples)
    if recipe.before:  # The latest folds have the most training rows, as the model does.
        plan = plan._replace(folds=plan.folds[len(plan.folds) * 2 // 5 :])
    plan = sampled(plan, 0, CALIBRATION_ROWS)
    voting, calibrations = Voting.of(recipe), []
    blocks = list(Validation(examples, plan, [k], [voting]).blocks(recipe))
    for j, actual in enumerate(examples.targets.T):
        parts = ((*block.ballots(voting, k, j), actual[block.positions]) for block in blocks)
        calibrations.append(calibrate(*map(np.concatenate, zip(*parts, strict=True))))
    return calibrations


def _prediction_and_spread(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values = np.where(weights > 0, values, 0.0)
    with np.errstate(invalid="ignore"):
        prediction = regress(values, weights)
        return prediction, np.sqrt(regress(np.square(values - prediction[:, None]), weights))
