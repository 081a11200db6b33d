"""Refresh, maintenance and vacuum take no lock that a replica must replay against its readers."""

import numpy as np
import psycopg
import pytest
from answers import fill
from servers import catch_up, connect
from upkeep import check, count, insert, maintain, make_model, make_table, stored

import knn_pg

# As pg_dump does.
LOCK_ALL_TABLES = """
    SELECT format('LOCK %s IN ACCESS SHARE MODE', string_agg(oid::regclass::text, ', ')) FROM pg_class
    WHERE relkind = 'r' AND relpersistence = 'p' AND relnamespace::regnamespace::text ~ '^(public|knn)'"""


def create_tabular_model(sql, **options):
    make_table(sql, 3000)
    return make_model(sql, **options)


def create_hnsw_model(sql):
    sql.execute("CREATE EXTENSION IF NOT EXISTS vector")
    random = np.random.default_rng(0)
    vectors = (random.normal(size=(2200, 6)) @ random.normal(size=(6, 64))).astype(np.float32)
    fill(sql, "t", "id int PRIMARY KEY, v vector(64)", enumerate(vectors))
    return knn_pg.connect(sql).create_model("m", "t", ["v"], search_recall=0.9)


@pytest.mark.parametrize(
    ("create_model", "expected_search"),
    [
        (create_tabular_model, "cells"),
        (lambda sql: create_tabular_model(sql, index=False), "scan"),
        (create_hnsw_model, "hnsw"),
    ],
    ids=["cells", "no index", "hnsw"],
)
def test_replica_replays_routine_work_beside_open_reader(private_server, replica, create_model, expected_search):
    with connect(private_server.dsn) as sql, connect(replica.dsn) as admin, psycopg.connect(replica.dsn) as reader:
        admin.execute("ALTER SYSTEM SET max_standby_streaming_delay = 0")  # A conflict ends the reader at once.
        admin.execute("SELECT pg_reload_conf()")
        model = create_model(sql)
        catch_up(replica, private_server)
        reader.execute(reader.execute(LOCK_ALL_TABLES).fetchone()[0])
        changes = [
            model.refresh,
            model.refresh,
            lambda: sql.execute("DELETE FROM t WHERE id > 2100; SELECT knn.maintain()"),
            lambda: sql.execute("SELECT knn.refresh('m')"),
            lambda: sql.execute(f"VACUUM {', '.join(list_store_tables(sql))}"),
        ]
        for change in changes:
            reader.execute("SELECT FROM knn.similar('m', 1)")
            change()
            catch_up(replica, private_server)
        assert count(reader, "knn.similar('m', 1, 3)") == 3
        assert (model.status().search, model.status().problem) == (expected_search, None)


def list_store_tables(sql):
    tables = (
        "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND relnamespace::regnamespace::text ~ '^knn'"
    )
    return [name for (name,) in sql.execute(tables)]


def test_vacuum_truncation_is_disabled_on_every_table(sql):
    create_tabular_model(sql)
    truncatable = """
        SELECT c.oid::regclass::text FROM pg_class t JOIN pg_class c ON c.oid IN (t.oid, t.reltoastrelid)
        WHERE t.oid = ANY (%s::regclass[]) AND 'vacuum_truncate=false' <> ALL (coalesce(c.reloptions, '{}'))"""
    assert len(list_store_tables(sql)) > 5
    assert sql.execute(truncatable, [list_store_tables(sql)]).fetchall() == []


def test_repeated_refreshes_reuse_space(private_server):
    with connect(private_server.dsn) as sql:
        model = create_tabular_model(sql)
        sizes = []
        for _ in range(6):
            model.refresh()
            sizes.append(sql.execute(f"SELECT pg_relation_size('{stored(sql, 'rows')}')").fetchone()[0])
        assert max(sizes) <= 1.2 * sizes[0]
        assert count(sql, stored(sql, "rows_a")) + count(sql, stored(sql, "rows_b")) == 3000
        insert(sql, 5000, 5100)
        maintain(sql)
        check(sql, model, "cells")


def test_recall_is_not_measured_on_graph_with_dead_entries(sql):
    model = create_hnsw_model(sql)
    with sql.transaction():  # No VACUUM can run between these.
        model.refresh()
        sql.execute("UPDATE t SET v = v + array_fill(0.01, '{64}')::vector")
        model.refresh()
    status = model.status()
    assert (status.search, status.measured_recall) == ("cells", 1)
    assert "Refresh" in status.problem


def test_maintain_is_not_done_while_a_lock_blocks_the_hnsw_build(dsn, sql):
    model = create_hnsw_model(sql)
    with psycopg.connect(dsn) as vacuum:
        vacuum.execute(f"LOCK {stored(sql, 'rows_b')} IN SHARE UPDATE EXCLUSIVE MODE")  # As autovacuum does.
        sql.execute("SELECT knn._rebuild(m, m.recipe, knn._fit_of(m), 1) FROM knn._model('m') m")
        assert sql.execute("SELECT knn.maintain(60)").fetchone() == (False,)
    maintain(sql)
    assert model.status().search == "hnsw"
