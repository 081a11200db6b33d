"""Every operation through every interface, on awkward tables, beside what a user would do instead.

For one question that is a pgvector scan of encoded vectors; for many, the quickest in-memory library;
for the rest, reading the table with pandas and going on with scikit-learn.
"""

import asyncio
import json
import math
import shutil
import subprocess
import uuid
from typing import NamedTuple

import numpy as np
import pandas
import psycopg
import pyarrow as pa
import sqlalchemy
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsRegressor

import knn_pg
from benchmarks import peers
from benchmarks.files import shell
from benchmarks.harness import OPERATORS, as_json, check, distances_of, each, once, repeated, report

QUERIES = 2000


class Case(NamedTuple):
    name: str
    make: object
    rows: int = 200_000
    key: str = "integer"
    k: int = 10
    metric: str = "euclidean"


def smooth(random, n, dims=6):
    return {f"x{j}": random.standard_normal(n) for j in range(dims)}


def orders(random, n):
    return {
        "city": np.array([f"city {i}" for i in random.zipf(1.5, n) % 25], object),
        "paid": random.random(n) < 0.8,
        "day": np.datetime64("2020-01-01") + random.integers(1500, size=n),
        "amount": random.gamma(2, 50, n),
    }


def duplicates(random, n):
    return {f"x{j}": random.integers(3, size=n) for j in range(4)}


def heavy_tails(random, n):
    return {f"x{j}": random.standard_t(1.5, n) for j in range(6)}


def hundred_columns(random, n):
    x = random.standard_normal((n, 8)) @ random.standard_normal((8, 100)) + 0.3 * random.standard_normal((n, 100))
    return {f"x{j}": x[:, j] for j in range(100)}


CASES = [
    Case("1,000 rows", smooth, rows=1000),
    Case("categories and dates, UUID keys", orders, rows=50_000, key="uuid"),
    Case("text keys, k=1", smooth, key="text", k=1),
    Case("k=1,000", smooth, k=1000),
    Case("many duplicates", duplicates),
    Case("heavy tails", heavy_tails),
    Case("100 columns", hundred_columns, rows=50_000),
    *(Case(metric, smooth, metric=metric) for metric in ("manhattan", "cosine", "chebyshev", "minkowski")),
]
KEYS = {
    "integer": np.arange,
    "text": lambda n: [f"sku-{i * 7919 % 1_000_003}" for i in range(n)],
    "uuid": lambda n: pa.array([uuid.uuid5(uuid.NAMESPACE_OID, str(i)).bytes for i in range(n)], pa.uuid()),
}


def run(bench):
    for case in CASES:
        random = np.random.default_rng(len(case.name))
        columns = case.make(random, case.rows + QUERIES)
        queries = pa.table({name: values[case.rows :] for name, values in columns.items()})
        rows = {name: values[: case.rows] for name, values in columns.items()}
        y = random.standard_normal(case.rows)
        table = pa.table({"id": KEYS[case.key](case.rows), **rows, "up": y > 0, "y": y})
        bench.sql.execute("DROP TABLE IF EXISTS t, asked, plain")
        bench.db.load(table, "t", key="id")
        bench.db.load(queries, "asked")
        bench.sql.execute("VACUUM ANALYZE t")
        options = {"k": case.k, "metric": case.metric, "p": 3 if case.metric == "minkowski" else None}
        creating, model = once(
            lambda rows=rows, options=options: bench.db.create_model("m", "t", list(rows), "y", **options)
        )
        x, encoded = model.transform(table), model.transform(queries)
        bench.load_vectors("plain", x, y=table["y"])
        one_question(bench, case, model, queries, encoded)
        for _ in range(12):  # Small jobs load the kernels only once they have cost as much.
            model.kneighbors(queries)
        ours, (distances, _) = repeated(lambda model=model, queries=queries: model.kneighbors(queries))
        report(f"{case.name}: kneighbors", ours, *peers.fastest(x, encoded, distances, case.metric, case.k), 1)
        if case in CASES[:2]:
            other_interfaces(bench, case, model, table, queries, encoded)
            whole_jobs(bench, case, model, creating, queries, x, encoded)
        model.drop()


def one_question(bench, case, model, queries, encoded):
    # pgvector lacks the other metrics, so they stand beside its Euclidean scan.
    scan = f"SELECT id, v {OPERATORS.get(case.metric, '<->')} %s::vector FROM plain ORDER BY 2 LIMIT {case.k}"
    asked = [json.dumps(row, default=str) for row in queries[:200].to_pylist()]
    ours, found = each(
        lambda q: bench.sql.execute("SELECT key, distance FROM knn.neighbors('m', %s)", (q,)).fetchall(), asked, 0.7
    )
    theirs, true = each(lambda q: bench.sql.execute(scan, (q,)).fetchall(), as_json(encoded[:200]), 0.7)
    check(distances_of(found), distances_of(true) if case.metric in OPERATORS else model.kneighbors(queries[:200])[0])
    report(f"{case.name}: knn.neighbors", ours, "pgvector scan", theirs, 1)


