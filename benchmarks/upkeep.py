"""What models cost the application's writes, and what it costs to keep them well."""

import time
from statistics import fmean

import numpy as np
import psycopg

from benchmarks import data
from benchmarks.harness import as_json, check, distances_of, each, once, report, spelled, state

_ROUNDS, _INSERTS = 6, 955  # Many times the period of a writer's share, in turns, since the disk's speed drifts.


def run(bench):
    random = np.random.default_rng(0)
    mixing = random.standard_normal((60, 1536))
    shapes = {
        "16 numbers": (
            {f"x{j}": "float8" for j in range(16)},
            lambda n: data.clustered(n, seed=int(random.integers(1e6)))[0].tolist(),
        ),
        "2 numbers and 2 categories": (
            {"a": "float8", "b": "float8", "c": "text", "d": "text"},
            lambda n: [
                [*random.random(2).tolist(), f"c{random.integers(9)}", f"d{random.integers(200)}"] for _ in range(n)
            ],
        ),
        "1,536 dimensions": (
            {"v": "vector(1536)"},
            lambda n: [[each] for each in as_json((random.standard_normal((n, 60)) @ mixing).round(4))],
        ),
    }
    for name, (columns, make) in shapes.items():
        inserts(bench, name, columns, make)
    split = data.table("clustered")
    model = bench.db.create_model("m", "t", bench.load("t", split.x))
    reconciling(bench, model)
    behind_an_idle_transaction(bench, model, split)


def inserts(bench, name, columns, make):
    sql, tables = bench.sql, {"bare": 0, "one": 1, "ten": 10}
    names, rows = ", ".join(columns), make(5000 if "v" in columns else 50_000)
    for table, models in tables.items():
        definition = ", ".join(f"{column} {type}" for column, type in columns.items())
        sql.execute(f"CREATE TABLE {table} (id serial PRIMARY KEY, {definition})")
        with sql.cursor().copy(f"COPY {table} ({names}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
        for n in range(models):
            bench.db.create_model(f"{table}{n}", table, list(columns))
    for commit in ("on", "off"):
        sql.execute(f"CHECKPOINT; SET synchronous_commit = {commit}")
        times = {table: [] for table in tables}
        for _ in range(_ROUNDS):
            rows = make(_INSERTS)
            for table, spent in times.items():
                statement = f"INSERT INTO {table} ({names}) VALUES ({', '.join(['%s'] * len(columns))})"
                for row in rows:
                    started = time.perf_counter()
                    sql.execute(statement, row)
                    spent.append(time.perf_counter() - started)
        job = f"one insert, {name}, synchronous_commit {commit}"
        report(job, fmean(times["one"]), "no model", fmean(times["bare"]), 0.7 if commit == "on" else None)
        for table, most in (("one", 1e-3), ("ten", 2e-3)):
            grown = max(np.percentile(times[table], 99) - np.percentile(times["bare"], 99), 0)
            figure = f"{spelled(grown)} (slowest: {spelled(max(times[table]))})"
            state(f"{job}: p99 grows, with {table}", figure, spelled(most), grown <= most)
    sql.execute("RESET synchronous_commit")
    for model in (bench.db.model("one0"), bench.db.model("ten9")):
        state(f"{name}: left in the log of {model.name}", model.status().pending)
        assert [each.distance for each in model.neighbors(rows[-1], k=1)] == [0]
    for model in bench.db.models():
        bench.db.model(model).drop()
    sql.execute("DROP TABLE bare, one, ten")


def reconciling(bench, model):
    refreshing = once(model.refresh)[0]
    bench.sql.execute("VACUUM (FULL, ANALYZE) t")
    assert model.status().search == "scan"
    seconds, done = once(bench.db.maintain)
    assert (done, model.status().search) == (True, "cells")
    report("reconcile 1M unchanged rows", seconds, "a refresh", refreshing, 2)


def behind_an_idle_transaction(bench, model, split):
    sql, asked, names = bench.sql, as_json(split.queries[:300]), ", ".join(model.features)
    usual = each(bench.ours("m"), asked)[0]
    insert = f"INSERT INTO t ({names}) VALUES ({', '.join(['%s'] * 16)})"
    new = data.clustered(50_300, seed=4)[0]
    with psycopg.connect(bench.dsn) as idle:
        idle.cursor().executemany(insert, new[50_000:].tolist())
        sql.execute("SET synchronous_commit = off")
        for row in new[:50_000].tolist():
            sql.execute(insert, row)
        sql.execute("RESET synchronous_commit")
        ours, found = each(bench.ours("m"), asked)
        idle.rollback()
    now = np.vstack([split.x, new[:50_000]])
    gaps = (np.linalg.norm((now - query) / split.x.std(axis=0), axis=1) for query in split.queries[:5])
    check(distances_of(found), np.array([np.sort(each)[:10] for each in gaps]))
    report("search behind an idle transaction and 50,000 writes", ours, "the same, fresh", usual, 1 / 3)
