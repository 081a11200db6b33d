"""Read documents by id or by distance to a vector."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from knn_pg._db.expressions import of
from knn_pg._db.steps import Query, Steps
from knn_pg._documents.document_table import Layout
from knn_pg._documents.filter_compiler import compile_search_filter
from knn_pg._documents.filters import Node, parse_filter
from knn_pg._documents.opening import Opened
from knn_pg._documents.predicates import get_prefilter, render_predicate
from knn_pg._documents.validation import normalize_value
from knn_pg._recipe.recipe import check_count
from knn_pg._store.catalog import Stored, as_request


class DocumentRow(NamedTuple):
    id: str
    content: str
    metadata: dict[str, Any]
    vector: list[float]  # Empty unless requested.
    is_match: bool
    distance: float


type ReadOperation = Callable[[Opened], Steps[list[DocumentRow]]]


def prepare_search(vector: Any, k: int, filter: Any, with_vectors: bool) -> ReadOperation:
    """The arguments are consumed once, because the operation is retried if a replica fails."""
    arguments = normalize_value(vector, "embedding"), check_count("k", k), parse_filter(filter), with_vectors
    return lambda store: store.handle.using(lambda model: search_nearest(store.layout, model, *arguments))


def search_nearest(
    layout: Layout, model: Stored, vector: Any, k: int, node: Node, with_vectors: bool = False
) -> Steps[list[DocumentRow]]:
    assert model.key is not None
    predicate = yield from compile_search_filter(layout, node)
    condition = "true" if isinstance(predicate, dict) else (yield from render_predicate(layout.table, predicate))
    arguments = {"query": {layout.embedding.name: vector}, "k": k}

    def fetch_neighbors(request_sql: str, request: str) -> Steps[list[DocumentRow]]:
        source = f"{model.named('search')}({as_request(request_sql)}) n"
        return fetch_documents(layout, model, source, [request], with_vectors, condition)

    rows = yield from fetch_neighbors("$1", model.request(**arguments, filter=get_prefilter(predicate) or None))
    if len(rows) == k and not all(row.is_match for row in rows):
        # False positives of the prefilter displaced real matches, so search among the keys that match exactly.
        keys = f"ARRAY(SELECT {model.key.text} FROM {layout.table} _s WHERE {layout.collection_sql} AND {condition})"
        request_sql = f"($1::jsonb || jsonb_build_object('among', {keys}))"
        rows = yield from fetch_neighbors(request_sql, model.request(**arguments))
    return [row for row in rows if row.is_match]


def fetch_by_ids(store: Opened, ids: Iterable[Any]) -> Steps[list[DocumentRow]]:
    """Return the documents in the order of `ids`."""
    source = "(SELECT *, 0 FROM unnest($1::text[]) WITH ORDINALITY) n (key, rank, distance)"
    keys = store.layout.ids_of(ids)
    return store.handle.using(lambda model: fetch_documents(store.layout, model, source, [keys]))


def fetch_documents(
    layout: Layout,
    model: Stored,
    source: str,
    parameters: Sequence[Any],
    with_vectors: bool = False,
    condition: str = "true",
) -> Steps[list[DocumentRow]]:
    """`source` is a FROM item n with the columns key, rank and distance. `condition` gives each row's is_match."""
    assert model.key is not None
    json_column = "NULL" if layout.rest is None else of(layout.rest)
    columns = f"(SELECT to_json(_f.*) FROM (SELECT {', '.join(map(of, layout.fields.values()))}) _f)"
    vector = of(layout.embedding) if with_vectors else "ARRAY[]"
    # On an empty table, a plain join would skip the search and with it the validation of its arguments.
    rows = yield Query(
        f"SELECT _d.*, n.distance FROM {source}, LATERAL ("
        f" SELECT {model.key.text}, {of(layout.content)}::text, {json_column}::text, {columns}::text,"
        f" {vector}::real[], {condition} IS TRUE FROM {layout.table} _s"
        f" WHERE {model.key.equals('n.key')} AND {layout.collection_sql} OFFSET 0) _d ORDER BY n.rank",
        parameters,
        binary=True,
    )
    return [
        DocumentRow(id, content or "", _merge_metadata(stored_json, columns_json), *remaining)
        for id, content, stored_json, columns_json, *remaining in rows
    ]


def _merge_metadata(stored_json: str | None, columns_json: str) -> dict[str, Any]:
    stored = json.loads(stored_json or "null")
    columns = {name: value for name, value in json.loads(columns_json).items() if value is not None}
    return (stored if isinstance(stored, dict) else {}) | columns
