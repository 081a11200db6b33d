"""Whole-table jobs on real worker processes."""

import os
import signal

import psycopg
import pytest
from distributed import Client, LocalCluster
from shop import FEATURES, stock

import knn_pg
from knn_pg._batch.batch import Batch
from knn_pg._jobs.destination import Destination

pytestmark = pytest.mark.installed


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def model(sql, db):
    stock(sql, 600)
    return db.create_model("m", "items", FEATURES, "kind", weights="distance")


def rows(sql, table):
    return sql.execute(f"SELECT * FROM {table} ORDER BY 1, 2, 3").fetchall()


def after_first_chunk(monkeypatch, action):
    """When the first of several is written."""
    write, actions = Destination.write, [action]

    def interrupted(*arguments):
        yield from write(*arguments)
        while actions:
            actions.pop()()

    monkeypatch.setattr(Destination, "write", interrupted)
    monkeypatch.setattr(Batch, "comfortable", lambda *_: 200)


@pytest.mark.parametrize(
    ("table", "options"),
    [("items", {}), ("others", {"key": "name", "filter": {"size": {"lt": 4}}}), ("nothing", {"key": "id"})],
)
def test_the_result_equals_the_local_one(client, sql, model, table, options):
    sql.execute(
        "CREATE VIEW others AS SELECT nullif(kind || '''%\\' || id / 3, 'tea''%\\7') AS name, price + 1 AS price,"
        " nullif(size, 2) AS size FROM items; CREATE TABLE nothing (LIKE items)"
    )
    local = model.predict_table(table, into="here", **options)
    spread = model.predict_table(table, into="there", client=client, **options)
    assert (spread.rows, spread.skipped) == (local.rows, local.skipped)
    assert rows(sql, "there") == rows(sql, "here")


def test_every_job_gives_the_local_result(client, sql, db):
    stock(sql, 600)
    sql.execute("UPDATE items SET price = CASE WHEN id % 30 > 0 THEN price::int / 9 END; CREATE VIEW v AS TABLE items")
    model, options = db.create_model("m", "v", FEATURES, key=["kind", "id"], same="kind"), {"filter": {"id": {"gt": 9}}}
    for run in (model.neighbors_table, model.duplicates_table, model.outliers_table, model.impute_table):
        local, spread = run("here", replace=True, **options), run("there", replace=True, client=client, **options)
        assert (spread.rows, spread.skipped) == (local.rows, local.skipped) and local.rows
        assert sorted(sql.execute("TABLE there"), key=str) == sorted(sql.execute("TABLE here"), key=str)


def test_no_worker_holds_the_whole_model(client, model, monkeypatch):
    def rows_held(dask_worker):
        return sum(each.rows.size for each in dask_worker.data.values() if type(each).__name__ == "GroupedIndex")

    held = []
    after_first_chunk(monkeypatch, lambda: held.extend(client.run(rows_held).values()))
    model.predict_table("items", into="there", client=client)
    assert max(held) < 600 <= sum(held)


def test_a_job_sees_the_callers_transaction_and_policies(client, dsn, sql, model, guest):
    sql.execute(f"GRANT SELECT ON items TO {guest}; GRANT CREATE ON SCHEMA public TO {guest}")
    sql.execute("ALTER TABLE items ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON items USING (size = 1)")
    with psycopg.connect(dsn) as connection:
        connection.execute(f"UPDATE items SET size = 1 WHERE id < 3; SET LOCAL ROLE {guest}")
        own = knn_pg.connect(connection).model("m")
        assert own.predict_table("items", into="there", client=client).rows == 87
        own.predict_table("items", into="here")
        assert rows(connection, "there") == rows(connection, "here")


def test_workers_see_one_state_while_the_table_is_written(client, sql, model, monkeypatch):
    model.predict_table("items", into="before")
    writes = "UPDATE items SET kind = 'changed' WHERE id % 2 = 0; DELETE FROM items WHERE id > 550"
    with monkeypatch.context() as patch:
        after_first_chunk(patch, lambda: sql.execute(writes))
        model.predict_table("items", into="during", client=client)
    model.predict_table("items", into="after", client=client)
    model.predict_table("items", into="here")
    assert rows(sql, "during") == rows(sql, "before") != rows(sql, "after") == rows(sql, "here")


def test_what_is_no_client_is_refused(model):
    with pytest.raises(knn_pg.InvalidInput, match="Dask client"):
        model.predict_table("items", into="guesses", client="scheduler")


def test_a_killed_worker_costs_no_row(client, sql, model, monkeypatch):
    model.predict_table("items", into="here")
    worker = min(client.run(os.getpid).values())
    after_first_chunk(monkeypatch, lambda: os.kill(worker, signal.SIGKILL))
    model.predict_table("items", into="there", client=client)
    assert rows(sql, "there") == rows(sql, "here")


def test_a_lost_cluster_writes_nothing(client, sql, model, monkeypatch):
    model.predict_table("items", into="guesses", k=1)
    before = rows(sql, "guesses")
    with Client(client.scheduler.address, set_as_default=False) as lost:
        after_first_chunk(monkeypatch, lost.close)
        monkeypatch.setattr("knn_pg._jobs.distributed._RETRY_DELAYS", [0])
        with pytest.raises(knn_pg.ServerError, match="nothing was written"):
            model.predict_table("items", into="guesses", replace=True, client=lost)
    assert rows(sql, "guesses") == before


def open_cluster(worker_count):
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "processes": False}
    return LocalCluster(n_workers=worker_count, protocol="tcp", **options)


def test_job_continues_after_a_worker_retires(sql, model, monkeypatch):
    model.predict_table("items", into="expected")
    monkeypatch.setattr("knn_pg._jobs.distributed._RETRY_DELAYS", [])
    with open_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        after_first_chunk(monkeypatch, lambda: client.retire_workers([min(client.nthreads())]))
        model.predict_table("items", into="actual", client=client)
        assert len(client.nthreads()) == 1
    assert rows(sql, "actual") == rows(sql, "expected")


def test_job_continues_if_a_worker_retires_before_its_task_is_submitted(sql, model, monkeypatch):
    model.predict_table("items", into="expected")
    with open_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        submit = client.submit

        def retire_and_submit(*arguments, **options):
            if len(client.nthreads()) == 2:
                client.retire_workers(options["workers"])
            return submit(*arguments, **options)

        monkeypatch.setattr(client, "submit", retire_and_submit)
        model.predict_table("items", into="actual", client=client)
    assert rows(sql, "actual") == rows(sql, "expected")


def test_job_scales_up_an_adaptive_cluster_without_workers(sql, model, monkeypatch):
    model.predict_table("items", into="expected")
    with open_cluster(0) as cluster, Client(cluster, set_as_default=False) as client:
        cluster.adapt(minimum=0, maximum=2, interval="50ms")
        after_first_chunk(monkeypatch, lambda: None)
        model.predict_table("items", into="actual", client=client)
    assert rows(sql, "actual") == rows(sql, "expected")
