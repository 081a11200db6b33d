"""Scores under scikit-learn's names and definitions. Each takes a scorecard and gives an array over k."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from knn_pg._math.examples import Examples
from knn_pg._recipe.recipe import check_choice
from knn_pg._tuning.scorecards import ClassScorecard, Detail, ValueScorecard


class Score(NamedTuple):
    of: Callable[[Any], np.ndarray]
    sign: int = 1  # Times this, higher is better.
    detail: Detail = Detail.WINNERS
    of_one_class: bool = False  # Where there are two.


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.maximum(bottom, 1)


#: From each class's hits, predictions and support.
PER_CLASS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    "precision": lambda hits, predicted, support: ratio(hits, predicted),
    "recall": lambda hits, predicted, support: ratio(hits, support),
    "f1": lambda hits, predicted, support: ratio(2 * hits, predicted + support),
}

#: How much each class counts in an average.
_AVERAGES: dict[str, Callable[[ClassScorecard], np.ndarray]] = {
    "": lambda card: _AVERAGES["_macro"](card) if card.positive is None else np.arange(card.classes) == card.positive,
    "_macro": lambda card: card.predicted + card.support > 0,
    "_weighted": lambda card: card.support,
}


def _mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (values * weights).sum(axis=-1) / weights.sum(axis=-1)


def _averaged(measure: str, average: str, card: ClassScorecard) -> np.ndarray:
    return _mean(PER_CLASS[measure](card.hits, card.predicted, card.support), _AVERAGES[average](card))


def _accuracy(card: ClassScorecard) -> np.ndarray:
    return card.hits.sum(axis=1) / card.support.sum()


def _balanced_accuracy(card: ClassScorecard) -> np.ndarray:
    return _mean(ratio(card.hits, card.support), card.support > 0)


def _auc(card: ClassScorecard, weighted: bool = False) -> np.ndarray:
    """Each class against the rest. NaN in a fold that holds one class."""
    return _mean(ratio(card.ordered, card.pairs), (card.pairs > 0) * (card.support if weighted else 1))


def _average_precision(card: ClassScorecard) -> np.ndarray:
    counted = card.support > 0 if card.positive is None else _AVERAGES[""](card) * (card.support > 0)
    return _mean(ratio(card.precisions, card.support), counted)


def _compute_brier_score(card: ClassScorecard) -> np.ndarray:
    return card.squared / card.support.sum() / (2 if card.classes == 2 else 1)


def _compute_log_loss(card: ClassScorecard) -> np.ndarray:
    return card.surprise / card.support.sum()


def _r2(card: ValueScorecard) -> np.ndarray:
    actual = card.actual
    if len(actual) < 2:
        return np.full(len(card.ks), np.nan)
    if actual.min() == actual.max():
        return (card.squared == 0).astype(float)
    # Rounded, so that answering the mean scores 0 and not 7e-16.
    return np.round(1 - card.squared / (actual.var() * len(actual)), 13) + 0.0


def _negated(error: Callable[[Any], np.ndarray], card: Any) -> np.ndarray:
    return -error(card)


_ERRORS: dict[tuple[str, str], Callable[[ValueScorecard], np.ndarray]] = {
    ("mae", "neg_mean_absolute_error"): lambda card: card.absolute / len(card.actual),
    ("rmse", "neg_root_mean_squared_error"): lambda card: np.sqrt(card.squared / len(card.actual)),
    ("mse", "neg_mean_squared_error"): lambda card: card.squared / len(card.actual),
    ("mape", "neg_mean_absolute_percentage_error"): lambda card: card.relative / len(card.actual),
}
_FOR_VALUES = {
    **{short: Score(error, sign=-1) for (short, _), error in _ERRORS.items()},
    "r2": Score(_r2),
    **{long: Score(partial(_negated, error)) for (_, long), error in _ERRORS.items()},
}
_FOR_CLASSES = {
    "accuracy": Score(_accuracy),
    "balanced_accuracy": Score(_balanced_accuracy),
    **dict.fromkeys(("auc", "roc_auc", "roc_auc_ovr"), Score(_auc, detail=Detail.RANKS)),
    "roc_auc_ovr_weighted": Score(partial(_auc, weighted=True), detail=Detail.RANKS),
    "average_precision": Score(_average_precision, detail=Detail.RANKS, of_one_class=True),
    "log_loss": Score(_compute_log_loss, sign=-1, detail=Detail.CHANCES),
    "brier_score": Score(_compute_brier_score, sign=-1, detail=Detail.CHANCES),
    "neg_log_loss": Score(partial(_negated, _compute_log_loss), detail=Detail.CHANCES),
    "neg_brier_score": Score(partial(_negated, _compute_brier_score), detail=Detail.CHANCES),
    **{
        name + average: Score(partial(_averaged, name, average), of_one_class=not average)
        for name in PER_CLASS
        for average in _AVERAGES
    },
    **{f"{name}_micro": Score(_accuracy) for name in PER_CLASS},
}


def default_scoring(examples: Examples) -> str:
    """Not accuracy, which would choose a k so large that a rare class never wins."""
    return "balanced_accuracy" if examples.classes else "mae"


def rarer_class(examples: Examples, target: int) -> int | None:
    """Of two classes the one with fewer rows, or else the larger label. None for any other number."""
    counts = np.bincount(examples.targets[:, target])
    present = np.flatnonzero(counts)[::-1]
    return int(present[counts[present].argmin()]) if len(present) == 2 else None


def positive_label(examples: Examples, target: int) -> Any:
    place = rarer_class(examples, target) if examples.classes else None
    return None if place is None else examples.classes[target].tolist()[place]


def score_named(name: str, examples: Examples) -> Score:
    scores = _FOR_CLASSES if examples.classes else _FOR_VALUES
    check_choice(f"{'classification' if examples.classes else 'regression'} score", name, scores)
    return scores[name]


def mean_of_known(scores: np.ndarray) -> np.ndarray:
    """Over the first axis, passing over scores that are undefined."""
    known = ~np.isnan(scores)
    return _mean(np.where(known, scores, 0).T, known.T).T


def mean_and_std(by_fold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = mean_of_known(by_fold)
    std = np.sqrt(mean_of_known(np.square(by_fold - mean)))
    return mean, std if len(by_fold) > 1 else np.full_like(std, np.nan)
