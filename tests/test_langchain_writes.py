"""Writes through the LangChain store: ids, invalid text, recreated collections, and concurrent maintenance."""

import asyncio
import warnings

import numpy as np
import psycopg
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding

import knn_pg
from knn_pg import InvalidInput, NotFound, ServerError
from knn_pg._db.steps import execute
from knn_pg._store import build
from knn_pg.langchain import KnnVectorStore

pytestmark = pytest.mark.installed
EMBEDDING = DeterministicFakeEmbedding(size=6)
PGVECTOR_TABLE = "langchain_pg_embedding"


def add_documents(store, start, stop):
    vectors = np.random.default_rng(start).normal(size=(stop - start, 6))
    store.add_embeddings(["text"] * len(vectors), vectors, ids=range(start, stop))


def search_ids(store, filter=None):
    return sorted(document.id for document in store.similarity_search("query", 10_000, filter))


def get_model_names(sql):
    return [name for (name,) in sql.execute("SELECT name FROM knn.models ORDER BY name")]


def test_empty_and_missing_ids_are_generated(db):
    store = KnnVectorStore(db, "docs", EMBEDDING)
    ids = store.add_documents([Document("a", id=""), Document("b", id=""), Document("c", id="c")])
    ids += store.add_texts(["d", "e", "f", "g"], ids=["", float("nan"), float("nan"), 0])
    assert [document.page_content for document in store.get_by_ids(ids)] == list("abcdefg")
    assert (ids[2], ids[6]) == ("c", "0")


def test_stored_empty_id_can_be_read_and_deleted(db, sql):
    store = KnnVectorStore(db, "docs", EMBEDDING)
    sql.execute("INSERT INTO docs VALUES ('', 'text', '{}', '[1,2,3,4,5,6]')")
    assert store.get_by_ids([""]) == [Document("text", id="")]
    store.delete([""])
    assert search_ids(store) == []


def test_delete_does_not_truncate_an_id_to_the_column_length(db, sql):
    for table, key_type in (("varying", "varchar(3)"), ("padded", "char(3)")):
        sql.execute(f"CREATE TABLE {table} (id {key_type} PRIMARY KEY, content text, embedding vector(6))")
        store = KnnVectorStore(db, table, EMBEDDING)
        store.add_texts(["a", "b"], ids=["a", "abc"])
        store.delete(["abcd"])
        assert search_ids(store) == ["a", "abc"]
        store.delete(["abc"])
        assert search_ids(store) == ["a"]


def test_text_that_postgres_cannot_store_is_rejected_before_embedding(db):
    class UnusedEmbedding(DeterministicFakeEmbedding):
        def embed_documents(self, texts):
            raise AssertionError("embed_documents was called before validation.")

    store = KnnVectorStore(db, "docs", UnusedEmbedding(size=6))
    for text, message in (("a\ud835b", "surrogate"), ("a\0b", "NUL")):
        for call in (
            lambda text: store.add_texts(["valid", text]),
            lambda text: store.add_texts(["valid"], [{"pages": [{"title": text}]}]),
            lambda text: store.add_texts(["valid"], [{text: 1}]),
            lambda text: store.add_texts(["valid"], ids=[text]),
            lambda text: store.get_by_ids([text]),
            lambda text: store.delete([text]),
            lambda text: KnnVectorStore(db, text, EMBEDDING),
            lambda text: KnnVectorStore(db, "docs", EMBEDDING, collection_name=text),
        ):
            with pytest.raises(InvalidInput, match=message) as error:
                call(text)
            assert str(error.value).isprintable()
    assert search_ids(store) == []


