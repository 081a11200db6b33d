"""Bad input gets one of our errors, which names the cause and the remedy, and leaves nothing behind."""

import math

import numpy as np
import psycopg
import pytest
from answers import FEATURES, HOME, HOUSES
from support import force_path

from knn_pg import NearestNeighbors
from knn_pg.errors import InvalidInput

pytestmark = pytest.mark.installed

OBJECTS = "SELECT (SELECT count(*) FROM pg_class), (SELECT count(*) FROM pg_proc), (SELECT count(*) FROM pg_trigger)"


@pytest.fixture
def homes(db, sql):
    sql.execute(HOUSES)
    model = db.create_model("homes", "houses", FEATURES, "price")
    before = sql.execute(OBJECTS).fetchone()
    yield model
    assert sql.execute(OBJECTS).fetchone() == before


def test_bad_recipes(homes, db, subtests):
    for options, message in [
        ({"table": "huts"}, "no table.*huts.*Check"),
        ({"name": "homes"}, "already exists.*replace=True"),
        ({"name": ""}, "cannot name.*Choose"),
        ({"features": ["sqtf"]}, 'sqtf.*Did you mean "sqft"'),
        ({"features": []}, "1 to 500 features.*Name"),
        ({"features": ["price"]}, "price.*skip.*impute"),
        ({"key": "beds"}, "beds.*unique"),
        ({"target": "id"}, "integers.*task="),
        ({"target": "beds"}, "twice"),
        ({"k": 0}, "k is 0.*1 to 10000"),
        ({"k": 10**400}, "k is 1.*1 to 10000"),
        ({"k": "auto"}, "Give a target"),
        ({"metric": "l7"}, "l7.*euclidean"),
        ({"metric": "minkowski"}, "needs p"),
        ({"missing": False}, "skip, impute"),
        ({"scaling": {"city": "log"}}, "city.*Leave it out"),
        ({"feature_weights": {"beds": -1}}, "beds.*Use 0"),
        ({"search_recall": 95}, "95.*0.95"),
        ({"target": "address", "class_weight": {"maybe": 2}}, "maybe.*labels are"),
        ({"target": "sold", "class_weight": {"maybe": 2}}, "class_weight.*sold.*maybe.*Give"),
        ({"target": "sold", "class_weight": np.array([1, 2])}, "class_weight.*balanced"),
    ]:
        with subtests.test(message), pytest.raises(InvalidInput, match=message):
            db.create_model(**{"name": "m", "table": "houses", "features": FEATURES} | options)


@pytest.mark.parametrize("way", ["single", "sql", "process"])
def test_bad_queries(homes, monkeypatch, subtests, way):
    force_path(monkeypatch, way)
    for row, options, message in [
        ({"beds": 3, "city": "Oslo"}, {}, 'lacks.*"sqft"'),
        ([3, 2000], {}, "2 values.*beds, sqft, city"),
        (HOME | {"sqft": None}, {}, "sqft.*impute"),
        (HOME | {"sqft": math.inf}, {}, "sqft.*impute"),
        (HOME | {"sqft": 10**400}, {}, "sqft.*Give"),
        (HOME | {"sqft": "big"}, {}, "sqft.*big.*Give a number"),
        (HOME | {"city": ["Oslo"]}, {}, "city.*Give one value"),
        (HOME | {"city": "a\0"}, {}, "NUL.*Remove"),
        (HOME, {"k": 0}, "k is 0.*from 1"),
        (HOME, {"k": 2.5}, "k is 2.5.*whole"),
        (HOME, {"filter": {"sol": True}}, "sol.*spelling"),
        (HOME, {"filter": {"beds": {"near": 1}}}, "near.*not_in"),
        (HOME, {"filter": {"beds": [1, 2]}}, 'beds.*"in"'),
        (HOME, {"filter": {"beds": "many"}}, "beds.*many.*Give"),
        (HOME, {"filter": "beds > 1"}, "Give a mapping"),
        (HOME, {"among": 7}, r"among=\[7\]"),
        (HOME, {"among": ["seven"]}, 'key.*"id".*seven.*Give'),
        (HOME, {"exclude": ["seven"]}, 'key.*"id".*seven.*Give'),
        (HOME, {"filter": {"sold": "maybe"}}, "sold.*maybe.*true or false"),
    ]:
        with subtests.test(message), pytest.raises(InvalidInput, match=f"(?s){message}"):
            homes.neighbors(row, **options) if way == "single" else homes.predict([row], **options)


