"""Models without an index, on whatever can be read."""

import psycopg
import pytest
from answers import keys_of, nearest
from servers import connect, copy_database, empty_database, new_role
from upkeep import check, make_model, make_table, restored

import knn_pg
from knn_pg._store import contents

BASE = """
CREATE TABLE base (id int PRIMARY KEY, attrs jsonb, shop int);
CREATE TABLE shops AS SELECT i AS shop, 'c' || i AS city FROM generate_series(0, 2) i;
INSERT INTO base SELECT i, jsonb_build_object('cm', i), i % 3 FROM generate_series(1, 200) i
"""
ROWS = "SELECT id, (attrs ->> 'cm')::float8 AS x, city, id / 2.0 AS y FROM base JOIN shops USING (shop)"
MOVE = """UPDATE base SET attrs = '{"cm": 50.2}' WHERE id = 7"""
SOURCES = {
    "view": (f"CREATE VIEW t AS {ROWS}", MOVE),
    "materialized": (f"CREATE MATERIALIZED VIEW t AS {ROWS}", f"{MOVE}; REFRESH MATERIALIZED VIEW t"),
    "unlogged": (f"CREATE UNLOGGED TABLE t AS {ROWS}", "UPDATE t SET x = 50.2 WHERE id = 7"),
    "inherited": (
        f"CREATE TABLE t AS {ROWS}; CREATE TABLE heir () INHERITS (t)",
        "DELETE FROM t WHERE id = 7; INSERT INTO heir VALUES (7, 50.2, 'c1', 3.5)",
    ),
    "foreign": (
        f"CREATE VIEW far AS {ROWS}; CREATE EXTENSION postgres_fdw;"
        " CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw OPTIONS"
        " (host '{host}', port '{port}', dbname '{dbname}');"
        " CREATE USER MAPPING FOR CURRENT_USER SERVER here OPTIONS (user '{user}', password '{password}');"
        " CREATE FOREIGN TABLE t (id int, x float8, city text, y numeric) SERVER here OPTIONS (table_name 'far')",
        MOVE,
    ),
}
QUERY = {"x": 50.1, "city": "c1"}


@pytest.mark.parametrize("source", SOURCES)
def test_a_source_that_fires_no_trigger_is_read_each_time(db, sql, monkeypatch, source):
    create, change = SOURCES[source]
    address = {name: getattr(sql.info, name) for name in ("host", "port", "dbname", "user", "password")}
    sql.execute(f"{BASE}; {create.format(**address)}")
    with pytest.raises(knn_pg.InvalidInput, match=r"Name a unique column with key=\.$"):
        db.create_model("m", "t", ["x"])
    with pytest.raises(knn_pg.InvalidInput, match="index=False"):
        db.create_model("m", "t", ["x"], key="id", index=True)
    model = db.create_model("m", "t", ["x", "city"], "y", key="id", k=2)
    assert keys_of(nearest(model, QUERY)) == [49, 52]
    sql.execute(change)
    monkeypatch.setattr(contents, "_BYTES_AT_ONCE", 1000)
    assert keys_of(nearest(model, QUERY)) == [7, 49] and keys_of(nearest(model, QUERY, filter={"y": {"gt": 4}})) == [
        49,
        52,
    ]
    assert model.predict([QUERY]) == [14] and model.explain(key=7).prediction == 25.25
    assert model.neighbors_table("out").rows == 400 and model.evaluate().r2 > 0.9
    model.refresh()
    sql.execute("SELECT knn.refresh('m')")
    status = model.status()
    assert (db.maintain(), status.search, status.rows, status.problem) == (True, "scan", 200, None)
    assert sql.execute("SELECT count(*) FROM pg_trigger WHERE tgname LIKE 'zzzz%'").fetchone() == (0,)
    with pytest.raises(knn_pg.AlreadyExists):
        db.create_model("m", "t", ["x"], key="id")
    model.drop()
    assert db.models() == []


def test_a_view_can_be_made_anew_and_restored_but_not_by_a_stranger(db, sql, dsn, guest):
    sql.execute(f"{BASE}; CREATE VIEW t AS {ROWS}; GRANT CREATE ON SCHEMA public TO {guest}")
    model = db.create_model("m", "t", ["x"], key="id", k=1)
    for definition, key in (("id, id::real - 9 AS x FROM base", 59), ("id, id + 9 AS x FROM base", 41)):
        sql.execute(f"DROP VIEW t; CREATE VIEW t AS SELECT {definition}")
        assert keys_of(nearest(model, [50])) == [key] and db.maintain() and keys_of(nearest(model, [50])) == [key]
    with empty_database(dsn) as copy, connect(copy) as there:
        copy_database(dsn, copy)
        assert there.execute("SELECT key FROM knn.neighbors('m', '[50]')").fetchall() == [("41",)]
    sql.execute("CREATE OR REPLACE VIEW t AS SELECT id / 2 AS id, id + 9 AS x FROM base")
    with pytest.raises(knn_pg.InvalidInput, match="not unique"):
        model.neighbors([50], k=5)
    sql.execute(f"DROP VIEW t; SET ROLE {guest}; CREATE VIEW t AS SELECT 1 AS id, 1 AS x")
    db.maintain()
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="replaced"):
        sql.execute("SELECT * FROM knn.neighbors('m', '[50]')")


def test_a_role_that_may_only_read_a_table_can_have_a_model_of_it(db, sql, guest):
    sql.execute(f"{BASE}; GRANT SELECT ON base TO {guest}; ALTER TABLE base ENABLE ROW LEVEL SECURITY")
    sql.execute("CREATE POLICY own ON base USING (shop = 1)")
    db.install()
    sql.execute(f"SET ROLE {guest}")
    own = knn_pg.connect(sql)
    for index, message in ((None, "index=False"), (False, "GRANT CREATE")):
        with pytest.raises(knn_pg.PermissionDenied, match=message):
            own.create_model("m", "base", ["id"], k=2, index=index)
    sql.execute(f"RESET ROLE; GRANT CREATE ON SCHEMA knn_store TO {guest}; SET ROLE {guest}")
    model = own.create_model("m", "base", ["id"], k=2, index=False)
    model.refresh()
    assert keys_of(nearest(model, [50])) == [49, 52] and keys_of(nearest(db.model("m"), [50])) == [50, 49]
    sql.execute(f"RESET ROLE; REVOKE SELECT ON base FROM {guest}; SET ROLE {guest}")
    with pytest.raises(knn_pg.PermissionDenied):
        model.neighbors([50])
    model.drop()


def test_a_model_can_gain_and_lose_its_index(db, sql):
    sql.execute(BASE)
    for index in (False, True, False):
        model = db.create_model("m", "base", ["id"], k=1, index=index, replace=True)
        assert (keys_of(nearest(model, [9])), model.status().search) == ([9], "cells" if index else "scan")
        assert sql.execute("SELECT count(*) FROM pg_trigger WHERE tgname LIKE 'zzzz%'").fetchone() == (2 * index,)


def test_restored_model_follows_its_table_to_a_new_owner(dsn, sql):
    make_table(sql)
    make_model(sql, index=False)
    with restored(dsn) as (copy, model), new_role(copy) as role:
        copy.execute(f"ALTER TABLE t OWNER TO {role}")
        check(copy, model)
