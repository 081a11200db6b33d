"""Fetch and count the documents that match a filter, without a query vector."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

from knn_pg._db.expressions import of
from knn_pg._db.steps import Steps, guarded, value
from knn_pg._documents.document_table import Layout
from knn_pg._documents.filter_compiler import FilterCompiler
from knn_pg._documents.filters import Node, parse_filter
from knn_pg._documents.finding import DocumentRow, ReadOperation, fetch_documents
from knn_pg._documents.opening import Opened
from knn_pg._documents.predicates import render_predicate
from knn_pg._store.catalog import Stored
from knn_pg.errors import InvalidInput


def prepare_listing(filter: Any, limit: int | None, offset: int) -> ReadOperation:
    node = parse_filter(filter)
    page = [None if limit is None else _check_row_count("limit", limit), _check_row_count("offset", offset)]

    def fetch_page(layout: Layout, model: Stored) -> Steps[list[DocumentRow]]:
        assert model.key is not None
        rows = yield from render_matching_rows(layout, node)
        source = (
            f"(SELECT {model.key.text}, row_number() OVER (ORDER BY {of(layout.key)}), 0 FROM {rows}"
            f" ORDER BY {of(layout.key)} LIMIT $1::bigint OFFSET $2::bigint) n (key, rank, distance)"
        )
        return (yield from fetch_documents(layout, model, source, page))

    return lambda store: store.handle.using(lambda model: fetch_page(store.layout, model))


def prepare_count(filter: Any) -> Callable[[Opened], Steps[int]]:
    node = parse_filter(filter)

    def count_rows(layout: Layout) -> Steps[int]:
        rows = yield from render_matching_rows(layout, node)
        return int((yield from value(f"SELECT count(*) FROM {rows}")))

    return lambda store: guarded(count_rows(store.layout))


def render_matching_rows(layout: Layout, node: Node) -> Steps[str]:
    """Return the SQL that follows FROM: the table as _s, and a WHERE clause."""
    condition = yield from render_predicate(layout.table, FilterCompiler(layout).compile_node(node))
    return f"{layout.table} _s WHERE {layout.collection_sql} AND {condition}"


def _check_row_count(option: str, count: Any) -> int:
    if not isinstance(count, Integral) or isinstance(count, bool) or not 0 <= int(count) < 2**63:
        raise InvalidInput(f"{option} must be an integer >= 0, got {count!r}.")
    return int(count)
