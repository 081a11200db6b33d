"""A link carries out single requests on one connection. These are psycopg 3's, which can do them all."""

import asyncio
import time
from typing import Any

import psycopg
from psycopg.pq import PipelineStatus, TransactionStatus
from psycopg.rows import tuple_row

from knn_pg._db.steps import CopyIn, InTransaction, Pause, Query, Request
from knn_pg.errors import InvalidInput, NotFound, ServerError, error_for


class Link:
    """Its defaults are for psycopg 3. On an async connection, `perform` is awaited."""

    cancels_at_once = False  # A cancelled statement leaves nothing to await.

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    @property
    def closed(self) -> bool:
        return bool(self.connection.closed)

    def encoding(self) -> str | None:
        name = self.connection.pgconn.parameter_status(b"client_encoding")
        return name and name.decode()

    def in_transaction(self) -> bool:
        # Without autocommit the next statement opens a transaction, which is the caller's to end.
        return not self.connection.autocommit or not is_idle(self.connection)

    def perform(self, request: Request) -> Any:
        raise NotImplementedError

    def translated(self, error: BaseException) -> BaseException:
        return translated(error)


class PsycopgLink(Link):
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        _reject_pipeline_mode(connection)
        self.connection = connection
        # Our own cursor: the caller's connection may have another row or cursor factory.
        self._cursor = psycopg.RawCursor(connection, row_factory=tuple_row)

    def perform(self, request: Request) -> Any:
        cursor = self._cursor
        match request:
            case Query(text, params, binary):
                # Never prepared: PgBouncer before 1.22 loses prepared statements between transactions.
                cursor.execute(text, params or None, binary=binary, prepare=False)
                return [] if cursor.rownumber is None else cursor.fetchall()
            case CopyIn(text, blocks):
                with cursor.copy(text) as copy:
                    for block in blocks:
                        copy.write(block)
            case Pause(seconds):
                time.sleep(seconds)
            case InTransaction():
                return self.in_transaction()


class AsyncPsycopgLink(Link):
    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        _reject_pipeline_mode(connection)
        self.connection = connection
        self._cursor = psycopg.AsyncRawCursor(connection, row_factory=tuple_row)

    async def perform(self, request: Request) -> Any:
        cursor = self._cursor
        match request:
            case Query(text, params, binary):
                await cursor.execute(text, params or None, binary=binary, prepare=False)
                return [] if cursor.rownumber is None else await cursor.fetchall()
            case CopyIn(text, blocks):
                remaining = iter(blocks)
                async with cursor.copy(text) as copy:
                    while (block := await asyncio.to_thread(next, remaining, None)) is not None:
                        await copy.write(block)
            case Pause(seconds):
                await asyncio.sleep(seconds)
            case InTransaction():
                return self.in_transaction()


def _reject_pipeline_mode(connection: psycopg.BaseConnection[Any]) -> None:
    """Reading a result needs a Sync, which would commit the caller's queued statements or consume their errors."""
    if connection.pgconn.pipeline_status != PipelineStatus.OFF:
        raise InvalidInput(
            "The connection is in pipeline mode, where knn_pg cannot wait for a result. Make this call outside the"
            " `with connection.pipeline()` block, or queue the SQL function yourself, such as knn.similar."
        )


def is_idle(connection: Any) -> bool:
    """Of a psycopg 3 or a psycopg2 connection."""
    return bool(connection.info.transaction_status == TransactionStatus.IDLE)


def sqlstate_of(error: BaseException | None) -> str | None:
    """Whichever driver raised it."""
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def translated(error: BaseException) -> BaseException:
    return diagnosed(error) if isinstance(error, psycopg.Error) else error


def diagnosed(error: Any) -> BaseException:
    """For an error of psycopg 3 or psycopg2."""
    diag = error.diag
    return ours(error, diag.message_primary, diag.message_detail, diag.message_hint, diag.source_file)


def ours(error: BaseException, message: Any, detail: Any, hint: Any, source_file: Any) -> BaseException:
    sqlstate = sqlstate_of(error) or ""
    if sqlstate.startswith("40"):  # Conflicts stay the driver's own, since that is what a retry loop catches.
        return error
    kind = error_for("22" if isinstance(error, psycopg.DataError) else sqlstate)
    if source_file == "guc.c" and kind is NotFound:  # A policy's setting is unset: no reason for a 404.
        kind = ServerError
    made = kind(" ".join(part.strip().rstrip(".") + "." for part in (message or str(error), detail, hint) if part))
    made.__cause__ = error
    return made
