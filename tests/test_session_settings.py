"""A value means the same in every session: a time without a zone is in UTC, whatever the settings."""

import json
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
import sqlalchemy as sa
from answers import keys_of, nearest, on_both_paths
from psycopg.conninfo import make_conninfo
from support import force_path

import knn_pg

pytestmark = pytest.mark.installed

SETTINGS = {
    "TimeZone": "America/New_York",
    "DateStyle": "SQL,DMY",
    "IntervalStyle": "sql_standard",
    "extra_float_digits": "-3",
    "bytea_output": "escape",
    "array_nulls": "off",
    "transform_null_equals": "on",
}
# Row i is at hour 6 * i from 2024-01-01 in UTC.
TABLE = """
CREATE TABLE t AS
SELECT i AS id, i::float8 AS x, at, timezone('UTC', at) AS local, timezone('UTC', at)::date AS day, ARRAY[at] AS ats,
       tstzrange(at, at + '1 hour') AS span, (timezone('UTC', at)::time::text || 'Z')::timetz AS clock,
       make_interval(days => -1, hours => i - 4) AS delay, (1 + i / 7.0)::real AS y
FROM generate_series(0, 7) i, LATERAL (SELECT '2024-01-01Z'::timestamptz + i * interval '6 hours') times (at);
ALTER TABLE t ADD PRIMARY KEY (id);
CREATE TABLE holidays AS SELECT date '2024-01-02' AS day, '{"at": "2024-01-02T06:00:00+00:00"}'::jsonb AS details
"""
FILTERS = [
    ({"at": {"gte": "2024-01-02"}}, [4, 5, 6, 7]),
    ({"at": {"in": [datetime(2024, 1, 1, 6), date(2024, 1, 2)]}}, [1, 4]),
    ({"local": {"lt": "2024-01-01T12:00+06:00"}}, [0]),
    ({"local": datetime(2024, 1, 1, 7, tzinfo=timezone(timedelta(hours=1)))}, [1]),
    ({"day": {"gte": "2024-01-01T22:00-02:00"}}, [4, 5, 6, 7]),
    ({"ats": {"contains": ["2024-01-01T06:00"]}}, [1]),
    ({"ats": '{"2024-01-01 12:00"}'}, [2]),
    ({"ats": {"overlaps": ["2024-1-2", "2024/01/01 06:00", "2024-01-01 12:00 UTC"]}}, [1, 2, 4]),
    ({"span": "[2024-01-01 06:00, 2024-01-01 07:00)"}, [1]),
    ({"clock": "06:00"}, [1, 5]),
    ({"delay": "-1 2:00:00"}, [6]),
    ({"at": {"in": {"table": "holidays", "column": "day"}}}, [4]),
    ({"at": {"in": {"table": "holidays", "column": "details.at"}}}, [5]),
]


@pytest.fixture(params=["dsn", "connection"])
def client(request, dsn, sql):
    """A client whose sessions have `SETTINGS`, as does `sql`."""
    sql.execute(TABLE)
    for name, value in SETTINGS.items():
        sql.execute("SELECT set_config(%s, %s, false)", [name, value])
    options = " ".join(f"-c {name}={value}" for name, value in SETTINGS.items())
    with knn_pg.connect(sql if request.param == "connection" else make_conninfo(dsn, options=options)) as database:
        yield database


def test_filter_and_where_select_the_same_rows(client, subtests):
    model = client.create_model("m", "t", ["x"], k=10)
    for condition, expected in FILTERS:
        with subtests.test(filter=condition):
            assert keys_of(nearest(model, [0], filter=condition)) == expected
            restricted = client.create_model("restricted", "t", ["x"], k=10, where=condition, replace=True)
            assert keys_of(nearest(restricted, [0])) == expected


