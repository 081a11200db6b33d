"""Hybrid search in the LangChain store."""

import asyncio

import pytest
from langchain_core.embeddings import Embeddings
from support import rows_read

import knn_pg
from knn_pg import InvalidInput
from knn_pg.langchain import KnnVectorStore

pytestmark = pytest.mark.installed
# In order of distance from every query.
TEXTS = {"a": "General advice", "b": "Printers and paper", "c": "Opening hours", "d": "The printer shows error E1234"}
QUERY = "What is printer error E1234?"


class ConstantEmbedding(Embeddings):
    def embed_query(self, text):
        return [1.0, 0.0]

    def embed_documents(self, texts):
        return [self.embed_query(text) for text in texts]


@pytest.fixture
def store(sql):
    store = KnnVectorStore(knn_pg.connect(sql), "docs", ConstantEmbedding())
    store.add_embeddings(TEXTS.values(), [[1, n] for n in range(4)], [{"n": n} for n in range(4)], list(TEXTS))
    return store


def join_ids(documents):
    return "".join(document.id for document in documents)


def test_scores_are_sums_of_reciprocal_ranks(store):
    scores = [(document.id, score) for document, score in store.hybrid_search_with_score(QUERY)]
    assert scores == [("b", 2 / 62), ("d", 1 / 64 + 1 / 61), ("a", 1 / 61), ("c", 1 / 63)]
    assert join_ids(store.hybrid_search(QUERY, 3, fetch_k=1)) == "bad"
    assert join_ids(store.hybrid_search(QUERY, filter={"n": {"$gte": 2}})) == "dc"
    assert join_ids(store.hybrid_search("printers", language="simple")) == "bacd"
    retriever = store.as_retriever(search_type="hybrid", search_kwargs={"k": 2})
    assert join_ids(retriever.invoke(QUERY)) == join_ids(asyncio.run(retriever.ainvoke(QUERY))) == "bd"


def test_query_is_never_parsed_as_search_syntax(store):
    for query in ("", "the", "it's \\ & !( :* $1 %s http://x.example/a'b&c"):
        assert join_ids(store.hybrid_search(query)) == "abcd"
    assert join_ids(store.hybrid_search("!hours & -")) == "cabd"
    for options, message in [
        ({"language": "klingon"}, "klingon"),
        ({"tsvector_column": "missing"}, "missing"),
        ({"filters": {}}, "no option 'filters'"),
        ({"fetch_k": 0}, "fetch_k"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            store.hybrid_search(QUERY, **options)
    with pytest.raises(InvalidInput, match="surrogate"):
        store.hybrid_search("a\ud835b")


def test_keyword_search_uses_an_index_or_a_tsvector_column(store, sql):
    store.add_embeddings(["filler"] * 3000, [[-1, n] for n in range(3000)])
    sql.execute("CREATE INDEX content_index ON docs USING gin (to_tsvector('english', content)); ANALYZE docs")
    vector_rows = rows_read(sql, "docs", lambda: store.similarity_search(QUERY, 20))
    assert rows_read(sql, "docs", lambda: store.hybrid_search(QUERY)) < vector_rows + 100
    sql.execute("ALTER TABLE docs ADD lexemes tsvector; UPDATE docs SET lexemes = 'keyword' WHERE id = 'c'")
    assert join_ids(store.hybrid_search("keywords", tsvector_column="lexemes")) == "cabd"
