"""The nearest rows for many queries at once."""

import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from knn_pg._math.encoding import Encoding
from knn_pg._math.found import Found, Pairs
from knn_pg._math.rows import Rows
from knn_pg._math.scaling import Space

if TYPE_CHECKING:
    from knn_pg._engine.engine import Engine

Radius = float | np.ndarray  # For all the queries, or for each.

_NOBODY = 0x7FFFFFFF
_GAPS_AT_ONCE = 1 << 20
FEW_ROWS = 1000
# NumPy does about this many subtractions in the time it takes to load the compiled kernels.
_WORTH_LOADING = 2e8
_subtractions = 0.0


class Index:
    """Over prepared rows. A tie goes to the earlier row, so pass them in key order."""

    _finished = False

    def __init__(self, space: Space, rows: Rows, usable: np.ndarray | None = None, gaps: bool = False) -> None:
        """`usable` says which rows can be found; by default those that lack nothing.

        With `gaps`, a query is measured on just the features that it has.
        """
        self.space, self.rows, self._gaps = space, rows, gaps
        self.usable = rows.complete() if usable is None else usable
        self._positions = np.flatnonzero(self.usable)
        self._engine: Engine | None = None
        self._past: tuple[Any, Index] | None = None

    def search(self, queries: Rows, k: int, allowed: np.ndarray | None = None, radius: Radius = math.inf) -> Found:
        """The k nearest to each prepared query, among the rows that `allowed` marks and within the radius."""
        radius = np.broadcast_to(radius, queries.size)
        if allowed is not None:
            count = np.count_nonzero(allowed & self.usable)
            # A tree of their own costs about as much per row as passing over 300 that are not allowed.
            if count * count * 300 < queries.size * k * len(self._positions) or count <= k:
                return Index(self.space, self.rows, allowed & self.usable, self._gaps).search(queries, k, radius=radius)
        if self.rows.moments.size and len(self._positions) > FEW_ROWS:
            until, past = self._early()
            if (early := queries.moments[:, 0] <= until).any():  # Here they would pass over most rows that they meet.
                found = Found(np.empty((queries.size, k)), np.empty((queries.size, k), np.int64))
                for index, some in ((past, early), (self, ~early)):
                    own = index.search(queries.take(some), k, allowed, radius[some])
                    found.distances[some], found.positions[some] = own
                return found
        nobody = radius.astype(np.float32).view(np.int32).astype(np.int64)[:, None] << 32 | _NOBODY
        if not queries.size or not len(self._positions):
            ranks = np.full((queries.size, k), nobody)
        elif self._engine is None and self._is_small(queries):
            ranks = self._compare_all(queries, k, allowed, nobody)
        else:
            ranks = self._compiled().search(queries, k, allowed, nobody)
        positions = ranks & _NOBODY
        distances = ranks.view(np.float32)[:, sys.byteorder == "little" :: 2].astype(float)
        if (positions[:, -1] == _NOBODY).any():
            absent = positions == _NOBODY
            distances[absent], positions[absent] = np.inf, -1
        return Found(distances, positions)

    def find_at_distance(
        self, queries: Rows, max_pairs: int, allowed: np.ndarray | None, distances: np.ndarray
    ) -> Pairs | None:
        """Every allowed row at exactly each query's distance. None if there are over `max_pairs`."""
        distances = distances.astype(np.float32)
        positions = self._positions if allowed is None else np.flatnonzero(allowed & self.usable)
        if not queries.size or not len(positions):
            return Pairs.concatenate([])
        if self._engine is not None or not self._is_small(queries):
            return self._compiled().find_at_distance(queries, max_pairs, allowed, distances)
        parts = []
        for block, ranks in self._iter_ranks(queries, positions):
            indices, columns = np.nonzero(ranks >> 32 == distances[block, None].view(np.int32))
            parts.append(Pairs(indices + block.start, positions[columns]))
            if (max_pairs := max_pairs - len(indices)) < 0:
                return None
        return Pairs.concatenate(parts)

    def finish(self) -> Index:
        """Build now what searches would. A pickle then has it too."""
        self._finished = True
        if len(self._positions) > FEW_ROWS:
            self._compiled()
            if self.rows.moments.size:
                self._early()[1].finish()
        return self

    def __getstate__(self) -> dict[str, object]:
        return vars(self) if self._finished else vars(self) | {"_engine": None}

    def _early(self) -> tuple[Any, Index]:
        """A moment that at most a quarter of the rows come before, and an index of those."""
        if self._past is None:
            moments = self.rows.moments[:, 0]
            until = np.partition(moments[self._positions], quartile := (len(self._positions) - 1) // 4)[quartile]
            self._past = until, Index(self.space, self.rows, self.usable & (moments < until), self._gaps)
        return self._past

    def _compiled(self) -> "Engine":
        from knn_pg._engine.engine import Engine

        self._engine = self._engine or Engine(self.space, self.rows, self._positions, self._gaps)
        return self._engine

    def _is_small(self, queries: Rows) -> bool:
        """Small jobs do without the compiler, until together they have cost as much as loading it."""
        global _subtractions
        rows = self.rows
        labels = (rows.categories.shape[1] + rows.tag_spans.shape[1]) * len(self._positions)
        work = queries.size * len(self._positions) * (rows.numbers.shape[1] + rows.vectors.shape[1] + labels + 4)
        if kernels_loaded():
            return work < 1e5
        _subtractions += work
        return _subtractions < _WORTH_LOADING or work < 1e6

    def _compare_all(self, queries: Rows, k: int, allowed: np.ndarray | None, nobody: np.ndarray) -> np.ndarray:
        positions = self._positions if allowed is None else np.flatnonzero(allowed & self.usable)
        ranks = np.full((queries.size, k), nobody)
        for block, every in self._iter_ranks(queries, positions):
            best = np.partition(every, k, axis=1)[:, :k] if k < len(positions) else every
            ranks[block, : best.shape[1]] = np.minimum(np.sort(best, axis=1), nobody[block])
        return ranks

    def _iter_ranks(self, queries: Rows, positions: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of the queries, each with the rank of every row at `positions`."""
        rows = self.rows.take(positions)
        encoding = Encoding.fit(self.space, rows, most_slots=math.inf)
        step = max(1, _GAPS_AT_ONCE // (rows.size * len(encoding.owners)))
        for start in range(0, queries.size, step):
            block = queries.take(slice(start, start + step))
            ranks = encoding.distances(block, rows).view(np.int32).astype(np.int64) << 32 | positions
            if rows.moments.size:
                ranks[block.moments[:, :1] <= rows.moments[:, 0]] = np.iinfo(np.int64).max
            yield slice(start, start + step), ranks


def kernels_loaded() -> bool:
    return "knn_pg._engine.engine" in sys.modules
