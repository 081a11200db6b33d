"""Links to the driver connections that SQLAlchemy and Django manage.

Requests run on the driver's connection, so the framework does not see them fail. When a connection is lost, one
statement is sent through the framework. It fails locally and triggers the framework's own disconnect handling:
SQLAlchemy invalidates its pool and fires `handle_error`, and Django reconnects for the next request.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from typing import Any

from knn_pg._db.links import AsyncPsycopgLink, Link, PsycopgLink
from knn_pg._db.steps import Request
from knn_pg.errors import InvalidInput

_PROBE_STATEMENT = "SELECT 1"


class _GreenletLink(Link):
    """A blocking link over an async connection, for code under SQLAlchemy's `run_sync`, such as a migration."""

    def __init__(self, async_link: Link, dbapi_connection: Any) -> None:
        self.connection, self._async_link, self._dbapi_connection = async_link.connection, async_link, dbapi_connection

    @property
    def closed(self) -> bool:
        return self._async_link.closed

    def encoding(self) -> str | None:
        return self._async_link.encoding()

    def perform(self, request: Request) -> Any:
        return self._dbapi_connection.run_async(lambda _: self._async_link.perform(request))

    def translated(self, error: BaseException) -> BaseException:
        return self._async_link.translated(error)


@cache
def get_link_class(driver: str, is_async: bool = False) -> type[Link]:
    """Return the link for a driver by the name that the frameworks use. Raise `InvalidInput` if there is none."""
    if driver == "psycopg":
        return AsyncPsycopgLink if is_async else PsycopgLink
    if driver == "psycopg2":
        from knn_pg._db.psycopg2_link import Psycopg2Link

        return Psycopg2Link
    if driver == "asyncpg":
        from knn_pg._db.asyncpg_link import AlchemyAsyncpgLink

        return AlchemyAsyncpgLink
    raise InvalidInput(
        f"Driver {driver} is not supported. Use psycopg 3, psycopg2 or asyncpg, or pass a DSN: select_similar and"
        " select_neighbors then still run on your own connection."
    )


def get_dialect(target: Any) -> Any:
    """Return the dialect of a SQLAlchemy engine, connection or session, after checking that it is supported."""
    from sqlalchemy.exc import UnboundExecutionError

    try:
        dialect = (target.get_bind() if hasattr(target, "get_bind") else target).dialect
    except UnboundExecutionError:
        raise InvalidInput("The session is not bound to one engine. Pass one of its connections.") from None
    get_link_class(dialect.driver, dialect.is_async)
    return dialect


def join_transaction(target: Any) -> Any:
    """Return the `Connection` of a session or connection, in a transaction that SQLAlchemy tracks and will end."""
    if hasattr(target, "flush"):
        if target.autoflush:
            target.flush()
        target = target.connection()
    if not target.in_transaction():
        target.begin()
    return target


@contextmanager
def link_sqlalchemy(connection: Any) -> Iterator[Link]:
    """Yield a blocking link to a `Connection`."""
    link = _create_link(connection)
    if connection.dialect.is_async:
        link = _GreenletLink(link, connection.connection.dbapi_connection)
    try:
        yield link
    finally:
        if link.closed:
            _report_disconnect(connection)


@asynccontextmanager
async def link_sqlalchemy_async(connection: Any) -> AsyncIterator[Link]:
    """Yield an async link to the `Connection` that underlies an `AsyncConnection`."""
    link = _create_link(connection)
    try:
        yield link
    finally:
        if link.closed:
            from sqlalchemy.util import greenlet_spawn

            await greenlet_spawn(_report_disconnect, connection)


@contextmanager
def link_django(wrapper: Any) -> Iterator[Link]:
    """Yield a link to Django's `connection`."""
    wrapper.cursor().close()  # Runs the health check, connects if necessary and validates the thread.
    link = get_link_class(wrapper.Database.__name__)(wrapper.connection)
    try:
        yield link
    finally:
        if link.closed:
            with suppress(Exception), wrapper.cursor() as cursor:
                cursor.execute(_PROBE_STATEMENT)


def _create_link(connection: Any) -> Link:
    dialect, pooled_connection = connection.dialect, connection.connection
    link_class = get_link_class(dialect.driver, dialect.is_async)
    return link_class(pooled_connection if dialect.driver == "asyncpg" else pooled_connection.driver_connection)


def _report_disconnect(connection: Any) -> None:
    with suppress(Exception):  # The operation's own error has the cause.
        connection.exec_driver_sql(_PROBE_STATEMENT)
