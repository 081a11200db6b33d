"""Whole-table jobs, against scikit-learn and brute force."""

import json
import uuid
from datetime import UTC, date, datetime, time, timedelta

import numpy as np
import pandas as pd
import pytest
from answers import pairs
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import StandardScaler
from support import force_path

import knn_pg
from knn_pg import reference
from knn_pg._engine.index import Index
from knn_pg.cli import main

pytestmark = pytest.mark.installed

NAMES = ["x0", "x1", "x2"]
JOBS = {"neighbors": {}, "duplicates": {"radius": 0.3}, "outliers": {}, "impute": {}}


def load(db, x, **more):
    db.load(pd.DataFrame(x).add_prefix("x").assign(**more), "t")


def rows_in(sql, table="out"):
    return sql.execute(f"SELECT * FROM {table} ORDER BY 1, 2").fetchall()


@pytest.fixture(params=["compiled", "numpy"])
def engine(request, monkeypatch):
    monkeypatch.setattr(Index, "_is_small", lambda *_: request.param == "numpy")


@pytest.mark.parametrize("asked", [{"k": 4}, {"radius": 1.2}, {"k": 3, "radius": 0.4}])
def test_each_list_is_what_a_single_search_gives(db, sql, monkeypatch, asked):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 4, (260, 3)).astype(float)
    x[7, 0] = np.nan
    load(db, x, shop=rng.integers(0, 2, 260), day=rng.integers(0, 9, 260), code=[f'k,"{i}' for i in range(260)])
    sql.execute("ALTER TABLE t ADD UNIQUE (shop, code); CREATE TABLE other AS SELECT * FROM t WHERE id <= 20")
    model = db.create_model("m", "t", NAMES, key=["shop", "code"], same="shop", before="day")
    scope = {"filter": {"day": {"ne": 3}}, "exclude": [(0, 'k,"1'), (1, 'k,"1')], **asked}
    done, lists = model.neighbors_table("out", **scope), {}
    for key, rank, neighbor, distance in rows_in(sql):
        lists.setdefault(tuple(json.loads(key)), []).append(rank and (tuple(json.loads(neighbor)), distance))
    alone = 0 if "radius" in asked else 260 - len(lists)
    assert (done.rows, done.skipped) == (sum(map(len, lists.values())), 1 + alone)
    for id, *key in sql.execute("SELECT id, shop, code FROM t WHERE id <= 60"):
        assert lists.get(tuple(key), []) == ([None] if id == 8 else pairs(model.similar(tuple(key), **scope)))
    others = sql.execute("SELECT id, to_jsonb(other) FROM other WHERE id <> 8 ORDER BY 1").fetchall()
    wanted = [(id, each.key, each.distance) for id, row in others for each in model.neighbors(row, **scope)]
    for path in ("sql", "process"):
        force_path(monkeypatch, path)
        model.neighbors_table("out", table="other", key="id", replace=True, **scope)
        assert [(key, tuple(json.loads(near)), d) for key, rank, near, d in rows_in(sql) if rank] == wanted


@pytest.mark.parametrize("options", [{}, {"same": "shop"}, {"before": "day"}])
def test_duplicates_are_the_chains_that_all_pairs_would_give(db, sql, engine, options):
    rng = np.random.default_rng(1)
    piles = rng.uniform(0, 9, (60, 3)) * [1, 0.3, 0]
    x = piles[rng.integers(60, size=1300)] + rng.normal(size=(1300, 3)) * 0.02 * rng.integers(0, 2, (1300, 1))
    x[:40], shop, day = rng.uniform(0, 30, (40, 3)), rng.integers(0, 2, 1300), rng.integers(0, 3, 1300)
    load(db, x, shop=shop, day=day)
    model, kept = db.create_model("m", "t", NAMES, scaling="none", **options), np.arange(1300) % 10 > 0
    near = (cdist(x, x).astype("f") <= np.float32(0.5)) & kept & kept[:, None]
    near &= shop == shop[:, None] if "same" in options else day != day[:, None] if options else True
    groups = connected_components(near)[1]
    wanted = [(i + 1, np.argmax(groups == g) + 1) for i, g in enumerate(groups) if (groups == g).sum() > 1]
    assert model.duplicates_table("out", 0.5, exclude=range(1, 1301, 10)).rows == len(wanted)
    assert rows_in(sql) == wanted and 5 < len({group for _, group in wanted}) < 60


