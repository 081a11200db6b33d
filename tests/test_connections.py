"""knn_pg works through whatever connection an application has, and leaves it as it was."""

import gc
import multiprocessing
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import quote

import psycopg
import pytest
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool
from servers import kill
from shop import FEATURES, ROW, ROWS, STATE, engine_options, everything_in, finish, mistakes, stock, tour
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import knn_pg


@contextmanager
def plain(dsn, **options):
    with psycopg.connect(dsn, **options) as connection:
        yield connection, connection


@contextmanager
def pooled(dsn):
    with ConnectionPool(dsn, min_size=1, max_size=1) as pool:
        with pool.connection() as connection:
            pass
        yield pool, connection


@contextmanager
def alchemy(dsn, wrap):
    engine = sa.create_engine(**engine_options(dsn), pool_size=1)
    with engine.connect() as first:
        connection = first.connection.driver_connection
    target = wrap(engine)
    yield target, connection
    getattr(target, "close", engine.dispose)()
    engine.dispose()


def skip_if_too_old_for_django(dsn):
    with psycopg.connect(dsn) as connection:
        if connection.info.server_version < 150000:
            pytest.skip("Django refuses PostgreSQL 14.")


@contextmanager
def django(dsn, atomic):
    skip_if_too_old_for_django(dsn)
    from django.conf import settings
    from django.db import connections, transaction
    from django.db.utils import ConnectionHandler

    if not settings.configured:
        settings.configure(USE_TZ=True)
    options = conninfo_to_dict(dsn)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
    connections["default"] = wrapper = ConnectionHandler({"default": database})["default"]
    from django.db import connection

    connection.ensure_connection()
    if atomic:
        with transaction.atomic():
            yield connection, wrapper.connection
            transaction.set_rollback(True)
    else:
        yield connection, wrapper.connection
    wrapper.close()


COMMITTING = {
    "autocommit": lambda dsn: plain(dsn, autocommit=True, client_encoding="LATIN1"),
    "pool": pooled,
    "engine": lambda dsn: alchemy(dsn, lambda engine: engine),
    "django": lambda dsn: django(dsn, atomic=False),
}
IN_A_TRANSACTION = {
    "factories": lambda dsn: plain(dsn, row_factory=dict_row, cursor_factory=psycopg.ClientCursor),
    "ascii": lambda dsn: plain(dsn, client_encoding="SQL_ASCII"),
    "connection": lambda dsn: alchemy(dsn, sa.Engine.connect),
    "session": lambda dsn: alchemy(dsn, lambda engine: scoped_session(sessionmaker(engine))),
    "atomic block": lambda dsn: django(dsn, atomic=True),
}
KINDS = COMMITTING | IN_A_TRANSACTION
_expected = []


def state(connection):
    was_idle = connection.info.transaction_status == TransactionStatus.IDLE
    found = connection.execute(STATE).fetchone(), connection.autocommit
    if was_idle:
        connection.rollback()
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_every_method_works_and_leaves_the_connection_as_it_was(dsn, sql, db, kind):
    stock(sql)
    if not _expected:
        _expected.extend(finish(tour(db)))
        sql.execute("DROP TABLE offers, guesses")
    status = TransactionStatus.IDLE if kind in COMMITTING else TransactionStatus.INTRANS
    with KINDS[kind](dsn) as (target, connection):
        before, through = state(connection), knn_pg.connect(target)
        model = through.create_model("first", "items", FEATURES, "kind")
        for mistake in mistakes(through, model):
            with pytest.raises(knn_pg.KnnError):
                mistake()
            assert (connection.info.transaction_status, state(connection)) == (status, before)
        assert len(model.similar(1)) == 5  # Nothing was rolled back.
        model.drop()
        assert finish(tour(through)) == _expected
        through.close()
        assert (connection.info.transaction_status, state(connection)) == (status, before)
        committed = sql.execute("SELECT to_regclass('guesses') IS NOT NULL").fetchone()[0]
        assert committed == (kind in COMMITTING)


def test_a_fixture_that_rolls_back_leaves_nothing(dsn, sql):
    stock(sql)
    with psycopg.connect(dsn) as connection:
        through = knn_pg.connect(connection)
        for key in (1000, 2000):
            model = through.create_model("m", "items", FEATURES)
            connection.execute("INSERT INTO items VALUES (%s, 12.5, 3)", [key])
            assert model.neighbors(ROW, k=1)[0].key == model.kneighbors([ROW] * 500, k=1)[1][0, 0] == key
            connection.rollback()
            assert through.models() == []


