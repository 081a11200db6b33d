"""Votes for many values of k in one pass, for weightings in which a neighbor's weight does not depend on k.

Each function yields one result for each k in `ks`, which is ascending. Arrays are (queries, neighbors), nearest first.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from knn_pg._math.found import Found
from knn_pg._math.voting import EQUAL_TOTALS, pick_winners

_MAX_DENSE_CLASSES = 16


class Entries(NamedTuple):
    """Amounts to add up by query and label. Each comes from a run of tied neighbors, ranked from `start` to `end`."""

    queries: np.ndarray
    labels: np.ndarray
    amounts: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


def iter_means(values: np.ndarray, weights: np.ndarray, ks: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the weighted mean of the first k values, regardless of ties."""
    total, weight = np.zeros((2, len(values)))
    for start, k in zip([0, *ks], ks, strict=False):
        total += np.einsum("ij,ij->j", values.T[start:k], weights.T[start:k])
        weight += weights.T[start:k].sum(axis=0)
        with np.errstate(invalid="ignore"):
            means = total / weight
        yield means


def iter_tallies(
    labels: np.ndarray, weights: np.ndarray, class_count: int, ks: Sequence[int]
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the winners, the labels and their totals among the first k, regardless of ties. The totals are reused."""
    query_count, width = labels.shape
    offsets = np.arange(query_count) * class_count
    if class_count <= max(width, _MAX_DENSE_CLASSES):
        bins, bin_labels = labels.T + offsets, np.tile(np.arange(class_count), (query_count, 1))
    else:  # Each query gets bins only for its neighbors' classes.
        bin_labels = np.sort(labels, axis=1)
        bins = np.searchsorted((bin_labels + offsets[:, None]).ravel(), labels.T + offsets)
    totals = np.bincount(bins[: ks[0]].ravel(), weights.T[: ks[0]].ravel(), bin_labels.size)
    winners = pick_winners(np.arange(bin_labels.size).reshape(bin_labels.shape), totals.reshape(bin_labels.shape))
    largest = totals[winners]
    for start, k in zip([ks[0], *ks], ks, strict=False):
        # Totals only grow, so only the class that just got a vote can take the lead.
        for bin, weight in zip(bins[start:k], weights.T[start:k], strict=True):
            totals[bin] = total = totals[bin] + weight
            # It is rare for another class to come near the lead, so only those queries are compared in full.
            queries = np.flatnonzero((total >= largest * EQUAL_TOTALS) & (bin != winners))
            takes_lead = (bin[queries] < winners[queries]) | (total[queries] * EQUAL_TOTALS > largest[queries])
            winners[queries[takes_lead]] = bin[queries[takes_lead]]
            np.maximum(largest, total, out=largest)
        yield bin_labels.take(winners), bin_labels, totals.reshape(bin_labels.shape)


def find_runs(found: Found) -> tuple[np.ndarray, np.ndarray]:
    """For each neighbor, the ranks at which its run of equal distances starts and ends."""
    width = found.distances.shape[1]
    ranks, is_start = np.arange(width, dtype=np.int16), np.ones((len(found.distances), width + 1), bool)
    is_start[:, 1:-1] = (found.distances[:, 1:] != found.distances[:, :-1]) | (found.positions[:, 1:] < 0)
    starts = np.maximum.accumulate(is_start[:, :-1] * ranks, axis=1)
    ends = np.minimum.accumulate(np.where(is_start[:, 1:], ranks + 1, np.int16(width))[:, ::-1], axis=1)[:, ::-1]
    return starts, ends


def iter_shared_tallies(
    entries: Entries, starts: np.ndarray, ends: np.ndarray, class_count: int, ks: Sequence[int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the labels and their totals, with the run that holds the k-th neighbor sharing the remaining votes.

    Within a run, the totals are linear in k between those before the run and those after it. They are scaled by the
    run's length, as in `voting.Voters`.
    """
    query_count = len(starts)
    bins = entries.queries * class_count + entries.labels
    if class_count <= _MAX_DENSE_CLASSES:
        bin_labels = np.tile(np.arange(class_count), (query_count, 1))
    else:
        used, bins = np.unique(bins, return_inverse=True)
        queries = used // class_count
        columns = np.arange(len(used)) - np.searchsorted(queries, queries)
        bin_labels = np.zeros((query_count, columns.max() + 1), np.int64)
        bin_labels[queries, columns] = used % class_count
        bins = (queries * bin_labels.shape[1] + columns)[bins]
    before, after = (
        _accumulate(bins, entries.amounts, ranks, bin_labels.shape, ks) for ranks in (entries.ends, entries.starts)
    )
    for k, totals_before, totals_after in zip(ks, before, after, strict=True):
        yield bin_labels, totals_before * (ends[:, k - 1 : k] - k) + totals_after * (k - starts[:, k - 1 : k])


def _accumulate(
    bins: np.ndarray, amounts: np.ndarray, ranks: np.ndarray, shape: tuple[int, ...], ks: Sequence[int]
) -> Iterator[np.ndarray]:
    """Yield the totals of the amounts whose rank is below k."""
    order = np.argsort(ranks, kind="stable")
    bins, amounts, totals = bins[order], amounts[order], np.zeros(shape)
    bounds = np.searchsorted(ranks[order], np.array(ks, ranks.dtype)).tolist()
    for start, end in zip([0, *bounds], bounds, strict=False):
        np.add.at(totals.reshape(-1), bins[start:end], amounts[start:end])
        yield totals
