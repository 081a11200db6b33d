"""Read which group each row is in. No search needs the columns of `groups`, so they are read on demand."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knn_pg._db import expressions
from knn_pg._db.describe import describe
from knn_pg._db.steps import Query, Steps
from knn_pg._recipe.recipe import Column, Recipe
from knn_pg._store import contents
from knn_pg._store.catalog import RowSql
from knn_pg.errors import NeedsRefresh


class GroupIds(NamedTuple):
    keys: np.ndarray
    ids: np.ndarray  # Non-negative int64, one for each key.

    def look_up(self, keys: np.ndarray) -> np.ndarray:
        """Return the id for each of `keys`, or -1 for a key that was not read."""
        if self.keys.dtype == object or not len(self.keys):
            ids_by_key = dict(zip(self.keys.tolist(), self.ids.tolist(), strict=True))
            return np.fromiter((ids_by_key.get(key, -1) for key in keys.tolist()), np.int64, len(keys))
        order = np.argsort(self.keys)
        indices = order[np.searchsorted(self.keys, keys, sorter=order).clip(max=len(order) - 1)]
        return np.where(self.keys[indices] == keys, self.ids[indices], -1)


def find_group_columns(recipe: Recipe) -> Steps[list[Column]]:
    """Return the columns of `recipe.groups`, with their current types."""
    if not recipe.groups:
        return []
    columns = (yield from describe(recipe.table)).columns
    if missing := next((column.name for column in recipe.groups if column.name not in columns), None):
        raise NeedsRefresh(
            f'Column "{missing}", which model "{recipe.name}" has in groups, was renamed or dropped.'
            " Refresh the model to follow a rename, or else create it again."
        )
    return [columns[column.name] for column in recipe.groups]


def read_group_ranks(recipe: Recipe, sql: RowSql, columns: Sequence[Column]) -> Steps[GroupIds]:
    """Number the groups in the order of their values, as scikit-learn's splitters do."""
    rank = f"dense_rank() OVER (ORDER BY {', '.join(map(expressions.of, columns))})"
    return (yield from read_group_ids(recipe, sql, rank))


def read_group_ids(recipe: Recipe, sql: RowSql, id_sql: str) -> Steps[GroupIds]:
    """Evaluate the bigint expression `id_sql` for each row of the model."""
    keys_sql = "string_agg(int8send(_g.key), '')" if recipe.key.is_integer else "array_agg(_g.key)"
    ((keys, ids),) = yield Query(
        f"SELECT {keys_sql}, string_agg(int8send(_g.id), '') FROM ("
        f"SELECT {sql.key.stored}, {id_sql} FROM {sql.rows} WHERE {sql.key.present} AND {sql.member}) _g (key, id)",
        binary=True,
    )
    return GroupIds(contents.keys_from(recipe.key, keys), np.frombuffer(ids or b"", ">i8").astype(np.int64))
