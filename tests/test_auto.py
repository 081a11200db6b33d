"""From a raw table to a model, with no other option."""

import uuid

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import knn_pg
from knn_pg.cli import main

pytestmark = pytest.mark.installed


def normal(rows, columns, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, columns))).add_prefix("x")


def test_a_raw_table_needs_no_other_option_and_says_what_was_left_out(db, sql, dsn, capsys):
    rng, rows = np.random.default_rng(1), normal(300, 3)
    rows["city"], rows["shop_id"] = rng.choice(["Oslo", "Bern", None], 300), rng.integers(0, 9, 300)
    rows["sqft"], rows["row"] = rng.permutation(9000)[:300], rng.permutation(300)
    rows["price"] = (1000 * rows.x0 + 3000 * (rows.city == "Oslo")).round().astype(int)
    rows["token"], rows["notes"] = [uuid.uuid4().hex for _ in rows.x0], [f"A fine home, number {i}" for i in range(300)]
    db.load(rows.assign(x1=rows.x1.mask(rows.x2 > 0)), "t")
    sql.execute("ALTER TABLE t ADD attrs jsonb DEFAULT '{}', ADD gone date")
    with pytest.warns(UserWarning, match='"notes" is free text'):
        model = db.create_model("m", "t", "*", "price", ignore=["x2"], auto=True)
    status = model.status()
    assert model.features == ["x0", "x1", "city", "shop_id", "sqft"]
    assert [each.kind for each in model.recipe.features[2:]] == ["category", "category", "number"]
    ids = dict.fromkeys(("row", "token"), "is a unique id")
    assert status.left_out == ids | {"notes": "is free text", "attrs": "has type jsonb", "gone": "is empty"}
    assert (status.task, status.rows, status.adjust) == ("regression", 300, True)
    assert "Chosen by auto: task=regression, scaling=" in repr(status) and "is free text" in repr(status)
    assert model.predict([{"x0": 1, "x1": None, "city": "Oslo", "shop_id": 77, "sqft": 1}]) == pytest.approx(
        [4000], rel=0.05
    )
    model.refresh()
    assert (model.status().left_out, model.status().chosen) == (status.left_out, status.chosen)
    create = ["create", "s", "--table", "t", "--features", "*", "--target", "city", "--auto", "--no-adjust", "-k", "7"]
    assert main([*create, "--dsn", dsn]) == 0
    assert "is a unique id" in capsys.readouterr().err
    assert (db.model("s").k, db.model("s").status().chosen) == (7, ["scaling", "metric", "weights"])


def test_the_plain_distance_wins_where_only_an_interaction_matters(db):
    rows, new = normal(600, 2), normal(500, 2, seed=1)
    db.load(rows.assign(y=(rows.x0 * rows.x1 > 0).astype(int)), "t")
    model = db.create_model("m", "t", "*", "y", auto=True)
    assert model.status().scaling["x0"] != "learned" and model.classes.tolist() == [0, 1]
    assert (model.predict(new) == (new.x0 * new.x1 > 0)).mean() > 0.93


def test_what_was_chosen_does_not_flatter_the_score_of_noise(db):
    rows = normal(120, 21)
    db.load(rows.assign(y=rows.pop("x20") > 0), "t")
    model = db.create_model("m", "t", "*", "y", auto=True)
    result = model.evaluate(3)
    assert result.auc < 0.62 and "chosen anew" in repr(result)
    tuning = model.tune(k=[9], scaling=["standard", "learned"], adjust=[False, True], scoring="auc", apply=True)
    assert tuning.best_score < 0.65 and model.status().chosen == ["metric", "weights"]


def test_a_rare_class_is_ranked_well_and_named(db):
    def leads(seed):
        rows = normal(2000, 7, seed)
        return rows.assign(y=np.where(rows.x0 + 2 * rows.pop("x6") > 3.5, "bad", "fine"))

    db.load(leads(0), "t")
    new, usual, tuned = leads(1), db.create_model("usual", "t", "*", "y"), db.create_model("m", "t", "*", "y", k="auto")
    before, after = (roc_auc_score(new.y == "bad", m.predict_proba(new, probability_of="bad")) for m in (usual, tuned))
    assert tuned.k > 20 and after > before + 0.05
    assert db.create_model("f1", "t", "*", "y", k="auto", scoring="f1").k < 5
    result = usual.evaluate()
    assert result.positive_class == "bad" and result.f1 < 0.3 and "f1 of bad" in repr(result)
    assert "for class bad" in repr(usual.tune(k=[5], scoring="average_precision"))
    for options, message in (({"scoring": "f1"}, "auto=True"), ({"auto": True, "scoring": "r2"}, "neg_log_loss")):
        with pytest.raises(knn_pg.InvalidInput, match=message):
            db.create_model("bad", "t", "*", "y", **options)


@pytest.mark.parametrize("target", ["y", "label"])
def test_selection_and_calibration_do_not_depend_on_keys(db, sql, target):
    rng, rows = np.random.default_rng(0), normal(300, 2).round(1)
    rows = rows.assign(city=rng.choice(list("abc"), 300), y=rows.x0 + rng.normal(size=300))
    rows = rows.assign(label=rows.y > 1, x1=rows.x1.mask(rows.x1 > 1))
    predictions = []
    for name, table in (("original", rows), ("shuffled", rows.sample(frac=1, random_state=1, ignore_index=True))):
        db.load(table, name)
        sql.execute(f"ALTER TABLE {name} ADD tags text[], ADD v vector(2)")
        sql.execute(f"UPDATE {name} SET tags = ARRAY[city, sign(x0)::text], v = ARRAY[x0, 1]")
        model = db.create_model(name, name, ["x0", "x1", "city", "tags", "v"], target, auto=True)
        queries = [{"x0": x, "x1": 0, "city": "a", "tags": ["a"], "v": [x, 1]} for x in (-1, 0.33, 2)]
        predictions.append(model.predict(queries) if target == "y" else model.predict_proba(queries))
    np.testing.assert_allclose(*predictions, rtol=1e-6)
