"""The one rule that ranks, compiled: the float64 distance rounded to float32, then the key."""

import math
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from knn_pg._engine.jit import inlined, kernel
from knn_pg._engine.simd import FAN, bits_of, insert_in_block, shift_block
from knn_pg._math import earth
from knn_pg._math.encoding import COSINE_NOISE, LARGEST_SQUARE, SHRINK, ZERO_LENGTH
from knn_pg._math.rows import GAP, Rows
from knn_pg._math.scaling import Space, vector_spans

# A rank is one int64: a distance's bits, then a row's position. Rows are in key order, so ranks sort right.
NOBODY = 0x7FFFFFFF
_arc = inlined(FunctionType(earth.arc.__code__, vars(earth)))  # A copy, since a kernel is renamed.


class Points(NamedTuple):
    rows: Rows
    lengths: np.ndarray


class Measure(NamedTuple):
    """A Space, as a kernel can take it."""

    p: float
    cosine: bool
    mixed: bool
    centre: np.ndarray
    factor: np.ndarray
    weights: np.ndarray  # Of the categories, then the tags, then the vectors.
    vector_ends: np.ndarray
    place: int  # Of the latitude among the numbers, or -2.
    diameter: float  # Of the Earth as it is weighted, if distances are great circles. Otherwise 0.

    @classmethod
    def of(cls, space: Space) -> Measure:
        recipe = space.recipe
        others = recipe.by_kind[len(space.centre) :]
        weights = np.array([feature.weight for feature in others], float)
        ends = np.array([0, *(span.stop for span in vector_spans(recipe))])
        place = -2 if recipe.place is None else recipe.place
        diameter = float(2 * earth.RADIUS * space.factor[0]) if recipe.on_globe else 0.0
        axes = space.centre.copy(), space.factor
        return cls(recipe.power, recipe.cosine, recipe.mixed, *axes, weights, ends, place, diameter)


@inlined
def insert(ranks: np.ndarray, new: int) -> None:
    for start in range(len(ranks) - FAN, 0, -FAN):
        if ranks[start - 1] <= new:
            insert_in_block(ranks, start, ranks[start - 1], new)
            return
        shift_block(ranks, start)
    insert_in_block(ranks, 0, -1, new)


@inlined
def _add(total: float, top: float, gap: float, times: int, p: float) -> tuple[float, float]:
    """Add a gap to a p-norm. Odd powers are kept relative to the largest gap, so that none overflows."""
    if gap != gap:  # The query leaves it open.
        return total, top
    if p == 2:
        return total + times * (gap * gap), top
    gap = abs(gap)
    if p == 1:
        return total + times * gap, top
    if times == 0 or gap == 0:
        return total, top
    if p == math.inf:
        return 1.0, max(top, gap)
    if gap > top:
        return times + total * (top / gap) ** p, gap
    return total + times * (gap / top) ** p, top


@inlined
def _overlap(a: Rows, i: int, b: Rows, j: int, feature: int) -> tuple[int, int, int]:
    """The sizes of two tag sets and of their intersection. An empty set takes the size of the other."""
    x, x_end = a.tag_spans[i, feature, 0], a.tag_spans[i, feature, 1]
    y, y_end = b.tag_spans[j, feature, 0], b.tag_spans[j, feature, 1]
    in_a, in_b, shared = x_end - x, y_end - y, 0
    while x < x_end and y < y_end:
        s, t = a.tags[x], b.tags[y]
        shared += s == t
        x += s <= t
        y += t <= s
    return in_a or in_b, in_b or in_a, shared


def _vector_sums(any_order: bool) -> Any:
    """Sums in order match SQL's to the last bit. In any order they vectorise, which is enough to sift."""

    def sums(x: Any, x_length: float, y: Any, y_length: float, m: Measure) -> tuple[float, float, float]:
        """x.y, x.x and y.y under cosine. Otherwise the first is the sum of absolute or squared gaps."""
        first = xx = yy = 0.0
        if m.cosine:
            for d in range(len(x)):
                s, t = _scaled(x[d], x_length, m.mixed), _scaled(y[d], y_length, m.mixed)
                first, xx, yy = first + s * t, xx + s * s, yy + t * t
        else:
            for d in range(len(x)):
                gap = _scaled(x[d], x_length, m.mixed) - _scaled(y[d], y_length, m.mixed)
                first += gap * gap if m.p == 2 else abs(gap)
        return first, xx, yy

    sums.__qualname__ += str(any_order)  # Numba tells compiled functions apart by name.
    return inlined(sums, fastmath={"reassoc"} if any_order else False)


_sums_in_order, _sums_in_any_order = _vector_sums(False), _vector_sums(True)


@inlined
def _scaled(component: float, length: float, mixed: bool) -> np.float64:
    return np.float64(component) / length if mixed else np.float64(component)


@inlined
def _sums(a: Points, i: int, b: Points, j: int, m: Measure, f: int, sifting: bool) -> Any:
    start, end = m.vector_ends[f], m.vector_ends[f + 1]
    x, y = a.rows.vectors[i, start:end], b.rows.vectors[j, start:end]
    if sifting:
        return _sums_in_any_order(x, a.lengths[i, f], y, b.lengths[j, f], m)
    return _sums_in_order(x, a.lengths[i, f], y, b.lengths[j, f], m)


