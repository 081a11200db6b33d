"""asyncpg and psycopg2 give the answers that psycopg 3 gives, inside the caller's transaction."""

import asyncio
import inspect
import json
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager

import asyncpg
import numpy as np
import psycopg
import psycopg2.extras
import psycopg2.pool
import pyarrow as pa
import pytest
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from shop import FEATURES, ROW, STATE, cancel_a_blocked_search, engine_options, stock
from sklearn.neighbors import NearestNeighbors
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from support import force_path
from test_connections import skip_if_too_old_for_django

import knn_pg
from knn_pg import aio

pytestmark = pytest.mark.anyio

ODD = """it's "100%s" $1 \\ $$ --"""
TABLE, PRICE = f"t {ODD}", f"p {ODD}"
SETUP = """
CREATE DOMAIN amount AS int;
CREATE TYPE colour AS ENUM ('red', 'blue');
CREATE TABLE {table} (id text PRIMARY KEY, tenant int, {price} float8, size amount, kind text, colour colour,
                      attrs jsonb, sold timestamptz, lasts interval, photo bytea, tags text[], cost numeric);
INSERT INTO {table}
SELECT i || {odd}, i % 2, i * 37 % 101 + i / 7.0, i % 7, (ARRAY['café', '東京', {odd}])[i % 3 + 1],
       (ARRAY['red', 'blue'])[i / 2 % 2 + 1]::colour, jsonb_build_object('n', i), to_timestamp(i * 1e6),
       i * interval '25 hours', int4send(i), ARRAY[{odd}, NULL], i / 4.0
FROM generate_series(1, 60) i;
ALTER TABLE {table} ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON {table} USING (tenant = current_setting('app.tenant')::int);
CREATE ROLE {role};
GRANT SELECT ON {table} TO {role}
"""
UNUSUAL = (
    "SET extra_float_digits = -5; SET DateStyle = 'ISO, DMY'; SET bytea_output = escape; SET IntervalStyle = iso_8601"
)
QUERY = {PRICE: 12.5, "size": 3}
QUERIES = [{PRICE: 1.5 * i, "size": str(i % 7)} for i in range(12)]
_expected = {}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def shop(server_dsn):
    """Its DSN. The role that its policy binds has the database's name."""
    name = f"knn_test_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(server_dsn, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        with psycopg.connect(dsn := make_conninfo(server_dsn, dbname=name), autocommit=True) as sql:
            names = {"table": TABLE, "price": PRICE, "role": name}
            names = {part: psycopg.sql.Identifier(each) for part, each in names.items()}
            sql.execute(psycopg.sql.SQL(SETUP).format(odd=ODD, **names))
            stock(sql, 30)
            db = knn_pg.connect(sql)
            db.create_model("kinds", TABLE, [PRICE, "size"], "kind", weights="distance")
            db.create_model("costs", TABLE, [PRICE, "size"], "cost")
            db.create_model("items", "items", FEATURES)
        yield dsn
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
        admin.execute(f"DROP ROLE {name}")


async def done(result):
    return await result if inspect.isawaitable(result) else result


def asyncpg_options(dsn):
    return engine_options(dsn, "asyncpg")["connect_args"]


@asynccontextmanager
async def connected(kind, dsn):
    """The target, set up as unusually as its driver allows, and a function that runs SQL on it for one value."""
    if kind == "psycopg2":
        connection = psycopg2.connect(dsn, cursor_factory=psycopg2.extras.RealDictCursor, client_encoding="LATIN1")
        spoilt = psycopg2.extensions.new_type((17, 23, 25, 701, 1009, 3802), "SPOILT", lambda *_: "spoilt")
        psycopg2.extensions.register_type(spoilt, connection)

        def ask(text):
            with connection.cursor() as cursor:
                psycopg2.extensions.register_type(psycopg2.extensions.UNICODE, cursor)
                cursor.execute(text)
                return cursor.description and next(iter(cursor.fetchone().values()))

        yield connection, ask
        connection.close()
    elif kind == "asyncpg":
        connection = await asyncpg.connect(**asyncpg_options(dsn))
        await connection.set_type_codec("jsonb", encoder=json.dumps, decoder=json.loads, schema="pg_catalog")
        for name in ("text", "bytea", "float8"):
            await connection.set_type_codec(name, encoder=repr, decoder=repr, schema="pg_catalog")
        await connection.execute("BEGIN")
        yield connection, connection.fetchval
        await connection.close()
    elif kind == "session":
        with Session(sa.create_engine(**engine_options(dsn, "psycopg2"), poolclass=sa.NullPool)) as session:
            yield session, lambda text: first(session.execute(sa.text(text)))
    else:
        engine = create_async_engine(**engine_options(dsn, "asyncpg"), poolclass=sa.NullPool)
        async with AsyncSession(engine) as session:
            yield session, lambda text: session.run_sync(lambda each: first(each.execute(sa.text(text))))


def first(result):
    return result.scalar() if getattr(result, "returns_rows", True) else None


def connect(target):
    is_async = "async" in f"{type(target).__module__}"
    return done((aio.connect if is_async else knn_pg.connect)(target))


