"""Never a wrong answer: the index and the cached rows serve only while they are known to match the table."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from psycopg.conninfo import make_conninfo
from servers import connect, copy_database, empty_database, throwaway_server
from support import force_path, index_use
from upkeep import (
    COLUMNS,
    QUERIES,
    check,
    expected,
    insert,
    maintain,
    make_model,
    make_partitioned,
    make_table,
    plant,
    restored,
    searched,
)

import knn_pg
from knn_pg._embedded import account
from knn_pg.errors import InvalidInput

pytestmark = pytest.mark.installed

FLIP = "ALTER TABLE t ALTER a TYPE float8 USING 1 - a"
GENERATED = "id int PRIMARY KEY, c float8, b float8, label text, d int, a float8 GENERATED ALWAYS AS"
NEAREST = "(SELECT key FROM knn.neighbors('m', jsonb_build_array({0}.a, {0}.b), 1, exclude => ARRAY[{0}.id]))"


@pytest.fixture(autouse=True)
def _warm_batches(monkeypatch):
    force_path(monkeypatch, "process")


def keys(sql, query, k=1):
    return [key for (key,) in sql.execute("SELECT key FROM knn.neighbors('m', %s, %s)", [json.dumps(query), k])]


def needs(sql, version):
    if sql.info.server_version < version * 10000:
        pytest.skip(f"needs PostgreSQL {version}")


def check_through_upkeep(sql, model):
    check(sql, model)
    maintain(sql)
    check(sql, model, "cells")


def test_changes_that_fire_no_trigger_are_followed_with_or_without_upkeep_between_them(sql):
    make_table(sql)
    model = make_model(sql)
    changes = [
        FLIP,
        "ALTER TABLE t ALTER id TYPE bigint USING 1001 - id",
        "ALTER TABLE t ALTER b TYPE float8 USING CASE WHEN id % 2 = 0 THEN b END",
        "ALTER TABLE t ALTER b TYPE float8 USING coalesce(b, a)",
        "ALTER TABLE t DISABLE TRIGGER ALL; UPDATE t SET a = b, b = a; ALTER TABLE t ENABLE TRIGGER ALL",
        "ALTER TABLE t RENAME a TO z; UPDATE t SET z = 1 - z; ALTER TABLE t RENAME z TO a",
        "ALTER TABLE t RENAME TO u; UPDATE u SET a = 1 - a; ALTER TABLE u RENAME TO t",
        "CREATE SCHEMA s; ALTER TABLE t SET SCHEMA s; UPDATE s.t SET a = 1 - a; ALTER TABLE s.t SET SCHEMA public;"
        " DROP SCHEMA s",
        "ALTER TABLE t SET UNLOGGED; UPDATE t SET b = 1 - b; ALTER TABLE t SET LOGGED",
    ]
    for change in changes:
        sql.execute(change)
        check_through_upkeep(sql, model)
    for change in changes:
        sql.execute(change)
        check(sql, model)


def test_rows_of_a_table_that_inherits_are_found(sql):
    make_table(sql)
    model = make_model(sql)
    check(sql, model, "cells")
    sql.execute("CREATE TABLE heir () INHERITS (t)")
    for key in (5000, 5001):
        plant(sql, key, "heir")
        check(sql, model, "scan")
        maintain(sql)
    sql.execute("ALTER TABLE heir NO INHERIT t")
    check_through_upkeep(sql, model)


def test_writes_between_the_slices_of_a_check_are_not_lost(sql):
    make_table(sql, 6000)
    model = make_model(sql)
    sql.execute(FLIP)
    for turn in range(2000):
        if sql.execute("SELECT knn.maintain(0)").fetchone()[0]:
            break
        if turn < 12:
            sql.execute(f"UPDATE t SET id = -id, a = 0.5, b = 0.5 + {turn} / 1e4 WHERE id = {6000 - turn}")
            assert searched(sql) == expected(sql)
    check(sql, model, "cells")


def test_writers_alone_bring_the_index_back(sql):
    make_table(sql)
    model = make_model(sql)
    sql.execute(FLIP)
    sql.execute("SET synchronous_commit = off")
    for key in range(2000, 3000):
        insert(sql, key, key)
    check(sql, model, "cells")


@pytest.mark.parametrize("form", ["plain", "custom", "parallel", "single"])
def test_a_restore_mends_a_stale_index_with_nobody_asking(dsn, sql, form):
    make_partitioned(sql)
    make_model(sql)
    plant(sql, 5000)
    sql.execute(f"{FLIP}; DROP TABLE low; CREATE TABLE fresh (LIKE t)")
    sql.execute("INSERT INTO fresh SELECT i, i / 500.0, i / 500.0 FROM generate_series(1, 499) i")
    sql.execute("ALTER TABLE t ATTACH PARTITION fresh FOR VALUES FROM (0) TO (500)")
    with restored(dsn, form) as (copy, model):
        check(copy, model, "cells")
        plant(copy, 5001)
        check(copy, model, "cells")
        copy.execute(FLIP)
        check(copy, model, "scan")


def test_a_restore_over_the_same_database_leaves_no_client_with_later_rows(dsn, sql):
    make_table(sql)
    model = make_model(sql)
    with empty_database(dsn) as backup:
        copy_database(dsn, backup)
        plant(sql, 5000)
        check(sql, model, "cells")
        copy_database(backup, dsn, "single", "--clean", "--if-exists")
    check(sql, model, "cells")
    plant(sql, 5001)
    check(sql, model, "cells")


@pytest.mark.parametrize("options", [["--disable-triggers"], ["--disable-triggers", "--table=t"]])
def test_data_restored_after_the_schema_is_found(dsn, sql, options):
    make_table(sql)
    make_model(sql)
    plant(sql, 5000)
    with restored(dsn, "custom", "--schema-only") as (copy, model):
        copy_database(dsn, make_conninfo(dsn, dbname=copy.info.dbname), "custom", "--data-only", *options)
        maintain(copy)
        check(copy, model, "cells")


def test_pg_upgrade_trusts_nothing_that_it_did_not_check():
    with throwaway_server() as old, throwaway_server() as new:
        with connect(old.start()) as sql:
            make_table(sql)
            make_model(sql)
            sql.execute(FLIP)
            plant(sql, 5000)
            user, database = sql.info.user, sql.info.dbname
        with connect(new.start(), dbname="template1") as sql:
            if database != "postgres":
                sql.execute(f"DROP DATABASE {database}")
        old.stop()
        new.stop()
        with tempfile.TemporaryDirectory(dir=old.home.parent) as name:
            # Like initdb, it needs a user that has a name.
            scratch, user_id = Path(name), account.initdb_id()
            for server, folder in ((old, "old"), (new, "new")):
                server.paths.data.rename(scratch / folder)
            account.hand_over(scratch, user_id)
            program = old.program("pg_upgrade")
            folders = ["-b", program.parent, "-d", "old", "-D", "new", "-U", user, "--no-sync"]
            options = account.process_options(user_id, scratch)
            options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            done = subprocess.run([program, *folders], **options)
            assert done.returncode == 0, done.stdout[-400:]
            (scratch / "new").rename(new.paths.data)
            account.hand_over(new.paths.data, account.server_id())
        with connect(new.start()) as sql:
            check_through_upkeep(sql, knn_pg.connect(sql).model("m"))


@pytest.mark.parametrize("column", ["mood", "liked", "mood[]"])
def test_a_renamed_label_counts_also_after_a_restore(dsn, sql, column):
    sql.execute("CREATE TYPE mood AS ENUM ('low', 'high', 'rare'); CREATE DOMAIN liked AS mood")
    sql.execute(f"CREATE TABLE t (id int PRIMARY KEY, x float8, f {column})")
    spelled = "'{' || %s || '}'" if column == "mood[]" else "%s"
    label = spelled % "CASE WHEN i = 900 THEN 'rare' WHEN i % 2 = 0 THEN 'low' ELSE 'high' END"
    sql.execute(f"INSERT INTO t SELECT i, i / 1e4, ({label})::{column} FROM generate_series(1, 1000) i")
    knn_pg.connect(sql).create_model("m", "t", ["x", "f"], scaling="none", k=1)
    with restored(dsn) as (copy, model):
        for old, new in [(None, "rare"), ("rare", "odd"), ("odd", "rare")]:
            if old:
                copy.execute(f"ALTER TYPE mood RENAME VALUE '{old}' TO '{new}'")
            query = {"x": 0, "f": [new] if column == "mood[]" else new}
            for _ in range(2):
                assert keys(copy, query) == ["900"]
                assert model.kneighbors([query])[1].tolist() == [[900]]
                maintain(copy)
            assert model.status().search == "cells"


def test_a_renamed_label_counts_as_a_key_and_as_a_target(sql):
    sql.execute("CREATE TYPE mood AS ENUM ('low', 'high', 'rare'); CREATE TABLE t (id mood PRIMARY KEY, x int, y mood)")
    sql.execute("INSERT INTO t VALUES ('low', 1, 'low'), ('high', 5, 'high'), ('rare', 9, 'rare')")
    model = knn_pg.connect(sql).create_model("m", "t", ["x"], "y", k=1)
    assert list(model.predict([[9]])) == ["rare"]
    sql.execute("UPDATE t SET x = 10 WHERE x = 9; ALTER TYPE mood RENAME VALUE 'rare' TO 'odd'")
    for _ in range(2):
        assert keys(sql, [9]) == list(model.predict([[9]])) == list(model.kneighbors([[9]])[1][0]) == ["odd"]
        maintain(sql)
    assert model.status().search == "cells"


@pytest.mark.parametrize("kind", ["STORED", "VIRTUAL"])
def test_a_generated_feature_follows_its_inputs_and_its_expression(sql, kind):
    needs(sql, 18)
    sql.execute(f"CREATE TABLE t ({GENERATED} (1 - c) {kind})")
    insert(sql, 1, 1000)
    model = make_model(sql)
    check(sql, model, "cells")
    for write in ("UPDATE t SET c = 1 - c WHERE id % 2 = 0", "UPDATE t SET c = 0.5, b = 0.5 WHERE id = 1"):
        sql.execute(write)
        check(sql, model, "cells")
    sql.execute("ALTER TABLE t ALTER a SET EXPRESSION AS (d / 4.0)")
    check(sql, model)
    sql.execute("UPDATE t SET d = 2 WHERE id % 3 = 0")
    check_through_upkeep(sql, model)
    sql.execute("UPDATE t SET d = (d + 1) % 4")
    check(sql, model, "cells")


def test_a_partition_may_generate_a_feature_from_other_columns(sql):
    needs(sql, 18)
    sql.execute(f"CREATE TABLE t ({GENERATED} (c) STORED) PARTITION BY RANGE (id)")
    sql.execute("CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (500)")
    insert(sql, 1, 499)
    model = make_model(sql)
    sql.execute(f"CREATE TABLE high ({GENERATED} (d / 4.0) STORED)")
    insert(sql, 500, 1000, "high")
    sql.execute("ALTER TABLE t ATTACH PARTITION high FOR VALUES FROM (500) TO (2000)")
    check_through_upkeep(sql, model)
    sql.execute("UPDATE t SET d = (d + 1) % 4")
    check_through_upkeep(sql, model)


def test_a_generated_key_is_followed(sql):
    sql.execute(
        "CREATE TABLE t (n int, a float8, b float8, label text, d int,"
        " id int GENERATED ALWAYS AS (n * 2) STORED PRIMARY KEY)"
    )
    insert(sql, 1, 1000)
    model = make_model(sql)
    for write in ("INSERT INTO t VALUES (5000, 0.5, 0.5)", "UPDATE t SET n = -n", "DELETE FROM t WHERE n % 2 = 0"):
        sql.execute(write)
        check(sql, model, "cells")


@pytest.mark.parametrize("name", ["mine", "zzzzz", "ändern"])
def test_what_the_apps_trigger_makes_of_a_row_counts(sql, name):
    make_table(sql)
    model = make_model(sql)
    sql.execute(f"""
        CREATE FUNCTION move() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN NEW.id := -NEW.id; NEW.a := NEW.b; RETURN NEW; END';
        CREATE TRIGGER {name} BEFORE INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION move()""")
    for write in ("INSERT INTO t VALUES (5000, 0, 0.5)", "UPDATE t SET tenant = 0"):
        sql.execute(write)
        check(sql, model, "cells")


def test_an_old_snapshot_does_not_miss_what_a_newer_trigger_does(dsn, sql):
    make_table(sql)
    model = make_model(sql)
    with connect(dsn) as old:
        old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        sql.execute("""
            CREATE FUNCTION move() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN NEW.a := 0.5; NEW.b := 0.5; RETURN NEW; END';
            CREATE TRIGGER zzzzz BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION move()""")
        old.execute("UPDATE t SET tenant = 0 WHERE id = 1; COMMIT")
    check(sql, model)


@pytest.mark.parametrize(
    "trigger",
    [
        "TRIGGER mine BEFORE INSERT ON t",
        "TRIGGER zzzzz BEFORE INSERT ON t",
        "TRIGGER mine AFTER INSERT ON t",
        "CONSTRAINT TRIGGER mine AFTER INSERT ON t INITIALLY DEFERRED",
    ],
)
def test_a_search_inside_the_apps_trigger_sees_the_statements_rows(sql, trigger):
    make_table(sql)
    make_model(sql)
    sql.execute(f"""
        CREATE TABLE seen (id bigint, nearest text);
        CREATE FUNCTION look() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN INSERT INTO seen VALUES (NEW.id, {NEAREST.format("NEW")}); RETURN NEW; END $$;
        CREATE {trigger} FOR EACH ROW EXECUTE FUNCTION look()""")
    use = index_use(sql, "INSERT INTO t VALUES (5001, 0.5, 0.5), (5002, 0.5, 0.5) RETURNING id")
    seen = dict(sql.execute("SELECT * FROM seen").fetchall())
    assert seen[5002] == "5001"
    assert (seen[5001] == "5002") == ("AFTER" in trigger)
    assert use == "cells" or "zzzzz" in trigger or "DEFERRED" in trigger


def test_a_search_inside_a_volatile_function_sees_the_statements_rows(sql):
    make_table(sql)
    make_model(sql)
    sql.execute(
        f"CREATE FUNCTION look(r t) RETURNS text LANGUAGE plpgsql AS $$ BEGIN RETURN {NEAREST.format('r')}; END $$"
    )
    for write in [
        "INSERT INTO t VALUES (5001, 5, 5), (5002, 5, 5) RETURNING id, look(t)",
        "UPDATE t SET a = 9, b = 9 WHERE id IN (1, 2) RETURNING id, look(t)",
    ]:
        (first, _), (_, nearest) = sql.execute(write).fetchall()
        assert nearest == str(first)
    assert index_use(sql, "INSERT INTO t VALUES (5003, 7, 7), (5004, 7, 7) RETURNING look(t)") == "cells"


def test_upkeep_called_by_the_apps_trigger_loses_no_row(sql):
    make_table(sql)
    model = make_model(sql)
    sql.execute("""
        CREATE FUNCTION tidy() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM knn.maintain(); RETURN NEW; END';
        CREATE TRIGGER mine BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION tidy();
        CREATE TRIGGER zzzzz BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION tidy()""")
    sql.execute("INSERT INTO t VALUES (5001, 0.5, 0.5), (5002, 0.1, 0.2)")
    check(sql, model, "cells")


def test_cached_rows_follow_what_fires_no_trigger_inside_a_transaction_too(sql):
    make_table(sql)
    model = make_model(sql)
    check(sql, model)
    with sql.transaction(force_rollback=True):
        for change in (FLIP, FLIP, "TRUNCATE t; INSERT INTO t SELECT i, i, i FROM generate_series(1, 9) i"):
            sql.execute(change)
            check(sql, model)
    check(sql, model, "cells")
    sql.execute("ALTER TABLE t DISABLE TRIGGER USER")
    for _ in range(2):
        sql.execute("UPDATE t SET a = 1 - a")
        check(sql, model, "scan")
        maintain(sql)


@pytest.mark.parametrize("name", ["page", "given", "hash", "key", "q", "state", "sized", "member", "entry", "lost"])
def test_a_column_may_have_a_name_that_upkeep_uses(sql, name):
    sql.execute(f"CREATE TABLE t (id int PRIMARY KEY, a float8, {name} float8, label text, last int)")
    insert(sql, 1, 700)
    model = make_model(sql, features=["a", name])
    sql.execute(f"{FLIP}; UPDATE t SET {name} = 1 - {name} WHERE id % 2 = 0")
    maintain(sql)
    check(sql, model, "cells", rows=f"SELECT id, a, {name} FROM t")


@pytest.mark.parametrize("features", [["v"], ["v", "x"]])
def test_a_vector_of_another_length_is_skipped_and_counted(sql, features):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, v vector, x int DEFAULT 0)")
    sql.execute("INSERT INTO t SELECT i, ARRAY[i, 2, 3, 4] FROM generate_series(1, 100) i")
    model = knn_pg.connect(sql).create_model("m", "t", features, k=200)
    sql.execute("INSERT INTO t VALUES (101, '[1,1]'), (102, '[1,1,1,1,1]'); UPDATE t SET v = '[1]' WHERE id = 1")
    query = {name: {"v": [1, 1, 1, 1], "x": 0}[name] for name in features}
    for step in (lambda: None, lambda: maintain(sql), model.refresh, lambda: sql.execute("SELECT knn.refresh('m')")):
        step()
        assert sorted(map(int, keys(sql, query, 200))) == list(range(2, 101))
        assert sorted(model.kneighbors([query], k=99)[1][0]) == list(range(2, 101))
        assert (model.status().skipped, model.status().search) == (3, "cells")


def test_a_row_with_no_value_at_all_is_not_imputed(sql):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, a float8, b float8)")
    sql.execute("INSERT INTO t VALUES (1, 0, 0), (2, 2, 2), (3, NULL, NULL), (4, 'NaN', 'Infinity'), (5, NULL, 1)")
    model = knn_pg.connect(sql).create_model("m", "t", ["a", "b"], missing="impute", k=3)
    assert keys(sql, [1, None], 5) == ["5", "1", "2"]
    assert model.kneighbors([[1, None]])[1].tolist() == [[5, 1, 2]]


def test_among_null_allows_no_row(sql):
    make_table(sql)
    make_model(sql)
    for nothing in ("NULL", "'{}'", *(f"(SELECT array_agg({key}) FROM t WHERE false)" for key in ("id", "id::text"))):
        for search in ("neighbors('m', '[0, 0]'", "similar('m', 1", "similar('m', '1'", "probabilities('m', '[0, 0]'"):
            assert sql.execute(f"SELECT * FROM knn.{search}, among => {nothing})").fetchall() == []
        assert sql.execute(f"SELECT knn.classify('m', '[0, 0]', among => {nothing})").fetchone() == (None,)
    nothing = "ARRAY[NULL::bigint]"
    assert sql.execute(f"SELECT * FROM knn.neighbors('m', '[0, 0]', among => {nothing})").fetchall() == []


@pytest.mark.parametrize("type", ["numeric[]", "real[]", "float8[]"])
def test_an_array_of_fractions_is_not_taken_for_tags(sql, db, type):
    sql.execute(
        f"CREATE TABLE t (id int PRIMARY KEY, p {type}); INSERT INTO t VALUES (1, '{{1.5,1.5}}'), (2, '{{50.5,50.5}}')"
    )
    with pytest.raises(InvalidInput, match="vector"):
        db.create_model("m", "t", ["p"])


def test_a_key_that_repeats_is_named_and_never_guessed_at(sql):
    sql.execute(f"CREATE TABLE t ({COLUMNS})")
    insert(sql, 1, 1000)
    model = make_model(sql)
    check(sql, model, "cells")
    sql.execute("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (tenant, id)")
    sql.execute("INSERT INTO t VALUES (1, 0.5, 0.5, 'c0', 9)")
    for _ in range(2):
        for search in (model.similar, lambda _: model.neighbors([0.5, 0.5]), lambda _: model.kneighbors(QUERIES)):
            with pytest.raises(InvalidInput, match="id"):
                search(1)
        maintain(sql)
    sql.execute("DELETE FROM t WHERE tenant = 9")
    check(sql, model, "cells")


def test_keys_may_pass_through_duplicates_under_a_deferrable_constraint(sql):
    sql.execute(f"CREATE TABLE t ({COLUMNS.replace('KEY', 'KEY DEFERRABLE INITIALLY DEFERRED')})")
    insert(sql, 1, 1000)
    model = make_model(sql, key="id")
    sql.execute("UPDATE t SET id = id + 1")
    check(sql, model, "cells")
    with sql.transaction():
        sql.execute("INSERT INTO t SELECT id, b, a, label, 9 FROM t")
        sql.execute("SELECT knn.maintain()")
        sql.execute("DELETE FROM t WHERE tenant <> 9")
    check(sql, model, "cells")
    assert model.status().problem is None


def test_an_interval_may_be_text_on_every_path(sql):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, took interval, y int)")
    sql.execute("INSERT INTO t SELECT i, i * interval '1 hour', i FROM generate_series(1, 99) i")
    model = knn_pg.connect(sql).create_model("m", "t", ["took"], "y", task="regression", k=1)
    assert model.neighbors({"took": "1 day"})[0].key == 24
    assert list(model.predict([{"took": "1 day"}])) == [24]


@pytest.mark.parametrize("unit", [1e-34, 1e-90, 1e90])
def test_a_tiny_or_huge_spread_is_still_a_spread(sql, unit):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, x float8)")
    sql.execute(f"INSERT INTO t SELECT i, i * {unit}::float8 FROM generate_series(1, 100) i")
    model = knn_pg.connect(sql).create_model("m", "t", ["x"], k=2)
    for _ in range(2):
        right = pytest.approx([0, 1 / np.arange(100).std()], abs=1e-6)
        assert [each.distance for each in model.neighbors([unit])] == right
        assert model.kneighbors([[unit]])[0][0].tolist() == right
        assert model.status().problem is None
        sql.execute("SELECT knn.refresh('m')")


@pytest.mark.parametrize(
    ("type", "key"),
    [
        ("date", "date '2020-01-01' + i"),
        ("timestamptz", "timestamptz '2020-01-01 UTC' + i * interval '1 h'"),
        ("float8", "i / 7::float8"),
        ("bytea", "int4send(i)"),
        ("interval", "i * interval '25 h'"),
    ],
)
def test_a_writers_settings_do_not_change_which_row_a_key_means(dsn, sql, type, key):
    sql.execute(f"CREATE TABLE t (id {type} PRIMARY KEY, x float8)")
    sql.execute(f"INSERT INTO t SELECT {key}, i FROM generate_series(1, 900) i")
    model = knn_pg.connect(sql).create_model("m", "t", ["x"], scaling="none", k=1)
    model.kneighbors([[0]])
    settings = "-c DateStyle=SQL,DMY -c TimeZone=Asia/Kolkata -c extra_float_digits=-5 -c bytea_output=escape"
    with connect(dsn, options=f"{settings} -c IntervalStyle=sql_standard") as writer:
        for write, at in [("SET x = -5 WHERE x = 500", -5), ("SET x = x + 5000 WHERE x > 600", 5700)]:
            writer.execute(f"UPDATE t {write}")
            assert model.neighbors([at])[0].distance == model.kneighbors([[at]])[0][0][0] == 0
            assert model.status().search == "cells"
