"""A LangChain vector store whose searches are exact. It needs the extra: pip install "knn-pg[langchain]"."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from knn_pg._db.runners import AsyncRunner
from knn_pg._db.steps import Steps, guarded
from knn_pg._documents import finding, writing
from knn_pg._documents.collection import Collection, CollectionChanged, check_collection
from knn_pg._documents.deletion import prepare_delete
from knn_pg._documents.document_table import Names
from knn_pg._documents.finding import DocumentRow
from knn_pg._documents.hybrid_search import HybridSearch
from knn_pg._documents.listing import prepare_count, prepare_listing
from knn_pg._documents.opening import Opened, Wanted, opened
from knn_pg._documents.validation import check_text, reject_unknown_options
from knn_pg._inputs.values import listed
from knn_pg._recipe.metrics import Metric
from knn_pg._recipe.recipe import check_count, check_positive, is_number
from knn_pg.database import BaseDatabase
from knn_pg.errors import InvalidInput
from knn_pg.model import Filter

try:
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.vectorstores import VectorStore, VectorStoreRetriever
    from langchain_core.vectorstores.utils import maximal_marginal_relevance
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'{error}. Run: pip install "knn-pg[langchain]"', name=error.name) from error

__all__ = ["KnnVectorStore"]

Metadatas = Sequence[Mapping[str, Any] | None] | None
Ids = Sequence[Any] | None
Vector = Sequence[float] | np.ndarray
Scored = list[tuple[Document, float]]

_PROBE = "dimensions"  # Any text will do, to learn how long an embedding is.
_TEXTS_AT_ONCE = 1000  # As Python's floats, embeddings take eight times the memory.


class KnnVectorStore(VectorStore):
    """Documents in a table, which is created unless it exists, and found by a model on it.

    `db` is from `knn_pg.connect` or `knn_pg.aio.connect`; with the latter, the first call opens the table.
    In a table that exists, columns are found by their types and usual names, and those left over are metadata.
    `collection_name` is for the table of langchain-postgres's PGVector. docs/langchain.md has each option.
    """

    def __init__(
        self,
        db: BaseDatabase[Any, Any],
        table: str,
        embedding: Embeddings,
        *,
        metric: Metric = "cosine",
        dimensions: int | None = None,
        collection_name: str | None = None,
        id_column: str | None = None,
        content_column: str | None = None,
        embedding_column: str | None = None,
        metadata_json_column: str | None = None,
        metadata_columns: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(db, BaseDatabase):
            raise InvalidInput(f"db is a {type(db).__name__}. Pass what knn_pg.connect makes of it.")
        if db._runner.differs_by_thread:
            raise InvalidInput(
                "LangChain calls a store from other threads, where a scoped_session or Django's connection is another"
                " connection, outside your transaction and without its role and settings. Connect by a DSN, or through"
                " the current one itself: Session() of a scoped_session, or Django's connection.connection."
            )
        if not hasattr(embedding, "embed_query"):
            raise InvalidInput(f"embedding is a {type(embedding).__name__}. Pass one of LangChain's Embeddings.")
        for option, name in (("table", table), ("collection_name", collection_name)):
            check_text(str(name), option)
        names = Names(id_column, content_column, embedding_column, metadata_json_column, metadata_columns)
        self._runner, self._embedding = db._runner, embedding
        self._wanted = Wanted(table, names, collection_name, metric)
        self._dimensions = None if dimensions is None else check_positive("dimensions", dimensions)
        self._opened: Opened | None = None
        if not isinstance(self._runner, AsyncRunner):
            self._open()

    def __repr__(self) -> str:
        return f"<knn_pg.KnnVectorStore on {self._wanted.table}>"

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    @property
    def model_name(self) -> str:
        """Of the model that searches the table, for `db.model` and for SQL."""
        return self._open().handle.model.recipe.name

    @classmethod
    def from_texts(  # type: ignore[override]
        cls,
        texts: Iterable[str],
        embedding: Embeddings,
        metadatas: Metadatas = None,
        *,
        ids: Ids = None,
        db: BaseDatabase[Any, Any],
        table: str,
        **options: Any,
    ) -> Self:
        """A store with these texts added to it."""
        store = cls(db, table, embedding, **options)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    @classmethod
    async def afrom_texts(  # type: ignore[override]
        cls,
        texts: Iterable[str],
        embedding: Embeddings,
        metadatas: Metadatas = None,
        *,
        ids: Ids = None,
        db: BaseDatabase[Any, Any],
        table: str,
        **options: Any,
    ) -> Self:
        store = await asyncio.to_thread(cls, db, table, embedding, **options)
        await store.aadd_texts(texts, metadatas, ids=ids)
        return store

    def add_texts(
        self, texts: Iterable[str], metadatas: Metadatas = None, *, ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        """Add them all or none, in place of any that have their ids. Returns the ids."""
        store, texts = self._open(), _list(texts, "texts")
        rows = writing.rows_of(store.layout, texts, _optional(metadatas, "metadatas"), _optional(ids, "ids"))
        self._run(writing.check_driver)
        vectors = [
            writing.vectors_of(store, self._embedding.embed_documents(some), len(some))
            for some in _batches(texts, **kwargs)
        ]
        return self._execute(lambda store: writing.upsert(store, rows, np.concatenate(vectors))) if rows else []

    async def aadd_texts(
        self, texts: Iterable[str], metadatas: Metadatas = None, *, ids: Ids = None, **kwargs: Any
    ) -> list[str]:
        store, texts = await self._aopen(), _list(texts, "texts")
        given = _optional(metadatas, "metadatas"), _optional(ids, "ids")
        rows = await asyncio.to_thread(writing.rows_of, store.layout, texts, *given)
        await self._arun(writing.check_driver)
        vectors = [
            writing.vectors_of(store, await self._embedding.aembed_documents(some), len(some))
            for some in _batches(texts, **kwargs)
        ]
        return await self._aexecute(lambda store: writing.upsert(store, rows, np.concatenate(vectors))) if rows else []

    def add_embeddings(
        self, texts: Iterable[str], embeddings: Any, metadatas: Metadatas = None, ids: Ids = None
    ) -> list[str]:
        """As `add_texts`, for texts that are embedded already."""
        return self._execute(lambda store: _add_embedded(store, texts, embeddings, metadatas, ids))

    async def aadd_embeddings(
        self, texts: Iterable[str], embeddings: Any, metadatas: Metadatas = None, ids: Ids = None
    ) -> list[str]:
        return await self._aexecute(lambda store: _add_embedded(store, texts, embeddings, metadatas, ids))

    def delete(self, ids: Ids = None, *, filter: Filter = None, collection_only: bool = True, **kwargs: Any) -> bool:
        """Delete the documents that have one of the `ids` and match `filter`. At least one of the two is required.

        PGVector's `collection_only` has no effect: a store never deletes from another collection.
        """
        reject_unknown_options(kwargs, "delete", "ids, filter, collection_only")
        self._execute(prepare_delete(_optional(ids, "ids"), filter))
        return True

    async def adelete(
        self, ids: Ids = None, *, filter: Filter = None, collection_only: bool = True, **kwargs: Any
    ) -> bool:
        reject_unknown_options(kwargs, "delete", "ids, filter, collection_only")
        await self._aexecute(prepare_delete(_optional(ids, "ids"), filter))
        return True

    def get_by_ids(self, ids: Sequence[Any], /) -> list[Document]:
        """Those that exist, in the order given."""
        ids = _list(ids, "ids")
        return list(map(_document, self._execute(lambda store: finding.fetch_by_ids(store, ids), reads=True)))

    async def aget_by_ids(self, ids: Sequence[Any], /) -> list[Document]:
        ids = _list(ids, "ids")
        return list(map(_document, await self._aexecute(lambda store: finding.fetch_by_ids(store, ids), reads=True)))

    def get_by_filter(self, filter: Filter = None, *, limit: int | None = None, offset: int = 0) -> list[Document]:
        """Return the documents that match `filter`, ordered by id."""
        return list(map(_document, self._execute(prepare_listing(filter, limit, offset), reads=True)))

    async def aget_by_filter(
        self, filter: Filter = None, *, limit: int | None = None, offset: int = 0
    ) -> list[Document]:
        return list(map(_document, await self._aexecute(prepare_listing(filter, limit, offset), reads=True)))

    def count_documents(self, filter: Filter = None) -> int:
        """Return the number of documents that match `filter`."""
        return self._execute(prepare_count(filter), reads=True)

    async def acount_documents(self, filter: Filter = None) -> int:
        return await self._aexecute(prepare_count(filter), reads=True)

    def hybrid_search(self, query: str, k: int = 4, filter: Filter = None, **kwargs: Any) -> list[Document]:
        """Fuse a vector search and a full-text search by rank. Options: `fetch_k`, `language`, `tsvector_column`."""
        return [document for document, _ in self.hybrid_search_with_score(query, k, filter, **kwargs)]

    async def ahybrid_search(self, query: str, k: int = 4, filter: Filter = None, **kwargs: Any) -> list[Document]:
        return [document for document, _ in await self.ahybrid_search_with_score(query, k, filter, **kwargs)]

    def hybrid_search_with_score(self, query: str, k: int = 4, filter: Filter = None, **kwargs: Any) -> Scored:
        """Like `hybrid_search`, with each document's reciprocal rank score. Higher is better."""
        search = HybridSearch(query, k, filter, **kwargs)
        rows = self._execute(search.prepare_operation(self._embedding.embed_query(query)), reads=True)
        return [(_document(row), score) for row, score in rows]

    async def ahybrid_search_with_score(self, query: str, k: int = 4, filter: Filter = None, **kwargs: Any) -> Scored:
        search = HybridSearch(query, k, filter, **kwargs)
        rows = await self._aexecute(search.prepare_operation(await self._embedding.aembed_query(query)), reads=True)
        return [(_document(row), score) for row, score in rows]

    def as_retriever(self, **kwargs: Any) -> VectorStoreRetriever:
        """Accepts search_type="hybrid" in addition to LangChain's search types."""
        if kwargs.get("search_type") != "hybrid":
            return super().as_retriever(**kwargs)
        tags = kwargs.pop("tags", None) or self._get_retriever_tags()
        return _HybridRetriever(vectorstore=self, tags=tags, **kwargs)

    def similarity_search(self, query: str, k: int = 4, filter: Filter = None, **kwargs: Any) -> list[Document]:
        """The k nearest documents that meet the filter: always k, when k exist."""
        return self.similarity_search_by_vector(self._embedding.embed_query(query), k, filter, **kwargs)

    async def asimilarity_search(self, query: str, k: int = 4, filter: Filter = None, **kwargs: Any) -> list[Document]:
        return await self.asimilarity_search_by_vector(await self._embedding.aembed_query(query), k, filter, **kwargs)

    def similarity_search_with_score(self, query: str, k: int = 4, filter: Filter = None, **kwargs: Any) -> Scored:
        """Each with its distance, so less is nearer."""
        return self.similarity_search_with_score_by_vector(self._embedding.embed_query(query), k, filter, **kwargs)

    async def asimilarity_search_with_score(
        self, query: str, k: int = 4, filter: Filter = None, **kwargs: Any
    ) -> Scored:
        vector = await self._embedding.aembed_query(query)
        return await self.asimilarity_search_with_score_by_vector(vector, k, filter, **kwargs)

    def similarity_search_by_vector(
        self, embedding: Vector, k: int = 4, filter: Filter = None, **kwargs: Any
    ) -> list[Document]:
        return list(map(_document, self._nearest(embedding, k, filter, kwargs)))

    async def asimilarity_search_by_vector(
        self, embedding: Vector, k: int = 4, filter: Filter = None, **kwargs: Any
    ) -> list[Document]:
        return list(map(_document, await self._anearest(embedding, k, filter, kwargs)))

    def similarity_search_with_score_by_vector(
        self, embedding: Vector, k: int = 4, filter: Filter = None, **kwargs: Any
    ) -> Scored:
        return [(_document(each), each.distance) for each in self._nearest(embedding, k, filter, kwargs)]

    async def asimilarity_search_with_score_by_vector(
        self, embedding: Vector, k: int = 4, filter: Filter = None, **kwargs: Any
    ) -> Scored:
        return [(_document(each), each.distance) for each in await self._anearest(embedding, k, filter, kwargs)]

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, filter: Filter = None, **kwargs: Any
    ) -> list[Document]:
        """k of the `fetch_k` nearest, chosen to differ from each other. A lower `lambda_mult` varies more."""
        vector = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(vector, k, fetch_k, lambda_mult, filter, **kwargs)

    async def amax_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, filter: Filter = None, **kwargs: Any
    ) -> list[Document]:
        vector = await self._embedding.aembed_query(query)
        return await self.amax_marginal_relevance_search_by_vector(vector, k, fetch_k, lambda_mult, filter, **kwargs)

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: Vector,
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        filter: Filter = None,
        **kwargs: Any,
    ) -> list[Document]:
        found = self._nearest(embedding, _fetched(k, fetch_k), filter, kwargs, with_vectors=True)
        return _varied(found, embedding, k, lambda_mult)

    async def amax_marginal_relevance_search_by_vector(
        self,
        embedding: Vector,
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        filter: Filter = None,
        **kwargs: Any,
    ) -> list[Document]:
        found = await self._anearest(embedding, _fetched(k, fetch_k), filter, kwargs, with_vectors=True)
        return _varied(found, embedding, k, lambda_mult)

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        if self._wanted.metric == "cosine":
            return lambda distance: max(0.0, 1 - distance)
        return lambda distance: 1 / (1 + distance)

    def _nearest(
        self, vector: Vector, k: int, filter: Filter, more: Any, with_vectors: bool = False
    ) -> list[DocumentRow]:
        is_relevant = self._relevant(**more)
        found = self._execute(finding.prepare_search(vector, k, filter, with_vectors), reads=True)
        return [each for each in found if is_relevant(each)]

    async def _anearest(
        self, vector: Vector, k: int, filter: Filter, more: Any, with_vectors: bool = False
    ) -> list[DocumentRow]:
        is_relevant = self._relevant(**more)
        found = await self._aexecute(finding.prepare_search(vector, k, filter, with_vectors), reads=True)
        return [each for each in found if is_relevant(each)]

    def _relevant(
        self, score_threshold: float | None = None, fetch_k: Any = None, lambda_mult: Any = None, **unknown: Any
    ) -> Callable[[DocumentRow], bool]:
        """A retriever passes its options to every kind of search. But a misspelt filter must not be ignored."""
        reject_unknown_options(unknown, "A search", "k, filter, score_threshold")
        relevance = self._select_relevance_score_fn()
        return lambda found: score_threshold is None or relevance(found.distance) >= score_threshold

    def _execute[T](self, operation: Callable[[Opened], Steps[T]], reads: bool = False) -> T:
        """Run `operation` on the open store, and reopen the store first if its collection was recreated."""
        store = self._open()
        try:
            return self._run(lambda: _run_on_collection(store, operation), reads)
        except CollectionChanged:
            store = self._open(store.collection)
        return self._run(lambda: _run_on_collection(store, operation), reads)

    async def _aexecute[T](self, operation: Callable[[Opened], Steps[T]], reads: bool = False) -> T:
        store = await self._aopen()
        try:
            return await self._arun(lambda: _run_on_collection(store, operation), reads)
        except CollectionChanged:
            store = await self._aopen(store.collection)
        return await self._arun(lambda: _run_on_collection(store, operation), reads)

    def _open(self, stale_collection: Collection | None = None) -> Opened:
        store = None if stale_collection else self._opened
        while store is None:
            store = self._run(lambda: guarded(opened(self._wanted, self._dimensions, stale_collection)))
            if store is None:
                self._dimensions = len(self._embedding.embed_query(_PROBE))
            else:
                self._opened = store
        return store

    async def _aopen(self, stale_collection: Collection | None = None) -> Opened:
        store = None if stale_collection else self._opened
        while store is None:
            store = await self._arun(lambda: guarded(opened(self._wanted, self._dimensions, stale_collection)))
            if store is None:
                self._dimensions = len(await self._embedding.aembed_query(_PROBE))
            else:
                self._opened = store
        return store

    def _run[T](self, steps: Callable[[], Steps[T]], reads: bool = False) -> T:
        runner = self._runner.twin() if isinstance(self._runner, AsyncRunner) else self._runner
        if runner is None:
            raise InvalidInput(
                "This store's connection can only be awaited. Use the methods that start with a, or connect by a DSN."
            )
        return runner.run(steps, reads, not reads)

    async def _arun[T](self, steps: Callable[[], Steps[T]], reads: bool = False) -> T:
        runner = self._runner if isinstance(self._runner, AsyncRunner) else self._runner.twin()
        if runner is None:  # Another connection would be outside the caller's transaction, and lack its settings.
            return await asyncio.to_thread(self._run, steps, reads)
        return await runner.run(steps, reads, not reads)


