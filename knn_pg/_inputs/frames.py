"""Columns that come with types (frames, Arrow and Parquet) to the few types that a CSV gives too."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from knn_pg._inputs.values import is_pgvector
from knn_pg._inputs.vectors import nullify_empty_vectors
from knn_pg.errors import InvalidInput

_is = pa.types


def frame_to_arrow(frame: Any) -> pa.Table:
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        levels = map(frame.index.get_level_values, range(frame.index.nlevels))
        index = [(level.name, level) for level in levels if level.name is not None and level.name not in frame.columns]
        return _from_columns([*index, *frame.items()])
    if hasattr(frame, "iter_columns") and "Object" in map(str, frame.dtypes):
        # Polars would hand over the addresses of such values.
        return _from_columns([(each.name, each.to_list()) for each in frame.iter_columns()])
    if hasattr(frame, "__arrow_c_stream__"):
        with suppress(pa.ArrowInvalid):  # A lone column streams too.
            return pa.table(frame)
    raise InvalidInput(
        f"A {type(frame).__name__} cannot be read as a table."
        " Give the path of a CSV, TSV, .xlsx or Parquet file, a pandas or Polars DataFrame, or an Arrow table."
    )


def converted(name: str, column: Any, convert: Callable[[Any], Any]) -> Any:
    try:
        return convert(column)
    except (pa.ArrowException, TypeError) as error:
        raise InvalidInput(
            f"Column {name!r} cannot be read: {error}. Drop it, or convert it to numbers, dates or text first."
        ) from None


def _from_columns(columns: list[tuple[Any, Any]]) -> pa.Table:
    return pa.table([converted(*column, _from_series) for column in columns], [str(name) for name, _ in columns])


def _from_series(values: Any) -> Any:
    if getattr(values, "dtype", "O") == "O" and any(map(is_pgvector, set(map(type, values)))):
        values = [each.to_list() if is_pgvector(type(each)) else each for each in values]
    try:
        return pa.array(values, from_pandas=True)
    except OverflowError:
        return pa.array(values, pa.decimal256(76), from_pandas=True)


def standardised(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = column.type
    if _is.is_dictionary(kind):  # Arrow cannot decode a dictionary of string views.
        values = pa.string() if kind.value_type == pa.string_view() else kind.value_type
        return standardised(column.cast(pa.dictionary(kind.index_type, values)).cast(values))
    if _is.is_uint64(kind) and (pc.max(column).as_py() or 0) >= 2**63:
        return column.cast(pa.decimal128(20))
    if _is.is_list(kind) or _is.is_large_list(kind) or _is.is_fixed_size_list(kind):
        return _lists(column)
    column = column.cast(_standard_type(kind), safe=not (_is.is_timestamp(kind) and kind.unit == "ns"))
    return pc.if_else(pc.is_nan(column), None, column) if _is.is_floating(column.type) else column


def convert_float_lists(column: pa.ChunkedArray, allow_vectors: bool) -> pa.ChunkedArray:
    """Convert lists of floats to vectors if they have one length, else to arrays. Return other columns unchanged."""
    if not (_is.is_nested(column.type) and _is.is_floating(column.type.value_type)):
        return column
    if allow_vectors:
        vectors = nullify_empty_vectors(column)
        lengths = pc.list_value_length(vectors).unique().drop_null().to_pylist()
        if len(lengths) == 1:
            return vectors.cast(pa.list_(pa.float32(), lengths[0]))
    return column.cast(pa.list_(pa.float64()))


def _lists(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Lists of floats are left for `convert_float_lists`, which needs the destination column."""
    element = _standard_type(column.type.value_type)
    if _is.is_dictionary(column.type.value_type):
        column = column.cast(pa.list_(pa.dictionary(column.type.value_type.index_type, element)))
    if _is.is_floating(element):
        is_native = column.type.value_type in (pa.float32(), pa.float64())
        return column if is_native else column.cast(pa.list_(element))
    if element not in (pa.string(), pa.int64(), pa.bool_()):
        raise TypeError(f"it has the type {column.type}")
    return column.cast(pa.list_(element))


def _standard_type(kind: pa.DataType) -> pa.DataType:
    if _is.is_dictionary(kind):
        return _standard_type(kind.value_type)
    if _is.is_timestamp(kind):  # Postgres keeps microseconds.
        return pa.timestamp("us", kind.tz and "UTC")
    if _is.is_boolean(kind) or _is.is_decimal(kind) or str(kind) == "extension<arrow.uuid>":
        return kind
    for belongs, standard in (
        (kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null()), pa.string()),
        (kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or _is.is_fixed_size_binary(kind), pa.binary()),
        (_is.is_integer(kind), pa.int64()),
        (_is.is_floating(kind), pa.float64()),
        (_is.is_date(kind), pa.date32()),
        (_is.is_time(kind), pa.time64("us")),
        (_is.is_duration(kind), pa.duration("us")),
    ):
        if belongs:
            return standard
    raise TypeError(f"it has the type {kind}")
