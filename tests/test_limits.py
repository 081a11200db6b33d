"""At the edges of what is allowed there is a right answer or a quick refusal, and never a wait without end."""

import asyncio
import itertools
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import numpy as np
import pytest
from answers import FEATURES, HOME, HOUSES, fill, keys_of, nearest
from support import force_path
from tables import METRICS

import knn_pg
from knn_pg._engine.index import Index
from knn_pg._inputs.values import key_texts
from knn_pg.errors import InvalidInput, ServerError
from knn_pg.reference import Reference

pytestmark = pytest.mark.installed


@pytest.fixture
def homes(db, sql):
    sql.execute(HOUSES)
    return db.create_model("homes", "houses", FEATURES, "price")


def test_vast_lists_are_refused_before_they_fill_the_memory(homes, db, subtests):
    vast = range(10**10)
    for call, message in [
        (lambda: homes.tune(k=range(1, 10**9)), "k has more than 10,000 "),
        (lambda: homes.tune(k=itertools.count(1)), "k has more than 10,000 "),
        (lambda: homes.tune(weights=itertools.repeat("uniform")), "weights has more than 10,000 "),
        (lambda: homes.tune(metric=["cosine"] * 9000, scaling=["log"] * 9000), "combinations.*1,000,000"),
        (lambda: homes.neighbors(HOME, among=vast), "among has more than 10,000,000 "),
        (lambda: homes.neighbors(HOME, among=range(10**30)), "among has more than 10,000,000 "),
        (lambda: homes.predict([HOME], exclude=vast), "exclude has more than 10,000,000 "),
        (lambda: homes.predict([HOME], exclude=np.broadcast_to(1, 10**10)), "exclude has more than 10,000,000 "),
        (lambda: homes.select_neighbors(HOME, among=itertools.repeat(1)), "among has more than 10,000,000 "),
        (lambda: homes.similar(vast), "more than 10,000,000 "),
        (lambda: homes.neighbors(vast), "more than 10,000,000 "),
        (lambda: homes.predict(vast), "X has more than 10,000,000 "),
        (lambda: homes.similar(1, filter={"id": {"in": vast}}), "more than 10,000,000 "),
        (lambda: db.create_model("m", "houses", itertools.cycle(FEATURES)), "columns has more than 10,000 "),
    ]:
        with subtests.test(message), pytest.raises(InvalidInput, match=f"{message}.*fewer"):
            call()
    assert len(key_texts(range(200_000), "among")) == 200_000
    assert homes.tune(k=range(1, 10_001)).best_params["k"] >= 1


def test_a_call_gives_up_on_a_pool_that_stays_busy(homes, dsn, sql):
    with knn_pg.connect(dsn, pool_timeout=0.3) as db, ThreadPoolExecutor(11) as threads:
        homes = db.model("homes")
        with sql.transaction():
            sql.execute("LOCK houses")
            calls = [threads.submit(homes.similar, 1) for _ in range(11)]
            (last,), others = wait(calls, 20, FIRST_COMPLETED)
        with pytest.raises(ServerError, match=r"all 10.*fewer calls"):
            last.result()
        assert [call.result() for call in others] == [homes.similar(1)] * 10


def test_an_async_call_gives_up_on_a_pool_that_stays_busy(homes, dsn, sql):
    async def main():
        async with await knn_pg.aio.connect(dsn, pool_timeout=0.3) as db:
            model = await db.model("homes")
            with sql.transaction():
                sql.execute("LOCK houses")
                calls = [asyncio.ensure_future(model.similar(1)) for _ in range(11)]
                (last,), others = await asyncio.wait(calls, timeout=20, return_when=asyncio.FIRST_COMPLETED)
            with pytest.raises(ServerError, match=r"all 10.*fewer calls"):
                last.result()
            return [await call for call in others] + [await model.similar(1)]

    assert asyncio.run(main()) == [homes.similar(1)] * 11


