"""Feature values of many rows, as one array for each kind of feature."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from knn_pg._math import disk
from knn_pg._recipe.recipe import Recipe

GAP = -(2**63)  # In place of a query's category: it does not count.


class Rows(NamedTuple):
    """NaN marks a missing number or vector. Categories and tags are held as the codes of their text."""

    numbers: np.ndarray  # float64 (rows, number features)
    categories: np.ndarray  # int64 (rows, category features)
    tag_spans: np.ndarray  # int64 (rows, tag features, 2): each set's start and end in `tags`
    tags: np.ndarray  # int64, ascending within each set
    vectors: np.ndarray  # float32 (rows, the dimensions of all vector features)
    moments: np.ndarray  # Under `before`, as `pair_times` returns them. Otherwise (rows, 0).

    @classmethod
    def of(
        cls,
        numbers: np.ndarray,
        categories: Sequence[np.ndarray] = (),
        tags: Sequence[Sequence[np.ndarray]] = (),
        vectors: Sequence[np.ndarray] = (),
        moments: np.ndarray | None = None,
    ) -> Rows:
        """From a matrix of numbers and, for every other feature, its column."""
        count = len(numbers)
        sets = [each for column in tags for each in column]
        sizes = np.fromiter(map(len, sets), np.int64, len(sets))
        ends = np.cumsum(sizes)
        spans = np.stack([ends - sizes, ends], axis=1).reshape(len(tags), count, 2)
        return cls(
            np.ascontiguousarray(numbers, np.float64),
            _side_by_side([column[:, None] for column in categories], count, np.int64),
            np.ascontiguousarray(spans.swapaxes(0, 1)),
            np.concatenate([np.empty(0, np.int64), *sets], dtype=np.int64),
            _side_by_side(vectors, count, np.float32),
            np.empty((count, 0)) if moments is None else moments,
        )

    @property
    def size(self) -> int:
        return len(self.numbers)

    @property
    def row_bytes(self) -> int:
        return sum(each[:1].nbytes for each in self)

    @property
    def on_disk(self) -> bool:
        return any(disk.holds(each) for each in self if each is not self.tags)

    def take(self, which: Any) -> Rows:
        numbers, categories, spans, tags, vectors, moments = self
        numbers, categories, spans, vectors, moments = (
            disk.take(each, which) for each in (numbers, categories, spans, vectors, moments)
        )
        return Rows(numbers, categories, spans, tags, vectors, moments)

    def by_blocks(self, compute: Callable[[Rows], np.ndarray]) -> np.ndarray:
        """Something for each row. Those on disk are brought in a block at a time."""
        if not self.on_disk:
            return compute(self)
        return disk.joined(compute(self.take(some)) for some in disk.slices(self.size, 2 * self.row_bytes))

    def compact(self) -> Rows:
        """Without the tags of the rows that these were taken from."""
        sizes, tags = self._tags_in(self.tag_spans.reshape(-1, 2))
        ends = np.cumsum(sizes)
        return self._replace(tag_spans=np.column_stack([ends - sizes, ends]).reshape(self.tag_spans.shape), tags=tags)

    def extend(self, more: Rows) -> Rows:
        shifted = more._replace(tag_spans=more.tag_spans + len(self.tags))
        return Rows(*(np.concatenate(pair) for pair in zip(self, shifted, strict=True)))

    def complete(self) -> np.ndarray:
        """Which rows lack nothing."""
        with np.errstate(all="ignore"):
            whole = ~np.isnan(np.einsum("ij->i", self.numbers))
        whole = whole & self.dated() if self.moments.size else whole
        return whole & ~np.isnan(self.vectors.max(axis=1, initial=0)) if self.vectors.size else whole

    def usable(self, recipe: Recipe) -> np.ndarray:
        """Which rows can be a neighbour or a query: the complete ones and, when imputing, those that hold any value."""
        if self.on_disk:
            return self.by_blocks(lambda some: some.usable(recipe))
        usable = self.complete()
        if recipe.imputes and not usable.all():
            usable[~usable] = self.take(~usable).hold_anything()
            usable &= self.dated()
        return usable

    def hold_anything(self) -> np.ndarray:
        held = ~np.isnan(self.numbers), self.categories != code_of(None), ~np.isnan(self.vectors)
        return np.asarray(np.hstack([*held, self.tag_spans[:, :, 1] > self.tag_spans[:, :, 0]]).any(axis=1))

    def dated(self) -> np.ndarray:
        """Which rows have the moment that `before=` needs, if it does."""
        return np.asarray(self.moments[:, 1] == 1) if self.moments.shape[1] else np.ones(self.size, bool)

    def mark_empty_sets(self) -> np.ndarray:
        """(rows, tag features)"""
        return np.asarray(self.tag_spans[:, :, 0] == self.tag_spans[:, :, 1])

    def tags_of(self, feature: int) -> tuple[np.ndarray, np.ndarray]:
        """Every (row, tag) pair of one tag feature."""
        sizes, tags = self._tags_in(self.tag_spans[:, feature])
        return np.repeat(np.arange(self.size), sizes), tags

    def _tags_in(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The size of each span, and their tags one after another."""
        starts, ends = spans.T
        sizes = ends - starts
        return sizes, disk.take(self.tags, np.arange(sizes.sum()) + np.repeat(ends - np.cumsum(sizes), sizes))


def pair_times(times: np.ndarray, is_present: np.ndarray) -> np.ndarray:
    """Return (rows, 2) in the dtype of `times`: each exact time, and 1. A missing time is 0, and 0.

    Times are int64, float64 or Decimal objects, by their column's type, so no value is free to mark a missing one.
    """
    return np.column_stack([np.where(is_present, times, 0), is_present.astype(np.int64)]).astype(times.dtype)


def code_of(label: str | None) -> int:
    """The same 64 bits as knn._code, so that no dictionary need be shared or kept fresh."""
    return 0 if label is None else int.from_bytes(hashlib.sha256(label.encode()).digest()[:8], signed=True)


def codes_of(labels: Iterable[str | None]) -> np.ndarray:
    labels = list(labels)
    known = {label: code_of(label) for label in set(labels)}
    return np.fromiter(map(known.__getitem__, labels), np.int64, len(labels))


def _side_by_side(blocks: Sequence[np.ndarray], count: int, dtype: type) -> np.ndarray:
    if len(blocks) == 1:
        return np.ascontiguousarray(blocks[0], dtype)
    return np.hstack([np.empty((count, 0), dtype), *blocks], dtype=dtype)
