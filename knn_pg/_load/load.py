"""Load a file or a frame into a table: all of it, or none."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from knn_pg._db.steps import Query, Steps, identifier, value
from knn_pg._db.table_names import MAX_NAME_BYTES, find_table, new_table
from knn_pg._inputs.keys import check_key, key_names, with_key
from knn_pg._inputs.names import match_name
from knn_pg._inputs.reading import Options
from knn_pg._inputs.tables import Sheet, find_column
from knn_pg._load.bound import read_for
from knn_pg._load.destination import (
    NUMBER_TYPES,
    Column,
    bind_column,
    describe,
    fill,
    has_uninferable_type,
    primary_key,
)
from knn_pg._load.replacement import Replacement
from knn_pg._load.transaction import WriteTransaction, run_table_write, run_write_transaction
from knn_pg.errors import AlreadyExists, InvalidInput, Option
from knn_pg.results import Loaded

# Binary COPY reads text in the client's encoding, and casts through text must keep every digit.
_SETTINGS = {"client_encoding": "UTF8", "extra_float_digits": "1", "DateStyle": "ISO"}
_SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
_SQL_TYPES = {
    "bool": "boolean",
    "int64": "bigint",
    "double": "double precision",
    "string": "text",
    "binary": "bytea",
    "date32[day]": "date",
    "time64[us]": "time without time zone",
    "timestamp[us]": "timestamp without time zone",
    "timestamp[us, tz=UTC]": "timestamp with time zone",
    "duration[us]": "interval",
    "extension<arrow.uuid>": "uuid",
}
_VECTOR_TYPE = """
SELECT format_type(t.oid, NULL) FROM pg_extension e
JOIN pg_type t ON t.typnamespace = e.extnamespace AND t.typname = 'vector' WHERE e.extname = 'vector'
"""


def load(source: Any, table: str | None, options: Options, *, key: Any, replace: bool, append: bool) -> Steps[Loaded]:
    if replace and append:
        raise InvalidInput(
            "Replacing and appending exclude each other.",
            "Pass one of them: {} or {}.",
            Option("replace", True),
            Option("append", True),
        )
    key = key_names(key)
    name = _file_stem(source) if table is None else table
    existing = yield from _find_existing_table(name, replace or append)
    target = existing or new_table(name)
    columns = (yield from _writable_columns(existing)) if existing else {}
    # A replacement may change a column's type, unless a file cannot show that type.
    bound = {name: bind_column(column) for name, column in columns.items() if append or has_uninferable_type(column)}
    sheet = yield from read_for(target, bound, source, options)

    def write_table(transaction: WriteTransaction) -> Steps[Loaded]:
        # Another transaction may have created, altered or dropped the table while the source was read.
        table = yield from _find_existing_table(name, replace or append)
        if table is None:
            work = _create(transaction, table := new_table(name), sheet, key)
        elif append:
            work = _append(table, sheet, key, (yield from _writable_columns(table)))
        else:
            work = _replace(Replacement(transaction, table, "table"), sheet, key, (yield from _writable_columns(table)))
        return (yield from _finished(work, table, len(sheet.table)))

    return (yield from run_table_write(run_write_transaction(write_table, _SETTINGS)))


def _find_existing_table(name: str, may_exist: bool) -> Steps[str | None]:
    if (table := (yield from find_table(name))) and not may_exist:
        raise AlreadyExists(
            f"Table {table} already exists.",
            "Pass {} or {}, or name another with {}.",
            Option("replace", True),
            Option("append", True),
            Option("table"),
        )
    return table


def _file_stem(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        raise InvalidInput("Only a path gives the table a name.", "Pass one, as in {}.", Option("table", "houses"))
    stem = Path(os.fspath(source).removesuffix(".gz")).stem or "_"
    return identifier(stem) if "." in stem or '"' in stem else stem  # sales.2024 names no schema.


def _writable_columns(table: str) -> Steps[dict[str, Column]]:
    if (yield from value("SELECT relkind NOT IN ('r', 'p') FROM pg_class WHERE oid = $1::regclass", table)):
        raise InvalidInput(f"{table} is not a table, so it cannot be loaded.", "Name another with {}.", Option("table"))
    return {name: column for name, column in (yield from describe(table)).items() if not column.generated}


def _finished(work: Steps[None], table: str, rows: int) -> Steps[Loaded]:
    yield from work
    yield Query(f"ANALYZE {table}")
    columns = (yield from describe(table)).values()
    name = yield from value("SELECT $1::regclass::text", table)
    key = yield from primary_key(table)
    return Loaded(
        name, rows, key[0] if len(key) == 1 else key or None, {column.name: column.type for column in columns}
    )


def _create(transaction: WriteTransaction, table: str, sheet: Sheet, given_key: list[str] | None) -> Steps[None]:
    data, key = with_key(sheet, given_key)
    for name in data.column_names:
        if name in _SYSTEM_COLUMNS or len(name.encode()) > MAX_NAME_BYTES or "\0" in name:
            raise InvalidInput(
                f"Postgres cannot name a column {name!r}: it takes {MAX_NAME_BYTES} bytes at most, and keeps"
                f" {', '.join(_SYSTEM_COLUMNS)} for itself. Rename the column."
            )
    types = yield from _sql_types(data)
    definitions = {name: f"{identifier(name)} {kind}" for name, kind in types.items()}
    for name in key:
        definitions[name] += " NOT NULL"
    if given_key is None and types[key[0]] == "bigint":
        definitions[key[0]] += " GENERATED BY DEFAULT AS IDENTITY"
    yield from transaction.create_table(table, f"({', '.join(definitions.values())})")
    yield from _add_rows(table, Sheet(data, sheet.locate))
    # Cheaper once the rows are in.
    yield Query(f"ALTER TABLE {table} ADD PRIMARY KEY ({', '.join(map(identifier, key))})")


def _append(table: str, sheet: Sheet, key: list[str] | None, columns: Mapping[str, Column]) -> Steps[None]:
    names = [find_column(name, columns, f"to fill in {table}") for name in sheet.table.column_names]
    if len(set(names)) < len(names):
        raise InvalidInput(f"Two columns would fill {max(names, key=names.count)!r} in {table}. Drop one.")
    own = yield from primary_key(table)
    if key and not _is_key(key, own, columns):
        raise InvalidInput(
            f"{', '.join(key)!r} is not the primary key of {table}.", "Leave out {} to append.", Option("key")
        )
    sheet = Sheet(sheet.table.rename_columns(names), sheet.locate)
    check_key(sheet, own, "Correct it.")
    yield from _add_rows(table, sheet)


def _replace(
    replacement: Replacement, sheet: Sheet, key: list[str] | None, columns: Mapping[str, Column]
) -> Steps[None]:
    """Keep a table that has the same columns, and with it its grants, indexes, views and models."""
    table = replacement.table
    names = [match_name(name, columns) or "" for name in sheet.table.column_names]
    own = yield from primary_key(table)
    counted = {name for name, column in columns.items() if name in own and column.sequence}
    same = len(set(names)) == len(names) and set(names) | counted == set(columns)
    if not same or (key and not _is_key(key, own, columns)):
        key = key or (own if own and all(match_name(name, sheet.table.column_names) for name in own) else None)
        yield from replacement.recreate_table(
            _create(replacement.transaction, table, sheet, key), defines_primary_key=True
        )
        return
    yield from replacement.truncate_table()
    types = yield from _sql_types(sheet.table)
    for name, kind, values in zip(names, types.values(), sheet.table.columns, strict=True):
        if values.null_count < len(values) and not _can_hold(columns[name], kind):
            yield from replacement.change_column_type(name, kind)
    yield from _append(table, sheet, key, columns)


def _is_key(given: list[str], own: list[str], columns: Mapping[str, Column]) -> bool:
    """In any order, which is no reason to drop a table."""
    return sorted(match_name(name, columns) or "" for name in given) == sorted(own)


def _can_hold(column: Column, kind: str) -> bool:
    """Whether the table's own type stays for values that a new table would store as `kind`."""
    if kind == "text":
        return column.category not in "NB" and not column.type.startswith(("date", "timestamp"))
    if kind in NUMBER_TYPES:
        floats = kind == "double precision" and column.type in ("real", kind)
        return floats or column.type.startswith("numeric") or (kind == "bigint" and column.category == "N")
    if kind == "time without time zone":
        return column.type.startswith(("time ", "time(", "interval"))
    if kind.startswith(("date", "timestamp")):
        return column.type == kind or column.type.startswith("timestamp")
    return column.type == kind or (column.category == "A" and kind.endswith("[]"))


