"""The LangChain store's filters: what a search matches, and what a delete removes or rejects."""

from decimal import Decimal
from functools import reduce
from uuid import UUID, uuid4

import psycopg
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from servers import empty_database
from support import rows_read

import knn_pg
from knn_pg import InvalidInput
from knn_pg.langchain import KnnVectorStore

EMBEDDING = DeterministicFakeEmbedding(size=6)
SPECIAL_TEXT = 'it\'s "100%" \\ {x} $1; --'
METADATA = {
    "a": {"year": 2020, "nums": [1, 9], "tags": ["red", "blue"], "dc.date": 5, "owner": "ann"},
    "b": {"year": 2021, "nums": [2, 3], "tags": ["green"], "dc": {"date": 7}, "owner": None},
    "c": {"year": 2022, "nums": 7, "tags": "rose", "dc.date": [1, 8], SPECIAL_TEXT: [SPECIAL_TEXT]},
    "d": {"year": 2023, "nums": ["8", True, None], "tags": [], "owner": "bob"},
}


@pytest.fixture(scope="module")
def dsn(server_dsn):
    with empty_database(server_dsn) as dsn:
        yield dsn


@pytest.fixture(scope="module")
def db(dsn):
    with knn_pg.connect(dsn) as database:
        database.install()
        yield database


@pytest.fixture(scope="module")
def shared_store(db):
    return KnnVectorStore(db, "docs", EMBEDDING)


@pytest.fixture
def store(shared_store, sql):
    sql.execute("DELETE FROM docs")
    shared_store.add_texts([f"text {id}" for id in METADATA], METADATA.values(), ids=list(METADATA))
    return shared_store


def search_ids(store, filter=None):
    return "".join(sorted(document.id for document in store.similarity_search("query", 100, filter)))


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        ({"$OR": [{"year": 2020}, {"$AND": [{"year": 2021}, {"$Not": {"nums": 9}}]}]}, "ab"),
        ({"year": [2020, 2021]}, "ab"),
        ({"tags": ["green"]}, "b"),
        ({"id": ["a", "c"]}, "ac"),
        ({"content": {"$ne": ["text a", "text c"]}}, "bd"),
        ({"nums": {"$gt": 5}}, "ac"),
        ({"nums": {"$lte": 2}}, "ab"),
        ({"nums": {"$gte": "8"}}, "d"),
        ({"nums": {"$between": [3, 7]}}, "abc"),
        ({"$not": {"nums": {"$gt": 5}}}, "bd"),
        ({"$or": [{"nums": {"$gt": 8}}, {"year": 2023}]}, "ad"),
        ({"tags": {"$like": "r%"}}, "ac"),
        ({"tags": {"$ilike": "%EE%"}}, "b"),
        ({SPECIAL_TEXT: {"$gte": SPECIAL_TEXT, "$like": "it's%$1%"}}, "c"),
        ({"dc.date": {"$gt": 4}}, "abc"),
        ({"dc.date": {"$lt": 6}}, "ac"),
        ({"dc.date": 8}, "c"),
        ({"dc.date": {"$in": list(range(6, 60))}}, "bc"),
        ({"dc.date": {"$contains": [1]}}, "c"),
        ({"dc.date": {"$overlaps": [1, 5]}}, "c"),
        ({"dc.date": {"$exists": True}}, "abc"),
        ({"dc.date": {"$exists": False}}, "d"),
        ({"dc.date": None}, "d"),
        ({"id": "b"}, "b"),
        ({"id": {"$nin": ["a", "c"]}}, "bd"),
        ({"id": {"$gt": "b"}}, "cd"),
        ({"id": {"$gt": 5}}, ""),
        ({"content": {"$like": "% c"}}, "c"),
        ({"content": {"$ne": "text a"}}, "bcd"),
        ({"$and": []}, "abcd"),
    ],
)
def test_search_returns_the_nearest_matches(store, filter, expected):
    assert search_ids(store, filter) == expected
    assert "".join(document.id for document in store.get_by_filter(filter)) == expected
    assert store.count_documents(filter) == len(expected)
    for query in ("text a", "text b", "text d"):
        ranking = [document for document in store.similarity_search(query, 4) if document.id in expected]
        assert store.similarity_search(query, 1, filter) == ranking[:1]


