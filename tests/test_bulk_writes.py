"""Bulk writes are merged outside COMMIT, with nothing scheduled, and no idle writer blocks that."""

import pandas as pd
import psycopg
import pytest
from servers import connect, new_role
from support import force_path
from upkeep import check, count, insert, maintain, make_model, make_partitioned, make_table, plant, stored

import knn_pg

pytestmark = pytest.mark.installed("model")

BULK_ROWS = 6000  # More than a COMMIT merges.


@pytest.fixture
def model(sql, monkeypatch):
    force_path(monkeypatch, "process")
    sql.execute("SET synchronous_commit = off")
    make_table(sql)
    return make_model(sql)


def insert_in_transaction(sql, first, row_count=BULK_ROWS):
    with sql.transaction():
        insert(sql, first, first + row_count - 1)


def drain_by_single_writes(sql, first_key=1_000_000):
    """Each COMMIT merges at least one batch of entries, so this bound holds on a machine of any speed."""
    for key in range(first_key, first_key + 100):
        insert(sql, key, key)
        if count(sql, stored(sql, "log")) == 0:
            return
    pytest.fail("100 writes did not empty the log")


def test_commit_leaves_bulk_write_to_later_writers(sql, model):
    insert_in_transaction(sql, 10_000)
    assert count(sql, stored(sql, "rows")) == 1000
    check(sql, model)
    drain_by_single_writes(sql)
    check(sql, model, "cells")
    assert sql.execute(f"SELECT last_value FROM {stored(sql, 'backlog')}").fetchone() == (0,)


def test_autocommit_statement_merges_its_own_rows(sql, model):
    insert(sql, 10_000, 10_000 + BULK_ROWS)
    assert model.status().pending == 0


def test_idle_bulk_writer_blocks_neither_writers_nor_refresh(dsn, sql, model):
    insert_in_transaction(sql, 10_000)
    with psycopg.connect(dsn) as idle_writer:
        insert(idle_writer, 50_000, 50_000 + BULK_ROWS)
        drain_by_single_writes(sql)
        maintain(sql)
        model.refresh()
    check(sql, model)


@pytest.mark.parametrize(
    "write",
    [
        "INSERT INTO t SELECT i, i % 97 / 97.0, i % 89 / 89.0, 'c0', 0 FROM generate_series(40000, 45999) i",
        "UPDATE t SET a = 1 - a, id = -id WHERE id BETWEEN 10000 AND 15999",
        "DELETE FROM t WHERE id BETWEEN 10000 AND 15999",
    ],
    ids=["insert", "update", "delete"],
)
def test_bulk_writers_merge_in_their_statements_when_nobody_else_does(sql, model, write):
    for first in (10_000, 20_000):
        insert_in_transaction(sql, first)
    with sql.transaction():
        sql.execute(write)
        assert count(sql, stored(sql, "log")) < 2 * BULK_ROWS
        check(sql, model)
    check(sql, model)
    maintain(sql)
    assert count(sql, stored(sql, "rows")) == count(sql, "t")
    sql.execute("ALTER TABLE t ALTER a SET STATISTICS 10; SELECT knn.maintain(0)")  # Compares each row with the index.
    assert sql.execute("SELECT knn.fold('m')").fetchone() == (0,)
    check(sql, model, "cells")


def set_backlog(sql):
    """Make the next bulk writer merge during its statements."""
    sql.execute(f"SELECT setval('{stored(sql, 'backlog')}', 2)")


def test_writes_made_by_a_trigger_merge_in_their_statements(sql, model):
    sql.execute("""
        CREATE TABLE inbox (LIKE t);
        CREATE FUNCTION copy_row() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO t SELECT NEW.*; RETURN NULL; END';
        CREATE TRIGGER copy_row AFTER INSERT ON inbox FOR EACH ROW EXECUTE FUNCTION copy_row()""")
    set_backlog(sql)
    with sql.transaction():
        insert(sql, 10_000, 10_000 + BULK_ROWS, "inbox")
        assert count(sql, stored(sql, "log")) < BULK_ROWS / 2
    maintain(sql)
    assert count(sql, stored(sql, "rows")) == count(sql, "t")
    check(sql, model, "cells")


