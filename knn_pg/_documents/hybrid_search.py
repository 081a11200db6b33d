"""Combine a vector search and a full-text search by reciprocal rank fusion."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from knn_pg._db.expressions import of
from knn_pg._db.steps import Steps, identifier
from knn_pg._documents.document_table import Layout
from knn_pg._documents.filters import Node, parse_filter
from knn_pg._documents.finding import DocumentRow, fetch_documents, search_nearest
from knn_pg._documents.listing import render_matching_rows
from knn_pg._documents.opening import Opened
from knn_pg._documents.validation import check_text, normalize_value, reject_unknown_options
from knn_pg._recipe.recipe import check_count
from knn_pg._store.catalog import Stored
from knn_pg.errors import InvalidInput

type ScoredRows = list[tuple[DocumentRow, float]]

_RANK_CONSTANT = 60  # The conventional value. It keeps one ranking's first result from outweighing agreement.
# plainto_tsquery requires every term, and a natural-language question rarely has all of them in one document.
_ANY_TERM_QUERY = "replace(plainto_tsquery($2::regconfig, $1::text)::text, ' & ', ' | ')::tsquery"


class HybridSearch:
    """The constructor validates the arguments, so that it can run before the query is embedded."""

    def __init__(
        self,
        query: str,
        k: int,
        filter: Any,
        fetch_k: int = 20,
        language: str = "english",
        tsvector_column: str | None = None,
        **unknown_options: Any,
    ) -> None:
        reject_unknown_options(unknown_options, "hybrid_search", "k, filter, fetch_k, language, tsvector_column")
        for option, text in (("query", query), ("language", language), ("tsvector_column", tsvector_column or "")):
            if not isinstance(text, str):
                raise InvalidInput(f"{option} must be a string, got {type(text).__name__}.")
            check_text(text, option)
        self._query, self._language, self._tsvector_column = query, language, tsvector_column
        self._k = check_count("k", k)
        self._fetch_k = max(self._k, check_count("fetch_k", fetch_k))
        self._filter: Node = parse_filter(filter)

    def prepare_operation(self, vector: Any) -> Callable[[Opened], Steps[ScoredRows]]:
        vector = normalize_value(vector, "embedding")
        return lambda store: store.handle.using(lambda model: self._search(store.layout, model, vector))

    def _search(self, layout: Layout, model: Stored, vector: Any) -> Steps[ScoredRows]:
        by_distance = yield from search_nearest(layout, model, vector, self._fetch_k, self._filter)
        by_keywords = yield from self._search_keywords(layout, model)
        return _fuse_rankings(by_distance, by_keywords)[: self._k]

    def _search_keywords(self, layout: Layout, model: Stored) -> Steps[list[DocumentRow]]:
        assert model.key is not None
        if self._tsvector_column:
            lexemes = f"_s.{identifier(self._tsvector_column)}"
        else:
            lexemes = f"to_tsvector($2::regconfig, {of(layout.content)})"
        rows = yield from render_matching_rows(layout, self._filter)
        source = (
            "(SELECT key, row_number() OVER (ORDER BY score DESC, sort_key), 0 FROM ("
            f" SELECT {model.key.text}, ts_rank({lexemes}, (SELECT {_ANY_TERM_QUERY})), {of(layout.key)} FROM {rows}"
            f" AND {lexemes} @@ (SELECT {_ANY_TERM_QUERY}) ORDER BY 2 DESC, 3 LIMIT {self._fetch_k}"
            ") matches (key, score, sort_key)) n (key, rank, distance)"
        )
        return (yield from fetch_documents(layout, model, source, [self._query, self._language]))


def _fuse_rankings(*rankings: list[DocumentRow]) -> ScoredRows:
    """Return the rows by descending score. Ties keep the order of the first ranking."""
    rows = {row.id: row for ranking in rankings for row in ranking}
    scores: dict[str, float] = defaultdict(float)
    for ranking in rankings:
        for rank, row in enumerate(ranking, 1):
            scores[row.id] += 1 / (_RANK_CONSTANT + rank)
    return [(rows[id], scores[id]) for id in sorted(rows, key=lambda id: -scores[id])]
