"""Every column type, in every role, whatever the session's settings."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from uuid import UUID

import pandas as pd
import psycopg
import pytest
from answers import keys_of, nearest, on_both_paths, pairs
from psycopg.types.range import Range

import knn_pg

pytestmark = pytest.mark.installed

SETUP = """
CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('c', 'b', 'a');
CREATE DOMAIN amount AS int CHECK (VALUE > 0); CREATE DOMAIN code AS varchar(5); CREATE DOMAIN feeling AS mood;
DO $$ BEGIN CREATE COLLATION human (provider = icu, locale = 'en');
EXCEPTION WHEN feature_not_supported THEN CREATE COLLATION human FROM "POSIX"; END $$
"""
ODD_SESSION = "-c TimeZone=Asia/Kathmandu -c DateStyle=SQL,DMY -c extra_float_digits=-3 -c bytea_output=escape"
MOMENTS = [datetime(2024, 1, 2, 3, 4, 5, micro) for micro in (0, 250_000, 750_000)]
# Three values of each, smallest first.
AMOUNTS = {
    "smallint": [-32768, 9, 10],
    "bigint": [-(2**63), 9, 10**15],
    "numeric": [Decimal("-1.5"), Decimal("9.25"), Decimal(10)],
    "real": [0.1, 0.3, 1e10],
    "float8": [0.1 + 0.2, 9.0, 1e22],
    "amount": [1, 9, 10],
    "date": [date(1969, 2, 1), date(2024, 1, 2), date(2024, 2, 1)],
    "timestamp": MOMENTS,
    "timestamptz": [each.replace(tzinfo=UTC) for each in MOMENTS],
    "time": [time(1), time(1, 0, 0, 5), time(23)],
}
LABELS = {
    "mood": ["a", "b", "c"],
    "char(4)": ["a", "ab", "b"],
    "uuid": [UUID(int=i << 120) for i in (1, 10, 200)],
    "citext": ["Ann", "BO", "c"],
    "code": ["", "NULL", 'a"\\,{'],
    "text COLLATE human": ["B", "a", "é"],
}


@pytest.fixture
def odd(dsn, sql):
    sql.execute(SETUP)
    with psycopg.connect(dsn, autocommit=True, options=ODD_SESSION) as connection:
        yield knn_pg.connect(connection)


def test_each_type_serves_as_key_feature_target_and_group(odd, sql, subtests):
    for n, (type, values) in enumerate((AMOUNTS | LABELS).items()):
        with subtests.test(type):
            sql.execute(f"CREATE TABLE t{n} (id {type} PRIMARY KEY, x {type}, y {type}, g {type}, one int DEFAULT 1)")
            insert = f"INSERT INTO t{n} VALUES (%s, %s, %s, %s)"
            sql.cursor().executemany(insert, [(each, each, each, values[0]) for each in values[:0:-1]])
            target = {} if type.startswith("time") else {"target": "y", "task": "classification"}
            model = odd.create_model(f"m{n}", f"t{n}", ["x"], k=1, same=["g"], **target)
            tied = odd.create_model(f"tied{n}", f"t{n}", ["one"], **target)
            nearest(tied, [1])
            sql.execute(insert, [values[0]] * 4)
            queries = [{"x": each, "g": values[0]} for each in values]
            assert [nearest(model, query) for query in queries] == [[(each, 0)] for each in values]
            assert nearest(model, {"x": values[0], "g": values[1]}) == []
            assert keys_of(nearest(tied, [1])) == values
            assert keys_of(nearest(tied, [1], among=values[:2], exclude=values[:1])) == [values[1]]
            assert keys_of(nearest(tied, [1], filter={"x": {"in": values[1:], "ne": values[2]}})) == [values[1]]
            assert pairs(model.similar(values[0], 2)) == nearest(model, queries[0], 3)[1:]
            (last,) = tied.similar(values[:2], columns=["x"])
            assert (last.key, last.row) == (values[2], {"x": "b   " if type == "char(4)" else values[2]})
            assert model.explain(queries[1]).neighbors[0].key == values[1]
            if target:
                assert on_both_paths(lambda: model.predict(queries)).tolist() == values  # noqa: B023
                assert on_both_paths(lambda: tied.predict([[1]])).tolist() == values[:1]  # noqa: B023
                assert model.classes.tolist() == values
                on_both_paths(partial(model.predict_table, f"t{n}", f"p{n}", replace=True))
                assert sql.execute(f"SELECT count(*) FROM p{n} WHERE key::text <> prediction::text").fetchone() == (3,)


def test_long_ids_stay_apart_as_categories_and_tags(db, sql):
    big, huge = 2**63 - 2, 10**35
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, a bigint, b numeric, c bigint[])")
    sql.cursor().executemany(
        "INSERT INTO t VALUES (%s, %s, %s, %s)", [(i, big + i, huge + i, [big + i]) for i in (0, 1)]
    )
    model = db.create_model("m", "t", ["a", "b", "c"], categorical=["a", "b"])
    assert nearest(model, [big + 1, Decimal(huge + 1), [big + 1]]) == [(1, 0), (0, 2)]


def test_values_that_their_type_calls_equal_are_equal(odd, sql):
    sql.execute("CREATE TABLE t (id citext PRIMARY KEY, a citext, b char(4), c bool, d interval, e mood[], f int[])")
    sql.execute("INSERT INTO t VALUES ('Ann', 'Oslo', 'x', true, '1 day', '{a, b, a}', '{{1, 2}, {3, NULL}}')")
    sql.execute("INSERT INTO t VALUES ('bo', NULL, NULL, false, '1 mon', NULL, '{}')")
    model = odd.create_model("m", "t", list("abcdef"))
    assert nearest(model, ["OSLO", "x  ", True, timedelta(hours=24), ["b", "a"], [[3], [2], [1]]], 1) == [("Ann", 0)]
    assert nearest(model, [None, None, 0, timedelta(30), [], None], 1) == [("bo", 0)]
    assert model.explain(["a", "b", 1, 0, ["a"], [1]]).neighbors[0].row["e"] == ["a", "b", "a"]
    assert model.status().fitted_at <= datetime.now(UTC)
    assert keys_of(pairs(model.similar("ANN"))) == ["bo"]


def test_columns_of_any_type_come_back_readable(odd, sql):
    sql.execute("""CREATE TABLE t AS SELECT i id, i x, '{"a": 1}'::jsonb doc, '(1,2)'::point spot, int4range(1, 3) span,
                   'infinity'::date until, 'a'::"char" letter FROM generate_series(1, 2) i""")
    sql.execute("ALTER TABLE t ADD PRIMARY KEY (id)")
    (found,) = odd.create_model("m", "t", ["x"], "until").similar(1, columns=["doc", "spot", "span", "letter"])
    assert found.row == {"doc": {"a": 1}, "spot": "(1,2)", "span": Range(1, 3), "letter": "a"}
    assert found.target == odd.model("m").similar(1, columns=pd.Index(["x", "until"]))[0].row["until"] == "infinity"


def test_a_date_is_compared_with_a_time_of_day(db, sql):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, day date); INSERT INTO t VALUES (1, '2024-01-02')")
    model = db.create_model("m", "t", ["day"])
    assert nearest(model, ["2024-01-02"], filter={"day": {"lt": MOMENTS[0]}}) == [(1, 0)]


def test_a_type_without_equality_is_a_feature_but_no_key_or_group(odd, sql):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, f feeling UNIQUE, doc json); INSERT INTO t VALUES (1, 'a')")
    assert nearest(odd.create_model("m", "t", ["f"]), ["b"]) == [(1, 1)]
    for options in ({"key": "f"}, {"same": ["doc"]}):
        with pytest.raises(knn_pg.KnnError, match=r"cannot compare with =.*Choose"):
            odd.create_model("n", "t", ["f"], **options)


def test_groups_are_the_same_on_every_path(odd, sql, subtests):
    groups = {
        "bool": ([True, False, None], [True, "no", None]),
        "int[]": ([[1, 2], [], None], [[1, 2], [], None]),
        "citext": (["Ann", "bo", None], ["ANN", "Bo", None]),
        "numeric": ([Decimal("1.50"), 2, None], [1.5, 2.0, None]),
        "int": ([1, 2, None], [1.0, "2.0", float("nan")]),
        "interval": (["1 day", "1 mon", "1 s"], [timedelta(1), timedelta(30), timedelta(seconds=1)]),
        "jsonb": (['{"a": 1}', '"b"', None], [{"a": 1}, "b", None]),
    }
    for n, (type, (stored, asked)) in enumerate(groups.items()):
        with subtests.test(type):
            sql.execute(f"CREATE TABLE t{n} (id int PRIMARY KEY, g {type}, x int DEFAULT 0)")
            sql.cursor().executemany(f"INSERT INTO t{n} VALUES (%s, %s)", enumerate(stored * 2))
            model = odd.create_model(f"m{n}", f"t{n}", ["x"], same=["g"])
            assert [keys_of(nearest(model, {"x": 0, "g": g})) for g in asked] == [[0, 3], [1, 4], [2, 5]]
            assert [model.similar(key)[0].key for key in range(3)] == [3, 4, 5]


def test_a_citext_key_is_found_by_its_index_off_the_search_path(db, sql):
    sql.execute("CREATE SCHEMA aside; CREATE EXTENSION citext SCHEMA aside")
    sql.execute("CREATE TABLE t (id aside.citext PRIMARY KEY, x float8, y aside.citext DEFAULT 'Yes')")
    sql.execute("INSERT INTO t SELECT 'Key' || i, i FROM generate_series(1, 6000) i; ANALYZE t")
    db.create_model("m", "t", ["x"], "y", class_weight={"Yes": 2})
    sql.execute("UPDATE t SET id = 'KEY8', x = 7 WHERE x = 8")
    read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 't'"
    with sql.transaction():
        (before,) = sql.execute(read).fetchone()
        sql.execute("SELECT knn.fold('m')")
        found = sql.execute("SELECT key, target FROM knn.similar('m', 'key7', 2)").fetchall()
        assert found == [("KEY8", "Yes"), ("Key6", "Yes")]
        assert sql.execute(read).fetchone()[0] - before < 1000
