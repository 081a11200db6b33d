"""The rows that tie with a query's k-th neighbor, when there are more of them than votes left."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from knn_pg._math import disk
from knn_pg._math.found import Found
from knn_pg._math.rows import codes_of
from knn_pg._recipe.weightings import WEIGHTS

MAX_TIED_VOTERS = 1000  # Of more tied rows, those with the smallest key hashes vote.
_MODULUS, _MULTIPLIER, _INCREMENT = 2147483647, 1327217885, 1013904223
_BLOCK_VALUES = 1 << 17  # Keeps the temporary arrays of a block in the CPU cache.

# Takes ascending positions, and returns the indices that sort those rows by key hash and then by key.
RowSorter = Callable[[np.ndarray], np.ndarray]


class KeyHasher:
    """Computes knn._tie_hash of a table's keys. Text keys are hashed on demand, once, and to 64 bits."""

    def __init__(self, keys: np.ndarray) -> None:
        self._keys = keys

    def hash_keys(self, positions: np.ndarray) -> np.ndarray:
        if self._keys.dtype != object:
            return _hash_integers(disk.take(self._keys, positions))
        missing = positions[self._hashes[positions] == 0]
        self._hashes[missing] = codes_of(self._keys[missing]).view(np.uint64)
        return np.asarray(self._hashes[positions])

    def sort_rows(self, positions: np.ndarray) -> np.ndarray:
        """A `RowSorter` for rows that are stored in key order."""
        return np.argsort(self.hash_keys(positions), kind="stable")

    @cached_property
    def _hashes(self) -> np.ndarray:
        return np.zeros(len(self._keys), np.uint64)


def _hash_integers(values: np.ndarray) -> np.ndarray:
    remainders = np.fmod(values.astype(np.int64), _MODULUS)  # Signed, like SQL's %.
    return np.asarray(np.abs(np.fmod(remainders * _MULTIPLIER, _MODULUS) * (remainders + _INCREMENT)) % _MODULUS)


