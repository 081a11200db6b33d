"""No answer and no score is helped by the future, or by a row's own group."""

import json
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
from answers import keys_of, nearest
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import force_path, index_use

import knn_pg

pytestmark = pytest.mark.installed

START = date(2020, 1, 1)
PEER = make_pipeline(StandardScaler(), KNeighborsRegressor())


def history(count, days):
    """Newest first."""
    rng = np.random.default_rng(0)
    day, x = np.arange(count)[::-1] * days // count, rng.normal(size=(count, 2))
    columns = {"a": x[:, 0], "b": x[:, 1] * (1 + day), "y": x[:, 0] + day / 50, "shop": rng.integers(0, 30, count)}
    return pd.DataFrame(columns | {"sold_on": [START + timedelta(int(each)) for each in day]})


def test_only_earlier_rows_are_found_however_few_they_are(db, sql, monkeypatch):
    rows = history(6000, 1500)
    db.load(rows, "t")
    model = db.create_model("m", "t", ["a", "b"], "y", before="sold_on", scaling="none")
    x, days = rows[["a", "b"]].to_numpy(), np.array([(each - START).days for each in rows.sold_on])

    def earlier(point, day):
        far = np.where(days < day, np.linalg.norm(x - point, axis=1).astype("f"), np.inf)
        return [int(i) + 1 for i in np.argsort(far, kind="stable")[:5] if days[i] < day]

    for day in (0, 1, 2, 20, 400, 5000):
        query = {"a": 0.5, "b": 300, "sold_on": START + timedelta(day)}
        assert keys_of(nearest(model, query)) == earlier([0.5, 300], day)
    assert keys_of(nearest(model, query | {"sold_on": "2020-01-01T00:00:01"})) == earlier([0.5, 300], 1)
    assert index_use(sql, "SELECT * FROM knn.similar('m', 2000)") == "cells"
    assert [each.key for each in model.explain(key=3000).neighbors] == earlier(x[2999], days[2999])
    force_path(monkeypatch, "process")
    assert model.predict_table("t", into="out").skipped == 4
    found = dict(sql.execute("SELECT key, prediction FROM out").fetchall())
    for i in range(0, 5996, 37):
        assert found[i + 1] == pytest.approx(rows.y[np.array(earlier(x[i], days[i])) - 1].mean())
    sql.execute("UPDATE t SET sold_on = '2019-01-01' WHERE id = 1; UPDATE t SET sold_on = NULL WHERE id = 6000")
    assert sorted(keys_of(nearest(model, query | {"sold_on": "2020-01-02"}))) == [1, 5997, 5998, 5999]
    assert model.status().skipped == 1


@pytest.mark.parametrize(
    ("type", "step", "asked"),
    [
        ("timestamptz", "'2024-01-01Z'::timestamptz + i * interval '1 microsecond'", "2024-01-01T00:00:00.000004"),
        ("timestamp", "'2024-01-01'::timestamp + i * interval '1 hour'", "2024-01-01T05:00+01:00"),
        ("smallint", "i", 3.5),
        ("real", "i / 10.0", 0.4),
    ],
)
def test_a_moment_means_the_same_on_every_path(db, sql, type, step, asked):
    sql.execute(f"CREATE TABLE t AS SELECT i AS id, 1 AS x, ({step})::{type} AS at FROM generate_series(1, 9) i")
    sql.execute("ALTER TABLE t ADD PRIMARY KEY (id); SET TimeZone = 'Asia/Tokyo'")
    model, query = knn_pg.connect(sql).create_model("m", "t", ["x"], before="at"), {"x": 1, "at": asked}
    assert keys_of(nearest(model, query)) == [1, 2, 3]
    sql.execute("VACUUM FULL t")
    assert sql.execute("SELECT count(*) FROM knn.neighbors('m', %s)", (json.dumps(query),)).fetchone() == (3,)
    for ask in (model.neighbors, lambda row: model.kneighbors([row])):
        for row in ({"x": 1}, {"x": 1, "at": None}, [1]):
            with pytest.raises(knn_pg.InvalidInput, match='"at"'):
                ask(row)


def test_scores_come_from_the_past_alone(db):
    rows = history(300, 300)
    db.load(rows, "t")
    timeless, model = (
        db.create_model("plain", "t", ["a", "b"], "y"),
        db.create_model("m", "t", ["a", "b"], "y", before="sold_on"),
    )
    ordered = rows.sort_values("sold_on")
    wanted = -cross_val_score(
        PEER, ordered[["a", "b"]], ordered.y, cv=TimeSeriesSplit(4), scoring="neg_mean_absolute_error"
    )
    found = [model.evaluate(4).mae, model.evaluate(TimeSeriesSplit(4)).mae, model.tune(5, cv=4).best_score]
    assert found == pytest.approx([wanted.mean()] * 3)
    assert "time order" in model.evaluate("loo").cv and model.evaluate("loo").mae > timeless.evaluate("loo").mae
    assert model.evaluate(2, groups="shop").scored == 200
    with pytest.raises(knn_pg.InvalidInput, match="before="):
        timeless.evaluate(TimeSeriesSplit(4))
    with pytest.raises(knn_pg.InvalidInput, match="only the past"):
        model.tune(cv=KFold(3))
    with pytest.raises(knn_pg.InvalidInput, match="no order in time"):
        db.create_model("bad", db.load(rows.assign(sold_on="x"), "u").table, ["a"], before="sold_on")


def test_no_group_is_on_both_sides_of_a_fold(db):
    rows = history(300, 1)
    rows["a"], rows["y"] = rows.shop + rows.a / 100, np.random.default_rng(1).normal(size=30)[rows.shop]
    db.load(rows, "t")
    model = db.create_model("m", "t", ["a"], "y")
    for cv, splitter in ((4, GroupKFold(4, shuffle=True, random_state=0)), (GroupKFold(3), GroupKFold(3))):
        wanted = cross_val_score(PEER, rows[["a"]], rows.y, groups=rows.shop, cv=splitter).mean()
        assert model.evaluate(cv, groups="shop").r2 == pytest.approx(wanted)
        assert model.tune(5, cv=cv, groups="shop", scoring="r2").best_score == pytest.approx(wanted)
    assert model.evaluate(KFold(30), groups="shop").r2 < 0 < 0.9 < model.evaluate().r2
    for options, message in (
        ({"groups": "shp"}, "shop"),
        ({"groups": rows.shop}, "name a column"),
        ({"cv": 31, "groups": "shop"}, "30 groups"),
    ):
        with pytest.raises(knn_pg.InvalidInput, match=message):
            model.evaluate(**options)
