"""Boolean expressions over the rows of a table with the alias _s.

A leaf is a model filter, which a search evaluates itself, or SQL for what that filter language cannot express.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from knn_pg._db.steps import Steps, execute
from knn_pg._inputs.values import as_json

type ModelFilter = dict[str, Any]

MATCH_ALL: ModelFilter = {}
MATCH_NONE: ModelFilter = {"$or": []}

_RENDER_FILTERS = """
SELECT coalesce(knn._predicate($1::regclass, filter), 'true')
FROM jsonb_array_elements($2::jsonb) WITH ORDINALITY filters (filter, ordinal) ORDER BY ordinal
"""


@dataclass(frozen=True)
class SqlPredicate:
    sql: str
    prefilter: ModelFilter  # Matches a superset of the rows that `sql` matches.


@dataclass(frozen=True)
class CompoundPredicate:
    operator: str
    operands: Sequence[Predicate]


type Predicate = ModelFilter | SqlPredicate | CompoundPredicate


def combine_predicates(operator: str, operands: Sequence[Predicate]) -> Predicate:
    """`operator` is $and or $or. The result is a model filter if all operands are."""
    if len(operands) == 1:
        return operands[0]
    if not operands and operator == "$and":
        return MATCH_ALL
    if all(isinstance(operand, dict) for operand in operands):
        return {operator: list(operands)}
    return CompoundPredicate(operator, operands)


def get_prefilter(predicate: Predicate) -> ModelFilter:
    """Return a model filter that matches a superset of the rows that `predicate` matches."""
    if isinstance(predicate, CompoundPredicate):
        return {predicate.operator: [get_prefilter(operand) for operand in predicate.operands]}
    return predicate.prefilter if isinstance(predicate, SqlPredicate) else predicate


def render_predicate(table: str, predicate: Predicate) -> Steps[str]:
    """Return parenthesized SQL. The server renders model filters, so they have the same meaning as in a search."""
    filters = list(_iterate_model_filters(predicate))
    rows = (yield from execute(_RENDER_FILTERS, table, as_json(filters))) if filters else []
    return _join_sql(predicate, (sql for (sql,) in rows))


def _iterate_model_filters(predicate: Predicate) -> Iterator[ModelFilter]:
    if isinstance(predicate, CompoundPredicate):
        for operand in predicate.operands:
            yield from _iterate_model_filters(operand)
    elif isinstance(predicate, dict):
        yield predicate


def _join_sql(predicate: Predicate, rendered_filters: Iterator[str]) -> str:
    if isinstance(predicate, CompoundPredicate):
        separator = " AND " if predicate.operator == "$and" else " OR "
        return f"({separator.join(_join_sql(operand, rendered_filters) for operand in predicate.operands)})"
    return f"({predicate.sql if isinstance(predicate, SqlPredicate) else next(rendered_filters)})"
