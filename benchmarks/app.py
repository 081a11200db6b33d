"""Filters and writes on a million rows."""

import statistics

import numpy as np

from benchmarks import data
from benchmarks.harness import as_json, check, distances_of, each, once, report, spelled, state

SHARES = {"50%": (5000, 10), "1%": (100, 1 / 1.5), "0.01%": (1, 1 / 1.5)}


def run(bench):
    split, sql = data.table("clustered"), bench.sql
    (x, queries), shelves = split.scaled(), np.random.default_rng(0).integers(10_000, size=len(split.x))
    features = bench.load("t", split.x, shelf=shelves)
    bench.load_vectors("plain", x, shelf=shelves)
    bench.db.create_model("m", "t", features)
    asked, scaled = as_json(split.queries[:300]), as_json(queries[:300])

    for indexed in ("no index", "indexed"):
        if indexed == "indexed":
            sql.execute("CREATE INDEX ON t (shelf); CREATE INDEX ON plain (shelf); ANALYZE t, plain")
        for share, (below, target) in SHARES.items():
            ours, found = each(bench.ours("m", f""", filter => '{{"shelf": {{"lt": {below}}}}}'"""), asked)
            theirs, true = each(bench.pgvector("plain", where=f"shelf < {below}"), scaled)
            check(distances_of(found), distances_of(true))
            report(f"filter keeps {share}, {indexed}", ours, "pgvector, exact", theirs, target)
    sql.execute("DROP INDEX t_shelf_idx, plain_shelf_idx")

    fresh = each(bench.ours("m"), asked)[0]
    changes(bench, features)
    ours, found = each(bench.ours("m"), asked)
    now = np.array(sql.execute(f"SELECT {', '.join(features)} FROM t", binary=True).fetchall())
    gaps = (np.linalg.norm((now - query) / split.x.std(axis=0), axis=1) for query in split.queries[:5])
    check(distances_of(found), np.array([np.sort(each)[:10] for each in gaps]))
    report("search after 20% of rows changed", ours, "the same, fresh", fresh, 0.5)
    inserts(bench, features, split)


def changes(bench, features):
    """Half of them in bulk and half in small statements."""
    bench.load("moved", data.clustered(200_000, seed=3)[0])
    update = f"UPDATE t SET {', '.join(f'{name} = m.{name}' for name in features)} FROM moved m WHERE t.id = m.id * 5"
    bench.sql.execute(f"{update} AND m.id <= 100000")
    for start in range(100_000, 200_000, 50):
        bench.sql.execute(f"{update} AND m.id > %s AND m.id <= %s", (start, start + 50))
    state("changes left in the log", bench.db.model("m").status().pending)


def inserts(bench, features, split):
    sql, names, new = bench.sql, ", ".join(features), data.clustered(20_000, seed=4)[0]
    bench.load("bare", split.x)
    for commit in ("on", "off"):
        sql.execute(f"SET synchronous_commit = {commit}")
        times = {"t": [], "bare": []}
        for rows in np.split(new[:6400], 5):
            for table, spent in times.items():
                statement = f"INSERT INTO {table} ({names}) VALUES ({', '.join(['%s'] * 16)})"
                spent.append(
                    once(lambda s=statement, rows=rows: [sql.execute(s, row) for row in rows.tolist()])[0] / len(rows)
                )
        ours, theirs = (statistics.median(spent) for spent in times.values())
        report(
            f"one insert, folds included, synchronous_commit {commit}",
            ours,
            "no model",
            theirs,
            0.7 if commit == "on" else None,
        )
    sql.execute("RESET synchronous_commit")

    bench.load("new", new)
    bench.load_vectors("new_vectors", (new - split.x.mean(axis=0)) / split.x.std(axis=0))
    building = bench.build_hnsw("plain")
    ours = once(lambda: sql.execute(f"INSERT INTO t ({names}) SELECT {names} FROM new"))[0]
    theirs = once(lambda: sql.execute("INSERT INTO plain (v) SELECT v FROM new_vectors"))[0]
    report("insert 20,000 rows", ours, f"HNSW (built in {spelled(building)})", theirs, 5)
