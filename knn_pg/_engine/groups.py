"""Search where only rows of the query's own group count, as under `same=`."""

import math
from typing import NamedTuple, overload

import numpy as np

from knn_pg._engine.index import FEW_ROWS, Index, Radius
from knn_pg._math.found import Found, Pairs
from knn_pg._math.rows import Rows
from knn_pg._math.scaling import Space


class AtRadius(NamedTuple):
    """In place of k, makes `search` call `find_at_distance`. A remote shard is reached through `search` alone."""

    max_pairs: int


class GroupedIndex:
    """An Index for each group, built when first asked for. With `groups` None, all rows are one group."""

    def __init__(self, space: Space, rows: Rows, groups: np.ndarray | None, gaps: bool = False) -> None:
        self._space, self.rows, self._gaps = space, rows, gaps
        self._whole = Index(space, rows, gaps=gaps) if groups is None else None
        self._parts: dict[int, Index] = {}
        self._members = {} if groups is None else members_of(groups)

    @overload
    def search(
        self, queries: Rows, k: int, groups: np.ndarray | None, allowed: np.ndarray | None = ..., radius: Radius = ...
    ) -> Found: ...

    @overload
    def search(
        self, queries: Rows, k: AtRadius, groups: np.ndarray | None, allowed: np.ndarray | None, radius: Radius
    ) -> Pairs | None: ...

    def search(
        self,
        queries: Rows,
        k: int | AtRadius,
        groups: np.ndarray | None,
        allowed: np.ndarray | None = None,
        radius: Radius = math.inf,
    ) -> Found | Pairs | None:
        if isinstance(k, AtRadius):
            return self.find_at_distance(queries, k.max_pairs, groups, allowed, np.asarray(radius))
        if self._whole is not None or groups is None:
            assert self._whole is not None, "grouped rows need grouped queries"
            return self._whole.search(queries, k, allowed, radius)
        found = Found(np.full((queries.size, k), np.inf), np.full((queries.size, k), -1))
        radii = np.broadcast_to(radius, queries.size)
        for group, asking in members_of(groups).items():
            if (members := self._members.get(group)) is None:
                continue
            part = self._of_group(group).search(
                queries.take(asking), k, None if allowed is None else allowed[members], radii[asking]
            )
            found.distances[asking] = part.distances
            found.positions[asking] = np.where(part.positions < 0, -1, members[part.positions])
        return found

    def find_at_distance(
        self, queries: Rows, max_pairs: int, groups: np.ndarray | None, allowed: np.ndarray | None, radius: np.ndarray
    ) -> Pairs | None:
        """Every allowed row of each query's group at exactly its `radius`. None if there are over `max_pairs`."""
        if self._whole is not None or groups is None:
            assert self._whole is not None, "grouped rows need grouped queries"
            return self._whole.find_at_distance(queries, max_pairs, allowed, radius)
        parts = []
        for group, indices in members_of(groups).items():
            if (members := self._members.get(group)) is None:
                continue
            part = self._of_group(group).find_at_distance(
                queries.take(indices), max_pairs, None if allowed is None else allowed[members], radius[indices]
            )
            if part is None or (max_pairs := max_pairs - len(part.queries)) < 0:
                return None
            parts.append(Pairs(indices[part.queries], members[part.positions]))
        return Pairs.concatenate(parts)

    def __sizeof__(self) -> int:
        """With what its searches will build. Dask goes by this to keep a worker within its memory."""
        return 3 * self.rows.size * self.rows.row_bytes

    def finished(self) -> GroupedIndex:
        """With all that takes long to build."""
        large = (self._of_group(group) for group, members in self._members.items() if len(members) > FEW_ROWS)
        for index in [self._whole] if self._whole else large:
            index.finish()
        return self

    def _of_group(self, group: int) -> Index:
        if group not in self._parts:
            self._parts[group] = Index(self._space, self.rows.take(self._members[group]), gaps=self._gaps)
        return self._parts[group]


def members_of(groups: np.ndarray) -> dict[int, np.ndarray]:
    """The ascending positions of each group's rows."""
    order = np.argsort(groups, kind="stable")
    names, starts = np.unique(groups[order], return_index=True)
    return dict(zip(names.tolist(), np.split(order, starts[1:]), strict=False))
