"""The columns that identify a loaded table's rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knn_pg._inputs.names import match_name
from knn_pg._inputs.reading import shown
from knn_pg._inputs.tables import Sheet, find_column
from knn_pg.errors import InvalidInput, Option

DEFAULT_KEY = "id"


def key_names(key: Any) -> list[str] | None:
    if key is None:
        return None
    names = list(key) if isinstance(key, Iterable) and not isinstance(key, str) else [key]
    if not names or not all(isinstance(name, str) for name in names):
        example = Option("key", ["tenant", "id"])
        raise InvalidInput(f"The key is {key!r}.", "Name a column, or several as in {}.", example)
    return names


def with_key(sheet: Sheet, given: list[str] | None) -> tuple[pa.Table, list[str]]:
    """The table and its key: the named columns, else its own id, else a new id that counts the rows."""
    table = sheet.table
    if given is not None:
        key = [find_column(name, table.column_names, "to be the key") for name in given]
        if len(set(key)) < len(key):
            raise InvalidInput(f"The key has {max(key, key=key.count)!r} twice.", "Name it once in {}.", Option("key"))
        others = "other columns" if key[1:] else "another column"
        check_key(sheet, key, f"Correct it, or name {others} with {{}}.", Option("key"))
        return table, key
    if own := match_name(DEFAULT_KEY, table.column_names):
        check_key(sheet, [own], "Name another column with {}, or rename this one to have an id added.", Option("key"))
        return table, [own]
    return table.add_column(0, DEFAULT_KEY, pa.array(np.arange(1, len(table) + 1))), [DEFAULT_KEY]


def check_key(sheet: Sheet, key: list[str], remedy: str, *options: Option) -> None:
    """Repeats show only if the sheet has every part. A table's defaults may supply the others."""
    columns = {name: sheet.table[name] for name in key if name in sheet.table.column_names}
    for name, column in columns.items():
        if pa.types.is_nested(column.type):
            raise InvalidInput(f"Column {name!r} holds lists, so it cannot be the key.", remedy, *options)
        if column.null_count:
            row = pc.index(column.is_null(), True).as_py()
            raise InvalidInput(f"On {sheet.locate(row)}, the key column {name!r} has no value.", remedy, *options)
    if not key or len(columns) < len(key):
        return
    codes, *others = (_codes(column.combine_chunks()) for column in columns.values())
    for other in others:
        codes = _codes(pa.array(codes.astype(np.int64) * len(codes) + other))
    repeats = np.flatnonzero(codes != np.arange(len(codes)))
    if len(repeats):
        row = int(repeats[0])
        names, values = ", ".join(map(repr, key)), ", ".join(shown(column[row]) for column in columns.values())
        holding = f"columns {names} hold" if others else f"column {names} holds"
        raise InvalidInput(
            f"On {sheet.locate(row)}, the key {holding} {values}, a duplicate of {sheet.locate(int(codes[row]))}.",
            remedy,
            *options,
        )


def _codes(values: pa.Array) -> np.ndarray:
    """The values, numbered as they first appear."""
    return np.asarray(getattr(values, "storage", values).dictionary_encode().indices)
