"""The table that a load fills: its columns, and how values get into them without loss."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knn_pg._db import binary_copy
from knn_pg._db.steps import CopyIn, Query, Steps, identifier, row
from knn_pg._inputs.reading import Bound, Locate, shown
from knn_pg._progress import progress
from knn_pg.errors import InvalidInput

NUMBER_TYPES = ("bigint", "double precision", "numeric")

_KINDS_OF_TYPES = {
    "numeric": "decimal",
    "date": "date",
    "time without time zone": "time",
    "timestamp without time zone": "timestamp",
    "timestamp with time zone": "instant",
}
_KINDS_OF_CATEGORIES = {"N": "amount", "B": "boolean", "S": "text", "E": "text", "A": "tags"}

_BLOCK_BYTES = 4 * 2**20
_STAGE = "pg_temp.knn_pg_load"

_COLUMNS = """
SELECT a.attname, format_type(a.atttypid, a.atttypmod), t.typcategory::text,
       a.attgenerated <> '', pg_get_serial_sequence($1::text, a.attname)
FROM pg_attribute a
JOIN pg_type t ON t.oid = a.atttypid
WHERE a.attrelid = $1::text::regclass AND a.attnum > 0 AND NOT a.attisdropped
ORDER BY a.attnum
"""
_PRIMARY_KEY = """
SELECT a.attname FROM pg_constraint k JOIN pg_attribute a ON a.attrelid = k.conrelid AND a.attnum = ANY (k.conkey)
WHERE k.conrelid = $1::text::regclass AND k.contype = 'p' ORDER BY array_position(k.conkey, a.attnum)
"""


class Column(NamedTuple):
    name: str
    type: str
    category: str  # pg_type's letter: N for numbers, S for strings, D for dates and times, B for booleans.
    generated: bool
    sequence: str | None


def bind_column(column: Column) -> Bound:
    """Return how to parse cells for `column`, whatever type they would suggest themselves."""
    if re.search(r"\b(vector|halfvec)\(", column.type):
        return Bound("vector")
    kind = _KINDS_OF_TYPES.get(re.sub(r"\(.*\)", "", column.type)) or _KINDS_OF_CATEGORIES.get(column.category)
    return Bound(kind or "literal", column.type in ("smallint", "integer", "bigint"))


def has_uninferable_type(column: Column) -> bool:
    """Whether its values in a file would suggest another type, so that a replacement must parse them as it does now.

    That holds for arrays, intervals, times, JSON, ranges and geometric types.
    """
    return column.category in "ATRG" or bool(re.match(r"(time|jsonb?)\b", column.type))


def describe(table: str) -> Steps[dict[str, Column]]:
    rows = yield Query(_COLUMNS, (table,))
    return {name: Column(name, *rest) for name, *rest in rows}


def primary_key(table: str) -> Steps[list[str]]:
    return [name for (name,) in (yield Query(_PRIMARY_KEY, (table,)))]


def fill(table: str, data: pa.Table, types: Mapping[str, str], locate: Locate) -> Steps[None]:
    """Add rows whose columns have these SQL types to the table's columns of the same names."""
    _check_vectors(data, locate)
    columns = yield from describe(table)
    guarded = yield from row("SELECT 1 WHERE row_security_active($1::text)", table)  # Then COPY is refused.
    if guarded or any(kind == "numeric" or kind != columns[name].type for name, kind in types.items()):
        yield from _fill_by_casting(table, data, types, columns, locate)
    else:
        yield from _copy(f"{table} ({', '.join(map(identifier, types))})", data)


