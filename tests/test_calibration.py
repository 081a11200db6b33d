"""Under auto=True, probabilities are calibrated, and equal on every path."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import force_path, rows_read

import knn_pg
from knn_pg import reference
from knn_pg._search import one_row

pytestmark = pytest.mark.installed

FEATURES = ["x", "shelf"]
FIXED_OPTIONS = {
    "auto": True,
    "scaling": "standard",
    "metric": "euclidean",
    "k": 7,
    "weights": "uniform",
    "adjust": False,
}
QUERIES = [{"x": x, "shelf": shelf} for x, shelf in ((-3, 0), (0.1, 1), (1.7, 2), (4, 3))]


def make_cases(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count).round(1)  # Rounded, so that rows tie.
    true_probability = 1 / (1 + np.exp(3.5 - 1.5 * x))
    is_positive = rng.random(row_count) < true_probability
    grade = np.digitize(x + rng.normal(size=row_count), [-1, 1, 2.5]) * 5
    columns = {"x": x, "shelf": rng.integers(0, 4, row_count), "grade": grade, "is_positive": is_positive}
    return pd.DataFrame(columns).assign(tenant=np.arange(row_count) % 2, true_probability=true_probability)


@pytest.fixture
def cases(db):
    cases = make_cases(400)
    db.load(cases, "cases")
    return cases


def get_sql_probabilities(sql, query, arguments=""):
    return dict(sql.execute(f"SELECT * FROM knn.probabilities('m', %s{arguments})", [json.dumps(query)]).fetchall())


@pytest.mark.parametrize("options", [{}, {"k": 15}])
def test_log_loss_of_a_rare_class_is_close_to_the_optimum(db, options):
    db.load(make_cases(1500), "cases")
    model, new_cases = db.create_model("m", "cases", FEATURES, "is_positive", auto=True, **options), make_cases(4000, 1)
    probabilities = model.predict_proba(new_cases, probability_of=True)
    loss = log_loss(new_cases.is_positive, probabilities)
    assert probabilities.min() > 0 and probabilities.max() < 1
    assert loss < 1.15 * log_loss(new_cases.is_positive, new_cases.true_probability)
    assert probabilities.mean() == pytest.approx(new_cases.is_positive.mean(), abs=0.015)
    assert model.evaluate(3).log_loss == pytest.approx(loss, rel=0.2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "distance", "class_weight": "balanced"},
        {"weights": "kernel", "adjust": True, "class_weight": {15: 3}},
    ],
)
def test_every_path_equals_the_reference(db, sql, cases, monkeypatch, options):
    options = FIXED_OPTIONS | options
    model = db.create_model("m", "cases", FEATURES, "grade", **options)
    classes, rows = model.classes.tolist(), cases[FEATURES].to_dict("records")
    class_weight = options.get("class_weight")
    if class_weight == "balanced":
        class_weight = (1 / cases.grade.value_counts()).to_dict()
    table, expected = reference.Reference(cases[FEATURES].to_dict("list"), range(len(cases))), []
    for query in QUERIES:
        indices, distances = zip(*table.neighbors(query, k=100), strict=True)
        voters = [query, *(rows[index] for index in indices)]
        shapes = options["adjust"] and model.shapes()
        expecting = [reference.expected(shapes, row) for row in voters] if shapes else None
        labels, calibration = cases.grade[list(indices)].tolist(), model.recipe.calibration
        arguments = labels, distances, options["weights"], class_weight, expecting
        by_label = reference.probabilities(*arguments, k=7, calibration=calibration, classes=classes)
        expected.append(list(by_label.values()))
        in_sql = get_sql_probabilities(sql, query)
        assert in_sql == pytest.approx({str(label): each for label, each in by_label.items()})
        assert list(in_sql.values()) == sorted(in_sql.values(), reverse=True)
        assert model.explain(query).votes == pytest.approx(by_label)
        calls = "knn.classify('m', q), knn.probability('m', q, 15), knn.probability('m', q, 99)"
        results = sql.execute(f"SELECT {calls} FROM CAST(%s AS jsonb) q", [json.dumps(query)]).fetchone()
        assert results == (next(iter(in_sql)), pytest.approx(by_label[15]), 0)
    expected = np.array(expected)
    assert expected.min() > 0 and np.allclose(expected.sum(axis=1), 1)
    db.load(pd.DataFrame(QUERIES), "queries")
    for path in ("sql", "process"):
        force_path(monkeypatch, path)
        np.testing.assert_allclose(model.predict_proba(QUERIES), expected)
        np.testing.assert_allclose(model.predict_proba(QUERIES, probability_of=15), expected[:, -1])
        assert model.predict(QUERIES).tolist() == [classes[index] for index in expected.argmax(axis=1)]
        np.testing.assert_allclose(model.predict_table("queries")["probability"], expected.max(axis=1))
        np.testing.assert_allclose(model.predict_table("queries", probability_of=0)["probability"], expected[:, 0])
    monkeypatch.setattr("knn_pg.model._predicting", lambda: one_row)  # As in knn-pg-client.
    np.testing.assert_allclose([model.predict_proba([query])[0] for query in QUERIES], expected)


def test_several_targets_and_many_classes(db, sql, cases):
    sql.execute("UPDATE cases SET grade = id % 30")
    model = db.create_model("m", "cases", FEATURES, ["grade", "tenant"], task="classification", **FIXED_OPTIONS)
    for target, probabilities in zip(("grade", "tenant"), model.predict_proba(QUERIES), strict=True):
        in_sql = get_sql_probabilities(sql, QUERIES[0], f", target => '{target}'")
        assert sorted(in_sql.values()) == pytest.approx(sorted(probabilities[0]))
        assert probabilities.min() > 0 and np.allclose(probabilities.sum(axis=1), 1)
    assert model.predict_proba(QUERIES, probability_of=20)[:, 1].tolist() == [0] * len(QUERIES)
    assert "10 more labels" in str(model.explain(QUERIES[0]))
    assert model.evaluate(2).targets["grade"].log_loss < 1.1 * np.log(30)


def test_fewer_voters_give_less_certainty(db, sql, cases):
    model = db.create_model("m", "cases", FEATURES, "is_positive", auto=True)
    keys = (np.flatnonzero(cases.is_positive) + 1).tolist()
    probabilities = [model.predict_proba(QUERIES[:1], among=keys[:count])[0, 1] for count in (1, 3, 10)]
    assert 0.5 < probabilities[0] < 0.95 and probabilities == sorted(probabilities) and probabilities[-1] < 1
    assert np.isnan(model.predict_proba(QUERIES, among=[])).all()
    assert get_sql_probabilities(sql, QUERIES[0], ", among => '{}'") == {}


def test_calibration_survives_refresh_export_and_exist_ok(db, sql, cases):
    model = db.create_model("m", "cases", FEATURES, "grade", auto=True)
    expected, export = get_sql_probabilities(sql, QUERIES[0]), model.export()
    for action in (
        lambda: sql.execute("SELECT knn.refresh('m')"),
        model.refresh,
        lambda: db.create_model("m", "cases", FEATURES, "grade", auto=True, exist_ok=True),
        lambda: (model.drop(), sql.execute(export)),
        model.refresh,
    ):
        action()
        assert get_sql_probabilities(sql, QUERIES[0]) == pytest.approx(expected)
        assert sorted(db.model("m").predict_proba(QUERIES)[0]) == pytest.approx(sorted(expected.values()))


def test_classes_follow_writes(db, sql, cases):
    model = db.create_model("m", "cases", FEATURES, "grade", **FIXED_OPTIONS)
    sql.execute("UPDATE cases SET grade = 20 WHERE grade = 15")
    in_sql = get_sql_probabilities(sql, QUERIES[0])
    assert model.classes.tolist() == sorted(map(int, in_sql)) == [0, 5, 10, 20]
    assert model.predict_proba(QUERIES)[0].tolist() == pytest.approx([in_sql[str(label)] for label in model.classes])


def assert_classes_on_every_path(model, sql, monkeypatch, classes):
    in_sql = [get_sql_probabilities(sql, query) for query in QUERIES]
    assert model.classes.tolist() == classes and all(sorted(map(int, each)) == classes for each in in_sql)
    expected = np.array([[each[str(label)] for label in classes] for each in in_sql])
    assert expected.min() > 0 and np.allclose(expected.sum(axis=1), 1)
    assert {str(label): p for label, p in model.explain(QUERIES[0]).votes.items()} == pytest.approx(in_sql[0])
    for path in ("sql", "process"):
        with monkeypatch.context() as patch, knn_pg.connect(sql) as db:
            force_path(patch, path)
            np.testing.assert_allclose(db.model("m").predict_proba(QUERIES), expected)
    np.testing.assert_allclose(model.predict_proba(QUERIES, probability_of=classes[-1]), expected[:, -1])
    with monkeypatch.context() as patch:
        patch.setattr("knn_pg.model._predicting", lambda: one_row)
        np.testing.assert_allclose([model.predict_proba([query])[0] for query in QUERIES], expected)


def count_rows_read(sql):
    return rows_read(sql, "cases", lambda: get_sql_probabilities(sql, QUERIES[1]))


@pytest.mark.parametrize("key", ["id", "code", ["tenant", "code"]], ids=str)
def test_classes_of_a_large_table_follow_writes_without_a_scan(db, sql, monkeypatch, key):
    db.load(make_cases(6000), "cases")
    sql.execute("ALTER TABLE cases ADD code text UNIQUE, ADD UNIQUE (tenant, code); UPDATE cases SET code = 'c' || id")
    model = db.create_model("m", "cases", FEATURES, "grade", key=key, **FIXED_OPTIONS)
    sql.execute("UPDATE cases SET grade = 25, x = 50 WHERE id = 3000")  # Too far away to vote.
    assert count_rows_read(sql) < 2000
    assert_classes_on_every_path(model, sql, monkeypatch, [0, 5, 10, 15, 25])
    for statement, classes in [
        ("UPDATE cases SET grade = 20 WHERE grade = 15", [0, 5, 10, 20, 25]),
        ("UPDATE cases SET x = NULL, shelf = NULL WHERE grade = 25", [0, 5, 10, 20]),
        ("DELETE FROM cases WHERE id NOT BETWEEN 200 AND 5800", [0, 5, 10, 20]),
        ("UPDATE cases SET grade = NULL WHERE grade = 20", [0, 5, 10]),
        # No trigger records this write.
        ("ALTER TABLE cases ALTER grade TYPE bigint USING CASE id WHEN 3001 THEN 30 ELSE grade END", [0, 5, 10, 30]),
    ]:
        sql.execute(statement)
        assert_classes_on_every_path(model, sql, monkeypatch, classes)
        sql.execute("SELECT knn.maintain()")
        assert count_rows_read(sql) < 2000
        assert_classes_on_every_path(model, sql, monkeypatch, classes)


def test_classes_of_several_targets_follow_writes(db, sql, cases):
    sql.execute("ALTER TABLE cases ADD label text; UPDATE cases SET label = 'a:' || tenant")
    model = db.create_model("m", "cases", FEATURES, ["label", "is_positive"], **FIXED_OPTIONS)
    for statement, labels in [
        ("UPDATE cases SET label = '' WHERE id = 7", ["", "a:0", "a:1"]),
        ("UPDATE cases SET is_positive = NULL WHERE label = 'a:1'", ["", "a:0"]),
        ("DELETE FROM cases", []),
    ]:
        for each in (statement, "SELECT knn.maintain()"):
            sql.execute(each)
            assert sorted(get_sql_probabilities(sql, QUERIES[0], ", target => 'label'")) == labels
            assert [each.tolist() for each in model.classes] == [labels, [False, True] if labels else []]


def test_tune_scores_calibrated_probabilities_and_refits_the_calibration(db, cases):
    model = db.create_model("m", "cases", FEATURES, "is_positive", **FIXED_OPTIONS | {"k": 40})
    assert model.tune([3], scoring="log_loss", apply=True).best_score < 0.4
    expected = db.create_model("expected", "cases", FEATURES, "is_positive", **FIXED_OPTIONS | {"k": 3})
    np.testing.assert_allclose(model.predict_proba(QUERIES), expected.predict_proba(QUERIES))


def test_model_without_auto_is_not_calibrated(db, sql, cases):
    model = db.create_model("m", "cases", FEATURES, "is_positive", k="auto")
    model.tune([5], apply=True)
    assert get_sql_probabilities(sql, QUERIES[0]) == {"false": 1}
    assert model.predict_proba(QUERIES)[0].tolist() == [1, 0]


@pytest.mark.parametrize("is_policy_older", [True, False])
@pytest.mark.parametrize("row_count", [400, 6000])
def test_restricted_role_learns_no_hidden_label_or_frequency(db, sql, guest, is_policy_older, row_count):
    def enable_policy():
        sql.execute("ALTER TABLE cases ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON cases USING (tenant = 0)")

    def predict_as_guest():
        sql.execute(f"SET ROLE {guest}")
        model = knn_pg.connect(sql).model("m")
        (store_id,) = sql.execute("SELECT knn._describe('m') ->> 'id'").fetchone()
        readable = sql.execute(f"SELECT r::text, g::text FROM knn._recipes r, knn_store.{store_id}_gate g").fetchone()
        in_sql = [get_sql_probabilities(sql, query) for query in QUERIES]
        assert model.classes.tolist() == ["false", "true"] and "secret" not in str(readable)
        np.testing.assert_allclose(model.predict_proba(QUERIES)[:, 1], [each["true"] for each in in_sql])
        assert sql.execute("SELECT knn.probability('m', '[0, 0]', 'secret'::text)").fetchone() == (0,)
        sql.execute("RESET ROLE")
        return in_sql

    db.load(make_cases(row_count), "cases")
    sql.execute(f"GRANT SELECT ON cases TO {guest}; ALTER TABLE cases ADD label text")
    sql.execute("UPDATE cases SET label = CASE tenant WHEN 0 THEN is_positive::text ELSE 'secret' END")
    if is_policy_older:
        enable_policy()
    model = db.create_model("m", "cases", FEATURES, "label", **FIXED_OPTIONS)
    if not is_policy_older:
        enable_policy()
    expected = predict_as_guest()
    sql.execute("UPDATE cases SET label = 'true' WHERE tenant = 1")
    model.refresh()
    assert predict_as_guest() == expected


def test_evaluate_shows_log_loss_and_brier_score_as_scikit_learn_computes_them(db, cases):
    cases = cases.assign(x=np.random.default_rng(2).normal(cases.x, 0.01))
    db.load(cases, "untied")
    result = db.create_model("m", "untied", FEATURES, "is_positive").evaluate()
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    estimators = make_pipeline(StandardScaler(), KNeighborsClassifier()), DummyClassifier()
    for scores, estimator in zip((result.scores, result.baseline), estimators, strict=True):
        for name in ("log_loss", "brier_score"):
            expected = cross_val_score(estimator, cases[FEATURES], cases.is_positive, cv=folds, scoring=f"neg_{name}")
            assert scores[name] == pytest.approx(-expected.mean())
    assert "log_loss" in str(result) and "brier_score" in str(result)
