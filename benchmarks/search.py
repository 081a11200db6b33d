"""One query in SQL, against pgvector on vectors that were scaled beforehand."""

from scipy.spatial.distance import cdist

from benchmarks import data
from benchmarks.harness import as_json, check, distances_of, each, recall, report, spelled, state

TARGETS = {"diamonds": 5, "flights": 20, "noise": 0.8, "clustered": 50}


def run(bench):
    for name, target in TARGETS.items():
        split = data.table(name)
        (x, queries), raw = split.scaled(), split.queries[:500]
        features, asked, scaled = bench.load(name, split.x), as_json(raw), as_json(queries[:500])
        bench.load_vectors("plain", x)

        for metric, share in (("cosine", 0.5), ("manhattan", 0.5), ("euclidean", 1)):
            model = bench.db.create_model("m", name, features, metric=metric, replace=True)
            ours, found = each(bench.ours("m"), asked)
            scan, true = each(bench.pgvector("plain", metric), scaled)
            check(distances_of(found), distances_of(true))
            report(f"{name}, {metric}", ours, "pgvector scan", scan, target * share)
        python = each(lambda row, model=model: model.neighbors(row, k=10), raw.tolist())[0]
        state(f"{name}, Python adds", spelled(max(python - ours, 0)), "0.2 ms", python - ours <= 2e-4)

        building = bench.build_hnsw("plain")
        graph, approximate = each(bench.pgvector("plain", exact=False), scaled)
        report(f"{name}, euclidean", ours, f"HNSW at recall {recall(approximate, distances_of(found)):.3f}", graph)

        for metric, p in (("chebyshev", None), ("minkowski", 3)):
            bench.db.create_model("m", name, features, metric=metric, p=p, replace=True)
            ours, found = each(bench.ours("m"), asked)
            true = cdist(queries[:5], x, metric, **({"p": p} if p else {}))
            true.sort(axis=1)
            check(distances_of(found), true[:, :10])
            report(f"{name}, {metric}", ours, "pgvector Euclidean scan", scan, 1)

        bench.db.model("m").drop()
        if name == "clustered":
            seconds, peak = bench.in_new_process(
                f"import knn_pg; knn_pg.connect(dsn).create_model('m', '{name}', {features})"
            )
            report(f"{name}, create_model in a new process", seconds, "building HNSW", building, 10)
            state(f"{name}, create_model's memory", f"{peak:.0f} MB", "1000 MB", peak < 1000)