def test_merge_inside_a_later_before_trigger_loses_no_entry(sql, model):
    sql.execute("""
        CREATE FUNCTION insert_rows() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO t SELECT i, 9, 9 FROM generate_series(2000, 2200) i; RETURN OLD; END';
        CREATE TRIGGER zzzzz_last BEFORE DELETE ON t FOR EACH ROW EXECUTE FUNCTION insert_rows()""")
    set_backlog(sql)
    sql.execute("DELETE FROM t WHERE id = 1")
    maintain(sql)
    assert count(sql, stored(sql, "rows")) == count(sql, "t")


def test_failed_merge_is_not_retried_before_the_next_interval(dsn, sql):
    make_partitioned(sql)
    make_model(sql)
    set_backlog(sql)
    with psycopg.connect(dsn) as lock_holder, sql.transaction():
        lock_holder.execute("LOCK low")
        insert(sql, 2000, 4999, "high")
        deleted = sql.execute("SELECT pg_stat_get_xact_tuples_deleted(%s::regclass)", [stored(sql, "log")]).fetchone()
    assert 0 < deleted[0] < 3000  # Each attempt deletes up to 256 entries, and is rolled back.
    assert count(sql, "t") == 4000


def test_writer_that_empties_the_log_ends_merging_in_statements(sql, model):
    set_backlog(sql)
    for first in range(10_000, 20_000, 100):
        insert_in_transaction(sql, first, 50)
        if sql.execute(f"SELECT last_value FROM {stored(sql, 'backlog')}").fetchone() == (0,):
            return
    pytest.fail("the backlog did not return to 0")


def test_quota_bounds_reconciliation(sql, model):
    insert(sql, 10_000, 10_000 + BULK_ROWS)
    sql.execute("VACUUM FULL t")
    assert sql.execute(f"SELECT * FROM {stored(sql, 'upkeep')}('-infinity', 150)").fetchone() == (0, False)
    check(sql, model, "scan")


def test_autocommit_statement_reconciles_a_table_that_it_refills(sql, model):
    sql.execute("TRUNCATE t")
    insert(sql, 1, BULK_ROWS)
    check(sql, model, "cells")


@pytest.mark.parametrize("create_table", [make_table, make_partitioned])
def test_bulk_delete_logs_every_key(sql, monkeypatch, create_table):
    force_path(monkeypatch, "process")
    create_table(sql)
    model = make_model(sql)
    check(sql, model, "cells")
    with sql.transaction():
        sql.execute("DELETE FROM t WHERE id % 5 > 0")
        assert count(sql, f"(SELECT DISTINCT key FROM {stored(sql, 'log')} WHERE key % 5 > 0) keys") == 800
        check(sql, model)
    maintain(sql)
    assert count(sql, stored(sql, "rows")) == 200


@pytest.mark.parametrize(
    "change", ["ALTER TABLE t RENAME id TO z", "ALTER TABLE t ALTER id TYPE int", "ALTER TABLE t RENAME TO u"]
)
def test_delete_succeeds_after_schema_change_that_follows_bulk_delete(sql, model, change):
    with sql.transaction():
        sql.execute(f"DELETE FROM t WHERE tenant = 0; {change}")
        table = "u" if change.endswith("TO u") else "t"
        assert sql.execute(f"DELETE FROM {table} WHERE tenant = 1").rowcount == 250


def test_forged_bulk_delete_setting_logs_no_key_of_another_table(dsn, sql, model):
    store_id = sql.execute("SELECT id FROM knn._recipes").fetchone()[0]
    with new_role(sql) as role, connect(dsn, options=f"-c role={role} -c knn.bulk_delete_{store_id}=on") as stranger:
        stranger.execute(f"""
            CREATE TABLE other AS SELECT i::bigint AS id FROM generate_series(1, 100) i;
            CREATE TRIGGER forged BEFORE DELETE ON other FOR EACH ROW EXECUTE FUNCTION knn_store.{store_id}_record();
            DELETE FROM other""")
    assert count(sql, stored(sql, "log")) == 0
    plant(sql, 5000)
    check(sql, model, "cells")


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_load_merges_its_rows_after_commit(sql, model, mode):
    keys = range(10_000, 10_000 + BULK_ROWS)
    frame = pd.DataFrame({"id": keys, "a": [key % 97 / 97 for key in keys], "b": 0.5, "label": "c0", "tenant": 0})
    knn_pg.connect(sql).load(frame, "t", key="id", **{mode: True})
    assert model.status().pending == 0
    check(sql, model, "cells")
