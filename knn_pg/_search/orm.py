"""SQLAlchemy's objects as arguments: mapped classes as tables, and selects as sets of keys."""

from typing import Any

from knn_pg._db import expressions
from knn_pg._db.steps import Query, Steps, execute, guarded, identifier
from knn_pg._recipe.recipe import Column, parts_of
from knn_pg.errors import InvalidInput


def table_name(table: Any) -> Any:
    """Of a mapped class or a Table. Anything else is left as it is."""
    table = getattr(table, "__table__", table)
    if not hasattr(table, "primary_key"):
        return table
    return identifier(*filter(None, (table.schema, table.name)))


def column_names(table: Any, given: Any) -> Any:
    """Columns may be given as attributes or, with a mapped class, by their attributes' names."""
    if isinstance(given, dict):
        return {column_names(table, name): setting for name, setting in given.items()}
    if isinstance(given, list | tuple):
        return [column_names(table, each) for each in given]
    if isinstance(given, str):
        mapped = getattr(getattr(table, "__mapper__", None), "columns", {})
        return str(mapped[given].name) if given in mapped and given not in table.__table__.columns else given
    return str(given.expression.name) if hasattr(given, "expression") else given


def selected(select: Any, option: str, key: Column) -> Steps[list[Any]]:
    """The keys that a select gives. Several columns are a composite key."""
    check_columns(select, option, key)
    query = _compiled(select)
    parts = {f"part_{i}": part for i, part in enumerate(parts_of(key))}
    values = (
        expressions.without_domain(name) if part.is_integer or part.type == "numeric" else expressions.text(part, name)
        for name, part in parts.items()
    )
    text = f"SELECT {', '.join(values)} FROM ({query.text}\n) _given ({', '.join(parts)})"
    return [key[0] if len(key) == 1 else key for key in (yield from guarded(execute(text, *query.params)))]


def _compiled(select: Any) -> Query:
    from sqlalchemy.dialects.postgresql import psycopg

    dialect = psycopg.dialect(paramstyle="numeric_dollar")
    statement = select.compile(dialect=dialect)
    expanded = statement.construct_expanded_state(escape_names=False)
    convert = {
        name: each.type.dialect_impl(dialect).bind_processor(dialect) for each, name in statement.bind_names.items()
    }
    convert |= expanded.processors
    values = ((convert.get(name), expanded.parameters[name]) for name in expanded.positiontup or ())
    return Query(expanded.statement, [process(value) if process else value for process, value in values])


def check_columns(select: Any, option: str, key: Column) -> None:
    if (count := len(select.selected_columns)) != len(parts_of(key)):
        raise InvalidInput(f"{option} selects {count} columns. Select the key alone: {key.name}.")
