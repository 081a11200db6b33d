"""A k-d tree laid out for vector instructions: 16 boxes to a node, 64 rows to a leaf, feature by feature."""

from typing import Any, NamedTuple

import numpy as np

from knn_pg._engine.jit import in_parallel, inlined, kernel
from knn_pg._engine.simd import FAN, LEAF, bits_of

_BOXED_DIMS = 32  # Sketches put their widest dimensions first; boxes over the rest would rule out little.


class Tree(NamedTuple):
    """Node i of a level has children 16i to 16i + 15 on the next. The last level's children are leaves."""

    rows: np.ndarray  # (leaves, LEAF): which row is where
    leaves: np.ndarray  # (leaves, cells, LEAF)
    boxes: np.ndarray  # (nodes, boxed dims, lowest and highest, FAN)
    levels: np.ndarray  # Where each level starts in `boxes`, and where the last ends.

    @classmethod
    def build(cls, sketches: np.ndarray, cells: np.ndarray, rows: np.ndarray, ordered_dims: bool) -> Tree:
        """`sketches[i]` stands for row `rows[i]`, and its leaf holds it as `cells[i]`."""
        count, dims = sketches.shape
        boxed = min(dims, _BOXED_DIMS) if ordered_dims else dims
        leaf_count = -(-count // LEAF)
        order = np.arange(count)
        leaves = _aligned((leaf_count, cells.shape[1], LEAF))
        extents = np.empty((leaf_count, boxed, 2), np.float32)

        def grow(span: tuple[int, int]) -> None:
            _grow(sketches, cells, order, *span, leaves, extents, np.empty((64, 2), np.int64))

        spans = [(0, leaf_count)]
        while len(spans) < 8 and all(end - start > 64 for start, end in spans):
            middles = [_split(sketches, order, start, end, boxed) for start, end in spans]
            spans = [half for (a, b), m in zip(spans, middles, strict=True) for half in ((a, m), (m, b))]
        in_parallel(grow, spans)

        levels = [_group(extents)]
        while len(levels[0]) > 1:
            low, high = levels[0][:, :, 0].min(axis=2), levels[0][:, :, 1].max(axis=2)
            levels.insert(0, _group(np.stack([low, high], axis=2)))
        starts = np.cumsum([0, *map(len, levels)])
        boxes = np.concatenate(levels, out=_aligned((starts[-1], boxed, 2, FAN)))
        placed = np.zeros(leaf_count * LEAF, np.int32)
        placed[:count] = rows[order]
        return cls(placed.reshape(-1, LEAF), leaves, boxes, starts)


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    """A load that straddles two cache lines costs two."""
    size = int(np.prod(shape))
    memory = np.empty(size + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + size].reshape(shape)


def _group(extents: np.ndarray) -> np.ndarray:
    """(boxes, dims, 2) as nodes. The last is filled up with boxes that are infinitely far."""
    nowhere = np.broadcast_to(np.array([np.inf, -np.inf], np.float32), (-len(extents) % FAN, *extents.shape[1:]))
    return np.concatenate([extents, nowhere]).reshape(-1, FAN, *extents.shape[1:]).transpose(0, 2, 3, 1)


@inlined
def _widest(sketches: np.ndarray, part: np.ndarray, dims: int) -> int:
    """The dimension with the largest mean deviation, in a sample."""
    sample = part[:: max(1, len(part) // 48)]
    widest, largest = 0, np.float32(-1)
    for d in range(dims):
        mean = spread = np.float32(0)
        for row in sample:
            mean += sketches[row, d]
        mean /= np.float32(len(sample))
        for row in sample:
            spread += abs(sketches[row, d] - mean)
        if spread > largest:
            widest, largest = d, spread
    return widest


@inlined
def _select(values: np.ndarray, nth: int) -> None:
    """Move the nth smallest of distinct values to its place, with the smaller ones before it."""
    low, high, seed = 0, len(values) - 1, 1
    while low < high:
        seed = (seed * 1103515245 + 12345) & 0x7FFFFFFF
        chosen = low + seed % (high - low + 1)
        pivot, values[chosen] = values[chosen], values[high]
        boundary = low
        for i in range(low, high):
            value = values[np.uint64(i)]
            values[np.uint64(i)], values[np.uint64(boundary)] = values[np.uint64(boundary)], value
            boundary += value < pivot
        values[high], values[boundary] = values[boundary], pivot
        if boundary == nth:
            return
        low, high = (boundary + 1, high) if boundary < nth else (low, boundary - 1)


@kernel
def _split(sketches: np.ndarray, order: np.ndarray, start: int, end: int, dims: int) -> int:
    """Part the rows of leaves start to end, at the boundary between nodes that is nearest the middle."""
    unit = 1
    while unit * FAN < end - start:
        unit *= FAN
    middle = start + max(1, (end - start + unit) // (2 * unit)) * unit
    part = order[start * LEAF : end * LEAF]
    d = _widest(sketches, part, dims)
    for i in range(len(part)):
        bits = bits_of(sketches[part[i], d])
        part[i] |= (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32  # Negative floats sort backwards.
    _select(part, (middle - start) * LEAF)
    for i in range(len(part)):
        part[i] &= 0xFFFFFFFF
    return middle


@kernel
def _grow(sketches: Any, cells: Any, order: Any, start: int, end: int, leaves: Any, extents: Any, stack: Any) -> None:
    stack[0, 0], stack[0, 1], depth = start, end, 1
    while depth:
        depth -= 1
        start, end = stack[depth, 0], stack[depth, 1]
        if end - start > 1:
            middle = _split(sketches, order, start, end, extents.shape[1])
            stack[depth, 0], stack[depth + 1, 0], stack[depth + 1, 1] = middle, start, middle
            depth += 2
            continue
        part = order[start * LEAF : end * LEAF]
        for d in range(cells.shape[1]):
            for lane in range(len(part)):
                leaves[start, d, lane] = cells[part[lane], d]
            for lane in range(len(part), LEAF):
                leaves[start, d, lane] = np.inf
        for d in range(extents.shape[1]):
            low, high = np.float32(np.inf), np.float32(-np.inf)
            for row in part:
                low, high = min(low, sketches[row, d]), max(high, sketches[row, d])
            extents[start, d, 0], extents[start, d, 1] = low, high