def test_bad_calls(homes, db, subtests):
    for call, message in [
        (lambda: db.model("huts"), "huts.*homes"),
        (lambda: homes.similar(999), "999.*exists"),
        (lambda: homes.similar([1, 999]), "999.*exists"),
        (lambda: homes.similar("x"), 'key.*"id".*"x".*Give'),
        (lambda: homes.similar([1, "x"]), 'key.*"id".*"x".*Give'),
        (lambda: homes.similar([]), "Give a key"),
        (lambda: homes.similar(1, offset=-1), "offset is -1"),
        (lambda: homes.similar(1, radius=-1), "radius is -1"),
        (lambda: homes.similar(1, columns=["adress"]), "Did you mean"),
        (lambda: homes.predict([3, 2000, "Oslo"]), r"pass \[row\]"),
        (lambda: homes.predict(np.array(3)), "2-D array"),
        (lambda: homes.predict(None), "2-D array"),
        (lambda: homes.predict_proba([HOME]), "regression.*Use predict"),
        (lambda: homes.predict_interval([HOME], coverage=90), "coverage"),
        (lambda: homes.predict_table("huts", "out"), "no table"),
        (lambda: homes.predict_table("houses", 5), "name"),
        (lambda: homes.evaluate(cv=1), "cv"),
    ]:
        with subtests.test(message), pytest.raises(InvalidInput, match=f"(?s){message}"):
            call()


def test_sql_errors_carry_a_hint(homes, sql, subtests):
    for call, message in [
        ("neighbors('huts', '[1]')", "no model"),
        ("neighbors('homes')", "cannot be NULL"),
        ("neighbors('homes', embedding => '[1]')", "one vector feature"),
        ("similar('homes', '1', k => 0)", "k is 0"),
        ("similar('homes', '1', k => 2147483647, \"offset\" => 5)", "k is 2147483647"),
        ("similar('homes', '1', \"offset\" => 9999)", "offset is 9999"),
        ("similar('homes', '999')", "No row"),
        ("classify('homes', '[3, 2000, null]')", "is for regression"),
    ]:
        with subtests.test(call):
            with pytest.raises(psycopg.Error, match=message) as caught:
                sql.execute(f"SELECT knn.{call}")
            assert caught.value.diag.message_hint


def test_a_radius_beyond_any_float_holds_every_row(homes):
    assert homes.similar(1, radius=10**400) == homes.similar(1, radius=math.inf) != []
    assert len(NearestNeighbors(radius=10**400).fit([[0], [9]]).radius_neighbors([[1]])[1][0]) == 2


@pytest.mark.parametrize("way", ["single", "sql", "process"])
def test_dates_are_iso_on_every_path(db, sql, monkeypatch, way):
    force_path(monkeypatch, way)
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, day date, g date DEFAULT '2024-01-02')")
    sql.execute("INSERT INTO t VALUES (1, '2024-01-02'), (2, '2024-02-01')")
    model = db.create_model("m", "t", ["day"], same=["g"], k=1)

    def nearest(row, **options):
        row = {"day": "2024-01-02", "g": "2024-01-02"} | row
        return (
            model.neighbors(row, **options)[0].key if way == "single" else model.kneighbors([row], **options)[1][0, 0]
        )

    for day in ("2024-02-01", "2024-02-01 10:30", "2024-02-01T10:30:00.5Z", "2024-02-01T10:30:00+0530"):
        assert nearest({"day": day}) == nearest({}, filter={"day": {"gte": day[:10]}}) == 2
    for day in ("01/02/2024", "01-02-03", "today", "2024-W05-4"):
        for row, filter in [({"day": day}, None), ({"g": day}, None), ({}, {"day": {"gte": day}})]:
            with pytest.raises(InvalidInput, match=f"{day}.*2024-01-31"):
                nearest(row, filter=filter)
