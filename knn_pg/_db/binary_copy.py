"""Columns to the bytes of COPY ... FROM STDIN (FORMAT binary), a block of rows at a time.

A row is a count of fields, then each field as its length (-1 for NULL) and its big-endian bytes.
Postgres converts nothing here: each column must have exactly the type of the one it goes into.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
TRAILER = b"\xff\xff"

_DAYS_BEFORE_2000 = 10_957  # Postgres counts time from 2000, and Arrow from 1970.
_ELEMENT_OIDS = {"bool": 16, "int64": 20, "string": 25, "double": 701}


def encode(columns: Sequence[Any]) -> bytes | memoryview:
    """One block of rows, from Arrow or NumPy columns of equal length.

    In NumPy, a 2-D array is a column of pgvector values (halfvec if it is float16), and an array of objects is text.
    In Arrow, a list of fixed size is a pgvector value, and any other list is an array.
    """
    if len(columns[0]) == 0:
        return b""
    if all(isinstance(column, np.ndarray) and column.dtype.kind in "bif" for column in columns):
        return _fixed_rows([_fixed_values(column) for column in columns])
    arrays = [_as_arrow(column) for column in columns]
    if all(_has_fixed_width(array) and not array.null_count for array in arrays):
        return _fixed_rows([_arrow_values(array) for array in arrays])
    counts = _binary(np.full(len(arrays[0]), len(arrays), ">i2"))
    rows = _joined(counts, *(part for array in arrays for part in _field(array)))
    _, offsets, data = rows.buffers()
    return memoryview(data).cast("B")[: np.frombuffer(offsets, np.int32)[len(rows)]]


def _fixed_rows(columns: list[np.ndarray]) -> memoryview:
    fields = [field for column in columns for field in (np.array(column.itemsize, ">i4"), column)]
    return _records(len(columns[0]), np.array(len(columns), ">i2"), *fields).view(np.uint8).data


def _records(count: int, *fields: np.ndarray) -> np.ndarray:
    """These fields side by side, in big-endian order and without padding."""
    layout = [(f"f{i}", field.dtype.newbyteorder(">"), field.shape[1:]) for i, field in enumerate(fields)]
    records = np.empty(count, layout)
    for i, field in enumerate(fields):
        records[f"f{i}"] = field
    return records


def _fixed_values(column: np.ndarray) -> np.ndarray:
    if column.ndim == 1:
        return column
    width = np.array(column.shape[1], np.int16)
    values = column if column.dtype == np.float16 else column.astype(np.float32, copy=False)
    return _records(len(column), width, np.array(0, np.int16), values)


def _as_arrow(column: Any) -> Any:
    import pyarrow as pa

    if not isinstance(column, np.ndarray):
        return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if column.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(pa.array(column.ravel()), column.shape[1])
    return pa.array(column, pa.string() if column.dtype.kind in "OU" else None)


def _has_fixed_width(array: Any) -> bool:
    import pyarrow as pa

    return bool(pa.types.is_primitive(array.type) or pa.types.is_fixed_size_list(array.type))


def _arrow_values(array: Any) -> np.ndarray:
    """The values of an array of fixed width that has no nulls."""
    import pyarrow as pa

    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        return _fixed_values(array.flatten().to_numpy().reshape(len(array), kind.list_size))
    if pa.types.is_date(kind):
        return array.cast(pa.date32()).view(pa.int32()).to_numpy() - np.int32(_DAYS_BEFORE_2000)
    if pa.types.is_timestamp(kind):
        microseconds = array.cast(pa.timestamp("us", kind.tz)).view(pa.int64()).to_numpy()
        return microseconds - _DAYS_BEFORE_2000 * 86_400_000_000
    if pa.types.is_time(kind):
        return array.cast(pa.time64("us")).view(pa.int64()).to_numpy()
    if pa.types.is_duration(kind):
        microseconds = array.cast(pa.duration("us")).view(pa.int64()).to_numpy()
        return _records(len(array), microseconds, np.array(0, np.int64))  # No days and no months.
    return array.to_numpy(zero_copy_only=False)


def _field(array: Any) -> tuple[Any, Any]:
    """Each value's length and its bytes."""
    import pyarrow.compute as pc

    payload = _payload(array)
    return _binary(pc.binary_length(payload).fill_null(-1).to_numpy()), payload


def _payload(array: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_list(array.type):
        return _array_payload(array)
    if not _has_fixed_width(array):
        return array.cast(pa.binary())
    present = array.is_valid().to_numpy(zero_copy_only=False)
    values = _binary(_arrow_values(array.drop_null()))
    return values.take(pa.array(np.cumsum(present) - 1, mask=~present)) if array.null_count else values


def _array_payload(lists: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    sizes = pc.list_value_length(lists).fill_null(0).to_numpy()
    offsets = pa.array(np.concatenate([[0], np.cumsum(sizes)]), pa.int32())
    elements = pa.ListArray.from_arrays(offsets, _joined(*_field(lists.flatten())))
    # Dimensions, flags, the elements' type, their count and the first index.
    head = (1, 0, _ELEMENT_OIDS[str(lists.type.value_type)], sizes, 1)
    heads = _binary(_records(len(lists), *(np.asarray(part, np.int32) for part in head)))
    return pc.if_else(lists.is_valid(), _joined(heads, pc.binary_join(elements, b"")), None)


def _binary(values: np.ndarray) -> Any:
    """Each value's big-endian bytes, as an Arrow array."""
    import pyarrow as pa

    data = np.ascontiguousarray(values, values.dtype.newbyteorder(">")).view(np.uint8)
    offsets = np.arange(len(values) + 1, dtype=np.int32) * values.itemsize
    return pa.Array.from_buffers(pa.binary(), len(values), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def _joined(*parts: Any) -> Any:
    import pyarrow.compute as pc

    return pc.binary_join_element_wise(*parts, b"", null_handling="replace")