def test_an_array_of_decimals_is_tags_only_when_said_to_be(db, sql):
    sql.execute("CREATE TABLE t (id int PRIMARY KEY, p numeric[], f float8[], i int[])")
    sql.execute("INSERT INTO t VALUES (1, '{1.5,1.5}', '{1}', '{1,2}'), (2, '{50.5,50.5}', '{2}', '{3}')")
    with pytest.raises(InvalidInput, match=r'"p".*pgvector.*categorical'):
        db.create_model("m", "t", ["p"])
    with pytest.raises(InvalidInput, match=r'"f".*pgvector column\.$'):
        db.create_model("m", "t", ["f"], categorical=["f"])
    assert nearest(db.create_model("i", "t", ["i"]), {"i": [3]}, 1) == [(2, 0)]
    model = db.create_model("m", "t", ["p"], categorical=["p"])
    model.refresh()
    assert nearest(model, {"p": [50.5]}, 1) == [(2, 0)]
    sql.execute("ALTER TABLE t ALTER p TYPE vector(2)")
    model.refresh()
    assert keys_of(nearest(model, {"p": [51, 51]})) == [2, 1]


@pytest.mark.parametrize("key", [None, "id"])
@pytest.mark.parametrize("what", ["view", "materialized view", "foreign table"])
def test_what_is_no_table_is_told_so_first(db, sql, what, key):
    if what == "foreign table":
        sql.execute("CREATE FOREIGN DATA WRAPPER w; CREATE SERVER s FOREIGN DATA WRAPPER w")
        sql.execute("CREATE FOREIGN TABLE v (id int, x float8) SERVER s")
    else:
        sql.execute(f"CREATE {what} v AS SELECT 1 id, 1.5 x")
    with pytest.raises(InvalidInput, match=r"without firing a trigger.*Use an ordinary"):
        db.create_model("m", "v", ["x"], key=key, index=True)


@pytest.mark.parametrize("layout", ["", "PARTITION BY RANGE (x); CREATE TABLE rest PARTITION OF t DEFAULT"])
def test_the_advice_on_a_key_can_be_followed(db, sql, layout):
    sql.execute(f"CREATE TABLE t (id int, x float8) {layout}; INSERT INTO t VALUES (1, 1), (2, 2)")
    with pytest.raises(InvalidInput) as refusal:
        db.create_model("m", "t", ["x"], key="id")
    sql.execute(str(refusal.value).partition("run: ")[2].rstrip("."))
    assert keys_of(nearest(db.create_model("m", "t", ["x"], key="id"), [2])) == [2, 1]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("metric", "p"), METRICS)
@pytest.mark.sampled
def test_tiny_values_are_scaled_like_any_others(db, sql, monkeypatch, metric, p, compiled):
    force_path(monkeypatch, "process")
    monkeypatch.setattr(Index, "_is_small", lambda *_: not compiled)
    for unit, scaling in [(1e-34, "standard"), (1e-149, "standard"), (1e-149, "minmax"), (1e-149, "robust")]:
        table = {"x": [i * unit for i in range(100)], "y": [i * 7 % 100 * unit for i in range(100)]}
        sql.execute("DROP TABLE IF EXISTS t CASCADE")
        fill(sql, "t", "id int PRIMARY KEY, x float8, y float8", zip(range(100), *table.values(), strict=True))
        options = {"metric": metric, "p": p, "scaling": scaling}
        model = db.create_model(f"{unit} {scaling}", "t", ["x", "y"], **options)
        oracle = Reference(table, range(100), **options)
        ordinary = Reference({"x": range(100), "y": [i * 7 % 100 for i in range(100)]}, range(100), **options)
        queries = [[40.3 * unit, 9.1 * unit], [1e100, -3e99], [1e10, 0]]
        distances, keys = model.kneighbors(queries)
        for query, *found in zip(queries, keys.tolist(), distances.tolist(), strict=True):
            assert list(zip(*found, strict=True)) == oracle.neighbors(dict(zip("xy", query, strict=True)))
        assert distances[0] == pytest.approx([d for _, d in ordinary.neighbors({"x": 40.3, "y": 9.1})])
        far = [d for _, d in ordinary.neighbors({"x": 1e30, "y": -3e29})] if metric == "cosine" else [np.inf] * 5
        assert distances[1] == pytest.approx(far)
