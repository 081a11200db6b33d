"""Search where no row of the query's own cluster counts, as under `groups=`."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from knn_pg._engine.groups import members_of
from knn_pg._math.found import Found, Pairs
from knn_pg._math.rows import Rows

# A search fetches a smaller cluster's size in extra rows. A larger one is masked, which costs a pass over all rows.
_MAX_OVERFETCH = 256
_MAX_BLOCK_VALUES = 1 << 21


class ClusterExcludingIndex:
    """Wraps a `GroupedIndex` or `ShardedIndex`, with its interface.

    The `groups` of a search are the ids that `register_queries` returned. Queries with equal features and ids have the
    same neighbors, as the search for ties assumes.
    """

    def __init__(self, index: Any, row_clusters: np.ndarray) -> None:
        self._index, self._row_clusters = index, row_clusters
        self._sorted_clusters = np.sort(row_clusters)
        self._clusters: np.ndarray = np.empty(0, np.int64)
        self._groups: np.ndarray | None = None

    def register_queries(self, clusters: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """Return an id for each query's cluster and `same` group. Earlier ids become invalid."""
        pairs = np.column_stack([clusters] if groups is None else [clusters, groups])
        distinct_pairs, ids = np.unique(pairs, axis=0, return_inverse=True)
        self._clusters, self._groups = distinct_pairs[:, 0], None if groups is None else distinct_pairs[:, 1]
        return ids.ravel()

    def search(
        self, queries: Rows, k: int, ids: np.ndarray, allowed: np.ndarray | None, radius: float = math.inf
    ) -> Found:
        result = Found(np.full((queries.size, k), np.inf), np.full((queries.size, k), -1))
        if not len(self._row_clusters):
            return result
        for indices, extra_count, mask in self._split_queries(ids, k, allowed):
            block_ids = ids[indices]
            found = self._index.search(
                queries.take(indices), k + extra_count, self._get_groups(block_ids), mask, radius
            )
            is_kept = (found.positions >= 0) & (self._row_clusters[found.positions] != self._clusters[block_ids, None])
            order = np.argsort(~is_kept, axis=1, kind="stable")[:, :k]
            result.distances[indices] = np.take_along_axis(np.where(is_kept, found.distances, np.inf), order, 1)
            result.positions[indices] = np.take_along_axis(np.where(is_kept, found.positions, -1), order, 1)
        return result

    def find_at_distance(
        self, queries: Rows, max_pairs: int, ids: np.ndarray, allowed: np.ndarray | None, radius: np.ndarray
    ) -> Pairs | None:
        if (pairs := self._index.find_at_distance(queries, max_pairs, self._get_groups(ids), allowed, radius)) is None:
            return None
        is_kept = self._row_clusters[pairs.positions] != self._clusters[ids[pairs.queries]]
        return Pairs(pairs.queries[is_kept], pairs.positions[is_kept])

    def _get_groups(self, ids: np.ndarray) -> np.ndarray | None:
        return None if self._groups is None else self._groups[ids]

    def _split_queries(
        self, ids: np.ndarray, k: int, allowed: np.ndarray | None
    ) -> Iterator[tuple[np.ndarray, int, np.ndarray | None]]:
        """Yield blocks of query indices, each with the number of extra rows to fetch and the mask of allowed rows."""
        clusters = self._clusters[ids]
        sizes = np.searchsorted(self._sorted_clusters, clusters, "right") - np.searchsorted(
            self._sorted_clusters, clusters
        )
        small, large = np.flatnonzero(sizes <= _MAX_OVERFETCH), np.flatnonzero(sizes > _MAX_OVERFETCH)
        extra_count = int(sizes[small].max(initial=0))
        step = _MAX_BLOCK_VALUES // (k + extra_count) + 1
        for start in range(0, len(small), step):
            yield small[start : start + step], extra_count, allowed
        for cluster, indices in members_of(clusters[large]).items():
            mask = self._row_clusters != cluster
            yield large[indices], 0, mask if allowed is None else mask & allowed
