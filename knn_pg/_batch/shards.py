"""An index in shards, each for one region of the space, so that no process need hold it all."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from knn_pg._engine.groups import AtRadius, GroupedIndex
from knn_pg._engine.index import Radius
from knn_pg._math import disk
from knn_pg._math.found import Found, Pairs
from knn_pg._math.rows import Rows
from knn_pg._math.scaling import Space
from knn_pg._math.sketch import Sketcher
from knn_pg._progress import progress

_AXES = 8  # Shards are cut along no more of the sketches' dimensions.
_SAMPLE = 4000


class Search(NamedTuple):
    """The arguments of `GroupedIndex.search`."""

    queries: Rows
    k: Any  # An int, or AtRadius.
    groups: np.ndarray | None
    allowed: np.ndarray | None
    radius: Radius


class Keeper(Protocol):
    """Holds the shards of one index, and numbers them as they come."""

    least_shards: int

    def add(self, make: Callable[[], GroupedIndex]) -> None: ...

    def search(self, searches: Iterator[tuple[int, Search]]) -> Iterator[Any]: ...


class OnDisk:
    least_shards = 1

    def __init__(self) -> None:
        self._shelf = disk.Shelf()

    def add(self, make: Callable[[], GroupedIndex]) -> None:
        self._shelf.append(make().finished())

    def search(self, searches: Iterator[tuple[int, Search]]) -> Iterator[Any]:
        return (self._shelf[shard].search(*search) for shard, search in searches)


class ShardedIndex:
    """Answers as a GroupedIndex would. `prepared` gives the rows at some positions, of which `usable` can be found."""

    def __init__(
        self,
        space: Space,
        prepared: Callable[[np.ndarray], Rows],
        usable: np.ndarray,
        groups: np.ndarray | None,
        gaps: bool,
        keeper: Keeper,
        most_rows: int,
    ) -> None:
        self._keeper, positions = keeper, np.flatnonzero(usable).astype(np.int32)
        self._members: list[np.ndarray] = []
        self._boxes: list[tuple[np.ndarray, np.ndarray]] = []
        self._groups: list[tuple[int, int]] = []
        if not len(positions):
            return
        sample = prepared(positions[:: len(positions) // _SAMPLE + 1])
        self._sketcher = Sketcher.fit(space, sample, stored=False, turned=not gaps)
        self._axes = np.argsort(-self._sketcher.sketch(sample).std(axis=0, dtype=float))[:_AXES]
        blocks = disk.slices(len(usable), 4 * sample.row_bytes)
        places = disk.joined(self._places(prepared(np.arange(*some.indices(len(usable))))) for some in blocks)

        def shard(members: np.ndarray) -> GroupedIndex:
            return GroupedIndex(space, prepared(members).compact(), _at(groups, members), gaps)

        most_rows = min(most_rows, -(-len(positions) // keeper.least_shards))
        with progress("Indexing rows", len(positions)) as advance:
            for members in _cut(positions, places, groups, most_rows):
                own, named = disk.take(places, members), _at(groups, members)
                self._members.append(members)
                self._boxes.append((own.min(axis=0), own.max(axis=0)))
                self._groups.append((0, 0) if named is None else (named.min(), named.max()))
                keeper.add(partial(shard, members))
                advance(len(members))

    def search(
        self,
        queries: Rows,
        k: int,
        groups: np.ndarray | None,
        allowed: np.ndarray | None = None,
        radius: float = math.inf,
    ) -> Found:
        """Each query goes to its nearest shard, and then to those that come within its k-th distance so far."""
        found = Found(np.full((queries.size, k), np.inf), np.full((queries.size, k), -1))
        if not self._members or not queries.size:
            return found
        sketches, gaps = self._measure_gaps(queries, groups)
        homes = gaps.argmin(axis=0)

        def visit(asking: list[np.ndarray], limits: np.ndarray | None) -> None:
            def search(shard: int) -> tuple[int, Search]:
                some, within = asking[shard], radius if limits is None else limits[asking[shard]]
                return shard, Search(
                    queries.take(some), k, _at(groups, some), _at(allowed, self._members[shard]), within
                )

            shards = [shard for shard, some in enumerate(asking) if len(some)]
            for shard, (distances, own) in zip(shards, self._keeper.search(map(search, shards)), strict=True):
                found.merge(asking[shard], Found(distances, np.where(own < 0, -1, self._members[shard][own])))

        visit([np.flatnonzero(homes == shard) for shard in range(len(gaps))], None)
        limits = np.minimum(found.distances[:, -1], radius)
        near = (gaps <= self._sketcher.reach(sketches, limits)) & (gaps < np.inf)
        visit([np.flatnonzero(some & (homes != shard)) for shard, some in enumerate(near)], limits)
        return found

    def find_at_distance(
        self, queries: Rows, max_pairs: int, groups: np.ndarray | None, allowed: np.ndarray | None, radius: np.ndarray
    ) -> Pairs | None:
        """As `GroupedIndex.find_at_distance`, in the shards that come within each query's `radius`."""
        if not self._members:
            return Pairs.concatenate([])
        sketches, gaps = self._measure_gaps(queries, groups)
        is_near = (gaps <= self._sketcher.reach(sketches, radius)) & (gaps < np.inf)
        indices = {shard: np.flatnonzero(mask) for shard, mask in enumerate(is_near) if mask.any()}

        def create_search(shard: int) -> tuple[int, Search]:
            selected, shard_allowed = indices[shard], _at(allowed, self._members[shard])
            return shard, Search(
                queries.take(selected), AtRadius(max_pairs), _at(groups, selected), shard_allowed, radius[selected]
            )

        parts, pair_count = [], 0
        for shard, part in zip(indices, self._keeper.search(map(create_search, indices)), strict=True):
            if part is None or (pair_count := pair_count + len(part.queries)) > max_pairs:
                return None
            parts.append(Pairs(indices[shard][part.queries], self._members[shard][part.positions]))
        return Pairs.concatenate(parts)

    def _measure_gaps(self, queries: Rows, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the queries' sketches, and their gaps to each shard as (shards, queries)."""
        sketches = self._sketcher.sketch(queries)
        coordinates = np.ascontiguousarray(sketches[:, self._axes].T)
        return sketches, np.array([self._gaps(shard, coordinates, groups) for shard in range(len(self._members))])

    def _places(self, rows: Rows) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # Of the rows that are not usable.
            return self._sketcher.sketch(rows)[:, self._axes]

    def _gaps(self, shard: int, places: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """The widest gap between each query and the shard's box. What a query leaves open is NaN, and has none."""
        (low, high), (first, last) = self._boxes[shard], self._groups[shard]
        gaps = np.fmax.reduce(np.fmax(low[:, None] - places, places - high[:, None]), axis=0, initial=-np.inf)
        return np.asarray(gaps if groups is None else np.where((first <= groups) & (groups <= last), gaps, np.inf))


def _cut(members: np.ndarray, places: np.ndarray, groups: np.ndarray | None, most_rows: int) -> Iterator[np.ndarray]:
    """Rows keep their order."""
    if len(members) <= most_rows:
        yield members
        return
    shards = -(-len(members) // most_rows)
    first = _first(len(members) * (shards // 2) // shards, members, places, _at(groups, members))
    for side in (first, ~first):
        yield from _cut(members[side], places, groups, most_rows)


def _first(count: int, members: np.ndarray, places: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Marks about so many rows: whole groups if there are several, and else the lowest along the widest axis."""
    if groups is not None and groups.min() < groups.max():
        return np.asarray(groups < max(np.partition(groups, count)[count], groups.min() + 1))
    axis = disk.take(places, members[:: len(members) // _SAMPLE + 1]).std(axis=0, dtype=float).argmax()
    along = disk.take(places[:, axis], members)
    first = along < (cut := np.partition(along, count)[count])
    first[np.flatnonzero(along == cut)[: count - np.count_nonzero(first)]] = True
    return np.asarray(first)


def _at(values: np.ndarray | None, which: np.ndarray) -> np.ndarray | None:
    return None if values is None else disk.take(values, which)
