"""Ten million rows beside one million, and a model whose table grows a thousandfold."""

import numpy as np
import pyarrow as pa

from benchmarks import data
from benchmarks.harness import as_json, check, distances_of, each, once, report, spelled, state

FEATURES = [f"x{j}" for j in range(16)]
NAMES = ", ".join(FEATURES)
OPEN = "import knn_pg; db = knn_pg.connect(dsn); "


def run(bench):
    asked = as_json(data.clustered(300, seed=100)[0])
    bench.load("asked", data.clustered(100_000, seed=101)[0])
    small, large = (measure(bench, millions, asked) for millions in (1, 10))
    for job, limit in (
        ("create_model", 12),
        ("one query", 3),
        ("insert 20,000 rows", None),
        ("refresh", None),
        ("tune", None),
        ("predict_table", None),
    ):
        growth_factor = large[job] / small[job]
        figure = f"{spelled(small[job])}, then {spelled(large[job])}: {growth_factor:.3g} times as long"
        state(f"{job}, 1M and 10M rows", figure, f"{limit} times" if limit else "", growth_factor <= (limit or np.inf))
    state("create_model's memory, 10M rows", f"{large['peak']:.0f} MB", "2000 MB", large["peak"] < 2000)
    state("stored for each row of 16 numbers", f"{large['bytes']:.0f} bytes")
    report("one query, 10M rows", large["one query"], "pgvector scan", large["scan"], 100)
    growth(bench, asked)


def measure(bench, millions, asked):
    sql, times = bench.sql, {}
    for part in range(millions):
        x, labels = data.clustered(1_000_000, seed=part)
        bench.db.load(pa.table({**dict(zip(FEATURES, x.T, strict=True)), "label": labels}), "t", append=part > 0)
    sql.execute("VACUUM ANALYZE t")
    sql.execute("CHECKPOINT")
    times["create_model"], times["peak"] = bench.in_new_process(
        OPEN + f"db.create_model('m', 't', {FEATURES}, 'label')"
    )
    model = bench.db.model("m")
    times["bytes"] = model.status().bytes / (millions * 1e6)
    each(bench.ours("m"), asked, seconds=5)  # The first touch of a page reads it from the disk cache.
    times["one query"], found = each(bench.ours("m"), asked)
    times["scan"], true = scan(bench, model, "t", asked)
    check(distances_of(found), distances_of(true))
    times["insert 20,000 rows"] = once(
        lambda: sql.execute(f"INSERT INTO t ({NAMES}) SELECT {NAMES} FROM asked LIMIT 20000")
    )[0]
    times["refresh"] = bench.in_new_process(OPEN + "db.model('m').refresh()")[0]
    times["tune"] = bench.in_new_process(OPEN + "db.model('m').tune(k=range(1, 31))")[0]
    times["predict_table"] = bench.in_new_process(OPEN + "db.model('m').predict_table('asked', 'out', replace=True)")[0]
    model.drop()
    sql.execute("DROP TABLE t")
    return times


def scan(bench, model, table, asked):
    """pgvector's time and answers, on a copy that is scaled as the model scales."""
    zero, one = model.transform(np.array([[0.0] * 16, [1.0] * 16])).tolist()
    scaled = ", ".join(f"{name} * {b - a} + {a}" for name, a, b in zip(FEATURES, zero, one, strict=True))
    bench.sql.execute(f"CREATE TABLE plain AS SELECT id, ARRAY[{scaled}]::vector(16) AS v FROM {table}")
    bench.sql.execute("VACUUM ANALYZE plain")
    result = each(
        bench.pgvector("plain"), as_json(model.transform([np.fromstring(each[1:-1], sep=",") for each in asked]))
    )
    bench.sql.execute("DROP TABLE plain")
    return result


def growth(bench, asked):
    x = data.table("clustered").x
    bench.load("grown", x[:1000])
    bench.load("rest", x[1000:])
    model = bench.db.create_model("m", "grown", FEATURES)
    insert = f"INSERT INTO grown ({NAMES}) SELECT {NAMES} FROM rest WHERE id > %s AND id <= %s"
    seconds, _ = once(lambda: [bench.sql.execute(insert, (start, start + 1000)) for start in range(0, len(x), 1000)])
    grown, found = each(bench.ours("m"), asked)
    check(distances_of(found), distances_of(scan(bench, model, "grown", asked)[1]))
    model.refresh()
    job = f"one query, grown from 1,000 rows to 1M (in {spelled(seconds)})"
    report(job, grown, "the same, refreshed", each(bench.ours("m"), asked)[0], 1 / 3)
