"""Cluster sketches into the tree of cells that SQL searches. Each row goes to its nearest centre."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from knn_pg._math.sketch import Sketcher

LEAF_ROWS = 200
_MOST_CHILDREN = 90
_ROWS_AT_ONCE = 50_000
_VALUES_AT_ONCE = 1 << 17
_VALUES_HELD = 1 << 24  # Above this a cell's sketches are computed twice rather than kept.

Sketches = Callable[[np.ndarray], np.ndarray]


class Cell(NamedTuple):
    id: int
    parent: int
    capacity: int  # 0 unless it is a leaf.
    radius: float
    centre: np.ndarray


class Leaves(NamedTuple):
    """Some rows, in the order of their cells."""

    cells: np.ndarray
    sketches: np.ndarray
    positions: np.ndarray


class Clustering:
    """`cells` is complete once `leaves` has been gone through."""

    def __init__(self, sketcher: Sketcher, norm: int) -> None:
        self.cells: list[Cell] = []
        self._dims, self._rounded, self._norm = sketcher.dims, sketcher.rounded, norm
        self._random = np.random.default_rng(0)

    def leaves(self, positions: np.ndarray, sketches: Sketches, roots: np.ndarray | None) -> Iterator[Leaves]:
        """With `roots`, the rows that share one get a tree of their own."""
        if roots is None:
            yield from self._divide(0, positions, _among(sketches, positions)) if len(positions) else ()
            return
        order = np.argsort(roots[positions], kind="stable")
        positions = positions[order]
        names, starts, sizes = np.unique(roots[positions], return_index=True, return_counts=True)
        small, first, nowhere = sizes <= 2 * LEAF_ROWS, len(self.cells) + 1, np.zeros(self._dims, np.float32)
        # With no sibling to tell it from, a group's only leaf needs no centre or radius.
        self.cells += (
            Cell(id, root, 3 * LEAF_ROWS, math.inf, nowhere) for id, root in enumerate(names[small].tolist(), first)
        )
        ids = np.repeat(np.arange(first, len(self.cells) + 1, dtype=np.int32), sizes[small])
        settled = positions[np.repeat(small, sizes)]
        for start in range(0, len(settled), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            yield Leaves(ids[some], sketches(settled[some]), settled[some])
        for root, start, size in zip(names[~small].tolist(), starts[~small], sizes[~small], strict=True):
            members = positions[start : start + size]
            yield from self._divide(root, members, _among(sketches, members))

    def _divide(self, parent: int, positions: np.ndarray, sketches: Sketches) -> Iterator[Leaves]:
        count = len(positions)
        if count * self._dims <= _VALUES_HELD:
            sketches = sketches(np.arange(count)).__getitem__
        fan = _fan(count)
        centres = _k_means(sketches(self._random.choice(count, min(count, 40 * fan), replace=False)), fan)
        centres = self._rounded(centres)
        homes, radii = self._assign(count, sketches, centres)
        order = np.argsort(homes, kind="stable").astype(np.int32)
        ids = np.zeros(len(centres), np.int32)
        leaves: list[np.ndarray] = []
        larger: list[np.ndarray] = []
        for home, members in enumerate(np.split(order, np.cumsum(np.bincount(homes))[:-1])):
            if not len(members):
                continue
            ids[home] = len(self.cells) + 1
            is_leaf = len(members) <= 2 * LEAF_ROWS or len(members) == count
            capacity = max(3 * LEAF_ROWS, 2 * len(members)) if is_leaf else 0
            self.cells.append(Cell(int(ids[home]), parent, capacity, float(radii[home]), centres[home]))
            (leaves if is_leaf else larger).append(members)
        settled = np.concatenate([order[:0], *leaves])
        for start in range(0, len(settled), _ROWS_AT_ONCE):
            some = settled[start : start + _ROWS_AT_ONCE]
            yield Leaves(ids[homes[some]], sketches(some), positions[some])
        for members in larger:
            yield from self._divide(int(ids[homes[members[0]]]), positions[members], _among(sketches, members))

    def _assign(self, count: int, sketches: Sketches, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        homes, radii = np.empty(count, np.uint8), np.zeros(len(centres))
        step = max(512, _VALUES_AT_ONCE // max(self._dims, len(centres)))
        for start in range(0, count, step):
            x = sketches(np.arange(start, min(start + step, count)))
            homes[start : start + step] = nearest = _nearest(x, centres)
            gaps = x - centres[nearest]
            sums = np.einsum("ij->i", np.abs(gaps)) if self._norm == 1 else np.einsum("ij,ij->i", gaps, gaps)
            np.maximum.at(radii, nearest, sums.astype(float))
        return homes, radii ** (1 / self._norm)


def _among(sketches: Sketches, members: np.ndarray) -> Sketches:
    return lambda some: sketches(members[some])


def _fan(count: int) -> int:
    """The same number of children on each of as few levels as will do."""
    leaves = max(count / LEAF_ROWS, 1.01)
    return math.ceil(leaves ** (1 / math.ceil(math.log(leaves, _MOST_CHILDREN))))


def _nearest(x: np.ndarray, centres: np.ndarray) -> np.ndarray:
    # In float64 and centred: the search relies on this being the nearest, and the short formula cancels.
    middle = np.sort(centres, axis=0)[len(centres) // 2].astype(float)
    c = centres - middle
    scores = (x - middle) @ c.T
    scores -= np.einsum("ij,ij->i", c, c) / 2
    return scores.argmax(axis=1)


def _k_means(sample: np.ndarray, count: int) -> np.ndarray:
    distinct = {row.tobytes(): row for row in sample[: 8 * count]}
    centres = np.array(list(distinct.values())[:count])
    for _ in range(6):
        members = _nearest(sample, centres) == np.arange(len(centres))[:, None]
        members = members[members.any(axis=1)]
        centres = (members.astype(np.float32) @ sample / members.sum(axis=1, keepdims=True)).astype(np.float32)
    return centres
