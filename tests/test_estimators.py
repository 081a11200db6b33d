"""The scikit-learn drop-ins, against the originals."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import neighbors as theirs
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from knn_pg import estimators as ours
from knn_pg.errors import InvalidInput, KnnError

RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(300, 4)), RNG.normal(size=(40, 4))
VALUES = X[:, :2] + RNG.normal(size=(300, 2))
LABELS = np.array(["a", "b", "c"])[np.digitize(VALUES[:, 0], [-0.5, 0.5])]


def both(name, y=None, **options):
    return [getattr(module, name)(**options).fit(X, y) for module in (ours, theirs)]


@parametrize_with_checks([ours.KNeighborsClassifier(), ours.KNeighborsRegressor(), ours.NearestNeighbors()])
def test_scikit_learns_own_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ours.__all__)
def test_the_arguments_and_defaults_are_scikit_learns(name):
    assert getattr(ours, name)().get_params() == getattr(theirs, name)().get_params()


@pytest.mark.parametrize("queries", [QUERIES, None], ids=["new", "fitted"])
@pytest.mark.parametrize(
    "options",
    [
        *({"metric": name} for name in ("l2", "cityblock", "infinity", "cosine")),
        *({"p": p} for p in (1, 2, 3.5, np.inf)),
    ],
    ids=str,
)
def test_neighbours_and_graphs_match(options, queries):
    mine, original = both("NearestNeighbors", **options)
    assert mine.effective_metric_ == original.effective_metric_
    for got, expected in zip(mine.kneighbors(queries), original.kneighbors(queries), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6)
    for method in ("kneighbors_graph", "radius_neighbors_graph"):
        for mode in ("connectivity", "distance"):
            got, expected = (getattr(each, method)(queries, mode=mode) for each in (mine, original))
            assert type(got) is type(expected)
            np.testing.assert_allclose(got.toarray(), expected.toarray(), rtol=1e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix, pd.DataFrame])
def test_booleans_and_narrow_numbers_count_as_their_values(form):
    tables = [X > 0, (X * 20 + 130).astype(np.uint8), (X * 99).clip(-128, 127).astype(np.int8)]
    for x in tables + [X.astype(np.float16)] * (form is not sparse.csr_matrix):
        expected = theirs.NearestNeighbors(algorithm="kd_tree").fit(x.astype(float)).kneighbors(x.astype(float))[0]
        np.testing.assert_allclose(ours.NearestNeighbors().fit(form(x)).kneighbors(form(x))[0], expected, rtol=1e-6)


@pytest.mark.parametrize("radius", [0, 0.8, 2.5, np.inf])
def test_a_radius_query_finds_every_row_however_many(radius):
    got, expected = (each.radius_neighbors(QUERIES, radius, sort_results=True) for each in both("NearestNeighbors"))
    assert got[1].shape == expected[1].shape
    assert [list(each) for each in got[1]] == [list(each) for each in expected[1]]
    np.testing.assert_allclose(np.concatenate(got[0]), np.concatenate(expected[0]), rtol=1e-6)


def test_a_row_at_exactly_the_radius_counts_and_a_duplicate_is_not_oneself():
    search = ours.NearestNeighbors(radius=0.1).fit([[0], [0], [0.1], [0.2001]])
    assert [list(each) for each in search.radius_neighbors()[1]] == [[1, 2], [0, 2], [0, 1], []]
    assert search.kneighbors(n_neighbors=1, return_distance=False)[:2].tolist() == [[1], [0]]


@pytest.mark.parametrize("queries", [QUERIES, X[:9], None], ids=["new", "known", "fitted"])
@pytest.mark.parametrize("weights", ["uniform", "distance", None, lambda d: np.exp(-d)])
def test_predictions_match_for_one_output_or_several(weights, queries):
    for y in (LABELS, VALUES > 0, np.digitize(VALUES, [0, 1])):
        mine, original = both("KNeighborsClassifier", y, n_neighbors=4, weights=weights)
        np.testing.assert_array_equal(mine.predict(queries), original.predict(queries), strict=True)
        np.testing.assert_allclose(mine.predict_proba(queries), original.predict_proba(queries), atol=1e-6)
    for y in (VALUES[:, 0], VALUES[:, :1], VALUES):
        mine, original = both("KNeighborsRegressor", y, weights=weights)
        np.testing.assert_allclose(mine.predict(queries), original.predict(queries), atol=1e-6, strict=True)


def test_a_grid_search_over_a_pipeline_needs_only_the_import_changed():
    grid = {"kneighborsclassifier__n_neighbors": [1, 8], "kneighborsclassifier__p": [1, 2]}
    mine, original = (
        GridSearchCV(make_pipeline(StandardScaler(), module.KNeighborsClassifier()), grid).fit(X, LABELS)
        for module in (ours, theirs)
    )
    assert list(mine.cv_results_["mean_test_score"]) == list(original.cv_results_["mean_test_score"])
    assert list(pickle.loads(pickle.dumps(mine)).predict(QUERIES)) == list(original.predict(QUERIES))


@pytest.mark.parametrize("name", ours.__all__)
def test_estimator_is_accepted_where_scikit_learns_class_is_required(name):
    estimator, original = both(name, VALUES[:, 0] > 0)
    assert isinstance(estimator, type(original))
    for include_self in (True, False):
        actual, expected = (theirs.kneighbors_graph(x, 3, include_self=include_self) for x in (estimator, original))
        np.testing.assert_array_equal(actual.toarray(), expected.toarray())
    refitted = theirs.NearestNeighbors().fit(estimator)
    np.testing.assert_array_equal(refitted.kneighbors(QUERIES)[1], original.kneighbors(QUERIES)[1])


def test_classifier_supports_the_calls_of_imbalanced_learns_samplers():
    """Runs without that library: its samplers clone an instance of scikit-learn's class and refit it on subsets."""
    y, results = (VALUES[:, 0] > 1).astype(int), []
    for module in (ours, theirs):
        estimator = module.KNeighborsClassifier(n_neighbors=3)
        assert isinstance(estimator, theirs.KNeighborsClassifier)
        estimator = clone(estimator).set_params(n_neighbors=1, n_jobs=None)
        selected_indices = [*np.flatnonzero(y), np.flatnonzero(y == 0)[0]]
        for index in np.flatnonzero(y == 0)[:50]:  # As CondensedNearestNeighbour does.
            if estimator.fit(X[selected_indices], y[selected_indices]).predict(X[[index]])[0] != y[index]:
                selected_indices.append(index)
        estimator.set_params(n_neighbors=3).fit(X, y)  # As NeighbourhoodCleaningRule does.
        neighbor_indices = estimator.kneighbors(X, n_neighbors=estimator.n_neighbors + 1, return_distance=False)
        results.append((selected_indices, estimator.predict(X).tolist(), neighbor_indices.tolist()))
    assert results[0] == results[1]
    assert len(results[0][0]) > y.sum() + 1