@pytest.fixture
def recreate_collection(sql):
    """Creates PGVector's tables, and returns the equivalent of its pre_delete_collection=True and one add."""
    sql.execute(
        "CREATE TABLE langchain_pg_collection (uuid uuid PRIMARY KEY, name varchar NOT NULL UNIQUE, cmetadata json);"
        f"CREATE TABLE {PGVECTOR_TABLE} (id varchar PRIMARY KEY, collection_id uuid REFERENCES langchain_pg_collection"
        " ON DELETE CASCADE, embedding vector, document varchar, cmetadata jsonb)"
    )

    def recreate_with_document(name, document_id):
        sql.execute("DELETE FROM langchain_pg_collection WHERE name = %s", [name])
        sql.execute(
            "WITH created AS (INSERT INTO langchain_pg_collection VALUES (gen_random_uuid(), %s) RETURNING uuid)"
            f" INSERT INTO {PGVECTOR_TABLE} SELECT %s, uuid, '[1,2,3,4,5,6]', 'text', '{{\"id\": 1}}' FROM created",
            [name, document_id],
        )

    return recreate_with_document


@pytest.mark.parametrize("collection_name", ["main", None])
def test_open_store_follows_a_recreated_collection(db, sql, recreate_collection, collection_name):
    recreate_collection("main", "first")
    store = KnnVectorStore(db, PGVECTOR_TABLE, EMBEDDING, collection_name=collection_name)
    recreate_collection("other", "unrelated")
    other_store = KnnVectorStore(db, PGVECTOR_TABLE, EMBEDDING, collection_name="other")
    model_names = get_model_names(sql)

    recreate_collection("main", "searched")
    assert search_ids(store, {"id": 1}) == ["searched"] and search_ids(store, {"id": "searched"}) == []
    recreate_collection("main", "fetched")
    assert [document.id for document in asyncio.run(store.aget_by_ids(["fetched", "unrelated"]))] == ["fetched"]
    recreate_collection("main", "existing")
    store.add_texts(["text"], ids=["added"])
    assert search_ids(store) == ["added", "existing"]
    recreate_collection("main", "deleted")
    store.delete(["deleted", "unrelated"], collection_only=False)
    assert search_ids(store) == [] and search_ids(other_store) == ["unrelated"]
    assert (store.count_documents(), store.get_by_filter(), store.hybrid_search("text")) == (0, [], [])
    assert get_model_names(sql) == model_names

    sql.execute("DELETE FROM langchain_pg_collection WHERE name = 'main'")
    with pytest.raises(NotFound, match="'main' was deleted"):
        search_ids(store)


def test_models_of_deleted_collections_do_not_accumulate(db, sql, recreate_collection):
    recreate_collection("temporary", "temporary")
    KnnVectorStore(db, PGVECTOR_TABLE, EMBEDDING, collection_name="temporary")
    (uuid,) = sql.execute("SELECT uuid FROM langchain_pg_collection").fetchone()
    db.create_model("user_model", PGVECTOR_TABLE, features=["embedding"], where={"collection_id": uuid})
    sql.execute("DELETE FROM langchain_pg_collection")
    for document_id in "ab":
        recreate_collection("main", document_id)
        stores = [
            KnnVectorStore(db, PGVECTOR_TABLE, EMBEDDING, collection_name="main", metric=metric)
            for metric in ("cosine", "euclidean")
        ]
        assert [search_ids(store) for store in stores] == [[document_id]] * 2
        assert get_model_names(sql) == [f"{PGVECTOR_TABLE}_main", stores[1].model_name, "user_model"]


@pytest.fixture
def refresh_calls(monkeypatch):
    """Records each refresh. A test sets `before` to an operation that runs at the start of each one."""

    class RefreshCalls:
        started = completed = 0
        before = staticmethod(lambda: ())

    def refresh_model(name, original=build.refresh):
        RefreshCalls.started += 1
        yield from RefreshCalls.before()
        yield from original(name)
        RefreshCalls.completed += 1

    monkeypatch.setattr(build, "refresh", refresh_model)
    return RefreshCalls


