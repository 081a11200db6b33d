"""One search, in SQL."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from psycopg import adapters, pq

from knn_pg._db import expressions
from knn_pg._db.describe import Table, describe
from knn_pg._db.spellings import with_labels
from knn_pg._db.steps import Query, Steps, value
from knn_pg._inputs.values import filter_of, key_texts, parser, plain
from knn_pg._recipe.recipe import LARGEST_VALUE, Column, Recipe, check_count, is_number
from knn_pg._search.orm import selected
from knn_pg._store.catalog import Stored, as_request
from knn_pg.errors import InvalidInput, Option
from knn_pg.results import Neighbor

# The default of `among`, which cannot be left out before later arguments. A literal would depend on array_nulls.
EVERY_ROW = "array_fill(NULL::text, ARRAY[1], ARRAY[0])"

_COLUMNS_STAMP = """
SELECT ARRAY(SELECT (attname, atttypid) FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0)::text
"""
_tables: dict[str, tuple[str, Table]] = {}


class Scope(NamedTuple):
    """Which rows may be found, as SQL takes it."""

    filter: Mapping[str, Any] | None = None
    among: list[str] | None = None
    exclude: list[str] | None = None

    @classmethod
    def of(cls, key: Column, filter: Any, among: Any, exclude: Any) -> Steps[Scope]:
        return cls(
            filter_of(filter), (yield from _keys(among, "among", key)), (yield from _keys(exclude, "exclude", key))
        )


class Page(NamedTuple):
    k: int | None = None
    offset: int = 0
    radius: float | None = None
    at_most: Mapping[str, Any] | None = None
    unlike: list[str] | None = None

    @classmethod
    def of(cls, k: Any, offset: Any = 0, radius: Any = None, at_most: Any = None, unlike: Any = None) -> Page:
        if radius is not None and not is_number(radius, 0, math.inf):
            raise InvalidInput(f"radius is {radius!r}. Give a distance of 0 or more.")
        k = None if k is None else check_count("k", k)
        radius = None if radius is None else float(radius) if is_number(radius, 0, LARGEST_VALUE) else math.inf
        if at_most is not None and not isinstance(at_most, Mapping):
            raise InvalidInput(
                f"at_most is {at_most!r}.", "Give a mapping, such as {}.", Option("at_most", {"brand": 2})
            )
        offset = offset and check_count("offset", offset, 0)
        return cls(k, offset, radius, plain(at_most) or None, key_texts(unlike, "unlike") or None)


def search(
    model: Stored, query: Any, keys: list[str] | None, page: Page, scope: Scope, shown: Any = None
) -> Steps[list[Neighbor]]:
    """Around a query or, with `keys`, around those rows. `shown` are the columns to fetch."""
    request = yield from _create_request(model, query, keys, page, scope, None)
    if shown is not None:
        return [neighbor for neighbor, _ in (yield from _fetch_with_columns(model, request, shown))]
    key, target = parser(model.recipe.key), target_parser(model.recipe)
    rows = yield Query(f"SELECT n.key, n.distance, n.target FROM {_call_search(model)}", (request,), binary=True)
    return [Neighbor(key(each), distance, target(text)) for each, distance, text in rows]


def find_voters(
    model: Stored, query: Any, keys: list[str] | None, k: int, scope: Scope, shown: list[str]
) -> Steps[list[tuple[Neighbor, bool]]]:
    """The rows that a vote needs, nearest first, each with whether it shares a vote with others that tie."""
    request = yield from _create_request(model, query, keys, Page(k), scope, "voters")
    return (yield from _fetch_with_columns(model, request, shown))


def _create_request(
    model: Stored, query: Any, keys: list[str] | None, page: Page, scope: Scope, task: str | None
) -> Steps[str]:
    radius = "Infinity" if page.radius == math.inf else page.radius
    query = yield from with_labels(model.recipe, query)
    arguments = {"query": query, "keys": keys, "k": page.k, "skip": page.offset, "radius": radius, "task": task}
    arguments |= {"at_most": page.at_most, "unlike": page.unlike, **scope._asdict()}
    return model.request(**{name: each for name, each in arguments.items() if each is not None})


def _call_search(model: Stored) -> str:
    return f"{model.named('search')}({as_request('$1')}) n"


def _fetch_with_columns(model: Stored, request: str, shown: Any) -> Steps[list[tuple[Neighbor, bool]]]:
    assert model.key is not None
    key, target = parser(model.recipe.key), target_parser(model.recipe)
    columns = yield from shown_columns(model, shown)
    values = "".join(f", {_readable(column)}" for column in columns)
    rows = yield Query(
        f"SELECT n.key, n.distance, n.target, n.vote IS NOT NULL{values} FROM {_call_search(model)}"
        f" JOIN {model.recipe.table} _s ON {model.key.equals('n.key')} AND {model.member} ORDER BY n.rank",
        (request,),
        binary=True,  # As text, dates and floats would depend on the session's settings.
    )
    return [
        (Neighbor(key(key_text), distance, target(text), _row(columns, row)), is_tied)
        for key_text, distance, text, is_tied, *row in rows
    ]


def shown_columns(model: Stored, shown: Any) -> Steps[list[Column]]:
    if shown is None:
        return []
    table = yield from _described(model)
    return list(table.columns.values()) if shown is True or str(shown) == "*" else table.some(shown)


def row_with_key(model: Stored, key: str, shown: list[str]) -> Steps[dict[str, Any]]:
    """As a search finds it: one inside the model comes before one outside."""
    assert model.key is not None
    wanted = yield from shown_columns(model, shown)
    has_key = model.key.equals(f"(SELECT ({model.named('spelled')}(ARRAY[$1::text]))[1])")
    rows = yield Query(
        f"SELECT {', '.join(map(_readable, wanted))} FROM {model.recipe.table} _s WHERE {has_key}"
        f" ORDER BY ({model.member}) IS TRUE DESC LIMIT 1",
        (key,),
        binary=True,
    )
    if not rows:
        raise model.changed()
    return _row(wanted, list(rows[0]))


def _described(model: Stored) -> Steps[Table]:
    """Asking whether the columns have changed takes a fraction of the time that describing them does."""
    stamp = yield from value(_COLUMNS_STAMP, model.recipe.table)
    seen, table = _tables.get(model.id, (None, None))
    if table is None or seen != stamp:
        table = yield from describe(model.recipe.table)
        _tables[model.id] = stamp, table
    return table


def _comes_as_text(column: Column) -> bool:
    """So that a real 0.1 stays 0.1, and an infinite date, which psycopg refuses, can be shown."""
    return column.form in ("real", "date", "timestamp") and not column.is_array


def _row(wanted: list[Column], values: list[Any]) -> dict[str, Any]:
    return {
        column.name: parser(column)(value) if value is not None and _comes_as_text(column) else value
        for column, value in zip(wanted, values, strict=True)
    }


def _readable(column: Column) -> str:
    """As a type whose binary form psycopg knows."""
    value, array = expressions.of(column), "[]" * column.is_array
    if column.form == "vector" and not array:
        return f"{value}::real[]"
    if _comes_as_text(column):
        return expressions.text(column, value)
    known = adapters.types.get(column.type.removesuffix("[]"))
    readable = known and adapters.get_loader(known.oid, pq.Format.BINARY)
    return expressions.without_domain(value) if readable else f"{value}::text{array}"


def target_parser(recipe: Recipe) -> Any:
    """Several targets come as a list, in their order."""
    parsers = [parser(target) for target in recipe.targets]
    if recipe.multi_output:
        return lambda text: [
            None if each is None else parse(each) for parse, each in zip(parsers, json.loads(text), strict=True)
        ]
    return lambda text: None if text is None else parsers[0](text)


def _keys(given: Any, option: str, key: Column) -> Steps[list[str] | None]:
    if hasattr(given, "selected_columns"):
        given = yield from selected(given, option, key)
    return key_texts(given, option)
