"""The rows that a model is scored on: all of them, or a sample that the server draws."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from knn_pg._batch import batch
from knn_pg._db import expressions
from knn_pg._db.describe import describe
from knn_pg._db.steps import Query, Steps, literal, row
from knn_pg._inputs.values import as_json
from knn_pg._math import disk, sampling
from knn_pg._math.examples import Examples
from knn_pg._recipe.recipe import Column, Recipe
from knn_pg._search.handle import Handle
from knn_pg._store import contents, fit
from knn_pg._store.catalog import RowSql, Stored, row_sql
from knn_pg._store.contents import Contents
from knn_pg._store.groups import find_group_columns, read_group_ranks
from knn_pg.errors import InvalidInput, Option


def columns_of(model: Stored, groups: Any) -> Steps[list[Column]]:
    """Return the columns that `groups` names, by default the model's own."""
    if groups is None:
        return (yield from find_group_columns(model.recipe))
    if not isinstance(groups, str | list | tuple) or not groups or not all(isinstance(each, str) for each in groups):
        raise InvalidInput(
            "groups must name a column of the table, or several.", "Pass {}.", Option("groups", "customer")
        )
    return (yield from describe(model.recipe.table)).some(groups)


def whole(handle: Handle, model: Stored, groups: list[Column]) -> Steps[tuple[Recipe, Examples]]:
    cached = yield from batch.whole_cache(handle, model)
    return cached.fit.recipe, (yield from _examples(model.recipe, cached.sql, cached.base.contents, groups))


def read_for_evaluation(handle: Handle, model: Stored, groups: Any) -> Steps[tuple[Recipe, Examples, Any]]:
    """Return the recipe, all examples clustered by `groups`, and each example's cluster by the model's own groups."""
    columns, model_columns = (yield from columns_of(model, groups)), (yield from find_group_columns(model.recipe))
    cached = yield from batch.whole_cache(handle, model)
    recipe, rows = cached.fit.recipe, cached.base.contents
    clusters = yield from _read_clusters(recipe, cached.sql, rows, columns)
    if not model_columns or model_columns == columns:
        examples = rows.examples(recipe, clusters)
        return recipe, examples, examples.clusters if model_columns else None
    model_clusters = yield from _read_clusters(recipe, cached.sql, rows, model_columns)
    is_deleted = np.minimum(clusters, model_clusters) < 0
    clusters[is_deleted] = model_clusters[is_deleted] = -1
    return recipe, rows.examples(recipe, clusters), rows.examples(recipe, model_clusters).clusters


def sampled(handle: Handle, model: Stored, groups: list[Column]) -> Steps[tuple[Recipe, Examples]]:
    recipe, sql = (yield from fit.load(model)).recipe, (yield from row_sql(model.recipe))
    voters = sql._replace(member=f"{sql.usable} AND {sql.votes}")
    counting = f"SELECT count(*), count(*) FILTER (WHERE {voters.member}) FROM {sql.rows} WHERE {sql.member}"
    (rows, total), most = (yield from row(counting)), sampling.rows_to_tune_on(recipe)
    if rows <= most:
        return (yield from whole(handle, model, groups))
    for size in sampling.sizes(most, total):
        drawn = yield from _drawn(voters, recipe.same or groups, size, total)
        if sampling.suffices(examples := (yield from _read(recipe, drawn, groups))):
            return recipe, examples._replace(drawn_from=total)
    return recipe, (yield from _read(recipe, voters, groups))


def _drawn(sql: RowSql, together: Sequence[Column], size: int, total: int) -> Steps[RowSql]:
    """About `size` of the rows, by hashes of their values: where they lie in the table has no say."""
    share = repr(size / total)
    if together:
        texts = ", ".join(f'{expressions.text(each, expressions.of(each))} COLLATE "C"' for each in together)
        group = _draw(f"lower(ARRAY[{texts}]::text)", 1)  # Some types ignore case. Joining two groups does no harm.
        large = yield Query(
            f"SELECT {group}, count(*) FROM {sql.rows} WHERE {sql.member}"
            f" GROUP BY 1 HAVING count(*) > {sampling.largest_whole_group(size)}"
        )
        hashes, counts = np.array(large, np.int64).reshape(-1, 2).T
        shares = zip(map(str, hashes), sampling.shares_of_groups(hashes, counts, size, total).tolist(), strict=True)
        listed = f"({literal(as_json(dict(shares)))}::jsonb -> {group}::text)::float8"
        share = f"coalesce({listed}, ({group} < {share}::float8 * {sampling.DRAWS})::int)"
    return sql._replace(member=f"{_draw(sql.key.text, 2)} < {share}::float8 * {sampling.DRAWS} AND {sql.member}")


def _draw(text: str, seed: int) -> str:
    return f'(hashtextextended(({text}) COLLATE "C", {seed}) & {sampling.DRAWS - 1})'


def _read(recipe: Recipe, sql: RowSql, groups: list[Column]) -> Steps[Examples]:
    rows = yield from contents.read(recipe, sql, None, contents.rows_within(recipe, disk.allowance()))
    rows.check_unique(recipe)
    return (yield from _examples(recipe, sql, rows, groups))


def _examples(recipe: Recipe, sql: RowSql, rows: Contents, groups: list[Column]) -> Steps[Examples]:
    return rows.examples(recipe, (yield from _read_clusters(recipe, sql, rows, groups)))


def _read_clusters(recipe: Recipe, sql: RowSql, rows: Contents, groups: list[Column]) -> Steps[Any]:
    """Return each row's group number, which is -1 if it was deleted after `rows` were read. None without `groups`."""
    return (yield from read_group_ranks(recipe, sql, groups)).look_up(rows.keys) if groups else None
