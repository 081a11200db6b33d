"""Single searches: their options, their filters, and values at the edge of what floats hold."""

import json
import math

import numpy as np
import pytest
from answers import FEATURES, HOME, HOUSES, columns_of, fill, keys_of, nearest, on_both_paths, pairs

from knn_pg.reference import Reference

pytestmark = pytest.mark.installed

METRICS = [("euclidean", None), ("manhattan", None), ("cosine", None), ("chebyshev", None), ("minkowski", 3)]


@pytest.fixture
def homes(db, sql):
    sql.execute(HOUSES)
    return db.create_model("homes", table="houses", features=FEATURES, target="price")


@pytest.fixture
def oracle(homes, sql):
    return Reference(columns_of(sql, "houses", FEATURES), range(1, 301))


def test_the_documented_sql_gives_the_reference_answer(homes, oracle, sql):
    def keys(query):
        return [int(key) for (key,) in sql.execute(query)]

    unsold = keys("SELECT id FROM houses WHERE NOT sold AND id <> 42")
    like = dict(zip(FEATURES, sql.execute("SELECT beds, sqft, city FROM houses WHERE id = 42").fetchone(), strict=True))
    assert keys(
        """SELECT h.id FROM knn.similar('homes', '42', k => 5, filter => '{"sold": false}') n
           JOIN houses h ON h.id = n.key::bigint ORDER BY n.rank"""
    ) == keys_of(oracle.neighbors(like, 5, unsold))
    assert keys(f"SELECT key FROM knn.neighbors('homes', '{json.dumps(HOME)}', k => 5)") == keys_of(
        oracle.neighbors(HOME)
    )
    assert keys(
        """SELECT key FROM knn.neighbors('homes', '[3, 2000, "Oslo"]', among => ARRAY['7', '9', '12'])"""
    ) == keys_of(oracle.neighbors(HOME, among=[7, 9, 12]))
    predicted = sql.execute("SELECT knn.regress('homes', to_jsonb(l)) FROM houses l ORDER BY id").fetchall()
    rows = list(zip(*columns_of(sql, "houses", FEATURES).values(), strict=True))
    assert on_both_paths(lambda: homes.predict(rows)).tolist() == [each for (each,) in predicted]
    assert sql.execute("SELECT name FROM knn.models").fetchall() == [("homes",)]


def test_pages_radii_columns_and_several_keys(homes, oracle, sql):
    ranking = oracle.neighbors(HOME, 300)
    assert nearest(homes, [3, 2000, "Oslo"], 10_000) == ranking
    assert pairs(homes.neighbors(HOME, 5, offset=5)) == ranking[5:10]
    assert pairs(homes.neighbors(HOME, radius=1.5)) == [pair for pair in ranking if pair[1] <= 1.5]
    assert pairs(homes.neighbors(HOME, radius=ranking[9][1], offset=4)) == ranking[4:10]
    assert pairs(homes.neighbors(HOME, radius=math.inf)) == ranking
    assert homes.neighbors(HOME, radius=0) == homes.neighbors(HOME, offset=300) == []
    each = [dict(pairs(homes.similar(key, 300))) for key in (42, 43)]
    merged = sorted((min(d[key] for d in each), key) for key in range(1, 301) if key not in (42, 43))
    assert pairs(homes.similar([42, 43], k=5, offset=5)) == [(key, d) for d, key in merged[5:10]]
    assert keys_of(pairs(homes.similar([42, 43], radius=0.5))) == [key for d, key in merged if d <= 0.5]
    assert all(n.row == {"address": f"{n.key} High St"} for n in homes.similar(42, columns=["address"]))
    assert len(homes.similar(42, columns="*")[0].row) == 7


def test_each_filter_finds_what_its_sql_finds(homes, oracle, sql):
    cases = [
        ({"sold": None}, "sold IS NULL"),
        ({"sold": {"ne": True}}, "sold IS NOT TRUE"),
        ({"sold": {"ne": None}}, "sold IS NOT NULL"),
        ({"sold": {"in": [True, None]}}, "sold IS NOT FALSE"),
        ({"sold": {"not_in": [True, None]}}, "NOT sold"),
        ({"sold": {"not_in": [False]}}, "sold IS NOT FALSE"),
        ({"sold": False, "price": {"lt": 500_000}}, "NOT sold AND price < 500000"),
        ({"price": {"gte": 1e5, "lte": np.float32(2e5)}}, "price BETWEEN 1e5 AND 2e5"),
        ({"price": {"lt": math.inf}}, "price IS NOT NULL"),
        ({"beds": {"gt": 3.5, "lt": math.inf}}, "beds > 3"),
        ({"beds": {"in": np.array([1, 5])}, "city": {"not_in": {"Oslo"}}}, "beds IN (1, 5) AND city <> 'Oslo'"),
        ({"beds": {"in": []}}, "false"),
        ({"beds": {"not_in": []}}, "true"),
        ({"id": {"in": list(range(250, 20_000))}}, "id >= 250"),
        ({"city": "O'slo\\ %s $1"}, "false"),
    ]
    for filter, condition in cases:
        allowed = [key for (key,) in sql.execute(f"SELECT id FROM houses WHERE {condition}")]
        assert nearest(homes, HOME, 9, filter=filter) == oracle.neighbors(HOME, 9, allowed), filter
    assert nearest(homes, HOME, among=[]) == []
    assert nearest(homes, HOME, exclude=[]) == oracle.neighbors(HOME)
    assert nearest(homes, HOME, among=range(200, 50_000)) == oracle.neighbors(HOME, among=range(200, 301))
    assert nearest(homes, HOME, exclude=np.arange(4, 50_000)) == oracle.neighbors(HOME, among=[1, 2, 3])


