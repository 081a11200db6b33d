"""The app's table comes first: no write, migration, backup or subscriber fails or waits because of a model."""

import os
import re
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from servers import (
    connect,
    copy_database,
    empty_database,
    new_role,
    run,
    throwaway_server,
    wait_for,
)
from support import force_path
from upkeep import (
    COLUMNS,
    check,
    count,
    insert,
    maintain,
    make_model,
    make_partitioned,
    make_table,
    plant,
    triggers,
)

import knn_pg
from knn_pg._embedded import Server
from knn_pg._embedded.processes import wait_until

pytestmark = pytest.mark.installed("model")

CATEGORIES = "SELECT i, random(), random(), 'c' || i % 40, i % 30 FROM generate_series({}, {}) i"
WIDE = "SELECT i, random(), array_fill(i::real, '{{1535}}') || random()::real FROM generate_series({}, {}) i"
SLEEPING = "EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep')"


@pytest.fixture(autouse=True)
def _warm_batches(monkeypatch):
    force_path(monkeypatch, "process")


@pytest.fixture
def model(sql):
    sql.execute("SET synchronous_commit = off")
    make_table(sql)
    return make_model(sql)


@pytest.fixture
def other(dsn):
    """A connection that fails where it would wait for long."""
    with connect(dsn, options="-c lock_timeout=3s -c synchronous_commit=off") as connection:
        yield connection


@pytest.mark.parametrize(
    ("columns", "features", "rows", "backlog"),
    [
        (COLUMNS, ["a", "b", "label", "tenant"], CATEGORIES, 8000),
        ("id int PRIMARY KEY, a float8, v vector(1536)", ["a", "v"], WIDE, 300),
    ],
    ids=["categories", "wide"],
)
def test_no_write_meets_its_timeout_behind_a_backlog(sql, other, columns, features, rows, backlog):
    sql.execute(f"CREATE EXTENSION vector; CREATE TABLE t ({columns}); INSERT INTO t {rows.format(1, 100)}")
    model = knn_pg.connect(sql).create_model("m", "t", features, categorical=features[2:])
    other.execute(f"BEGIN; INSERT INTO t {rows.format(101, 164)}")
    sql.execute(f"BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO t {rows.format(1001, 1000 + backlog)}; COMMIT")
    other.execute("COMMIT")
    other.execute("SET statement_timeout = 250")
    for first in range(20000, 20200, 40):
        write = f"INSERT INTO t {rows.format(first, first + 31)}"
        other.execute(f"DO $$ BEGIN {write}; COMMIT; END $$" if first % 80 else write)
        other.execute("UPDATE t SET a = 0 WHERE false")
    assert model.status().pending < backlog + 224


def test_a_transaction_timeout_is_not_spent_on_upkeep(sql, other, model):
    if sql.info.server_version < 170000:
        pytest.skip("needs PostgreSQL 17")
    with sql.transaction():
        sql.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        insert(sql, 2000, 20000)
    other.execute("SET transaction_timeout = 300")
    insert(other, 30000, 30040)


def test_an_idle_writer_holds_up_neither_upkeep_nor_a_refresh(sql, other, model):
    other.execute("BEGIN")
    insert(other, 2000, 2300)
    insert(sql, 3000, 4000)
    assert model.status().pending == 0
    maintain(sql)
    model.refresh()
    sql.execute("SELECT knn.refresh('m')")
    plant(other, 5000)
    other.execute("COMMIT")
    check(sql, model, "cells")


@pytest.mark.parametrize("call", ["knn.maintain()", "knn.fold('m')", "knn.refresh('m')", "* FROM knn.status"])
def test_upkeep_that_is_left_uncommitted_holds_up_no_writer(sql, other, model, call):
    plant(sql, 5000)
    with sql.transaction():
        sql.execute(f"SELECT {call}")
        insert(other, 2000, 2500)
        other.execute("UPDATE t SET a = 1 - a")
    check(sql, model, "cells")


