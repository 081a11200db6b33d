"""`before` is compared exactly, in its column's own precision."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from answers import fill, keys_of, nearest, on_both_paths
from sklearn.model_selection import TimeSeriesSplit
from support import force_path

import knn_pg
from knn_pg._engine.index import Index
from knn_pg._math import disk

pytestmark = pytest.mark.installed

# For each type, times that increase with i and that float64 seconds cannot all tell apart, except for the last two.
TIMES = {
    "bigint": lambda i: 1_800_000_000_000_000_000 + i,
    "numeric": lambda i: Decimal(f"{10**45}.{i:040d}"),
    "timestamptz": lambda i: datetime(9000, 1, 1, tzinfo=UTC) + timedelta(microseconds=i),
    "timestamp": lambda i: datetime(2, 1, 1) + timedelta(microseconds=i),
    "float8": lambda i: 1 + i * 2.0**-52,
    "date": lambda i: date(1969, 1, 1) + timedelta(i),
}


def create_table(sql, type, count):
    rows = ((i, i, TIMES[type](i), i) for i in range(count))
    fill(sql, "t", f"id int PRIMARY KEY, x float8, at {type}, y float8", rows)
    sql.execute("INSERT INTO t VALUES (-1, 50, NULL, 0)")


@pytest.mark.parametrize("type", TIMES)
def test_searches_find_the_immediate_predecessor(db, sql, monkeypatch, type):
    create_table(sql, type, 1200)
    model = db.create_model("m", "t", ["x"], "y", before="at", k=1)
    for i in (1, 50, 500):
        assert model.similar(i)[0].key == i - 1
        assert keys_of(nearest(model, {"x": 2000, "at": TIMES[type](i)})) == [i - 1]
        assert keys_of(nearest(model, {"x": 2000, "at": str(TIMES[type](i))})) == [i - 1]
    monkeypatch.setattr(Index, "_is_small", lambda *_: False)
    queries = [{"x": 2000, "at": TIMES[type](i)} for i in range(1, 1200, 97)]
    assert on_both_paths(lambda: model.predict(queries)).tolist() == list(range(0, 1199, 97))
    sql.execute("VACUUM FULL t")  # Searches then scan.
    assert model.neighbors({"x": 2000, "at": TIMES[type](500)})[0].key == 499


@pytest.mark.parametrize("type", TIMES)
def test_jobs_and_folds_order_rows_exactly(db, sql, monkeypatch, type):
    create_table(sql, type, 60)
    model = db.create_model("m", "t", ["x"], "y", before="at", k=1)

    def predict():
        return model.predict_table("t").sort_by("key")["prediction"].to_pylist()

    assert on_both_paths(predict) == [None, None, *range(59)]
    assert model.evaluate("loo").mae == 1
    assert model.evaluate(5).mae == model.evaluate(TimeSeriesSplit(5)).mae == 5.5
    monkeypatch.setattr(disk, "allowance", lambda: 3000)
    force_path(monkeypatch, "process")
    model = knn_pg.connect(sql).model("m")
    assert predict() == [None, None, *range(59)]


def test_frames_keep_64_bit_integers_beside_missing_ones(db, sql):
    create_table(sql, "bigint", 600)
    model, time = db.create_model("m", "t", ["x"], "y", before="at", k=1), TIMES["bigint"](500)
    for frame in (pd.DataFrame({"x": [900], "at": [time]}), pa.table({"x": [900], "at": [time]})):
        assert on_both_paths(lambda frame=frame: model.predict(frame)).tolist() == [499]
    frame = pd.DataFrame({"x": [900, 900], "at": pd.array([time, None], "Int64")})
    assert model.predict_file(frame)["prediction"].to_pylist() == [499, None]
    for at, expected in ((Decimal(time) + Decimal("0.5"), 500), (2**70, 599), (np.int64(time), 499)):
        assert keys_of(nearest(model, {"x": 900, "at": at})) == [expected]


def test_rows_cached_by_content_notice_a_small_change_in_time(db, sql, monkeypatch):
    create_table(sql, "bigint", 10)
    force_path(monkeypatch, "process")
    model, query = (
        db.create_model("m", "t", ["x"], "y", before="at", k=1, index=False),
        {"x": 9, "at": TIMES["bigint"](5)},
    )
    assert model.predict([query]).tolist() == [4]
    sql.execute("UPDATE t SET at = at + 1 WHERE id = 4")
    assert model.predict([query]).tolist() == [3]


@pytest.mark.parametrize("zone", [None, "Europe/Oslo"])
def test_nanoseconds_are_truncated_on_every_path(db, sql, zone):
    start = datetime(2024, 1, 1, tzinfo=UTC)
    rows = ((i, i, start + timedelta(microseconds=i), i) for i in range(10))
    fill(sql, "t", "id int PRIMARY KEY, x float8, at timestamptz, y float8", rows)
    timestamp = pd.Timestamp("2024-01-01T00:00:00.000005900Z").tz_convert(zone)
    query = {"x": 9, "at": timestamp}
    frame = pd.DataFrame([query])
    before_model = db.create_model("before", "t", ["x"], "y", before="at", k=1)
    feature_model = db.create_model("feature", "t", ["at"], "y", k=1)
    for model, expected_key in ((before_model, 4), (feature_model, 5)):
        assert model.neighbors(query)[0].key == expected_key
        for queries in ([query], [query | {"at": timestamp.isoformat()}], frame, pa.table(frame)):
            assert on_both_paths(partial(model.predict, queries)).tolist() == [expected_key]
