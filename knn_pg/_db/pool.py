"""Connections of our own, opened from a DSN. No error here may repeat its password."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from knn_pg._db.dsn import ESCAPING_HINT, parse_dsn
from knn_pg._db.links import AsyncPsycopgLink, Link, PsycopgLink
from knn_pg.errors import ServerError

POOL_SIZE = 10
POOL_TIMEOUT = 30


class Pool:
    """Connections to one server. Unlike psycopg's pool it has no threads, so it survives a fork."""

    def __init__(self, dsn: str, defaults: dict[str, Any], size: int, timeout: float) -> None:
        self._size, self._timeout = size, timeout
        self._options: dict[str, Any] = defaults | parse_dsn(dsn) | {"autocommit": True, "client_encoding": "UTF8"}
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._idle: list[Any] = []
        # Closing a database is optional, and psycopg warns about a connection that is collected while open.
        weakref.finalize(self, _close_connections, self._idle, self._process)
        self._turns = threading.BoundedSemaphore(self._size)
        self._async_turns = asyncio.BoundedSemaphore(self._size)

    @contextmanager
    def borrow(self) -> Iterator[Link]:
        self._leave_parent()
        turns = self._turns
        if not turns.acquire(timeout=min(self._timeout, threading.TIMEOUT_MAX)):
            raise self._exhausted()
        try:
            connection = self._take() or self._checked(self._connect())
            try:
                yield PsycopgLink(connection)
            finally:
                self._give_back(connection)
        finally:
            turns.release()

    @asynccontextmanager
    async def borrow_async(self) -> AsyncIterator[Link]:
        self._leave_parent()
        turns = self._async_turns
        await (self._wait_for(turns) if turns.locked() else turns.acquire())  # A timer costs more than a free turn.
        try:
            connection = self._take() or self._checked(await self._connect_async())
            try:
                yield AsyncPsycopgLink(connection)
            finally:
                self._give_back(connection)
        finally:
            turns.release()

    def close(self) -> None:
        self._leave_parent()
        _close_connections(self._idle, self._process)

    def _leave_parent(self) -> None:
        if self._process != os.getpid():
            self._reset()  # The parent's sockets are the parent's to use and to close.

    def _take(self) -> Any:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            try:
                connection.pgconn.consume_input()  # A server that has gone away left a farewell,
                connection.pgconn.consume_input()  # and then closed the socket.
                return connection
            except psycopg.Error:
                connection.pgconn.finish()

    def _give_back(self, connection: Any) -> None:
        if connection.pgconn.transaction_status == TransactionStatus.IDLE:
            self._idle.append(connection)
        else:
            connection.pgconn.finish()

    def _connect(self) -> Any:
        try:
            return psycopg.connect(**self._options)
        except psycopg.Error as error:
            return str(error)  # The error itself holds the password, in its pgconn.

    async def _connect_async(self) -> Any:
        try:
            return await psycopg.AsyncConnection.connect(**self._options)
        except psycopg.Error as error:
            return str(error)

    def _checked(self, outcome: Any) -> Any:
        """Takes a connection, or the reason why there is none."""
        if not isinstance(outcome, str):
            return outcome
        if any("@" in str(setting) for name, setting in self._options.items() if name not in ("user", "password")):
            raise ServerError(
                f"Cannot connect to Postgres. Check the DSN, and that the server is running. {ESCAPING_HINT}"
            )
        reason = outcome.strip().splitlines()[0]
        raise ServerError(f"Cannot connect to Postgres: {reason}. Check the DSN, and that the server is running.")

    async def _wait_for(self, turns: asyncio.Semaphore) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await turns.acquire()
        except TimeoutError:
            raise self._exhausted() from None

    def _exhausted(self) -> ServerError:
        return ServerError(
            f"No connection came free in {self._timeout:g} s: other calls are using all {self._size}."
            " Make fewer calls at once, look in pg_stat_activity for what holds them up,"
            " or connect with a larger pool_size or pool_timeout."
        )


def _close_connections(connections: list[Any], owner_pid: int) -> None:
    """Do nothing in a forked child, whose parent still uses the sockets."""
    while connections and os.getpid() == owner_pid:
        connection = connections.pop()  # Without this reference it would be collected, and warn, before finish().
        connection.pgconn.finish()  # Unlike close(), this needs no event loop on an async connection.
