"""Poolers, replicas, backups and failures: all or nothing, and never in the way of the app."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from servers import PATIENCE_SECONDS, catch_up, wait_until
from support import force_path
from upkeep import (
    COLUMNS,
    catalog,
    check,
    count,
    insert,
    make_model,
    make_partitioned,
    make_table,
    plant,
    stored,
    triggers,
)

import knn_pg
from knn_pg._db.steps import Query
from knn_pg._store import fit
from knn_pg.errors import InvalidInput, ServerError

LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]


@pytest.fixture(autouse=True)
def _warm_batches(monkeypatch):
    force_path(monkeypatch, "process")


def connect(dsn, **options):
    return psycopg.connect(dsn, autocommit=True, prepare_threshold=None, **options)


def impatient(dsn):
    return connect(dsn, options="-c lock_timeout=2s")


def during_builds(monkeypatch, steps):
    """Run these steps in each build, once its rows are read and indexed."""
    store = fit.store

    def stalled(*arguments):
        yield from steps()
        return (yield from store(*arguments))

    monkeypatch.setattr(fit, "store", stalled)


def test_it_works_through_pgbouncer_and_on_a_replica(private_server, replica, pgbouncer_dsn):
    with connect(pgbouncer_dsn) as sql, connect(pgbouncer_dsn) as second, connect(replica.dsn) as standby:
        with sql.transaction(), second.transaction():  # Two server connections, to take turns on.
            make_table(sql)
        model = make_model(sql)
        catch_up(replica, private_server)
        on_replica = knn_pg.connect(standby).model("m")
        for change in (lambda: plant(sql, 5000), lambda: insert(sql, 2000, 2300), model.refresh):
            change()
            check(sql, model, "cells")
            catch_up(replica, private_server)
            check(standby, on_replica, "cells")
        assert on_replica.explain([0.5, 0.5]).neighbors[0].key == 5000
        model.drop()


def test_a_model_survives_a_dump_into_another_server(dsn, sql, private_server, pg_dump, pg_restore):
    make_partitioned(sql)
    sql.execute("CREATE TABLE plain (gone int, id int PRIMARY KEY, a float8); ALTER TABLE plain DROP gone")
    sql.execute("INSERT INTO plain SELECT i, i FROM generate_series(1, 500) i; GRANT SELECT (a) ON plain TO PUBLIC")
    make_model(sql)
    knn_pg.connect(sql).create_model("plain", "plain", ["a"])
    insert(sql, 2000, 2200)
    plant(sql, 5000)
    dump = subprocess.run([pg_dump, "-Fc", "--no-owner", dsn], check=True, capture_output=True).stdout
    subprocess.run([pg_restore, "--exit-on-error", "--no-owner", "-d", private_server.dsn], input=dump, check=True)
    with connect(private_server.dsn) as restored:
        model, plain = map(knn_pg.connect(restored).model, ("m", "plain"))
        assert plain.status().search == "cells"
        for write in ("SELECT", "INSERT INTO t VALUES (5001, 0.1, 0.2)", "UPDATE t SET a = 1 - a"):
            restored.execute(write)
            check(restored, model, "cells")
        assert count(restored, stored(restored, "log")) == 0
        restored.execute("ALTER TABLE plain ALTER a TYPE float8 USING -a")
        assert (plain.neighbors([-7], k=1)[0].key, plain.status().search) == (7, "scan")

        # A change that had fired no trigger before the dump.
        sql.execute(f"CREATE TABLE late ({COLUMNS}); INSERT INTO late VALUES (20000, 0.1, 0.2)")
        sql.execute("ALTER TABLE t ATTACH PARTITION late FOR VALUES FROM (20000) TO (30000)")
        dump = subprocess.run([pg_dump, "-Fc", "--no-owner", dsn], check=True, capture_output=True).stdout
        restored.execute("DROP SCHEMA knn, knn_store, public CASCADE; CREATE SCHEMA public")
        subprocess.run([pg_restore, "--exit-on-error", "--no-owner", "-d", private_server.dsn], input=dump, check=True)
        check(restored, model, "cells")


@pytest.mark.parametrize("format", ["custom", "plain"])
def test_a_write_behind_a_disabled_trigger_is_noticed_straight_after_a_restore(dsn, sql, pg_dump, pg_restore, format):
    make_table(sql)
    model = make_model(sql)
    dump = subprocess.run([pg_dump, "-F", format, dsn], check=True, capture_output=True).stdout
    sql.execute("DROP SCHEMA knn, knn_store CASCADE; DROP TABLE t")
    restore = pg_restore if format == "custom" else Path(pg_restore).with_name("psql")
    subprocess.run([restore, "-d", dsn], input=dump, capture_output=True)
    check(sql, model, "cells")
    after, before = triggers(sql)
    sql.execute(f"ALTER TABLE t DISABLE TRIGGER {after}, DISABLE TRIGGER {before}")
    plant(sql, 5000)
    sql.execute(f"ALTER TABLE t ENABLE ALWAYS TRIGGER {after}; ALTER TABLE t ENABLE ALWAYS TRIGGER {before}")
    check(sql, model, "scan")


def test_uninstall_leaves_no_trace_and_spares_the_users_views(sql, db):
    sql.execute("CREATE EXTENSION vector")
    make_partitioned(sql)
    before = catalog(sql)
    make_model(sql)
    sql.execute("CREATE VIEW near AS SELECT * FROM knn.similar('m', '1')")
    with pytest.raises(InvalidInput, match="near"):
        db.uninstall()
    sql.execute("DROP VIEW near")
    db.uninstall()
    assert catalog(sql) == before
    assert db.models() == []


def test_a_newer_format_is_searched_but_not_changed(sql, db):
    make_table(sql)
    model = make_model(sql)
    sql.execute("CREATE OR REPLACE FUNCTION knn.format_version() RETURNS integer RETURN 99")
    sql.execute("ALTER TYPE knn._request ADD ATTRIBUTE later text")
    assert db.models() == ["m"]
    check(sql, db.model("m"), "cells")
    assert db.model("m").similar(1)
    for use in (db.install, db.upgrade, db.uninstall, model.refresh, model.drop, lambda: make_model(sql, "n")):
        with pytest.raises(ServerError, match="Upgrade the knn-pg package"):
            use()


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_build_that_fails_leaves_what_was_there(sql, monkeypatch, failure):
    make_table(sql)
    model = make_model(sql)
    plant(sql, 5000)
    before = catalog(sql), sql.execute("SHOW ALL").fetchall()

    def fail():
        yield Query("SELECT")
        raise failure

    during_builds(monkeypatch, fail)
    builds = [model.refresh, lambda: make_model(sql, "n"), lambda: make_model(sql, features=["a"], replace=True)]
    for start in ("SELECT", "BEGIN"):
        sql.execute(start)
        for build in builds:
            with pytest.raises(failure):
                build()
            assert (catalog(sql), sql.execute("SHOW ALL").fetchall()) == before
        check(sql, model, "cells")


def test_what_a_killed_build_leaves_does_not_grow_and_is_cleared_later(dsn, sql, monkeypatch):
    make_table(sql)
    model = make_model(sql)
    before = catalog(sql)

    def die():
        yield Query("SELECT pg_terminate_backend(pg_backend_pid())")

    with monkeypatch.context() as patch:
        during_builds(patch, die)
        for build in (lambda c: knn_pg.connect(c).model("m").refresh(), lambda c: make_model(c, "n")):
            with connect(dsn) as doomed, pytest.raises(ServerError):
                build(doomed)
    insert(sql, 2000, 3000)
    check(sql, model, "cells")
    assert knn_pg.connect(sql).models() == ["m"]
    (log,) = (name.split()[1] for name in catalog(sql) - before if name.startswith("table") and name.endswith("_log"))
    assert count(sql, log) == 0
    make_model(sql, "n").drop()
    assert catalog(sql) == before


def test_writers_go_on_during_builds_and_their_rows_are_found(dsn, sql, monkeypatch):
    make_table(sql)
    firsts = iter(range(2000, 99000, 200))

    def write():
        for level in LEVELS:
            writer.execute(f"BEGIN ISOLATION LEVEL {level}")
            insert(writer, first := next(firsts), first + 150)
            writer.execute("UPDATE t SET a = 1 - a WHERE id < 300; COMMIT")
        yield from ()

    during_builds(monkeypatch, write)
    with impatient(dsn) as writer:
        model = make_model(sql)
        check(sql, model, "cells")
        model.refresh()
        check(sql, model, "cells")
        check(sql, make_model(sql, features=["b", "a"], replace=True), "cells", rows="SELECT id, b, a FROM t")


def test_overlapping_writers_neither_wait_nor_abort(dsn, sql):
    make_table(sql)
    model, firsts = make_model(sql), iter(range(2000, 99000, 200))
    with impatient(dsn) as one, impatient(dsn) as other:
        for levels in [(a, b) for a in LEVELS for b in LEVELS]:
            for writer, level in zip((one, other), levels, strict=True):
                writer.execute(f"BEGIN ISOLATION LEVEL {level}; SELECT 1")
            for writer in (one, other, one, other):
                insert(writer, first := next(firsts), first + 80)
            one.execute("COMMIT")
            insert(other, first := next(firsts), first + 80)
            other.execute("COMMIT")
            check(sql, model, "cells")


@pytest.mark.parametrize("operation", ["create", "refresh", "drop"])
def test_nobody_queues_for_long_behind_an_operation_that_waits(dsn, sql, operation):
    make_table(sql)
    model = make_model(sql)
    sql.execute("ALTER TABLE t ENABLE ROW LEVEL SECURITY")  # A refresh then has to secure the log.
    run = {"create": lambda: make_model(sql, "n"), "refresh": model.refresh, "drop": model.drop}[operation]
    waiting = f"pg_locks WHERE pid = {sql.info.backend_pid} AND NOT granted"
    with ThreadPoolExecutor() as pool, impatient(dsn) as slow, impatient(dsn) as quick:
        with slow.transaction():
            plant(slow, 5000)
            running = pool.submit(run)
            assert wait_until(lambda: count(quick, waiting), PATIENCE_SECONDS)
            insert(quick, 2000, 2200)
        running.result()


def test_a_migration_does_not_deadlock_with_a_refresh_that_waits_for_it(dsn, sql):
    make_table(sql)
    model = make_model(sql)
    waiting = f"pg_locks WHERE pid = {sql.info.backend_pid} AND NOT granted"
    with ThreadPoolExecutor() as pool, impatient(dsn) as migration:
        with migration.transaction():
            migration.execute("UPDATE t SET a = 1 - a; SELECT knn.fold('m')")
            running = pool.submit(model.refresh)
            assert wait_until(lambda: count(migration, waiting), PATIENCE_SECONDS)
            migration.execute("ALTER TABLE t ADD extra int")
        running.result()
    check(sql, model, "cells")


def test_refreshes_at_the_same_time_take_turns(dsn, sql, db):
    make_table(sql)
    model = make_model(sql)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: db.model("m").refresh(), range(9)))
    insert(sql, 2000, 2200)
    check(sql, model, "cells")


def test_others_search_and_write_while_a_refresh_is_uncommitted(dsn, sql):
    make_table(sql)
    model = make_model(sql)
    with impatient(dsn) as other:
        for first in (2000, 3000, 4000):
            with sql.transaction():
                model.refresh()
                insert(other, first, first + 200)
                check(other, knn_pg.connect(other).model("m"), "cells")
    check(sql, model, "cells")
    assert count(sql, "pg_tables WHERE schemaname = 'knn_store' AND tablename ~ '_rows_'") <= 2