def test_many_equal_rows_are_one_group_and_no_outliers(db, sql):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, x float8, tags text[])")
    sql.execute("INSERT INTO t SELECT i, (i = 9)::int, '{a, b}' FROM generate_series(1, 40000) i")
    model = db.create_model("m", "t", ["x", "tags"], index=False)
    model.duplicates_table("twins")
    assert sql.execute("SELECT group_key, count(*) FROM twins GROUP BY 1").fetchall() == [(1, 39999)]
    model.outliers_table("odd")
    ((key, score),) = sql.execute("SELECT * FROM odd WHERE abs(score - 1) > 1e-9").fetchall()
    assert key == 9 and 1000 < score < 1e6


def test_outliers_equal_the_local_outlier_factor(db, sql, engine):
    x = np.random.default_rng(2).standard_t(3, (400, 3))
    load(db, np.vstack([x, [np.nan, 0, 0]]), shop=np.arange(401) % 2)
    scaled = StandardScaler().fit_transform(x)
    assert db.create_model("m", "t", NAMES).outliers_table("out").skipped == 1
    *scores, lacking = (score for _, score in rows_in(sql))
    assert scores == pytest.approx(-LocalOutlierFactor().fit(scaled).negative_outlier_factor_, rel=1e-6) and not lacking
    wanted = pytest.approx(-LocalOutlierFactor(7).fit(scaled[1::2]).negative_outlier_factor_, rel=1e-6)
    db.model("m").outliers_table("out", k=7, filter={"shop": 1}, replace=True)
    assert [score for _, score in rows_in(sql)] == wanted
    db.create_model("s", "t", NAMES, same="shop").outliers_table("out", k=7, replace=True)
    assert [score for _, score in rows_in(sql)][1::2] == wanted


@pytest.mark.parametrize(("missing", "metric"), [("skip", "euclidean"), ("impute", "manhattan"), ("skip", "chebyshev")])
def test_each_gap_is_filled_from_the_nearest_rows_on_what_its_row_has(db, sql, engine, missing, metric):
    rng = np.random.default_rng(3)
    x, kind = rng.normal(size=(500, 3)), rng.choice(["b", "a", None], 500, p=[0.45, 0.45, 0.1])
    x[rng.random(x.shape) < 0.15], x[0], kind[0] = np.nan, np.nan, None
    load(db, x, kind=kind)
    source, model = rows_in(sql, "t"), db.create_model("m", "t", [*NAMES, "kind"], k=4, missing=missing, metric=metric)
    done, gaps = model.impute_table("out"), np.column_stack([np.isnan(x), pd.isna(kind)])
    usable = ~gaps[:, :3].any(axis=1) if missing == "skip" else ~gaps.all(axis=1)
    pool, scale = np.where(np.isnan(x), np.nanmean(x, axis=0), x), np.nanstd(x[usable], axis=0)
    assert (done.rows, done.skipped, rows_in(sql, "t")) == (500, gaps.all(axis=1).sum(), source)
    for i, (_, *found) in enumerate(rows_in(sql)):
        apart, wanted = np.column_stack([(pool - x[i]) / scale, kind != kind[i]])[:, ~gaps[i]], list(source[i][1:])
        for j in np.flatnonzero(gaps[i]) if apart.size else ():
            far = np.linalg.norm(apart, {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf}[metric], axis=1)
            donors = np.flatnonzero(usable & ~gaps[:, j])
            donors = donors[np.argsort(far[donors].astype("f"), kind="stable")]
            distances = far[donors].astype("f")
            if j < 3:
                wanted[j] = pytest.approx(reference.regress(x[donors, j], distances, k=4))
            else:
                wanted[j] = reference.classify(kind[donors].tolist(), distances, k=4)
        assert found == wanted


