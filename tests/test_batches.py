"""Batches take any kind of X, and their copy of the rows follows the table."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import psycopg
import pyarrow as pa
import pytest
from answers import FEATURES, HOME, HOUSES, fill, nearest, on_both_paths
from support import force_path, rows_read

import knn_pg

pytestmark = pytest.mark.installed


@pytest.fixture
def homes(db, sql):
    sql.execute(HOUSES)
    return db.create_model("homes", "houses", FEATURES, "price")


def test_every_kind_of_x_gives_one_answer(db, sql):
    start, big = datetime(2024, 1, 1, tzinfo=UTC), 2**62
    rows = [
        {"n": i, "ok": i % 2 == 0, "at": start + timedelta(hours=i), "day": (start + timedelta(i)).date()}
        | {"c": "xyz"[i % 3], "ref": big + i % 4, "tags": ["a", "b", "c"][: i % 4], "v": [i, 1.0]}
        for i in range(30)
    ]
    definition = "id int PRIMARY KEY, n int, ok bool, at timestamptz, day date, c text, ref int8, tags text[], v vector"
    fill(sql, "t", definition, [(i, *(row | {"v": str(row["v"])}).values()) for i, row in enumerate(rows)])
    model = db.create_model("m", "t", list(rows[0]), categorical=["ref"], missing="impute")
    rows = [*rows[:4], dict.fromkeys(rows[0]) | {"n": 4}, dict.fromkeys(rows[0]) | {"c": "x"}]
    expected = [nearest(model, row) for row in rows]
    arrow = pa.Table.from_pylist(rows)
    nullable = arrow.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}.get)
    for X in (
        [list(row.values()) for row in rows],
        arrow,
        pl.from_arrow(arrow),
        pl.from_arrow(arrow).cast({"c": pl.Categorical, "v": pl.Array(pl.Float32, 2), "n": pl.Decimal(9, 2)}),
        arrow.to_pandas(types_mapper=pd.ArrowDtype),
        nullable.astype({"c": "category", "ref": "category"}).assign(at=nullable["at"].dt.tz_convert("Asia/Tokyo")),
        nullable.iloc[:, ::-1].assign(extra=1).set_axis(list("uvwxyz")),
        nullable.to_numpy(),
    ):
        distances, keys = on_both_paths(lambda: model.kneighbors(X))  # noqa: B023
        assert [list(zip(*each, strict=True)) for each in zip(keys, distances, strict=True)] == expected
    for X in (arrow[:1], pl.from_arrow(arrow)[:1], nullable[:1], nullable.iloc[0]):
        assert [(each.key, each.distance) for each in model.neighbors(X)] == expected[0]


def test_no_queries_give_no_answers(homes):
    for X in ([], np.empty((0, 3)), pd.DataFrame(columns=FEATURES)):
        assert on_both_paths(lambda: homes.predict(X)).shape == (0,)  # noqa: B023
        assert on_both_paths(lambda: homes.kneighbors(X))[1].shape == (0, 5)  # noqa: B023
        assert len(homes.transform(X)) == len(homes.predict_interval(X)[0]) == 0


def test_after_one_insert_a_batch_reads_only_that_row(homes, sql, monkeypatch):
    model = knn_pg.connect(sql).model("homes")
    force_path(monkeypatch, "process")
    assert rows_read(sql, "houses", lambda: model.kneighbors([HOME])) >= 300
    sql.execute("INSERT INTO houses VALUES (0, '', 3, 2000, 'Oslo', false, 1)")
    assert rows_read(sql, "houses", lambda: (model.kneighbors([HOME]), model.predict_interval([HOME]))) < 10
    assert nearest(model, HOME)[0] == (0, 0)


def test_the_copy_is_right_after_whatever_happens_to_the_table(homes, db, dsn, sql):
    insert = "INSERT INTO houses SELECT i, '', 3, 2000, 'Oslo', false, 1 FROM generate_series(%s::int, %s::int) i"
    with psycopg.connect(dsn) as own, psycopg.connect(dsn) as late:
        model = knn_pg.connect(own).model("homes")
        before = nearest(model, HOME)
        for last in (1000, 1500):  # The larger write is folded into the index.
            own.execute(insert, (1000, last))
            assert nearest(model, HOME)[0] == (1000, 0)
            own.rollback()
            assert nearest(model, HOME) == before
        late.execute(insert, (400, 400))
        sql.execute(insert, (500, 900))
        assert nearest(model, HOME)[0] == (500, 0)
        late.commit()
        assert nearest(model, HOME)[0] == (400, 0)
        own.commit()
        homes.refresh()
        assert nearest(model, HOME, 500) == nearest(homes, HOME, 500)
        own.commit()
        db.create_model("homes", "houses", ["beds"], replace=True)
        assert nearest(model, HOME, 500) == nearest(homes, HOME, 500)
        own.commit()
        sql.execute("TRUNCATE houses")
        assert nearest(model, HOME) == []
        sql.execute(insert, (7, 7))
        assert nearest(model, HOME) == [(7, 0)]


def test_record_arrays_go_by_name_and_masked_values_are_missing(homes, db):
    records = pd.DataFrame([HOME])[["sqft", "beds", "city"]].to_records(index=False)
    assert homes.predict(records) == homes.predict([HOME])
    with pytest.raises(knn_pg.KnnError, match="no value for feature"):
        db.create_model("m", "houses", ["beds"]).kneighbors(np.ma.masked_array([[1.0]], [[True]]))
    with pytest.raises(knn_pg.KnnError, match="collect"):
        homes.predict(pl.LazyFrame([HOME]))
