"""Writers, searchers, refreshes and kills, all at once. KNN_PG_STRESS_WRITES=100000 makes it a long run."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
from servers import kill
from support import force_path
from upkeep import batched, check, count, expected, make_model, make_table, searched, stored

import knn_pg
from knn_pg.errors import ServerError

WRITES = int(os.environ.get("KNN_PG_STRESS_WRITES", "3000"))
LEVELS = ["READ COMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]
ROUNDS = 2  # The server is killed after each.
KEYS = 1500  # For each writer. No two share a row, so any conflict between them is our doing.


def connect(dsn, name):
    return psycopg.connect(dsn, autocommit=True, application_name=name)


def write(dsn, lane, seed):
    rng, done = random.Random(seed), 0
    with connect(dsn, "writer") as sql:
        while done < WRITES / ROUNDS / len(LEVELS):
            sql.execute(f"BEGIN ISOLATION LEVEL {LEVELS[lane]}")
            for _ in range(rng.choice([1, 1, 2, 5, 20])):
                undone = rng.random() < 0.05
                with sql.transaction(force_rollback=undone):
                    write_one(sql, rng, lane * KEYS + rng.randrange(KEYS))
                done += 1
            sql.execute("ROLLBACK" if rng.random() < 0.05 else "COMMIT")


def write_one(sql, rng, key):
    if rng.random() < 0.2:
        sql.execute("DELETE FROM t WHERE id = %s", [key])
    else:
        sql.execute(
            "INSERT INTO t VALUES (%s, %s, %s) ON CONFLICT (id) DO UPDATE SET a = excluded.a, b = excluded.b",
            [key, rng.random(), None if rng.random() < 0.02 else rng.random()],
        )


def search(dsn, seed, stop):
    """Returns how many answers it checked."""
    rng, checked = random.Random(seed), 0
    with connect(dsn, "searcher") as sql:
        model = knn_pg.connect(sql).model("m")
        while not stop.wait(0.02):
            queries = [[rng.random(), rng.random()] for _ in range(4)]
            sql.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
            right = expected(sql, queries)
            assert searched(sql, queries) == right
            assert batched(model, queries) == right
            sql.execute("COMMIT")
            checked += len(queries)
    return checked


def refresh(dsn, seed, stop):
    rng = random.Random(seed)
    while not stop.wait(rng.random()):
        try:
            with connect(dsn, rng.choice(["refresher", "doomed"])) as sql:
                knn_pg.connect(sql).model("m").refresh()
        except ServerError as error:
            if not isinstance(error.__cause__, psycopg.OperationalError) or not sql.closed:
                raise


def create_and_drop(dsn, seed, stop):
    rng = random.Random(seed)
    with connect(dsn, "creator") as sql:
        while not stop.wait(rng.random()):
            make_model(sql, "passing", features=["a"])
            knn_pg.connect(sql).model("m").refresh()
            make_model(sql, "passing", replace=True).drop()


def kill_clients(dsn, seed, stop):
    """Each time, a writer in the middle of a fold, and any refresh that is doomed."""
    rng = random.Random(seed)
    with connect(dsn, "killer") as sql:
        while not stop.wait(rng.random() / 2):
            with connect(dsn, "doomed") as doomed:
                doomed.execute("BEGIN; INSERT INTO t SELECT -i, random(), random() FROM generate_series(1, 100) i")
                sql.execute(
                    "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE pid = %s"
                    " OR application_name = 'doomed' AND xact_start IS NOT NULL",
                    [doomed.info.backend_pid],
                )
                doomed.close()


def run_round(dsn, seed):
    stop = threading.Event()
    with ThreadPoolExecutor(len(LEVELS) + 4) as pool:
        others = [pool.submit(each, dsn, seed, stop) for each in (search, refresh, create_and_drop, kill_clients)]
        try:
            for writer in [pool.submit(write, dsn, lane, 10 * seed + lane) for lane in range(len(LEVELS))]:
                writer.result()
        finally:
            stop.set()
        checked, *_ = [each.result() for each in others]
    assert checked > 0


def test_no_write_fails_and_every_answer_is_right(private_server, monkeypatch):
    force_path(monkeypatch, "process")
    with connect(private_server.dsn, "setup") as sql:
        make_table(sql, 3000)
        check(sql, make_model(sql), "cells")
    for seed in range(ROUNDS):
        run_round(private_server.dsn, seed)
        unfinished = connect(private_server.dsn, "unfinished")
        unfinished.execute("BEGIN; UPDATE t SET a = 1 - a")
        kill(private_server)
        unfinished.close()
        with connect(private_server.start(), "recovered") as sql:
            model = knn_pg.connect(sql).model("m")
            check(sql, model, "cells")
            sql.execute("UPDATE t SET b = 1 - b")
            check(sql, model, "cells")
            assert count(sql, stored(sql, "log")) == 0
            assert count(sql, stored(sql, "rows")) == count(sql, "t WHERE b IS NOT NULL")
