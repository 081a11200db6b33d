"""Find every row that ties with the k-th neighbor. Identical queries share one search and one vote."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from knn_pg._math import disk
from knn_pg._math.found import Found, Pairs
from knn_pg._math.rows import Rows
from knn_pg._math.ties import MAX_TIED_VOTERS, RowSorter, Ties, sort_lists

MAX_PAIRS = 1 << 22  # Tied (query, row) pairs in memory before they are sampled.
_LIST_LENGTH = MAX_TIED_VOTERS + 1  # A query may exclude one row.


class DistanceIndex(Protocol):
    def find_at_distance(
        self, queries: Rows, max_pairs: int, groups: np.ndarray | None, allowed: np.ndarray | None, radius: np.ndarray
    ) -> Pairs | None: ...


class Segment(NamedTuple):
    """One index that a batch searched. Its positions follow those of the segments before it."""

    searcher: DistanceIndex
    rows: Rows  # Those that `searcher` numbers.
    queries: Rows  # Prepared for `searcher`.
    allowed: np.ndarray | None = None


def find_ties(
    found: Found,
    tied_queries: np.ndarray,
    segments: Sequence[Segment],
    groups: np.ndarray | None,
    sort_rows: RowSorter,
    own_positions: np.ndarray | None = None,
    vote_inputs: np.ndarray | None = None,
    excludes_by_inputs: bool = False,
) -> Ties | None:
    """Find the rows that tie with the last column of `found`, for the queries at the indices `tied_queries`.

    `own_positions` has the row that each query excludes, or -1. `vote_inputs` is (queries, any) and has whatever a
    vote depends on besides the voters. With `excludes_by_inputs`, it also determines the vote of the excluded row, so
    queries that exclude different rows can share a case.
    """
    if not len(tied_queries):
        return None
    distances = found.distances[tied_queries, -1]
    columns = [*_get_feature_columns(segments[0].queries.take(tied_queries)), distances]
    _, lists = _number_distinct(columns if groups is None else [*columns, groups[tied_queries]])
    clock = _Clock(segments, tied_queries)
    by_time = np.lexsort((clock.query_times, lists))
    first = np.flatnonzero(np.diff(lists[by_time], prepend=-1))
    # The latest query of a list sees every row that the others do.
    earliest, latest = by_time[first], by_time[np.append(first[1:], len(by_time)) - 1]

    parts = []
    for start, pairs in _collect_pairs(found, tied_queries[latest], segments, groups):
        entry_lists, positions = sort_lists(pairs.queries + start, pairs.positions, sort_rows)
        min_times = np.maximum(clock.get_min_times(positions), clock.query_times[earliest][entry_lists])
        is_kept = _mark_possible_voters(entry_lists, min_times)
        parts.append((entry_lists[is_kept].astype(np.int32), positions[is_kept], min_times[is_kept]))
    entry_lists, positions, min_times = map(np.concatenate, zip(*parts, strict=True))
    lengths = np.bincount(entry_lists)

    excluded = np.full(len(lists), -1, np.int32)
    if own_positions is not None:
        own = own_positions[tied_queries]
        entries = _sort_pairs(entry_lists, positions)
        is_listed = _count_up_to(entries, lists, own) > _count_up_to(entries, lists, np.maximum(own - 1, -1))
        excluded[is_listed] = own[is_listed]
    is_nearer = found.distances[tied_queries] < distances[:, None]
    exclusions = excluded
    if excludes_by_inputs and not min_times.any():
        # A list's last row may lie beyond the sample, where excluding it changes nothing.
        exclusions = np.where(excluded == positions[np.cumsum(lengths) - 1][lists], -2, np.minimum(excluded, 0))
    columns = [lists, exclusions, *np.where(is_nearer, found.positions[tied_queries], -1).T[is_nearer.any(axis=0)]]
    if min_times.any():  # Queries between the same two rows in time have the same voters.
        columns.append(_count_up_to(_sort_pairs(entry_lists, min_times), lists, clock.query_times))
    representatives, cases = _number_distinct(columns + ([] if vote_inputs is None else [*vote_inputs[tied_queries].T]))
    case_lists = lists[representatives]
    return Ties(
        queries=tied_queries,
        cases=cases,
        representatives=tied_queries[representatives],
        distances=distances[representatives],
        starts=(np.cumsum(lengths) - lengths)[case_lists],
        lengths=lengths[case_lists],
        excluded=excluded[representatives],
        times=clock.query_times[representatives],
        positions=positions,
        min_times=min_times,
    )


class _Clock:
    """Under `before`, converts times to ranks among the queries' times."""

    def __init__(self, segments: Sequence[Segment], queries: np.ndarray) -> None:
        times = segments[0].queries.moments[queries]
        self._segments, self.query_times = segments if times.size else (), np.zeros(len(queries), np.int32)
        if times.size:
            self._times, self.query_times[:] = np.unique(times[:, 0], return_inverse=True)

    def get_min_times(self, positions: np.ndarray) -> np.ndarray:
        """For each row, the smallest rank of a query time that comes after it."""
        min_times, start = np.zeros(len(positions), np.int32), 0
        for segment in self._segments:
            in_segment = (positions >= start) & (positions < start + segment.rows.size)
            row_times = disk.take(segment.rows.moments[:, 0], positions[in_segment] - start)
            min_times[in_segment] = np.searchsorted(self._times, row_times, "right")
            start += segment.rows.size
        return min_times


