"""After a backend is terminated, calls recover whenever the application's own queries would."""

import inspect
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg
import psycopg2.pool
import psycopg_pool
import pytest
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict
from shop import FEATURES, engine_options, stock
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import knn_pg
from knn_pg import aio

pytestmark = [pytest.mark.anyio, pytest.mark.installed]

DIALECTS = [("psycopg", False), ("psycopg2", False), ("psycopg", True), ("asyncpg", True)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def expected(sql):
    stock(sql, 30)
    return knn_pg.connect(sql).create_model("m", "items", FEATURES).similar(1)


def terminate_backends(sql):
    sql.execute(
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity"
        " WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
    )


async def resolve(result):
    return await result if inspect.isawaitable(result) else result


async def open_model(target, is_async):
    database = await aio.connect(target) if is_async else knn_pg.connect(target)
    return await resolve(database.model("m"))


@asynccontextmanager
async def open_engine(dsn, driver, is_async, **options):
    engine = (create_async_engine if is_async else sa.create_engine)(**engine_options(dsn, driver), **options)
    yield engine
    await resolve(engine.dispose())


@pytest.mark.parametrize("isolation_level", ["READ COMMITTED", "AUTOCOMMIT"])
@pytest.mark.parametrize(("driver", "is_async"), DIALECTS)
async def test_engine_invalidates_its_whole_pool_after_one_error(dsn, sql, expected, driver, is_async, isolation_level):
    async with open_engine(dsn, driver, is_async, isolation_level=isolation_level) as engine:
        disconnect_flags = []
        sync_engine = engine.sync_engine if is_async else engine
        sa.event.listen(sync_engine, "handle_error", lambda context: disconnect_flags.append(context.is_disconnect))
        for connection in [await resolve(engine.connect()) for _ in range(3)]:
            await resolve(connection.close())
        model = await open_model(engine, is_async)
        terminate_backends(sql)
        with pytest.raises(knn_pg.ServerError):
            await resolve(model.similar(1))
        assert disconnect_flags == [True]
        assert [await resolve(model.similar(1)) for _ in range(4)] == [expected] * 4


@pytest.mark.parametrize(("driver", "is_async"), DIALECTS)
async def test_pre_ping_prevents_the_error(dsn, sql, expected, driver, is_async):
    async with open_engine(dsn, driver, is_async, pool_pre_ping=True) as engine:
        model = await open_model(engine, is_async)
        terminate_backends(sql)
        assert await resolve(model.similar(1)) == expected


@pytest.mark.parametrize("is_in_transaction", [True, False])
@pytest.mark.parametrize("target_type", ["session", "connection"])
@pytest.mark.parametrize(("driver", "is_async"), DIALECTS)
async def test_session_reconnects_after_rollback(dsn, sql, expected, driver, is_async, target_type, is_in_transaction):
    async with open_engine(dsn, driver, is_async) as engine:
        session_class = AsyncSession if is_async else Session
        target = session_class(engine) if target_type == "session" else await resolve(engine.connect())
        model = await open_model(target, is_async)
        if not is_in_transaction:
            await resolve(target.commit())
        terminate_backends(sql)
        with pytest.raises(knn_pg.ServerError):
            await resolve(model.similar(1))
        with pytest.raises(sa.exc.PendingRollbackError):  # The lost transaction must not appear to continue.
            await resolve(target.execute(sa.text("SELECT 1")))
        await resolve(target.rollback())
        assert await resolve(model.similar(1)) == expected
        await resolve(target.close())


@pytest.mark.parametrize("pool_type", ["psycopg", "psycopg2", "async psycopg", "asyncpg"])
async def test_driver_pool_replaces_the_connection(dsn, sql, expected, pool_type):
    async with AsyncExitStack() as stack:
        size = {"min_size": 1, "max_size": 1}
        if pool_type == "psycopg":
            pool = stack.enter_context(psycopg_pool.ConnectionPool(dsn, open=False, **size))
        elif pool_type == "psycopg2":
            pool = psycopg2.pool.ThreadedConnectionPool(1, 1, dsn)
            stack.callback(pool.closeall)
        elif pool_type == "async psycopg":
            pool = await stack.enter_async_context(psycopg_pool.AsyncConnectionPool(dsn, open=False, **size))
        else:
            options = engine_options(dsn, "asyncpg")["connect_args"]
            pool = await stack.enter_async_context(asyncpg.create_pool(**options, **size))
        model = await open_model(pool, "async" in pool_type)
        terminate_backends(sql)
        with pytest.raises(knn_pg.ServerError):
            await resolve(model.similar(1))
        assert await resolve(model.similar(1)) == expected


@pytest.fixture
def create_django_connection(dsn, sql):
    if sql.info.server_version < 150000:
        pytest.skip("Django does not support PostgreSQL 14.")
    from django.conf import settings
    from django.db.utils import ConnectionHandler

    if not settings.configured:
        settings.configure(USE_TZ=True)
    connections = []

    def create(**extra_settings):
        options = conninfo_to_dict(dsn)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
        connections.append(ConnectionHandler({"default": database | extra_settings})["default"])
        return connections[-1]

    yield create
    for connection in connections:
        connection.close()


def test_django_health_check_prevents_the_error(sql, expected, create_django_connection):
    connection = create_django_connection(CONN_MAX_AGE=None, CONN_HEALTH_CHECKS=True)
    model = knn_pg.connect(connection).model("m")
    terminate_backends(sql)
    connection.close_if_unusable_or_obsolete()  # Django calls this at the start and end of each request.
    assert model.similar(1) == expected


def test_django_without_health_checks_reconnects_for_the_next_request(sql, expected, create_django_connection):
    connection = create_django_connection(CONN_MAX_AGE=None)
    model = knn_pg.connect(connection).model("m")
    terminate_backends(sql)
    with pytest.raises(knn_pg.ServerError):
        model.similar(1)
    connection.close_if_unusable_or_obsolete()
    assert model.similar(1) == expected
