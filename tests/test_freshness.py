"""Fresh: a search sees what its transaction would see in the table, and what we store stays small."""

import psycopg
import pytest
from support import force_path
from upkeep import (
    COLUMNS,
    check,
    count,
    expected,
    insert,
    maintain,
    make_model,
    make_partitioned,
    make_table,
    plant,
    searched,
    stored,
)

import knn_pg
from knn_pg._store.clustering import LEAF_ROWS
from knn_pg.errors import InvalidInput, NeedsRefresh

pytestmark = pytest.mark.installed

LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]


@pytest.fixture(autouse=True)
def _warm_batches(monkeypatch):
    force_path(monkeypatch, "process")


@pytest.fixture
def model(sql):
    make_table(sql)
    model = make_model(sql)
    check(sql, model, "cells")
    return model


@pytest.fixture
def other(dsn):
    """A second connection, which fails rather than wait for a lock."""
    with psycopg.connect(dsn, autocommit=True, options="-c lock_timeout=2s") as connection:
        yield connection


def test_own_writes_count_until_they_are_rolled_back(sql, other, model):
    before = expected(sql)
    for level in LEVELS:
        sql.execute(f"BEGIN ISOLATION LEVEL {level}")
        plant(sql, 5000)
        check(sql, model, "cells")
        for last in (2005, 2300):
            sql.execute("SAVEPOINT s; DELETE FROM t WHERE id = 5000")
            insert(sql, 2000, last)
            check(sql, model, "cells")
            assert searched(other) == before
            sql.execute("ROLLBACK TO s")
            check(sql, model, "cells")
        sql.execute("ROLLBACK")
        check(sql, model, "cells")


def test_a_late_commit_survives_merges_and_a_refresh(sql, other, model):
    for key, meanwhile in [(5000, lambda: insert(sql, 2000, 2200)), (5001, model.refresh)]:
        with other.transaction():
            plant(other, key)
            meanwhile()
            check(sql, model, "cells")
        check(sql, model, "cells")
    insert(sql, 3000, 3200)
    check(sql, model, "cells")
    assert count(sql, stored(sql, "log")) == 0


def test_an_old_snapshot_keeps_its_answer_across_a_refresh(sql, other, model):
    for has_searched in (False, True):
        other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        before = expected(other)
        assert not has_searched or searched(other) == before
        sql.execute("UPDATE t SET a = 1 - a")
        model.refresh()
        assert searched(other) == before
        other.execute("COMMIT")
        assert searched(other) == expected(other) != before


@pytest.mark.parametrize("change", [{"metric": "manhattan"}, {"features": ["b", "a"]}])
def test_an_old_snapshot_is_told_that_the_model_was_replaced(sql, other, model, change):
    other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    make_model(sql, replace=True, **change)
    with pytest.raises(psycopg.Error, match="changed after this transaction began"):
        searched(other)


def test_an_old_snapshot_cannot_build_a_model(sql, model):
    sql.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    with pytest.raises(InvalidInput, match="READ COMMITTED"):
        model.refresh()


@pytest.mark.parametrize("level", LEVELS)
def test_truncate_is_followed(sql, model, level):
    sql.execute(f"BEGIN ISOLATION LEVEL {level}")
    for first, last in [(2000, 2300), (1, 20)]:  # The second time, Postgres keeps the table's file.
        sql.execute("TRUNCATE t")
        assert searched(sql) == [[], [], []]
        insert(sql, first, last)
        check(sql, model)
    sql.execute("COMMIT; BEGIN ISOLATION LEVEL SERIALIZABLE")
    insert(sql, 500, 900)
    sql.execute("COMMIT")
    check(sql, model)
    for first in range(1000, 7000, 300):  # On a busy machine, one writer's slice of time may not be enough.
        insert(sql, first, first + 200)
        if model.status().search == "cells":
            break
    check(sql, model, "cells")


@pytest.mark.parametrize(("level", "table"), [("SERIALIZABLE", "t"), ("READ COMMITTED", "high")])
def test_a_second_truncate_that_no_merge_sees_is_followed(sql, level, table):
    make_partitioned(sql)
    model = make_model(sql)
    sql.execute(f"BEGIN ISOLATION LEVEL {level}; SAVEPOINT inside; TRUNCATE {table}; RELEASE inside")
    for ending in ("SELECT", "COMMIT"):
        insert(sql, 2000, 2300)
        check(sql, model)
        sql.execute(f"TRUNCATE {table}; {ending}")
        insert(sql, 3000, 3010)
        check(sql, model)


@pytest.mark.parametrize("path", ["sql", "process"])
@pytest.mark.parametrize("level", LEVELS[1:])
def test_a_batch_answers_in_a_transaction_older_than_a_refresh(sql, model, other, monkeypatch, level, path):
    force_path(monkeypatch, path)
    elsewhere = knn_pg.connect(other).model("m")
    sql.execute(f"BEGIN ISOLATION LEVEL {level}; SELECT FROM t")
    for key in (5000, 5001):
        plant(other, key)
        elsewhere.refresh()
    check(sql, model)
    model._handle.model = elsewhere._handle.model  # As when another thread has used it since.
    check(sql, model)
    sql.execute("COMMIT")
    check(sql, model, "cells")


def test_replicated_writes_are_followed_and_merged(sql, model):
    sql.execute("SET session_replication_role = replica")
    sql.execute("UPDATE t SET a = 1 - a")
    check(sql, model, "cells")
    assert count(sql, stored(sql, "log")) == 0


