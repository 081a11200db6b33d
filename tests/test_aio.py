"""The async interface gives the same answers, keeps the loop free, and can be cancelled anywhere."""

import asyncio
import itertools
import threading
from contextlib import asynccontextmanager

import anyio
import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool
from shop import FEATURES, ROWS, STATE, WAITING, cancel_a_blocked_search, engine_options, finish, mistakes, stock, tour
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import knn_pg
from knn_pg import aio
from knn_pg._db.links import AsyncPsycopgLink

pytestmark = pytest.mark.anyio
_expected = []


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def connected(kind, dsn):
    engine = create_async_engine(**engine_options(dsn))
    async with (
        await psycopg.AsyncConnection.connect(dsn) as plain,
        AsyncConnectionPool(dsn, min_size=1, open=False) as pool,
        engine.connect() as connection,
        AsyncSession(engine) as session,
    ):
        targets = dict(dsn=dsn, plain=plain, pool=pool, engine=engine, connection=connection, session=session)
        async with await aio.connect(targets[kind]) as db:
            yield db
    await engine.dispose()


@pytest.mark.parametrize("kind", ["dsn", "plain", "pool", "engine", "connection", "session"])
async def test_every_method_can_be_awaited(dsn, sql, db, kind):
    stock(sql)
    if not _expected:
        _expected.extend(finish(tour(db)))
        sql.execute("DROP TABLE offers, guesses")
    async with connected(kind, dsn) as awaited:
        model = await awaited.create_model("first", "items", FEATURES, "kind")
        for mistake in mistakes(awaited, model):
            with pytest.raises(knn_pg.KnnError):
                await mistake()
        keys = range(1, 25)
        assert await asyncio.gather(*map(model.similar, keys)) == [await model.similar(key) for key in keys]
        await model.drop()
        calls, result = tour(awaited), None
        with pytest.raises(StopIteration) as stop:
            while True:
                result = await calls.send(result)
        assert stop.value.value == _expected
        committed = sql.execute("SELECT to_regclass('guesses') IS NOT NULL").fetchone()[0]
        assert committed == (kind in ("dsn", "pool", "engine"))


@pytest.mark.parametrize("autocommit", [True, False])
async def test_cancelling_at_any_request_leaves_all_or_nothing(dsn, sql, db, monkeypatch, autocommit):
    stock(sql, 20)
    db.create_model("m", "items", FEATURES, "kind")
    perform, left = AsyncPsycopgLink.perform, 0

    async def counting(link, request):
        nonlocal left
        if (left := left - 1) == 0:
            scope.cancel()  # AnyIO's way, as in a web framework: again at every await.
        return await perform(link, request)

    async def value(query):
        return (await (await connection.execute(query)).fetchone())[0]

    monkeypatch.setattr(AsyncPsycopgLink, "perform", counting)
    async with await psycopg.AsyncConnection.connect(dsn, autocommit=autocommit) as connection:
        model = await (await aio.connect(connection)).model("m")
        before, status = await value(STATE), connection.info.transaction_status
        for requests in itertools.count(1):
            with anyio.CancelScope() as scope:
                left = requests
                await model.predict_table("items", into="guesses")
            assert (connection.info.transaction_status, await value(STATE)) == (status, before)
            if await value("SELECT to_regclass('guesses') IS NOT NULL"):
                break
        assert requests > 20
        assert await value("SELECT count(*) FROM guesses") == 20
        if not autocommit:
            with pytest.raises(psycopg.errors.InvalidSavepointSpecification):
                await connection.execute("RELEASE knn_pg")


async def test_cancelling_a_waiting_create_leaves_no_trigger(dsn, sql, db):
    stock(sql)
    db.install()
    triggers = "SELECT count(*) FROM pg_trigger WHERE tgrelid = 'items'::regclass"
    async with await aio.connect(dsn) as awaited:
        task = asyncio.create_task(awaited.create_model("m", "items", FEATURES, "kind", k="auto"))
        while not sql.execute(triggers).fetchone()[0]:
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await awaited.models() == []
    assert sql.execute(triggers).fetchone() == (0,)


async def test_cancelling_stops_the_statement_on_the_server(dsn, sql, db):
    stock(sql)
    db.create_model("m", "items", FEATURES)
    async with connected("plain", dsn) as awaited:
        model = await awaited.model("m")
        with sql.transaction():
            await cancel_a_blocked_search(sql, model)
            assert sql.execute(WAITING).fetchone() == (0,)
        assert len(await model.similar(1)) == 5


async def test_the_loop_runs_while_a_model_computes(dsn, sql):
    stock(sql)
    loop, loop_ran = asyncio.get_running_loop(), threading.Event()

    class Splitter:
        def get_n_splits(self, *_, **__):
            return 1

        def split(self, *_, **__):
            loop.call_soon_threadsafe(loop_ran.set)
            assert loop_ran.wait(10)
            yield list(range(60)), list(range(60, 120))

    async with await aio.connect(dsn) as db:
        model = await db.create_model("m", "items", FEATURES, "kind")
        await asyncio.gather(model.evaluate(cv=Splitter()), model.predict(ROWS))
    assert loop_ran.is_set()


async def test_each_connect_sends_the_other_kind_of_connection_to_the_other(dsn, sql):
    with pytest.raises(knn_pg.InvalidInput, match=r"go to knn_pg\.connect"):
        await aio.connect(sql)
    with pytest.raises(knn_pg.InvalidInput, match=r"go to knn_pg\.aio\.connect"):
        knn_pg.connect(create_async_engine(**engine_options(dsn, "asyncpg")))
