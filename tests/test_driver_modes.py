"""In every mode of a driver, a call returns the right rows or raises, and leaves the caller's transaction intact."""

import asyncio

import psycopg
import psycopg2
import pytest
import sqlalchemy as sa
from shop import FEATURES, ROW, engine_options, stock
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

import knn_pg
from knn_pg import aio

pytestmark = pytest.mark.installed

INSERT_ROW = "INSERT INTO items VALUES (99, 12.5, 3)"


@pytest.fixture
def expected(db, sql):
    stock(sql, 30)
    return db.create_model("m", "items", FEATURES, "kind").similar(5)


def count_rows(sql):
    return sql.execute("SELECT count(*) FROM items").fetchone()[0]


@pytest.mark.parametrize("autocommit", [True, False])
def test_pipeline_mode_raises_and_leaves_the_pipeline_usable(dsn, sql, expected, autocommit):
    with psycopg.connect(dsn, autocommit=autocommit) as connection:
        database = knn_pg.connect(connection)
        model = database.model("m")
        with connection.pipeline():
            cursor = connection.execute(f"{INSERT_ROW} RETURNING id")
            for call in (lambda: model.similar(5), lambda: model.predict([ROW]), database.models, model.drop):
                with pytest.raises(knn_pg.InvalidInput, match="pipeline mode"):
                    call()
            assert count_rows(sql) == 30
            assert cursor.fetchone() == (99,)
        assert model.neighbors(ROW, 1)[0].key == 99


def test_async_pipeline_mode_raises(dsn, expected):
    async def search():
        async with await psycopg.AsyncConnection.connect(dsn) as connection:
            model = await (await aio.connect(connection)).model("m")
            async with connection.pipeline():
                with pytest.raises(knn_pg.InvalidInput, match="pipeline mode"):
                    await model.similar(5)
            return await model.similar(5)

    assert asyncio.run(search()) == expected


def test_pipeline_mode_under_sqlalchemy_raises(dsn, expected):
    with sa.create_engine(**engine_options(dsn), poolclass=sa.NullPool).connect() as connection:
        model = knn_pg.connect(connection).model("m")
        with connection.connection.driver_connection.pipeline(), pytest.raises(knn_pg.InvalidInput, match="pipeline"):
            model.similar(5)


def test_psycopg2_with_block_in_autocommit_mode_stays_one_transaction(dsn, sql, expected):
    connection = psycopg2.connect(dsn)
    connection.autocommit = True
    model = knn_pg.connect(connection).model("m")

    def search_for_missing_key():
        with pytest.raises(knn_pg.NotFound):
            model.similar(1000)

    for call in (lambda: model.evaluate(cv=2), search_for_missing_key):
        with pytest.raises(ZeroDivisionError), connection:
            call()
            connection.cursor().execute(INSERT_ROW)
            raise ZeroDivisionError
        assert count_rows(sql) == 30
    assert model.similar(5) == expected
    assert connection.info.transaction_status == psycopg2.extensions.TRANSACTION_STATUS_IDLE
    connection.close()


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_blocking_api_works_inside_run_sync(dsn, sql, expected, driver):
    engine = create_async_engine(**engine_options(dsn, driver), poolclass=sa.NullPool)

    def search(session):
        assert knn_pg.connect(engine.sync_engine).model("m").similar(5) == expected
        model = knn_pg.connect(session).model("m")
        session.execute(sa.text(INSERT_ROW))
        with pytest.raises(knn_pg.NotFound):
            model.similar(1000)
        return model.neighbors(ROW, 1)[0].key

    async def run_search():
        async with AsyncSession(engine) as session:
            return await session.run_sync(search)

    assert asyncio.run(run_search()) == 99
    assert count_rows(sql) == 30
    with pytest.raises(knn_pg.InvalidInput, match="only inside run_sync"):
        knn_pg.connect(engine.sync_engine)