@pytest.mark.parametrize(
    "filter",
    [
        {"or": [{"year": 2020}, {"year": 2021}]},
        {"AND": []},
        {"not": {"year": 2020}},
        {"any": [{"year": 2020}]},
        {"year": [{"$gt": 2020}]},
        {"year": {}},
        {"year": {"$NE": 2020}},
        {"year": {"$gt": None}},
        {"year": {"$gt": True}},
        {"year": {"$lt": float("inf")}},
        {"year": {"$between": [Decimal("0.5"), 3000]}},
        {"year": {"$nin": "2020"}},
        {"$xor": [{"year": 2020}]},
        {"$or": [None]},
        {"owner": "a\ud835b"},
        {"a\ud835b": 1},
        [],
        "",
        reduce(lambda filter, _: {"$not": filter}, range(5000), {"year": 2020}),
    ],
    ids=lambda _: "",
)
def test_malformed_filter_is_rejected(store, filter):
    for call in (lambda: search_ids(store, filter), lambda: store.delete(filter=filter)):
        with pytest.raises(InvalidInput, match="filter"):
            call()
    assert search_ids(store) == "abcd"


@pytest.mark.parametrize(
    "filter",
    [
        {},
        {"$and": []},
        {"$or": []},
        {"$or": [{}]},
        {"$nor": []},
        {"$not": []},
        {"$not": {}},
        {"$not": {"$or": []}},
        {"$or": [{"year": 2020}, {"$and": [{}]}]},
        {"year": 2020, "$AND": []},
        {"id": {"$nin": []}},
        {"$not": {"year": {"$in": []}}},
        {"tags": {"$contains": []}},
        {"$nor": [{"tags": {"$overlaps": []}}]},
    ],
)
def test_delete_rejects_an_empty_condition(store, filter):
    for ids in (None, ["a"]):
        with pytest.raises(InvalidInput, match="empty"):
            store.delete(ids, filter=filter)
    assert search_ids(store) == "abcd"


@pytest.mark.parametrize(
    "filter",
    [
        {"yeer": {"$ne": 2020}},
        {"ID": {"$nin": ["a"]}},
        {"page_content": {"$ne": "text a"}},
        {"metadata.year": {"$ne": 2020}},
        {"$not": {"yeer": {"$gte": 2021}}},
        {"$nor": [{"yeer": {"$like": "2%"}}]},
        {"$not": {"tags": {"$overlaps": ["rose"]}}},
        {"year": {"$nin": ["2020"]}},
        {"$not": {"content": {"$gt": 5}}},
        {"owner": {"$ne": 7}},
        {"id": {"$ne": []}},
        {"ownr": float("nan")},
    ],
)
def test_delete_rejects_a_match_by_unknown_key_or_type_mismatch(store, filter):
    with pytest.raises(InvalidInput, match="ambiguous for document"):
        store.delete(filter=filter)
    assert search_ids(store) == "abcd"


@pytest.mark.parametrize(
    ("arguments", "remaining"),
    [
        ({"filter": {"id": {"$nin": ["b"]}}}, "b"),
        ({"filter": {"content": {"$ne": "text a"}}}, "a"),
        ({"filter": {"content": {"$exists": True}}}, "abcd"),
        ({"filter": {"year": {"$ne": 2020}}}, "a"),
        ({"filter": {"year": {"$in": []}}}, "abcd"),
        ({"filter": {"nums": {"$gt": 5}}}, "bd"),
        ({"filter": {"tags": {"$ne": "red"}}}, "a"),
        ({"filter": {"owner": {"$ne": None}}}, "bc"),
        ({"filter": {"owner": {"$ne": "ann"}}}, "a"),
        ({"filter": {"owner": {"$nin": ["ann", "bob"]}}}, "ad"),
        ({"filter": {"owner": None}}, "ad"),
        ({"filter": {"id": ["a", "b"]}}, "cd"),
        ({"filter": {"id": {"$ne": ["a", "b"]}}}, "ab"),
        ({"filter": {"owner": {"$exists": False}}}, "abd"),
        ({"filter": {"owner": {"$exists": True, "$eq": None}}}, "acd"),
        ({"filter": {"$or": [{"owner": {"$ne": "ann"}}, {"owner": None}, {"owner": {"$exists": False}}]}}, "a"),
        ({"ids": ["a", "d"], "filter": {"owner": {"$ne": "ann"}}}, "abc"),
        ({"ids": []}, "abcd"),
        ({"ids": [], "filter": {"year": 2020}}, "abcd"),
        ({"ids": ["a", None], "collection_only": True}, "bcd"),
    ],
)
def test_delete_removes_exactly_the_matches(store, arguments, remaining):
    store.delete(**arguments)
    assert search_ids(store) == remaining


