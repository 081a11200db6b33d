"""Timing, reporting, and the plain pgvector tables that knn_pg is compared with."""

import json
import statistics
import subprocess
import sys
import time
from contextlib import AbstractContextManager

import numpy as np
import psycopg
import pyarrow as pa

import knn_pg

OPERATORS = {"euclidean": "<->", "manhattan": "<+>", "cosine": "<=>"}


class Bench(AbstractContextManager):
    def __init__(self, dsn):
        self.dsn, self.db, self.sql = dsn, knn_pg.connect(dsn), psycopg.connect(dsn, autocommit=True)
        self.sql.execute("CREATE EXTENSION IF NOT EXISTS vector")

    def __exit__(self, *_):
        self.db.close()
        self.sql.close()

    def load(self, table, x, **more):
        """The columns of x as x0, x1, ..., with keys from 1. Returns their names."""
        names = [f"x{j}" for j in range(x.shape[1])]
        self.load_columns(table, **dict(zip(names, x.T, strict=True)), **more)
        return names

    def load_vectors(self, table, x, **more):
        self.load_columns(table, v=pa.FixedSizeListArray.from_arrays(x.astype("f").ravel(), x.shape[1]), **more)

    def load_columns(self, table, **columns):
        self.sql.execute(f"DROP TABLE IF EXISTS {table}")  # With its indexes.
        self.db.load(pa.table(columns), table)
        self.sql.execute(f"VACUUM ANALYZE {table}")

    def ours(self, model, arguments=""):
        """Takes a query's JSON, and gives the ten nearest rows."""
        statement = f"SELECT key, distance FROM knn.neighbors('{model}', %s, k => 10{arguments})"
        return lambda query: self.sql.execute(statement, (query,)).fetchall()

    def pgvector(self, table, metric="euclidean", where="true", exact=True):
        distance = f"v {OPERATORS[metric]} %(q)s::vector"
        # Arithmetic keeps an index out of it.
        statement = (
            f"SELECT id, {f'({distance}) + 0' if exact else distance} FROM {table} WHERE {where} ORDER BY 2 LIMIT 10"
        )
        return lambda query: self.sql.execute(statement, {"q": query}).fetchall()

    def build_hnsw(self, table, metric="euclidean"):
        """Returns the seconds that it took, with all the memory and cores that it can use."""
        operators = {"euclidean": "l2", "manhattan": "l1", "cosine": "cosine"}[metric]
        self.sql.execute("SET maintenance_work_mem = '2GB'")
        return once(
            lambda: self.sql.execute(f"CREATE INDEX {table}_hnsw ON {table} USING hnsw (v vector_{operators}_ops)")
        )[0]

    def in_new_process(self, code):
        """The seconds and the peak megabytes of a script that has `dsn`."""
        peak = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
        command = [sys.executable, "-c", f"dsn = {self.dsn!r}\n{code}\n{peak}"]
        seconds, done = once(lambda: subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True))
        return seconds, int(done.stdout.split()[-1]) / 1024


def once(work):
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def repeated(work, seconds=1.0, most=15):
    """The median time of some work, and its result. A slow first run counts; a quick one only warms up."""
    first, result = once(work)
    if first > 2 * seconds:
        return first, result
    times = [once(work)[0]]
    while len(times) < 3 or (sum(times) < seconds and len(times) < most):
        times.append(once(work)[0])
    return statistics.median(times), result


def each(ask, queries, seconds=1.5):
    """The median time of one query, and the answers to as many as there was time for."""
    for query in queries[-7:]:  # Plans settle after five runs.
        if once(lambda query=query: ask(query))[0] > seconds / 10:
            break
    times, answers, deadline = [], [], time.perf_counter() + seconds
    for query in queries:
        spent, answer = once(lambda query=query: ask(query))
        times.append(spent)
        answers.append(answer)
        if len(times) >= 5 and time.perf_counter() > deadline:
            break
    return statistics.median(times), answers


def as_json(rows):
    return [json.dumps(row) for row in rows.tolist()]


def distances_of(answers):
    return np.array([[row[1] for row in answer] for answer in answers])


def check(ours, theirs, tolerance=1e-4):
    """Distances, since peers break ties their own way. The tolerance is for their float32."""
    count = min(len(ours), len(theirs))
    np.testing.assert_allclose(ours[:count], theirs[:count], rtol=tolerance, atol=tolerance)


def recall(found, true):
    pairs = zip(found, true, strict=False)
    return statistics.fmean(sum(row[1] <= exact[-1] * (1 + 1e-5) for row in rows) / len(exact) for rows, exact in pairs)


def spelled(seconds):
    return (
        f"{seconds:.3g} s"
        if seconds >= 1
        else f"{seconds * 1000:.3g} ms"
        if seconds >= 1e-4
        else f"{seconds * 1e6:.3g} µs"
    )


def report(job, ours, peer, theirs, target=None):
    """The ratio is the peer's time over ours."""
    ratio = theirs / ours
    verdict = "" if target is None else f"{target:.3g}x" + " **missed**" * (ratio < target)
    print(f"| {job} | {spelled(ours)} | {peer} | {spelled(theirs)} | {ratio:.3g}x | {verdict} |", flush=True)
    return ratio


def state(job, figure, target="", met=True):
    print(f"| {job} | {figure} | | | | {target}{' **missed**' * (not met)} |", flush=True)
