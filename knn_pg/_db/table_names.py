"""Table names as people give them: houses, shop.houses, My Table or "My Schema"."My Table"."""

import re

from knn_pg._db.steps import Steps, identifier, row
from knn_pg.errors import InvalidInput

MAX_NAME_BYTES = 63  # Postgres cuts a longer name short, and may then find another table.

_PART = r'"(?:[^"]|"")+"|[^\s".]+'
_SQL_SPELLING = re.compile(rf"\s*(?:({_PART})\s*\.\s*)?({_PART})\s*")

_FIRST_THAT_EXISTS = """
SELECT n.nspname, c.relname
FROM unnest($1::text[]) WITH ORDINALITY AS given (name, place)
JOIN pg_class c ON c.oid = to_regclass(given.name)
JOIN pg_namespace n ON n.oid = c.relnamespace
ORDER BY given.place LIMIT 1
"""


def find_table(name: str) -> Steps[str | None]:
    """The schema-qualified, quoted name of the relation that `name` means, if there is one."""
    readings = (name,), _at_the_dot(name), _as_sql(name)
    found = yield from row(_FIRST_THAT_EXISTS, [identifier(*parts) for parts in readings if _usable(parts)])
    return identifier(*found) if found else None


def new_table(name: str) -> str:
    """The quoted name under which to create a table, so that `find_table(name)` finds it."""
    parts = ('"' in name and _as_sql(name)) or _at_the_dot(name) or (name,)
    if not _usable(parts):
        raise InvalidInput(f"{name!r} cannot name a table. Choose a name of 1 to {MAX_NAME_BYTES} bytes.")
    return identifier(*parts)


def _at_the_dot(name: str) -> tuple[str, ...]:
    schema, _, table = name.partition(".")
    return (schema, table) if schema and table else ()


def _as_sql(name: str) -> tuple[str, ...]:
    spelled = _SQL_SPELLING.fullmatch(name)
    return tuple(_unquoted(part) for part in spelled.groups() if part) if spelled else ()


def _unquoted(part: str) -> str:
    if part.startswith('"'):
        return part[1:-1].replace('""', '"')
    return part.encode().lower().decode()  # Postgres folds ASCII letters only.


def _usable(parts: tuple[str, ...]) -> bool:
    return bool(parts) and all(0 < len(part.encode()) <= MAX_NAME_BYTES and "\0" not in part for part in parts)