@pytest.mark.parametrize(
    ("sampler_name", "estimator_name"),
    [
        ("CondensedNearestNeighbour", "KNeighborsClassifier"),
        ("OneSidedSelection", "KNeighborsClassifier"),
        ("NeighbourhoodCleaningRule", "KNeighborsClassifier"),
        ("NeighbourhoodCleaningRule", "NearestNeighbors"),
        ("EditedNearestNeighbours", "NearestNeighbors"),
        ("AllKNN", "NearestNeighbors"),
        ("NearMiss", "NearestNeighbors"),
    ],
)
def test_imbalanced_learn_selects_the_same_rows(sampler_name, estimator_name):
    # Not in the test extra, because its dependency sklearn-compat requires scikit-learn < 1.10.
    samplers = pytest.importorskip("imblearn.under_sampling")
    options = {"random_state": 0, "edited_nearest_neighbours": samplers.EditedNearestNeighbours()}
    selected_indices = []
    for module in (ours, theirs):
        sampler = getattr(samplers, sampler_name)(n_neighbors=getattr(module, estimator_name)(n_neighbors=3))
        sampler.set_params(**{name: value for name, value in options.items() if name in sampler.get_params()})
        sampler.fit_resample(X, (VALUES[:, 0] > 1).astype(int))
        selected_indices.append(sampler.sample_indices_.tolist())
    assert selected_indices[0] == selected_indices[1]
    assert len(selected_indices[0]) < len(X)


