"""Votes follow scikit-learn, in SQL and in batches."""

import json

import numpy as np
import pytest
from answers import FEATURES, HOME, HOUSES, fill, on_both_paths
from sklearn import neighbors, preprocessing
from sklearn.pipeline import make_pipeline

pytestmark = pytest.mark.installed

SCALERS = {
    "standard": preprocessing.StandardScaler,
    "minmax": preprocessing.MinMaxScaler,
    "robust": preprocessing.RobustScaler,
}
RNG = np.random.default_rng(0)
X, QUERIES = (RNG.normal(size=(n, 3)) * [1, 10, 100] for n in (400, 40))
LABELS, AMOUNTS = np.digitize(X[:, 0], [0, 1.2]) + 8, X[:, :2] + RNG.normal(size=(400, 2))


@pytest.fixture
def create(db, sql):
    rows = zip(range(400), *X.T.tolist(), LABELS.tolist(), (X[:, 1] > 0).tolist(), *AMOUNTS.T.tolist(), strict=True)
    fill(sql, "t", "id int PRIMARY KEY, a float8, b float8, c float8, label int, up bool, y float8, z float8", rows)
    return lambda target, **options: db.create_model("m", "t", list("abc"), target, replace=True, **options)


def in_sql(sql, call):
    query = f"SELECT knn.{call} FROM jsonb_array_elements(%s) q"
    return [each for (each,) in sql.execute(query, (json.dumps(QUERIES.tolist()),))]


@pytest.mark.parametrize(
    ("scaling", "metric", "weights"),
    [("standard", "euclidean", "uniform"), ("minmax", "cosine", "distance"), ("robust", "manhattan", "distance")],
)
def test_predictions_equal_a_scikit_learn_pipeline(create, sql, scaling, metric, weights):
    def theirs(estimator, y):
        return make_pipeline(SCALERS[scaling](), estimator(4, metric=metric, weights=weights)).fit(X, y)

    options = {"k": 4, "scaling": scaling, "metric": metric, "weights": weights}
    model, pipeline = create("label", task="classification", **options), theirs(neighbors.KNeighborsClassifier, LABELS)
    expected = pipeline.predict(QUERIES).tolist()
    assert on_both_paths(lambda: model.predict(QUERIES)).tolist() == expected
    assert in_sql(sql, "classify('m', q)::int") == expected
    assert on_both_paths(lambda: model.predict_proba(QUERIES)) == pytest.approx(
        pipeline.predict_proba(QUERIES), abs=1e-6
    )
    assert model.transform(QUERIES) == pytest.approx(pipeline[0].transform(QUERIES))
    model, expected = create(["y", "z"], **options), theirs(neighbors.KNeighborsRegressor, AMOUNTS).predict(QUERIES)
    assert on_both_paths(lambda: model.predict(QUERIES)) == pytest.approx(expected, abs=1e-5)
    assert in_sql(sql, "regress('m', q, target => 'z')") == model.predict(QUERIES)[:, 1].tolist()


def test_class_weights_multiply_the_votes(create, sql):
    plain = create("label", task="classification").predict_proba(QUERIES)
    for given, factors in [("balanced", 1 / np.bincount(LABELS)[8:]), ({10: 4}, [1, 1, 4])]:
        model, votes = create("label", task="classification", class_weight=given), plain * factors
        model.refresh()
        shares = on_both_paths(lambda: model.predict_proba(QUERIES))  # noqa: B023
        assert shares == pytest.approx(votes / votes.sum(axis=1, keepdims=True))
        assert in_sql(sql, "classify('m', q)::int") == model.predict(QUERIES).tolist() == list(votes.argmax(axis=1) + 8)


def test_several_labels_keep_their_types(create, sql):
    model = create(["label", "up"], task="classification", weights="distance")
    assert on_both_paths(lambda: model.predict(X[:5])).tolist() == [[LABELS[i], X[i, 1] > 0] for i in range(5)]
    assert [each.tolist() for each in model.classes] == [[8, 9, 10], [False, True]]
    assert [each.shape for each in on_both_paths(lambda: model.predict_proba(QUERIES))] == [(40, 3), (40, 2)]
    assert model.explain(X[0]).prediction == {"label": LABELS[0], "up": X[0, 1] > 0}
    assert on_both_paths(lambda: model.predict(X[:1], among=[])).tolist() == [[None, None]]
    assert in_sql(sql, "classify('m', q, among => '{}', target => 'up')") == [None] * 40


def test_tuning_stores_the_best_and_auto_uses_it(create, sql):
    model = create("label", task="classification")
    result = model.tune(k=range(1, 31), cv=5, apply=True)
    assert model.k == result.best_params["k"] == len(sql.execute("SELECT knn.neighbors('m', '[0, 0, 0]')").fetchall())
    assert create("label", task="classification", k="auto").k == model.tune().best_params["k"]
    weights = create("label", task="classification", feature_weights="auto").status().feature_weights
    assert weights["a"] > 2 * max(weights["b"], weights["c"])
    assert "baseline" in str(model.evaluate(cv=5))


def test_intervals_cover_new_rows(create):
    model, rng = create("y"), np.random.default_rng(1)
    fresh = rng.normal(size=(400, 3)) * [1, 10, 100]
    low, high = on_both_paths(lambda: model.predict_interval(fresh, coverage=0.9))
    actual = fresh[:, 0] + rng.normal(size=400)
    assert 0.85 < np.mean((low <= actual) & (actual <= high)) < 0.95


def test_explanations_add_up_and_print(db, sql):
    sql.execute(HOUSES)
    model = db.create_model("homes", "houses", FEATURES, "price", weights="distance")
    why = model.explain(HOME)
    assert why.prediction == model.predict([HOME])[0]
    assert sum(each.vote * each.target for each in why.neighbors) == pytest.approx(why.prediction)
    assert sum(why.shares.values()) == pytest.approx(1)
    assert all(name in str(result) for name in FEATURES for result in (why, model.status()))
    assert model.explain(HOME, among=[]).prediction is None