def as_tenant(dsn):
    return [f"SET LOCAL ROLE {conninfo_to_dict(dsn)['dbname']}", "SET LOCAL app.tenant = 1"]


async def answers(db, monkeypatch):
    kinds, costs = await done(db.model("kinds")), await done(db.model("costs"))
    table = sa.table(
        TABLE,
        sa.column("id"),
        sa.column("colour", sa.Enum("red", "blue", name="colour")),
        sa.column("kind", sa.Text),
        sa.column("size"),
    )
    some = sa.select(table.c.id).where(table.c.colour == "red", table.c.kind.in_([ODD, "東京"]), table.c.size > -1)
    calls = [
        db.models,
        lambda: kinds.neighbors(QUERY, 4, filter={"kind": ODD}, columns="*"),
        lambda: kinds.similar(f"3{ODD}", among=some, exclude=[f"5{ODD}"]),
        lambda: kinds.explain(QUERY, columns=["size"]),
        lambda: kinds.classes,
        lambda: kinds.predict_proba(QUERIES, probability_of=ODD),
        lambda: costs.predict_interval(QUERIES),
        lambda: costs.transform(QUERIES),
        lambda: kinds.tune([1, 2], cv=2),
        lambda: costs.predict_file(pa.Table.from_pylist(QUERIES)),
        lambda: kinds.kneighbors(QUERIES, filter={PRICE: {"gt": 9}}, exclude=[f"5{ODD}"]),
        lambda: costs.predict(QUERIES, among=some),
    ]
    found = [(await done(kinds.status())).rows]
    for path, asked in (("sql", calls), ("process", calls[-2:])):
        force_path(monkeypatch, path)
        found += [await done(call()) for call in asked]
    return [np.asarray(each).tolist() if isinstance(each, np.ndarray | tuple) else each for each in found]


async def expected(dsn, monkeypatch, tenant):
    if tenant not in _expected:
        with psycopg.connect(dsn) as connection:
            for statement in as_tenant(dsn) * tenant:
                connection.execute(statement)
            _expected[tenant] = await answers(knn_pg.connect(connection), monkeypatch)
    return _expected[tenant]


@pytest.mark.parametrize("kind", ["psycopg2", "asyncpg", "session", "async session"])
async def test_a_tenants_transaction_gets_its_answers_and_stays_as_it_was(shop, monkeypatch, kind):
    wanted = await expected(shop, monkeypatch, tenant=True)
    assert wanted[0] == 30
    async with connected(kind, shop) as (target, ask):
        db = await connect(target)
        items, kinds = await done(db.model("items")), await done(db.model("kinds"))
        await done(ask("INSERT INTO items VALUES (99, 12.5, 3)"))
        assert (await done(items.neighbors(ROW, 1)))[0][:2] == (99, 0)
        for statement in [*UNUSUAL.split(";"), *as_tenant(shop)]:
            await done(ask(statement))
        before = await done(ask(STATE))
        unreadable = sa.select(sa.literal_column("not sql at all"))
        for error, message, mistake in [
            (knn_pg.NotFound, "no model", lambda: db.model(ODD)),
            (knn_pg.NotFound, "no row", lambda: kinds.similar(f"2{ODD}")),  # Another tenant's.
            (knn_pg.InvalidInput, "size", lambda: kinds.neighbors({PRICE: 1})),
            (knn_pg.InvalidInput, "cheap", lambda: kinds.predict(QUERIES, filter={PRICE: "cheap"})),
            (knn_pg.ServerError, "syntax", lambda: kinds.neighbors(QUERY, among=unreadable)),
            (knn_pg.PermissionDenied, "items", lambda: items.similar(1)),
            (knn_pg.InvalidInput, "DSN", lambda: db.create_model("other", "items", FEATURES)),
            (knn_pg.InvalidInput, "psycopg 3", kinds.drop),
            (knn_pg.InvalidInput, "psycopg 3", lambda: kinds.tune(apply=True)),
        ]:
            with pytest.raises(error, match=f"(?i){message}"):
                await done(mistake())
        assert await answers(db, monkeypatch) == wanted
        assert await done(ask(STATE)) == before
        await done(ask("RESET ROLE"))
        assert (await done(items.neighbors(ROW, 1)))[0].key == 99
        with pytest.raises(Exception, match="does not exist"):
            await done(ask("RELEASE knn_pg"))
    with psycopg.connect(shop) as other:
        assert other.execute("SELECT max(id) FROM items").fetchone() == (30,)


