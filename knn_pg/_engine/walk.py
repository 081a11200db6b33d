"""Search the tree. Each query first walks it alone, nearest box first; where that rules out too little,
a block of queries sweeps it together, so that each leaf is fetched from memory once for all of them."""

import math
from typing import Any, NamedTuple

import numpy as np

from knn_pg._engine.exact import NOBODY, Measure, Points, insert, rank_of
from knn_pg._engine.jit import inlined, kernel
from knn_pg._engine.simd import (
    FAN,
    L2,
    LEAF,
    OPEN,
    WIDE_REGISTERS,
    bits_of,
    float_of,
    lowest_bit,
    measure_boxes,
    measure_leaf,
    measure_packed,
    pop_smallest,
)
from knn_pg._engine.tree import Tree
from knn_pg._math.encoding import COSINE_NOISE

_BLOCK = 256
_FARTHEST = np.float32(3e38)  # Short of infinity, where the padding lies.


class Job(NamedTuple):
    tree: Tree
    allowed: np.ndarray  # For each leaf, a bit for each row that may be found.
    points: Points
    measure: Measure
    norm: int
    stretch: float
    queries: Points
    sketches: np.ndarray
    cells: np.ndarray  # The sketches as the leaves hold them,
    packed: bool  # which is as they are unless they are packed.
    slack: np.ndarray
    found: np.ndarray  # For each query its best ranks so far, of which the first `wanted` matter.
    wanted: int
    exact: bool  # Rank by true distances, not by the sketches'.


class Scratch(NamedTuple):
    distances: np.ndarray
    boxes: np.ndarray
    path: np.ndarray
    block: np.ndarray
    near: np.ndarray
    sharing: np.ndarray

    @classmethod
    def new(cls) -> Scratch:
        depth = 8  # Enough for 2^31 rows.
        integers = (np.empty(size, np.int64) for size in (depth, _BLOCK, _BLOCK, _BLOCK))
        return cls(np.empty((3, LEAF), np.float32), np.empty((depth, FAN), np.int32), *integers)


@inlined
def _reach(job: Job, query: int, distance: float) -> np.float32:
    """How far away, in the tree's terms, the sketch of a row at this true distance can be."""
    if job.measure.cosine:
        distance = math.sqrt(2 * (distance + 2 * COSINE_NOISE))
    elif job.measure.diameter:
        distance = job.measure.diameter * math.sin(min(distance / job.measure.diameter, math.pi / 2))
    reach = distance * job.stretch + job.slack[query]
    return min(np.float32(reach * reach if job.norm % OPEN == L2 else reach), _FARTHEST)


@inlined
def _bound(job: Job, query: int) -> np.float32:
    worst = float_of(job.found[query, job.wanted - 1] >> 32)
    return _reach(job, query, np.float64(worst)) if job.exact else min(worst, _FARTHEST)


@inlined
def _take(job: Job, query: int, leaf: int, near: int, distances: np.ndarray) -> None:
    """Take in the rows of a leaf that `near` has a bit for."""
    near &= job.allowed[leaf]
    moments = job.points.rows.moments
    while near:
        lane = lowest_bit(near)
        near &= near - 1
        row = job.tree.rows[leaf, lane]
        if moments.shape[1] and moments[row, 0] >= job.queries.rows.moments[query, 0]:
            continue
        if not job.exact:
            insert(job.found[query], bits_of(distances[lane]) << 32 | row)
        elif distances[lane] <= _bound(job, query):
            insert(job.found[query], rank_of(job.points, row, job.queries, query, job.measure, True))


@inlined
def _measure(job: Job, leaf: int, queries: Any, bounds: Any, out: np.ndarray) -> Any:
    cells = job.tree.leaves[leaf]
    if job.packed:
        return measure_packed(cells, queries, len(cells), bounds, out)
    return measure_leaf(cells, queries, len(cells), job.norm, bounds, out)


@inlined
def _scan(job: Job, query: int, leaf: int, bound: np.float32, out: np.ndarray) -> np.float32:
    """Returns the new bound."""
    if job.allowed[leaf] == 0:
        return bound
    (near,) = _measure(job, leaf, (job.cells[query],), (bound,), out)
    if near == 0:
        return bound
    _take(job, query, leaf, near, out[0])
    return _bound(job, query)


@inlined
def _scan_together(job: Job, queries: np.ndarray, leaf: int, out: np.ndarray) -> None:
    """Three at a time: one alone waits for its own sums, and for the cache."""
    last = len(queries) - 1
    if not (WIDE_REGISTERS or job.packed):
        for query in queries:
            _scan(job, query, leaf, _bound(job, query), out)
        return
    for i in range(0, len(queries), 3):
        a, b, c = queries[i], queries[min(i + 1, last)], queries[min(i + 2, last)]
        bounds = _bound(job, a), _bound(job, b), _bound(job, c)
        near = _measure(job, leaf, (job.cells[a], job.cells[b], job.cells[c]), bounds, out)
        if near[0] | near[1] | near[2]:
            for j in range(min(3, len(queries) - i)):
                _take(job, queries[i + j], leaf, near[j], out[j])


