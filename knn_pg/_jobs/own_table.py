"""The rows of a model's own table as queries for `predict_table`, read in the order of their folds."""

from collections.abc import Callable

import numpy as np

from knn_pg._batch import batch
from knn_pg._batch.cache import OwnKeys
from knn_pg._batch.cross_fitting import FOLD_COUNT, CrossFitter, OwnQueries
from knn_pg._batch.predictions import Ballots
from knn_pg._batch.texts import read_texts
from knn_pg._db import expressions
from knn_pg._db.steps import Query, Steps, value
from knn_pg._inputs.queries import Queries
from knn_pg._jobs.job import Job
from knn_pg._jobs.lineage import find_exposed_key
from knn_pg._jobs.sources import VALUES_AT_ONCE, TableRows
from knn_pg._progress import progress
from knn_pg._recipe.recipe import Column, parts_of
from knn_pg._search.labels import get_calibrated_classes
from knn_pg._store.catalog import RowSql, key_sql
from knn_pg._store.contents import key_array
from knn_pg._store.groups import find_group_columns, read_group_ids

# Takes the keys of some rows, the indices of those that have the values that a search needs, and the votes on these.
type VoteWriter = Callable[[np.ndarray, np.ndarray, Ballots | None], Steps[None]]

_MAX_BIGINT = 2**63 - 1
_IS_IN_FAMILY = "SELECT $1::regclass::oid IN (SELECT knn._family($2::regclass))"


def find_own_key(source: TableRows) -> Steps[list[Column] | None]:
    """Return the source's columns that hold the model's key, if its rows need `vote_on_own_rows`."""
    recipe = source.model.recipe
    if source.table == recipe.table:  # A plain search excludes each row's key.
        return list(parts_of(recipe.key)) if recipe.has_shapes or recipe.groups else None
    return (yield from find_exposed_key(recipe, source.source))


def vote_on_own_rows(job: Job, source: TableRows, own_key: list[Column], k: int, write: VoteWriter) -> Steps[None]:
    recipe, cached = job.model.recipe, (yield from job.own_rows()).cached
    among, exclude = yield from batch.allowed_and_excluded(job.model, cached.sql, job.scope)
    classes = yield from get_calibrated_classes(job.model, batch.classes(job.handle, job.model))
    hash_sql = yield from _compose_hash(job, cached.sql)
    fitter = CrossFitter(
        cached, (yield from read_group_ids(recipe, cached.sql, hash_sql)).look_up(cached.base.contents.keys)
    )
    if not recipe.groups:  # A row without a target had no part in the stored shapes.
        hash_sql = f"CASE WHEN {cached.sql.votes} THEN coalesce({hash_sql}, 0) ELSE -1 END"
    # A row outside the model's filter may have the key of one inside.
    own_key_sql, rows_sql = f"CASE WHEN {cached.sql.member} THEN {cached.sql.key.stored} END", f"{source.table} _s"
    if not (yield from value(_IS_IN_FAMILY, source.table, recipe.table)):
        # A view may omit or change the columns of targets, `groups` and `where`, so the model's table supplies them.
        exposed_key = yield from key_sql(source.source.key([column.name for column in own_key]))
        rows_sql += (
            f" LEFT JOIN (SELECT DISTINCT ON (1) {cached.sql.key.stored}, {own_key_sql}, {hash_sql}"
            f" FROM {recipe.table} _s ORDER BY 1, 2) _own (key, member_key, hash) ON _own.key = {exposed_key.stored}"
        )
        own_key_sql, hash_sql = "_own.member_key", "coalesce(_own.hash, -1)"
    order = [expressions.of(column) for column in recipe.before]
    if recipe.groups or not recipe.before:
        order = [hash_sql if fitter.has_fold_per_group else f"{hash_sql} % {FOLD_COUNT}", *order, hash_sql]
    columns = list({column.name: column for column in (*recipe.same, *recipe.before, *recipe.features)}.values())
    selected = [(yield from key_sql(source.key)).text, own_key_sql, hash_sql]
    yield Query(
        f"DECLARE knn_pg_input NO SCROLL CURSOR FOR SELECT {', '.join([*selected, *map(source._value, columns)])}"
        f" FROM {rows_sql} ORDER BY {', '.join(order)}"
    )
    chunk_size = max(100, VALUES_AT_ONCE // (k + sum(1 + feature.dims // 8 for feature in recipe.features)))
    with progress("Predicting", source.rows) as advance:
        while rows := (yield Query(f"FETCH {cached.base.at_once(chunk_size)} knn_pg_input", binary=True)):
            keys, own_keys, hashes, *values = zip(*rows, strict=True)
            decoded = {column.name: source._decoded(column, each) for column, each in zip(columns, values, strict=True)}
            queries = yield from read_texts(Queries.of_columns(recipe, len(rows), decoded))
            own = OwnKeys(
                key_array(recipe.key, [key or (0 if recipe.key.is_integer else "") for key in own_keys]),
                np.array([key is not None for key in own_keys], bool),
            )
            is_answerable, key_texts = queries.answerable(), np.array(keys, object)
            answerable = np.flatnonzero(is_answerable)
            same_groups = yield from source.searches.find_groups(queries)
            own_queries = OwnQueries(queries.rows(), same_groups, np.array(hashes, np.int64), own).take(answerable)
            for indices, fit, nearest in fitter.find_voters(own_queries, k, among, exclude):
                yield from write(
                    key_texts[answerable[indices]], np.arange(len(indices)), Ballots(recipe, nearest, fit, classes)
                )
            yield from write(key_texts[~is_answerable], answerable[:0], None)
            advance(len(rows))
    yield Query("CLOSE knn_pg_input")


def _compose_hash(job: Job, sql: RowSql) -> Steps[str]:
    """Return SQL for a non-negative hash of a row's group or, without `groups`, of its key."""
    if columns := (yield from find_group_columns(job.model.recipe)):
        # A record is hashed as its fields compare, so 1.0 and 1.00 or two spellings of a citext are one group.
        return f"(hash_record_extended(ROW({', '.join(map(expressions.of, columns))}), 0) & {_MAX_BIGINT})"
    return f'(hashtextextended(({sql.key.text}) COLLATE "C", 0) & {_MAX_BIGINT})'