def test_get_by_filter_returns_pages_in_id_order(store):
    filter = {"year": {"$gte": 2021}}
    pages = [store.get_by_filter(filter, limit=2, offset=offset) for offset in (0, 2, 4)]
    assert pages == [store.get_by_ids(["b", "c"]), store.get_by_ids(["d"]), []]
    assert store.get_by_filter(limit=0) == []
    for options in ({"limit": -1}, {"limit": "2"}, {"offset": None}):
        with pytest.raises(InvalidInput, match="must be an integer >= 0"):
            store.get_by_filter(**options)


def test_delete_rejects_unknown_options_and_invalid_ids(store):
    with pytest.raises(InvalidInput, match="no option 'where'"):
        store.delete(["a"], where={"year": 1999})
    with pytest.raises(InvalidInput, match="An id must be"):
        store.delete(store.get_by_ids(["a"]))
    assert search_ids(store) == "abcd"


def test_metadata_key_takes_precedence_over_the_id_column(store):
    store.add_texts(["text e", "text f"], [{"id": 1}, {"id": "a"}], ids=["e", "f"])
    assert search_ids(store, {"id": {"$in": [1, 2]}}) == "e"
    assert search_ids(store, {"id": "a"}) == "af"
    for filter in ({"id": "a"}, {"id": {"$nin": ["f"]}}):
        with pytest.raises(InvalidInput, match="ambiguous"):
            store.delete(filter=filter)
    store.delete(filter={"id": 1})
    assert search_ids(store) == "abcdf"


def test_filters_on_the_columns_of_a_pgvectorstore_table(db, sql):
    sql.execute(
        "CREATE TABLE typed (langchain_id uuid PRIMARY KEY, content text, embedding vector(6), stars int,"
        " extra jsonb, langchain_metadata json)"
    )
    store, ids = KnnVectorStore(db, "typed", EMBEDDING), [UUID(int=number) for number in range(3)]
    store.add_texts(["abc"] * 3, [{"stars": 1, "extra": [1, 9]}, {"stars": 2, "extra": True}, {"extra": 6}], ids=ids)
    for filter, expected in [
        ({"langchain_id": {"$in": [ids[0], "invalid", uuid4()]}}, [0]),
        ({"content": "abc", "embedding": {"$exists": True}}, [0, 1, 2]),
        ({"extra": {"$gt": 5}}, [0, 2]),
        ({"stars": [2, 3]}, [1]),
    ]:
        assert [UUID(document.id).int for document in store.similarity_search("query", 3, filter)] == expected
    for filter in ({"id": {"$nin": [ids[0]]}}, {"langchain_id": {"$nin": [None]}}):
        with pytest.raises(InvalidInput, match="ambiguous"):
            store.delete(filter=filter)
    store.delete(filter={"stars": {"$nin": [1, 2]}})
    assert store.count_documents() == 2
    store.delete(filter={"langchain_id": {"$nin": [ids[1]]}})
    assert store.get_by_ids(ids) == [Document("abc", id=str(ids[1]), metadata={"stars": 2, "extra": True})]


def test_range_filter_uses_an_expression_index_and_finds_lists(db, dsn, sql):
    sql.execute(
        "CREATE TABLE indexed (id int PRIMARY KEY, content text, metadata jsonb, embedding vector(6));"
        "INSERT INTO indexed SELECT n, '', jsonb_build_object('n', n), ARRAY[n, 1, 2, 3, 4, sin(n)]"
        " FROM generate_series(1, 5000) n;"
        "CREATE INDEX ON indexed ((metadata #> '{n}')); ANALYZE indexed"
    )
    with psycopg.connect(dsn, autocommit=True) as connection:
        store, filter = KnnVectorStore(knn_pg.connect(connection), "indexed", EMBEDDING), {"n": {"$lt": 4}}
        assert rows_read(connection, "indexed", lambda: search_ids(store, filter)) < 100
        assert search_ids(store, filter) == "123"
        store.add_texts(["", ""], [{"n": [0]}, {"n": [7]}], ids=[8, 9])
        assert search_ids(store, filter) == "1238"
