"""Exact batch search with compiled kernels: sketch, walk the tree, rank."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from knn_pg._engine import exact, simd, walk
from knn_pg._engine.exact import NOBODY, Measure, Points
from knn_pg._engine.grid import Grid, pack
from knn_pg._engine.jit import cores, in_parallel
from knn_pg._engine.tree import Tree
from knn_pg._engine.twins import Twins
from knn_pg._math.found import Pairs
from knn_pg._math.rows import Rows
from knn_pg._math.scaling import Space
from knn_pg._math.sketch import Sketcher

_NORM_CODES = {1: simd.L1, 2: simd.L2, math.inf: simd.LMAX}
# A search finds one sketch beyond k to prove the k-th. Each costs about 5% at k = 5, but a query left in doubt
# is searched twice. So a second one is added once this fraction of the queries was in doubt, as on rounded data.
_MAX_DOUBTFUL_FRACTION = 0.04
_MOST_QUERIES_AT_ONCE = 2500


class Engine:
    """Over the prepared rows at `positions`. Any thread may search it."""

    def __init__(self, space: Space, rows: Rows, positions: np.ndarray, gaps: bool = False) -> None:
        p = space.recipe.power
        indexed = rows if len(positions) == rows.size else rows.take(positions)
        self._space, self._measure, self._rows = space, Measure.of(space), rows
        self._sorted_times = np.sort(rows.moments[:, :1], axis=None)
        self._points = self._create_points(rows)
        self._norm = 1 if p < 1.5 else 2 if p <= 4 else math.inf
        self._sketcher = Sketcher.fit(space, indexed, stored=False, turned=not gaps)
        self._code = _NORM_CODES[self._norm] + simd.OPEN * (gaps and self._norm != math.inf)
        self._tolerance = self._sketcher.tolerance(self._norm)
        self._trusts_sketches = self._sketcher.faithful and self._norm == p
        sketches = self._sketcher.sketch(indexed)
        self._twins = Twins.find(rows, positions, sketches)
        self._grid = Grid.fit(sketches) if self._sketcher.projects else None  # Such sketches only rule rows out.
        if self._grid:
            sketches = self._grid.snap(sketches)
        cells = pack(sketches, 1) if self._grid else sketches
        self._tree = Tree.build(sketches, cells, positions, self._sketcher.basis is not None)
        self._positions, self._gaps, self._extra_count = positions, gaps, 1
        self._last: tuple[Any, ...] = (None, None, None)

    def search(self, queries: Rows, k: int, allowed: np.ndarray | None, nobody: np.ndarray) -> np.ndarray:
        """The k best ranks for each query. Only ranks below its `nobody` are found, which fills the rest."""
        if isinstance(bits := self._findable(k, allowed), Engine):
            return bits.search(queries, k, None, nobody)
        ranks = np.full((queries.size, _whole_blocks(k)), nobody)

        def search_part(part: slice) -> None:
            some = queries.take(part)
            self._search(some, k, bits, ranks[part])

        self._map_slices(search_part, queries.size)
        return ranks[:, :k]

    def find_at_distance(
        self, queries: Rows, max_pairs: int, allowed: np.ndarray | None, distances: np.ndarray
    ) -> Pairs | None:
        """Every allowed row at exactly each query's float32 distance. None if there are over `max_pairs`."""
        bits = self._pack_mask(np.ones(self._points.rows.size, bool) if allowed is None else allowed)
        budget = [max_pairs]

        def collect(part: slice) -> Pairs | None:
            if budget[0] < 0:
                return None
            job = self._create_job(queries.take(part), 0, bits)
            indices = np.arange(queries.size)[part]
            positions = np.empty(min(max_pairs, len(indices) * len(self._positions)) + simd.LEAF, np.int32)
            ends = np.empty(len(indices), np.int64)
            fits = walk.collect_at_distance(job, distances[part].copy(), positions, ends, walk.Scratch.new())
            budget[0] -= ends[-1] if fits else max_pairs + 1
            return Pairs(np.repeat(indices, np.diff(ends, prepend=0)), positions[: ends[-1]].copy()) if fits else None

        parts = self._map_slices(collect, queries.size)
        complete = [part for part in parts if part is not None]
        return Pairs.concatenate(complete) if len(complete) == len(parts) else None

    def _map_slices[T](self, process: Callable[[slice], T], query_count: int) -> list[T]:
        """Call `process` on slices of the queries, in threads if there is enough work."""
        worth_threads = query_count * self._tree.leaves.size > 5e7
        parts = cores() * -(-query_count // (cores() * _MOST_QUERIES_AT_ONCE)) if worth_threads else 1
        step = max(1, -(-query_count // parts))
        # After a projection, BLAS's own threads would spin on the cores that ours need.
        with _blas().limit(limits=1) if self._grid and step < query_count else nullcontext():
            return in_parallel(process, (slice(start, start + step) for start in range(0, query_count, step)))

    def _pack_mask(self, mask: np.ndarray) -> np.ndarray:
        """For each leaf, one bit for each of its rows that `mask` marks."""
        lanes = mask[self._tree.rows.ravel()]
        lanes[len(self._positions) :] = False
        return np.packbits(lanes, bitorder="little").view("<i8")

    def _findable(self, k: int, allowed: np.ndarray | None) -> np.ndarray | Engine:
        """For each leaf, a bit for each row that may be found; or, if nearly all are needless twins, an engine over the
        rest. Most callers pass the same mask every time."""
        last_k, last_allowed, findable = self._last
        if k != last_k or allowed is not last_allowed:
            mask = np.ones(self._points.rows.size, bool) if allowed is None else allowed
            kept = mask if self._twins is None else self._twins.first(k, mask)
            if self._twins and 16 * len(rest := self._positions[kept[self._positions]]) < mask[self._positions].sum():
                findable = Engine(self._space, self._rows, rest, self._gaps)
            else:
                findable = self._pack_mask(kept)
            self._last = k, allowed, findable
        return findable

    def _create_points(self, rows: Rows) -> Points:
        """Kernels compare each time by the number of rows that precede it, whatever its dtype."""
        rows = rows._replace(moments=np.searchsorted(self._sorted_times, rows.moments[:, :1]))
        # One memory layout, or each would be compiled anew.
        arrays = (np.require(each, requirements=["C", "W"]) for each in rows)
        return Points(Rows(*arrays), self._space.vector_lengths(rows))

    def _create_job(self, queries: Rows, k: int, bits: np.ndarray) -> walk.Job:
        sketches, candidate_count = self._sketcher.sketch(queries), k + self._extra_count
        stretch, per_length, floor = self._tolerance
        sizes = np.fmax(np.abs(sketches), 0)  # Without the NaN of what is left open.
        if self._norm == 1:
            lengths = np.einsum("ij->i", sizes, dtype=float)
        else:
            lengths = np.sqrt(np.einsum("ij,ij->i", sizes, sizes), dtype=float)
        slack, cells = per_length * lengths + floor, sketches
        if grid := self._grid:
            sketches = grid.snap(sketches)
            stretch, slack, cells = stretch / grid.step, slack / grid.step + grid.error, pack(sketches, -2)
        return walk.Job(
            *(self._tree, bits, self._points, self._measure, self._code, stretch),
            *(self._create_points(queries), sketches, cells, bool(grid), slack),
            found=np.full((queries.size, _whole_blocks(candidate_count)), _NOBODY_ANYWHERE),
            wanted=candidate_count,
            exact=False,
        )

    def _search(self, queries: Rows, k: int, bits: np.ndarray, ranks: np.ndarray) -> None:
        job = self._create_job(queries, k, bits)
        scratch, homes = walk.Scratch.new(), np.empty(queries.size, np.int64)
        walk.locate(job, homes, scratch)
        which = np.argsort(homes)
        limits = ranks[:, :1].copy()
        if self._trusts_sketches and (limits == _NOBODY_ANYWHERE).all():
            self._walk_and_rank(job, which, scratch, ranks)
            doubtful = np.empty(queries.size, bool)
            walk.doubt(job, ranks, k, doubtful)
            if np.count_nonzero(doubtful) > _MAX_DOUBTFUL_FRACTION * queries.size:
                self._extra_count = 2
            which, limits = which[doubtful[which]], ranks[:, k - 1 : k] | NOBODY
        job.found[which] = ranks[which] = limits[which]
        self._walk_and_rank(job._replace(wanted=k, exact=True), which, scratch, ranks)

    def _walk_and_rank(self, job: walk.Job, which: np.ndarray, scratch: walk.Scratch, ranks: np.ndarray) -> None:
        leaves = len(self._tree.rows)
        # Sweeping pays once the leaves that a query needs no longer fit in the cache.
        budget = max(2**20 // self._tree.leaves[0].nbytes, leaves // 50, job.wanted // 8)
        walk.search(job, which, budget if len(which) > 4 else leaves, scratch)
        exact.rank(job.points, job.queries, job.measure, which, job.found, job.wanted, ranks)


_NOBODY_ANYWHERE = 0x7F800000 << 32 | NOBODY  # At an infinite distance.


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _whole_blocks(count: int) -> int:
    return -(-count // simd.FAN) * simd.FAN