class Ties(NamedTuple):
    """The tied rows of some queries in a batch.

    Queries that have the same voters form one *case*, whose vote is computed once. Cases that differ only in their
    nearer rows, their excluded row or their time share one *list* of tied rows. The voters of a case are the first
    `MAX_TIED_VOTERS` rows of its list that it neither excludes nor precedes.
    """

    queries: np.ndarray  # The indices of the tied queries.
    cases: np.ndarray  # The case of each of those.
    # For each case:
    representatives: np.ndarray  # One of its queries.
    distances: np.ndarray
    starts: np.ndarray  # Its list is positions[start : start + length].
    lengths: np.ndarray
    excluded: np.ndarray  # The position of the query's own row, or -1.
    times: np.ndarray  # Under `before`, the rank of the query's time in the batch. Otherwise 0.
    # For each list entry:
    positions: np.ndarray  # Within a list, sorted by key hash and then by key.
    min_times: np.ndarray  # The smallest of `times` for which the row is early enough.

    @classmethod
    def from_lists(cls, queries: np.ndarray, distances: np.ndarray, lengths: np.ndarray, positions: np.ndarray) -> Ties:
        """With one case and one list for each query. The lists follow each other in `positions`."""
        zeros, min_times = np.zeros(len(queries), np.int32), np.zeros(len(positions), np.int32)
        starts = np.cumsum(lengths) - lengths
        return cls(
            queries,
            np.arange(len(queries)),
            queries,
            distances,
            starts,
            lengths,
            zeros - 1,
            zeros,
            positions,
            min_times,
        )

    @classmethod
    def from_neighbors(cls, found: Found, k: int, queries: np.ndarray, sort_rows: RowSorter) -> Ties:
        """For `queries` whose rows at the k-th distance are all in `found`."""
        distances, positions = found.distances[queries], found.positions[queries]
        is_tied = (distances == distances[:, k - 1 : k]) & (positions >= 0)
        lists, positions = sort_lists(np.nonzero(is_tied)[0], positions[is_tied], sort_rows)
        return cls.from_lists(queries, distances[:, k - 1], np.bincount(lists, minlength=len(queries)), positions)

    @classmethod
    def concatenate(cls, parts: Sequence[tuple[int, Ties]]) -> Ties:
        """Each part comes with the index of its batch's first query in the joined batch."""
        shifted, case_count, entry_count = [], 0, 0
        for offset, part in parts:
            queries, representatives = part.queries + offset, part.representatives + offset
            cases, starts = part.cases + case_count, part.starts + entry_count
            shifted.append(part._replace(queries=queries, representatives=representatives, cases=cases, starts=starts))
            case_count, entry_count = case_count + len(part.starts), entry_count + len(part.positions)
        return cls(*map(np.concatenate, zip(*shifted, strict=True)))

    def iter_voters(self, cases: np.ndarray, extra_width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of `cases`, each with the positions of its tied voters as (cases, width), padded with -1.

        The width depends only on a case's own voter count, so that its sums round alike in any batch. Blocks are
        sized for a caller that adds `extra_width` columns.
        """
        padding = (0, int(_round_up(self.lengths.max(initial=1))))
        positions, min_times = np.pad(self.positions, padding), np.pad(self.min_times, padding)
        has_times = min_times.any()
        for list_width, indices in _split_by_width(self.lengths[cases], extra_width):
            block = cases[indices]
            listed = sliding_window_view(positions, list_width)[self.starts[block]]
            is_voter = np.arange(list_width, dtype=np.int32) < self.lengths[block, None].astype(np.int32)
            is_voter &= listed != self.excluded[block, None]
            if has_times:
                is_voter &= sliding_window_view(min_times, list_width)[self.starts[block]] <= self.times[block, None]
            counts = np.count_nonzero(is_voter, axis=1)
            compacted = np.full(listed.shape, -1, np.int32)
            compacted[np.arange(list_width, dtype=np.int32) < counts[:, None].astype(np.int32)] = listed[is_voter]
            compacted[:, MAX_TIED_VOTERS:] = -1
            for width, rows in _split_by_width(np.minimum(counts, MAX_TIED_VOTERS), extra_width):
                yield block[rows], compacted[rows, :width]


def find_tied_queries(found: Found, k: int, weightings: Sequence[str] = ()) -> np.ndarray:
    """The indices of the queries whose (k + 1)-th neighbor ties with the k-th.

    With `weightings`, only those for which one of them gives the k-th a vote.
    """
    queries = np.flatnonzero(found.distances[:, k - 1] == found.distances[:, k])
    queries = queries[found.positions[queries, k] >= 0]
    has_vote = np.full(len(queries), not weightings)
    for weighting in (WEIGHTS[name] for name in weightings if len(queries)):
        distances = found.distances[queries, : k + weighting.beyond]
        has_vote |= weighting.weigh(distances, np.ones(distances.shape, bool))[:, k - 1] > 0
    return np.asarray(queries[has_vote])


def from_ranked_rows(shape: tuple[int, int], *columns: Sequence[float]) -> tuple[Found, Ties | None]:
    """Arrange the rows that SQL searches returned, ordered by query and rank. Positions index those rows.

    `columns` are each row's query index, rank from 0, distance, and whether it shares a vote.
    """
    queries, ranks, distances, is_tied = (
        np.array(column, dtype) for column, dtype in zip(columns, ("i8", "i8", "f8", "?"), strict=True)
    )
    found, listed = Found(np.full(shape, np.inf), np.full(shape, -1)), np.flatnonzero(ranks < shape[1])
    found.distances[queries[listed], ranks[listed]] = distances[listed]
    found.positions[queries[listed], ranks[listed]] = listed
    if not is_tied.any():
        return found, None
    positions = np.flatnonzero(is_tied)
    tied_queries, starts, lengths = np.unique(queries[positions], return_index=True, return_counts=True)
    # If k is very large, the sample does not fill the row.
    indices, ranks = np.nonzero(found.positions[tied_queries] < 0)
    found.distances[tied_queries[indices], ranks] = distances[positions[starts[indices]]]
    found.positions[tied_queries[indices], ranks] = positions[starts[indices]]
    return found, Ties.from_lists(tied_queries, distances[positions[starts]], lengths, positions)


def sort_lists(lists: np.ndarray, positions: np.ndarray, sort_rows: RowSorter) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct (list, position) pairs, sorted by list, key hash and key."""
    ranks = np.zeros(positions.max(initial=0) + 1, np.int32)
    ranks[positions] = 1
    rows = np.flatnonzero(ranks)
    rows = rows[sort_rows(rows)].astype(np.int32)
    ranks[rows] = np.arange(len(rows))
    pairs = np.sort(lists.astype(np.int64) << 32 | ranks[positions])
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    return pairs >> 32, rows[pairs & 0xFFFFFFFF]


def _round_up(counts: np.ndarray) -> np.ndarray:
    """To three significant bits, which pads by at most a quarter."""
    step = 1 << np.maximum(np.frexp(counts)[1] - 3, 0)
    return np.asarray(-(-np.maximum(counts, 1) // step) * step)


def _split_by_width(counts: np.ndarray, extra_width: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each rounded count with the indices that have it, in blocks of about `_BLOCK_VALUES` values."""
    widths = _round_up(counts)
    for width in np.unique(widths).tolist():
        indices, step = np.flatnonzero(widths == width), _BLOCK_VALUES // (width + extra_width) + 1
        for start in range(0, len(indices), step):
            yield width, indices[start : start + step]
