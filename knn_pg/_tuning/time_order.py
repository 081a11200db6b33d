"""Folds that train on the past and test on what follows."""

from collections.abc import Iterator

import numpy as np

from knn_pg.errors import InvalidInput


def chained(moments: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Cut as scikit-learn's TimeSeriesSplit cuts, but rows of one moment stay together."""
    ordered, step = np.sort(moments), max(len(moments) // (count + 1), 1)
    starts = np.unique(ordered[max(len(moments) - count * step, 0) :: step])
    starts = starts[starts > ordered[0]]
    if not len(starts):  # Nearly all rows are of the first moment.
        starts = ordered[ordered > ordered[0]][:1]
    if not len(starts):
        raise InvalidInput("Every row is of the same moment, so none has a past to be predicted from. Add later rows.")
    periods = np.searchsorted(starts, moments, "right")
    for period in range(1, len(starts) + 1):
        yield np.flatnonzero(periods < period), np.flatnonzero(periods == period)


def past_only(moments: np.ndarray, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """The training rows of a user's own fold, without those that are of one moment with the first that it tests."""
    first = moments[test].min()
    if (moments[train] > first).any():
        raise InvalidInput(
            "cv trains on rows that come after those it tests, and this model may know only the past."
            " Give a number of folds, or a TimeSeriesSplit."
        )
    return np.asarray(train[moments[train] < first])
