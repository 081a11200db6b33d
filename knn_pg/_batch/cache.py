"""A model's rows, cached in this process. They follow the table by reading only what changed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from knn_pg._batch.shards import Keeper, OnDisk, ShardedIndex
from knn_pg._db.steps import Query, Steps, atomic, row
from knn_pg._engine.groups import GroupedIndex
from knn_pg._engine.ties import Segment, find_ties
from knn_pg._math import disk
from knn_pg._math.found import Found
from knn_pg._math.rows import Rows
from knn_pg._math.scaling import Space
from knn_pg._math.ties import KeyHasher, Ties, find_tied_queries
from knn_pg._math.voting import Voters
from knn_pg._recipe.recipe import CompositeKey, Recipe
from knn_pg._store import contents, fit
from knn_pg._store.catalog import RowSql, Stored, row_sql
from knn_pg._store.contents import Contents, Gathering, Targets, key_array, sortable
from knn_pg._store.fit import Fit
from knn_pg._store.versions import NO_MERGE, VERSION, Version, changes, version_of

AnyIndex = GroupedIndex | ShardedIndex


class Nearest(NamedTuple):
    """`found.positions` point into the keys and the targets."""

    found: Found
    keys: np.ndarray
    targets: Targets
    parsed_keys: Callable[[np.ndarray], np.ndarray] | None = None  # As `Part` has it, where that pays.
    scores: np.ndarray | None = None  # Under `adjust`, the additive model's outputs for those rows,
    asked: np.ndarray | None = None  # and for the queries.
    ties: Ties | None = None  # Only in a search for voters. Its positions point into the same arrays.

    def get_voters(self, recipe: Recipe) -> Voters:
        return Voters(self.found, recipe.weights, [] if self.ties is None else [self.ties])


class OwnKeys(NamedTuple):
    """For each query, the key of the row that it must not find."""

    keys: np.ndarray
    is_present: np.ndarray  # False where the query is not a row of the model.

    def remove_from(self, found: Found, row_keys: np.ndarray) -> Found:
        """Return one column fewer: without each query's own row or, if that is absent, the last one."""
        own = np.full(len(self.keys), -1)
        if len(row_keys):
            own = np.where(row_keys[found.positions] == self.keys[:, None], found.positions, -1).max(axis=1)
        return found.without(np.where(self.is_present, own, -1))


