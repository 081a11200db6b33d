"""Learned scalings, kernel weights and adjusted votes: one answer on every path, and a sheet that adds up."""

import json
import uuid

import numpy as np
import pandas as pd
import psycopg
import pytest
from answers import nearest
from support import force_path, index_use

import knn_pg
from knn_pg import reference
from knn_pg.reference import Reference

pytestmark = pytest.mark.installed

FEATURES = ["size", "age", "noise", "city"]
ODD = [
    {"size": None, "age": 3, "noise": 0, "city": "Atlantis"},
    {"size": 1e90, "age": -1e90, "noise": 1e-320, "city": None},
]


def sales(count, seed=0):
    rng = np.random.default_rng(seed)
    size, age, noise = rng.uniform(0, 10, count), rng.integers(0, 60, count), rng.normal(size=count)
    city = rng.choice(["Oslo", "Bern", "Rome"], count)
    value = 3 * size + (age - 30) ** 2 / 60 + 8 * (city == "Oslo") + rng.normal(size=count)
    gap = rng.random(count) < 0.1
    value[gap] += 40 - 3 * size[gap]
    columns = {"size": np.where(gap, np.nan, size), "age": age, "noise": noise, "city": city, "value": value - 20}
    grades = {"sold": np.where(value > 36, "yes", "no"), "grade": np.array([*"abcd"])[np.digitize(value, [15, 25, 35])]}
    return pd.DataFrame(columns | grades | {"price": np.exp(value / 12)})


def records(frame):
    return json.loads(frame.to_json(orient="records", double_precision=15))


@pytest.fixture
def rows(db):
    rows = records(sales(700))
    db.load(pd.DataFrame(rows), "t")
    return rows


def voted(model, rows, query, target, shapes):
    """By the reference, from the model's own neighbours."""
    found = model.neighbors(query, model.k + 1)
    near, distances = [rows[each.key - 1] for each in found[:-1]], [each.distance for each in found]
    expecting = [reference.expected(shapes, row, target) for row in (query, *near)] if model.recipe.adjust else None
    targets, weights = [row[target] for row in near], model.recipe.weights
    if model.recipe.task == "classification":
        return reference.probabilities(targets, distances, weights, model.recipe.class_weight, expecting)
    relative = next(each.relative for each in shapes.outputs if each.target == target)
    return reference.regress(targets, distances, weights, expecting, relative)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("value", {"scaling": "learned", "weights": "kernel"}),
        (["price", "value"], {"scaling": "stretched", "weights": "kernel", "adjust": True}),
        ("value", {"scaling": "log", "weights": "distance", "adjust": True, "missing": "impute"}),
        ("sold", {"scaling": "learned", "adjust": True, "class_weight": {"yes": 2}, "metric": "cosine"}),
        (["sold", "grade"], {"scaling": "learned", "weights": "kernel", "adjust": True}),
    ],
)
def test_every_path_predicts_as_the_reference_does(db, sql, rows, monkeypatch, target, options):
    model = db.create_model("m", "t", FEATURES, target, k=9, **options)
    shapes, targets, queries = model.shapes(), np.atleast_1d(target).tolist(), records(sales(4, seed=1)) + ODD
    table = {name: [row[name] for row in rows] for name in FEATURES}
    measuring = {"scaling": options["scaling"], "metric": model.recipe.metric, "missing": "impute"}
    oracle = Reference(table, range(1, 701), shapes=shapes, **measuring)
    assert [nearest(model, query) for query in queries] == [oracle.neighbors(query, 9) for query in queries]
    assert index_use(sql, "SELECT * FROM knn.neighbors('m', %s)", json.dumps(queries[0])) == "cells"
    for j, name in enumerate(targets):
        wanted = [voted(model, rows, query, name, shapes) for query in queries]
        ask = "SELECT knn.regress('m', %(q)s, target => %(t)s)"
        if classes := model.recipe.task == "classification":
            label = "yes" if name == "sold" else "c"
            wanted, ask = (
                [each.get(label, 0) for each in wanted],
                f"SELECT knn.probability('m', %(q)s, '{label}', target => %(t)s)",
            )
        answers = [[sql.execute(ask, {"q": json.dumps(query), "t": name}).fetchone()[0] for query in queries]]
        for path in ("sql", "process"):
            force_path(monkeypatch, path)
            found = model.predict_proba(queries, probability_of=label) if classes else model.predict(queries)
            answers.append(found.reshape(len(queries), -1)[:, j])
        np.testing.assert_allclose(answers, [wanted] * 3, rtol=1e-11, atol=1e-13)


