"""Parse a LangChain filter into a tree of comparisons, with negations pushed down to the leaves."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

from knn_pg._documents.validation import check_text, normalize_value
from knn_pg._inputs.values import listed
from knn_pg.errors import InvalidInput

RANGE_OPERATORS = {"$lt": "<", "$lte": "<=", "$gt": ">", "$gte": ">="}
PATTERN_OPERATORS = {"$like": "LIKE", "$ilike": "ILIKE"}
CONTAINMENT_OPERATORS = ("$contains", "$overlaps")

_LOGICAL_OPERATORS = ("$and", "$or", "$nor", "$not")
_MAX_DEPTH = 40


@dataclass(frozen=True)
class Comparison:
    """`operator` is $in, $exists, a range, pattern or containment operator, or $eq with a list or mapping."""

    name: str
    operator: str
    operand: Any
    is_negated: bool
    is_stringified_number: bool = False  # A Decimal or an infinity, which has no JSON number representation.


@dataclass(frozen=True)
class Group:
    is_conjunction: bool
    children: tuple[Node, ...]


type Node = Comparison | Group


def parse_filter(filter: Any) -> Node:
    """None and {} give an empty conjunction, which matches every document."""
    return _parse_mapping({} if filter is None else filter, False, 0)


def iterate_nodes(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children if isinstance(node, Group) else ():
        yield from iterate_nodes(child)


def _parse_mapping(filter: Any, is_negated: bool, depth: int) -> Node:
    if not isinstance(filter, Mapping):
        raise InvalidInput(
            f"A filter must be a mapping, such as {{'year': {{'$gte': 2020}}}}, got {reprlib.repr(filter)}."
        )
    if depth > _MAX_DEPTH:
        raise InvalidInput(f"The filter is nested more than {_MAX_DEPTH} levels deep. Flatten it.")
    children: list[Node] = []
    for key, value in filter.items():
        check_text(name := str(key), "A filter key")
        if name.startswith("$"):
            children.append(_parse_logical_operator(name, value, is_negated, depth))
        elif isinstance(value, Mapping) and value:
            children += [_parse_comparison(name, *item, is_negated) for item in value.items()]
        else:
            children.append(_parse_comparison(name, "$eq", _normalize_bare_value(name, value), is_negated))
    return _create_group(not is_negated, children)


def _parse_logical_operator(name: str, value: Any, is_negated: bool, depth: int) -> Node:
    operator = name.lower()  # langchain-postgres accepts $AND.
    if operator == "$not" and isinstance(value, Mapping):
        return _parse_mapping(value, not is_negated, depth + 1)
    if operator not in _LOGICAL_OPERATORS or not isinstance(value, Iterable) or isinstance(value, str | Mapping):
        raise InvalidInput(
            f"A filter cannot have {name!r}: {reprlib.repr(value)}."
            " Use $and, $or or $nor with a list of filters, or $not."
        )
    is_negated ^= operator in ("$nor", "$not")
    children = [_parse_mapping(child, is_negated, depth + 1) for child in listed(value, name)]
    return _create_group((operator == "$and") != is_negated, children)


def _normalize_bare_value(name: str, value: Any) -> Any:
    """Reject values that are probably misspelled filters. As equality tests they would silently match nothing."""
    value = normalize_value(value, f'The filter on "{name}"')
    if isinstance(value, list) and f"${name.lower()}" in _LOGICAL_OPERATORS:
        hint = f'Use "${name.lower()}" to combine filters'
    elif value == {} or (isinstance(value, list) and any(isinstance(element, dict) for element in value)):
        hint = "Use an operator such as $gte, or $and or $or to combine filters"
    else:
        return value
    raise InvalidInput(f'The filter on "{name}" cannot be {reprlib.repr(value)}. {hint}, or $eq to match that value.')


def _parse_comparison(name: str, operator: Any, value: Any, is_negated: bool) -> Node:
    operand = normalize_value(value, f'The filter on "{name}"')
    match operator, operand:
        case "$eq" | "$ne", list() | dict():
            return Comparison(name, "$eq", operand, is_negated != (operator == "$ne"))
        case "$eq" | "$ne", _:
            return Comparison(name, "$in", [operand], is_negated != (operator == "$ne"))
        case "$in" | "$nin", list():
            return Comparison(name, "$in", operand, is_negated != (operator == "$nin"))
        case "$exists", bool():
            return Comparison(name, operator, True, is_negated == operand)
        case "$between", [_, _]:
            low, high = value if isinstance(value, list | tuple) else operand
            bounds = [_parse_comparison(name, *bound, is_negated) for bound in (("$gte", low), ("$lte", high))]
            return _create_group(not is_negated, bounds)
        case _, str() | int() | float() | list() if operator in RANGE_OPERATORS:
            is_stringified_number = isinstance(value, Number) and isinstance(operand, str)
            return Comparison(name, operator, operand, is_negated, is_stringified_number)
        case ("$like" | "$ilike", str()) | ("$contains", _) | ("$overlaps", list()):
            return Comparison(name, operator, operand, is_negated)
        case "$overlaps", str() | int() | float():
            return Comparison(name, operator, [operand], is_negated)
    raise InvalidInput(
        f'The filter on "{name}" cannot be {operator!r}: {reprlib.repr(operand)}. Use $eq, $ne, $lt, $lte, $gt or $gte'
        " with a value; $in, $nin, $contains or $overlaps with a list; $like or $ilike with a pattern;"
        " $between with two bounds; or $exists with True or False."
    )


def _create_group(is_conjunction: bool, children: list[Node]) -> Node:
    return children[0] if len(children) == 1 else Group(is_conjunction, tuple(children))
