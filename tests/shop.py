"""A small table, and a call of every public method on it, for the tests of an application's stack."""

import asyncio
import io
import traceback

import numpy as np
import pytest
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict

ROW = {"price": 12.5, "size": 3}
ROWS = [{"price": 1.5 * i, "size": i % 7} for i in range(200)]
FEATURES = ["price", "size"]
WAITING = "SELECT count(*) FROM pg_locks WHERE relation = 'items'::regclass AND NOT granted"
STATE = """
SELECT (SELECT md5(string_agg(name || setting, '' ORDER BY name)) FROM pg_settings WHERE name !~ '^hnsw|^ivf|^plpgsql')
       || current_user || (SELECT count(*) FROM pg_cursors WHERE name <> '') AS state
"""


def stock(sql, rows=120):
    sql.execute(
        "CREATE TABLE items (id int PRIMARY KEY, price float8, size int, kind text, rating float8);"
        " INSERT INTO items SELECT i, i * 37 % 101 + i / 1000.0, i % 7, (ARRAY['café', '東京', 'tea'])[i % 3 + 1],"
        f" i % 5 FROM generate_series(1, {rows}) i"
    )


async def cancel_a_blocked_search(sql, model):
    """`sql` must be in a transaction, and keeps its lock."""
    sql.execute("LOCK items")
    task = asyncio.create_task(model.similar(1))
    while not sql.execute(WAITING).fetchone()[0]:
        await asyncio.sleep(0.01)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def engine_options(dsn, driver="psycopg"):
    options = conninfo_to_dict(dsn)
    if driver == "asyncpg":
        known = {"dbname": "database", **{name: name for name in ("host", "port", "user", "password")}}
        options = {known[name]: given for name, given in options.items() if name in known}
    return {"url": f"postgresql+{driver}://", "connect_args": options}


def tour(db):
    """Yields each call's result and is sent it back, so that a blocking and an async test can share it."""
    yield db.install()
    yield db.load(io.StringIO("price,size,name\n1.5,2,東京\n40,6,café\n"), "offers")
    kinds = yield db.create_model("kinds", "items", FEATURES, "kind")
    ratings = yield db.create_model("ratings", "items", FEATURES, "rating")
    even = sa.select(sa.column("id")).select_from(sa.table("items")).where(sa.column("id") % 2 == 0)
    answers = [
        (yield db.models()),
        (yield db.model("kinds")).name,
        (yield kinds.neighbors(ROW, filter={"kind": "東京"}, columns=["kind"])),
        (yield kinds.similar(3, among=even)),
        (yield kinds.explain(ROW)).prediction,
        (yield kinds.kneighbors(ROWS)),
        (yield kinds.predict(ROWS)),
        (yield kinds.predict_proba(ROWS[:2])),
        (yield kinds.classes),
        (yield kinds.transform(ROWS)),
        (yield ratings.predict_interval(ROWS)),
        (yield kinds.predict_table("offers", into="guesses")).rows,
        repr((yield kinds.evaluate(cv=2))),
        (yield kinds.tune(k=[1, 3], cv=2, apply=True)).best_params,
        (yield kinds.status()).rows,
    ]
    yield kinds.refresh()
    yield kinds.drop()
    yield db.uninstall()
    return [np.asarray(each).tolist() if isinstance(each, np.ndarray | tuple) else each for each in answers]


def mistakes(db, model):
    """Calls that fail, most of them on the server."""
    broken = sa.select(sa.column("id")).select_from(sa.table("nowhere"))
    bad = {"price": "cheap"}
    return [
        lambda: db.model("nothing"),
        lambda: db.load(io.StringIO("id,price\n1,2\n"), "items", append=True),
        lambda: db.create_model("other", "items", ["price"], key="size"),
        lambda: db.create_model("other", "a.b.c.d", ["price"]),
        lambda: model.neighbors({"price": 1}),
        lambda: model.neighbors(ROW, among=broken),
        lambda: model.similar(10**6),
        lambda: model.similar(1, columns=["nothing"]),
        lambda: model.explain(ROW, filter=bad),
        lambda: model.kneighbors(ROWS, filter=bad),
        lambda: model.predict(ROWS, exclude=broken),
        lambda: model.predict_proba(ROWS, among=["x"]),
        lambda: model.predict_interval(ROWS),
        lambda: model.transform([[1]]),
        lambda: model.predict_table("items", into="failed", filter=bad),
        lambda: model.evaluate(cv=1),
        lambda: model.tune(k=[0]),
    ]


def finish(calls):
    result = None
    try:
        while True:
            result = calls.send(result)
    except StopIteration as stop:
        return stop.value


def everything_in(error):
    """The text of an error and of its whole chain, hidden links included."""
    text = ""
    while error is not None:
        text += repr(error) + "".join(traceback.format_exception_only(error))
        error = error.__cause__ or error.__context__
    return text
