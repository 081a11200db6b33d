"""What a model adds to a bulk write's COMMIT, and to a bulk DELETE."""

from statistics import median

import numpy as np

from benchmarks import data
from benchmarks.harness import as_json, check, distances_of, once, report, spelled, state

_TABLE_ROWS, _INSERTED_ROWS, _DELETED_ROWS, _ROUNDS = 300_000, 100_000, 20_000, 5


def run(bench):
    rows, queries = data.clustered(_TABLE_ROWS + _INSERTED_ROWS)[0], data.clustered(5, seed=1)[0]
    bench.load("new_rows", rows[_TABLE_ROWS:])
    for table in ("bare", "modeled"):
        names = bench.load(table, rows[:_TABLE_ROWS])
    bench.db.create_model("m", "modeled", names, scaling="none")
    measure_commit(bench, ", ".join(names))
    check_search(bench, rows, queries)
    measure_delete(bench)
    check_search(bench, rows[_ROUNDS * _DELETED_ROWS :], queries)


def measure_commit(bench, columns):
    commit_seconds = {}
    for table in ("bare", "modeled"):
        insert = f"INSERT INTO {table} (id, {columns}) SELECT id + {_TABLE_ROWS}, {columns} FROM new_rows"
        bench.sql.execute(f"CHECKPOINT; BEGIN; {insert}")
        commit_seconds[table] = once(lambda: bench.sql.execute("COMMIT"))[0]
    added = commit_seconds["modeled"] - commit_seconds["bare"]
    figure = f"{spelled(commit_seconds['modeled'])}, against {spelled(commit_seconds['bare'])} with no model"
    state(f"COMMIT after inserting {_INSERTED_ROWS:,} rows", figure, "at most 100 ms more", added <= 0.1)

    write_seconds, update = [], "UPDATE modeled SET x0 = -x0 WHERE id = 1"  # An even number of these changes nothing.
    while bench.sql.execute("SELECT pending FROM knn.status").fetchone()[0] > 1000:
        write_seconds += [once(lambda: bench.sql.execute(update))[0] for _ in range(10)]
    figure = f"{len(write_seconds)} writes, the slowest in {spelled(max(write_seconds))}"
    state("single-row writes that then merge those rows", figure)


def measure_delete(bench):
    seconds = {"bare": [], "modeled": []}
    for first in range(1, _ROUNDS * _DELETED_ROWS, _DELETED_ROWS):
        for table, times in seconds.items():
            delete = f"DELETE FROM {table} WHERE id BETWEEN {first} AND {first + _DELETED_ROWS - 1}"
            times.append(once(lambda delete=delete: bench.sql.execute(delete))[0])
        bench.db.maintain()
    report(f"deleting {_DELETED_ROWS:,} rows", median(seconds["modeled"]), "no model", median(seconds["bare"]), 1 / 25)


def check_search(bench, rows, queries):
    expected = [np.sort(np.linalg.norm(rows - query, axis=1))[:10] for query in queries]
    check(distances_of(map(bench.ours("m"), as_json(queries))), np.array(expected))
