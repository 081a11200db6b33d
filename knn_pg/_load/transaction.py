"""The transaction of a load or a job, which serializes concurrent writers of one table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from knn_pg._db.links import sqlstate_of
from knn_pg._db.steps import InTransaction, Query, Steps, atomic, execute, literal, value
from knn_pg.errors import KnnError, NeedsRefresh, ServerError

# Readers proceed under EXCLUSIVE, and replicas do not replay it. DDL and TRUNCATE need ACCESS EXCLUSIVE.
type LockMode = Literal["EXCLUSIVE", "ACCESS EXCLUSIVE"]

_MAX_ATTEMPTS = 8
_UNDEFINED_TABLE = "42P01"
_DUPLICATE_TABLE_STATES = ("42P07", "23505")  # The second is a catalog index's, if the creator had not committed yet.
# currtid2 follows a row to its latest committed version, whatever the snapshot.
_IS_CATALOG_STALE = "SELECT currtid2('pg_catalog.pg_class', ctid) <> ctid FROM pg_class WHERE oid = $1::text::regclass"


class _Restart(Exception):
    """Roll back, and begin the next attempt with this lock, if any."""

    def __init__(self, lock: tuple[str, LockMode] | None = None) -> None:
        self.lock = lock


@dataclass(frozen=True)
class WriteTransaction:
    """One attempt. Its methods may restart it, so call them before any expensive work."""

    lock: tuple[str, LockMode] | None
    has_caller_snapshot: bool  # The caller's snapshot predates the lock, and a restart does not renew it.

    def require_lock(self, table: str, mode: LockMode) -> Steps[None]:
        """Restart unless the attempt began with this lock.

        A lock taken later would postdate the snapshot, and an upgraded one could deadlock with the application.
        """
        if self.lock not in ((table, mode), (table, "ACCESS EXCLUSIVE")):
            raise _Restart((table, mode))
        if self.has_caller_snapshot and (yield from value(_IS_CATALOG_STALE, table)) is not False:
            yield from raise_serialization_failure(f"Table {table} was altered after this transaction began")

    def create_table(self, table: str, definition: str) -> Steps[None]:
        """Restart if a concurrent transaction creates `table` first."""
        try:
            yield from atomic(execute(f"CREATE TABLE {table} {definition}"))
        except KnnError as error:
            if sqlstate_of(error.__cause__) not in _DUPLICATE_TABLE_STATES:
                raise
            if self.has_caller_snapshot:
                yield from raise_serialization_failure(f"Table {table} was created after this transaction began")
            raise _Restart from None


def run_write_transaction[T](
    operation: Callable[[WriteTransaction], Steps[T]], settings: Mapping[str, str], isolation: str = "READ COMMITTED"
) -> Steps[T]:
    """Run `operation` atomically, again whenever its `WriteTransaction` restarts."""
    has_caller_snapshot = (yield InTransaction()) and (
        yield from value("SELECT current_setting('transaction_isolation') IN ('repeatable read', 'serializable')")
    )
    lock = None
    for _ in range(_MAX_ATTEMPTS):
        attempt = _run_attempt(operation, WriteTransaction(lock, has_caller_snapshot), settings)
        try:
            return (yield from atomic(attempt, isolation=isolation))
        except _Restart as restart:
            lock = restart.lock
        except NeedsRefresh as error:
            # SQLSTATE 55000 concerns a model only if PL/pgSQL raised it. The server has many other uses for it.
            cause: Any = error.__cause__
            if getattr(getattr(cause, "diag", None), "source_file", "pl_exec.c") == "pl_exec.c":
                raise
            raise ServerError(str(error)) from cause
    raise ServerError(f"The table was created or dropped concurrently in {_MAX_ATTEMPTS} attempts. Try again.")


def run_table_write[T](steps: Steps[T]) -> Steps[T]:
    """Run `steps`, which read no model, so that a trigger's SQLSTATE 55000 is not reported as `NeedsRefresh`."""
    try:
        return (yield from steps)
    except NeedsRefresh as error:
        raise ServerError(str(error)) from error.__cause__


def raise_serialization_failure(message: str) -> Steps[None]:
    """Raise SQLSTATE 40001 on the server, so that the caller's retry loop gets its driver's exception."""
    hint = "Retry in a new transaction, or make the call outside a transaction."
    body = f"BEGIN RAISE serialization_failure USING MESSAGE = {literal(message)}, HINT = {literal(hint)}; END"
    yield Query(f"DO {literal(body)}")


def _run_attempt[T](
    operation: Callable[[WriteTransaction], Steps[T]], transaction: WriteTransaction, settings: Mapping[str, str]
) -> Steps[T]:
    # LOCK takes no snapshot, so the first query sees whatever the previous holder committed.
    if transaction.lock:
        table, mode = transaction.lock
        try:
            yield Query(f"LOCK {table} IN {mode} MODE")
        except KnnError as error:
            if sqlstate_of(error.__cause__) != _UNDEFINED_TABLE or transaction.has_caller_snapshot:
                raise
            raise _Restart from None
    return (yield from atomic(operation(transaction), settings))