@pytest.mark.parametrize("setting", ["SET CONSTRAINTS ALL IMMEDIATE", "SELECT settle()"])
def test_a_writer_that_checks_its_constraints_early_and_idles_holds_up_no_upkeep(sql, other, model, setting):
    sql.execute("CREATE FUNCTION settle() RETURNS void LANGUAGE plpgsql AS 'BEGIN SET CONSTRAINTS ALL IMMEDIATE; END'")
    other.execute("BEGIN")
    insert(other, 2000, 2100)
    other.execute(setting)
    insert(other, 2200, 2300)
    insert(sql, 3000, 3500)
    assert model.status().pending == 0
    plant(other, 5000)
    other.execute("COMMIT")
    check(sql, model, "cells")


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE t ADD extra int; CREATE INDEX ON t (a); ALTER TABLE t ALTER a TYPE real",
        "TRUNCATE t",
        "DROP TABLE t",
        "SELECT knn.refresh('m')",
        "SELECT knn.drop('m')",
        "DROP SCHEMA public CASCADE",
    ],
)
def test_a_migration_may_follow_its_own_writes(sql, model, change):
    with sql.transaction():
        insert(sql, 2000, 2100)
        sql.execute(change)


def test_prepared_statements_outlive_every_change_to_the_model(sql, other, model):
    other.execute("""
        SET plan_cache_mode = force_generic_plan;
        PREPARE write (int) AS INSERT INTO t VALUES ($1, $1, $1);
        PREPARE search (int) AS SELECT key FROM knn.neighbors('m', jsonb_build_array($1, $1), 1)""")
    changes = [
        model.refresh,
        lambda: sql.execute("SELECT knn.refresh('m')"),
        lambda: sql.execute("ALTER TABLE t ALTER id TYPE int, ALTER a TYPE numeric"),
        lambda: maintain(sql),
        lambda: make_model(sql, features=["b", "a"], replace=True),
        lambda: (model.drop(), make_model(sql)),
    ]
    for key, change in enumerate([lambda: None, *changes], 5000):
        change()
        other.execute(f"EXECUTE write ({key})")
        assert other.execute(f"EXECUTE search ({key})", prepare=False).fetchall() == [(str(key),)]


def test_a_session_that_has_written_is_followed_after_a_column_is_widened(sql, other):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, a real, b real, label varchar(5), tenant int)")
    insert(sql, 1, 500)
    model = make_model(sql)
    other.execute("UPDATE t SET a = 0.25 WHERE id = 1")
    sql.execute("ALTER TABLE t ALTER id TYPE bigint, ALTER a TYPE float8, ALTER b TYPE float8, ALTER label TYPE text")
    maintain(sql)
    other.execute("UPDATE t SET a = 0.5, b = 0.5 WHERE id = 1")
    plant(other, 2**40)
    check(sql, model, "cells")


def test_an_integer_key_that_becomes_another_type_takes_writes_and_answers_once_maintained(sql, model):
    sql.execute("ALTER TABLE t ALTER id TYPE numeric; UPDATE t SET id = 1e20 WHERE id = 1")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="Refresh"):
        sql.execute("SELECT FROM knn.similar('m', 2)")
    maintain(sql)
    assert len(model.similar(10**20, k=3)) == 3
    assert model.status().search == "cells"


