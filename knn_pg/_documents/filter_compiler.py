"""Resolve the names in a parsed filter to columns or JSON metadata, and compile it to a predicate."""

from dataclasses import dataclass, replace

from knn_pg._db.steps import Steps, literal, row
from knn_pg._documents.document_table import Layout, is_json
from knn_pg._documents.filters import PATTERN_OPERATORS, RANGE_OPERATORS, Comparison, Group, Node, iterate_nodes
from knn_pg._documents.json_comparisons import JsonField, build_comparability_check, compile_json_comparison
from knn_pg._documents.predicates import MATCH_ALL, MATCH_NONE, ModelFilter, Predicate, SqlPredicate, combine_predicates
from knn_pg._recipe.recipe import Column
from knn_pg.errors import InvalidInput, NotFound

# ORDER BY makes the planner use the index even when it has no statistics for the expression.
_IS_INDEXED_SCALAR = """
CASE WHEN EXISTS (
    SELECT FROM pg_index WHERE indrelid = $1::regclass AND indisvalid AND indpred IS NULL AND indexprs IS NOT NULL
      AND strpos(pg_get_indexdef(indexrelid, 1, true), format('#> %L', {path}::text[])) > 0)
THEN (SELECT true FROM {table} _s WHERE {is_list} ORDER BY {value} LIMIT 1) IS NULL ELSE false END
"""


@dataclass(frozen=True)
class FilterCompiler:
    layout: Layout
    # Exclude documents that match only because a key is unknown, has another type, or has two meanings.
    is_strict: bool = False
    scalar_names: frozenset[str] = frozenset()  # Metadata that is not a list in any document.

    def compile_node(self, node: Node) -> Predicate:
        if isinstance(node, Group):
            operands = [self.compile_node(child) for child in node.children]
            return combine_predicates("$and" if node.is_conjunction else "$or", operands)
        column, field = _resolve_name(self.layout, node.name)
        if field is None:
            assert column is not None
            return self._compile_column(column, _adapt_to_column(column, node))
        # A document always has an id and content, so a test for absence can only refer to the metadata.
        if column is None or node.operator == "$exists" or node.operand == [None]:
            return self._compile_json(field, node)
        return self._compile_shadowed_column(column, field, node)

    def _compile_json(self, field: JsonField, comparison: Comparison) -> Predicate:
        predicate = compile_json_comparison(field, comparison, comparison.name not in self.scalar_names)
        check = build_comparability_check(field, comparison, self._render_key_test(field)) if self.is_strict else None
        return predicate if check is None else combine_predicates("$and", [predicate, check])

    def _render_key_test(self, field: JsonField) -> str:
        """Return SQL that is true if some document of the store has `field`."""
        layout = self.layout
        return f"EXISTS (SELECT FROM {layout.table} _s WHERE {layout.collection_sql} AND {field.sql} IS NOT NULL)"

    def _compile_column(self, column: Column, comparison: Comparison) -> Predicate:
        name, operator, operand = column.name, comparison.operator, comparison.operand
        filter: ModelFilter
        if operator == "$exists":
            filter = {name: {"ne": None}}
        elif operator == "$in" and column == self.layout.key:
            if self.is_strict and comparison.is_negated and None in map(self.layout.id_of, operand):
                return MATCH_NONE  # An invalid id would not protect the document that it was meant for.
            filter = {name: {"in": self.layout.ids_of(operand)}}
        elif operator == "$in" and len(operand) == 1:
            filter = {name: {"eq": operand[0]}}
        else:
            filter = {name: {operator[1:]: operand}}
        return {"$not": filter} if comparison.is_negated else filter

    def _compile_shadowed_column(self, column: Column, field: JsonField, comparison: Comparison) -> Predicate:
        """The name refers to the metadata key in documents that have it, and to the column in all others."""
        has_key = Comparison(comparison.name, "$exists", True, False)
        by_metadata = [compile_json_comparison(field, has_key, False), self._compile_json(field, comparison)]
        by_column = [compile_json_comparison(field, replace(has_key, is_negated=True), False)]
        if self._is_comparable(column, column_comparison := _adapt_to_column(column, comparison)):
            by_column.append(self._compile_column(column, column_comparison))
            if self.is_strict and comparison.is_negated:
                by_metadata.append(by_column[-1])
        elif self.is_strict or not comparison.is_negated:
            by_column.append(MATCH_NONE)
        if self.is_strict:
            by_column.append(SqlPredicate(f"NOT {self._render_key_test(field)}", MATCH_ALL))
        return combine_predicates("$or", [combine_predicates("$and", part) for part in (by_metadata, by_column)])

    def _is_comparable(self, column: Column, comparison: Comparison) -> bool:
        operator, operand = comparison.operator, comparison.operand
        is_key, is_text = column == self.layout.key, column.form in ("text", "caseless", "padded")
        if operator == "$in":
            return is_key or (is_text and any(isinstance(value, str) for value in operand))
        if operator in RANGE_OPERATORS and is_key and not is_text:
            return self.layout.id_of(operand) is not None
        return operator in RANGE_OPERATORS | PATTERN_OPERATORS and is_text and isinstance(operand, str)


def compile_search_filter(layout: Layout, node: Node) -> Steps[Predicate]:
    """Drop the test for lists where an expression index shows that there are none: it would disable that index."""
    fields = {
        child.name: field
        for child in iterate_nodes(node)
        if isinstance(child, Comparison) and child.operator in RANGE_OPERATORS
        if (field := _resolve_name(layout, child.name)[1]) and len(field.path) == 1
    }
    probes = [
        _IS_INDEXED_SCALAR.format(
            table=layout.table, path=literal(field.path), is_list=field.is_list_sql, value=field.sql
        )
        for field in fields.values()
    ]
    results = (yield from row(f"SELECT {', '.join(probes)}", layout.table)) if probes else ()
    scalar_names = frozenset(name for name, is_scalar in zip(fields, results, strict=True) if is_scalar)
    return FilterCompiler(layout, scalar_names=scalar_names).compile_node(node)


def _adapt_to_column(column: Column, comparison: Comparison) -> Comparison:
    """As in JSON metadata, $eq with a list matches a single value that the list contains."""
    is_scalar_column = not column.is_array and column.form != "vector"
    is_list_equality = (
        comparison.operator == "$eq" and isinstance(comparison.operand, list) and comparison.operand != []
    )
    return replace(comparison, operator="$in") if is_scalar_column and is_list_equality else comparison


def _resolve_name(layout: Layout, name: str) -> tuple[Column | None, JsonField | None]:
    """Return the column, the JSON field, or both if the name can refer to either."""
    if column := layout.fields.get(name):
        return (None, JsonField(column, None)) if is_json(column) else (column, None)
    prefix, _, path = name.partition(".")
    if column := layout.fields.get(prefix):
        if not is_json(column):
            raise InvalidInput(f'The filter names "{name}", but column "{prefix}" is not JSON. Check the name.')
        return None, JsonField(column, path)
    column = next((column for column in (layout.key, layout.content, layout.embedding) if column.name == name), None)
    if layout.rest is None and column is None:
        raise NotFound(
            f'The filter names "{name}", which is not a metadata column of {layout.table}.'
            f" Metadata columns: {', '.join(layout.fields) or 'none'}."
        )
    # On its own tables, follow langchain-postgres: PGVectorStore means the column, and PGVector the metadata.
    if layout.rest is None or (column and layout.rest.name == "langchain_metadata"):
        return column, None
    return column if layout.collection is None else None, JsonField(layout.rest, name)
