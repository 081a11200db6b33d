"""An exported model whose index SQL builds alone, beside HNSW and beside the index that Python builds."""

from benchmarks import data
from benchmarks.harness import as_json, check, distances_of, each, once, report, spelled, state


def run(bench, rows="1000000"):
    x, asked = data.clustered(int(rows))[0], data.clustered(300, seed=1)[0]
    features, queries, sql = bench.load("t", x), as_json(asked), bench.sql
    model = bench.db.create_model("m", "t", features)
    script = model.export()
    bench.load_vectors("plain", model.transform(x))
    true = distances_of(each(bench.pgvector("plain"), as_json(model.transform(asked)))[1])
    python, expected = _searches(bench, queries)
    model.drop()

    def ship():
        with sql.transaction():  # As a migration tool would.
            applying = once(lambda: sql.execute(script))[0]
        while not sql.execute("SELECT knn.maintain()").fetchone()[0]:
            pass
        return applying

    sql.execute("CHECKPOINT")
    building, applying = once(ship)
    assert sql.execute("SELECT search, problem FROM knn.status").fetchall() == [("cells", None)]
    shipped, found = _searches(bench, queries)
    assert found == expected
    check(distances_of(found), true)
    sql.execute("CHECKPOINT")
    state(f"applying an export to {len(x):,} x 16, which holds up writers", spelled(applying))
    report("applying it and maintaining until it is ready", building, "building HNSW", bench.build_hnsw("plain"), 1)
    report("one query, built by SQL", shipped, "built by Python", python, 0.5)


def _searches(bench, queries):
    """The time of one, once each has touched its pages, and all their answers."""
    ask = bench.ours("m")
    answers = [ask(query) for query in queries]
    return each(ask, queries)[0], answers
