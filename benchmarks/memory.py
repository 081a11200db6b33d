"""Builds and jobs on tables that are larger than the memory that the client may use."""

import numpy as np
import pyarrow as pa

from benchmarks import data
from benchmarks.harness import check, report, spelled, state

PARTS = ("jobs", "narrow", "wide")
OPEN = "import knn_pg; db = knn_pg.connect(dsn); "
FEATURES = [f"x{j}" for j in range(16)]


def run(bench, *parts):
    for part in parts or PARTS:
        globals()[part](bench)
        bench.db.model("m").drop()
        bench.sql.execute("DROP TABLE t")


def curved(rows, dims, latent, seed):
    """Many columns that follow from a few."""
    mixing = np.random.default_rng(0).normal(size=(latent, dims)).astype("f")
    return np.sin(np.random.default_rng(seed).random((rows, latent), "f") @ mixing)


def grow(bench, seeds, make):
    for seed in seeds:
        bench.db.load(pa.table(make(seed)), "t", append=seed > 0)
    bench.sql.execute("VACUUM ANALYZE t")
    bench.sql.execute("CHECKPOINT")


def jobs(bench):
    def numbers(seed):
        x = curved(1_000_000, 16, 4, seed).astype(float)
        return dict(zip(FEATURES, x.T, strict=True))

    def outliers(megabytes):
        bench.sql.execute("DROP TABLE IF EXISTS out")
        allowing = f"import os; os.environ['KNN_PG_MEMORY_MB'] = '{megabytes}'; "
        measured = bench.in_new_process(f"{allowing}{OPEN}db.model('m').outliers_table('out', k=10)")
        return *measured, bench.sql.execute("SELECT count(*), sum(score::numeric * key) FROM out").fetchone()

    for millions, seeds, allowance in ((1, [0], 100), (10, range(1, 10), 500)):
        grow(bench, seeds, numbers)
        bench.db.create_model("m", "t", FEATURES, index=False, replace=True)
        (whole, held, wanted), (sharded, peak, scores) = outliers(20_000), outliers(allowance)
        assert scores == wanted
        job = f"outliers_table on {millions}M x 16, allowed {allowance} MB (peak {peak:.0f} MB)"
        report(job, sharded, f"all in memory (peak {held:.0f} MB)", whole, 1 / 3)


def narrow(bench):
    grow(bench, range(30), lambda seed: dict(zip(FEATURES, data.clustered(1_000_000, seed)[0].T, strict=True)))
    distance = " + ".join(f"((t.{name} - q.{name}) / (SELECT stddev_pop({name}) FROM t)) ^ 2" for name in FEATURES)
    build(bench, "30M x 16", FEATURES, f"sqrt({distance})")


def wide(bench):
    def vectors(seed):
        return {"v": pa.FixedSizeListArray.from_arrays(curved(50_000, 1536, 12, seed).ravel(), 1536)}

    grow(bench, range(20), vectors)
    build(bench, "1M x 1,536", ["v"], "t.v <-> q.v")


def build(bench, size, features, distance):
    seconds, peak = bench.in_new_process(f"{OPEN}db.create_model('m', 't', {features})")
    model = bench.db.model("m")
    true = bench.sql.execute(f"SELECT {distance} FROM t, t q WHERE q.id = 7 AND t.id <> 7 ORDER BY 1 LIMIT 5")
    check([each.distance for each in model.similar(7)], [each for (each,) in true])
    table, rows = bench.sql.execute("SELECT pg_total_relation_size('t'), count(*) FROM t").fetchone()
    state(f"create_model on {size}", f"{spelled(seconds)}, {peak:.0f} MB", "1000 MB", peak <= 1000)
    state(f"bytes for each row of {size}", f"{model.status().bytes / rows:.0f} beside the table's {table / rows:.0f}")
