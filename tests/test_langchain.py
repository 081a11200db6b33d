"""The LangChain store passes LangChain's own suite, misses no document, and takes tables as it finds them."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psycopg
import psycopg2
import pytest
import sqlalchemy as sa
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.indexing import InMemoryRecordManager, index
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_tests.integration_tests import VectorStoreIntegrationTests
from servers import empty_database
from shop import engine_options
from sklearn.metrics.pairwise import cosine_distances
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import knn_pg
from knn_pg import AlreadyExists, InvalidInput
from knn_pg.langchain import KnnVectorStore

pytestmark = pytest.mark.anyio
EMBEDDING = DeterministicFakeEmbedding(size=6)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def dsn(server_dsn):
    """One database for the module, in which each test has its own tables. pgvector is off the search_path."""
    with empty_database(server_dsn) as dsn:
        with psycopg.connect(dsn) as connection:
            connection.execute("CREATE SCHEMA extensions; CREATE EXTENSION vector SCHEMA extensions")
        yield dsn


@pytest.fixture(scope="module")
def db(dsn):
    with knn_pg.connect(dsn) as database:
        yield database


@pytest.fixture(scope="module")
def standard(db):
    return KnnVectorStore(db, "standard", VectorStoreIntegrationTests.get_embeddings())


class TestLangChainsOwnSuite(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, standard):
        yield standard
        standard.delete(ids_of(standard.get_by_filter()))


def ids_of(documents):
    return [document.id for document in documents]


def check_nearest(store, vectors, kept, query, filter=None, k=5):
    """`kept` are the places of the vectors that the filter keeps, which are their ids too."""
    distances = cosine_distances([query], vectors.astype("f").astype(float))[0]
    true = sorted(kept, key=distances.__getitem__)[:k]
    found = store.similarity_search_with_score_by_vector(query, k, filter)
    assert [int(document.id) for document, _ in found] == true, filter
    assert [distance for _, distance in found] == pytest.approx(distances[true], abs=1e-6)


def test_filters_keep_exactly_the_documents_that_they_describe(db):
    odd = 'it\'s "100%" \\ {x}; --'
    metadatas = [
        {"n": n, "kind": "abc"[n % 3], "even": n % 2 == 0, "tags": [f"t{n % 5}", "all"], "by": {"age": n % 7}}
        | ({"rare": odd, odd: 1, "dc.title": "T"} if n % 40 == 1 else {"rare": None} if n % 40 == 2 else {})
        for n in range(120)
    ]
    vectors = np.random.default_rng(0).normal(size=(121, 6))
    store = KnnVectorStore(db, "filtered", EMBEDDING)
    store.add_embeddings([odd] * 120, vectors[:120], metadatas, ids=range(120))
    assert store.get_by_ids(["41", "nothing", "2"]) == [Document(odd, id=n, metadata=metadatas[n]) for n in (41, 2)]
    for filter, keeps in [
        ({}, lambda n: True),
        ({"kind": "a", "even": True}, lambda n: n % 6 == 0),
        ({"n": {"$eq": 7.0}}, lambda n: n == 7),
        ({"n": "7"}, lambda n: False),
        ({"n": {"$gt": 10, "$lte": 13}}, lambda n: 10 < n <= 13),
        ({"n": {"$between": (3, 5)}}, lambda n: 3 <= n <= 5),
        ({"n": {"$in": []}}, lambda n: False),
        ({"n": {"$in": {1, 2, 500}}}, lambda n: n in (1, 2)),
        ({"n": {"$nin": list(range(117))}}, lambda n: n >= 117),
        ({"tags": "t1"}, lambda n: n % 5 == 1),
        ({"tags": ["t1", "all"]}, lambda n: n % 5 == 1),
        ({"tags": {"$in": ["t1", *map(str, range(40))]}}, lambda n: n % 5 == 1),
        ({"tags": {"$contains": ["all", "t2"]}}, lambda n: n % 5 == 2),
        ({"by.age": {"$lt": 1}}, lambda n: n % 7 == 0),
        ({"dc.title": "T"}, lambda n: n % 40 == 1),
        ({"rare": odd, odd: {"$gte": 1}}, lambda n: n % 40 == 1),
        ({"rare": {"$ne": odd}}, lambda n: n % 40 != 1),
        ({"rare": {"$ilike": "IT'S%"}}, lambda n: n % 40 == 1),
        ({"rare": {"$exists": True}}, lambda n: n % 40 in (1, 2)),
        ({"rare": {"$exists": False}}, lambda n: n % 40 not in (1, 2)),
        ({"$or": [{"n": 0}, {"$and": [{"kind": "b"}, {"$not": {"even": True}}]}]}, lambda n: n == 0 or n % 6 == 1),
        ({"$not": [{"kind": "a"}, {"kind": "b"}]}, lambda n: n % 3 == 2),
    ]:
        check_nearest(store, vectors, [n for n in range(120) if keeps(n)], vectors[120], filter, k=120)
    elsewhere = {"table": "pg_class", "column": "relname"}
    for filter in ("true", {"n": {"$regex": "1"}}, {"n": {"in": [1]}}, {"n": {"$in": elsewhere}}, {"$or": {"n": 1}}):
        with pytest.raises(InvalidInput, match="filter"):
            store.similarity_search("x", filter=filter)
    store.delete(["1", "2", "3"], filter={"even": False})
    store.delete(filter={"n": {"$gte": 5}})
    assert ids_of(store.get_by_ids(range(120))) == ["0", "2", "4"]


async def test_retrievers_and_scores_agree_with_langchains_own_store(db, dsn):
    texts = [f"text {n}" for n in range(40)]
    theirs = InMemoryVectorStore.from_texts(texts, EMBEDDING, ids=texts)
    documents = theirs.get_by_ids(texts)
    async with await knn_pg.aio.connect(dsn) as awaited:
        stores = [await KnnVectorStore.afrom_documents(documents, EMBEDDING, db=awaited, table="scored")]
        stores += [KnnVectorStore.from_documents(documents, EMBEDDING, db=db, table="scored")]
        for store in stores:
            for kind, options in (("similarity", {"k": 7}), ("mmr", {"k": 5, "fetch_k": 15, "lambda_mult": 0.3})):
                ours, true = (each.as_retriever(search_type=kind, search_kwargs=options) for each in (store, theirs))
                assert ours.invoke("q") == await ours.ainvoke("q") == true.invoke("q")
            true = theirs.similarity_search_with_score("q", 40)
            scores = [score for _, score in await store.asimilarity_search_with_relevance_scores("q", 40)]
            assert scores == pytest.approx([max(0, score) for _, score in true], abs=1e-6)
            found = store.search("q", "similarity_score_threshold", k=40, score_threshold=0.5)
            assert found == store.similarity_search("q", 40, score_threshold=0.5) == [d for d, s in true if s >= 0.5]
    straight = KnnVectorStore(db, "scored", EMBEDDING, metric="euclidean")
    gaps = np.linalg.norm(np.subtract(EMBEDDING.embed_documents(texts), EMBEDDING.embed_query("q")), axis=1)
    assert straight.similarity_search_with_score("q", 1) == [(documents[gaps.argmin()], pytest.approx(gaps.min()))]
    assert KnnVectorStore(db, "public.scored", EMBEDDING).model_name == "scored"
    assert db.model("scored").recipe.metric == "cosine" and straight.model_name != "scored"


def test_bad_input_is_refused_and_stores_nothing(db):
    store = KnnVectorStore(db, "standard", EMBEDDING)
    for call, cause in [
        (lambda: store.add_texts("text"), "Give a list"),
        (lambda: store.add_texts(["a", "b"], ids=["1"]), "2 texts and 1 ids"),
        (lambda: store.add_texts(["a", "b\0"]), "NUL"),
        (lambda: store.add_embeddings(["a"], [[1.0] * 5]), "shape"),
        (lambda: store.add_embeddings(["a"], [[np.nan] * 6]), "NaN"),
        (lambda: store.similarity_search("a", filters={"n": 1}), "no option 'filters'"),
        (lambda: store.similarity_search_by_vector([1.0] * 5), "5"),
        (lambda: store.delete(), "which documents"),
        (lambda: store.delete(filter={}), "which documents"),
        (lambda: store.delete("12"), "Give a list"),
        (lambda: KnnVectorStore(db, "standard", EMBEDDING, content_column="embedding"), "no text column"),
        (lambda: KnnVectorStore(db, "standard", EMBEDDING, collection_name="a"), "no collections"),
        (lambda: KnnVectorStore(db, "unmade", EMBEDDING, metric="dot"), "metric"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            call()
    assert store.similarity_search("a") == [] and store.add_texts([]) == []
    assert store.add_texts(["old", "new"], ids=["1", "1"]) == ["1", "1"]
    assert store.similarity_search("old") == [Document("new", id="1")]
    store.delete(["1"])
    records = InMemoryRecordManager("standard")
    for texts in ("abc", "bcd", ""):
        index(list(map(Document, texts)), records, store, cleanup="full", key_encoder="sha256")
        assert sorted(document.page_content for document in store.similarity_search("a", 9)) == list(texts)


def test_it_adopts_an_apps_table_and_leaves_its_other_values_alone(db, sql):
    sql.execute(
        'CREATE TABLE "My Notes" (no int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, title text, "the note" text,'
        " v extensions.halfvec(6), due date, stars int DEFAULT 3, twice int GENERATED ALWAYS AS (2 * stars) STORED);"
        "INSERT INTO \"My Notes\" (title) VALUES ('not embedded')"
    )
    with pytest.raises(InvalidInput, match=r"several text columns.*content_column"):
        KnnVectorStore(db, "My Notes", EMBEDDING)
    store = KnnVectorStore(db, "My Notes", EMBEDDING, content_column="the note")
    first, second = store.add_texts(["a", "b"], [{"title": "A", "due": "2030-01-02"}, {"stars": 5, "twice": 0}])
    store.add_documents([Document("new", id=first, metadata={"stars": 1})])
    assert store.similarity_search("b", filter={"due": {"$gte": "2030-01-01"}, "twice": {"$in": [2, 10]}}) == [
        Document("new", id=first, metadata={"title": "A", "due": "2030-01-02", "stars": 1, "twice": 2})
    ]
    for metadatas, ids in (([{"other": 1}], None), (None, ["x"]), ([{"stars": 1}, {"due": "never"}], None)):
        with pytest.raises(InvalidInput):
            store.add_texts(["c"] * len(metadatas or ids), metadatas, ids=ids)
    store.delete([first, "x", "9" * 30])
    assert ids_of(store.similarity_search("c")) == ids_of(store.get_by_ids(["x", int(second)])) == [second]


def test_it_adopts_the_tables_of_langchain_postgres_and_keeps_collections_apart(db, sql):
    sql.execute(
        "CREATE TABLE langchain_pg_collection (uuid uuid PRIMARY KEY, name varchar NOT NULL UNIQUE, cmetadata json);"
        "CREATE TABLE langchain_pg_embedding (id varchar PRIMARY KEY, collection_id uuid REFERENCES"
        " langchain_pg_collection, embedding extensions.vector, document varchar, cmetadata jsonb);"
        "INSERT INTO langchain_pg_collection VALUES (gen_random_uuid(), 'old');"
        "INSERT INTO langchain_pg_embedding SELECT 'kept', uuid, '[1,2,3]', 'old' FROM langchain_pg_collection;"
        "CREATE TABLE newer (langchain_id uuid PRIMARY KEY, content text NOT NULL,"
        " embedding extensions.vector(6) NOT NULL, topic text, langchain_metadata json)"
    )
    old = KnnVectorStore(db, "langchain_pg_embedding", DeterministicFakeEmbedding(size=3))
    new = KnnVectorStore(db, "langchain_pg_embedding", EMBEDDING, collection_name="new")
    with pytest.raises(InvalidInput, match="new, old"):
        KnnVectorStore(db, "langchain_pg_embedding", EMBEDDING)
    new.add_texts(["a"], [{"n": 1}], ids=["a"])
    with pytest.raises(AlreadyExists, match="another collection"):
        new.add_texts(["b", "c"], ids=["b", "kept"])
    new.delete(["kept"])
    assert new.similarity_search("x") == new.get_by_ids(["a", "kept"]) == [Document("a", id="a", metadata={"n": 1})]
    assert old.similarity_search("x") == [Document("old", id="kept")]

    newer = KnnVectorStore(db, "newer", EMBEDDING)
    id, _ = newer.add_texts(["a", "b"], [{"topic": "cats", "n": 1}, {"topic": "cats", "n": 2}])
    found = newer.similarity_search("b", filter={"topic": "cats", "n": 1})
    assert found == newer.get_by_ids([id.upper(), "1"]) == [Document("a", id=id, metadata={"topic": "cats", "n": 1})]


async def test_it_works_inside_the_callers_transaction(db, dsn, sql):
    outside = KnnVectorStore(db, "standard", EMBEDDING)
    with psycopg.connect(dsn) as connection:
        store = KnnVectorStore(knn_pg.connect(connection), "standard", EMBEDDING)
        ids = await store.aadd_texts(["a"])
        assert ids_of(store.similarity_search("a")) == ids and outside.get_by_ids(ids) == []
        connection.rollback()
    async with await psycopg.AsyncConnection.connect(dsn) as connection:
        store = KnnVectorStore(await knn_pg.aio.connect(connection), "standard", EMBEDDING)
        assert await store.asimilarity_search("a") == []
        with pytest.raises(InvalidInput, match="only be awaited"):
            store.similarity_search("a")


async def test_other_drivers_read_and_no_thread_leaves_a_sessions_transaction(standard, dsn):
    class Costly(DeterministicFakeEmbedding):
        def embed_documents(self, texts):
            raise AssertionError("Paid for, and then refused.")

    standard.add_texts(["a", "b"], [{"n": 1}, {"n": 2}], ids=["a", "b"])
    wanted = standard.similarity_search("a", filter={"n": 2})
    awaited = AsyncSession(create_async_engine(**engine_options(dsn, "asyncpg"), poolclass=sa.NullPool))
    with closing(psycopg2.connect(dsn)) as blocking:
        for db in (knn_pg.connect(blocking), await knn_pg.aio.connect(awaited)):
            store = KnnVectorStore(db, "standard", Costly(size=6))
            assert await store.asimilarity_search("a", filter={"n": 2}) == await store.aget_by_ids(["b"]) == wanted
            filter = {"n": {"$gt": 1}, "content": {"$ne": "$1 %s \\ '"}}
            assert await store.aget_by_filter(filter) == await store.ahybrid_search("b", filter=filter) == wanted
            assert await store.acount_documents(filter) == 1
            with pytest.raises(InvalidInput, match="through a DSN"):
                await store.aadd_texts(["c"])
    await awaited.close()
    standard.delete(["a", "b"])

    engine = sa.create_engine(**engine_options(dsn, "psycopg"), poolclass=sa.NullPool)
    with pytest.raises(InvalidInput, match="other threads"):
        KnnVectorStore(knn_pg.connect(scoped_session(sessionmaker(engine))), "standard", EMBEDDING)
    with Session(engine) as session:  # One thread's error must not undo another's write.
        store, ids = KnnVectorStore(knn_pg.connect(session), "standard", EMBEDDING), list("abcdefgh")
        calls = [(store.aadd_texts([id], ids=[id]), store.asimilarity_search_by_vector([1.0])) for id in ids]
        done = await asyncio.gather(*(call for pair in calls for call in pair), return_exceptions=True)
        assert done[::2] == [[id] for id in ids] and ids_of(store.get_by_ids(ids)) == ids


def test_stores_that_start_and_grow_at_once_end_with_one_fitted_index(db, dsn, sql):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(2401, 8)) @ random.normal(size=(8, 80))
    sql.execute("CREATE TABLE adopted (id text PRIMARY KEY, content text, embedding extensions.vector(80))")

    def fill(part):
        with knn_pg.connect(dsn) as own:
            adopted, store = (KnnVectorStore(own, name, EMBEDDING, dimensions=80) for name in ("adopted", "grown"))
            for some in np.split(part, 2):
                store.add_embeddings(["text"] * len(some), vectors[some], ids=some)
                assert ids_of(store.similarity_search_by_vector(vectors[some[0]], 1)) == [str(some[0])]
            return adopted.model_name, store.model_name

    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(fill, np.split(np.arange(2400), 3))) == {("adopted", "grown")}
    status = db.model("grown").status()
    assert (status.search, status.rows, status.problem) == ("cells", 2400, None) and status.pending < 200
    assert sql.execute("SELECT (layout -> 'dims')::int FROM knn._catalog WHERE name = 'grown'").fetchone() == (32,)
    check_nearest(KnnVectorStore(db, "grown", EMBEDDING), vectors, range(2400), vectors[2400])
    sql.execute("DROP TABLE grown")
    assert KnnVectorStore(db, "grown", EMBEDDING).model_name == "grown"
    assert db.model("grown").status().search == "cells"


def test_a_large_table_misses_nothing_whatever_share_a_filter_keeps(db, sql):
    """Of enough rows and pages that the search counts a sample before it chooses its way."""
    random = np.random.default_rng(0)
    vectors = random.normal(size=(12_501, 4)) @ random.normal(size=(4, 33))
    sql.execute(
        "CREATE TABLE large (id int PRIMARY KEY, content text, metadata jsonb, embedding extensions.vector(33))"
        " WITH (fillfactor = 10)"
    )
    store = KnnVectorStore(db, "large", EMBEDDING)
    store.add_embeddings(["text " * 40] * 12_500, vectors[:-1], [{"n": n} for n in range(12_500)], range(12_500))
    for most in (0, 3, 200, 5000, 12_500):
        check_nearest(store, vectors, range(most), vectors[-1], {"n": {"$lt": most}})


def test_one_store_serves_one_event_loop_after_another(standard):
    async def many():
        return await asyncio.gather(*(standard.aget_by_ids(["1"]) for _ in range(12)))

    assert asyncio.run(many()) == asyncio.run(many()) == [[]] * 12


def test_importing_knn_pg_does_not_load_langchain():
    code = "import sys, knn_pg.aio; knn_pg.connect; sys.exit(any('langchain' in name for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
