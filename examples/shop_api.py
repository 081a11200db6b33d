"""Similar products for a shop with many tenants, in FastAPI and SQLAlchemy, under row-level security.

    pip install fastapi uvicorn
    uvicorn examples.shop_api:app

It creates a schema `shop` and a role `shop_app` in the database that $KNN_PG_DSN names, or else in the embedded one.
Try it at http://127.0.0.1:8000/docs. A real shop would take the tenant from the login, not from the path.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Query, Request
from psycopg.conninfo import conninfo_to_dict
from pydantic import BaseModel, Field
from sqlalchemy import MetaData, Text, func, select, update
from sqlalchemy.dialects.postgresql import ARRAY, JSONB
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import knn_pg

RIGHTS = """
DO $$ BEGIN CREATE ROLE shop_app; EXCEPTION WHEN duplicate_object THEN NULL; END $$;
GRANT shop_app TO CURRENT_USER;
GRANT USAGE ON SCHEMA shop TO shop_app;
GRANT SELECT, INSERT, UPDATE ON shop.products, shop.stock TO shop_app;
ALTER TABLE shop.products ENABLE ROW LEVEL SECURITY;
ALTER TABLE shop.stock ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON shop.products USING (tenant_id = current_setting('shop.tenant')::int);
CREATE POLICY own ON shop.stock USING (tenant_id = current_setting('shop.tenant')::int)
"""
# The stock has a policy too, so another tenant's product of the same id does not count.
IN_STOCK = {"table": "shop.stock", "column": "product_id", "filter": {"count": {"gt": 0}}}

Id = Annotated[int, Field(ge=0, lt=2**31)]


class Base(DeclarativeBase):
    metadata = MetaData(schema="shop")


class Product(Base):
    __tablename__ = "products"

    tenant_id: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    brand: Mapped[str]
    category: Mapped[str]
    price: Mapped[float]
    tags: Mapped[list[str]] = mapped_column(ARRAY(Text))
    attrs: Mapped[dict[str, str]] = mapped_column(JSONB)
    deleted_at: Mapped[datetime | None]


class Stock(Base):
    __tablename__ = "stock"

    tenant_id: Mapped[int] = mapped_column(primary_key=True)
    product_id: Mapped[int] = mapped_column(primary_key=True)
    count: Mapped[int]


class Listing(BaseModel):
    name: str
    brand: str
    category: str
    price: float = Field(ge=0, le=1e9)
    tags: list[str] = []
    attrs: dict[str, str] = {}
    stock: int = Field(1, ge=0, le=10**9)


class Wishes(BaseModel):
    k: int = Field(5, ge=1, le=100)
    per_brand: int = Field(2, ge=1, le=100)
    tag: list[str] = Field([], max_length=20)
    colour: str | None = None
    unlike: list[Id] = Field([], max_length=20)


async def migrate(connection: AsyncConnection) -> None:
    await connection.exec_driver_sql("CREATE SCHEMA shop")
    await connection.run_sync(Base.metadata.create_all)
    await connection.exec_driver_sql(RIGHTS)
    db = await knn_pg.aio.connect(connection)
    await db.create_model(
        "shop_products",
        Product,
        features=[Product.category, Product.price],
        same=[Product.tenant_id],  # The policy keeps tenants apart. This gives each an index of its own.
        where={"deleted_at": None},
        # Pinned, so it works from the first product on: 50 in price counts as much as another category.
        scaling={"price": {"centre": 0, "scale": 50}},
    )


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    dsn = os.environ.get("KNN_PG_DSN") or (await knn_pg.aio.embedded()).dsn
    engine = create_async_engine("postgresql+psycopg://", connect_args=conninfo_to_dict(dsn or ""))
    db = await knn_pg.aio.connect(engine)
    if "shop_products" not in await db.models():
        async with engine.begin() as connection:
            await migrate(connection)
    yield {"engine": engine, "model": await db.model("shop_products")}
    await engine.dispose()


async def open_session(tenant: Id, request: Request) -> AsyncIterator[AsyncSession]:
    """Both settings end with the transaction, so a pooled connection takes neither to the next request."""
    async with AsyncSession(request.state.engine) as session:
        await session.execute(
            select(func.set_config("role", "shop_app", True), func.set_config("shop.tenant", str(tenant), True))
        )
        yield session


Session = Annotated[AsyncSession, Depends(open_session)]
app = FastAPI(title="Shop", lifespan=lifespan)


@app.put("/{tenant}/products/{id}", status_code=204)
async def put_product(tenant: Id, id: Id, listing: Listing, session: Session) -> None:
    await session.merge(Product(tenant_id=tenant, id=id, deleted_at=None, **listing.model_dump(exclude={"stock"})))
    await session.merge(Stock(tenant_id=tenant, product_id=id, count=listing.stock))
    await session.commit()


@app.delete("/{tenant}/products/{id}", status_code=204)
async def delete_product(id: Id, session: Session) -> None:
    await session.execute(update(Product).where(Product.id == id).values(deleted_at=func.now()))
    await session.commit()


@app.get("/{tenant}/products/{id}/similar")
async def similar_products(
    tenant: Id, id: Id, wishes: Annotated[Wishes, Query()], request: Request, session: Session
) -> list[dict[str, Any]]:
    named = {id, *wishes.unlike}
    if named - set(await session.scalars(select(Product.id).where(Product.id.in_(named)).filter_by(deleted_at=None))):
        raise HTTPException(404, "There is no such product.")
    filter: dict[str, Any] = {"id": {"in": IN_STOCK}}
    if wishes.tag:
        filter["tags"] = {"contains": wishes.tag}
    if wishes.colour:
        filter["attrs.colour"] = wishes.colour
    model: knn_pg.aio.AsyncModel = request.state.model
    near = model.select_similar(
        (tenant, id),
        wishes.k,
        filter=filter,
        at_most={"brand": wishes.per_brand},
        unlike=[(tenant, each) for each in wishes.unlike],
    ).subquery()
    same_key = (Product.tenant_id == near.c.key_tenant_id) & (Product.id == near.c.key_id)
    found = await session.execute(select(Product, near.c.distance).join(near, same_key).order_by(near.c.rank))
    return [{"id": each.id, "name": each.name, "distance": distance} for each, distance in found]
