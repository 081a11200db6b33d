"""The app's table comes first: no change to it fails because of us, or leads to a wrong answer."""

import psycopg
import pytest
from psycopg.sql import SQL, Identifier
from support import force_path
from upkeep import QUERIES, catalog, check, count, insert, maintain, make_model, make_table, stored, triggers

import knn_pg
from knn_pg.errors import NeedsRefresh, NotFound

pytestmark = pytest.mark.installed

ROWS = "SELECT id, a, b FROM t"
TABLE = r"table .*public.*t.? was"


def swap(one, other):
    return "; ".join(f"ALTER TABLE t RENAME {a} TO {b}" for a, b in [(one, "x"), (other, one), ("x", other)])


@pytest.fixture
def model(sql, monkeypatch):
    """With plans cached for every kind of write, and a copy of the rows in this process."""
    force_path(monkeypatch, "process")
    make_table(sql)
    model = make_model(sql)
    write(sql, 2000)
    check(sql, model, "cells")
    return model


def write(sql, first, table="t"):
    """Enough for a merge, by statements that name no column of the model."""
    values = "i, abs(hashint4(i)) / 2.2e9, abs(hashint4(-i)) / 2.2e9"
    sql.execute(f"INSERT INTO {table} SELECT {values} FROM generate_series({first}, {first + 99}) i")
    sql.execute(f"UPDATE {table} SET tenant = 9 WHERE tenant = 1")
    sql.execute(f"DELETE FROM {table} WHERE ctid IN (SELECT ctid FROM {table} LIMIT 5)")


def assert_broken(model, name):
    for search in (lambda: model.neighbors(QUERIES[0]), lambda: model.kneighbors(QUERIES), lambda: model.classes):
        with pytest.raises(NeedsRefresh, match=name):
            search()
    assert model.status().needs_refresh


@pytest.mark.parametrize(
    ("change", "named", "rows"),
    [
        ("ALTER TABLE t RENAME a TO z", '"a"', "SELECT id, z, b FROM t"),
        ("ALTER TABLE t RENAME label TO z", '"label"', ROWS),
        ("ALTER TABLE t RENAME id TO z", '"id"', "SELECT z, a, b FROM t"),
        (swap("a", "b"), '"a"', "SELECT id, b, a FROM t"),
        ("ALTER TABLE t RENAME a TO z; ALTER TABLE t RENAME b TO a", '"a"', "SELECT id, z, a FROM t"),
        ("ALTER TABLE t RENAME b TO old; ALTER TABLE t ADD b float8 DEFAULT random()", '"b"', ROWS),
        ("ALTER TABLE t RENAME TO u", TABLE, "SELECT id, a, b FROM u"),
        ("ALTER TABLE t RENAME a TO z; ALTER TABLE t RENAME TO u", TABLE, "SELECT id, z, b FROM u"),
        ("ALTER TABLE t ALTER label TYPE int USING length(label)", '"label"', ROWS),
        ("ALTER TABLE t ALTER id TYPE text USING 'k' || id", '"id"', ROWS),
    ],
)
def test_a_search_names_what_was_renamed_or_retyped_and_refresh_follows(sql, model, change, named, rows):
    table = rows.split()[-1]
    sql.execute(change)
    assert_broken(model, named)
    write(sql, 3000, table)
    assert_broken(model, named)
    assert count(sql, stored(sql, "log")) < 100
    model.refresh()
    write(sql, 4000, table)
    check(sql, model, "cells", rows=rows)
    assert len(triggers(sql)) == 2


@pytest.mark.parametrize("change", ["a TYPE numeric(9, 3)", "a TYPE real", "label TYPE varchar(9)", "id TYPE integer"])
def test_a_model_goes_on_answering_when_a_column_takes_a_like_type(sql, model, change):
    rows, queries = "SELECT id, a::float8, b FROM t", [[0.125, 0.2], [0.75, 0.5]]
    sql.execute(f"ALTER TABLE t ALTER {change}")
    check(sql, model, "scan", queries, rows)
    write(sql, 3000)
    check(sql, model, None, queries, rows)
    maintain(sql)
    check(sql, model, "cells", queries, rows)


@pytest.mark.parametrize("column", ["a", "label", "id"])
def test_a_search_names_the_column_that_was_dropped(sql, model, column):
    sql.execute(f"ALTER TABLE t DROP {column}")
    sql.execute("INSERT INTO t SELECT generate_series(3000, 3100); UPDATE t SET tenant = 9; DELETE FROM t")
    assert_broken(model, f'"{column}"')
    with pytest.raises(NotFound, match=f'"{column}"'):
        model.refresh()
    model.drop()
    assert triggers(sql) == []


def test_a_table_that_was_dropped_and_made_again_is_not_taken_for_the_old_one(sql, model):
    sql.execute("DROP TABLE t")
    assert_broken(model, TABLE)
    with pytest.raises(NotFound, match="cannot be refreshed"):
        model.refresh()
    make_table(sql, 600)
    assert_broken(model, TABLE)
    model.refresh()
    check(sql, model, "cells")


