"""Compile a comparison on a value inside a JSON column."""

from dataclasses import dataclass
from typing import Any

from knn_pg._db.expressions import of
from knn_pg._db.steps import literal
from knn_pg._documents.filters import CONTAINMENT_OPERATORS, PATTERN_OPERATORS, RANGE_OPERATORS, Comparison
from knn_pg._documents.predicates import MATCH_ALL, ModelFilter, Predicate, SqlPredicate
from knn_pg._inputs.values import as_json
from knn_pg._recipe.recipe import Column
from knn_pg.errors import InvalidInput

_MAX_EXPANDED_VALUES = 32  # A GIN index serves equalities but not a list. Without one, each equality tests every row.


@dataclass(frozen=True)
class JsonField:
    column: Column
    name: str | None  # A key or a dotted path. None for the whole column.

    @property
    def path(self) -> list[str]:
        return [] if self.name is None else self.name.split(".")

    @property
    def filter_key(self) -> str:
        return ".".join([self.column.name, *self.path])

    @property
    def is_dotted(self) -> bool:
        """A dotted name is a path, or else a single key that contains a dot."""
        return len(self.path) > 1

    @property
    def sql(self) -> str:
        """The jsonb value, or NULL if the key is missing."""
        document = f"{of(self.column)}::jsonb"
        nested = f"({document} #> {literal(self.path)}::text[])" if self.path else document
        return (
            f"coalesce(nullif({nested}, 'null'), {document} -> {literal(self.name)}, {nested})"
            if self.is_dotted
            else nested
        )

    @property
    def is_list_sql(self) -> str:
        """Non-empty arrays are a contiguous range in jsonb's sort order, so a B-tree index on the value serves this."""
        return f"{self.sql} >= '[null]' AND {self.sql} < '{{}}'"


def compile_json_comparison(field: JsonField, comparison: Comparison, may_be_list: bool) -> Predicate:
    """`may_be_list` is False if no document has a list in `field`."""
    _check_range_operand(comparison)
    filter = _build_model_filter(field, comparison)
    filter = {"$not": filter} if comparison.is_negated else filter
    if not (unsupported_rows := _get_unsupported_rows(field, comparison, may_be_list)):
        return filter
    sql = _build_sql(field, comparison)
    return SqlPredicate(f"({sql}) IS NOT TRUE" if comparison.is_negated else sql, {"$or": [filter, *unsupported_rows]})


def build_comparability_check(field: JsonField, comparison: Comparison, is_key_used_sql: str) -> Predicate | None:
    """Exclude rows that match only because their value has another type, or because no document has the key.

    Return None if there can be no such row. `is_key_used_sql` tests whether some document has the key.
    """
    operator, operand = comparison.operator, comparison.operand
    values = operand if isinstance(operand, list) else [operand]
    if not comparison.is_negated:
        matches_missing_key = operator == "$in" and None in values and field.name is not None
        return SqlPredicate(is_key_used_sql, MATCH_ALL) if matches_missing_key else None
    if operator == "$exists" or operand == [None]:
        return None
    if operator in CONTAINMENT_OPERATORS or (operator == "$eq" and not operand):
        has_operand_type = f"jsonb_typeof({field.sql}) IN ('array', 'object')"
    else:
        types = f"SELECT jsonb_typeof(_v) FROM jsonb_array_elements({_quote_json(values)}) _v"
        has_operand_type = f"NOT {_match_any_element(field, f'jsonb_typeof(_e) NOT IN ({types})')}"
    return SqlPredicate(
        f"CASE WHEN coalesce({field.sql}, 'null') = 'null' THEN {is_key_used_sql} ELSE {has_operand_type} END",
        MATCH_ALL,
    )


def _check_range_operand(comparison: Comparison) -> None:
    if comparison.operator in RANGE_OPERATORS and (
        isinstance(comparison.operand, bool | list) or comparison.is_stringified_number
    ):
        raise InvalidInput(
            f'The filter on "{comparison.name}" cannot be {comparison.operator!r}: {comparison.operand!r}.'
            " A bound on JSON metadata must be an int, a finite float, a string or a date."
        )