@pytest.mark.parametrize("driver", ["psycopg2", "asyncpg"])
async def test_pools_and_engines_answer_and_keep_up_with_writes(shop, monkeypatch, driver):
    if driver == "psycopg2":
        pool, engine = (
            psycopg2.pool.ThreadedConnectionPool(1, 1, shop),
            sa.create_engine(**engine_options(shop, driver)),
        )
    else:
        pool = await asyncpg.create_pool(**asyncpg_options(shop), min_size=1, max_size=1)
        engine = create_async_engine(**engine_options(shop, driver))
    assert await answers(await connect(pool), monkeypatch) == await expected(shop, monkeypatch, tenant=False)
    with psycopg.connect(shop, autocommit=True) as sql:
        scale = np.array(sql.execute("SELECT price, size FROM items").fetchall()).std(axis=0)
        for target in (pool, engine):
            model = await done((await connect(target)).model("items"))
            for change in ("INSERT INTO items VALUES (31, 12, 3)", "DELETE FROM items WHERE id = 31"):
                sql.execute(change)
                rows = np.array(sql.execute("SELECT price, size FROM items").fetchall())
                true = NearestNeighbors(n_neighbors=5).fit(rows / scale).kneighbors([list(ROW.values()) / scale])[0]
                assert (await done(model.kneighbors([ROW])))[0] == pytest.approx(true)
                assert [each.distance for each in await done(model.neighbors(ROW))] == pytest.approx(true[0])
        open_ones = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state ~ 'idle in'"
        assert sql.execute(open_ones).fetchone() == (0,)
    await done(pool.closeall() if driver == "psycopg2" else pool.close())
    await done(engine.dispose())


async def test_a_search_that_comes_first_begins_the_sessions_transaction(shop):
    engine = create_async_engine(**engine_options(shop, "asyncpg"), isolation_level="REPEATABLE READ")
    async with AsyncSession(engine) as session:
        model = await (await aio.connect(session)).model("items")
        await session.rollback()
        before = await model.neighbors(ROW)
        with psycopg.connect(shop, autocommit=True) as sql:
            sql.execute("INSERT INTO items VALUES (31, 12.5, 3)")
            during = await model.neighbors(ROW)
            await session.rollback()
            after = await model.neighbors(ROW)
            sql.execute("DELETE FROM items WHERE id = 31")
    await engine.dispose()
    assert during == before and after[0].key == 31


@pytest.mark.parametrize("kind", ["asyncpg", "async session", "autocommit"])
async def test_a_cancelled_search_leaves_asyncpg_usable(shop, kind):
    async with connected(kind.replace("autocommit", "asyncpg"), shop) as (target, ask):
        await ask("COMMIT" if kind == "autocommit" else "SELECT 1")
        model = await (await aio.connect(target)).model("items")
        with psycopg.connect(shop) as sql:
            await cancel_a_blocked_search(sql, model)
            assert await ask("SELECT 1") == 1
        keys = range(1, 6)
        assert await asyncio.gather(*map(model.similar, keys)) == [await model.similar(key) for key in keys]


async def test_pgbouncer_changes_no_answer(pgbouncer_dsn):
    with psycopg.connect(pgbouncer_dsn, autocommit=True) as sql:
        stock(sql, 30)
        wanted = knn_pg.connect(sql).create_model("m", "items", FEATURES).similar(1)
    options = engine_options(pgbouncer_dsn, "asyncpg")
    bare = await asyncpg.connect(**options["connect_args"], statement_cache_size=0)
    options["connect_args"] |= {"prepared_statement_name_func": lambda: f"s{uuid.uuid4().hex}"}
    for target in (bare, create_async_engine(**options, poolclass=sa.NullPool), psycopg2.connect(pgbouncer_dsn)):
        model = await done((await connect(target)).model("m"))
        assert [await done(model.similar(1)) for _ in range(4)] == [wanted] * 4
        await done(target.dispose() if hasattr(target, "dispose") else target.close())


DJANGO = """
import json, sys

sys.modules["psycopg"] = None  # Django takes psycopg 3 if it can.
from django.conf import settings
options = json.loads(sys.argv[1])
database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
settings.configure(DATABASES={"default": database})
from django.db import connection, transaction
assert connection.Database.__name__ == "psycopg2"
del sys.modules["psycopg"]

import knn_pg
model = knn_pg.connect(connection).model("items")
with transaction.atomic():
    connection.cursor().execute("INSERT INTO items VALUES (99, 12.5, 3)")
    print(model.neighbors([12.5, 3])[0].key)
    transaction.set_rollback(True)
print(model.neighbors([12.5, 3])[0].key)
"""


def test_django_on_psycopg2_searches_inside_its_atomic_block(shop):
    skip_if_too_old_for_django(shop)
    ran = subprocess.run([sys.executable, "-c", DJANGO, json.dumps(conninfo_to_dict(shop))], capture_output=True)
    with knn_pg.connect(shop) as db:
        assert list(map(int, ran.stdout.split())) == [99, db.model("items").neighbors(ROW)[0].key], ran.stderr


async def test_the_pools_size_and_wait_can_be_set(shop):
    async with await aio.connect(shop, pool_size=1, pool_timeout=0) as db:
        model = await db.model("items")
        found, refused = await asyncio.gather(model.similar(1), model.similar(1), return_exceptions=True)
    assert len(found) == 5 and "in 0 s: other calls are using all 1." in str(refused)
    with psycopg.connect(shop) as own:
        for target, options in [(shop, {"pool_size": 0}), (shop, {"pool_timeout": "1"}), (own, {"pool_size": 2})]:
            with pytest.raises(knn_pg.InvalidInput, match=next(iter(options))):
                knn_pg.connect(target, **options)