class _HybridRetriever(VectorStoreRetriever):
    vectorstore: KnnVectorStore
    allowed_search_types: ClassVar[tuple[str, ...]] = ("hybrid",)

    def _get_relevant_documents(self, query: str, *, run_manager: Any, **kwargs: Any) -> list[Document]:
        return self.vectorstore.hybrid_search(query, **self.search_kwargs | kwargs)

    async def _aget_relevant_documents(self, query: str, *, run_manager: Any, **kwargs: Any) -> list[Document]:
        return await self.vectorstore.ahybrid_search(query, **self.search_kwargs | kwargs)


def _run_on_collection[T](store: Opened, operation: Callable[[Opened], Steps[T]]) -> Steps[T]:
    if store.collection:
        yield from check_collection(store.collection)
    return (yield from operation(store))


def _list(given: Any, option: str) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidInput(f"{option} is a {type(given).__name__}. Give a list.")
    return listed(given, option)


def _optional(given: Any, option: str) -> list[Any] | None:
    return None if given is None else _list(given, option)


def _batches(texts: list[str], batch_size: int = _TEXTS_AT_ONCE, **unknown: Any) -> Iterator[list[str]]:
    reject_unknown_options(unknown, "add_texts", "metadatas, ids, batch_size")
    size = check_positive("batch_size", batch_size)
    return (texts[start : start + size] for start in range(0, len(texts), size))


def _add_embedded(store: Opened, texts: Any, embeddings: Any, metadatas: Metadatas, ids: Ids) -> Steps[list[str]]:
    rows = writing.rows_of(
        store.layout, _list(texts, "texts"), _optional(metadatas, "metadatas"), _optional(ids, "ids")
    )
    return (yield from writing.upsert(store, rows, writing.vectors_of(store, embeddings, len(rows)))) if rows else []


def _document(found: DocumentRow) -> Document:
    return Document(found.content, id=found.id, metadata=found.metadata)


def _fetched(k: int, fetch_k: int) -> int:
    return max(check_count("k", k), check_count("fetch_k", fetch_k))


def _varied(found: list[DocumentRow], vector: Vector, k: int, lambda_mult: float) -> list[Document]:
    if not is_number(lambda_mult, 0, 1):
        raise InvalidInput(f"lambda_mult is {lambda_mult!r}. Give a number from 0, the most varied, to 1.")
    chosen = maximal_marginal_relevance(np.array(vector, float), [each.vector for each in found], lambda_mult, k)
    return [_document(found[nth]) for nth in chosen]
