"""Evaluation, tuning, learned weights and intervals, against scikit-learn where it has the same thing."""

import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics
from sklearn.datasets import load_iris
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.impute import SimpleImputer
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    LeaveOneOut,
    ShuffleSplit,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_predict,
    cross_val_score,
)
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from knn_pg._engine.index import Index
from knn_pg._math.examples import Examples
from knn_pg._math.rows import Rows
from knn_pg._math.scaling import Space
from knn_pg._math.voting import regress
from knn_pg._recipe.recipe import Column, Feature, Recipe
from knn_pg._tuning import folds, importance, validation
from knn_pg._tuning.evaluation import evaluate
from knn_pg._tuning.importance import learn_weights
from knn_pg._tuning.intervals import calibrate
from knn_pg._tuning.tuning import applied, tune
from knn_pg.errors import InvalidInput

pytestmark = [pytest.mark.installed, pytest.mark.filterwarnings("error::RuntimeWarning")]


def problem(x, y, **options):
    """Floats are regressed; anything else is classified."""
    y = np.asarray(y).reshape(len(x), -1)
    features = tuple(Feature(f"x{j}") for j in range(x.shape[1]))
    recipe = Recipe(features, targets=tuple(Column(f"y{t}") for t in range(y.shape[1])), task="regression")
    if y.dtype == float:
        return replace(recipe, **options), Examples(Rows.of(x), y)
    classes, labels = zip(*(np.unique(each, return_inverse=True) for each in y.T), strict=True)
    examples = Examples(Rows.of(x), np.column_stack(labels), classes)
    return replace(recipe, task="classification", **options), examples


def data(classes=0, rows=203, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3)) * [1, 50, 0.1]
    y = x[:, 0] + x[:, 1] / 50 + rng.normal(size=rows)
    cuts = np.linspace(0, 1, classes + 1)[1:-1] ** (1.5 if classes < 5 else 1)
    return x, np.digitize(y, np.quantile(y, cuts)) if classes else y


def theirs(y, **options):
    kind = KNeighborsRegressor if y.dtype == float else KNeighborsClassifier
    return Pipeline([("scale", StandardScaler()), ("knn", kind(**options))])


def splitter(y, seed=0):
    return (KFold if y.dtype == float else StratifiedKFold)(5, shuffle=True, random_state=seed)


def neighbours(recipe, train, queries, k):
    space = Space.fit(recipe, train.rows)
    return Index(space, space.prepare(train.rows)).search(space.prepare(queries.rows), k)


@pytest.mark.parametrize(
    ("classes", "scoring"),
    [
        *((2, name) for name in ("accuracy", "f1", "roc_auc", "precision", "recall", "average_precision")),
        *((classes, "neg_log_loss") for classes in (2, 4, 25)),
        (2, "neg_brier_score"),
        *((4, name) for name in ("balanced_accuracy", "f1_macro", "f1_weighted", "f1_micro")),
        *((4, name) for name in ("roc_auc_ovr", "roc_auc_ovr_weighted", "precision_macro")),
        *((25, name) for name in ("balanced_accuracy", "roc_auc_ovr")),
        *((0, name) for name in ("neg_mean_absolute_error", "neg_root_mean_squared_error", "r2")),
        *((0, name) for name in ("neg_mean_squared_error", "neg_mean_absolute_percentage_error")),
    ],
)
@pytest.mark.filterwarnings("ignore:Precision is ill-defined")
def test_tuning_scores_equal_a_grid_search(classes, scoring):
    x, y = data(classes)
    y = 1 - y if classes == 2 else y  # scikit-learn's scores are about class 1, and ours about the rarer one.
    ks, weights = [1, 2, 6, 11], ["uniform", "distance"]
    ours = tune(*problem(x, y), k=ks, weights=weights, scoring=scoring, seed=3)
    grid = {"knn__n_neighbors": ks, "knn__weights": weights}
    search = GridSearchCV(theirs(y), grid, cv=splitter(y, 3), scoring=scoring, refit=False).fit(x, y)
    results = sorted(ours.results, key=lambda each: each["k"])
    for name, column in (("score", "mean_test_score"), ("std", "std_test_score")):
        np.testing.assert_allclose([each[name] for each in results], search.cv_results_[column], rtol=1e-5)
    assert ours.best_score == pytest.approx(search.best_score_)