def test_gaps_of_every_type_are_filled_in_that_type(db, sql):
    columns = "n int, big bigint, r real, ok bool, d date, at timestamptz, t time, i interval"
    columns += ", code int, v vector(2), key text"
    sql.execute(f"CREATE TABLE t (id uuid PRIMARY KEY, x int, lat real, lon real, {columns})")
    sql.execute("""INSERT INTO t VALUES
        (md5('1')::uuid, 1, 0, 179, 1, 9007199254740993, 0.1, true,
            '2024-01-01', '2024-01-01Z', '10:00', '1 day', 10, '[1,0]', ''),
        (md5('2')::uuid, 2, 0, -179, 2, 1, 0.3, true,
            '2024-01-03', '2024-01-02Z', '11:00', '2 days', 9, '[0,1]', '')""")
    sql.execute("INSERT INTO t (id, x, lat, lon) VALUES (md5('3')::uuid, 3, 91, 0)")
    names = [each.split()[0] for each in columns.split(", ")]
    model = db.create_model("m", "t", ["x", *names], location=["lat", "lon"], categorical="code", missing="skip")
    model.impute_table("out")
    sql.execute("ALTER TABLE out ALTER x SET NOT NULL")
    assert model.impute_table("out", replace=True).skipped == 0
    first, _, (_, *filled, lat, lon) = sql.execute("SELECT * FROM out ORDER BY x").fetchall()
    assert first[3:5] == (9007199254740993, 0.1) and (lat, abs(lon)) == (0, 180)
    moments = date(2024, 1, 2), datetime(2024, 1, 1, 12, tzinfo=UTC), time(10, 30), timedelta(1.5)
    assert filled[:2] + filled[3:] == [3, 1.5, pytest.approx(0.2), True, *moments, 9, "[0.5,0.5]", ""]


def test_a_job_reads_only_what_a_policy_shows_and_never_overwrites_its_source(db, sql):
    load(db, np.random.default_rng(4).normal(size=(90, 3)).round(1))
    role = f"knn_guest_{uuid.uuid4().hex[:8]}"
    sql.execute(f"CREATE ROLE {role}; GRANT SELECT ON t TO {role}; GRANT CREATE ON SCHEMA public TO {role}")
    sql.execute("UPDATE t SET x0 = NULL WHERE id < 4; ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    sql.execute("CREATE POLICY own ON t USING (id % 2 = 0); CREATE TABLE alone AS SELECT * FROM t WHERE id % 2 = 0")
    alone = db.create_model("alone", "alone", NAMES, key="id", scaling="none", index=False)
    db.create_model("m", "t", NAMES, scaling="none")
    try:
        for job, options in JOBS.items():
            getattr(alone, f"{job}_table")("wanted", replace=True, **options)
            with pytest.raises(knn_pg.InvalidInput, match="Choose another table"):
                getattr(alone, f"{job}_table")("alone", replace=True, **options)
            with pytest.raises(knn_pg.InvalidInput, match="Choose another table"):
                listed = {"$or": [{"id": {"in": {"table": "wanted", "column": "key"}}}]}
                getattr(alone, f"{job}_table")("wanted", replace=True, filter=listed, **options)
            sql.execute(f"SET ROLE {role}")
            getattr(knn_pg.connect(sql).model("m"), f"{job}_table")("out", replace=True, **options)
            sql.execute("RESET ROLE")
            assert rows_in(sql) == rows_in(sql, "wanted") != []
    finally:
        sql.execute(f"RESET ROLE; DROP OWNED BY {role}; DROP ROLE {role}")


def test_an_empty_source_gives_an_empty_table(db, sql):
    sql.execute("CREATE TABLE t (id text PRIMARY KEY, x float8, kind text)")
    model = db.create_model("m", "t", ["x", "kind"], scaling="none")
    assert [getattr(model, f"{job}_table")("out", replace=True).rows for job in JOBS] == [0] * 4


def test_the_shell_prints_the_first_rows_and_writes_a_table_or_a_file(db, sql, dsn, tmp_path, capsys):
    load(db, np.random.default_rng(5).normal(size=(30, 3)).round())
    db.create_model("m", "t", NAMES)
    for job in JOBS:
        file = tmp_path / f"{job}.csv"
        assert main([job, "m", "--into", job, "--dsn", dsn]) == main([job, "m", "-o", str(file), "--dsn", dsn]) == 0
        printed, stored = capsys.readouterr(), rows_in(sql, job)
        assert printed.err.count(f"Wrote {len(stored)} rows") == 2 and printed.out.startswith("key")
        np.testing.assert_allclose(sorted(pd.read_csv(file).values.tolist()), stored)
        assert main([job, "m", "--into", job, "--dsn", dsn]) == 1 and "--replace" in capsys.readouterr().err
    assert main(["outliers", "m", "--format", "json", "--dsn", dsn]) == 0
    assert json.loads(capsys.readouterr().out)[0]["score"] == max(score for _, score in rows_in(sql, "outliers"))
