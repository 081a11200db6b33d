"""Refresh a store's model as the store grows.

Writers index new rows with the model's current fit, and a fit on an empty table does not reduce the dimensions.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

from psycopg.errors import DeadlockDetected

from knn_pg._db.steps import InTransaction, Steps, atomic, execute, row
from knn_pg._documents.opening import Opened
from knn_pg._store import build
from knn_pg._store.catalog import Stored
from knn_pg.errors import KnnError

_MIN_REFRESH_ROWS = 1000  # Fewer rows are fast to search with any fit.
_MAX_USEFUL_FIT_ROWS = 50_000
_MIN_BULK_ROWS = 16
_MAX_BACKLOG_ROWS = 200
_MAX_PASSES = 4  # Bounds the time that one writer spends on the rows of others.

# The session's timeouts are sized for its own statements. A refresh that they cancel would never complete,
# and the last two terminate the connection while the client computes the fit.
_SETTINGS = {"statement_timeout": "0", "lock_timeout": "2s"}
_ACTIVE_SESSION_TIMEOUTS = """
SELECT name, '0' FROM unnest(ARRAY['idle_in_transaction_session_timeout', 'transaction_timeout']) name
WHERE current_setting(name, true) <> '0'
"""
_ROW_COUNTS = """
SELECT coalesce((sketching ->> 'rows')::bigint, 0), row_count, coalesce(cardinality(all_pending), $2) FROM {gate}
WHERE NOT restricted AND pg_has_role(knn._manager($1), 'USAGE') AND pg_has_role(knn._store_owner($1), 'USAGE')
  AND current_setting('transaction_isolation') LIKE 'read%committed'
"""

_IS_LOCKED_EXCLUSIVELY = """
SELECT true FROM pg_locks WHERE pid = pg_backend_pid() AND relation = $1::regclass AND mode = 'AccessExclusiveLock'
"""


class RowCounts(NamedTuple):
    fitted: int = 0
    indexed: int = 0
    pending: int = 0

    @property
    def total(self) -> int:
        return self.indexed + self.pending

    @property
    def needs_refresh(self) -> bool:
        """True at each doubling, so all refreshes together cost twice the last one."""
        if self.fitted < _MAX_USEFUL_FIT_ROWS:
            return self.total >= max(_MIN_REFRESH_ROWS, 2 * self.fitted)
        return self.pending >= self.indexed  # A rebuild is faster than merging that many rows.


def run_maintenance(store: Opened, written_count: int) -> Steps[None]:
    """Call after the write has committed, where possible, so that its row locks are not held during a refresh."""
    is_nested = yield InTransaction()
    # Concurrent writers skip maintenance while this one holds the lock, so check again after releasing it.
    for _ in range(1 if is_nested else _MAX_PASSES):
        if not (yield from _try_operation(store, lambda model: _maintain(store, model, written_count, is_nested))):
            break


def _try_operation(store: Opened, operation: Callable[[Stored], Steps[bool]]) -> Steps[bool]:
    """Documents are stored and found without maintenance, so its failure must not fail the write."""
    try:
        return (yield from store.handle.using(lambda model: atomic(operation(model), _SETTINGS)))
    except (KnnError, DeadlockDetected) as error:
        name = store.handle.model.recipe.name
        warnings.warn(f'Searches of model "{name}" may be slow until it is refreshed: {error}', stacklevel=2)
        return False


def _maintain(store: Opened, model: Stored, written_count: int, is_nested: bool) -> Steps[bool]:
    """Refresh or merge if that is due and no other transaction is maintaining the model. Return whether it did."""
    may_merge = written_count >= _MIN_BULK_ROWS and not is_nested

    def is_due(counts: RowCounts) -> bool:
        is_needed = counts.needs_refresh or (may_merge and counts.pending >= _MAX_BACKLOG_ROWS)
        return is_needed and counts.total >= store.retry_row_count

    if not is_due((yield from _count_rows(model, written_count))):
        return False
    # The caller's transaction would keep a refresh's locks while idle, and block maintenance and VACUUM. That is
    # harmless only if it already locks the model exclusively, as after creating it.
    if is_nested and not (yield from execute(_IS_LOCKED_EXCLUSIVELY, model.named("state"))):
        return False
    if not (yield from execute(f"SELECT true FROM {model.named('state')} FOR UPDATE SKIP LOCKED")):
        return False
    if not is_due(counts := (yield from _count_rows(model, written_count))):
        return False  # Another writer finished between the first count and the lock.
    operation = _refresh_model(model) if counts.needs_refresh else _merge_backlog(model)
    try:
        yield from atomic(operation, dict((yield from execute(_ACTIVE_SESSION_TIMEOUTS))))
    except KnnError, DeadlockDetected:
        store.retry_row_count = 2 * counts.total  # A persistent failure must not slow down every write.
        raise
    return True


def _refresh_model(model: Stored) -> Steps[None]:
    yield from build.refresh(model.recipe.name)
    # Filters are planned with these statistics, and autovacuum may not run for minutes.
    yield from execute(f"ANALYZE (SKIP_LOCKED) {model.recipe.table}")


def _merge_backlog(model: Stored) -> Steps[None]:
    yield from execute("SELECT knn._upkeep($1, clock_timestamp() + interval '5 s')", model.id)


def _count_rows(model: Stored, written_count: int) -> Steps[RowCounts]:
    """Return zeros if this role or isolation level cannot maintain the model."""
    query = _ROW_COUNTS.format(gate=model.named("gate"))
    counts = (yield from row(query, model.id, written_count)) if model.recipe.index else None
    return RowCounts(*counts or ())