def test_shapes_find_the_effects_and_leave_noise_flat(db, sql, rows, tmp_path):
    sql.execute("ALTER TABLE t ADD even boolean; UPDATE t SET even = id % 2 = 0")
    plain = db.create_model("plain", "t", FEATURES, "value", missing="impute")
    model = db.create_model("m", "t", FEATURES, "value", scaling="learned", weights="kernel", adjust=True, k=20)
    shapes, base = model.shapes(), {"size": 5, "age": 30, "noise": 0, "city": "Rome"}

    def effect(**change):
        return reference.expected(shapes, base | change) - reference.expected(shapes, base)

    found = [effect(size=8), effect(size=None), effect(age=0), effect(city="Oslo"), effect(noise=2)]
    assert found == pytest.approx([9, 25, 15, 8, 0], abs=1.2)
    assert effect(size=1000) == effect(size=11) and effect(city="Atlantis") == pytest.approx(8 / 3, abs=0.6)
    assert list(shapes.features)[-1] == "noise" and not shapes.outputs[0].relative
    priced = db.create_model("p", "t", [*FEATURES, "even"], "price", scaling="learned").shapes()
    assert priced.outputs[0].relative and repr(priced.features["even"].at) == "[False, True]"
    assert model.evaluate().rmse < 1.3 < 3 < plain.evaluate().rmse
    new = sales(1000, seed=2)
    low, high = model.predict_interval(new, 0.9)
    assert 0.86 < new.value.between(low, high).mean() < 0.94
    assert [axes.get_title() for axes in shapes.plot(tmp_path / "shapes.png").axes] == list(shapes.features)
    with pytest.raises(knn_pg.InvalidInput, match="no shapes"):
        plain.shapes()


@pytest.mark.parametrize("target", ["value", "price", "grade"])
def test_the_parts_of_an_explanation_add_up_to_the_prediction(db, sql, rows, target):
    model = db.create_model("m", "t", FEATURES, target, scaling="learned", weights="kernel", adjust=True, k=14)
    sheet, own = model.explain(key=42, columns=["sold"]), rows[41]
    assert [each.key for each in sheet.neighbors] == [each.key for each in model.similar(42)]
    assert [each.row["sold"] for each in sheet.neighbors] == [rows[each.key - 1]["sold"] for each in sheet.neighbors]
    assert sum(each.vote for each in sheet.neighbors) == pytest.approx(1)
    sql.execute("CREATE TABLE queries AS TABLE t")  # On its own table, predict_table refits the shapes.
    model.predict_table("queries", into="out", exclude=[42])
    (stored,) = sql.execute("SELECT prediction FROM out WHERE key = 42").fetchone()
    assert sheet.prediction == pytest.approx(stored) == model.explain(own, exclude=[42]).prediction
    if target == "grade":
        shares = {label: sum(each.vote for each in sheet.neighbors if each.target == label) for label in sheet.votes}
        assert shares == pytest.approx(sheet.votes)
    else:
        adjusted = [each.target + sum(each.adjustments.values()) for each in sheet.neighbors]
        assert adjusted == pytest.approx([each.adjusted for each in sheet.neighbors])
        assert np.dot(adjusted, [each.vote for each in sheet.neighbors]) == pytest.approx(stored)
    assert all(each.adjustments["city"] == 0 for each in sheet.neighbors if each.row["city"] == own["city"])
    assert "Comparables" in repr(sheet) and "4 more" in repr(sheet) and json.dumps(sheet.to_dict())
    with pytest.raises(knn_pg.InvalidInput, match="either"):
        model.explain(own, key=42)


