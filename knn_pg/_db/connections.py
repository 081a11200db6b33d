"""Acquire a link from the application's connection, pool, engine or session."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from functools import partial
from typing import Any

import psycopg

from knn_pg._db.frameworks import (
    get_dialect,
    get_link_class,
    join_transaction,
    link_django,
    link_sqlalchemy,
    link_sqlalchemy_async,
)
from knn_pg._db.links import AsyncPsycopgLink, Link, PsycopgLink, is_idle
from knn_pg.errors import InvalidInput

type Acquirer = Callable[[], AbstractContextManager[Link]]
type AsyncAcquirer = Callable[[], AbstractAsyncContextManager[Link]]


def create_acquirer(target: Any) -> Acquirer:
    """Return a function that acquires a blocking link from `target` for the duration of one call."""
    if isinstance(target, psycopg.Connection):
        return partial(_lock_connection, threading.RLock(), PsycopgLink, target)
    if _is_instance(target, "psycopg2.extensions", "connection") and not target.async_:
        return partial(_lock_connection, threading.RLock(), get_link_class("psycopg2"), target)
    if _is_instance(target, "psycopg_pool", "ConnectionPool"):
        return partial(_acquire_from_psycopg_pool, target)
    if _is_instance(target, "psycopg2.pool", "AbstractConnectionPool"):
        return partial(_acquire_from_psycopg2_pool, target)
    if _is_instance(target, "sqlalchemy.engine", "Engine"):
        _check_can_block(target)
        return partial(_acquire_from_engine, target)
    if _is_instance(target, "sqlalchemy.engine", "Connection") or _is_instance(
        target, "sqlalchemy.orm", "Session", "scoped_session"
    ):
        _check_can_block(target)
        return partial(_lock_session, nullcontext() if differs_by_thread(target) else threading.RLock(), target)
    if hasattr(target, "ensure_connection"):
        get_link_class(target.Database.__name__)  # Rejects another database's backend.
        return partial(link_django, target)
    raise _create_target_error(
        target,
        "a psycopg 3 or psycopg2 connection or pool, a SQLAlchemy Engine, Connection or Session, or Django's"
        " connection. Async ones go to knn_pg.aio.connect",
    )


def create_async_acquirer(target: Any) -> AsyncAcquirer:
    """Return a function that acquires an async link from `target` for the duration of one call."""
    if isinstance(target, psycopg.AsyncConnection):
        return partial(_lock_connection_async, asyncio.Lock(), AsyncPsycopgLink, target)
    if _is_instance(target, "psycopg_pool", "AsyncConnectionPool"):
        return partial(_acquire_from_psycopg_pool_async, target)
    if _is_instance(target, "asyncpg", "Connection", "Pool"):
        from knn_pg._db.asyncpg_link import AsyncpgLink

        if _is_instance(target, "asyncpg", "Pool"):
            return partial(_acquire_from_asyncpg_pool, AsyncpgLink, target)
        return partial(_lock_connection_async, asyncio.Lock(), AsyncpgLink, target)
    if _is_instance(target, "sqlalchemy.ext.asyncio", "AsyncEngine"):
        get_dialect(target)
        return partial(_acquire_from_engine_async, target)
    if _is_instance(target, "sqlalchemy.ext.asyncio", "AsyncConnection", "AsyncSession"):
        get_dialect(target)
        return partial(_lock_session_async, asyncio.Lock(), target)
    raise _create_target_error(
        target,
        "an async psycopg 3 or asyncpg connection or pool, or a SQLAlchemy AsyncEngine, AsyncConnection or"
        " AsyncSession. Blocking ones go to knn_pg.connect",
    )


def has_open_transaction(target: Any) -> bool:
    """Asks no server. A DSN, a pool and an engine have none."""
    if isinstance(target, psycopg.BaseConnection) or _is_instance(target, "psycopg2.extensions", "connection"):
        return not is_idle(target)
    if _is_instance(target, "asyncpg", "Connection"):
        return bool(target.is_in_transaction())
    if hasattr(target, "ensure_connection"):
        return not target.autocommit and target.connection is not None
    target = target() if _is_instance(target, "sqlalchemy.orm", "scoped_session") else target
    return hasattr(target, "in_transaction") and bool(target.in_transaction())


def differs_by_thread(target: Any) -> bool:
    """Whether `target` is a proxy for a different connection, with its own transaction, in each thread."""
    return _is_instance(target, "sqlalchemy.orm", "scoped_session") or _is_instance(
        target, "django.utils.connection", "ConnectionProxy"
    )


def _is_instance(target: Any, module: str, *class_names: str) -> bool:
    """`isinstance` without an import: if `module` is not loaded, no instance of its classes exists."""
    return module in sys.modules and isinstance(target, tuple(getattr(sys.modules[module], n) for n in class_names))


def _create_target_error(target: Any, supported_targets: str) -> InvalidInput:
    class_name = f"{type(target).__module__}.{type(target).__name__}"
    return InvalidInput(f"Cannot connect through a {class_name}. Pass a DSN, {supported_targets}.")


def _check_can_block(target: Any) -> None:
    from sqlalchemy.util.concurrency import in_greenlet

    if (dialect := get_dialect(target)).is_async and not in_greenlet():
        raise InvalidInput(
            f"This {type(target).__name__} has an async {dialect.driver} dialect, and can block only inside run_sync."
            " Pass its AsyncEngine, AsyncConnection or AsyncSession to knn_pg.aio.connect."
        )


# A connection is locked for the whole call, because the savepoints of concurrent calls must not interleave.


@contextmanager
def _lock_connection(lock: Any, link_class: type[Link], connection: Any) -> Iterator[Link]:
    with lock:
        yield link_class(connection)


@asynccontextmanager
async def _lock_connection_async(lock: asyncio.Lock, link_class: type[Link], connection: Any) -> AsyncIterator[Link]:
    async with lock:
        yield link_class(connection)


@contextmanager
def _lock_session(lock: Any, target: Any) -> Iterator[Link]:
    with lock, link_sqlalchemy(join_transaction(target)) as link:
        yield link


@asynccontextmanager
async def _lock_session_async(lock: asyncio.Lock, target: Any) -> AsyncIterator[Link]:
    async with lock, link_sqlalchemy_async(await target.run_sync(join_transaction)) as link:
        yield link


@contextmanager
def _acquire_from_psycopg_pool(pool: Any) -> Iterator[Link]:
    with pool.connection() as connection, _enable_autocommit(connection, connection.close):
        yield PsycopgLink(connection)


@asynccontextmanager
async def _acquire_from_psycopg_pool_async(pool: Any) -> AsyncIterator[Link]:
    async with pool.connection() as connection, _enable_autocommit_async(connection, connection.close):
        yield AsyncPsycopgLink(connection)


@contextmanager
def _acquire_from_psycopg2_pool(pool: Any) -> Iterator[Link]:
    connection = pool.getconn()
    try:
        with _enable_autocommit(connection, connection.close):
            yield get_link_class("psycopg2")(connection)
    finally:
        pool.putconn(connection)


@asynccontextmanager
async def _acquire_from_asyncpg_pool(link_class: type[Link], pool: Any) -> AsyncIterator[Link]:
    async with pool.acquire() as connection:
        yield link_class(connection)


@contextmanager
def _acquire_from_engine(engine: Any) -> Iterator[Link]:
    with engine.connect() as connection:
        if engine.dialect.is_async:
            transaction_scope = connection.begin()
        else:
            transaction_scope = _enable_autocommit(connection.connection.driver_connection, connection.invalidate)
        with transaction_scope, link_sqlalchemy(connection) as link:
            yield link


@asynccontextmanager
async def _acquire_from_engine_async(engine: Any) -> AsyncIterator[Link]:
    async with engine.connect() as connection:
        if engine.dialect.driver == "asyncpg":
            transaction_scope = connection.begin()
        else:
            driver_connection = connection.sync_connection.connection.driver_connection
            transaction_scope = _enable_autocommit_async(driver_connection, connection.invalidate)
        async with transaction_scope, link_sqlalchemy_async(connection.sync_connection) as link:
            yield link


@contextmanager
def _enable_autocommit(connection: Any, discard: Callable[[], Any]) -> Iterator[None]:
    """Let a call run its own transactions on a pooled connection, then restore the connection or `discard` it."""
    if not is_idle(connection):
        yield  # A checkout hook of the application began this transaction, perhaps to set a tenant.
        connection.commit()
        return
    previous_autocommit, connection.autocommit = connection.autocommit, True
    try:
        yield
    finally:
        if is_idle(connection):
            connection.autocommit = previous_autocommit
        else:
            discard()


@asynccontextmanager
async def _enable_autocommit_async(connection: Any, discard: Callable[[], Any]) -> AsyncIterator[None]:
    if not is_idle(connection):
        yield
        await connection.commit()
        return
    previous_autocommit = connection.autocommit
    await connection.set_autocommit(True)
    try:
        yield
    finally:
        if is_idle(connection):
            await connection.set_autocommit(previous_autocommit)
        else:
            await discard()
