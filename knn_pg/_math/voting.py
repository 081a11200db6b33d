"""From neighbors to a prediction. Arrays are (queries, voters), nearest first.

The functions vote as scikit-learn does. `Voters` and `Votes` apply them with ties shared.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from knn_pg._math.found import Found
from knn_pg._math.ties import Ties
from knn_pg._recipe.weightings import WEIGHTS

EQUAL_TOTALS = 1 - 1e-11  # A class total within this factor of the largest differs from it only by rounding.
_MAX_DENSE_CLASSES = 64

Results = tuple[np.ndarray, ...]  # Each array has one row for each query.


class VoterBlock(NamedTuple):
    queries: slice | np.ndarray  # Indices into the batch.
    positions: np.ndarray  # Padded with -1.
    weights: np.ndarray  # 0 for the padding.


class Voters:
    """The rows that vote on each query of a batch, and their weights.

    If t rows tie for the last r of the k votes, each gets r / t of a vote. All the query's weights are scaled by t, so
    that uniform votes stay integers and equal class totals stay exactly equal.
    """

    def __init__(self, found: Found, weighting: str, ties: Sequence[Ties] = ()) -> None:
        """`found` has k columns, and those beyond them that `weighting` needs. Ties at other distances are ignored."""
        self.k, self._found, self._ties = found.positions.shape[1] - WEIGHTS[weighting].beyond, found, ties
        weights = vote_weights(found, weighting)
        self.first_k = VoterBlock(slice(None), found.positions[:, : self.k], weights[:, : self.k])

    def map(self, compute: Callable[[VoterBlock], Results]) -> Results:
        """Return the results of `compute` for every query. It gets `first_k`, and then the tied queries in blocks.

        Of several identical queries it may get just one.
        """
        results = compute(self.first_k)
        for ties in self._ties:
            is_shared = self._found.distances[ties.representatives, self.k - 1] == ties.distances
            is_shared &= self.first_k.weights[ties.representatives, -1] > 0
            if not is_shared.any():
                continue
            results = tuple(map(np.array, results))  # `compute` may have returned views of its input.
            for block in self._iter_tied_blocks(ties, np.flatnonzero(is_shared)):
                results = overwrite_rows(results, block.queries, compute(block))
            selected = is_shared[ties.cases]
            for result in results:
                result[ties.queries[selected]] = result[ties.representatives[ties.cases[selected]]]
        return results

    def count_effective_votes(self) -> np.ndarray:
        """For each query, the effective sample size of its weights. It is k for k equal votes, and 0 for none."""
        return self.map(lambda block: (count_effective_votes(block.weights),))[0]

    def _iter_tied_blocks(self, ties: Ties, cases: np.ndarray) -> Iterator[VoterBlock]:
        for block_cases, tied_positions in ties.iter_voters(cases, self.k):
            queries, is_voter = ties.representatives[block_cases], tied_positions >= 0
            is_nearer = self._found.distances[queries, : self.k] < ties.distances[block_cases, None]
            weights = self.first_k.weights[queries]
            nearer_weights = weights * is_nearer * np.count_nonzero(is_voter, axis=1, keepdims=True)
            tied_weights = weights[:, -1:] * (self.k - np.count_nonzero(is_nearer, axis=1, keepdims=True)) * is_voter
            positions = np.hstack([np.where(is_nearer, self.first_k.positions[queries], -1), tied_positions])
            yield VoterBlock(queries, positions, np.hstack([nearer_weights, tied_weights]))


class Votes:
    """The votes on one target. A query without voters gets NaN, or an arbitrary class."""

    def __init__(self, voters: Voters, cast: Callable[[VoterBlock], tuple[np.ndarray, np.ndarray]]) -> None:
        """`cast` returns a block's values or class numbers, and its final weights."""
        self.voters, self._cast = voters, cast

    def map(self, compute: Callable[[np.ndarray, np.ndarray, slice | np.ndarray], Results]) -> Results:
        """As `Voters.map`, for a function of the targets, the weights and the query indices."""

        def compute_block(block: VoterBlock) -> Results:
            targets, weights = self._first_k if block is self.voters.first_k else self._cast(block)
            with np.errstate(invalid="ignore"):
                return compute(targets, weights, block.queries)

        return self.voters.map(compute_block)

    def compute_means(self) -> np.ndarray:
        return self.map(lambda values, weights, _: (regress(values, weights),))[0]

    def find_winners(self, class_count: int) -> np.ndarray:
        return self.map(lambda labels, weights, _: (pick_winners(*tally_compactly(labels, weights, class_count)),))[0]

    def summarize(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (queries, 2) values and weights with the mean and the variance of the votes, however many tie."""

        def compute_moments(values: np.ndarray, weights: np.ndarray, _: object) -> Results:
            values = np.where(weights > 0, values, 0.0)
            means = regress(values, weights)
            return means, np.sqrt(regress(np.square(values - means[:, None]), weights)), weights.any(axis=1)

        means, deviations, has_voters = self.map(compute_moments)
        return np.column_stack([means - deviations, means + deviations]), np.outer(has_voters, [1.0, 1.0])

    @cached_property
    def _first_k(self) -> tuple[np.ndarray, np.ndarray]:
        return self._cast(self.voters.first_k)


def overwrite_rows(results: Results, queries: slice | np.ndarray, replacements: Results) -> Results:
    """Replace the rows at `queries`, in place where possible. Of two widths, the smaller is padded with zeros."""
    updated = []
    for result, replacement in zip(results, replacements, strict=True):
        if result.shape[1:] != replacement.shape[1:]:
            width = max(result.shape[1], replacement.shape[1])
            result, replacement = (_pad_columns(array, width) for array in (result, replacement))
        result[queries] = replacement
        updated.append(result)
    return tuple(updated)


def _pad_columns(array: np.ndarray, width: int) -> np.ndarray:
    return array if array.shape[1] == width else np.pad(array, ((0, 0), (0, width - array.shape[1])))


def count_effective_votes(weights: np.ndarray) -> np.ndarray:
    """Kish's effective sample size, as knn._effective_vote_count computes it."""
    return np.asarray(np.square(weights.sum(axis=1)) / np.maximum(np.einsum("ij,ij->i", weights, weights), 1e-300))


def vote_weights(found: Found, weights: str) -> np.ndarray:
    return WEIGHTS[weights].weigh(found.distances, found.positions >= 0)


def balanced_weights(counts: np.ndarray) -> np.ndarray:
    """For each class, from how many rows it has."""
    return counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1))


