"""Wide vectors: exact and approximate in SQL, with and without a filter, and exact in batches."""

import numpy as np

from benchmarks import data, peers
from benchmarks.harness import as_json, check, distances_of, each, once, recall, repeated, report, state

TABLES = {"fashion": ("euclidean", 8), "titles": ("cosine", 2.5), "wide": ("cosine", 10)}
QUERIES = 300
SHELF = """, filter => '{"shelf": 1}'"""


def run(bench, *parts):
    for name in parts or TABLES:
        (metric, target), split, random = TABLES[name], data.table(name), np.random.default_rng(0)
        rows = len(split.x)
        bench.load_vectors(name, split.x, shelf=random.integers(10, size=rows), tenant=random.geometric(0.5, rows))
        bench.sql.execute(f"CREATE INDEX ON {name} (shelf); CREATE INDEX ON {name} (tenant)")
        asked = as_json(split.queries[:QUERIES])

        def create(name=name, metric=metric, **options):
            return bench.db.create_model("m", name, ["v"], k=10, metric=metric, replace=True, **options)

        model = create()
        ours, found = each(question(bench), asked, seconds=3)
        scan, true = each(bench.pgvector(name, metric), asked)
        check(distances_of(found), distances_of(true))
        report(f"{name}, exact in SQL", ours, "pgvector scan", scan, target)
        ours, found = each(question(bench, SHELF), asked, seconds=3)
        scan, true = each(bench.pgvector(name, metric, "shelf = 1"), asked)
        check(distances_of(found), distances_of(true))
        report(f"{name}, exact in SQL, a filter that keeps 10%", ours, "pgvector scan", scan, 2)
        model.kneighbors(split.queries)
        ours, (true, _) = repeated(lambda model=model, split=split: model.kneighbors(split.queries))
        report(f"{name}, {len(true):,} exact queries", ours, *peers.fastest(split.x, split.queries, true, metric), 2)

        # What is asked of us, what of pgvector, and the true distances.
        jobs = {"search_recall=0.95": ("", "true", true)}
        if name != "fashion":
            for job, column, arguments in (
                ("a filter that keeps 10%", "shelf", SHELF),
                ("a tenant with half the rows, same=", "tenant", """, query => '{"tenant": 1}'"""),
            ):
                jobs[job] = arguments, f"{column} = 1", model.kneighbors(split.queries[:QUERIES], filter={column: 1})[0]
        building, model = once(lambda create=create: create(search_recall=0.95))
        measured = {}
        for job, (arguments, _, true) in jobs.items():
            if "tenant" in arguments:
                create(search_recall=0.95, same=["tenant"])
            ours, found = each(question(bench, arguments), asked, seconds=6)
            measured[job] = ours, recall(found, true)
            assert {len(rows) for rows in found} == {10}
        report(
            f"{name}, building for that", building, "HNSW", bench.build_hnsw(name, metric), 4 if name == "wide" else 1
        )
        for job, (_, where, true) in jobs.items():
            ours, reached = measured[job]
            state(f"{name}, {job}: recall on unseen queries", f"{reached:.3f}", "0.95", reached >= 0.95)
            peer = least_effort(bench, bench.pgvector(name, metric, where, exact=False), asked, true, reached)
            report(f"{name}, {job}", ours, *peer, 1 if where == "true" else 2)
        bench.db.model("m").drop()
        bench.sql.execute(f"DROP TABLE {name}")


def question(bench, arguments=""):
    statement = f"SELECT key, distance FROM knn.neighbors('m', embedding => %s::vector, k => 10{arguments})"
    return lambda query: bench.sql.execute(statement, (query,)).fetchall()


def least_effort(bench, ask, asked, true, wanted):
    """pgvector's time at the least ef_search that reaches this recall, or at its most. It scans on under a filter."""
    bench.sql.execute("SET hnsw.iterative_scan = relaxed_order; SET enable_sort = off")
    efforts = sorted({int(10 * 1.12**step) for step in range(41)})
    low, high, tried = 0, len(efforts) - 1, {}
    while low < high or low not in tried:
        middle = (low + high) // 2
        bench.sql.execute(f"SET hnsw.ef_search = {efforts[middle]}; DISCARD PLANS")
        seconds, found = each(ask, asked, seconds=6)
        tried[middle] = seconds, recall(found, true)
        low, high = (low, middle) if tried[middle][1] >= wanted else (min(middle + 1, high), high)
    bench.sql.execute("RESET hnsw.ef_search; RESET hnsw.iterative_scan; RESET enable_sort")
    return f"HNSW at recall {tried[low][1]:.3f}", tried[low][0]