def _check_vectors(data: pa.Table, locate: Locate) -> None:
    for name, column in zip(data.column_names, data.columns, strict=True):
        if pa.types.is_fixed_size_list(column.type):
            first = pc.index(pc.is_finite(pc.list_flatten(column)).fill_null(False), False).as_py()
            if first >= 0:
                place = np.flatnonzero(column.is_valid())[first // column.type.list_size]
                raise InvalidInput(
                    f"On {locate(int(place))}, column {name!r} holds a vector with a missing or infinite"
                    " number, which pgvector cannot store. Correct it, or leave the whole vector out."
                )


def _copy(target: str, data: pa.Table) -> Steps[None]:
    size = max(1, _BLOCK_BYTES * len(data) // (data.nbytes + 4 * len(data) * data.num_columns))

    def blocks() -> Iterator[bytes | memoryview]:
        yield binary_copy.HEADER
        for start in range(0, len(data), size):
            block = data.slice(start, size)
            yield binary_copy.encode([_sendable(column) for column in block.columns])
            advance(len(block))
        yield binary_copy.TRAILER

    with progress("Loading", len(data)) as advance:
        yield CopyIn(f"COPY {target} FROM STDIN (FORMAT binary)", blocks())


def _sendable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.string()) if pa.types.is_decimal(column.type) else column


def _fill_by_casting(
    table: str, data: pa.Table, types: Mapping[str, str], columns: Mapping[str, Column], locate: Locate
) -> Steps[None]:
    """Stage the rows as they are, so that Postgres converts them to any type that it has."""
    staged = [f"c{i} {'text' if kind == 'numeric' else kind}" for i, kind in enumerate(types.values())]
    yield Query(f"CREATE TABLE {_STAGE} (place bigint, {', '.join(staged)})")
    yield from _copy(_STAGE, data.add_column(0, "", pa.array(np.arange(len(data)))))
    casts = []
    for i, (name, kind) in enumerate(types.items()):
        casts.append((yield from _checked_cast(f"c{i}", kind, columns[name], locate)))
    yield Query(
        f"INSERT INTO {table} ({', '.join(map(identifier, types))}) OVERRIDING SYSTEM VALUE"
        f" SELECT {', '.join(casts)} FROM {_STAGE} ORDER BY place; DROP TABLE {_STAGE}"
    )


def _checked_cast(staged: str, kind: str, column: Column, locate: Locate) -> Steps[str]:
    """SQL for a staged column in the table's type. Casts round and truncate, so each is tried both ways."""
    if kind == column.type:
        return f"{staged}::{kind}"
    if column.category == "D" and "with time zone" in column.type and kind in ("date", "timestamp without time zone"):
        utc = f"({staged}::timestamp AT TIME ZONE 'UTC')"  # As in a query, whatever the session's zone.
        return (yield from _checked_cast(utc, "timestamp with time zone", column, locate))
    numbers = column.category == "N" and kind in NUMBER_TYPES
    cast = f"{staged}::text{'::numeric' if numbers else ''}::{column.type}"
    changed = _changes(staged, cast, kind, column)
    problem = f"column {column.name!r} does not fit the table's type {column.type}"
    remedy = "Correct it, or change the type of the table's column."
    try:
        lost = yield from row(f"SELECT place, {staged}::text FROM {_STAGE} WHERE {changed} ORDER BY 1 LIMIT 1")
    except InvalidInput as error:
        raise InvalidInput(f"A value in {problem}: {error} {remedy}") from error
    if lost:
        raise InvalidInput(f"On {locate(lost[0])}, {shown(lost[1])} in {problem}. {remedy}")
    return cast


def _changes(staged: str, cast: str, kind: str, column: Column) -> str:
    """SQL that is true where the cast changes a value."""
    if column.category == "S" or (column.category == "N" and kind == "text"):  # 01234 would lose its zero.
        return f"{cast}::text <> {staged}::text"
    if column.category == "N" and (kind == "bigint" or column.type != "real"):  # A real asks to be rounded.
        return f"{cast}::text::numeric <> {staged}::text::numeric"
    if "with time zone" in kind and "with time zone" not in column.type:
        return f"{staged} IS NOT NULL"
    if kind.startswith("time"):
        return f"{cast}::{kind} <> {staged}"
    return f"{cast} IS NULL AND {staged} IS NOT NULL"  # Never true, but it raises if the cast does.
