"""A model's own filter: the columns that it reads, and its tables by their full names."""

from collections.abc import Iterator, Mapping
from typing import Any

from knn_pg._db.describe import Table
from knn_pg._db.steps import Steps, execute, value
from knn_pg._db.table_names import find_table
from knn_pg._inputs.names import match_name
from knn_pg._inputs.values import as_json, filter_of
from knn_pg._recipe.recipe import FilterColumn

_TAKE_VALUES, _TAKE_TABLES = ("contains", "eq", "ne"), ("in", "not_in")


def resolve_where(source: Table, given: Any) -> Steps[tuple[dict[str, Any] | None, tuple[FilterColumn, ...], str]]:
    """The filter, its columns, and its SQL."""
    if (where := filter_of(given, "where")) is None:
        return None, (), "true"
    # The server says what is wrong with it, if anything.
    condition = yield from value("SELECT knn._predicate($1::regclass, $2::jsonb)", source.name, as_json(where))
    yield from execute(f"SELECT FROM {source.name} _s WHERE {condition} LIMIT 0")
    columns = (_column(source, name) for name in _names(source, where))
    distinct = tuple({column.called: column for column in columns}.values())
    return (yield from _with_full_names(where)), distinct, f"({condition})"


def where_sql(source: Table, where: Any, columns: tuple[FilterColumn, ...]) -> Steps[str]:
    """Of a filter that was resolved, whose columns may have been renamed since."""
    query, known = "SELECT knn._predicate($1::regclass, $2::jsonb, $3::jsonb)", as_json(list(map(vars, columns)))
    return f"({(yield from value(query, source.name, as_json(where), known))})" if where else "true"


def _names(source: Table, where: Mapping[str, Any]) -> Iterator[str]:
    for name, tests in where.items():
        if name in ("$or", "$and", "$not") and name not in source.columns:
            for each in [tests] if name == "$not" else tests:
                yield from _names(source, each)
        else:
            yield name


def _column(source: Table, name: str) -> FilterColumn:
    """The longest start of a dotted name that is a column's."""
    while (found := match_name(name, source.columns)) is None:
        name = name[: name.rindex(".")]
    return FilterColumn(**vars(source.columns[found]), called=name)


def tables_in(part: Any, under: str = "") -> Iterator[Any]:
    """Those that a filter looks into, as it names them."""
    if under not in _TAKE_VALUES and isinstance(part, dict | list):
        for place, each in part.items() if isinstance(part, dict) else enumerate(part):
            yield from [each] if place == "table" and under in _TAKE_TABLES else tables_in(each, str(place))


def _with_full_names(part: Any, under: str = "") -> Steps[Any]:
    """Others will read it under their own search_path."""
    if under in _TAKE_VALUES or not isinstance(part, dict | list):
        return part
    done = part.copy()
    for place, each in part.items() if isinstance(part, dict) else enumerate(part):
        is_table = place == "table" and under in _TAKE_TABLES
        done[place] = yield from find_table(each) if is_table else _with_full_names(each, str(place))
    return done
