"""Many queries through the public interface, against in-memory libraries and the usual round trip."""

import statistics
from unittest.mock import patch

import knn_pg
from benchmarks import data, peers
from benchmarks.harness import as_json, each, once, repeated, report, state
from knn_pg._batch.batch import Batch

TUNED_ON = ("diamonds", "movies", "flights", "clustered", "noise", "fashion")
OTHERS = ("ames", "weather", "fertility")

ROUND_TRIP = """
import pandas, sqlalchemy, psycopg
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(dsn))
rows, asked = pandas.read_sql("SELECT * FROM clustered", engine), pandas.read_sql("SELECT * FROM asked", engine)
features = [name for name in rows if name.startswith("x")]
model = make_pipeline(StandardScaler(), KNeighborsClassifier(10, algorithm="kd_tree", n_jobs=-1))
model.fit(rows[features], rows.label)
asked[["id"]].assign(prediction=model.predict(asked[features])).to_sql("theirs", engine, index=False)
"""


def run(bench):
    ratios = {name: compare(bench, name) for name in (*TUNED_ON, *OTHERS)}
    mean = statistics.geometric_mean(ratios[name] for name in TUNED_ON)
    state("geometric mean of the first six tables", f"{mean:.3g}x", "3x", mean >= 3)
    cold(bench)
    paths(bench)


def compare(bench, name):
    split = data.table(name)
    if name == "fashion":
        bench.load_vectors(name, split.x, label=split.labels)
        features, (x, queries) = ["v"], (split.x, split.queries)
    else:
        features, (x, queries) = bench.load(name, split.x, label=split.labels), split.scaled()
    for metric in ("manhattan", "cosine", "euclidean") if name in TUNED_ON else ("euclidean",):
        count = 1000 if (name, metric) == ("fashion", "manhattan") else len(queries)
        model = bench.db.create_model(name, name, features, "label", k=10, metric=metric, replace=True)
        model.kneighbors(split.queries[:count])
        ours, (distances, _) = repeated(lambda model=model, count=count: model.kneighbors(split.queries[:count]))
        peer = peers.fastest(x, queries[:count], distances, metric)
        ratio = report(f"{name}, {metric}, {count:,} queries", ours, *peer, 1 if metric == "euclidean" else 2)
    if name in ("diamonds", "flights", "clustered"):
        times = [
            (once(lambda: model.kneighbors(split.queries))[0], once(lambda: model.predict(split.queries))[0])
            for _ in range(15)
        ]
        more = statistics.median(predicting / searching for searching, predicting in times) - 1
        state(f"{name}, predict adds to the search", f"{more:.0%}", "20%", more <= 0.2)
    return ratio


def cold(bench):
    asked = data.clustered(100_000, seed=2)[0]
    bench.load("asked", asked)
    ours, peak = bench.in_new_process(
        "import knn_pg; knn_pg.connect(dsn).model('clustered').predict_table('asked', 'ours')"
    )
    report(
        "predict_table, 100,000 rows, new process",
        ours,
        "pandas and scikit-learn",
        bench.in_new_process(ROUND_TRIP)[0],
        3,
    )
    agreeing = "SELECT count(*) FROM ours JOIN theirs ON id = key AND ours.prediction = theirs.prediction"
    assert bench.sql.execute(agreeing).fetchone() == (len(asked),)
    x, queries = data.table("clustered").scaled()
    bench.load_vectors("plain", x)
    bench.load_vectors("few", queries[:20])
    lateral = "SELECT count(*) FROM few, LATERAL (SELECT FROM plain ORDER BY plain.v <-> few.v LIMIT 10) nearest"
    report(
        "the same, for each row",
        ours / len(asked),
        "LATERAL pgvector scan",
        once(lambda: bench.sql.execute(lateral))[0] / 20,
        100,
    )
    limit = 3 * x.nbytes / 2**20 + 400
    state("the same, peak memory", f"{peak:.0f} MB", f"{limit:.0f} MB", peak <= limit)


def paths(bench):
    """The path that the product picks against the other one, with and without the rows already in the process."""

    def forced(answer):
        def decide(*_):
            return answer
            yield

        return patch.object(Batch, "_is_worth_caching", decide)

    for name in ("diamonds", "clustered"):
        queries, warm = data.table(name).queries, bench.db.model(name)
        each(bench.ours(name), as_json(queries[:10]))

        def fresh(count, name=name, queries=queries):
            with knn_pg.connect(bench.sql) as db:
                model = db.model(name)
                return once(lambda: model.kneighbors(queries[:count]))[0]

        def kept(count, warm=warm, queries=queries):
            return once(lambda: warm.kneighbors(queries[:count]))[0]

        for label, timed in (("cold", fresh), ("warm", kept)):
            for count in (1, 10, 100, 1000):
                runs = 1 if label == "cold" and name == "clustered" else 3

                def median(runs=runs, timed=timed, count=count):
                    return statistics.median(timed(count) for _ in range(max(runs, 15 // count * (label == "warm"))))  # noqa: B023

                times = {}
                for path in ("in SQL", "in the process"):
                    with forced(path != "in SQL"):
                        times[path] = median()
                best = min(times, key=times.get)
                report(f"{name}, {label}, batch of {count:,}", median(), f"forced {best}", times[best], 1 / 1.5)