@pytest.mark.parametrize("enable", ["ENABLE TRIGGER USER", "ENABLE ALWAYS TRIGGER {}", "DISABLE TRIGGER USER"])
def test_writes_behind_disabled_triggers_are_found_by_a_scan(sql, model, enable):
    (trigger,) = sql.execute("SELECT min(tgname::text) FROM pg_trigger WHERE tgrelid = 't'::regclass").fetchone()
    sql.execute(f"ALTER TABLE t DISABLE TRIGGER USER; UPDATE t SET a = 1 - a; ALTER TABLE t {enable.format(trigger)}")
    check(sql, model, "scan")
    insert(sql, 2000, 2200)
    check(sql, model, "scan")
    model.refresh()
    sql.execute("UPDATE t SET a = 1 - a")
    check(sql, model, "cells")
    assert count(sql, stored(sql, "log")) == 0


def test_writes_to_partitions_are_followed(sql):
    make_partitioned(sql)
    model = make_model(sql)
    for write in [
        "INSERT INTO high VALUES (5000, 0.5, 0.5)",
        "UPDATE low SET a = 1 - a",
        "UPDATE t SET id = id + 2000, b = 1 - b WHERE id < 100",
    ]:
        sql.execute(write)
        check(sql, model, "cells")
    sql.execute("TRUNCATE low; INSERT INTO low VALUES (200, 0.5, 0.5)")
    check(sql, model)
    maintain(sql)
    check(sql, model, "cells")
    sql.execute("ALTER TABLE t DETACH PARTITION high")
    assert model.status().search == "cells"
    assert "left with a partition" in model.status().problem
    check(sql, model)
    maintain(sql)
    assert not model.status().needs_refresh


def test_new_partitions_are_scanned_until_upkeep_takes_them_in(sql):
    make_partitioned(sql)
    model = make_model(sql)
    sql.execute(f"CREATE TABLE late ({COLUMNS}); INSERT INTO late VALUES (20000, 0.5, 0.5)")
    for first, change in enumerate(
        [
            "CREATE TABLE fresh PARTITION OF t FOR VALUES FROM (10000) TO (20000);"
            " INSERT INTO fresh VALUES (10000, 0.1, 0.2)",
            "ALTER TABLE t ATTACH PARTITION late FOR VALUES FROM (20000) TO (30000)",
            "ALTER TABLE t DETACH PARTITION low; UPDATE low SET a = 1 - a;"
            " ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (500)",
        ],
        start=2,
    ):
        sql.execute(f"BEGIN ISOLATION LEVEL SERIALIZABLE; {change}; COMMIT")  # Any other writer may take a turn.
        check(sql, model, "scan")
        insert(sql, first * 1000, first * 1000 + 100)
        check(sql, model, "cells")


def test_deletes_straight_from_a_partition_are_merged(sql):
    make_partitioned(sql)
    insert(sql, 1001, 4000)
    model = make_model(sql)
    sql.execute("DELETE FROM high")
    assert count(sql, stored(sql, "log")) < 600
    check(sql, model, "cells")


def test_a_model_on_an_empty_table_asks_for_a_refresh_only_to_fit_its_scaling(sql):
    make_table(sql, rows=0)
    unscaled, scaled = make_model(sql), make_model(sql, "scaled", scaling="standard")
    assert searched(sql) == [[], [], []]
    insert(sql, 1, 2000)
    check(sql, unscaled, "cells")
    assert scaled.status().needs_refresh
    for search in (lambda: scaled.neighbors([0, 0]), lambda: scaled.predict([[0, 0]])):
        with pytest.raises(NeedsRefresh, match="Refresh it first"):
            search()
    scaled.refresh()
    assert len(scaled.neighbors([0, 0])) == 7


def test_the_log_and_the_history_of_merges_stay_bounded(sql, model):
    sql.execute("SET synchronous_commit = off")
    sql.execute("""DO $$ BEGIN FOR i IN 1 .. 520 LOOP
        UPDATE t SET a = 1 - a WHERE id = i; PERFORM knn.fold('m'); COMMIT; END LOOP; END $$""")
    assert count(sql, stored(sql, "history")) == 500
    sql.execute("DO $$ BEGIN FOR i IN 1 .. 300 LOOP UPDATE t SET b = 1 - b WHERE id = i; COMMIT; END LOOP; END $$")
    assert count(sql, stored(sql, "log")) < 200
    check(sql, model, "cells")


def test_what_serializable_writers_leave_in_the_log_is_reported_and_can_be_folded(sql, model):
    sql.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
    insert(sql, 2001, 8000)
    sql.execute("COMMIT")
    check(sql, model)
    assert "knn.fold" in model.status().problem
    assert sql.execute("SELECT knn.fold('m')").fetchone() == (6000,)
    assert not model.status().needs_refresh
    check(sql, model, "cells")


@pytest.mark.parametrize("drift", [0, 0.001])
def test_cells_split_as_the_table_grows(sql, model, drift):
    for first in range(1001, 30_000, 500):
        sql.execute(
            f"INSERT INTO t SELECT i, abs(hashint4(i)) / 2.2e9 + i * {drift}, abs(hashint4(-i)) / 2.2e9"
            f" FROM generate_series({first}, {first + 499}) i"
        )
    check(sql, model, "cells", [[0.5 + i * drift, 0.4] for i in range(0, 30_001, 5000)])
    largest = f"SELECT max(n) FROM (SELECT count(*) FROM {stored(sql, 'rows')} GROUP BY cell) sizes (n)"
    depth = f"""
        WITH RECURSIVE tree (id, depth) AS (
            SELECT 0, 0 UNION ALL SELECT c.id, depth + 1 FROM tree JOIN {stored(sql, "cells")} c ON c.parent = tree.id)
        SELECT max(depth) FROM tree"""
    assert count(sql, stored(sql, "rows")) == 30_000
    assert sql.execute(largest).fetchone()[0] < 6 * LEAF_ROWS
    assert sql.execute(depth).fetchone()[0] <= 8