@pytest.mark.parametrize(
    ("column", "narrow", "wide", "value"),
    [
        ("id", "smallint", "bigint", 2**40),
        ("id", "varchar(5)", "text", "a longer key"),
        ("x", "smallint", "float8", 0.5),
        ("x", "numeric(6, 1)", "numeric", 0.55),
        ("kind", "varchar(3)", "text", "a longer label"),
        ("kind", "char(1)", "varchar(20)", "a longer label"),
        ("y", "integer", "numeric", 0.25),
    ],
)
def test_widening_a_column_keeps_the_model_answering(sql, column, narrow, wide, value):
    types = {"id": "int", "x": "int", "kind": "text", "y": "int"} | {column: narrow}
    sql.execute(f"CREATE TABLE t ({', '.join(f'{name} {type}' for name, type in types.items())}, PRIMARY KEY (id))")
    sql.execute("INSERT INTO t SELECT i, i, i % 3, i FROM generate_series(1, 300) i")
    model = knn_pg.connect(sql).create_model("m", "t", ["x", "kind"], "y", task="regression", k=1)
    model.predict([[1, "1"]])
    sql.execute(f"ALTER TABLE t ALTER {column} TYPE {wide}")
    row = {"id": 1000, "x": 0, "kind": "0", "y": -1} | {column: value}
    sql.execute("INSERT INTO t VALUES (%s, %s, %s, %s)", list(row.values()))
    for _ in range(2):
        found = sql.execute("SELECT key, distance FROM knn.similar('m', %s::text) LIMIT 1", [row["id"]]).fetchone()
        assert found[0] in ("1", "3")
        assert [(str(each.key), each.distance) for each in model.neighbors(row)] == [(str(row["id"]), 0)]
        assert list(model.predict([row])) == [row["y"]]
        maintain(sql)
    assert model.status().search == "cells"


def test_every_update_and_delete_of_ours_has_a_where_as_safeupdate_demands(sql, model):
    bodies = """
        SELECT pg_get_functiondef(oid) FROM pg_proc
        WHERE pronamespace::regnamespace::text LIKE 'knn%' AND prokind = 'f'"""
    code = re.sub(r"--.*", "", "\n".join(body for (body,) in sql.execute(bodies)))
    starts = list(re.finditer(r"\bDELETE\s+FROM\b|\bUPDATE\s+\S+(\s+\w+)?\s+SET\b", code))
    assert len(starts) > 10
    for start in starts:
        depth, words = 0, []
        for word in re.findall(r"[();]|\w+", code[start.end() : start.end() + 2000]):
            depth += (word == "(") - (word == ")")
            if depth < 0 or word == ";":
                break
            words += [word] * (depth == 0)
        assert "WHERE" in words, code[start.start() : start.end() + 200]


def test_the_owner_adds_partitions_under_a_model_that_an_administrator_made(sql):
    with new_role(sql) as owner:
        sql.execute("CREATE EXTENSION vector")
        sql.execute(f"ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC; SET ROLE {owner}")
        make_partitioned(sql)
        sql.execute("RESET ROLE")
        model = make_model(sql)
        sql.execute(f"""
            SET ROLE {owner};
            CREATE TABLE far PARTITION OF t FOR VALUES FROM (10000) TO (20000) PARTITION BY HASH (id);
            CREATE TABLE leaf PARTITION OF far FOR VALUES WITH (MODULUS 1, REMAINDER 0);
            CREATE TABLE rest (tenant int, label text, b float8, a float8, id bigint NOT NULL);
            ALTER TABLE t ATTACH PARTITION rest DEFAULT""")
        sql.execute("ALTER TABLE t DETACH PARTITION low; DELETE FROM low")
        plant(sql, 10000, "leaf")
        check(sql, model)
        maintain(sql)
        plant(sql, 30000)
        check(sql, model, "cells")


def test_a_table_with_a_model_may_become_a_partition(sql, model):
    sql.execute(f"CREATE TABLE whole ({COLUMNS}) PARTITION BY RANGE (id); ALTER TABLE whole ATTACH PARTITION t DEFAULT")
    maintain(sql)
    plant(sql, 5000, "whole")
    check(sql, model, "cells")


