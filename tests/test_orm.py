"""Searches join to mapped classes, and models come and go with migrations."""

import asyncio
import enum
import re
import uuid
from pathlib import Path
from typing import NamedTuple

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from shop import engine_options
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Session, mapped_column

import knn_pg

pytestmark = [pytest.mark.filterwarnings("error::sqlalchemy.exc.SAWarning"), pytest.mark.installed("shop")]


class Colour(enum.Enum):
    red = "r"
    blue = "b"


class Shouted(sa.TypeDecorator):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value.upper()


KEYS = {
    "integer": (sa.BigInteger, lambda i: i),
    "uuid": (sa.Uuid, lambda i: uuid.UUID(int=i)),
    "text": (sa.String(20), lambda i: f'{i:02} it\'s "%s", :{{}}'),
    "padded": (sa.CHAR(3), lambda i: f"k{i:02}"),
}


class Shop(NamedTuple):
    Item: type
    key: object
    model: knn_pg.Model
    session: Session


@pytest.fixture
def engine(dsn):
    engine = sa.create_engine(**engine_options(dsn))
    yield engine
    engine.dispose()


@pytest.fixture
def shop(request, engine):
    key_type, key = KEYS[getattr(request, "param", "integer")]

    class Base(DeclarativeBase):
        pass

    class Item(Base):
        __tablename__ = "Shop Items"
        id = mapped_column(key_type, primary_key=True)
        price = mapped_column("Price %", sa.Double)
        colour = mapped_column(sa.Enum(Colour))
        brand = mapped_column("the brand", Shouted)

    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add_all(
            Item(id=key(i), price=i * i, colour=list(Colour)[i % 2], brand="abc"[i % 3]) for i in range(1, 21)
        )
        model = knn_pg.connect(session).create_model("m", Item, ["price"], Item.colour, scaling={Item.price: "none"})
        session.commit()
        yield Shop(Item, key, model, session)


def joined(Item, search):
    near = search.subquery()
    return (
        sa.select(Item.id, near.c.key, near.c.distance, near.c.target)
        .join(near, Item.id == near.c.key)
        .order_by(near.c.rank)
    )


def rows_of(neighbors):
    return [(each.key, each.key, each.distance, each.target) for each in neighbors]


@pytest.mark.parametrize("shop", KEYS, indirect=True)
def test_selects_join_with_a_typed_key_on_every_driver(dsn, shop):
    Item, key, model, _ = shop
    options = {"k": 3, "offset": 1, "radius": 500, "filter": {"colour": "red"}, "exclude": [key(4)]}
    options["among"] = sa.select(Item.id).where(Item.price > 4)
    statements = [
        joined(Item, model.select_similar(key(5), **options)),
        joined(Item, model.select_neighbors([50], k=2)),
        joined(Item, model.select_neighbors([50], among=[])),
    ]
    expected = [rows_of(model.similar(key(5), **options)), rows_of(model.neighbors([50], k=2)), []]
    assert [[row[0] for row in rows] for rows in expected] == [[key(8), key(10), key(12)], [key(7), key(6)], []]

    async def awaited(driver):
        engine = create_async_engine(**engine_options(dsn, driver), poolclass=sa.NullPool)
        async with AsyncSession(engine) as session:
            return [(await session.execute(each)).all() for each in statements]

    for driver in ("psycopg", "psycopg2"):
        with Session(sa.create_engine(**engine_options(dsn, driver), poolclass=sa.NullPool)) as session:
            assert [session.execute(each).all() for each in statements] == expected
    for driver in ("psycopg", "asyncpg"):
        assert asyncio.run(awaited(driver)) == expected


@pytest.mark.parametrize("shop", ["integer", "padded"], indirect=True)
def test_a_search_is_one_statement_and_is_compiled_once(engine, shop):
    Item, key, model, session = shop
    hits = []
    sa.event.listen(engine, "before_cursor_execute", lambda *event: hits.append(event[4].cache_hit.name))
    for i in (3, 9):
        assert session.execute(joined(Item, model.select_similar(key(i), k=1))).one().id == key(i - 1)
    assert hits == ["CACHE_MISS", "CACHE_HIT"]