def test_a_kernel_falls_to_nothing_at_the_next_row_and_is_level_without_one(db, sql, monkeypatch):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, x float8, y float8)")
    sql.execute("INSERT INTO t VALUES (1, 1, 10), (2, 2, 20), (3, 4, 1000), (4, 50, 1), (5, 50, 2), (6, 50, 9)")
    model = db.create_model("m", "t", ["x"], "y", k=2, weights="kernel", scaling="none")
    for x, k, wanted in (
        (0, 2, (10 * 9 + 20 * 4) / 13),
        (50, 2, 4),
        (49, 2, 4),
        (0, 6, 1042 / 6),
        (0, 9, 1042 / 6),
    ):
        assert sql.execute("SELECT knn.regress('m', %s, %s)", (f"[{x}]", k)).fetchone() == (pytest.approx(wanted),)
        assert model.explain([x], k).prediction == pytest.approx(wanted)
        for path in ("sql", "process"):
            force_path(monkeypatch, path)
            assert model.predict([[x]], k) == pytest.approx([wanted])
    drop_in = knn_pg.KNeighborsRegressor(2, weights="kernel").fit([[1], [2], [4]], [10, 20, 1000])
    assert drop_in.predict([[0]]) == pytest.approx([170 / 13])


def test_adjusted_votes_follow_writes_and_a_class_that_is_new(db, sql, rows, monkeypatch):
    model = db.create_model("m", "t", FEATURES, "grade", scaling="learned", adjust=True, k=5)
    shapes, query = model.shapes(), {"size": 9.5, "age": 1, "noise": 0, "city": "Oslo"}
    force_path(monkeypatch, "process")
    assert model.predict([query]) == ["d"]
    for _ in range(4):
        sql.execute("INSERT INTO t (size, age, noise, city, grade) VALUES (9.5, 1, 0, 'Oslo', 'new')")
        rows.append(query | {"grade": "new"})
        wanted = voted(model, rows, query, "grade", shapes)["new"]
        in_sql = sql.execute("SELECT knn.probability('m', %s, 'new')", (json.dumps(query),)).fetchone()[0]
        assert [in_sql, *model.predict_proba([query], probability_of="new")] == pytest.approx([wanted] * 2)
    assert model.predict([query]) == ["new"]


def test_sql_keeps_the_shapes_and_says_when_they_are_gone(db, sql, rows):
    model = db.create_model("m", "t", FEATURES, "value", scaling="learned", adjust=True)
    before = model.predict(ODD).tolist(), model.shapes()
    sql.execute("ALTER TABLE t ALTER age TYPE numeric")
    assert model.predict(ODD).tolist() == before[0]
    assert "kept its learned shapes" in sql.execute("SELECT knn.refresh('m')").fetchone()[0]
    assert (model.predict(ODD).tolist(), model.shapes(), model.status().search) == (*before, "cells")
    sql.execute("UPDATE t SET value = -value; DELETE FROM knn._recipes")  # As after a restore without our data.
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="shapes"):
        sql.execute("SELECT knn.refresh('m')")
    model.refresh()
    assert model.predict(ODD) == pytest.approx(-np.array(before[0]), rel=0.01)