def test_thousands_of_duplicates_are_ordered_by_key(db, sql):
    sql.execute("CREATE TABLE t AS SELECT i id, i % 2 x, i::float8 y FROM generate_series(10500, 1, -1) i")
    sql.execute("ALTER TABLE t ADD PRIMARY KEY (id)")
    model = db.create_model("m", "t", ["x"], "y")
    assert nearest(model, [0]) == [(key, 0) for key in (2, 4, 6, 8, 10)]
    assert keys_of(nearest(model, [1], 10_000)) == [*range(1, 10501, 2), *range(2, 9501, 2)]
    assert len(model.neighbors([1], radius=0)) == 5250


@pytest.mark.parametrize(("metric", "p"), METRICS)
def test_extreme_values_never_raise(db, sql, metric, p):
    values = [0, 5e-324, 1e-300, -1e-160, 1e-40, 1, -2.5, 1e20, 1e39, -1e99, 1e300, math.nan, -math.inf, None]
    rows = [(i, a, values[i * 5 % 8], 7, i, values[i % 9]) for i, a in enumerate(values * 2)]
    fill(sql, "t", "id int PRIMARY KEY, a float8, b float8, c int, d int, y float8", rows)
    table = columns_of(sql, "t", "abcd")
    for scaling, missing in [("none", "skip"), ("standard", "impute"), ("robust", "skip"), ("log", "impute")]:
        options = {"metric": metric, "p": p, "scaling": scaling, "missing": missing, "feature_weights": {"d": 0}}
        model = db.create_model("m", "t", list(table), "y", weights="distance", replace=True, **options)
        oracle = Reference(table, range(len(rows)), **options)
        queries = [dict(zip(table, (a, 1e-300, 7, 1e99), strict=True)) for a in (0, 1e-300, 3, 1e30, 1e100)]
        for query in queries:
            assert nearest(model, query, 30) == oracle.neighbors(query, 30), (scaling, query)
        predicted = [sql.execute("SELECT knn.regress('m', %s)", (json.dumps(q),)).fetchone()[0] for q in queries]
        assert on_both_paths(lambda: model.predict(queries)) == pytest.approx(predicted, abs=1e-200)  # noqa: B023
        assert np.isfinite(list(model.explain(queries[3]).shares.values())).all()
        assert model.status().skipped == (8 if missing == "skip" else 0)


def test_numerics_beyond_float64_never_raise(db, sql):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, x numeric, y numeric)")
    sql.execute("INSERT INTO t VALUES (1, 1e-400, 1e-400), (2, 1e400, 1), (3, 'NaN', 1), (4, 2, 4), (5, 3, 1e400)")
    model = db.create_model("m", "t", ["x"], "y", scaling="none", missing="skip")
    assert nearest(model, [0]) == [(1, 0), (4, 2), (5, 3)]
    assert pairs(model.similar(1)) == [(4, 2), (5, 3)]
    assert on_both_paths(lambda: model.predict([[0]])) == 2
    assert sql.execute("SELECT knn.regress('m', '[1e-400]')").fetchone() == (2,)


@pytest.mark.parametrize(("metric", "p"), METRICS)
def test_huge_values_meet_a_tiny_spread_without_overflow(db, sql, metric, p):
    fill(sql, "t", "id int PRIMARY KEY, a float8, b float8, c real", [(i, i * 1e-300, i * 1e-60, i) for i in range(9)])
    model = db.create_model("m", "t", list("abc"), metric=metric, p=p, feature_weights={"b": 1e12, "c": 1e-12})
    sql.execute("INSERT INTO t VALUES (9, 1e100, -1e100, 3e38), (10, 5e-324, 5e-324, 1e-45); SELECT knn.fold('m')")
    for query in ([1e100, 1e100, 1e100], [0, 0, 0], [1e-300, 1e-60, 1e-50]):
        assert len(nearest(model, query, 20)) == 11
        assert np.isfinite(list(model.explain(query, 20).shares.values())).all()
    assert len(model.similar([9, 10], 20)) == 9
    assert model.status().rows == 11
