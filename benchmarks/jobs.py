"""Whole-table jobs, places and views. The peers' reading and writing count, by their quickest way: COPY."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv
from scipy.spatial import cKDTree
from sklearn.impute import KNNImputer
from sklearn.neighbors import BallTree, NearestNeighbors

import knn_pg
from benchmarks import data
from benchmarks.harness import as_json, check, distances_of, each, once, repeated, report, spelled, state

PARTS = ("tables", "gaps", "places", "views")
EARTH = 6371.0088


def run(bench, *parts):
    for part in parts or PARTS:
        globals()[part](bench)


def read(bench, table):
    with bench.sql.cursor().copy(f"COPY (TABLE {table} ORDER BY 1) TO STDOUT (FORMAT csv, HEADER)") as copy:
        return pd.read_csv(io.BytesIO(b"".join(copy)), engine="pyarrow")


def write(bench, table, **columns):
    types = ", ".join(f"{name} {'float8' if each.dtype == float else 'bigint'}" for name, each in columns.items())
    bench.sql.execute(f"DROP TABLE IF EXISTS {table}; CREATE TABLE {table} ({types})")
    text = io.BytesIO()
    csv.write_csv(pa.table(columns), text)
    with bench.sql.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv, HEADER)") as copy:
        copy.write(text.getbuffer())


def cold(bench, job, **options):
    """With no row cached yet."""
    bench.sql.execute("DROP TABLE IF EXISTS ours; CHECKPOINT")
    return once(lambda: getattr(knn_pg.connect(bench.sql).model("m"), job)("ours", **options))[0]


def quickest_search(x):
    """Chosen on a sample, which is not counted against it."""

    def by_tree(queries, k):
        return cKDTree(x).query(queries, k, workers=-1)

    def by_default(queries, k):
        return NearestNeighbors(n_neighbors=k, n_jobs=-1).fit(x).kneighbors(queries)

    def whole(search):
        few, more = (once(lambda n=n: search(x[:: len(x) // n], 11))[0] for n in (100, 1100))
        return few + (more - few) * len(x) / 1000

    return min(("cKDTree", by_tree), ("scikit-learn", by_default), key=lambda pair: whole(pair[1]))


def tables(bench):
    for name in ("flights", "clustered"):
        split = data.table(name)
        bench.db.create_model("m", "t", bench.load("t", split.x)).kneighbors(split.queries)  # Loads the kernels.
        peer, search = quickest_search(split.scaled()[0])

        def near(k, search=search):
            rows = read(bench, "t")
            x = rows.drop(columns="id").to_numpy(float)
            distances, places = search((x - x.mean(axis=0)) / x.std(axis=0), k + 1)
            return rows.id.to_numpy(), distances[:, 1:], places[:, 1:]

        def lists(near=near):
            keys, distances, places = near(10)
            ranks = np.tile(np.arange(1, 11), len(keys))
            write(
                bench,
                "theirs",
                key=keys.repeat(10),
                rank=ranks,
                neighbor=keys[places].ravel(),
                distance=distances.ravel(),
            )

        def factors(near=near):
            keys, distances, places = near(20)
            density = 1 / (np.maximum(distances, distances[places, -1]).mean(axis=1) + 1e-10)
            write(bench, "theirs", key=keys, score=density[places].mean(axis=1) / density)

        for job, options, theirs, compared in (
            ("neighbors_table", {"k": 10}, lists, "distance FROM {} WHERE key % 100 = 0 ORDER BY key, rank"),
            ("outliers_table", {}, factors, "score FROM {} ORDER BY key"),
        ):
            ours, seconds = cold(bench, job, **options), once(theirs)[0]
            found = (np.array(bench.sql.execute("SELECT " + compared.format(t)).fetchall()) for t in ("ours", "theirs"))
            assert (
                np.isclose(*found, rtol=1e-4).mean() > 0.97
            )  # The rest have a tie among their neighbours' neighbours.
            report(f"{name}, {job}", ours, f"pandas and {peer}", seconds, 5)
        state(f"{name}, duplicates_table within 0.05", spelled(cold(bench, "duplicates_table", radius=0.05)))
        bench.db.model("m").drop()
    bench.db.create_model("m", "t", bench.load("t", np.ones((1_000_000, 4))))
    state("a million equal rows, duplicates_table", spelled(cold(bench, "duplicates_table")))
    assert bench.sql.execute("SELECT count(*), max(group_key) FROM ours").fetchone() == (1_000_000, 1)
    bench.db.model("m").drop()


def gaps(bench):
    random = np.random.default_rng(0)
    made = random.normal(size=(50_000, 4)) @ random.normal(size=(4, 12)) + 0.3 * random.normal(size=(50_000, 12))
    for name, truth in (("generated", made), ("movies", data.table("movies").x[:, :12])):
        truth = (truth - truth.mean(axis=0)) / truth.std(axis=0)
        hidden = random.random(truth.shape) < 0.1
        names = bench.load("t", np.where(hidden, np.nan, truth))

        def theirs(names=names):
            rows = read(bench, "t")
            filled = KNNImputer().fit_transform(rows[names])
            write(bench, "theirs", key=rows.id.to_numpy(), **dict(zip(names, filled.T, strict=True)))

        def error(table, names=names, truth=truth, hidden=hidden):
            return np.sqrt(np.square(read(bench, table)[names].to_numpy() - truth)[hidden].mean())

        seconds = once(theirs)[0]
        for missing in ("skip", "impute"):
            bench.db.create_model("m", "t", names, missing=missing).impute_table("ours", replace=True)
            job = f"{name}, {len(truth):,} x 12, impute_table, {missing}"
            report(job, cold(bench, "impute_table"), "KNNImputer", seconds, 20)
            ratio = error("ours") / error("theirs")
            state(f"{job}: its error", f"{ratio:.2f} times KNNImputer's", "1.05 times", ratio <= 1.05)
            bench.db.model("m").drop()


def places(bench):
    """Around 3,000 towns of very different sizes."""
    random = np.random.default_rng(0)
    towns = np.column_stack([np.degrees(np.arcsin(random.uniform(-0.8, 0.95, 3000))), random.uniform(-175, 175, 3000)])
    points = towns[random.zipf(1.2, 1_010_000) % 3000] + random.normal(size=(1_010_000, 2)) * 0.2
    (queries, x), sql = np.split(points, [10_000]), bench.sql
    bench.load_columns("t", lat=x[:, 0], lon=x[:, 1])
    model = bench.db.create_model("m", "t", location=["lat", "lon"])
    haversine = (
        f"2 * {EARTH} * asin(sqrt(sin(radians(lat - %(lat)s) / 2) ^ 2"
        " + cos(radians(lat)) * cos(radians(%(lat)s)) * sin(radians(lon - %(lon)s) / 2) ^ 2))"
    )
    asked, nearest = (
        [{"lat": lat, "lon": lon} for lat, lon in queries[:300].tolist()],
        "SELECT id, {} FROM t ORDER BY {} LIMIT 10",
    )
    ours, found = each(bench.ours("m"), as_json(queries[:300]))
    theirs, true = each(lambda query: sql.execute(nearest.format(haversine, 2), query).fetchall(), asked)
    check(distances_of(found), distances_of(true))
    report("the nearest 10 of 1M places", ours, "a haversine scan", theirs, 50)
    sql.execute("CREATE EXTENSION earthdistance CASCADE; CREATE INDEX ON t USING gist (ll_to_earth(lat, lon))")
    ends = "ll_to_earth(lat, lon)", "ll_to_earth(%(lat)s, %(lon)s)"
    by_gist = nearest.format(f"earth_distance({', '.join(ends)}) / earth() * {EARTH}", " <-> ".join(ends))
    theirs, true = each(lambda query: sql.execute(by_gist, query).fetchall(), asked)
    check(distances_of(found), distances_of(true))
    report("the nearest 10 of 1M places", ours, "earthdistance with GiST", theirs)
    tree = BallTree(np.radians(x), metric="haversine")
    ours, (found, _) = repeated(lambda: model.kneighbors(queries, 10))
    searcher = NearestNeighbors(n_neighbors=10, algorithm="ball_tree", metric="haversine", n_jobs=-1).fit(tree)
    theirs, (true, _) = repeated(lambda: searcher.kneighbors(np.radians(queries)))
    check(found, EARTH * true)
    report("10,000 such queries", ours, "BallTree", theirs, 5)
    model.drop()


def views(bench):
    split = data.table("flights")
    for rows in (1000, 30_000, len(split.x)):
        x = split.x[:: len(split.x) // rows][:rows]
        names = bench.load("t", x)
        bench.sql.execute("CREATE VIEW v AS SELECT * FROM t")
        model = bench.db.create_model("m", "v", names, key="id")
        squares = (f"(({name} - %s) / {scale}::float8) ^ 2" for name, scale in zip(names, x.std(axis=0), strict=True))
        by_hand = f"SELECT id, sqrt({' + '.join(squares)}) FROM v ORDER BY 2, 1 LIMIT 10"
        ours, found = each(bench.ours("m"), as_json(split.queries[:300]))
        theirs, true = each(lambda q, s=by_hand: bench.sql.execute(s, q).fetchall(), split.queries[:300].tolist())
        check(distances_of(found), distances_of(true))
        report(f"a view of {rows:,} flights", ours, "the distance by hand", theirs, theirs / (theirs + 3e-4))
        model.drop()
        bench.sql.execute("DROP VIEW v")
