"""The one path of every whole-table job: in one snapshot, all or nothing, here or on a Dask cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from knn_pg._batch import batch
from knn_pg._batch.batch import Batch
from knn_pg._batch.cache import Cached
from knn_pg._db.steps import Steps, value
from knn_pg._db.table_names import find_table
from knn_pg._jobs.access import Sources
from knn_pg._jobs.destination import ArrowDestination, Destination, TableDestination
from knn_pg._jobs.distributed import OnCluster, check_client
from knn_pg._jobs.output_table import prepare_output_table
from knn_pg._jobs.sources import VALUES_AT_ONCE, OwnRows, Source, TableRows, Taker
from knn_pg._load.transaction import WriteTransaction, run_write_transaction
from knn_pg._progress import progress
from knn_pg._recipe.recipe import Column, parts_of
from knn_pg._search.handle import Handle
from knn_pg._search.search import Scope
from knn_pg._store.catalog import Stored
from knn_pg._store.where import tables_in
from knn_pg.errors import InvalidInput, Option

_SETTINGS = {"client_encoding": "UTF8", "extra_float_digits": "1", "cursor_tuple_fraction": "1"}


@dataclass
class Job:
    handle: Handle
    model: Stored
    scope: Scope
    into: str | None
    replacing: bool
    client: Any
    selects: list[Any]  # Those of `among` and `exclude` that were SQLAlchemy selects.
    transaction: WriteTransaction

    def own_rows(self, only_allowed: bool = False) -> Steps[OwnRows]:
        """With `only_allowed`, the scope also narrows the rows that are asked about."""
        cached = yield from self._cached()
        allowed = cached.base.allowed(*(yield from batch.allowed_and_excluded(self.model, cached.sql, self.scope)))
        return OwnRows(cached, allowed, allowed if only_allowed else None)

    def rows_of(self, table: str, key: Any, voters: bool) -> Steps[TableRows]:
        return (yield from TableRows.of(self.model, voters, table, key, self._searches))

    def destination(
        self, columns: dict[str, str], source: Source | None = None, extra_columns: Sequence[Column] = ()
    ) -> Steps[Destination]:
        """This may restart the job in order to lock `into`, so call it before reading rows.

        `extra_columns` are those that the job reads besides the model's columns and the key of `source`.
        """
        if self.into is None:
            return ArrowDestination(columns)
        sources = yield from self._find_sources(source, extra_columns)
        table = yield from prepare_output_table(self.transaction, self.into, columns, sources, self.replacing)
        return TableDestination(columns, table, (yield from value("SELECT row_security_active($1::text)", table)))

    def do(self, description: str, source: Source, k: int, take: Taker) -> Steps[None]:
        """Hands each chunk of the source to `take`, which needs about k neighbours for a row."""
        width = sum(1 + feature.dims // 8 for feature in self.model.recipe.features)
        with progress(description, source.rows) as advance:
            yield from source.read(max(100, VALUES_AT_ONCE // (k + width)), take, advance)

    def _find_sources(self, source: Source | None, extra_columns: Sequence[Column]) -> Steps[Sources]:
        recipe = self.model.recipe
        tables, columns, filters = [recipe.table], [*recipe.columns, *extra_columns], [self.scope.filter, recipe.where]
        if source:
            tables, columns = [*tables, source.table], [*columns, *parts_of(source.key)]
        for name in tables_in(filters):
            tables += filter(None, [(yield from find_table(str(name)))])
        return (yield from Sources.from_tables(tables, [column.name for column in columns], filters, self.selects))

    def _cached(self) -> Steps[Cached]:
        cached = yield from batch.whole_cache(self.handle, self.model)
        return cached if self.client is None else cached.kept_by(partial(OnCluster, self.client))

    def _searches(self, count: int) -> Steps[Batch]:
        searches = Batch(self.handle, self.model, self.scope, count)
        if self.client is not None:
            yield from searches.use((yield from self._cached()))
        return searches


def run(
    handle: Handle,
    model: Stored,
    write: Callable[[Job], Steps[Destination]],
    into: Any,
    replacing: bool,
    scope: Scope,
    client: Any,
    selects: list[Any],
) -> Steps[Any]:
    """Return a `Written` or, if `into` is None, a pyarrow.Table."""
    if into is not None and not isinstance(into, str):
        raise InvalidInput(f"into must be a table name or None, got {into!r}.")
    if into is None and replacing:
        raise InvalidInput("There is no table to replace.", "Name one with {}.", Option("into"))
    if client is not None:
        check_client(client)

    def run_job(transaction: WriteTransaction) -> Steps[Any]:
        destination = yield from write(Job(handle, model, scope, into, replacing, client, selects, transaction))
        return (yield from destination.finish())

    return (yield from run_write_transaction(run_job, _SETTINGS, isolation="REPEATABLE READ"))
