"""Delete documents by id or filter. A filter whose effect is in doubt is rejected."""

from collections.abc import Callable, Iterable
from typing import Any

from knn_pg._db.steps import Changing, Steps, execute, value
from knn_pg._documents.document_table import Layout
from knn_pg._documents.filter_compiler import FilterCompiler
from knn_pg._documents.filters import Group, Node, iterate_nodes, parse_filter
from knn_pg._documents.opening import Opened
from knn_pg._documents.predicates import render_predicate
from knn_pg._store.catalog import Stored
from knn_pg.errors import InvalidInput, Option

_DELETE_ALL_HINT = "To delete every document, pass the ids from get_by_filter()."


def prepare_delete(ids: list[Any] | None, filter: Any) -> Callable[[Opened], Steps[None]]:
    """Return the operation that deletes the documents that have one of the `ids` and match `filter`."""
    if ids is None and filter is None:
        raise InvalidInput("Nothing says which documents to delete.", "Give {} or {}.", Option("ids"), Option("filter"))
    node = parse_filter(filter)
    if filter is not None:
        _reject_empty_conditions(node)
    return lambda store: store.handle.using(lambda model: _delete_rows(store.layout, model, ids, node))


def _reject_empty_conditions(root: Node) -> None:
    """An empty condition usually comes from an empty variable, and would match every document."""
    for node in iterate_nodes(root):
        if isinstance(node, Group):
            if not node.children:
                raise InvalidInput(
                    "The filter is empty or contains an empty filter, so it does not say which documents to delete."
                    f" Add a condition or remove the empty part. {_DELETE_ALL_HINT}"
                )
        elif node.operator != "$eq" and node.operand in ([], {}) and node.is_negated != (node.operator == "$contains"):
            raise InvalidInput(
                f'The filter on "{node.name}" has an empty operand, so it excludes no document from the deletion.'
                f" Give at least one value. {_DELETE_ALL_HINT}"
            )


def _delete_rows(layout: Layout, model: Stored, ids: Iterable[Any] | None, node: Node) -> Steps[None]:
    assert model.key is not None
    yield Changing()
    parameters = () if ids is None else (layout.ids_of(ids),)
    scope = layout.collection_sql + ("" if ids is None else f" AND {model.key.listed('$1::text[]')}")
    predicate, strict_predicate = (FilterCompiler(layout, is_strict).compile_node(node) for is_strict in (False, True))
    strict_sql = yield from render_predicate(layout.table, strict_predicate)
    if strict_predicate != predicate:
        sql = yield from render_predicate(layout.table, predicate)
        ambiguous_rows = f"{layout.table} _s WHERE {scope} AND {sql} AND {strict_sql} IS NOT TRUE"
        if (
            id := (yield from value(f"SELECT {model.key.text} FROM {ambiguous_rows} LIMIT 1", *parameters))
        ) is not None:
            raise InvalidInput(
                f"Nothing was deleted: the filter is ambiguous for document {id!r}. It matches only because a key is in"
                " no document, has a value of another type than the operand, or is also the name of a column."
                " Check the names and types, or pass ids. To match documents without a key, use $exists."
            )
    yield from execute(f"DELETE FROM {layout.table} _s WHERE {scope} AND {strict_sql}", *parameters)
