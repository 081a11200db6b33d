"""A search as a SQLAlchemy select, to join."""

from functools import cache
from typing import Any

from knn_pg._db.spellings import with_labels
from knn_pg._inputs.values import as_json, filter_of, key_texts
from knn_pg._recipe.recipe import Column, CompositeKey, Recipe, parts_of
from knn_pg._search.orm import check_columns
from knn_pg._search.search import EVERY_ROW, Page
from knn_pg.errors import InvalidInput, NotInstalled


def select_search(
    recipe: Recipe, query: Any, liked: list[str] | None, page: Page, filter: Any, among: Any, exclude: Any
) -> Any:
    """Its columns are rank, key, distance and target."""
    try:
        import sqlalchemy as sa
    except ModuleNotFoundError as error:
        raise NotInstalled(
            "A select needs SQLAlchemy, which knn-pg-client omits.", "Run: pip install sqlalchemy"
        ) from error
    from sqlalchemy.dialects.postgresql import ARRAY, JSONB

    def typed(value: Any, type: Any) -> Any:
        return sa.cast(sa.null() if value is None else sa.literal(value, type), type)

    def jsonb(value: Any) -> Any:
        return sa.cast(typed(None if value is None else as_json(value), sa.Text), JSONB)

    def keys(given: Any, option: str) -> Any:
        if not hasattr(given, "selected_columns"):
            return typed(key_texts(given, option), ARRAY(sa.Text))
        check_columns(given, option, recipe.key)
        parts = [
            sa.func.knn._text(column) if part.form in ("date", "timestamp", "interval", "real") else column
            for part, column in zip(parts_of(recipe.key), given.subquery().c, strict=True)
        ]
        key = parts[0] if len(parts) == 1 else sa.func.jsonb_build_array(*parts)
        return sa.func.array(sa.select(sa.cast(key, sa.Text)).scalar_subquery())

    shared = (
        typed(page.k, sa.Integer),
        jsonb(filter_of(filter)),
        sa.literal_column(EVERY_ROW) if among is None else keys(among, "among"),
        keys(exclude, "exclude"),
    )
    last = (
        typed(page.radius, sa.Double),
        typed(page.offset, sa.Integer),
        jsonb(page.at_most),
        keys(page.unlike, "unlike"),
    )
    name = typed(recipe.name, sa.Text)
    if liked is None:
        call = sa.func.knn.neighbors(name, jsonb(_labelled(recipe, query)), *shared, sa.null(), *last)
    else:
        call = sa.func.knn.similar(name, typed(liked, ARRAY(sa.Text)), *shared, *last)
    found = call.table_valued(sa.column("rank", sa.Integer), "key", sa.column("distance", sa.Double), "target")
    target: Any = found.c.target
    if recipe.targets:
        target = sa.cast(target, JSONB) if recipe.multi_output else _cast(target, recipe.targets[0])
    key, parts = _cast(found.c.key, recipe.key), []
    if isinstance(recipe.key, CompositeKey):  # Each part comes as a column too, to join on.
        key = sa.cast(found.c.key, JSONB)
        parts = [_cast(key[i].astext, part).label(f"key_{part.name}") for i, part in enumerate(recipe.key.parts)]
    columns = found.c.rank, key.label("key"), found.c.distance, target.label("target"), *parts
    return sa.select(*columns).order_by(found.c.rank)


def _labelled(recipe: Recipe, query: Any) -> Any:
    """As a search would take it, where that needs no question to the server."""
    try:
        next(with_labels(recipe, query))
    except StopIteration as finished:
        return finished.value
    raise InvalidInput(
        "The row has a number for a text feature, and a select cannot look up which label that stands for, as 1234"
        " may for 01234. Give it as text."
    )


def _cast(text: Any, column: Column) -> Any:
    import sqlalchemy as sa
    from sqlalchemy.dialects.postgresql.base import ischema_names

    known: Any = ischema_names.get(column.type)
    if column.type.endswith(" with time zone"):
        return sa.cast(text, known(timezone=True))
    return sa.cast(text, known() if known else _named_type()(column.type))


@cache
def _named_type() -> Any:
    """For types that SQLAlchemy does not know. One class, since the class is part of a statement's cache key."""
    from sqlalchemy.types import UserDefinedType

    class Named(UserDefinedType[Any]):
        cache_ok = True

        def __init__(self, spelling: str) -> None:
            self.spelling = spelling

        def get_col_spec(self, **_: Any) -> str:
            return self.spelling

    return Named