def test_among_takes_any_select(shop):
    Item, _, model, session = shop
    for condition in (
        Item.id.in_([2, 3, 19]),
        Item.id.in_([]),
        Item.colour == Colour.red,
        Item.colour.in_([Colour.blue]),
        Item.brand == "a",
        Item.brand.in_(["a", "b"]) & (Item.price > 30),
        Item.brand.like("a%") & Item.id.not_in([3]) & (Item.id % 2 == 1),
        sa.tuple_(Item.brand, Item.colour).in_([("a", Colour.red)]),
        Item.brand == sa.bindparam("odd name", "b"),
        Item.brand.in_(sa.bindparam("odd names", ["a", "c"], expanding=True)),
    ):
        among = sa.select(Item.id).where(condition).order_by(Item.id).limit(9)
        expected = session.scalars(among).all()
        assert [each.key for each in model.neighbors([0], k=20, among=among)] == expected
        assert model.kneighbors([[0]], k=20, among=among)[1][0].tolist() == expected
        assert [each.key for each in session.execute(model.select_neighbors([0], k=20, among=among))] == expected
    for search in (model.neighbors, model.select_neighbors):
        with pytest.raises(knn_pg.InvalidInput, match="key alone"):
            search([0], among=sa.select(Item))


@pytest.mark.parametrize("kind", KEYS)
def test_a_composite_key_comes_whole_and_in_parts_on_every_driver(dsn, engine, kind):
    key_type, key = KEYS[kind]
    parts = sa.Column("tenant", sa.Integer, primary_key=True), sa.Column("id", key_type, primary_key=True)
    items = sa.Table("items", sa.MetaData(), *parts, sa.Column("price", sa.Double), sa.Column("brand", sa.Text))
    with engine.begin() as connection:
        items.create(connection)
        rows = [(tenant, key(i), i * i, "ab"[i % 2]) for tenant in (1, 2) for i in range(1, 9)]
        connection.execute(items.insert().values(rows))
    model = knn_pg.connect(engine).create_model("m", items, ["price"], scaling="none")
    options = {
        "among": sa.select(*parts).where(items.c.price > 9),
        "exclude": sa.select(*parts).where(items.c.tenant == 1, items.c.price == 16),
        "unlike": [(2, key(8))],
        "at_most": {"brand": 2},
    }
    expected = [(2, key(5)), (2, key(4)), (1, key(6))]
    assert [each.key for each in model.similar((1, key(5)), **options)] == expected
    near = model.select_similar((1, key(5)), **options).subquery()
    assert list(near.c.keys()) == ["rank", "key", "distance", "target", "key_tenant", "key_id"]
    same_key = (items.c.tenant == near.c.key_tenant) & (items.c.id == near.c.key_id)
    statement = sa.select(near.c.key, near.c.key_tenant, near.c.key_id).join(items, same_key).order_by(near.c.rank)
    found = [([tenant, str(id) if kind == "uuid" else id], tenant, id) for tenant, id in expected]

    async def awaited():
        async with create_async_engine(**engine_options(dsn, "asyncpg"), poolclass=sa.NullPool).connect() as connection:
            return (await connection.execute(statement)).all()

    for driver in ("psycopg", "psycopg2"):
        with sa.create_engine(**engine_options(dsn, driver), poolclass=sa.NullPool).connect() as connection:
            assert connection.execute(statement).all() == found
    assert asyncio.run(awaited()) == found
    for search in (model.similar, model.select_similar):
        with pytest.raises(knn_pg.InvalidInput, match="tenant, id"):
            search((1, key(5)), among=sa.select(items.c.id))


