"""Through LangChain: searches under a metadata filter, and adding documents, against langchain-postgres."""

import os

import numpy as np
import psycopg
import sqlalchemy
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_postgres import PGVector

from benchmarks import data
from benchmarks.harness import check, distances_of, each, once, report
from knn_pg.langchain import KnnVectorStore

ROWS, AT_ONCE, K = int(os.environ.get("KNN_PG_BENCH_DOCUMENTS", 100_000)), 1000, 10
FILTERS = {
    "no filter": (None, lambda m: True),
    "= on 50%": ({"lang": "en"}, lambda m: m["lang"] == "en"),
    "= on 10%": ({"topic": "topic 3"}, lambda m: m["topic"] == "topic 3"),
    "= on 1%": ({"source": 7}, lambda m: m["source"] == 7),
    "= on 0.1%": ({"author": 7}, lambda m: m["author"] == 7),
    "$in on 3%": ({"source": {"$in": [7, 8, 9]}}, lambda m: m["source"] in (7, 8, 9)),
    "$gte on 20%": ({"year": {"$gte": 2005}}, lambda m: m["year"] >= 2005),
    "$gte on 1%": ({"year": {"$gte": 2024}}, lambda m: m["year"] >= 2024),
    "$and on 2%": (
        {"$and": [{"topic": "topic 3"}, {"year": {"$gte": 2005}}]},
        lambda m: m["topic"] == "topic 3" and m["year"] >= 2005,
    ),
}


class Known(Embeddings):
    """Each text starts with the place of its vector, so that no time goes into embedding."""

    def __init__(self, vectors):
        self.vectors = vectors

    def embed_query(self, text):
        return self.vectors[int(text.partition(" ")[0])].tolist()

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))


def corpus():
    """The titles' embeddings and, since those are too few, the means of random pairs of them. Then the queries'."""
    titles, random = data.table("titles"), np.random.default_rng(0)
    pairs = titles.x[random.integers(len(titles.x), size=(2, max(0, ROWS - len(titles.x))))].sum(axis=0)
    vectors = np.concatenate([titles.x[:ROWS], pairs / np.linalg.norm(pairs, axis=1, keepdims=True)])
    documents = [
        Document(
            f"{row} " + "Some words of a passage. " * 8,
            metadata={
                "lang": ("en", "de")[lang],
                "topic": f"topic {topic}",
                "source": source,
                "author": author,
                "year": 1925 + year,
            },
        )
        for row, (lang, topic, source, author, year) in enumerate(
            random.integers([2, 10, 100, 1000, 100], size=(ROWS, 5)).tolist()
        )
    ]
    return documents, np.concatenate([random.permutation(vectors), titles.queries[:100]])


def fill(store, documents):
    for start in range(0, len(documents), AT_ONCE):
        store.add_documents(documents[start : start + AT_ONCE])


def run(bench):
    documents, vectors = corpus()
    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(bench.dsn))
    stores = (
        KnnVectorStore(bench.db, "docs", Known(vectors), dimensions=384),
        PGVector(Known(vectors), connection=engine),
    )
    ours, theirs = (once(lambda store=store: fill(store, documents))[0] for store in stores)
    report(f"adding {ROWS:,} documents, {AT_ONCE:,} at a time", ours, "langchain-postgres, no index", theirs)
    bench.sql.execute("VACUUM ANALYZE")

    queries = [str(place) for place in range(ROWS, len(vectors))]
    distances = 1 - vectors[ROWS:] @ vectors[:ROWS].T
    for name, (filter, keeps) in FILTERS.items():
        true = np.sort(distances[:, [keeps(document.metadata) for document in documents]])[:, :K]
        seconds = []
        for store in stores:
            spent, found = each(lambda query: store.similarity_search_with_score(query, K, filter), queries, 2)  # noqa: B023
            check(distances_of(found), true)
            assert all(keeps(document.metadata) for answer in found for document, _ in answer)
            seconds.append(spent)
        report(f"search, {name}", seconds[0], "langchain-postgres", seconds[1], 2 if filter else None)
    engine.dispose()