def test_a_transaction_that_the_caller_aborted_stays_the_callers_to_end(dsn, sql, db):
    stock(sql)
    db.create_model("m", "items", FEATURES)
    with psycopg.connect(dsn) as connection:
        model = knn_pg.connect(connection).model("m")
        with pytest.raises(psycopg.DataError):
            connection.execute("SELECT 1 / 0")
        with pytest.raises(knn_pg.ServerError, match="aborted"):
            model.similar(1)
        assert connection.info.transaction_status == TransactionStatus.INERROR


@pytest.mark.parametrize("shared_connection", [False, True])
def test_threads_share_a_database(dsn, sql, db, shared_connection):
    stock(sql)
    model = db.create_model("m", "items", FEATURES, "kind")

    def ask(key):
        return model.similar(key), model.predict(ROWS).tolist()

    expected = [ask(key) for key in range(1, 31)]
    with psycopg.connect(dsn) as connection, ThreadPoolExecutor(15) as threads:
        model = knn_pg.connect(connection).model("m") if shared_connection else model
        assert list(threads.map(ask, range(1, 31))) == expected


@pytest.mark.parametrize("is_closed", [True, False])
def test_collected_database_closes_its_connections_without_a_warning(dsn, is_closed):
    gc.collect()
    with warnings.catch_warnings(record=True, action="always") as caught:
        db = knn_pg.connect(dsn)
        assert db.models() == []
        if is_closed:
            db.close()
        del db
        gc.collect()
    assert [str(warning.message) for warning in caught] == []


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_its_parents_connections_alone(sql, db):
    stock(sql)
    model = db.create_model("m", "items", FEATURES, "kind")
    expected = model.similar(1), model.predict(ROWS).tolist()
    backends = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND backend_type ~ 'client'"
    before = set(sql.execute(backends))

    def ask():
        for _ in range(20):
            assert (model.similar(1), model.predict(ROWS).tolist()) == expected

    child = multiprocessing.get_context("fork").Process(target=lambda: (ask(), db.close()))
    child.start()
    ask()
    child.join(60)
    assert child.exitcode == 0
    assert before <= set(sql.execute(backends))


def test_it_reconnects_after_a_restart(private_server):
    with psycopg.connect(private_server.dsn, autocommit=True) as sql:
        stock(sql)
    with knn_pg.connect(private_server.dsn) as db:
        model = db.create_model("m", "items", FEATURES)
        expected = model.similar(1)
        for end in (private_server.stop, lambda: kill(private_server)):
            end()
            private_server.start()
            assert model.similar(1) == expected
        private_server.stop()
        with pytest.raises(knn_pg.ServerError, match="Cannot connect"):
            model.similar(1)


@pytest.mark.parametrize(
    "template",
    [
        "host={folder} password=hunter2",
        "host={folder} password=my hunter2",
        "host={folder} password='hunter2",
        "host={folder} password=hunter2\udc80",
        "postgresql://me:hunter2@{host}/db",
        "postgresql://me:my@hunter2@{host}/db",
        "postgresql://me:hunter2%zz@{host}/db",
        "postgresql://{host}:hunter2/x@{host}/db",
        "postgresql://{host}:1/hunter2@{host}/db",
        "postgresql+psycopg://me:hunter2@{host}/db",
    ],
)
def test_no_error_shows_a_password(tmp_path, template):
    with pytest.raises(knn_pg.KnnError, match="DSN") as caught:
        knn_pg.connect(template.format(folder=tmp_path, host=quote(str(tmp_path), safe="")))
    assert "hunter2" not in everything_in(caught.value)


def test_no_repr_shows_a_password(dsn, sql):
    stock(sql)
    password = conninfo_to_dict(dsn).get("password", "hunter2")
    with knn_pg.connect(make_conninfo(dsn, password=password)) as db:
        model = db.create_model("m", "items", FEATURES)
        assert password not in repr((db, model, model.status(), vars(model)))


@pytest.mark.parametrize("wrap", [lambda engine: engine, sa.Engine.connect, Session, sa.Engine.raw_connection])
def test_connect_refuses_another_driver(wrap):
    engine = sa.create_engine("sqlite://", poolclass=sa.NullPool)
    target = wrap(engine)
    with pytest.raises(knn_pg.InvalidInput, match="psycopg 3"):
        knn_pg.connect(getattr(target, "driver_connection", target))
    getattr(target, "close", engine.dispose)()


def test_connect_refuses_a_session_without_an_engine():
    with pytest.raises(knn_pg.InvalidInput, match="not bound"):
        knn_pg.connect(Session())