class Part:
    """Rows in key order, with their index."""

    def __init__(self, fitted: Fit, rows: Contents, keeper: Callable[[], Keeper] | None = None) -> None:
        """With a `keeper`, each index is in shards, as it is of rows that are on disk."""
        rows.check_unique(fitted.recipe)
        self.fit, self.contents = fitted, rows
        self.keeper = keeper or (OnDisk if rows.rows.on_disk else None)

    @cached_property
    def index(self) -> AnyIndex:
        return self.index_of()

    def index_of(self, among: np.ndarray | None = None, for_gaps: Space | None = None) -> AnyIndex:
        """Of all the rows, or of those at some positions, which it then numbers anew."""
        space, groups = for_gaps or self.fit.space, self.contents.groups
        groups = groups if groups is None or among is None else disk.take(groups, among)
        if self.keeper is None:
            return GroupedIndex(space, self.prepared(among), groups, for_gaps is not None)
        prepare, rows = self.fit.space.prepare, self.contents.rows  # With no way back to this, shards go when it does.
        return ShardedIndex(
            space,
            lambda some: prepare(rows.take(some if among is None else among[some])),
            self.usable if among is None else self.usable[among],
            groups,
            for_gaps is not None,
            self.keeper(),
            contents.rows_within(self.fit.recipe, disk.allowance() / 3),
        )

    def prepared(self, positions: np.ndarray | None) -> Rows:
        return self.fit.space.prepare(self.contents.rows if positions is None else self.contents.rows.take(positions))

    def at_once(self, queries: int) -> int:
        """How many queries to take at a time, in place of so many. Each time, most shards must be fetched."""
        return queries if self.keeper is None else queries * int(np.clip(disk.allowance() // 250e6, 1, 8))

    @cached_property
    def usable(self) -> np.ndarray:
        return self.contents.usable(self.fit.recipe)

    @cached_property
    def voters(self) -> np.ndarray | None:
        present = self.contents.targets.present()
        return None if present.all() else present

    @cached_property
    def scores(self) -> np.ndarray | None:
        scores: Any = self.fit.scores
        return self.contents.rows.by_blocks(scores) if self.fit.recipe.adjust else None

    @cached_property
    def sortable(self) -> np.ndarray:
        return sortable(self.fit.recipe.key, self.contents.keys)

    @cached_property
    def hasher(self) -> KeyHasher:
        return KeyHasher(self.contents.keys)

    def parsed_keys(self, positions: np.ndarray) -> np.ndarray:
        """The keys as objects, at least at these positions. Making one takes longer than finding it, so it is kept."""
        key, (parsed, made) = self.fit.recipe.key, self._parsed
        if isinstance(key, CompositeKey):
            return self.sortable
        found = positions[positions >= 0]
        new = np.unique(found[~made[found]])
        parsed[new], made[new] = contents.typed(key, self.contents.keys[new]), True
        return parsed

    @cached_property
    def _parsed(self) -> tuple[np.ndarray, np.ndarray]:
        return np.empty(len(self.contents.keys), object), np.zeros(len(self.contents.keys), bool)

    def places(self, keys: np.ndarray) -> np.ndarray:
        """Where these keys are, or would go."""
        return np.searchsorted(self.sortable, sortable(self.fit.recipe.key, keys))

    def find_positions(self, keys: np.ndarray) -> np.ndarray:
        """The position of each key, or -1."""
        if not len(self.contents.keys) or not len(keys):
            return np.full(len(keys), -1)
        positions = np.minimum(self.places(keys), len(self.contents.keys) - 1)
        return np.where(self.contents.keys[positions] == keys, positions, -1)

    def allowed(self, among: Any, exclude: Any) -> np.ndarray | None:
        """Each is an array of keys, or None."""
        return _both(None if among is None else self.holds(among), None if exclude is None else ~self.holds(exclude))

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """For each row, whether its key is one of these."""
        marked, own = np.zeros(len(self.contents.keys), bool), self.contents.keys
        if len(own) and len(keys):
            keys = keys if keys.dtype == object else np.sort(keys)
            places = np.minimum(self.places(keys), len(own) - 1)
            marked[places[own[places] == keys]] = True
        return marked


@dataclass(frozen=True, eq=False)
class Cached:
    """Never changed: following the table makes a new one, which shares the large part."""

    version: Version | None  # None: it cannot follow the table, and serves one call.
    pending: np.ndarray  # The keys that were in the log, and may yet be rolled back.
    sql: RowSql
    base: Part
    alive: np.ndarray | None = None  # The rows of the base that have not changed since.
    recent: Part | None = None

    @property
    def fit(self) -> Fit:
        return self.base.fit

    @property
    def whole(self) -> Cached:
        """With every row in the base. If it cached itself, its memory and files would outlast their use."""
        return self if self.recent is None else self._joined

    @cached_property
    def _joined(self) -> Cached:
        assert self.recent is not None
        rows = self.base.contents.take(self.alive).extend(self.fit.recipe, self.recent.contents)
        return Cached(self.version, self.pending, self.sql, Part(self.fit, rows))

    def kept_by(self, keeper: Callable[[], Keeper]) -> Cached:
        whole = self.whole
        return replace(whole, version=None, base=Part(self.fit, whole.base.contents, keeper))

    @cached_property
    def classes(self) -> tuple[list[str], ...]:
        """For each target, the labels of the rows that can vote."""
        used = []
        for part, alive in self._parts():
            voting = _both(_both(part.usable, part.voters), alive)
            values, labels = part.contents.targets.take(voting)
            counts = (np.bincount(column, minlength=len(each)) for column, each in zip(values.T, labels, strict=True))
            kept = tuple(
                [label for label, n in zip(each, count, strict=True) if n]
                for each, count in zip(labels, counts, strict=True)
            )
            used.append(Targets(values[:0], kept))
        return Targets.joined(self.fit.recipe, used).labels

    def with_changes(self, version: Version, pending: np.ndarray, keys: np.ndarray, rows: Contents) -> Cached:
        if self.recent is not None:
            rows = self.recent.contents.take(~self.recent.holds(keys)).extend(self.fit.recipe, rows)
        alive = _both(~self.base.holds(keys), self.alive)
        assert alive is not None
        changed = replace(self, version=version, pending=pending, alive=alive, recent=Part(self.fit, rows))
        outgrown = max(len(rows.keys), len(alive) - int(np.count_nonzero(alive))) > 2000 + len(alive) // 50
        return changed.whole if outgrown else changed

    def search(
        self,
        queries: Rows,
        groups: np.ndarray | None,
        k: int,
        among: Any = None,
        exclude: Any = None,
        radius: float = math.inf,
        own: OwnKeys | None = None,
    ) -> Nearest:
        """The k nearest rows. `among` and `exclude` are arrays of keys, or None."""
        segments = self._get_segments(queries, among, exclude, only_voters=False)
        return self._attach_rows(self._search_segments(segments, groups, k, radius, own), None, with_scores=False)

    def find_voters(
        self,
        queries: Rows,
        groups: np.ndarray | None,
        k: int,
        among: Any = None,
        exclude: Any = None,
        own: OwnKeys | None = None,
    ) -> Nearest:
        """The k nearest rows that have a target, those that tie with the k-th, and any that the weighting needs."""
        recipe, segments = self.fit.recipe, self._get_segments(queries, among, exclude, only_voters=True)
        found = self._search_segments(segments, groups, k + 1, math.inf, own)
        tied_queries = find_tied_queries(found, k, [recipe.weights])
        query_scores = self.fit.scores(queries) if recipe.adjust else None
        own_positions, own_classes = (None, None) if own is None else self._find_own_rows(own, tied_queries)
        # Equal votes add up alike in any order, so only the class of the excluded row matters.
        by_class = own is not None and recipe.task == "classification" and not recipe.adjust
        by_class &= recipe.class_weight is None
        inputs = own_classes if by_class else query_scores
        ties = find_ties(
            found.first(k), tied_queries, segments, groups, self._sort_rows, own_positions, inputs, by_class
        )
        return self._attach_rows(found.first(k + recipe.beyond), ties, with_scores=True)._replace(asked=query_scores)

    def _parts(self) -> list[tuple[Part, np.ndarray | None]]:
        recent = [(self.recent, None)] if self.recent is not None and len(self.recent.contents.keys) else []
        return [(self.base, self.alive), *recent] if len(self.base.contents.keys) or not recent else list(recent)

    def _get_segments(self, queries: Rows, among: Any, exclude: Any, only_voters: bool) -> list[Segment]:
        queries, segments = self.fit.space.prepare(queries), []
        for part, alive in self._parts():
            allowed = _both(_both(alive, part.voters if only_voters else None), part.allowed(among, exclude))
            segments.append(Segment(part.index, part.contents.rows, queries, allowed))
        return segments

    def _search_segments(
        self, segments: list[Segment], groups: np.ndarray | None, k: int, radius: float, own: OwnKeys | None
    ) -> Found:
        """In the result, the positions of recent rows follow those of the base."""
        results = []
        for (part, _), segment in zip(self._parts(), segments, strict=True):
            found = part.index.search(segment.queries, k + (own is not None), groups, segment.allowed, radius)
            results.append(found if own is None else own.remove_from(found, part.contents.keys))
        if len(results) == 2:
            old, new = results
            # Only queries with a recent row among their k need sorting.
            queries = np.flatnonzero(new.distances[:, 0] <= old.distances[:, -1])
            positions = np.where(new.positions[queries] < 0, -1, new.positions[queries] + segments[0].rows.size)
            order = self._get_key_order(np.hstack([old.positions[queries], positions]))
            old.merge(queries, Found(new.distances[queries], positions), order)
        return results[0]

    def _get_key_order(self, positions: np.ndarray) -> np.ndarray:
        """Sort keys for the rows of both parts. Recent rows that fall between the same two base rows get equal ones."""
        recent_positions = positions - len(self.base.contents.keys)
        return np.where(recent_positions < 0, 2 * positions + 1, 2 * self._recent_places[recent_positions.clip(0)])

    def _sort_rows(self, positions: np.ndarray) -> np.ndarray:
        """A `RowSorter` for the positions that `_search_segments` returns."""
        parts = [part for part, _ in self._parts()]
        if len(parts) == 1:
            return parts[0].hasher.sort_rows(positions)
        base_size = len(self.base.contents.keys)
        old, new = np.split(positions, [np.searchsorted(positions, base_size)])
        hashes = np.concatenate([parts[0].hasher.hash_keys(old), parts[1].hasher.hash_keys(new - base_size)])
        return np.lexsort((self._get_key_order(positions), hashes))

    def _find_own_rows(self, own: OwnKeys, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each query at the indices `queries`, its own row's position and targets. The others get -1.

        Each part numbers its classes itself, so a last column after the targets identifies the part.
        """
        positions, queries, start = np.full(len(own.keys), -1), queries[own.is_present[queries]], 0
        targets = np.full((len(own.keys), len(self.fit.recipe.targets) + 1), -1.0)
        for part, _ in self._parts():  # A recent row replaces a base row with its key.
            in_part = part.find_positions(own.keys[queries])
            matched, in_part = queries[in_part >= 0], in_part[in_part >= 0]
            positions[matched], targets[matched, -1] = in_part + start, start
            targets[matched, :-1] = part.contents.targets.take(in_part).values
            start += len(part.contents.keys)
        return positions, targets

    def _attach_rows(self, found: Found, ties: Ties | None, with_scores: bool) -> Nearest:
        (first, _), *others = self._parts()
        scores = first.scores if with_scores else None
        if not others:
            key = self.fit.recipe.key
            parsed = first.parsed_keys if isinstance(key, CompositeKey) or key.form == "uuid" else None
            return Nearest(found, first.contents.keys, first.contents.targets, parsed, scores, ties=ties)
        # Copy only the base rows that were found, and append the recent ones.
        base, recent, base_size = first.contents, others[0][0], len(first.contents.keys)
        new_positions = np.zeros(base_size + len(recent.contents.keys) + 1, np.int32)  # The last is for -1.
        new_positions[found.positions] = new_positions[base_size:] = 1
        if ties is not None:
            new_positions[ties.positions] = 1
        copied = np.flatnonzero(new_positions[:base_size])
        new_positions[copied] = np.arange(len(copied))
        new_positions[base_size:] = np.append(len(copied) + np.arange(len(recent.contents.keys)), -1)
        if ties is not None:
            ties = ties._replace(positions=new_positions[ties.positions], excluded=new_positions[ties.excluded])
        return Nearest(
            Found(found.distances, new_positions[found.positions]),
            np.concatenate([base.keys[copied], recent.contents.keys]),
            Targets.joined(self.fit.recipe, [base.targets.take(copied), recent.contents.targets]),
            scores=None if scores is None else np.concatenate([scores[copied], recent.scores]),
            ties=ties,
        )

    @cached_property
    def _recent_places(self) -> np.ndarray:
        assert self.recent is not None
        return self.base.places(self.recent.contents.keys)


def content_of(model: Stored) -> Steps[tuple[Any, ...]]:
    """Equal for equal rows: those of the model that the caller sees now."""
    sql = yield from row_sql(model.recipe)
    rows = f"{sql.rows} WHERE {sql.key.present} AND {sql.member}"
    query = row(f"SELECT count(*), coalesce(bit_xor({contents.fingerprint(model.recipe, sql)}), 0) FROM {rows}")
    return model.version, *(yield from atomic(query, {"jit": "off", **contents.TEXT_SETTINGS}))


def load(model: Stored, by_content: bool) -> Steps[tuple[Cached, tuple[Any, ...] | None]]:
    """The rows and, `by_content`, what `content_of` gives while they stay so."""
    fitted = yield from fit.load(model)
    # The version first. Whatever changes while the rows are read is then read again.
    *version, pending = yield from row(f"SELECT {VERSION}, c.pending FROM {changes(model)}", -1, NO_MERGE, b"")
    sql = yield from row_sql(model.recipe)
    hashed = contents.fingerprint(model.recipe, sql)
    most_rows = contents.rows_within(model.recipe, disk.allowance())
    rows = yield from contents.read(model.recipe, sql, hashed if by_content else None, most_rows)
    pending_keys = key_array(model.recipe.key, pending or [])
    if rows.rows.on_disk:  # They serve one call, and then free the disk.
        return Cached(None, pending_keys, sql, Part(fitted, rows._replace(hashes=None))), None
    content = None if rows.hashes is None else (model.version, len(rows.keys), int(np.bitwise_xor.reduce(rows.hashes)))
    cached = Cached(
        Version(*version) if version[3] else None, pending_keys, sql, Part(fitted, rows._replace(hashes=None))
    )
    return (yield from follow(model, cached)) or replace(cached, version=None), content


def follow(model: Stored, cached: Cached) -> Steps[Cached | None]:
    """The rows as the table has them now, or None if they must be read anew."""
    if cached.version is None or (now := (yield from version_of(model))) is None or now[:2] != cached.version[:2]:
        return None
    if now == cached.version:
        return cached
    key, sql = model.recipe.key, cached.sql
    changed_keys = f"c.keys || $4::{'bigint' if key.is_integer else 'text'}[]"
    # One statement, so that the rows and the version are of the same moment.
    query = Query(
        f"SELECT {VERSION}, c.pending, c.keys, blobs.* FROM {changes(model)},"
        f" LATERAL ({contents.blobs(model.recipe, sql)}"
        f" AND {sql.key.listed(changed_keys)}) blobs",
        (*cached.version[2:], cached.pending.tolist()),
        binary=True,
    )
    (found,) = yield from atomic(_run_query(query), contents.TEXT_SETTINGS)
    version, (pending, changed), blobs = Version(*found[:5]), found[5:7], found[7:]
    if changed is None or version[:2] != cached.version[:2]:
        return None
    keys = np.concatenate([key_array(key, changed), cached.pending])
    return cached.with_changes(version, key_array(key, pending), keys, Gathering(model.recipe).add(blobs).contents())


def _run_query(query: Query) -> Steps[Any]:
    return (yield query)


def _both(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    return b if a is None else a if b is None else a & b
