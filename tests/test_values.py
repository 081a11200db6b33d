"""A value, or the lack of one, means the same on every path."""

from datetime import date, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from answers import fill, nearest, on_both_paths

from knn_pg import reference
from knn_pg._engine.index import Index
from knn_pg.errors import InvalidInput
from knn_pg.reference import Reference

pytestmark = pytest.mark.installed

SPELLINGS = {
    "interval": ("i * interval '1 hour'", ["1 day", "P1DT2H", "2 hours 5 min", "24:00:00", "90", timedelta(hours=3)]),
    "time": ("time '00:00' + i * interval '30 min'", ["24:00:00", "9:05", "2 hours", time(4, 5)]),
    "date": ("date '2024-01-01' + i", ["2024-01-09", "2024-01-09 24:00", "0044-03-15 BC", "10000-01-01", date.max]),
    "timestamptz": ("date '2024-01-01' + i", ["2024-01-09T13:05+01", "2024-01-09T23:59:60Z"]),
    "float8": ("i", ["7", " 7.5 ", "1e1", ".5", "1e-400", Decimal("2.5"), np.str_("3")]),
    "real": ("i / 10.0", ["0.3", "1e-50"]),
    "bool": ("i % 2 = 0", ["tr", "YES", " off", "0"]),
}
REFUSED = {
    "interval": ["soon", "T10", date(2024, 1, 1)],
    "time": ["noonish"],
    "date": ["01/02/2024", "2024-02-30", timedelta(1), np.timedelta64(1, "D")],
    "timestamptz": ["2024-W01-1"],
    "float8": ["\N{ARABIC-INDIC DIGIT SEVEN}", "1,5", b"7", [7], "NaN", "-inf", "1e200"],
    "real": [""],
    "bool": ["o", "2.5"],
}


@pytest.mark.parametrize("type", SPELLINGS)
def test_a_batch_takes_just_the_spellings_that_a_single_search_takes(db, sql, type):
    expression, given = SPELLINGS[type]
    sql.execute(
        f"CREATE TABLE t AS SELECT i id, ({expression})::{type} x, i / 7.0 z, i * 1.5 y FROM generate_series(1, 40) i;"
        " ALTER TABLE t ADD PRIMARY KEY (id)"
    )
    model = db.create_model("m", "t", ["z", "x"], "y")
    rows = [{"x": each, "z": z} for each in given for z in ("2", 3)]
    rankings = [[(float(each.target), each.distance) for each in model.neighbors(row, 40)] for row in rows]
    expected = [reference.regress(*zip(*ranking, strict=True), k=5) for ranking in rankings]
    for row, prediction in zip(rows, expected, strict=True):
        assert len(nearest(model, row)) == 5
        assert model.explain(row).prediction == pytest.approx(prediction)
    assert on_both_paths(lambda: model.predict(pd.DataFrame(rows))) == pytest.approx(expected)
    first = model.neighbors(rows[0], 1, columns=["x", "z"])[0]
    assert np.linalg.norm(np.diff(model.transform([rows[0], first.row]), axis=0)) == pytest.approx(first.distance)

    texts = [(i, row["x"], row["z"]) for i, row in enumerate(rows) if isinstance(row["x"], str)]
    fill(sql, "asked", "id int PRIMARY KEY, x text, z text", [*texts, (-1, "NaN", "1")])
    assert model.predict_table("asked", "out").skipped == 1
    written = sql.execute("SELECT prediction FROM out WHERE key >= 0 ORDER BY key").fetchall()
    assert [each for (each,) in written] == pytest.approx([expected[i] for i, *_ in texts])

    for each in REFUSED[type]:
        for ask in (model.neighbors, lambda row: model.predict([rows[0], row])):
            with pytest.raises(InvalidInput, match='"x"'):
                ask({"x": each, "z": 1})


TABLE = {
    "x": [None, 1, 2, 9, None, None, None, np.nan],
    "v": [None, [1, 0], None, [0, 1], [1, 1], None, None, None],
    "c": [None, "a", "b", None, None, "a", None, None],
    "tags": [set(), {"p"}, set(), {"q"}, set(), set(), {"p"}, None],
}
NOTHING = {"x": None, "v": None, "c": None, "tags": []}


@pytest.fixture
def gaps(sql):
    vectors, tags = [v and str(v) for v in TABLE["v"]], [None if t is None else list(t) for t in TABLE["tags"]]
    rows = zip(range(8), TABLE["x"], vectors, TABLE["c"], tags, range(8), strict=True)
    fill(sql, "t", "id int PRIMARY KEY, x float8, v vector(2), c text, tags text[], y float8", rows)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("features", "usable"),
    [
        (["x", "v", "c", "tags"], {1, 2, 3, 4, 5, 6}),
        (["x"], {1, 2, 3}),
        (["v"], {1, 3, 4}),
        (["x", "c"], {1, 2, 3, 5}),
        (["c", "tags"], set(range(8))),  # Nothing is imputed, and NULL is a category.
    ],
)
def test_a_row_with_no_value_at_all_is_no_neighbour(db, gaps, monkeypatch, features, usable, compiled):
    monkeypatch.setattr(Index, "_is_small", lambda *_: not compiled)
    model = db.create_model("m", "t", features, "y", k=8, missing="impute")
    query = {"x": 4, "v": [1, 2], "c": None, "tags": []}
    expected = Reference({name: TABLE[name] for name in features}, range(8), missing="impute").neighbors(query, 8)
    distances, keys = model.kneighbors([query])
    assert set(keys[0]) == usable
    assert list(zip(keys[0], distances[0], strict=True)) == expected
    assert model.predict([query]) == pytest.approx(np.mean(list(usable)))
    assert model.predict_table("t", "out").skipped == 8 - len(usable)


def test_a_query_with_no_value_at_all_is_refused(db, sql, gaps):
    model = db.create_model("m", "t", list(TABLE), "y", k=2, missing="impute")
    for ask in (model.predict, model.kneighbors, model.transform):
        assert len(ask([NOTHING | {"c": "z"}, NOTHING | {"tags": ["z"]}])) == 2
        for x in (None, np.inf, "NaN"):
            with pytest.raises(InvalidInput, match=r"Query 1 has no value at all.*Give"):
                ask([NOTHING | {"x": 1}, NOTHING | {"x": x}])
    with pytest.raises(ValueError, match="no value at all"):
        Reference(TABLE, range(8), missing="impute").neighbors(NOTHING)
    model.predict_table("t", "out")
    assert sql.execute("SELECT key FROM out WHERE prediction IS NULL ORDER BY 1").fetchall() == [(0,), (7,)]
    assert model.evaluate(cv=2).rows == 6
