"""A table's columns and their types."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from knn_pg._db.steps import Steps, execute
from knn_pg._db.table_names import find_table
from knn_pg._inputs.names import match_name
from knn_pg._inputs.values import listed
from knn_pg._recipe.recipe import Column, CompositeKey, parts_of
from knn_pg.errors import InvalidInput, NotFound

_MOST_NAMES = 10_000  # A table has at most 1,600 columns.
_COLUMNS = """
SELECT name, form, type, declared, modifier,
       (SELECT relkind::text FROM pg_class WHERE oid = $1::regclass)
FROM knn._columns($1::regclass)
"""


_INDEXES = """
SELECT indisprimary, indisunique, ARRAY(
    SELECT attname::text FROM unnest(indkey[:indnkeyatts - 1]) WITH ORDINALITY used (place, nth)
    LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = place ORDER BY nth)
FROM pg_index WHERE indrelid = $1::regclass AND indisvalid AND indpred IS NULL
"""


@dataclass(frozen=True)
class Table:
    name: str
    columns: dict[str, Column]
    modifiers: dict[str, int]
    primary_key: list[str]
    indexes: list[tuple[bool, list[str]]]  # Whether each is unique, and its columns.
    relkind: str  # As in pg_class.

    def column(self, name: Any) -> Column:
        if found := isinstance(name, str) and match_name(name, self.columns):
            return self.columns[found]
        import difflib

        alike = difflib.get_close_matches(str(name), self.columns, 1)
        remedy = f'Did you mean "{alike[0]}"?' if alike else f"It has: {', '.join(self.columns)}."
        raise NotFound(f'Table {self.name} has no column "{name}". {remedy}')

    def key(self, names: Any) -> Column:
        """One column, or several as one."""
        parts = self.some(names)
        if not parts or len({part.name for part in parts}) < len(parts):
            raise InvalidInput(f"The key is {names!r}. Name one column, or several different ones.")
        for part in parts:
            if part.is_array or part.form == "vector" or (len(parts) > 1 and part.form == "other"):
                raise InvalidInput(
                    f'Column "{part.name}" has type {part.declared}, so it cannot be in the key. Choose another.'
                    if part.form == "other"
                    else f'Column "{part.name}" holds several values, so it cannot be the key. Choose another.'
                )
        return parts[0] if len(parts) == 1 else CompositeKey.of(parts)

    def finds_by(self, key: Column) -> bool:
        """Whether an index starts with the key's columns, or makes some of them unique."""
        names = {part.name for part in parts_of(key)}
        return any(set(used[: len(names)]) == names or (unique and set(used) <= names) for unique, used in self.indexes)

    def some(self, names: Any) -> list[Column]:
        if names is None or isinstance(names, str) or not isinstance(names, Iterable):
            return [] if names is None else [self.column(names)]
        return [self.column(name) for name in listed(names, "A list of columns", _MOST_NAMES)]


def describe(name: str) -> Steps[Table]:
    if not isinstance(name, str) or (found := (yield from find_table(name))) is None:
        raise NotFound(f'There is no table "{name}". Check its name and schema, or load one first.')
    rows = yield from execute(_COLUMNS, found)
    indexes = yield from execute(_INDEXES, found)
    return Table(
        found,
        {row[0]: Column(*row[:4]) for row in rows},
        {row[0]: row[4] for row in rows},
        next((columns for primary, _, columns in indexes if primary), []),
        [(unique, columns) for _, unique, columns in indexes],
        rows[0][5] if rows else "r",
    )