@inlined
def _minkowski(a: Points, i: int, b: Points, j: int, m: Measure, sifting: bool) -> float:
    x, y, p = a.rows, b.rows, m.p
    categories, tags = x.categories.shape[1], x.tag_spans.shape[1]
    total = top = 0.0
    for f in range(x.numbers.shape[1]):
        gap = x.numbers[i, f] - y.numbers[j, f]
        if m.place <= f <= m.place + 1:
            if f == m.place:
                continue
            gap = _arc(x.numbers[i, f - 1], x.numbers[i, f], y.numbers[j, f - 1], y.numbers[j, f])
        total, top = _add(total, top, gap * m.factor[f], 1, p)
    for f in range(categories):
        differs = y.categories[j, f] != x.categories[i, f] and y.categories[j, f] != GAP
        total, top = _add(total, top, m.weights[f] * differs, 1, p)
    for f in range(tags):
        in_x, in_y, shared = _overlap(x, i, y, j, f)
        weight = m.weights[categories + f]
        s, t = weight / math.sqrt(max(in_x, 1)), weight / math.sqrt(max(in_y, 1))
        total, top = _add(total, top, s - t, shared, p)
        total, top = _add(total, top, s, in_x - shared, p)
        total, top = _add(total, top, t, in_y - shared, p)
    for f in range(a.lengths.shape[1]):
        weight = m.weights[categories + tags + f]
        if math.isnan(y.vectors[j, m.vector_ends[f]]):
            continue
        if p == 1 or p == 2:
            total += _sums(a, i, b, j, m, f, sifting)[0] * (weight if p == 1 else weight * weight)
            continue
        for d in range(m.vector_ends[f], m.vector_ends[f + 1]):
            gap = x.vectors[i, d] / a.lengths[i, f] - y.vectors[j, d] / b.lengths[j, f]
            total, top = _add(total, top, gap * weight, 1, p)
    return math.sqrt(total) if p == 2 else total if p == 1 else top * total ** (1 / p)


@inlined
def _number_sums(x: Rows, i: int, x_shrink: float, y: Rows, j: int, y_shrink: float, m: Measure) -> Any:
    """x.y, x.x and y.y over the scaled numbers."""
    dot = xx = yy = 0.0
    for f in range(x.numbers.shape[1]):
        s = (x.numbers[i, f] - m.centre[f]) * m.factor[f] * x_shrink
        t = (y.numbers[j, f] - m.centre[f]) * m.factor[f] * y_shrink
        dot, xx, yy = dot + s * t, xx + s * s, yy + t * t
    return dot, xx, yy


@inlined
def _cosine(a: Points, i: int, b: Points, j: int, m: Measure, sifting: bool) -> float:
    x, y = a.rows, b.rows
    categories, tags = x.categories.shape[1], x.tag_spans.shape[1]
    dot, xx, yy = _number_sums(x, i, 1.0, y, j, 1.0, m)
    if max(xx, yy) > LARGEST_SQUARE:  # Even shrunk, such numbers leave the other features no say.
        x_shrink, y_shrink = SHRINK if xx > LARGEST_SQUARE else 1.0, SHRINK if yy > LARGEST_SQUARE else 1.0
        dot, xx, yy = _number_sums(x, i, x_shrink, y, j, y_shrink, m)
    for f in range(len(m.weights)):
        if f < categories:
            xy, x2, y2 = 0.5 * (x.categories[i, f] == y.categories[j, f]), 0.5, 0.5
        elif f < categories + tags:
            in_x, in_y, shared = _overlap(x, i, y, j, f - categories)
            xy, x2, y2 = shared / math.sqrt(in_x * in_y) if in_x else 1.0, 1.0, 1.0
        else:
            xy, x2, y2 = _sums(a, i, b, j, m, f - categories - tags, sifting)
        square = m.weights[f] * m.weights[f]
        dot, xx, yy = dot + square * xy, xx + square * x2, yy + square * y2
    if min(xx, yy) < ZERO_LENGTH**2:
        return 1.0
    lengths = math.sqrt(xx) * math.sqrt(yy)
    distance = (lengths - dot) / lengths
    return 0.0 if distance < COSINE_NOISE else distance


@inlined
def rank_of(points: Points, row: int, queries: Points, query: int, m: Measure, sifting: bool) -> int:
    """`sifting` adds up in any order, and then again in order if that could round to another float32."""
    while True:
        if m.cosine:
            distance = _cosine(points, row, queries, query, m, sifting)
        else:
            distance = _minkowski(points, row, queries, query, m, sifting)
        error = m.vector_ends[-1] * 2.0**-50 * (1.0 if m.cosine else distance)
        if not sifting or np.float32(distance - error) == np.float32(distance + error):
            return bits_of(np.float32(distance)) << 32 | row
        sifting = False


@kernel
def rank(points: Points, queries: Points, m: Measure, which: Any, found: Any, count: int, ranks: Any) -> None:
    """Insert the first `count` rows found for each query into its ranks, which hold no row yet."""
    for query in which:
        for i in range(count):
            row = found[query, i] & NOBODY
            if row == NOBODY:
                break
            insert(ranks[query, : (i // FAN + 1) * FAN], rank_of(points, row, queries, query, m, False))