def test_a_list_of_targets_comes_as_a_list(shop):
    model = knn_pg.connect(shop.session).create_model("listed", shop.Item, ["price"], ["colour", "brand"])
    assert shop.session.execute(model.select_similar(2, k=1)).one().target == ["blue", "B"]


def test_a_search_sees_the_sessions_pending_objects(shop):
    shop.session.add(shop.Item(id=99, price=1000, brand="a"))
    assert shop.model.neighbors([1000], k=1)[0].key == 99
    shop.session.rollback()
    assert shop.model.neighbors([1000], k=1)[0].key == 20


ENVIRONMENT = """
from alembic import context

with context.config.attributes["engine"].connect() as connection:
    context.configure(connection)
    with context.begin_transaction():
        context.run_migrations()
"""
MIGRATION = """
import sqlalchemy as sa
from alembic import context, op

import knn_pg

revision, down_revision = "1", None

def upgrade():
    table = op.create_table("products", sa.Column("id", sa.Integer, primary_key=True), sa.Column("price", sa.Double))
    knn_pg.connect(op.get_bind()).create_model("alike", table, features=["price"])
    op.execute(context.config.attributes["last_step"])

def downgrade():
    knn_pg.connect(op.get_bind()).model("alike").drop()
    op.drop_table("products")
"""


def test_a_select_refuses_a_number_that_only_the_table_could_spell(shop):
    shop.session.add(shop.Item(id=21, price=0, brand="007"))
    model = knn_pg.connect(shop.session).create_model("brands", shop.Item, ["brand"])
    found = shop.session.execute(model.select_neighbors(["007"], 1)).one()
    assert (found.key, found.distance) == model.neighbors([7], 1)[0][:2] == (21, 0)
    with pytest.raises(knn_pg.InvalidInput, match="as text"):
        model.select_neighbors([7])


def test_a_migration_creates_and_drops_a_model(engine, db, sql, tmp_path):
    (tmp_path / "versions").mkdir()
    (tmp_path / "env.py").write_text(ENVIRONMENT)
    (tmp_path / "versions" / "first.py").write_text(MIGRATION)
    config = Config(attributes={"engine": engine, "last_step": "SELECT 1 / 0"})
    config.set_main_option("script_location", str(tmp_path))
    with pytest.raises(sa.exc.DataError):
        command.upgrade(config, "head")
    assert db.models() == []

    config.attributes["last_step"] = "SELECT"
    command.upgrade(config, "head")
    sql.execute("INSERT INTO products VALUES (1, 10), (2, 30), (3, 11)")
    model = db.model("alike")
    with pytest.raises(knn_pg.NeedsRefresh):
        model.similar(1)
    model.refresh()
    assert [each.key for each in model.similar(1)] == [3, 2]

    command.downgrade(config, "base")
    assert db.models() == []
    assert sql.execute("SELECT count(*) FROM pg_tables WHERE schemaname = 'knn_store'").fetchone() == (0,)


def test_autogenerate_with_the_documented_line_sees_only_the_applications_tables(shop):
    connection = shop.session.connection()
    connection.exec_driver_sql("CREATE SCHEMA other; CREATE TABLE other.stray ()")
    (line,) = re.findall(r"^ *(include_name=.*?),", (Path(__file__).parents[1] / "docs/apps.md").read_text(), re.M)

    def proposed(**options):
        differences = compare_metadata(MigrationContext.configure(connection, opts=options), shop.Item.metadata)
        return [(each[0], each[1].name) for each in differences]

    documented = eval(f"dict({line})")
    assert proposed(**documented) == []
    assert proposed(**documented, include_schemas=True) == [("remove_table", "stray")]
    with pytest.warns(sa.exc.SAWarning, match="Did not recognize"):
        assert ("remove_table", "_recipes") in proposed(include_schemas=True)
    connection.exec_driver_sql("SET LOCAL search_path = public, knn, knn_store")
    assert proposed(**documented) == []
