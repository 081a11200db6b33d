"""Trace columns through views, to find where another relation exposes the key of a model's table."""

import re
from typing import NamedTuple

from knn_pg._db.describe import Table
from knn_pg._db.steps import Steps, execute, row, value
from knn_pg._jobs.access import find_relations
from knn_pg._recipe.recipe import Column, Recipe, parts_of
from knn_pg.errors import InvalidInput

_FIND_COLUMN = """
SELECT attname::text, (SELECT ev_action::text FROM pg_rewrite WHERE ev_class = attrelid AND ev_type = '1')
FROM pg_attribute WHERE attrelid = $1::bigint::oid AND attnum = $2::integer
"""
_LIST_COLUMNS = """
SELECT attname::text, attrelid::bigint, attnum FROM pg_attribute
WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
_SHARE_ROWS = """
SELECT EXISTS (SELECT knn._family($1::bigint::oid) INTERSECT SELECT knn._family($2::bigint::oid))
"""
# Only a view's parse tree records the origin of an output column. A backslash escapes a brace inside a name.
_PARSE_TREE_TOKEN = re.compile(
    r"\\.|[{}]|:resno (\d+) :resname (?:\\.|\S)+ :ressortgroupref \d+ :resorigtbl (\d+) :resorigcol (\d+)", re.DOTALL
)


class _Origin(NamedTuple):
    relation: int
    column_name: str
    is_computed: bool  # By an expression or a set operation of the view `relation`.


def find_exposed_key(recipe: Recipe, source: Table) -> Steps[list[Column] | None]:
    """Return the columns of `source` that hold the model's key, or None if its rows are not those of the model."""
    source_relations = {oid for oid, _ in (yield from find_relations([source.name]))}
    if source_relations.isdisjoint(oid for oid, _ in (yield from find_relations([recipe.table]))):
        return None
    model_origins, source_origins = (yield from _trace_columns(recipe.table)), (yield from _trace_columns(source.name))

    def find_copies(name: str) -> Steps[list[str]]:
        origin, names = model_origins[name], []
        for source_name, other in source_origins.items():
            if origin.column_name == other.column_name and (
                yield from value(_SHARE_ROWS, origin.relation, other.relation)
            ):
                names.append(source_name)
        return names

    key_columns = []
    for part in parts_of(recipe.key):
        names = yield from find_copies(part.name)
        if not names and (column := source.columns.get(part.name)) and column.type == part.type:
            # Where the origin is unknown, assume the key: a false match only costs a row one voter.
            names = [part.name] * (source_origins[part.name].is_computed or model_origins[part.name].is_computed)
        if names:
            key_columns.append(source.columns[part.name if part.name in names else names[0]])
            continue
        for feature in recipe.features:
            # The rows of a table that the model's view only joins are not the model's.
            is_beside_key = model_origins[feature.name].relation == model_origins[part.name].relation
            if is_beside_key and feature.name in (yield from find_copies(feature.name)):
                raise InvalidInput(
                    f'{source.name} has rows of model "{recipe.name}" but not its key column "{part.name}", so each'
                    " row would vote for itself. Add that column to the view."
                )
        return None
    return key_columns


def _trace_columns(table: str) -> Steps[dict[str, _Origin]]:
    origins = {}
    for name, relation, column_number in (yield from execute(_LIST_COLUMNS, table)):
        visited = set()  # CREATE OR REPLACE VIEW can close a cycle.
        while True:
            visited.add((relation, column_number))
            column_name, parse_tree = yield from row(_FIND_COLUMN, relation, column_number)
            if (parent := parse_tree and _find_parent_column(parse_tree, column_number)) is None or parent in visited:
                break
            relation, column_number = parent
        origins[name] = _Origin(relation, column_name, parse_tree is not None)
    return origins


def _find_parent_column(parse_tree: str, column_number: int) -> tuple[int, int] | None:
    """Return the relation and the column number that a view's column copies, or None if it is computed."""
    depth = 0
    for token in _PARSE_TREE_TOKEN.finditer(parse_tree):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 2 and token[1] == str(column_number):  # Deeper entries belong to subqueries.
            return (int(token[2]), int(token[3])) if int(token[2]) and int(token[3]) else None
    return None