def test_tuning_covers_metrics_and_scalings_and_the_best_can_be_applied():
    x, y = data()
    recipe, examples = problem(x, y, metric="minkowski", p=3)
    result = tune(recipe, examples, k=(3, 9), metric=["manhattan", "minkowski"], scaling=["none", "minmax"])
    assert len(result.results) == 8
    for each in result.results:
        model = theirs(y, n_neighbors=each["k"], p=1 if each["metric"] == "manhattan" else 3)
        model.set_params(scale=MinMaxScaler() if each["scaling"] == "minmax" else None)
        expected = cross_val_score(model, x, y, cv=splitter(y), scoring="neg_mean_absolute_error")
        assert each["score"] == pytest.approx(-expected.mean())
    assert result.best_score == min(each["score"] for each in result.results)
    assert evaluate(applied(recipe, result.best_params), examples).mae == pytest.approx(result.best_score)


def test_a_classification_is_reported_as_scikit_learn_would_beside_its_baseline():
    x, y = data(3)
    y = np.array(["low", "mid", "top"])[y]
    result = evaluate(*problem(x, y))
    names = {"accuracy": "accuracy", "balanced_accuracy": "balanced_accuracy", "auc": "roc_auc_ovr"}
    for ours, name in (names | {"f1": "f1_macro"}).items():
        for model, scores in ((theirs(y), result.scores), (DummyClassifier(), result.baseline)):
            assert scores[ours] == pytest.approx(cross_val_score(model, x, y, cv=splitter(y), scoring=name).mean())
    predicted = cross_val_predict(theirs(y), x, y, cv=splitter(y))
    assert result.confusion_matrix == metrics.confusion_matrix(y, predicted).tolist()
    expected = metrics.classification_report(y, predicted, output_dict=True)
    for label in result.labels:
        assert list(result.report[label].values()) == pytest.approx(list(expected[label].values()))


@pytest.mark.parametrize("as_pairs", [False, True])
def test_any_splitter_gives_the_folds(as_pairs):
    x, y = data()
    cv = TimeSeriesSplit(4) if as_pairs else ShuffleSplit(4, random_state=0)
    result = evaluate(*problem(x, y), cv=cv.split(x) if as_pairs else cv)
    assert result.r2 == pytest.approx(cross_val_score(theirs(y), x, y, cv=cv).mean())
    assert result.baseline["r2"] == pytest.approx(cross_val_score(DummyRegressor(), x, y, cv=cv).mean())


@pytest.mark.parametrize("cv", ["loo", LeaveOneOut(), 40])
def test_leave_one_out_refits_the_scaling_of_a_small_table(cv):
    x, y = data(2, rows=40)
    x[0] *= 30
    chances = cross_val_predict(theirs(y), x, y, cv=LeaveOneOut(), method="predict_proba")[:, 1]
    result = evaluate(*problem(x, y), cv=cv)
    assert result.auc == pytest.approx(metrics.roc_auc_score(y, chances))
    assert result.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(y, chances > 0.5))
    assert not result.notes


def test_leave_one_out_says_when_it_fits_once(monkeypatch):
    monkeypatch.setattr(folds, "_MOST_REFITS", 10)
    x, y = data()
    result = evaluate(*problem(x, y), cv="loo")
    predicted = KNeighborsRegressor().fit(StandardScaler().fit_transform(x), y).predict(None)
    assert result.rmse == pytest.approx(metrics.root_mean_squared_error(y, predicted))
    assert "not refitted" in str(result)


@pytest.mark.parametrize("class_weight", ["balanced", {"rare": 3.5}])
@pytest.mark.parametrize("cv", [StratifiedKFold(3), LeaveOneOut()])
def test_class_weights_are_those_of_each_training_fold(class_weight, cv):
    x, y = data(rows=80)
    y = np.where(y > 1.2, "rare", "common")
    predicted = np.empty_like(y)
    for train, test in cv.split(x, y):
        model = theirs(y).fit(x[train], y[train])
        boost = 1 / np.unique(y[train], return_counts=True)[1] if class_weight == "balanced" else [1, 3.5]
        predicted[test] = model.classes_[(model.predict_proba(x[test]) * boost).argmax(axis=1)]
    result = evaluate(*problem(x, y, class_weight=class_weight), cv=cv)
    assert result.confusion_matrix == metrics.confusion_matrix(y, predicted).tolist()


