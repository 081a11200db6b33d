"""The same methods, awaited."""

import asyncio
from collections.abc import Sequence
from typing import Any, Self

from knn_pg._db.pool import POOL_SIZE, POOL_TIMEOUT
from knn_pg._db.runners import AsyncRunner
from knn_pg._operations import Awaited, with_methods
from knn_pg.database import BaseDatabase, or_from_environment
from knn_pg.model import BaseModel

__all__ = ["AsyncDatabase", "AsyncModel", "connect", "embedded"]


@with_methods
class AsyncModel(BaseModel[Awaited]):
    """As `knn_pg.Model`. Whatever asks the server is awaited, `classes` too."""


@with_methods
class AsyncDatabase(BaseDatabase[Awaited, AsyncModel]):
    """As `knn_pg.Database`. Get one from `connect` or `embedded`."""

    _model_class = AsyncModel

    def __repr__(self) -> str:
        return "<knn_pg.AsyncDatabase>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections that knn_pg opened itself."""
        self._runner.close()


async def connect(
    target: Any = None, *, replicas: Sequence[Any] = (), pool_size: int = POOL_SIZE, pool_timeout: float = POOL_TIMEOUT
) -> AsyncDatabase:
    """As `knn_pg.connect`, with an async connection, pool, engine or session of psycopg, asyncpg or SQLAlchemy."""
    target = or_from_environment(target)
    runner = AsyncRunner(target, replicas, pool_size, pool_timeout)
    database = AsyncDatabase(runner, target if isinstance(target, str) else None)
    if database.dsn is not None:
        await database._check()
    return database


async def embedded() -> AsyncDatabase:
    from knn_pg._embedded import Server

    return await connect(await asyncio.to_thread(Server().start))