def _add_rows(table: str, sheet: Sheet) -> Steps[None]:
    yield from fill(table, sheet.table, (yield from _sql_types(sheet.table)), sheet.locate)
    # Move sequences past the rows' own values, so that a later INSERT gets a free one.
    for name, column in (yield from describe(table)).items():
        if column.sequence and name in sheet.table.column_names:
            yield Query(
                f"SELECT setval($1::regclass, top) FROM (SELECT max({identifier(name)}) FROM {table}) t (top)"
                " WHERE top > coalesce(pg_sequence_last_value($1::regclass), 0)",
                (column.sequence,),
            )


def _sql_types(data: pa.Table) -> Steps[dict[str, str]]:
    types = {}
    for field in data.schema:
        if pa.types.is_fixed_size_list(field.type):
            types[field.name] = f"{(yield from _vector_type())}({field.type.list_size})"
        elif pa.types.is_list(field.type):
            types[field.name] = _SQL_TYPES[str(field.type.value_type)] + "[]"
        else:
            types[field.name] = "numeric" if pa.types.is_decimal(field.type) else _SQL_TYPES[str(field.type)]
    return types


def _vector_type() -> Steps[str]:
    """pgvector's type, with its schema if that is off the search_path."""
    if found := (yield from value(_VECTOR_TYPE)):
        return found
    yield Query("CREATE EXTENSION vector")
    return (yield from value(_VECTOR_TYPE))
