"""Reading requests on an asyncpg connection, bare or under SQLAlchemy."""

from typing import Any

import asyncpg

from knn_pg._db.links import Link, ours, translated
from knn_pg._db.packing import packed, unpacked
from knn_pg._db.steps import InTransaction, Request

_BROKEN = (asyncpg.InterfaceError, asyncpg.InternalClientError, ConnectionError)


class AsyncpgLink(Link):
    cancels_at_once = True

    @property
    def closed(self) -> bool:
        try:
            return bool(self.connection.is_closed())
        except asyncpg.InterfaceError:  # It has gone back to its pool.
            return True

    def encoding(self) -> str | None:
        return self.connection.get_settings().client_encoding

    def in_transaction(self) -> bool:
        return bool(self.connection.is_in_transaction())

    async def perform(self, request: Request) -> Any:
        if isinstance(request, InTransaction):
            return self.in_transaction()
        text, bound, gives_rows = packed(request, "asyncpg", binds=True)
        return unpacked(await self._run(text, (bound,) if bound else (), gives_rows))

    async def _run(self, text: str, arguments: tuple[Any, ...], gives_rows: bool) -> Any:
        if gives_rows:
            return await self.connection.fetch(text, *arguments, record_class=asyncpg.Record)
        await self.connection.execute(text, *arguments)
        return ()

    def translated(self, error: Any) -> BaseException:
        if isinstance(error, asyncpg.PostgresError):
            return ours(error, error.args[0], error.detail, error.hint, error.server_source_filename)
        return ours(error, None, None, None, None) if isinstance(error, _BROKEN) else translated(error)


class AlchemyAsyncpgLink(AsyncpgLink):
    """Goes through SQLAlchemy's adapter, which sends the BEGIN and names prepared statements as PgBouncer needs."""

    def __init__(self, pooled: Any) -> None:
        self.connection, self._adapter = pooled.driver_connection, pooled.dbapi_connection

    def in_transaction(self) -> bool:
        return not self._adapter.autocommit or super().in_transaction()

    async def _run(self, text: str, arguments: tuple[Any, ...], gives_rows: bool) -> Any:
        from sqlalchemy.util import greenlet_spawn

        if not (gives_rows or arguments) and self.connection.is_in_transaction():
            return await super()._run(text, arguments, gives_rows)
        return await greenlet_spawn(self._adapted, text, arguments)

    def _adapted(self, text: str, arguments: tuple[Any, ...]) -> Any:
        cursor = self._adapter.cursor()
        cursor.execute(text, arguments)
        return cursor.fetchall()

    def translated(self, error: Any) -> BaseException:
        return super().translated(error.__cause__ or error if isinstance(error, self._adapter.dbapi.Error) else error)