def test_ambiguous_dates_are_refused(client):
    model = client.create_model("m", "t", ["x"])
    for condition in (
        {"span": "[01/02/2024,)"},
        {"span": "[2024-01-01, 2.1.2024)"},
        {"ats": {"contains": ["01/02/2024"]}},
        {"ats": "{{01-02-2024}}"},
    ):
        with pytest.raises(knn_pg.InvalidInput, match="cannot be compared"):
            model.neighbors([0], filter=condition)


@pytest.mark.parametrize("index", [True, False])
def test_same_matches_the_same_group(client, sql, index, subtests):
    for column, value, key in [
        ("at", "2024-01-01T06:00", 1),
        ("local", "2024-01-01T07:00+01:00", 1),
        ("ats", ["2024-01-01T06:00"], 1),
        ("delay", "-1 2:00:00", 6),
    ]:
        with subtests.test(column=column):
            model = client.create_model("m", "t", ["x"], same=[column], index=index, replace=True)
            assert keys_of(nearest(model, {"x": 0, column: value})) == [key]
            in_sql = sql.execute("SELECT key FROM knn.neighbors('m', %s)", [json.dumps({"x": 0, column: value})])
            assert in_sql.fetchall() == [(str(key),)]


def test_keys_are_read_in_utc(client, sql):
    sql.execute("CREATE UNIQUE INDEX ON t (at); CREATE UNIQUE INDEX ON t (day, local)")
    first, second = (datetime(2024, 1, 1, hour, tzinfo=UTC) for hour in (0, 6))
    model = client.create_model("m", "t", ["x"], key="at", k=1)
    assert model.similar("2024-01-01T00:00")[0].key == second
    assert model.explain(key="2024-01-01T06:00").query == {"x": 1}
    assert keys_of(nearest(model, [0], exclude=[datetime(2024, 1, 1)])) == [second]
    assert keys_of(nearest(model, [9], among=["2024-01-01"])) == [first]
    earliest = sa.select(sa.func.min(sa.table("t", sa.column("at")).c.at))
    select = model.select_neighbors([9], among=earliest).compile(
        dialect=sa.dialects.postgresql.dialect(), compile_kwargs={"literal_binds": True}
    )
    assert sql.execute(f"SELECT n.key = %s FROM ({select}) n", [first]).fetchall() == [(True,)]
    with pytest.raises(knn_pg.InvalidInput, match="does not fit"):
        model.similar("01/01/2024")
    model = client.create_model("m", "t", ["x"], key=["day", "local"], k=1, replace=True)
    assert keys_of(nearest(model, [9], among=[("2024-01-01", "2024-01-01T07:00+01:00")])) == [
        (date(2024, 1, 1), datetime(2024, 1, 1, 6))
    ]


def test_features_and_targets_are_read_alike(client, sql, monkeypatch):
    model = client.create_model("m", "t", ["at", "delay"], "y", k=1)
    query = {"at": "2024-01-02T12:00", "delay": "-1 2:00:00"}
    assert nearest(model, query) == [(6, 0)]
    assert [each.key for each in model.similar(1, k=2)] == [0, 2]
    assert [each.key for each in model.similar(1, k=2, at_most={"delay": 1})] == [0, 2]
    assert on_both_paths(lambda: model.predict([query])).tolist() == [1.8571428]
    sql.execute("UPDATE t SET y = 1.2345678 WHERE id = 6")
    force_path(monkeypatch, "process")
    assert model.predict([query]).tolist() == [1.2345678]


def test_select_gives_exact_float_keys_whatever_the_float_digits(sql):
    sql.execute("CREATE TABLE t (id real PRIMARY KEY, x float8)")
    sql.execute("INSERT INTO t SELECT 1 + i / 7.0, i FROM generate_series(1, 6) i")
    model = knn_pg.connect(sql).create_model("m", "t", ["x"], k=6)
    expected = model.neighbors([0])
    sql.execute("SET extra_float_digits = -3")
    assert model.neighbors([0], among=sa.select(sa.table("t", sa.column("id")))) == expected
    assert len(expected) == 6
