"""Replicas answer searches, and cost no answer when they cannot."""

import asyncio

import psycopg
import pytest
import sqlalchemy as sa
from servers import catch_up, fetch_value, kill
from shop import FEATURES, ROW, ROWS, finish, mistakes, stock, tour

import knn_pg

NEW = 1000


@pytest.fixture
def lagging(private_server, replica):
    """A model through the primary alone, and through a replica that lacks the row NEW, which equals ROW."""
    with (
        psycopg.connect(private_server.dsn, autocommit=True) as sql,
        knn_pg.connect(private_server.dsn) as alone,
        knn_pg.connect(private_server.dsn, replicas=[replica.dsn]) as spread,
    ):
        stock(sql)
        model = alone.create_model("m", "items", FEATURES, "kind")
        catch_up(replica, private_server)
        fetch_value(replica.dsn, "SELECT pg_wal_replay_pause()")
        while fetch_value(replica.dsn, "SELECT pg_get_wal_replay_pause_state()") != "paused":
            pass
        sql.execute(f"INSERT INTO items VALUES ({NEW}, 12.5, 3, 'new')")
        yield alone, model, spread, spread.model("m")


def from_replica(model):
    return model.neighbors(ROW, k=1)[0].key != NEW


def outcome(call):
    try:
        return repr(call())
    except Exception as error:
        return type(error), str(error)


def test_a_replica_answers_what_it_can_and_the_primary_the_rest(private_server, replica, lagging):
    _, _, spread, model = lagging
    assert from_replica(model)
    assert NEW not in model.kneighbors([ROW] * 500)[1]
    assert "new" not in model.classes
    assert len(model.similar(NEW)) == 5
    assert model.status().rows == model.predict_table("items", into="guessed").rows == 121
    model.refresh()
    assert len(model.similar(1)) == 5
    assert len(spread.create_model("later", "items", FEATURES).similar(1)) == 5

    with (
        psycopg.connect(private_server.dsn, autocommit=True) as connection,
        knn_pg.connect(connection, replicas=[replica.dsn]) as through,
    ):
        own = through.model("m")
        assert from_replica(own)
        with connection.transaction():
            assert not from_replica(own)

    fetch_value(replica.dsn, "SELECT pg_wal_replay_resume()")
    catch_up(replica, private_server)
    assert not from_replica(model)
    assert NEW in model.kneighbors([ROW] * 500)[1]
    assert finish(tour(spread))


def test_a_mistake_or_a_generator_behaves_as_without_a_replica(lagging):
    def unreadable():
        yield ROW
        raise OSError("The user's own")

    def calls(db, model):
        return [
            *mistakes(db, model),
            lambda: model.similar(NEW, among=iter([1, 2])),
            lambda: model.similar(iter([NEW]), exclude=iter(range(50))),
            lambda: model.similar(NEW, filter={"size": {"in": iter([1, 2])}}),
            lambda: model.predict(iter([ROW, {"price": 1}])),
            lambda: model.predict(X=iter(ROWS), filter={"nothing": 1}),
            lambda: model.predict(unreadable()),
            lambda: model.similar(1, among=sa.select(sa.literal(1), sa.literal(2))),
            lambda: model.similar(1, no_such_option=1),
        ]

    assert list(map(outcome, calls(*lagging[2:]))) == list(map(outcome, calls(*lagging[:2])))
    assert from_replica(lagging[3])


@pytest.mark.parametrize("end", [kill, lambda server: server.stop()], ids=["killed", "stopped"])
def test_a_replica_that_is_down_costs_no_answer(private_server, replica, lagging, monkeypatch, end):
    monkeypatch.setattr("knn_pg._db.runners._REST_SECONDS", 0)
    model = lagging[3]

    async def search_while_it_goes_down():
        async with await knn_pg.aio.connect(private_server.dsn, replicas=[replica.dsn]) as db:
            awaited = await db.model("m")
            assert (await awaited.neighbors(ROW))[0].key != NEW
            ending = asyncio.create_task(asyncio.to_thread(end, replica))
            while not ending.done():
                assert len(await awaited.neighbors(ROW)) == len(model.neighbors(ROW)) == 5
            await ending
            assert (await awaited.neighbors(ROW))[0].key == NEW

    asyncio.run(search_while_it_goes_down())
    assert not from_replica(model)
    replica.start()
    private_server.stop()
    assert len(model.similar(1)) == 5
