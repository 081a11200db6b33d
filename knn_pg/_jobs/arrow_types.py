"""The Arrow type of each SQL type in a job's result."""

from contextlib import suppress
from decimal import Decimal
from itertools import accumulate
from typing import Any

import pyarrow as pa

_ARROW_TYPES = {
    "smallint": pa.int16(),
    "integer": pa.int32(),
    "bigint": pa.int64(),
    "real": pa.float32(),
    "double precision": pa.float64(),
    "boolean": pa.bool_(),
    "uuid": pa.uuid(),
    "bytea": pa.binary(),
    "date": pa.date32(),
    "time without time zone": pa.time64("us"),
    "timestamp without time zone": pa.timestamp("us"),
    "timestamp with time zone": pa.timestamp("us", "UTC"),
    "interval": pa.duration("us"),
}


def get_select_expression(column: str, sql_type: str) -> str:
    """SQL that returns `column` as values that `convert_rows` accepts."""
    if _is_vector(sql_type):
        return f"{column}::real[]"
    element_type = sql_type.removesuffix("[]")
    if element_type in _ARROW_TYPES or element_type == "numeric":
        return column
    return f"{column}::text{sql_type.removeprefix(element_type)}"


def convert_rows(rows: list[Any], columns: dict[str, str]) -> pa.Table:
    """`columns` maps each column's name to its SQL type."""
    arrays = [
        _convert_column([row[index] for row in rows], sql_type) for index, sql_type in enumerate(columns.values())
    ]
    return pa.table(arrays, list(columns))


def concatenate_tables(tables: list[pa.Table]) -> pa.Table:
    """The type of a `numeric` column depends on its values, so the tables' types may need widening."""
    return pa.concat_tables(tables, promote_options="permissive")


def _convert_column(values: list[Any], sql_type: str) -> pa.Array:
    """A vector or an array becomes a list. A type that Arrow lacks becomes text."""
    if sql_type.endswith("[]") or _is_vector(sql_type):
        lists = [_flatten_array(each or []) for each in values]
        element_type = "real" if _is_vector(sql_type) else sql_type.removesuffix("[]")
        elements = _convert_column([element for each in lists for element in each], element_type)
        offsets = pa.array([0, *accumulate(map(len, lists))], pa.int32())
        return pa.ListArray.from_arrays(offsets, elements, mask=pa.array([each is None for each in values], pa.bool_()))
    if sql_type == "numeric":
        return _convert_decimals(values)
    return pa.array(values, _ARROW_TYPES.get(sql_type, pa.string()))


def _convert_decimals(values: list[Decimal | None]) -> pa.Array:
    """Use a decimal type, unless a value is not finite or needs more digits than Arrow has."""
    if all(each is None for each in values):
        return pa.nulls(len(values), pa.decimal128(1))
    if all(each is None or each.is_finite() for each in values):
        with suppress(pa.ArrowInvalid):
            return pa.array(values)
    return pa.array([None if each is None else float(each) for each in values], pa.float64())


def _flatten_array(values: list[Any]) -> list[Any]:
    return [element for each in values for element in (_flatten_array(each) if isinstance(each, list) else [each])]


def _is_vector(sql_type: str) -> bool:
    return sql_type.rpartition(".")[2] in ("vector", "halfvec")