def test_only_rows_of_the_same_group_vote_and_a_lone_row_gets_the_baseline():
    groups = np.append(np.arange(30) // 3, 99)
    y = groups * 1.0
    recipe, examples = problem(data(rows=31)[0], y)
    result = evaluate(recipe, examples._replace(groups=groups), cv="loo")
    assert result.mae == pytest.approx((99 - y.mean()) / 31)
    assert "had no neighbour" in result.notes[0]


def test_missing_values_are_skipped_or_imputed_inside_each_fold():
    x, y = data()
    x[::7, 1] = np.nan
    whole = ~np.isnan(x[:, 1])
    assert evaluate(*problem(x, y)).scores == evaluate(*problem(x[whole], y[whole])).scores
    model = theirs(y)
    model.steps.insert(1, ("impute", SimpleImputer()))
    expected = cross_val_score(model, x, y, cv=splitter(y)).mean()
    assert evaluate(*problem(x, y, missing="impute")).r2 == pytest.approx(expected)


def test_several_targets_are_scored_each_and_averaged():
    x, y = data()
    both = np.column_stack([y, x[:, 2]])
    result = evaluate(*problem(x, both))
    assert result.r2 == pytest.approx(cross_val_score(theirs(y), x, both, cv=splitter(y)).mean())
    assert result.targets["y0"].scores == pytest.approx(evaluate(*problem(x, y)).scores)
    labels = problem(x, both > 0)
    assert tune(*labels, k=5).best_score == pytest.approx(evaluate(*labels).balanced_accuracy)


@pytest.mark.parametrize("cv", [5, "loo"])
def test_small_blocks_change_no_score_but_auc_and_that_little(cv, monkeypatch):
    task = problem(*data(2, rows=600))
    whole = evaluate(*task, cv=cv)
    monkeypatch.setattr(validation, "NEIGHBOURS_AT_ONCE", 300)
    parted = evaluate(*task, cv=cv)
    assert (parted.f1, parted.confusion_matrix) == (whole.f1, whole.confusion_matrix)
    assert parted.auc == pytest.approx(whole.auc, abs=0.02)
    assert "AUC" in parted.notes[0]


def test_a_large_table_samples_its_queries_and_says_so(monkeypatch):
    monkeypatch.setattr(folds, "MOST_QUERIES", 100)
    result = tune(*problem(*data(rows=500)))
    assert (result.rows, result.scored) == (500, 100)
    assert "sample of 100 rows" in str(result)


def test_the_default_score_keeps_a_rare_class_alive():
    rng = np.random.default_rng(1)
    y = np.arange(600) % 25 == 0
    recipe, examples = problem(rng.normal(size=(600, 2)) + y[:, None], y)

    def recall(**options):
        return evaluate(applied(recipe, tune(recipe, examples, **options).best_params), examples).report[True]["recall"]

    assert recall() > recall(scoring="accuracy")


def test_k_reaches_past_the_root_prefers_odd_and_never_exceeds_a_fold():
    assert max(each["k"] for each in tune(*problem(*data(rows=1600))).results) > 40
    y = np.arange(20) % 2
    apart = problem(data(rows=20)[0] * 1e-6 + y[:, None], y)
    result = tune(*apart, k=[2, 4, 5, 7, 17, 30])
    assert result.best_params == {"k": 5}
    assert [each["k"] for each in result.results] == [2, 4, 5, 7]
    assert "No k above 16" in str(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 500}, "Too few rows"),
        ({"k": []}, "k is empty"),
        ({"k": [0]}, "whole number"),
        ({"cv": 1}, "2 folds or more"),
        ({"cv": 999}, "too few for 999 folds"),
        ({"cv": "five"}, "number of folds"),
        ({"cv": [([0, 1], [1, 2])]}, "vote for themselves"),
        ({"cv": [([0], [999])]}, "cannot split"),
        ({"scoring": "mae"}, "no classification score"),
        ({"weights": "gaussian"}, "no weights"),
        ({"metric": "minkowski"}, "no p"),
        ({"scaling": {"nope": "log"}}, "'nope'"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(InvalidInput, match=message):
        tune(*problem(*data(2)), **options)


@pytest.mark.parametrize("action", [evaluate, tune, learn_weights])
def test_too_few_rows_one_class_and_no_target_are_errors(action):
    x, y = data(2)
    recipe, examples = problem(x, y)
    for task, message in [
        ((recipe, examples.take(slice(0))), "Too few rows"),
        (problem(x, y * 0), "one class"),
        ((replace(recipe, targets=()), examples), "no target"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            action(*task)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("y", "kind"), [([0] * 18 + [1] * 2, StratifiedKFold), ([*range(10)] * 2, KFold)])
def test_classes_too_rare_for_every_fold_are_split_without_complaint(y, kind):
    x = np.arange(20.0)[:, None]
    ours = folds.plan_folds(*problem(x, y), cv=5, seed=1).folds
    with warnings.catch_warnings(action="ignore"):
        expected = list(kind(5, shuffle=True, random_state=1).split(x, y))
    for fold, (train, test) in zip(ours, expected, strict=True):
        assert np.array_equal(np.flatnonzero(fold.train), train) and np.array_equal(fold.test, test)


def test_leave_one_out_does_without_scikit_learn():
    script = """
import sys, numpy as np
from knn_pg._tuning.evaluation import *
from knn_pg._tuning.tuning import *
from knn_pg._math.rows import Rows
from knn_pg._recipe.recipe import Column
recipe = Recipe((Feature("x"),), targets=(Column("y"),))
examples = Examples(Rows.of(np.arange(20.0)[:, None]), np.arange(20)[:, None] // 10, (np.arange(2),))
print(tune(recipe, examples, cv="loo").best_score > 0.5, evaluate(recipe, examples, cv="loo").auc > 0.5)
print("sklearn" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"True", b"True", b"False"]


def test_twenty_noise_columns_cost_iris_under_three_points():
    x, y = load_iris(return_X_y=True)
    noisy = problem(np.hstack([x, np.random.default_rng(0).normal(size=(150, 20))]), y)
    clean = evaluate(*problem(x, y)).accuracy
    assert evaluate(*noisy).accuracy < clean - 0.1
    assert evaluate(replace(noisy[0], learned=True), noisy[1]).accuracy > clean - 0.03


@pytest.mark.parametrize("useful", ["number", "category", "tags", "vector"])
def test_weights_are_learned_for_every_kind_of_feature(useful):
    rng = np.random.default_rng(0)
    kinds = ["vector", "category", "number", "tags"]
    causes = {kind: rng.integers(0, 4, 300) for kind in kinds}
    rows = Rows.of(
        causes["number"][:, None] * 1e6,
        [causes["category"]],
        [[np.array([cause, 10 + rng.integers(9)]) for cause in causes["tags"]]],
        [np.eye(40)[causes["vector"]] + 0.1 * rng.normal(size=(300, 40))],
    )
    features = tuple(Feature(kind, kind=kind, dims=40 if kind == "vector" else 1) for kind in kinds)
    recipe = Recipe(features, targets=(Column("y"),), task="regression")
    examples = Examples(rows, causes[useful][:, None] + 0.05 * rng.normal(size=(300, 1)))
    learned = learn_weights(recipe, examples)
    assert max(learned.features, key=lambda feature: feature.weight).name == useful


def test_weights_that_do_not_help_are_not_kept():
    y = np.arange(100) % 2
    recipe, examples = problem(data(rows=100)[0] * 1e-4 + y[:, None], y)
    assert learn_weights(recipe, examples) is recipe


def test_no_row_helps_to_learn_the_weights_that_score_it(monkeypatch):
    monkeypatch.setattr(importance, "_TREES", 1)
    monkeypatch.setattr(importance, "_POWERS", (0.5,))
    x = np.random.default_rng(0).normal(size=(100, 4))
    recipe, examples = problem(x, y := x[:, 0] + 0.3 * x[:, 1], learned=True)
    errors, left_out = [], []
    for train, test in splitter(y).split(x):
        weights = [feature.weight for feature in learn_weights(recipe, examples.take(train)).features]
        assert weights[0] > weights[3]
        z = StandardScaler().fit(x[train]).transform(x) * weights
        errors += [*(KNeighborsRegressor().fit(z[train], y[train]).predict(z[test]) - y[test])]
        left_out += [*(KNeighborsRegressor().fit(z, y).predict(None) - y)[test]]
    found = [evaluate(learn_weights(recipe, examples), examples, cv=cv).mae for cv in (5, "loo")]
    assert found == pytest.approx(np.abs([errors, left_out]).mean(axis=1))


def test_intervals_cover_as_promised_and_widen_where_neighbours_disagree():
    rng = np.random.default_rng(0)
    x = rng.random((4000, 1))
    y = 5 * x[:, 0] + rng.normal(size=4000) * (0.1 + x[:, 0])
    recipe, examples = problem(x, y)
    train, test, ones = examples.take(slice(2000)), examples.take(slice(2000, None)), np.ones((2000, 5))
    own = neighbours(recipe, train, train, 6).without(np.arange(2000))
    calibration = calibrate(y[own.positions], ones, y[:2000])
    values = y[neighbours(recipe, train, test, 5).positions]
    for coverage in (0.5, 0.9):
        low, high = calibration.interval(values, ones, coverage)
        assert np.mean((low <= y[2000:]) & (y[2000:] <= high)) == pytest.approx(coverage, abs=0.03)
    np.testing.assert_allclose((low + high) / 2, regress(values, ones))
    noisy = x[2000:, 0] > 0.5
    assert (high - low)[noisy].mean() > 1.5 * (high - low)[~noisy].mean()


def test_an_interval_is_refused_where_the_rows_cannot_support_it():
    calibration = calibrate(np.arange(5.0)[:, None], np.ones((5, 1)), np.zeros(5))
    for coverage, message in [(0.9, "takes 9 rows"), (1, "between 0 and 1"), (90, "between 0 and 1")]:
        with pytest.raises(InvalidInput, match=message):
            calibration.interval(np.ones((1, 1)), np.ones((1, 1)), coverage)
    assert np.isnan(calibration.interval(np.ones((1, 1)), np.zeros((1, 1)), 0.5)).all()