def tally(labels: np.ndarray, weights: np.ndarray, classes: int) -> np.ndarray:
    """The votes for each class, added up nearest first: (queries, classes). Labels are class numbers."""
    slots = labels + np.arange(0, len(labels) * classes, classes)[:, None]
    return np.bincount(slots.ravel(), weights.ravel(), len(labels) * classes).reshape(-1, classes)


def probabilities(labels: np.ndarray, weights: np.ndarray, classes: int) -> np.ndarray:
    votes = tally(labels, weights, classes)
    return votes / votes.sum(axis=1, keepdims=True)


def tally_compactly(labels: np.ndarray, weights: np.ndarray, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's classes, ascending, and their totals. Of many classes, only its voters' get a column."""
    if class_count <= max(labels.shape[1], _MAX_DENSE_CLASSES):
        return np.broadcast_to(np.arange(class_count), (len(labels), class_count)), tally(labels, weights, class_count)
    order = np.argsort(labels, axis=1, kind="stable")
    labels, weights = np.take_along_axis(labels, order, 1), np.take_along_axis(weights, order, 1)
    columns = np.cumsum(np.diff(labels, axis=1, prepend=labels[:, :1]) != 0, axis=1)
    classes = np.zeros((len(labels), columns.max(initial=0) + 1), labels.dtype)
    np.put_along_axis(classes, columns, labels, 1)
    return classes, tally(columns, weights, classes.shape[1])


def pick_winners(classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """From the result of `tally_compactly`. Of equal totals, the smallest class wins."""
    queries = np.arange(len(classes))
    threshold = totals[queries, totals.argmax(axis=1)] * EQUAL_TOTALS
    return np.asarray(classes[queries, (totals >= threshold[:, None]).argmax(axis=1)])


def classify(labels: np.ndarray, weights: np.ndarray, classes: int) -> np.ndarray:
    """The winning class of each query. A tie goes to the smallest."""
    if classes <= 8 * labels.shape[1]:
        return tally(labels, weights, classes).argmax(axis=1)
    labels, totals = tally_compactly(labels, weights, classes)
    return np.asarray(labels[np.arange(len(labels)), totals.argmax(axis=1)])


def regress(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Added up nearest first, so that SQL gets the same last digit."""
    return np.cumsum(values * weights, axis=1)[:, -1] / np.cumsum(weights, axis=1)[:, -1]
