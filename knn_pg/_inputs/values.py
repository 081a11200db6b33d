"""Single values between Python and the text or JSON that SQL takes and gives."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from datetime import date, datetime, time, timedelta
from decimal import MAX_PREC, Context, Decimal
from enum import Enum
from functools import partial
from itertools import islice
from typing import Any

from knn_pg._inputs.names import match_name
from knn_pg._inputs.nesting import MAX_NESTING_DEPTH, create_nesting_error
from knn_pg._recipe.recipe import Column, CompositeKey, Recipe
from knn_pg.errors import InvalidInput

MOST_VALUES = 10_000_000  # In one list, such as the keys of among=.

TEXT_FORMS = ("text", "padded", "caseless")
_UNROUNDED = Context(prec=MAX_PREC)

# Escapes would fail in a database whose encoding is SQL_ASCII.
as_json = partial(json.dumps, ensure_ascii=False)


def _or_text(parse: Callable[[str], Any], text: str) -> Any:
    """Python has no infinite dates, and none before the year 1 or after 9999."""
    try:
        return parse(text)
    except ValueError:
        return text


_PARSERS: dict[str, Any] = {
    "real": float,
    "bool": {"true": True, "false": False}.__getitem__,
    "date": partial(_or_text, date.fromisoformat),
    "timestamp": partial(_or_text, datetime.fromisoformat),
    "time": partial(_or_text, time.fromisoformat),
    "bytes": lambda text: bytes.fromhex(text[2:]),
}


def parser(column: Column) -> Any:
    """The function from a key's or a label's text to its value."""
    if isinstance(column, CompositeKey):
        return partial(_composite, [parser(part) for part in column.parts])
    if column.form == "uuid":
        from uuid import UUID  # It takes a tenth of the time that importing the client does.

        return UUID
    if column.form == "number":
        return int if column.is_integer else Decimal if column.type == "numeric" else float
    return _PARSERS.get(column.form, str)


def _composite(parsers: list[Any], text: str) -> tuple[Any, ...]:
    parts = zip(parsers, json.loads(text, parse_float=str), strict=True)
    return tuple(part if isinstance(part, bool) else parse(part) for parse, part in parts)


def is_missing(value: Any) -> bool:
    if isinstance(value, float | Decimal):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def is_pgvector(kind: type) -> bool:
    """Whether it is pgvector-python's Vector, HalfVector or SparseVector, which have no length."""
    return hasattr(kind, "to_list") and hasattr(kind, "dimensions")


class Numeral(str):
    """A number or a truth value where text is wanted. Whatever read it first has forgotten how it was spelled."""


def digits(text: str) -> str:
    """A number as a label, as knn._digits has it."""
    return format(_UNROUNDED.plus(Decimal(text).normalize(_UNROUNDED)), "f")


def as_label(value: Any) -> Any:
    """A plain value for a text column: 2.0 is 2, as it was before a blank made floats of its column."""
    if not isinstance(value, int | float):
        return value
    return Numeral(json.dumps(value) if isinstance(value, bool) else digits(repr(value)))


def listed(values: Iterable[Any], what: str, most: int = MOST_VALUES) -> list[Any]:
    """As a list, but a vast range or an endless generator is refused before it fills the memory."""
    if isinstance(values, Sized):
        _check_size(values, what, most)
        return values if type(values) is list else list(values)
    return listed(list(islice(values, most + 1)), what, most)


def _check_size(values: Sized, what: str, most: int) -> None:
    if len(values[: most + 1] if isinstance(values, range) else values) > most:  # A range can outgrow len().
        raise InvalidInput(f"{what} has more than {most:,} values, which is the limit. Give fewer.")


def plain(value: Any, depth: int = 0) -> Any:
    """In types that JSON has. Dates and the like become text that Postgres reads back as the same value."""
    if isinstance(value, str) and "\0" in value:
        raise InvalidInput(f"{value[:60]!r} holds a NUL character, which Postgres text cannot. Remove it.")
    if type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)):
        return value
    if depth > MAX_NESTING_DEPTH:
        raise create_nesting_error("An argument")
    if is_missing(value):
        return None
    if isinstance(value, Enum):
        return value.value if isinstance(value, str | int) else value.name
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(float(value))
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral() else str(value)
    if isinstance(value, Mapping):
        return {str(name): plain(each, depth + 1) for name, each in value.items()}
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f} seconds"
    if isinstance(value, bytes):
        return "\\x" + value.hex()
    if type(value).__module__ == "numpy" and value.dtype.kind in "Mm":
        value = value.astype(f"{value.dtype.kind}8[us]")  # Nanoseconds would turn into a bare integer.
    for convert in ("tolist", "to_list", "to_pylist"):
        if hasattr(value, convert):
            return plain(getattr(value, convert)(), depth)
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [plain(each, depth + 1) for each in listed(value, "A list")]
    return str(value)


def as_text(value: Any) -> str | None:
    """A key or a label."""
    value = plain(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, list):  # A composite key.
        value = [int(part) if isinstance(part, float) and part.is_integer() else part for part in value]
    return value if value is None or isinstance(value, str) else as_json(value)


def key_texts(keys: Any, option: str) -> list[str] | None:
    if keys is None:
        return None
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InvalidInput(f"{option} is {keys!r}. Give a list of keys, such as {option}=[{keys!r}].")
    if isinstance(keys, Sized):
        _check_size(keys, option, MOST_VALUES)  # An array stays one: it has a quick way to its values.
    else:
        keys = listed(keys, option)
    return [text for key in plain(keys) if (text := as_text(key)) is not None]


def filter_of(filter: Any, option: str = "filter") -> dict[str, Any] | None:
    if filter is not None and not isinstance(filter, Mapping):
        raise InvalidInput(f"{option} is {filter!r}. Give a mapping, such as {{'price': {{'lt': 500_000}}}}.")
    return plain(filter) if filter else None


def as_mapping(row: Any) -> Any:
    """A row that has names (a pandas Series, a named tuple, a frame of one row) as a mapping."""
    if hasattr(row, "columns") and len(row) == 1:
        return {name: plain(row[name])[0] for name in getattr(row, "column_names", row.columns)}
    if is_pgvector(type(row)):
        return row.to_list()
    if hasattr(row, "_asdict"):
        return row._asdict()
    if hasattr(row, "keys") and not isinstance(row, Mapping) and any(isinstance(n, str) for n in row.index):
        return dict(row.items())
    return row


def query_of(recipe: Recipe, row: Any) -> Any:
    """One query as SQL takes it, which is where it is checked."""
    row = as_mapping(row)
    if not isinstance(row, Mapping):
        return plain(row)
    wanted = (column.name for column in recipe.asked)
    found = ((name, name if name in row else match_name(name, map(str, row))) for name in wanted)
    return {name: plain(row[given]) for name, given in found if given in row}
