"""The cost of sharing tied votes, beside release 0.2, in which only the smallest tied keys voted.

Each version has its own process and database. They take turns, so that drift in the machine's speed affects both.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from benchmarks.__main__ import scratch_database
from benchmarks.harness import report

RELEASE = "a7757b1"
ROOT = Path(__file__).parents[1]
TABLES = {
    "untied": """
        SELECT i AS id, random() AS a, random() AS b, random() AS c, random() AS d, random() AS y,
               'class ' || floor(3 * random()) AS label
        FROM generate_series(1, 100000) i""",
    # Half of the rows have plan a. Of those, the first tenth cost 10 and the rest 50.
    "tied": """
        SELECT i AS id, 'row ' || i AS name, (ARRAY['a', 'b'])[1 + i % 2] AS plan,
               CASE WHEN i <= 20000 THEN 10 ELSE 50 END::float8 AS y
        FROM generate_series(1, 200000) i""",
    "categories": """
        SELECT *, CASE WHEN random() < 0.2 + 0.5 * (a = 'a0')::int THEN 'yes' ELSE 'no' END AS label FROM (
            SELECT i AS id, 'a' || floor(3 * random()) AS a, 'b' || floor(4 * random()) AS b,
                   'c' || floor(5 * random()) AS c, 'd' || floor(6 * random()) AS d, 'e' || floor(7 * random()) AS e
            FROM generate_series(1, 100000) i) features""",
}


class Worker:
    def __init__(self, process):
        self._process = process

    def evaluate(self, expression):
        """Return the seconds that it took, and its value."""
        print(json.dumps(expression), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@contextmanager
def start_worker(server_dsn, source_directory):
    with scratch_database(server_dsn) as dsn:
        command = [sys.executable, "-P", Path(__file__).with_name("ties_worker.py"), dsn]
        environment = os.environ | {"PYTHONPATH": str(source_directory)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
            yield Worker(process)


def compare(workers, expressions):
    """Return each worker's median time, and its results. The first expression also warms up."""
    for worker in workers * 2:
        worker.evaluate(expressions[0])
    runs = [
        [worker.evaluate(each) for worker in workers[:: (-1) ** i]][:: (-1) ** i] for i, each in enumerate(expressions)
    ]
    times, results = ([[run[w][part] for run in runs] for w in range(len(workers))] for part in (0, 1))
    return list(map(statistics.median, times)), results


def run_everywhere(workers, *expressions):
    for worker in workers:
        for expression in expressions:
            worker.evaluate(expression)


def create_table(workers, name):
    statement = f"SELECT setseed(0); CREATE TABLE {name} AS {TABLES[name]}; ALTER TABLE {name} ADD PRIMARY KEY (id)"
    run_everywhere(workers, f"sql.execute({statement!r})", f"sql.execute('VACUUM ANALYZE {name}')")


def create_model(workers, arguments):
    run_everywhere(workers, f"(model := db.create_model('m', {arguments}, replace=True)).k")


def call_in_sql(function, query):
    return f"sql.execute(\"SELECT knn.{function}('m', %s)\", [{json.dumps(query)!r}]).fetchone()[0]"


def measure_untied(workers):
    create_table(workers, "untied")
    run_everywhere(workers, "len(X := np.random.default_rng(0).random((20000, 4)))")
    queries = np.random.default_rng(1).random((1000, 4)).tolist()
    for target, function in (("y", "regress"), ("label", "classify")):
        create_model(workers, f"'untied', list('abcd'), {target!r}")
        jobs = {
            f"knn.{function}": [call_in_sql(function, query) for query in queries],
            "predict 20,000": ["model.predict(X)"] * 30,
            "tune over 30 k": ["[each['score'] for each in model.tune(k=range(1, 31)).results]"] * 5,
        }
        for job, expressions in jobs.items():
            (ours, theirs), results = compare(workers, expressions)
            if job.startswith("tune"):
                np.testing.assert_allclose(*results, rtol=1e-3)
            else:  # A few float32 distances tie by chance.
                assert np.mean(np.array(results[0]) == np.array(results[1])) > 0.999
            report(f"no ties, {target}, {job}", ours, RELEASE, theirs, 1 / 1.05)


def measure_tied(workers):
    create_table(workers, "tied")
    run_everywhere(workers, "sql.execute('ALTER TABLE tied ALTER name SET NOT NULL, ADD UNIQUE (name)')")
    for options in ("key='id'", "key='name'", "adjust=True", "index=False"):
        create_model(workers, f"'tied', ['plan'], 'y', task='regression', {options}")
        (ours, theirs), (predictions, _) = compare(workers, [call_in_sql("regress", ["a"])] * 9)
        np.testing.assert_allclose(predictions, 46, atol=1.2)  # Three standard errors of the sample.
        report(f"100,000 tied rows, {options}, knn.regress", ours, RELEASE, theirs, 1 / 1.5)


def measure_categories(workers):
    create_table(workers, "categories")
    run_everywhere(workers, "len(X := sql.execute('SELECT a, b, c, d, e FROM categories LIMIT 50000').fetchall())")
    for features in ("abc", "abcde"):
        create_model(workers, f"'categories', list({features!r}), 'label'")
        run_everywhere(workers, f"len(queries := [row[:{len(features)}] for row in X])")
        count_hits = "SELECT avg((prediction = label)::int)::float8 FROM out JOIN categories ON id = key"
        jobs = {
            "predict 50,000": "np.mean((model.predict(queries) == 'yes') == [row[0] == 'a0' for row in queries])",
            "tune over 30 k": "model.tune(k=range(1, 31), scoring='accuracy').best_score",
            "predict_table": "model.predict_table('categories', into='out', replace=True)"
            f" and sql.execute({count_hits!r}).fetchone()[0]",
        }
        for job, expression in jobs.items():
            (ours, theirs), (scores, _) = compare(workers, [expression] * 3)
            assert scores[0] > (0.99 if job.startswith("predict ") else 0.76), scores  # The best accuracy is 0.767.
            report(f"{len(features)} categories, {job}", ours, RELEASE, theirs)


PARTS = {"untied": measure_untied, "tied": measure_tied, "categories": measure_categories}


def run(bench, *parts):
    with ExitStack() as stack:
        release = stack.enter_context(tempfile.TemporaryDirectory())
        archive = subprocess.check_output(["git", "archive", RELEASE, "knn_pg", "sql"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        workers = [stack.enter_context(start_worker(bench.dsn, directory)) for directory in (ROOT, release)]
        for part in parts or PARTS:
            PARTS[part](workers)
