"""One query against the size of the table, on samples of flights. Draws sizes.png in the current folder."""

import psycopg
from matplotlib.figure import Figure

from benchmarks import data
from benchmarks.harness import as_json, check, distances_of, each, once, report

SIZES = (1000, 3000, 10_000, 30_000, 100_000, 300_000)
LINES = ("knn_pg, exact", "pgvector's scan, exact", "pgvector's HNSW, approximate")


def run(bench):
    flights, times = data.table("flights"), []
    for size in SIZES:
        split = flights._replace(x=flights.x[:: len(flights.x) // size][:size], queries=flights.queries[:500])
        (x, scaled), asked = split.scaled(), as_json(split.queries)
        bench.db.create_model("m", "t", bench.load("t", split.x))
        bench.load_vectors("plain", x)
        ours, found = each(bench.ours("m"), asked)
        scan, true = each(bench.pgvector("plain"), as_json(scaled))
        check(distances_of(found), distances_of(true))
        report(f"{size:,} flights", ours, "pgvector scan", scan)
        if size == SIZES[0]:
            ours_first = first_search(bench, "SELECT * FROM knn.neighbors('m', %s, k => 10)", asked)
            scan_first = first_search(bench, "SELECT id FROM plain ORDER BY v <-> %s::vector LIMIT 10", as_json(scaled))
            report("the same, as a connection's first", ours_first, "pgvector scan", scan_first, 1 / 3)
        bench.build_hnsw("plain")
        times.append((ours, scan, each(bench.pgvector("plain", exact=False), as_json(scaled))[0]))
        bench.db.model("m").drop()
    draw(times)


def first_search(bench, statement, queries):
    times = []
    for query in queries[:41]:
        with psycopg.connect(bench.dsn, autocommit=True) as new:
            times.append(once(lambda new=new, query=query: new.execute(statement, (query,)).fetchall())[0])
    return sorted(times)[len(times) // 2]


def draw(times):
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, seconds, marker in zip(LINES, zip(*times, strict=True), "os^", strict=True):
        axes.loglog(SIZES, [1000 * each for each in seconds], marker=marker, label=label)
    axes.set(xlabel="rows in the table", ylabel="milliseconds for the nearest 10")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig("sizes.png", dpi=120)