@inlined
def _boxes(job: Job, query: int, node: int, bound: np.float32, out: np.ndarray) -> int:
    boxes = job.tree.boxes
    return measure_boxes(boxes[node], job.sketches[query], boxes.shape[1], job.norm, bound, out)


@inlined
def _descend(job: Job, query: int, budget: int, scratch: Scratch) -> bool:
    """Whether the search was finished within a budget of leaves."""
    levels, path = job.tree.levels, scratch.path
    bound, level, path[0] = _bound(job, query), 0, 0
    _boxes(job, query, 0, bound, scratch.boxes[0])
    while level >= 0:
        nearest = pop_smallest(scratch.boxes[level])
        child = path[level] * FAN + (nearest & FAN - 1)
        if (nearest & -FAN) > bits_of(bound):
            level -= 1
        elif level < len(levels) - 2:
            level += 1
            path[level] = child
            _boxes(job, query, levels[level] + child, bound, scratch.boxes[level])
        elif budget == 0:
            return False
        else:
            bound = _scan(job, query, child, bound, scratch.distances)
            budget -= 1
    return True


@inlined
def _sweep(job: Job, block: np.ndarray, scratch: Scratch) -> None:
    for query in block:  # Start again, keeping only the bound: no row is then found twice.
        found = job.found[query]
        beyond = found[job.wanted - 1] | NOBODY
        for i in range(len(found)):
            found[i] = beyond
    first, end = job.tree.levels[-2], job.tree.levels[-1]
    for node in range(first, end):
        any_near = 0
        for i, query in enumerate(block):
            scratch.near[i] = _boxes(job, query, node, _bound(job, query), scratch.boxes[0])
            any_near |= scratch.near[i]
        while any_near:
            lane = lowest_bit(any_near)
            any_near &= any_near - 1
            count = 0
            for i, query in enumerate(block):
                scratch.sharing[count] = query
                count += scratch.near[i] >> lane & 1
            leaf = (node - first) * FAN + lane
            if job.allowed[leaf]:
                _scan_together(job, scratch.sharing[:count], leaf, scratch.distances)


@kernel
def search(job: Job, which: np.ndarray, budget: int, scratch: Scratch) -> None:
    waiting = 0
    for i, query in enumerate(which):
        if not _descend(job, query, budget, scratch):
            scratch.block[waiting] = query
            waiting += 1
        if waiting == _BLOCK or (waiting and i == len(which) - 1):
            _sweep(job, scratch.block[:waiting], scratch)
            waiting = 0


@inlined
def _collect_leaf(job: Job, query: int, leaf: int, distance: Any, out: Any, count: int, scratch: Scratch) -> int:
    """Append the leaf's rows at exactly `distance` to the first `count` of `out`, and return the new count."""
    bound, times = _reach(job, query, np.float64(distance)), job.points.rows.moments
    (lanes,) = _measure(job, leaf, (job.cells[query],), (bound,), scratch.distances)
    lanes &= job.allowed[leaf]
    while lanes:
        row = job.tree.rows[leaf, lowest_bit(lanes)]
        lanes &= lanes - 1
        if times.shape[1] and times[row, 0] >= job.queries.rows.moments[query, 0]:
            continue
        if rank_of(job.points, row, job.queries, query, job.measure, True) >> 32 == bits_of(distance):
            out[count] = row
            count += 1
    return count


@kernel
def collect_at_distance(job: Job, distances: np.ndarray, out: np.ndarray, ends: np.ndarray, scratch: Scratch) -> bool:
    """Write the rows at each query's distance to `out`, up to its index in `ends`. Return False if `out` is full."""
    levels, path, count = job.tree.levels, scratch.path, 0
    for query in range(len(distances)):
        bound, level, path[0] = _reach(job, query, np.float64(distances[query])), 0, 0
        _boxes(job, query, 0, bound, scratch.boxes[0])
        while level >= 0:
            nearest = pop_smallest(scratch.boxes[level])
            child = path[level] * FAN + (nearest & FAN - 1)
            if (nearest & -FAN) > bits_of(bound):
                level -= 1
            elif level < len(levels) - 2:
                level += 1
                path[level] = child
                _boxes(job, query, levels[level] + child, bound, scratch.boxes[level])
            elif count + LEAF > len(out):
                return False
            elif job.allowed[child]:
                count = _collect_leaf(job, query, child, distances[query], out, count, scratch)
        ends[query] = count
    return True


@kernel
def locate(job: Job, homes: np.ndarray, scratch: Scratch) -> None:
    """The leaf nearest to each query. Taken in that order, queries find their leaves in the cache."""
    for query in range(len(homes)):
        home = 0
        for start in job.tree.levels[:-1]:
            _boxes(job, query, start + home, _FARTHEST, scratch.boxes[0])
            home = home * FAN + (pop_smallest(scratch.boxes[0]) & FAN - 1)
        homes[query] = home


@kernel
def doubt(job: Job, ranks: np.ndarray, k: int, doubtful: np.ndarray) -> None:
    """Mark the queries for which a row that the sketches left out could still be among the k nearest."""
    for query in range(len(ranks)):
        full = job.found[query, job.wanted - 1] & NOBODY != NOBODY
        kth = np.float64(float_of(ranks[query, k - 1] >> 32))
        doubtful[query] = full and _reach(job, query, kth) >= _bound(job, query)