def _build_model_filter(field: JsonField, comparison: Comparison) -> ModelFilter:
    key, operator, operand = field.filter_key, comparison.operator, comparison.operand
    match operator:
        case "$in" if len(operand) > _MAX_EXPANDED_VALUES:
            return {"$or": [{key: {"in": operand}}, {key: {"overlaps": operand}}]}
        case "$in":
            filters = [{key: test} for value in operand for test in ({"eq": value}, {"contains": [value]})]
            if field.is_dotted:
                objects = [{field.name: stored} for value in operand for stored in (value, [value])]
                filters += [{field.column.name: {"contains": contained}} for contained in objects]
            return {"$or": filters}
        case "$eq" if isinstance(operand, list):
            return {"$or": [{key: {"eq": operand}}, {key: {"in": _get_scalars(operand)}}]}
        case "$exists" if field.path:  # A key whose value is null exists too.
            parent = ".".join([field.column.name, *field.path[:-1]])
            return {"$or": [{key: {"ne": None}}, {parent: {"contains": {field.path[-1]: None}}}]}
        case "$exists":
            return {key: {"ne": None}}
    return {key: {operator[1:]: operand}}


def _get_unsupported_rows(field: JsonField, comparison: Comparison, may_be_list: bool) -> list[ModelFilter]:
    """Return filters for the rows on which the model filter can differ from the comparison."""
    operator, operand = comparison.operator, comparison.operand
    filters: list[ModelFilter] = []
    if operator in RANGE_OPERATORS and field.name is None:  # On a whole column, a model filter compares across types.
        return [MATCH_ALL]
    if may_be_list and operator in RANGE_OPERATORS | PATTERN_OPERATORS:
        filters.append({field.filter_key: {"contains": []}})
    if field.is_dotted and not (
        operator == "$in" and len(_get_scalars(operand)) == len(operand) <= _MAX_EXPANDED_VALUES
    ):
        filters.append({field.filter_key: {"eq": None}})
    return filters


def _build_sql(field: JsonField, comparison: Comparison) -> str:
    value, operator, operand = field.sql, comparison.operator, comparison.operand
    match operator:
        case "$exists":
            return f"{value} IS NOT NULL"
        case "$contains":
            return f"{value} @> {_quote_json(operand)}"
        case "$eq":
            scalars = _get_scalars(operand) if isinstance(operand, list) else []
            return f"{value} = ANY ({_quote_json_array([operand, *scalars])})"
        case "$in" | "$overlaps":
            overlaps = f"{value} @> ANY ({_quote_json_array([[element] for element in operand])})"
            equals = f"coalesce({value}, 'null') = ANY ({_quote_json_array(operand)})"
            return f"{equals} OR {overlaps}" if operator == "$in" else overlaps

    def compare_scalar(scalar: str) -> str:
        if operator in PATTERN_OPERATORS:
            test = f"{scalar} #>> '{{}}' {PATTERN_OPERATORS[operator]} {literal(operand)}"
        else:
            test = f"{scalar} {RANGE_OPERATORS[operator]} {_quote_json(operand)}"
        return f"{test} AND jsonb_typeof({scalar}) = '{'string' if isinstance(operand, str) else 'number'}'"

    return f"{compare_scalar(value)} OR {field.is_list_sql} AND {_match_any_element(field, compare_scalar('_e'))}"


def _match_any_element(field: JsonField, condition: str) -> str:
    """`condition` refers to the element as _e. A value that is not a list is its own only element."""
    return f"EXISTS (SELECT FROM jsonb_path_query({field.sql}, 'lax $[*]') _e WHERE {condition})"


def _get_scalars(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, str | int | float)]


def _quote_json(value: Any) -> str:
    return f"{literal(as_json(value))}::jsonb"


def _quote_json_array(values: list[Any]) -> str:
    return f"{literal([as_json(value) for value in values])}::jsonb[]"
