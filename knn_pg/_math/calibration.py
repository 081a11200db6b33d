"""Turn each class's fraction of the vote into a calibrated probability, as knn._calibrate does.

With n effective votes, a class that has the fraction f of them gets a probability proportional to
`(n * f + pseudocount + 1 / n ** 2) ** exponent`. That is monotonic in f, so the predicted class does not change.
The term 1 / n ** 2 is Laplace's rule for a single voter, whatever k the parameters were fitted for.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from knn_pg._math.voting import Results, Votes, count_effective_votes, tally_compactly
from knn_pg._recipe.recipe import CalibrationParameters

_UNIFORM_WEIGHT = 1e-6  # This much of the uniform distribution is mixed in, so that no probability rounds to 0 or 1.
_PSEUDOCOUNTS = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
_EXPONENTS = np.round(2 ** np.linspace(-1, 2.5, 29), 2).tolist()
_LOG_EXPONENT_PRIOR_DEVIATION = 0.5  # Without a prior, a few separable rows would select the largest exponent.


class VoteFractions(NamedTuple):
    """The vote on one target. Of many classes, only those of a query's voters have a column."""

    labels: np.ndarray  # (queries, columns): class indices. A column whose fraction is 0 may be padding.
    fractions: np.ndarray  # (queries, columns). NaN for a query without voters.
    effective_counts: np.ndarray  # (queries,)

    @classmethod
    def from_votes(cls, votes: Votes, class_count: int) -> VoteFractions:
        def tally(labels: np.ndarray, weights: np.ndarray, _: object) -> Results:
            labels, totals = tally_compactly(labels, weights, class_count)
            return labels, totals / totals.sum(axis=1, keepdims=True), count_effective_votes(weights)

        return cls(*votes.map(tally))

    def get_fractions(self, labels: np.ndarray) -> np.ndarray:
        """Return each query's fraction for its entry of `labels`."""
        return np.asarray((self.fractions * (self.labels == labels[:, None])).sum(axis=1))

    def to_dense(self, class_count: int) -> np.ndarray:
        """Return the fractions as (queries, classes)."""
        indices = self.labels + class_count * np.arange(len(self.labels))[:, None]
        dense = np.bincount(indices.ravel(), self.fractions.ravel(), len(self.labels) * class_count)
        return dense.reshape(-1, class_count)

    def calibrate(
        self, fractions: np.ndarray, class_counts: int | np.ndarray, parameters: CalibrationParameters
    ) -> np.ndarray:
        """Return the probabilities of classes that have `fractions`, which is (queries, any).

        `class_counts` is the number of classes that share the probability, for all queries or as (queries, 1).
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            counts = self.effective_counts[:, None]
            smoothing, exponent = parameters["pseudocount"] + 1 / np.square(counts), parameters["exponent"]
            has_votes = self.fractions > 0
            totals = np.sum((counts * self.fractions + smoothing) ** exponent, axis=1, keepdims=True, where=has_votes)
            totals += (class_counts - has_votes.sum(axis=1, keepdims=True)) * smoothing**exponent
            probabilities = (counts * fractions + smoothing) ** exponent / totals
            return np.asarray(probabilities + _UNIFORM_WEIGHT * (1 / np.asarray(class_counts) - probabilities))


class CalibrationSample(NamedTuple):
    """Held-out queries, each of which had a voter."""

    votes: VoteFractions
    true_fractions: np.ndarray  # (queries, 1): of each query's true class.
    class_count: int


def fit_calibration(samples: list[CalibrationSample]) -> CalibrationParameters:
    """Return the parameters of the grid that have the highest posterior probability."""

    def compute_loss(parameters: CalibrationParameters) -> float:
        log_likelihood = sum(
            np.log(votes.calibrate(fractions, count, parameters)).sum() for votes, fractions, count in samples
        )
        return float(np.square(np.log(parameters["exponent"]) / _LOG_EXPONENT_PRIOR_DEVIATION) / 2 - log_likelihood)

    grid = (CalibrationParameters(pseudocount=a, exponent=b) for a, b in product(_PSEUDOCOUNTS, _EXPONENTS))
    return min(grid, key=compute_loss)