def other_interfaces(bench, case, model, table, queries, encoded):
    rows, keys, vectors = queries[:200].to_pylist(), table["id"][:200].to_pylist(), as_json(encoded[:200])
    mean = "SELECT avg(y) FROM (SELECT y FROM plain ORDER BY v <-> %s::vector LIMIT 10) nearest"
    scan, means = each(lambda q: bench.sql.execute(mean, (q,)).fetchone()[0], vectors, 0.7)
    loop = asyncio.new_event_loop()
    awaited = loop.run_until_complete(knn_pg.aio.connect(bench.dsn))
    remote = loop.run_until_complete(awaited.model("m"))
    regress = "SELECT knn.regress('m', %s)"
    assert math.isclose(
        bench.sql.execute(regress, (json.dumps(rows[0], default=str),)).fetchone()[0], means[0], abs_tol=1e-9
    )
    classifier = bench.db.create_model("c", "t", model.features, "up", k=case.k)
    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(bench.dsn)).connect()

    def in_sql(statement):
        return lambda row: bench.sql.execute(statement, (json.dumps(row, default=str),)).fetchall()

    jobs = {
        "knn.classify": (in_sql("SELECT knn.classify('c', %s)"), rows),
        "knn.probabilities": (in_sql("SELECT * FROM knn.probabilities('c', %s)"), rows),
        "predict_proba, one row": (lambda row: classifier.predict_proba([row]), rows),
        "select_similar": (lambda key: engine.execute(model.select_similar(key)).all(), keys),
        "knn.regress": (in_sql(regress), rows),
        "knn.similar": (
            lambda key: bench.sql.execute("SELECT * FROM knn.similar('m', %s)", (str(key),)).fetchall(),
            keys,
        ),
        "neighbors": (model.neighbors, rows),
        "similar, with columns": (lambda key: model.similar(key, columns=["y"]), keys),
        "predict, one row": (lambda row: model.predict([row]), rows),
        "explain": (model.explain, rows),
        "await similar": (lambda key: loop.run_until_complete(remote.similar(key)), keys),
        "await predict, one row": (lambda row: loop.run_until_complete(remote.predict([row])), rows),
    }
    for job, (ask, asked) in jobs.items():
        report(f"{case.name}: {job}", each(ask, asked, 0.5)[0], "pgvector scan", scan, 1)
    loop.run_until_complete(awaited.close())
    loop.close()
    engine.close()
    classifier.drop()
    if psql := shutil.which("psql"):
        command = [psql, bench.dsn, "-c", mean % f"'{vectors[0]}'"]
        theirs = repeated(lambda: subprocess.run(command, check=True, capture_output=True))[0]
        ours = repeated(lambda: shell("similar", "m", str(keys[0]), "--dsn", bench.dsn))[0]
        report(f"{case.name}: knn-pg similar", ours, "psql with that scan", theirs, 1)


def whole_jobs(bench, case, model, creating, queries, x, encoded):
    reading, frame = repeated(lambda: pandas.DataFrame(bench.sql.execute("SELECT * FROM t").fetchall()))
    y, peer = frame.iloc[:, -1].to_numpy(), KNeighborsRegressor(case.k, n_jobs=-1)
    fitting = repeated(lambda: peer.fit(x, y))[0]
    predicting = repeated(lambda: peer.predict(encoded))[0]
    grid = GridSearchCV(peer, {"n_neighbors": [1, 5, 15]}, scoring="neg_mean_absolute_error", refit=False)
    jobs = {
        "predict": (lambda: model.predict(queries), predicting),
        "predict_interval": (lambda: model.predict_interval(queries), predicting),
        "predict_table": (lambda: model.predict_table("asked", "out", replace=True), reading + fitting + predicting),
        "evaluate": (model.evaluate, reading + once(lambda: cross_val_score(peer, x, y))[0]),
        "tune, 3 k": (lambda: model.tune([1, 5, 15]), reading + (once(lambda: grid.fit(x, y))[0])),
        "status": (model.status, reading + repeated(frame.describe)[0]),
    }
    for job, (work, theirs) in jobs.items():
        report(f"{case.name}: {job}", repeated(work)[0], "pandas and scikit-learn", theirs, 1)
    building = bench.build_hnsw("plain")
    report(f"{case.name}: create_model", creating, "building HNSW", building, 1)
    report(f"{case.name}: refresh", once(model.refresh)[0], "building HNSW", building, 1)