def _collect_pairs(
    found: Found, queries: np.ndarray, segments: Sequence[Segment], groups: np.ndarray | None
) -> Iterator[tuple[int, Pairs]]:
    """Yield the tied rows of consecutive slices of `queries`, each with its start. Slices shrink to fit in memory."""
    max_pairs = max(MAX_PAIRS, *(segment.rows.size for segment in segments))  # One query always fits.
    start, step = 0, len(queries)
    while start < len(queries):
        block = queries[start : start + step]
        if (pairs := _search_segments(found, block, segments, groups, max_pairs)) is None:
            step = max(len(block) // 4, 1)
            continue
        yield start, pairs
        start, step = start + len(block), step * 2 if len(pairs.positions) < max_pairs // 4 else step


def _search_segments(
    found: Found, queries: np.ndarray, segments: Sequence[Segment], groups: np.ndarray | None, max_pairs: int
) -> Pairs | None:
    distances = found.distances[queries, -1]
    # NumPy and the kernels add in different orders. Keep the known ties in case they round differently.
    indices, columns = np.nonzero(found.distances[queries] == distances[:, None])
    parts, start = [Pairs(indices, found.positions[queries[indices], columns])], 0
    query_groups = None if groups is None else groups[queries]
    for searcher, rows, prepared, allowed in segments:
        if (
            part := searcher.find_at_distance(prepared.take(queries), max_pairs, query_groups, allowed, distances)
        ) is None:
            return None
        parts.append(Pairs(part.queries, part.positions + start))
        start += rows.size
    return Pairs.concatenate(parts)


def _mark_possible_voters(lists: np.ndarray, min_times: np.ndarray) -> np.ndarray:
    """Mark the sorted list entries that can be in some query's sample."""
    is_kept = np.ones(len(lists), bool)
    starts = np.flatnonzero(np.diff(lists, prepend=-1))
    ends = np.append(starts[1:], len(lists))
    is_long = ends - starts > _LIST_LENGTH
    for start, end in zip(starts[is_long].tolist(), ends[is_long].tolist(), strict=True):
        times, kept, count = min_times[start:end], is_kept[start:end], _LIST_LENGTH
        earliest = times.min()
        while count < len(times):
            # From this time on, the first `count` entries fill the sample.
            full_time = np.partition(times[:count], _LIST_LENGTH - 1)[_LIST_LENGTH - 1]
            stop = len(times) if full_time == earliest else 2 * count
            kept[count:stop] = times[count:stop] < full_time
            count = stop
    return is_kept


def _get_feature_columns(rows: Rows) -> list[np.ndarray]:
    """Columns that are equal where the features are. A tag set is represented by the sum of its codes."""
    rows = rows.compact()
    tag_sums = np.diff(np.append(0, np.cumsum(rows.tags))[rows.tag_spans], axis=2)[:, :, 0]
    return [*rows.numbers.T, *rows.categories.T, *tag_sums.T, *rows.vectors.T]


def _number_distinct(columns: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return one index for each distinct row of `columns`, and each row's number. Rows compare by 64-bit hashes."""
    hashes = np.zeros(1, np.uint64)
    for column in columns:
        hashes = hashes ^ column.astype(np.float64 if column.dtype.kind == "f" else np.int64).view(np.uint64)
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            hashes ^= hashes >> 32
            hashes *= np.uint64(multiplier)
    _, indices, numbers = np.unique(hashes, return_index=True, return_inverse=True)
    return indices, numbers


def _sort_pairs(lists: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.sort((lists.astype(np.int64) << 32) + values)


def _count_up_to(pairs: np.ndarray, lists: np.ndarray, values: np.ndarray) -> np.ndarray:
    """How many of the sorted `pairs` are at most each (list, value)."""
    return np.searchsorted(pairs, (lists.astype(np.int64) << 32) + values, "right")