def test_a_role_under_a_policy_learns_no_hidden_label(db, sql, rows):
    role = f"knn_guest_{uuid.uuid4().hex[:8]}"
    sql.execute(f"CREATE ROLE {role}; GRANT SELECT ON t TO {role}; ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    sql.execute("UPDATE t SET grade = 'secret' WHERE grade = 'd'")
    sql.execute("CREATE POLICY own ON t USING (city <> 'Bern' AND grade <> 'secret')")
    db.create_model("m", "t", FEATURES, "grade", scaling="learned", adjust=True, shared_fit=True)
    try:
        sql.execute(f"SET ROLE {role}")
        model = knn_pg.connect(sql).model("m")
        (gate,) = sql.execute("SELECT format('knn_store.%s_gate', id) FROM knn._recipes").fetchone()
        seen = f"{model.shapes().to_dict()} {model.explain(rows[0])} {sql.execute(f'TABLE {gate}').fetchall()}"
        assert "Oslo" in seen and "Bern" not in seen and "secret" not in seen
        assert model.predict_proba(rows[:50]).sum(axis=1) == pytest.approx(np.ones(50))
    finally:
        sql.execute(f"RESET ROLE; DROP OWNED BY {role}; DROP ROLE {role}")


def test_one_label_can_be_asked_for_as_its_column_types_it(db, sql):
    sql.execute(
        "CREATE TABLE t AS SELECT i AS id, i AS x, i > 90 AS bad, (i / 40)::numeric(3, 1) AS n"
        " FROM generate_series(1, 100) i"
    )
    sql.execute("ALTER TABLE t ADD PRIMARY KEY (id)")
    model = db.create_model("m", "t", ["x"], "bad", k=4, scaling="none")
    db.create_model("n", "t", ["x"], "n", k=4, task="classification")
    asked = """SELECT knn.probability('m', '[89.5]', true), knn.probability('m', '[89.5]', 'yes'),
        knn.probability('m', '[1]', 'true'), knn.probability('n', '[39.5]', 1), knn.probability('n', '[39.5]', '1.00'),
        knn.probability('m', '[1]', true, among => '{}')"""
    assert sql.execute(asked).fetchone() == (0.25, 0.25, 0, 0.5, 0.5, None)
    model.predict_table("t", into="scores", probability_of=True)
    found = sql.execute("SELECT prediction, probability FROM scores WHERE key IN (1, 89, 100) ORDER BY key").fetchall()
    assert found == [(False, 0), (False, 0.25), (True, 1)]
    with pytest.raises(knn_pg.NotFound, match="labels are: 0, 1, 2"):
        db.model("n").predict_table("t", into="other", probability_of=7)


@pytest.mark.parametrize("target", ["1", "i * 1e97", "i * 1e-300", "1e90 ^ (i % 2)", "(i / 100)::text", "i::text"])
def test_awkward_columns_are_learned_from_without_an_error(db, sql, target):
    columns = "7 AS level, NULL::float8 AS void, i * 1e-200::float8 AS tiny, 1e15 + i AS far, i::text AS name"
    cast = "" if "text" in target else "::float8"
    sql.execute(f"CREATE TABLE t AS SELECT i AS id, {columns}, ({target}){cast} AS y FROM generate_series(1, 60) i")
    sql.execute("ALTER TABLE t ADD PRIMARY KEY (id)")
    features = ["level", "void", "tiny", "far", "name"]
    model = db.create_model("m", "t", features, "y", scaling="learned", adjust=True, metric="euclidean")
    query = {"level": 1e100, "void": 3, "tiny": 1e-199, "far": 1e15 + 30, "name": "9"}
    assert len(nearest(model, query)) == 5 and repr(model.shapes())
    function = "knn.regress" if cast else "knn.classify"
    (in_sql,) = sql.execute(f"SELECT {function}('m', %s)", (json.dumps(query),)).fetchone()
    assert model.predict([query])[0] == pytest.approx(in_sql, abs=1e-299) == model.explain(query).prediction


def test_labels_that_are_noise_get_no_effect_and_no_knot_is_one_rows_value(db, sql):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"shop": rng.integers(0, 300, 900).astype(str), "x": rng.lognormal(size=900), "y": rng.random(900)}
    )
    db.load(rows, "t")
    model = db.create_model("m", "t", ["shop", "x"], "y", scaling="learned", adjust=True, k=20)
    shop, x = (model.shapes().features[name] for name in ("shop", "x"))
    assert not any(shop.positions) and not set(x.at) & set(rows.x) and x.at[-1] < rows.x.max()
    model.predict_table("t", into="out")
    assert sql.execute("SELECT corr(prediction, y) FROM out JOIN t ON id = key").fetchone()[0] < 0.15


def test_what_cannot_be_learned_is_refused_with_the_remedy(db, sql, rows):
    for options, message in (
        ({"target": None, "scaling": "learned"}, "no target"),
        ({"scaling": {"age": "learned"}}, "all features together"),
        ({"scaling": "learned", "feature_weights": "auto"}, "already weighs"),
        ({"adjust": "yes"}, "True or False"),
        ({"adjust": True, "where": {"age": -1}}, "from 0 rows"),
    ):
        with pytest.raises(knn_pg.InvalidInput, match=message):
            db.create_model("m", "t", FEATURES, **({"target": "value"} | options))
    assert db.models() == []
