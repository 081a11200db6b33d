"""Create, refresh and drop a model: all of it, or nothing."""

import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from psycopg.errors import QueryCanceled

from knn_pg._db.steps import InTransaction, Query, Steps, atomic, execute, row, value
from knn_pg._inputs.values import as_json
from knn_pg._math import disk
from knn_pg._math.scaling import vector_spans
from knn_pg._recipe.recipe import Recipe
from knn_pg._store import catalog, contents, fit, graph, indexing, schema
from knn_pg._store.catalog import RowSql, Stored
from knn_pg._store.contents import Contents
from knn_pg._store.resolve import resolve_again
from knn_pg.errors import (
    AlreadyExists,
    InvalidInput,
    KnnError,
    ModelChanged,
    NeedsRefresh,
    NotFound,
    Option,
    ServerError,
)

_MOST_SKIPPED = 0.05
_MOST_MEMORY = 600e6  # A build gains little from more.
_ATTEMPTS = 5
_PATIENCE_SECONDS = 30
Chooser = Callable[[Recipe, Contents], Recipe]

_HOLDER = """
SELECT id, NOT knn._is_attached(recipe, id), knn._renamed(c) <> recipe
FROM knn._catalog c WHERE name = $1
"""
_PRESENT = """
SELECT knn._renamed(c)::text, fit.class_weights::text, fit.scaling IS NULL, c.recipe::text
FROM knn._model($1) c, knn._fit_of(c) fit WHERE knn._check_manager(c.id, c.name)
"""
_SPARE_TABLES = """
SELECT format('knn_store.%s_rows_%s, knn_store.%1$s_cells_%2$s', id, knn._get_spare_side(layout)) FROM knn._recipes
WHERE name = $1 AND pg_has_role(knn._store_owner(id), 'USAGE')
"""
_TIDY = "SELECT knn._sweep($2::float8), knn._finish(knn._model($1))"


def create(recipe: Recipe, replacing: bool, choose: Chooser | None = None) -> Steps[Stored]:
    """`choose` may settle parts of the recipe once the rows have been read."""

    def replaced() -> Steps[str | None]:
        id, has_no_table, was_renamed = (yield from row(_HOLDER, recipe.name)) or (None, True, False)
        if not (replacing or (has_no_table and not was_renamed)):
            raise AlreadyExists(
                f'Model "{recipe.name}" already exists.', "Pass {}, or choose another name.", Option("replace", True)
            )
        return id

    def attempt() -> Steps[Stored]:
        yield from replaced()
        return (yield from _rebuild(recipe, replaced, choose, checks_rows=True))

    return (yield from _retrying(attempt))


def refresh(name: str, change: Callable[[Recipe], Recipe] | None = None) -> Steps[Stored]:
    """Follows the table and its columns if they were renamed or retyped."""

    def attempt() -> Steps[Stored]:
        old = yield from catalog.get(name)
        renamed, weights, unfitted, as_stored = yield from row(_PRESENT, name)
        recipe = fit.with_class_weights(Recipe.from_json(json.loads(renamed)), json.loads(weights or "null"))
        if recipe.class_weight == {} and weights is None:
            raise NeedsRefresh(f'The class weights of model "{name}" were data, and are gone. Create it again.')
        try:
            recipe = yield from resolve_again(change(recipe) if change else recipe)
        except NotFound as error:
            raise NotFound(f'Model "{name}" cannot be refreshed. {error} Create it again, or drop it.') from None

        def replaced() -> Steps[str]:
            if (yield from row("SELECT id, recipe::text FROM knn._model($1)", name)) != (old.id, as_stored):
                raise old.changed()
            return old.id

        return (yield from _rebuild(recipe, replaced, None, checks_rows=unfitted))

    yield from schema.is_installed(changing=True)
    return (yield from _retrying(attempt))


def drop(name: str) -> Steps[None]:
    if not (yield from schema.is_installed(changing=True)):
        yield from catalog.get(name)
    yield Query("SELECT knn.drop($1)", (name,))


def _retrying(attempt: Callable[[], Steps[Stored]]) -> Steps[Stored]:
    """Another build of the same model may have finished first, or swept this one's store away before it was claimed."""
    for _ in range(0 if (yield InTransaction()) else _ATTEMPTS - 1):
        with suppress(ModelChanged):
            return (yield from attempt())
    return (yield from attempt())