@pytest.mark.filterwarnings("error::UserWarning")
def test_open_transaction_does_not_block_another_writer(db, dsn):
    store = KnnVectorStore(db, "docs", EMBEDDING)
    with psycopg.connect(dsn) as connection, psycopg.connect(dsn, autocommit=True) as other_connection:
        other_connection.execute("SET lock_timeout = '1ms'")
        store_in_transaction = KnnVectorStore(knn_pg.connect(connection), "docs", EMBEDDING)
        for start, middle, stop in ((0, 1000, 1300), (1300, 2700, 4000)):
            add_documents(store_in_transaction, start, middle)
            other_store = KnnVectorStore(knn_pg.connect(other_connection), "docs", EMBEDDING)
            add_documents(other_store, middle, stop)
            assert len(search_ids(other_store)) == start + stop - middle
            connection.commit()
    assert len(search_ids(store)) == 4000


@pytest.mark.filterwarnings("error::UserWarning")
def test_open_transaction_does_not_block_a_refresh_or_vacuum(db, dsn, sql, refresh_calls):
    store = KnnVectorStore(db, "docs", EMBEDDING)
    sql.execute("SET lock_timeout = '5s'")
    with psycopg.connect(dsn) as connection:
        add_documents(KnnVectorStore(knn_pg.connect(connection), "docs", EMBEDDING), 0, 1000)
        assert refresh_calls.started == 0
        add_documents(store, 1000, 2000)
        assert refresh_calls.completed == 1 and db.model("docs").status().pending == 0
        sql.execute("VACUUM docs")
    assert len(search_ids(store)) == 2000


def test_open_transaction_that_creates_a_store_does_not_block_creating_another(dsn, sql):
    sql.execute("SET lock_timeout = '5s'")
    with psycopg.connect(dsn) as connection:
        KnnVectorStore(knn_pg.connect(connection), "first", EMBEDDING)
        KnnVectorStore(knn_pg.connect(sql), "second", EMBEDDING)
    assert get_model_names(sql) == ["first", "second"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_row_locks_are_released_before_a_refresh(db, sql, refresh_calls):
    def lock_all_rows():
        assert sql.execute("SELECT FROM docs FOR UPDATE NOWAIT").rowcount == 1000
        return ()

    refresh_calls.before = lock_all_rows
    add_documents(KnnVectorStore(db, "docs", EMBEDDING), 0, 1000)
    assert refresh_calls.completed == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("autocommit", [True, False])
def test_refresh_completes_once_under_session_timeouts(dsn, sql, refresh_calls, autocommit):
    timeouts = "SELECT current_setting('statement_timeout'), current_setting('idle_in_transaction_session_timeout')"

    def exceed_timeouts():
        yield from execute("SELECT pg_sleep(1.1)")
        sql.execute("SELECT pg_sleep(1.1)")

    refresh_calls.before = exceed_timeouts
    with psycopg.connect(dsn, autocommit=autocommit) as connection:
        store = KnnVectorStore(knn_pg.connect(connection), "docs", EMBEDDING)
        add_documents(store, 0, 999)
        connection.execute("SET statement_timeout = '1s'; SET idle_in_transaction_session_timeout = '1s'")
        for id in range(999, 1003):
            add_documents(store, id, id + 1)
        assert connection.execute(timeouts).fetchone() == ("1s", "1s")
    assert (refresh_calls.started, refresh_calls.completed) == (1, 1)


def test_failed_refresh_is_retried_only_after_the_store_doubles(db, refresh_calls):
    def raise_error():
        raise ServerError("Disk is full.")

    refresh_calls.before = raise_error
    store = KnnVectorStore(db, "docs", EMBEDDING)
    with pytest.warns(UserWarning, match="Disk is full"):
        add_documents(store, 0, 1000)
    refresh_calls.before = tuple
    with warnings.catch_warnings(action="error", category=UserWarning):
        add_documents(store, 1000, 1999)
        assert refresh_calls.started == 1
        add_documents(store, 1999, 2000)
    assert refresh_calls.completed == 1 and len(search_ids(store)) == 2000
