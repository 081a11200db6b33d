"""Find voters for the rows of a model's own table, unaided by a row's own target, its group or its future.

Rows are split into folds, and under `before` into periods. Each is predicted with shapes that were fitted on the other
folds and the earlier periods.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from knn_pg._batch.cache import Cached, Nearest, OwnKeys, Part
from knn_pg._engine.exclusion import ClusterExcludingIndex
from knn_pg._engine.groups import members_of
from knn_pg._math.learning import learn, make_flat_shapes
from knn_pg._math.rows import Rows
from knn_pg._recipe.scalings import SCALINGS
from knn_pg._store.fit import Fit

FOLD_COUNT = 5
_PERIOD_GROWTH = (
    1.3  # Each period adds 30% to the training rows, so a row's shapes have seen three quarters of its past.
)
_NO_FOLD = -1


class OwnQueries(NamedTuple):
    rows: Rows
    groups: np.ndarray | None  # Under `same`.
    hashes: np.ndarray  # Of each query's group or, without `groups`, of its key. Negative if it needs no fold.
    own_keys: OwnKeys

    def take(self, indices: np.ndarray) -> OwnQueries:
        groups = None if self.groups is None else self.groups[indices]
        own_keys = OwnKeys(*(array[indices] for array in self.own_keys))
        return OwnQueries(self.rows.take(indices), groups, self.hashes[indices], own_keys)


class _FoldPart(Part):
    """A part whose index is given, so that folds with the same distances can share one."""

    def __init__(self, fit: Fit, source: Part, index: Any) -> None:
        super().__init__(fit, source.contents, source.keeper)
        self.index = index


class CrossFitter:
    def __init__(self, cached: Cached, row_hashes: np.ndarray) -> None:
        """`cached` has every row in its base, and `row_hashes` is as `OwnQueries.hashes` for those rows."""
        self._cached, self._recipe, self._row_hashes = cached, cached.fit.recipe, row_hashes
        self._examples = cached.base.contents.examples(self._recipe, row_hashes)
        self._parts: dict[tuple[int, int], Part] = {}

    @property
    def has_fold_per_group(self) -> bool:
        """So few groups could all hash to the same fold."""
        return bool(self._recipe.groups) and len(self._voter_hashes) <= 2 * FOLD_COUNT

    def find_voters(
        self, queries: OwnQueries, k: int, among: Any, exclude: Any
    ) -> Iterator[tuple[np.ndarray, Fit, Nearest]]:
        """Yield the query indices of each fold and period, with their fit and their voters.

        Only the latest fit is kept, so successive calls should pass queries ordered by fold and then by time.
        """
        periods = self._assign_periods(queries.rows)
        for fold, fold_indices in members_of(self._assign_folds(queries.hashes)).items():
            for period, period_indices in members_of(periods[fold_indices]).items():
                indices = fold_indices[period_indices]
                part, (rows, groups, hashes, own_keys) = self._get_part(fold, period), queries.take(indices)
                cached, index = replace(self._cached, base=part), part.index
                if isinstance(index, ClusterExcludingIndex):
                    nearest = cached.find_voters(rows, index.register_queries(hashes, groups), k, among, exclude)
                else:
                    nearest = cached.find_voters(rows, groups, k, among, exclude, own_keys)
                yield indices, part.fit, nearest

    @cached_property
    def _voter_hashes(self) -> np.ndarray:
        assert self._examples.clusters is not None
        return np.unique(self._examples.clusters)

    @cached_property
    def _period_ends(self) -> np.ndarray:
        """The last time of each period. Counted from the first row, so that later rows do not move them."""
        if not (self._recipe.before and self._recipe.has_shapes and self._examples.rows.size):
            return np.empty(0)
        times, row_counts = np.sort(self._examples.rows.moments[:, 0]), [1]
        while row_counts[-1] < len(times):
            row_counts.append(min(math.ceil(row_counts[-1] * _PERIOD_GROWTH), len(times)))
        return np.unique(times[np.array(row_counts) - 1])

    def _assign_periods(self, rows: Rows) -> np.ndarray:
        """Return how many periods end before each row."""
        if not len(self._period_ends):
            return np.zeros(rows.size, np.int64)
        return np.searchsorted(self._period_ends, rows.moments[:, 0])

    def _assign_folds(self, hashes: np.ndarray) -> np.ndarray:
        recipe = self._recipe
        if not recipe.has_shapes or (recipe.before and not recipe.groups):
            return np.full(len(hashes), _NO_FOLD)
        needs_fold = np.isin(hashes, self._voter_hashes) if recipe.groups else hashes >= 0
        return np.where(needs_fold, hashes if self.has_fold_per_group else hashes % FOLD_COUNT, _NO_FOLD)

    def _get_part(self, fold: int, period: int) -> Part:
        stored_fit_key = _NO_FOLD, len(self._period_ends)
        if (fold, period) not in self._parts:
            if (fold, period) != stored_fit_key:  # Free the previous fold's index first.
                self._parts = {key: part for key, part in self._parts.items() if key == stored_fit_key}
            fit = self._cached.fit if (fold, period) == stored_fit_key else self._refit_shapes(fold, period)
            self._parts[fold, period] = self._build_part(fit, fold, period)
        return self._parts[fold, period]

    def _refit_shapes(self, fold: int, period: int) -> Fit:
        examples, fit = self._examples, self._cached.fit
        assert examples.clusters is not None
        is_training = np.ones(examples.rows.size, bool)
        if fold != _NO_FOLD:
            is_training &= self._assign_folds(examples.clusters) != fold
        if len(self._period_ends):
            is_training &= self._assign_periods(examples.rows) < period
        train = examples.take(np.flatnonzero(is_training))
        shapes = learn(self._recipe, train) if train.rows.size >= 2 else make_flat_shapes(self._recipe)
        if (scaling := self._recipe.learned_scaling) and SCALINGS[scaling].keeps_order:
            shapes = shapes.stretched()
        return replace(fit, space=replace(fit.space, shapes=shapes))

    def _build_part(self, fit: Fit, fold: int, period: int) -> Part:
        recipe, source, row_hashes = self._recipe, self._cached.base, self._row_hashes
        indices = np.flatnonzero(source.usable)
        usable_count = len(indices)
        if period < len(self._period_ends):  # Rows of later periods cannot vote, so they need not be indexed.
            indices = indices[source.contents.rows.moments[indices, 0] <= self._period_ends[period]]
        if fold != _NO_FOLD and recipe.groups and recipe.learned_scaling and recipe.of("category"):
            # Labels that occur only in this fold share one position, so its groups would be each other's neighbors.
            indices = indices[self._assign_folds(row_hashes[indices]) != fold]
        if len(indices) < usable_count:
            source, row_hashes = Part(fit, source.contents.take(indices), source.keeper), row_hashes[indices]
        elif fit is not source.fit and recipe.learned_scaling:
            source = Part(fit, source.contents, source.keeper)
        index = ClusterExcludingIndex(source.index, row_hashes) if recipe.groups else source.index
        return _FoldPart(fit, source, index)