@pytest.mark.parametrize("first", ["SELECT FROM t", "UPDATE t SET a = 0 WHERE id = 1"])
@pytest.mark.parametrize("operation", ["replace", "refresh", "knn.refresh", "drop"])
def test_a_migration_neither_deadlocks_with_an_operation_nor_waits_for_it(dsn, sql, other, model, first, operation):
    sql.execute("ALTER TABLE t RENAME a TO z")  # So that a refresh needs new triggers too.
    operations = {
        "replace": lambda: make_model(sql, features=["b"], replace=True),
        "refresh": model.refresh,
        "knn.refresh": lambda: sql.execute("SELECT knn.refresh('m')"),
        "drop": model.drop,
    }
    other.execute(f"BEGIN; {first.replace('a = 0', 'z = 0')}")
    with ThreadPoolExecutor() as pool, connect(dsn) as watcher:
        running = pool.submit(operations[operation])
        try:
            while not (running.done() or watcher.execute(f"SELECT {SLEEPING}").fetchone()[0]):
                pass
            other.execute("ALTER TABLE t ADD extra int")
        finally:
            other.execute("COMMIT")
        running.result()


def test_types_and_functions_that_the_table_no_longer_uses_can_be_dropped(sql):
    sql.execute("""
        CREATE TYPE mood AS ENUM ('low', 'high'); CREATE DOMAIN size AS float8; CREATE EXTENSION citext;
        CREATE TABLE t (id mood PRIMARY KEY, x size, tags mood[], name citext, y mood);
        INSERT INTO t VALUES ('low', 1, '{low}', 'a', 'low'), ('high', 2, '{high}', 'b', 'high')""")
    model = knn_pg.connect(sql).create_model("m", "t", ["x", "tags", "name"], "y", k=1)
    assert model.similar("low")[0].key == "high"
    sql.execute("""
        ALTER TABLE t ALTER id TYPE text, ALTER x TYPE float8, ALTER tags TYPE text[], ALTER name TYPE text,
            ALTER y TYPE text;
        DROP TYPE mood; DROP DOMAIN size; DROP EXTENSION citext;
        INSERT INTO t VALUES ('new', 1, '{low}', 'a', 'new')""")
    maintain(sql)
    assert (model.similar("low")[0].key, model.status().search) == ("new", "cells")


@pytest.mark.parametrize(
    "damage",
    [
        "ALTER TABLE t DROP a",
        "ALTER TABLE t ALTER a TYPE text",
        "ALTER TABLE t ALTER id TYPE float8",
        "REVOKE ALL ON SCHEMA knn, knn_store FROM PUBLIC, {owner}",
        "REVOKE ALL ON ALL TABLES IN SCHEMA knn_store FROM PUBLIC, {owner}",
        "REVOKE ALL ON ALL FUNCTIONS IN SCHEMA knn, knn_store FROM PUBLIC, {owner}",
        "DROP EXTENSION vector CASCADE",
        "DROP SCHEMA knn CASCADE",
        "DROP SCHEMA knn_store CASCADE",
    ],
)
def test_writes_go_on_whatever_befalls_the_model(sql, damage):
    with new_role(sql) as owner:
        make_table(sql, 100)
        sql.execute(f"ALTER TABLE t OWNER TO {owner}")
        make_model(sql)
        sql.execute(f"{damage.format(owner=owner)}; SET ROLE {owner}")
        sql.execute("INSERT INTO t (id, b) SELECT i, i FROM generate_series(1000, 1100) i")
        sql.execute("UPDATE t SET b = 1 - b")
        sql.execute("DELETE FROM t WHERE id > 50")
        assert count(sql, "t") == 50


def test_a_role_that_reads_all_data_can_take_a_backup(dsn, sql, model):
    with new_role(sql) as backup:
        sql.execute(f"GRANT pg_read_all_data TO {backup}")
        run("pg_dump", "--role", backup, dsn)