def _rebuild(
    recipe: Recipe, replaced: Callable[[], Steps[str | None]], choose: Chooser | None, checks_rows: bool
) -> Steps[Stored]:
    """`replaced` gives the store that now serves the model's name."""
    nested = yield InTransaction()
    if nested and (yield from value("SELECT current_setting('transaction_isolation') NOT LIKE 'read%committed'")):
        raise InvalidInput("This transaction would not see the latest writes. Build models under READ COMMITTED.")
    before = yield from replaced()
    if before and not nested:
        yield from _vacuum_spare_side(recipe.name)

    def both_steps() -> Steps[Stored]:
        # Committed first: the table is locked only for this, and the log then has every write that the build misses.
        id = yield from atomic(value("SELECT knn._store_for($1::jsonb, $2::float8)", _json(recipe), _PATIENCE_SECONDS))
        building = _build(Stored(id, "", recipe), replaced, choose, checks_rows, nested)
        return (
            yield from atomic(building, {"row_security": "off" if recipe.index else "on", "client_encoding": "UTF8"})
        )

    try:
        model = yield from atomic(both_steps()) if nested else both_steps()
    except GeneratorExit:
        raise
    except BaseException as error:
        if not nested:
            with suppress(KnnError):  # A later build, drop or maintain finds what is left.
                yield from atomic(execute("SELECT knn._sweep(2)"))
        if isinstance(error.__cause__, QueryCanceled) and "timeout" in str(error):
            raise ServerError(
                f"Building the model met the statement_timeout, and changed nothing: {error}"
                " Connect with a longer one, as with options='-c statement_timeout=0' in the DSN."
            ) from error.__cause__
        raise
    # Not in the build's transaction, whose lock on the table could deadlock with the application.
    with suppress(KnnError):
        yield from atomic(execute(_TIDY, recipe.name, 0.1 if nested else 2))
    if model.id != before and (advice := (yield from value("SELECT knn._advice_to_subscribers($1)", model.id))):
        warnings.warn(advice, stacklevel=2)
    return model


def _vacuum_spare_side(name: str) -> Steps[None]:
    """Lets the build reuse the space of the index that the previous build deleted."""
    if tables := (yield from value(_SPARE_TABLES, name)):
        with suppress(KnnError):  # The build is correct without it.
            yield Query(f"VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON) {tables}")


def _build(
    model: Stored, replaced: Callable[[], Steps[str | None]], choose: Chooser | None, checks_rows: bool, nested: bool
) -> Steps[Stored]:
    side, bare = yield from row("SELECT * FROM knn._start_index($1, $2::jsonb, true)", model.id, _json(model.recipe))
    sql, memory = (yield from catalog.row_sql(model.recipe)), min(disk.allowance(), _MOST_MEMORY)
    rows = yield from contents.read(model.recipe, sql, sql.hash, contents.rows_within(model.recipe, memory))
    positions = np.flatnonzero(rows.usable(model.recipe)).astype(np.int32)
    yield from _check_keys(model.recipe, sql, rows)
    if checks_rows:
        _check_skipped(model.recipe, rows, len(positions))
        yield from fit.check_class_weights(model.recipe, rows)
    if choose:
        model = replace(model, recipe=choose(model.recipe, rows))
    sketcher = indexing.fit_sketcher(model.recipe, rows, positions, (yield from fit.pinned_space(model.recipe)))
    indexed, probes = graph.hold_out(model.recipe, positions)
    if model.recipe.index:
        yield from indexing.write(model, side, sketcher, rows, indexed, freeze=bare and not nested)
    layout = yield from fit.store(model, side, sketcher, len(positions))
    if len(probes):
        yield from graph.build(model, layout, rows, indexed, probes)
    publish = "SELECT knn._publish($1, $2::jsonb, $3::jsonb, $4)"
    yield Query(publish, (model.id, _json(model.recipe), layout, (yield from replaced())))
    if model.recipe.where:  # If it looks into another table, the index must also hold the rows that it leaves out now.
        yield Query("SELECT knn._upkeep($1, 'infinity')", (model.id,))
    return (yield from catalog.get(model.recipe.name))


def _json(recipe: Recipe) -> str:
    return as_json(recipe.to_json())


def _check_keys(recipe: Recipe, sql: RowSql, rows: Contents) -> Steps[None]:
    rows.check_unique(recipe)
    if (yield from value(f"SELECT EXISTS (SELECT FROM {sql.rows} WHERE NOT ({sql.key.present}) AND {sql.member})")):
        raise InvalidInput(f'Key "{recipe.key.name}" is NULL in some rows. Fill it in, or choose another key.')


def _check_skipped(recipe: Recipe, rows: Contents, usable: int) -> None:
    total = int(rows.rows.dated().sum())  # What has not happened yet is no loss.
    if recipe.missing is not None or total - usable <= _MOST_SKIPPED * total:
        return
    starts = [span.start for span in vector_spans(recipe)]
    gaps = rows.rows.by_blocks(lambda some: np.isnan(np.hstack([some.numbers, some.vectors[:, starts]])))
    lacking = gaps.sum(axis=0).tolist()
    worst = sorted(zip(lacking, recipe.of("number") + recipe.of("vector"), strict=True), key=lambda pair: -pair[0])
    names = ", ".join(f'"{feature.name}" in {count:,}' for count, feature in worst[:3] if count)
    raise InvalidInput(
        f"{total - usable:,} of {total:,} rows lack a value and would be left out ({names}).",
        "Pass {} to accept that, or {} to use the mean.",
        Option("missing", "skip"),
        Option("missing", "impute"),
    )