def test_exactly_k_rows_vote_when_more_are_tied():
    x, y = np.zeros((10, 1)), np.array([0, 0, 1] + [1] * 7)
    assert ours.KNeighborsClassifier(3).fit(x, y).predict_proba([[0]])[0] == pytest.approx([2 / 3, 1 / 3])
    assert ours.KNeighborsRegressor(3).fit(x, y).predict([[1]]) == pytest.approx([1 / 3])


def test_a_models_limits_on_k_and_features_do_not_apply():
    rng = np.random.default_rng(0)
    for x, k in ((rng.normal(size=(50, 900)), 3), (rng.normal(size=(10_050, 2)), 10_010)):
        got, expected = (m.NearestNeighbors(n_neighbors=k).fit(x).kneighbors(x[:2] + 0.1)[0] for m in (ours, theirs))
        np.testing.assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"metric": "precomputed"}, X, "no metric"),
        ({"metric": np.dot}, X, "no metric"),
        ({"metric_params": {"w": [1, 2, 3, 4]}}, X, "metric_params"),
        ({"p": 0.5}, X, "p is 0.5"),
        ({"algorithm": "magic"}, X, "no algorithm"),
        ({"weights": "gaussian"}, X, "no weights"),
        ({"weights": np.zeros_like}, X, "only zeros"),
        ({"n_neighbors": 0}, X, "n_neighbors"),
        ({"n_neighbors": 301}, X, "only 300"),
        ({}, X * 1e40, "Scale its columns"),
        ({}, sparse.csr_matrix((300, 10**6)), "TruncatedSVD"),
    ],
)
def test_what_we_lack_is_refused(options, x, message):
    with pytest.raises(InvalidInput, match=message):
        ours.KNeighborsClassifier(**options).fit(x, LABELS).predict(x)


def test_iris_needs_no_compiler_and_no_database_driver():
    script = """
import sys
from sklearn.datasets import load_iris
from knn_pg.estimators import KNeighborsClassifier
x, y = load_iris(return_X_y=True)
print(KNeighborsClassifier().fit(x, y).score(x, y) > 0.9, {"numba", "psycopg"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"True", b"set()"]


def in_sql(sql, function, queries):
    statement = f"SELECT knn.{function}('stored', %s::jsonb)"
    return [sql.execute(statement, [json.dumps(query)]).fetchone()[0] for query in queries.tolist()]


@pytest.mark.parametrize("options", [{}, {"n_neighbors": 4, "p": 3, "weights": "distance"}], ids=str)
def test_a_stored_estimator_predicts_the_same_in_sql(db, sql, options):
    x, queries = X, QUERIES  # Without ties, for which a model has its own voting rule.
    classifier = ours.KNeighborsClassifier(**options).fit(x, LABELS)
    classifier.to_model(db, "stored")
    assert in_sql(sql, "classify", queries) == list(classifier.predict(queries))
    regressor = ours.KNeighborsRegressor(**options).fit(x, VALUES[:, 0])
    regressor.to_model(db, "stored", replace=True)
    np.testing.assert_allclose(in_sql(sql, "regress", queries), regressor.predict(queries), atol=1e-12)


def test_stored_estimator_orders_tied_neighbors_the_same(db):
    estimator = ours.NearestNeighbors().fit(X.round())
    keys = estimator.to_model(db, "stored").kneighbors(QUERIES.round())[1]
    np.testing.assert_array_equal(keys - 1, estimator.kneighbors(QUERIES.round())[1])


def test_stored_rows_keep_their_column_names_and_count_from_one(db, sql):
    search = ours.NearestNeighbors().fit(pd.DataFrame(X, columns=["id", "b", "c", "d"]))
    model = search.to_model(db, "stored", table="points")
    assert sql.execute("SELECT id, b FROM points WHERE id_ = 1").fetchone() == tuple(X[0, :2])
    assert [each.key - 1 for each in model.similar(1)] == list(search.kneighbors()[1][0])


def test_a_failed_store_leaves_what_was_there(db, sql):
    ours.KNeighborsClassifier().fit(X, LABELS).to_model(db, "stored")
    before = in_sql(sql, "classify", QUERIES)
    too_wide = ours.NearestNeighbors().fit(np.eye(600))
    for options in ({"replace": True}, {"table": "other"}):
        with pytest.raises(KnnError):
            too_wide.to_model(db, "stored", **options)
    assert sql.execute("SELECT to_regclass('other')").fetchone() == (None,)
    assert in_sql(sql, "classify", QUERIES) == before