@pytest.mark.parametrize("selection", ["--table=t", "--schema=public"])
def test_documented_procedure_restores_partial_dump_in_one_transaction(dsn, sql, model, tmp_path, selection):
    manual = (Path(__file__).parents[1] / "docs" / "operations.md").read_text()
    (procedure,) = re.findall(r"(?m)^    (pg_restore --list.*\n    pg_restore .*)$", manual)
    run("pg_dump", "--format=custom", selection, "--file", tmp_path / "app.dump", dsn)
    with empty_database(dsn) as target, connect(target) as copy:
        if selection == "--schema=public":
            copy.execute("DROP SCHEMA public")  # The dump creates it.
        path = f"{Server().program('pg_restore').parent}:{os.environ['PATH']}"
        subprocess.run(
            ["sh", "-ec", procedure], cwd=tmp_path, env=os.environ | {"PATH": path, "DSN": target}, check=True
        )
        insert(copy, 2000, 2000)
        assert (count(copy, "t"), triggers(copy)) == (1001, [])


@pytest.mark.parametrize(
    "change",
    ["CREATE TABLE chunk () INHERITS (t)", "ALTER TABLE t SET UNLOGGED", "ALTER TABLE t DISABLE TRIGGER USER"],
)
def test_following_status_advice_clears_the_problem(sql, model, change):
    """TimescaleDB's chunks are inheritance children. knn.maintain alone repairs none of these."""
    sql.execute(change)
    maintain(sql)
    if "DISABLE" in change:
        assert model.status().problem.endswith("Refresh it, which enables them.")
        model.refresh()
    else:
        assert "index=False and replace=True" in model.status().problem
        make_model(sql, index=False, replace=True)
        assert triggers(sql) == []
    assert model.status().problem is None
    check(sql, model)


def test_a_backup_does_not_wait_for_a_refresh(dsn, sql, model):
    with sql.transaction():
        model.refresh()
        dump = run("pg_dump", "--lock-wait-timeout=2s", dsn)
    with empty_database(dsn) as target, connect(target) as copy:
        run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", target, input=dump)
        check(copy, knn_pg.connect(copy).model("m"), "cells")


@pytest.fixture(scope="module")
def logical_server():
    with throwaway_server() as server:
        with connect(server.start()) as admin:
            for setting in ("wal_level = logical", "wal_retrieve_retry_interval = 20", "fsync = off"):
                admin.execute(f"ALTER SYSTEM SET {setting}")
        server.stop()
        yield server.start()


