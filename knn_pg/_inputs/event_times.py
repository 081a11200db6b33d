"""The values of a `before` column without rounding, as arrays that compare as Postgres compares the column."""

import math
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from knn_pg._inputs.values import plain
from knn_pg._recipe.recipe import Column

TIMESTAMP_ORIGIN = 946_684_800  # The Unix time of 2000-01-01. Counted from there, every timestamp fits in int64.
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECONDS = 1_000_000


def get_encoding(column: Column) -> Literal["float", "integer", "date", "timestamp", "decimal"]:
    """Dates count in days from 1970, and timestamps in microseconds from 2000. Times and intervals are seconds."""
    if column.form == "date":
        return "date"
    if column.form == "timestamp":
        return "timestamp"
    return "integer" if column.is_integer else "float" if column.type in ("real", "double precision") else "decimal"


def get_dtype(column: Column) -> type:
    return {"float": np.float64, "decimal": object}.get(get_encoding(column), np.int64)


@dataclass(frozen=True, eq=False)
class EventTimes:
    """The times of some queries."""

    column: Column
    inputs: np.ndarray  # As they were given.
    # Rounded up to the column's unit, which leaves the same rows before each. Arbitrary where a time is missing.
    encoded: np.ndarray

    @classmethod
    def from_values(cls, column: Column, values: Any, rounded: np.ndarray) -> EventTimes:
        """`rounded` has the values as float64, and NaN for missing ones. Text is encoded later, by `replace_values`."""
        inputs, encoding = _to_array(values), get_encoding(column)
        if encoding == "float":
            encoded = rounded.copy()
        elif encoding == "integer" and inputs.dtype.kind == "i":
            encoded = inputs.astype(np.int64)
        elif encoding in ("date", "timestamp") and inputs.dtype.kind == "M":
            microseconds = np.where(np.isnat(inputs), 0, inputs.view(np.int64))
            encoded = -(-microseconds // (86400 * _MICROSECONDS))
            encoded = encoded if encoding == "date" else microseconds - TIMESTAMP_ORIGIN * _MICROSECONDS
        else:
            pairs = zip(
                inputs if inputs.dtype.kind == "m" else inputs.tolist(), np.isnan(rounded).tolist(), strict=True
            )
            encoded = _encode(column, [0 if is_missing else _to_exact_number(value) for value, is_missing in pairs])
        return cls(column, inputs, encoded)

    def replace_values(self, indices: list[int], exact: list[Decimal], rounded: np.ndarray) -> EventTimes:
        replacements = rounded if get_encoding(self.column) == "float" else _encode(self.column, exact)
        encoded = self.encoded.astype(np.result_type(self.encoded, replacements))
        encoded[indices] = replacements
        return replace(self, encoded=encoded)

    def take(self, indices: Any) -> EventTimes:
        return EventTimes(self.column, self.inputs[indices], self.encoded[indices])

    def to_json_values(self) -> list[Any]:
        """As a single search would send them."""
        if self.inputs.dtype.kind == "M":
            return list(map(_format_timestamp, np.datetime_as_string(self.inputs).tolist()))
        if self.inputs.dtype.kind == "m":
            return [None if np.isnat(value) else f"{_to_exact_number(value):f} seconds" for value in self.inputs]
        return list(plain(self.inputs.tolist()))


def _to_array(values: Any) -> np.ndarray:
    """NumPy would turn a frame's integers into floats if some are missing, so such a column becomes objects."""
    if not isinstance(values, list):
        array = np.asarray(values)
        if array.dtype.kind in "Mm":
            return array.astype(f"{array.dtype.kind}8[us]")
        if array.dtype.kind in "iu" or isinstance(values, np.ndarray):
            return array
        values = values.to_pylist() if hasattr(values, "to_pylist") else list(values)
    return np.fromiter(values, object, len(values))


def _to_exact_number(value: Any) -> int | Decimal:
    """A present value as knn._parse_exact_number reads it, or 0 for one that only the server can read."""
    if type(value) is int or isinstance(value, Decimal):
        return value
    if isinstance(value, np.datetime64 | np.timedelta64):
        return Decimal(int(value.astype(f"{value.dtype.kind}8[us]").view(np.int64))).scaleb(-6)
    if isinstance(value, date):
        value = value if isinstance(value, datetime) else datetime.combine(value, time())
        value = value.replace(tzinfo=value.tzinfo or UTC) - _UNIX_EPOCH
    elif isinstance(value, time) and not value.tzinfo:
        value = datetime.combine(date.min, value) - datetime.min
    if isinstance(value, timedelta):
        return Decimal((value.days * 86400 + value.seconds) * _MICROSECONDS + value.microseconds).scaleb(-6)
    if isinstance(value, Fraction):
        value = float(value)
    value = plain(value)
    return Decimal(repr(value)) if isinstance(value, float) else int(value) if isinstance(value, int) else 0


def _encode(column: Column, numbers: list[Any]) -> np.ndarray:
    encoding = get_encoding(column)
    if encoding == "decimal":
        return np.array(numbers, object)
    if encoding == "integer":
        units = list(map(math.ceil, numbers))
    else:
        scale, unit, origin = (1, 86400, 0) if encoding == "date" else (_MICROSECONDS, 1, TIMESTAMP_ORIGIN)
        ratios = (number.as_integer_ratio() for number in numbers)
        units = [-(-numerator * scale // (denominator * unit)) - origin * scale for numerator, denominator in ratios]
    try:
        return np.array(units, np.int64)
    except OverflowError:  # Python's integers compare exactly with the rows' int64.
        return np.array(units, object)


def _format_timestamp(text: str) -> str | None:
    """NumPy has a year 0, which Postgres calls 1 BC."""
    if text == "NaT":
        return None
    year, rest = int(text[: text.index("-", 1)]), text[text.index("-", 1) :]
    return text if year > 0 else f"{1 - year:04d}{rest} BC"
