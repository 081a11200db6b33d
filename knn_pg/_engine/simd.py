"""The innermost loops, as vector instructions. LLVM maps them onto whatever width the processor has.

Left to itself it keeps the running sums in memory, which is several times slower.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba import extending, types
from numba.core import cgutils, config

LEAF = 64  # Rows in a leaf.
FAN = 16  # Children of a node, and ranks in a block of a sorted list.
CHUNK = 64  # Dimensions of a packed sketch between one look at the bound and the next.
# Whether the sums of three queries over a leaf fit in the registers.
WIDE_REGISTERS = "+avx512f" in (getattr(config, "CPU_FEATURES", None) or get_host_cpu_features().flatten())
VISITED = 0x7FFFFFFF
L1, L2, LMAX = 1, 2, 0
OPEN = 4  # Added to L1 or L2: a query's NaN counts as no gap. Under LMAX it always does.

intrinsic: Callable[[Any], Any] = extending.intrinsic  # Callers do not pass the first parameter.
_FLOAT, _INT, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)


class _Lanes:
    """Builds operations on vectors of one width."""

    def __init__(self, builder: Any, width: int) -> None:
        self.builder, self.width = builder, width

    def load(self, pointer: Any, offset: Any) -> Any:
        return self.builder.load(self._at(pointer, offset), align=4)

    def store(self, vector: Any, pointer: Any, offset: Any) -> None:
        self.builder.store(vector, self._at(pointer, offset), align=4)

    def spread(self, scalar: Any) -> Any:
        blank = ir.Constant(ir.VectorType(scalar.type, self.width), ir.Undefined)
        first = self.builder.insert_element(blank, scalar, _INT(0))
        return self.builder.shuffle_vector(first, blank, self.integers([0] * self.width))

    def integers(self, values: Any) -> Any:
        return ir.Constant(ir.VectorType(_INT, self.width), list(values))

    def larger(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def call(self, name: str, returns: Any, *arguments: Any) -> Any:
        kind = {_FLOAT: "f32", _INT: "i32", _LONG: "i64"}[arguments[0].type.element]
        signature = ir.FunctionType(returns, [each.type for each in arguments])
        name = f"llvm.{name}.v{self.width}{kind}"
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def within(self, distances: Any, bound: Any) -> Any:
        """A bit for each lane."""
        passes = self.builder.fcmp_ordered("<=", distances, self.spread(bound))
        bits = self.builder.bitcast(passes, ir.IntType(self.width))
        return bits if self.width == 64 else self.builder.zext(bits, _LONG)

    def multiply_pairs(self, a: Any, b: Any) -> Any:
        """Each lane holds two 16-bit integers. Gives the sum of their two products, which is one instruction."""
        halves, wide = (ir.VectorType(kind, 2 * self.width) for kind in (ir.IntType(16), _INT))
        products = self.builder.mul(*(self.builder.sext(self.builder.bitcast(each, halves), wide) for each in (a, b)))
        picks = (self.integers(range(first, 2 * self.width, 2)) for first in (0, 1))
        return self.builder.add(*(self.builder.shuffle_vector(products, products, each) for each in picks))

    def accumulate(self, norm: Any, dims: Any, bounds: list[Any], gaps: Callable[[Any], list[Any]]) -> list[Any]:
        """For each bound, add up one of gaps(dimension), squared under L2. Stops once all are past their bounds."""
        b = self.builder
        zero = ir.Constant(ir.VectorType(_FLOAT, self.width), None)
        totals = [cgutils.alloca_once_value(b, zero) for _ in bounds]
        steps = {
            L1: lambda so_far, g: b.fadd(so_far, self.call("fabs", g.type, g)),
            L2: lambda so_far, g: self.call("fmuladd", g.type, g, g, so_far),
            LMAX: lambda so_far, g: self.larger(self.call("fabs", g.type, g), so_far),
        }
        for code in (L1, L2):
            steps[code + OPEN] = lambda so_far, g, step=steps[code]: step(so_far, steps[LMAX](zero, g))  # type: ignore[misc]
        done = b.append_basic_block()
        for code, step in steps.items():
            with (
                b.if_then(b.icmp_signed("==", norm, _LONG(code))),
                cgutils.for_range_slice(b, _LONG(0), dims, _LONG(16)) as (start, _),
            ):
                end = b.add(start, _LONG(16))
                end = b.select(b.icmp_signed("<", end, dims), end, dims)
                with cgutils.for_range_slice(b, start, end, _LONG(1)) as (dimension, _):
                    for total, gap in zip(totals, gaps(dimension), strict=True):
                        b.store(step(b.load(total), gap), total)
                near = reduce(b.or_, map(self.within, map(b.load, totals), bounds, strict=True))
                with b.if_then(b.icmp_signed("==", near, _LONG(0))):
                    b.branch(done)
        b.branch(done)
        b.position_at_end(done)
        return [b.load(total) for total in totals]

    def _at(self, pointer: Any, offset: Any) -> Any:
        vector = ir.VectorType(pointer.type.pointee, self.width)
        return self.builder.bitcast(self.builder.gep(pointer, [offset]), vector.as_pointer())


def _pointers(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """The arguments, with each array replaced by the address of its data."""
    return [
        context.make_array(kind)(context, builder, each).data if isinstance(kind, types.Array) else each
        for kind, each in zip(signature.args, arguments, strict=True)
    ]


@intrinsic
def measure_leaf(_: Any, leaf: Any, queries: Any, dims: Any, norm: Any, bounds: Any, out: Any) -> Any:
    """For each of a tuple of queries, store the distance to each row of a (dims, LEAF) leaf in a row of `out`.

    Returns for each query a bit for each row that is within its bound.
    """

    def build(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        leaf, given, dims, norm, bounds, out = _pointers(context, b, signature, arguments)
        lanes, bounds = _Lanes(b, LEAF), cgutils.unpack_tuple(b, bounds)
        points = [context.make_array(queries.dtype)(context, b, each).data for each in cgutils.unpack_tuple(b, given)]

        def gaps(j: Any) -> list[Any]:
            rows = lanes.load(leaf, b.mul(j, _LONG(LEAF)))
            return [b.fsub(rows, lanes.spread(b.load(b.gep(point, [j])))) for point in points]

        distances = lanes.accumulate(norm, dims, bounds, gaps)
        for i, each in enumerate(distances):
            lanes.store(each, out, _LONG(i * LEAF))
        return context.make_tuple(b, signature.return_type, list(map(lanes.within, distances, bounds, strict=True)))

    return types.UniTuple(types.int64, len(queries))(leaf, queries, types.int64, types.int64, bounds, out), build


@intrinsic
def measure_packed(_: Any, leaf: Any, queries: Any, cells: Any, bounds: Any, out: Any) -> Any:
    """The same for packed sketches, by squared Euclidean distance. The registers hold a quarter of a leaf."""

    def build(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        leaf, given, cells, bounds, out = _pointers(context, b, signature, arguments)
        lanes, bounds = _Lanes(b, LEAF // 4), cgutils.unpack_tuple(b, bounds)
        points = [context.make_array(queries.dtype)(context, b, each).data for each in cgutils.unpack_tuple(b, given)]
        leaf, *points = (b.bitcast(each, _INT.as_pointer()) for each in (leaf, *points))
        floats, zero = ir.VectorType(_FLOAT, lanes.width), lanes.integers([0] * lanes.width)
        near = [cgutils.alloca_once_value(b, _LONG(0)) for _ in points]
        with cgutils.for_range_slice(b, _LONG(0), _LONG(LEAF), _LONG(lanes.width)) as (first, _):
            totals, done = [cgutils.alloca_once_value(b, zero) for _ in points], b.append_basic_block()

            def add(cell: Any, combine: Callable[[Any, Any], Any]) -> None:
                rows = lanes.load(leaf, b.add(b.mul(cell, _LONG(LEAF)), first))
                for total, point in zip(totals, points, strict=True):
                    b.store(b.add(b.load(total), combine(rows, lanes.spread(b.load(b.gep(point, [cell]))))), total)

            with cgutils.for_range_slice(b, _LONG(0), cells, _LONG(CHUNK // 2 + 1)) as (start, _):
                end = b.add(start, _LONG(CHUNK // 2))
                with cgutils.for_range_slice(b, start, end, _LONG(1)) as (cell, _):
                    add(cell, lanes.multiply_pairs)
                add(end, b.add)
                distances = [b.sitofp(b.load(total), floats) for total in totals]
                still_near = reduce(b.or_, map(lanes.within, distances, bounds, strict=True))
                with b.if_then(b.icmp_signed("==", still_near, _LONG(0))):
                    b.branch(done)
            for i, total in enumerate(totals):
                whole = b.sitofp(b.load(total), floats)
                lanes.store(whole, out, b.add(first, _LONG(i * LEAF)))
                b.store(b.or_(b.load(near[i]), b.shl(lanes.within(whole, bounds[i]), first)), near[i])
            b.branch(done)
            b.position_at_end(done)
        return context.make_tuple(b, signature.return_type, list(map(b.load, near)))

    return types.UniTuple(types.int64, len(queries))(leaf, queries, types.int64, bounds, out), build


@intrinsic
def measure_boxes(_: Any, node: Any, query: Any, dims: Any, norm: Any, bound: Any, out: Any) -> Any:
    """The same for the boxes of a (dims, 2, FAN) node. Stores each distance's bits, ending in its lane."""

    def build(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        node, query, dims, norm, bound, out = _pointers(context, b, signature, arguments)
        lanes = _Lanes(b, FAN)

        def gap(j: Any) -> Any:
            at, q = b.mul(j, _LONG(2 * FAN)), lanes.spread(b.load(b.gep(query, [j])))
            below, above = b.fsub(lanes.load(node, at), q), b.fsub(q, lanes.load(node, b.add(at, _LONG(FAN))))
            return lanes.larger(lanes.larger(below, above), ir.Constant(q.type, None))

        (distances,) = lanes.accumulate(norm, dims, [bound], lambda j: [gap(j)])
        bits = b.and_(b.bitcast(distances, ir.VectorType(_INT, FAN)), lanes.integers([-FAN] * FAN))
        lanes.store(b.or_(bits, lanes.integers(range(FAN))), out, _LONG(0))
        return lanes.within(distances, bound)

    return types.int64(node, query, types.int64, types.int64, types.float32, out), build


@intrinsic
def pop_smallest(_: Any, boxes: Any) -> Any:
    """Take the smallest of what measure_boxes stored, and leave VISITED in its place."""

    def build(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        (boxes,) = _pointers(context, b, signature, arguments)
        lanes = _Lanes(b, FAN)
        all_of_them = lanes.load(boxes, _LONG(0))
        smallest = lanes.call("vector.reduce.smin", _INT, all_of_them)
        taken = b.icmp_signed("==", all_of_them, lanes.spread(smallest))
        lanes.store(b.select(taken, lanes.integers([VISITED] * FAN), all_of_them), boxes, _LONG(0))
        return smallest

    return types.int32(boxes), build


@intrinsic
def insert_in_block(_: Any, ranks: Any, start: Any, before: Any, new: Any) -> Any:
    """One block's part in inserting into a sorted list, without a branch. `before` precedes the block."""

    def build(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        ranks, start, before, new = _pointers(context, b, signature, arguments)
        lanes = _Lanes(b, FAN)
        block = lanes.load(ranks, start)
        shifted = b.shuffle_vector(block, lanes.spread(before), lanes.integers([FAN, *range(FAN - 1)]))
        moved = lanes.call("smax", block.type, shifted, lanes.spread(new))
        lanes.store(lanes.call("smin", block.type, block, moved), ranks, start)
        return context.get_dummy_value()

    return types.void(ranks, types.int64, types.int64, types.int64), build


@intrinsic
def shift_block(_: Any, ranks: Any, start: Any) -> Any:
    """The same for a block that lies wholly after the new rank."""

    def build(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        (ranks, start), lanes = _pointers(context, b, signature, arguments), _Lanes(b, FAN)
        lanes.store(lanes.load(ranks, b.sub(start, _LONG(1))), ranks, start)
        return context.get_dummy_value()

    return types.void(ranks, types.int64), build


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, b, signature, given: b.cttz(given[0], ir.IntType(1)(1))


@intrinsic
def bits_of(_: Any, number: Any) -> Any:
    """A float32's bits. They sort as the number does, if it is not negative."""
    return types.int64(types.float32), lambda context, b, _, given: b.sext(b.bitcast(given[0], _INT), _LONG)


@intrinsic
def float_of(_: Any, bits: Any) -> Any:
    return types.float32(types.int64), lambda context, b, _, given: b.bitcast(b.trunc(given[0], _INT), _FLOAT)