class Pair:
    """A publisher of all its tables, and a subscriber."""

    def __init__(self, source, target):
        self.source, self.target = source, target
        self.publisher, self.subscriber = connect(source), connect(target)
        self.turn = 100_000

    def subscribe(self, tables="ALL TABLES"):
        self.publisher.execute(f"CREATE PUBLICATION p FOR {tables}")
        self.publisher.execute("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
        subscription = "CREATE SUBSCRIPTION s CONNECTION {} PUBLICATION p WITH (create_slot = false)"
        self.subscriber.execute(psycopg.sql.SQL(subscription).format(self.source))
        self.catch_up()

    def catch_up(self):
        wait_for(self.subscriber, "NOT EXISTS (SELECT FROM pg_subscription_rel WHERE srsubstate NOT IN ('r', 's'))")
        self.turn += 1
        insert(self.publisher, self.turn, self.turn)
        wait_for(self.subscriber, f"EXISTS (SELECT FROM t WHERE id = {self.turn})")

    def check(self, search=None):
        self.catch_up()
        check(self.subscriber, knn_pg.connect(self.subscriber).model("m"), search)


@pytest.fixture
def pair(logical_server):
    with empty_database(logical_server) as source, empty_database(logical_server) as target:
        pair = Pair(source, target)
        with pair.publisher, pair.subscriber:
            make_table(pair.publisher)
            yield pair
            pair.subscriber.execute("DROP SUBSCRIPTION IF EXISTS s")


def test_a_subscriber_that_has_the_schema_survives_writes_and_refreshes(pair):
    sql = pair.publisher
    model = make_model(sql)
    copy_database(pair.source, pair.target, "plain", "--schema-only")
    pair.subscribe()
    for change in [
        lambda: insert(sql, 2000, 2500),
        model.refresh,
        lambda: sql.execute("UPDATE t SET a = 1 - a"),
        lambda: sql.execute("SELECT knn.refresh('m')"),
        lambda: (make_model(sql, weights="distance", replace=True), pair.catch_up(), maintain(pair.subscriber)),
        lambda: sql.execute("DELETE FROM t WHERE id % 2 = 0"),
    ]:
        change()
        pair.check()
    pair.subscriber.execute("DROP SUBSCRIPTION s")  # As at a cut-over.
    plant(pair.subscriber, 5000)
    maintain(pair.subscriber)
    check(pair.subscriber, knn_pg.connect(pair.subscriber).model("m"), "cells")


def test_a_subscriber_may_have_a_model_of_its_own(pair):
    pair.subscriber.execute(f"CREATE TABLE t ({COLUMNS})")
    make_model(pair.subscriber)
    pair.subscribe("TABLE t")
    for write in ("UPDATE t SET a = 1 - a", "DELETE FROM t WHERE id % 2 = 0", "UPDATE t SET id = -id WHERE id < 500"):
        pair.publisher.execute(write)
        pair.check("cells")
    assert knn_pg.connect(pair.subscriber).model("m").status().pending < 500


@pytest.mark.parametrize("index", [True, False])
def test_creating_a_model_says_what_subscribers_need_and_that_is_enough(pair, index):
    pair.publisher.execute(f"SET knn.publish_store = {'off' if index else 'on'}")
    pair.subscriber.execute(f"CREATE TABLE t ({COLUMNS})")
    pair.subscribe()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = make_model(pair.publisher, index=index)
    (advice,) = (str(each.message) for each in caught if "ublication" in str(each.message))
    assert "knn-pg install" in advice
    knn_pg.connect(pair.subscriber).install()
    options = re.search(r"pg_dump (.*?')(?= )", advice)[1].replace("'", "").split()
    psql = [Server().program("psql"), "-Xq", pair.target]
    subprocess.run(psql, input=run("pg_dump", *options, pair.source), check=True, capture_output=True)
    pair.subscriber.execute("ALTER SUBSCRIPTION s REFRESH PUBLICATION")
    pair.catch_up()
    insert(pair.publisher, 2000, 2500)
    model.refresh()
    pair.catch_up()
    assert count(pair.subscriber, "t") == count(pair.publisher, "t")
    assert triggers(pair.subscriber) == []


def test_model_without_index_is_rejected_before_it_halts_a_subscriber(pair):
    pair.subscriber.execute(f"CREATE TABLE t ({COLUMNS})")
    pair.subscribe()
    with pytest.raises(knn_pg.InvalidInput, match=r"knn\.publish_store"):
        make_model(pair.publisher, index=False)
    pair.catch_up()
    assert count(pair.subscriber, "t") == count(pair.publisher, "t")


def test_a_model_is_created_and_dropped_while_autovacuum_is_busy_with_its_table(private_server):
    with connect(private_server.dsn) as sql, knn_pg.connect(private_server.dsn) as db:
        for setting in ("autovacuum_naptime = 1", "deadlock_timeout = 50"):
            sql.execute(f"ALTER SYSTEM SET {setting}")
        sql.execute("""SELECT pg_reload_conf();
            CREATE TABLE t (id int PRIMARY KEY, a float8)
            WITH (fillfactor = 10, autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
            INSERT INTO t SELECT i, i FROM generate_series(1, 20000) i""")
        sql.execute("SELECT pg_stat_force_next_flush()")
        vacuumed = "SELECT EXISTS (SELECT FROM pg_stat_progress_vacuum WHERE relid = 't'::regclass)"
        for change in (lambda: db.create_model("m", "t", ["a"]), lambda: db.model("m").drop()):
            assert wait_until(lambda: sql.execute(vacuumed).fetchone()[0], 30)
            change()
        assert db.models() == []