@pytest.mark.parametrize("change", ["a TYPE float8 USING 1 - a", "id TYPE bigint USING -id"])
def test_values_rewritten_in_their_own_type_are_found_by_a_scan(sql, model, change):
    sql.execute(f"ALTER TABLE t ALTER {change}")
    check(sql, model, "scan")
    write(sql, 3000)
    check(sql, model)
    maintain(sql)
    check(sql, model, "cells")


def test_changes_that_keep_the_values_need_no_rebuild(sql, model):
    changes = [
        "VACUUM FULL t",
        "CLUSTER t USING t_pkey",
        "ALTER TABLE t ADD extra float8 DEFAULT random()",
        "ALTER TABLE t ALTER tenant TYPE bigint",
        "ALTER TABLE t DROP extra",
        "ALTER TABLE t ALTER a SET NOT NULL",
        "GRANT SELECT (a) ON t TO PUBLIC",
        "ALTER TABLE t RENAME a TO z; ALTER TABLE t RENAME z TO a",
    ]
    for i, change in enumerate(changes, start=3):
        places = f"SELECT ctid, key FROM {stored(sql, 'rows')} ORDER BY key"
        maintain(sql)
        before = sql.execute(places).fetchall()
        sql.execute(change)
        check(sql, model)
        maintain(sql)
        check(sql, model, "cells")
        assert sql.execute(places).fetchall() == before
        write(sql, 1000 * i)
    check(sql, model, "cells")


def test_an_enum_can_be_relabelled_and_dropped(sql, db):
    sql.execute("CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TABLE t (id int PRIMARY KEY, a float8, mood mood)")
    sql.execute("INSERT INTO t SELECT i, i, (enum_range(NULL::mood))[i % 2 + 1] FROM generate_series(1, 900) i")
    model = db.create_model("m", "t", ["a", "mood"])
    sql.execute("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'")
    assert [each.key for each in model.neighbors([100, "blue"], k=3)] == [100, 98, 102]
    sql.execute("ALTER TABLE t DROP mood; DROP TYPE mood; INSERT INTO t VALUES (0, 0)")


@pytest.mark.parametrize(
    "names",
    [
        ["My Schema", 'Ta"ble', "My Model", "The Key", "it's", 'say "x"', "Tar get"],
        ["{source}", "$$", "$body$", "{key}", "100%", "%s %I", "$1"],
        ["back\\slash", "a.b", "m\\n'", "\\", "new\nline", "--", "*/ ;"],
        ["knn_app", "state", "search", "key", "keys", "distance", "target"],
        ["select", "log", "rank", "space", "radius", "most", "source"],
        ["é", "_s", "m", "_s", "old", "new", "entry"],
    ],
)
def test_awkward_names_stay_names(sql, db, monkeypatch, names):
    schema, table, name, key, a, b, label = names

    def run(template):
        parts = dict(zip("skabl", map(Identifier, (schema, key, a, b, label)), strict=True))
        sql.execute(SQL(template).format(t=Identifier(schema, table), **parts))

    run("CREATE SCHEMA {s}; CREATE TABLE {t} ({k} text PRIMARY KEY, {a} float8, {b} text, {l} text)")
    run("INSERT INTO {t} SELECT i, i, 'same', 'low' FROM generate_series(1, 500) i")
    before = catalog(sql)
    model = db.create_model(name, Identifier(schema, table).as_string(), [a, b], label, class_weight="balanced")
    run("INSERT INTO {t} SELECT i, i, 'same', 'high' FROM generate_series(501, 1500) i")
    run("UPDATE {t} SET {a} = 1000.1 WHERE {k} = '7'")
    for _ in range(2):
        found = model.similar("1000", k=2, filter={b: "same"}, columns=[a])
        assert [(each.key, each.row) for each in found] == [("7", {a: 1000.1}), ("1001", {a: 1001})]
        for path in ("sql", "process"):
            force_path(monkeypatch, path)
            assert list(model.predict([{a: 20, b: "same"}, {a: 900, b: "same"}])) == ["low", "high"]
        assert (model.status().search, model.explain([20, "same"]).prediction) == ("cells", "low")
        model.refresh()
    run("ALTER TABLE {t} RENAME {l} TO renamed")
    model.refresh()
    assert db.models() == [name]
    model.drop()
    assert catalog(sql) == before


def test_a_migration_that_is_rolled_back_leaves_nothing(dsn, sql):
    before = catalog(sql)
    with psycopg.connect(dsn) as connection:
        make_table(connection, rows=0)
        make_model(connection)
        insert(connection, 1, 500)
        connection.execute("ALTER TABLE t RENAME a TO z")
        model = knn_pg.connect(connection).model("m")
        model.refresh()
        check(connection, model, "cells", rows="SELECT id, z, b FROM t")
        connection.rollback()
    assert catalog(sql) == before
