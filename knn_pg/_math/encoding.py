"""Rows as plain vectors: a dimension for each number, category, tag and vector component."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from knn_pg._math import earth
from knn_pg._math.additive import slots_among
from knn_pg._math.rows import GAP, Rows, code_of
from knn_pg._math.scaling import Space, vector_spans

MOST_SLOTS = 32
_EMPTY_SET = code_of(None)  # No tag has this code, since NULL elements are dropped.
COSINE_NOISE = 2.0**-48  # Below this a cosine distance is rounding, and counts as 0.
ZERO_LENGTH = 1e-90  # SQL moves zeros by 1e-100 to avoid underflow, so this much is still a zero vector.
# A tiny scale can put a value at 1e262. Shrunk by a power of two it keeps its direction, and its square stays finite.
LARGEST_SQUARE, SHRINK = 1e300, 2.0**-400


@dataclass(frozen=True, eq=False)
class Encoding:
    """Labels outside a vocabulary share spare slots. That can shorten a distance, and never lengthens one.

    Under cosine the empty set has one tag of its own. Otherwise it is the zero vector, which understates its distances,
    since they depend on the other set's size. `distances` corrects for that.

    Dimensions go by kind: numbers, categories, tags, vectors. A location takes three, as a point in space.
    """

    space: Space
    vocabularies: tuple[np.ndarray, ...]  # Ascending codes: for each category feature, then each tag feature.
    spares: tuple[int, ...]
    lossless: bool  # For the rows that it was fitted on.

    @classmethod
    def fit(cls, space: Space, rows: Rows, most_slots: float = MOST_SLOTS) -> Encoding:
        tags = [rows.tags_of(j)[1] for j in range(rows.tag_spans.shape[1])]
        if most_slots == math.inf:  # Unknown tags must not share a slot with the empty set.
            tags = [np.append(codes, _EMPTY_SET) for codes in tags]
        vocabularies, spares, lossless = [], [], space.recipe.on_globe or not space.recipe.location
        for j, column in enumerate([*rows.categories.T, *tags]):
            codes, counts = np.unique(column, return_counts=True)
            overflows = len(codes) >= most_slots or not rows.size
            spare = MOST_SLOTS // 2 if overflows and j < rows.categories.shape[1] else 1
            if overflows:
                codes = np.sort(codes[np.argsort(-counts, kind="stable")[: MOST_SLOTS - spare]])
            vocabularies.append(codes)
            spares.append(spare)
            lossless &= not overflows
        return cls(space, tuple(vocabularies), tuple(spares), lossless)

    @cached_property
    def owners(self) -> np.ndarray:
        """For each dimension, the position of its feature in the recipe."""
        recipe = self.space.recipe
        by_kind, places = recipe.by_kind, {feature.name: i for i, feature in enumerate(recipe.features)}
        slots = (len(known) + spare for known, spare in zip(self.vocabularies, self.spares, strict=True))
        widths = [next(slots) if feature.slotted else feature.dims for feature in by_kind]
        return self._widened(np.repeat([places[feature.name] for feature in by_kind], widths))

    @cached_property
    def centre(self) -> np.ndarray:
        centre = self._widened(self.space.centre)
        return np.pad(centre, (0, len(self.owners) - len(centre)))

    @cached_property
    def factor(self) -> np.ndarray:
        recipe = self.space.recipe
        factor = np.array([feature.weight * feature.rules.unit(recipe.power) for feature in recipe.features])
        axes = self._widened(self.space.factor)
        if (place := recipe.place) is not None:  # No p-norm of the three may exceed their straight line.
            axes[place : place + 3] *= 3 ** min(0, 0.5 - 1 / recipe.power)
        return np.concatenate([axes, factor[self.owners[len(axes) :]]])

    def _widened(self, values: np.ndarray) -> np.ndarray:
        place = self.space.recipe.place
        return values if place is None else np.insert(values, place, values[place])

    def expand(self, rows: Rows) -> np.ndarray:
        """Prepared rows as a matrix that is not yet centred or scaled."""
        blocks, categories = [rows.numbers], rows.categories.shape[1]
        if (place := self.space.recipe.place) is not None:
            blocks = np.hsplit(rows.numbers, [place, place + 2])
            blocks[1] = earth.points(blocks[1])
        for j, (known, spare) in enumerate(zip(self.vocabularies, self.spares, strict=True)):
            if j < categories:
                blocks.append(_counts(rows.size, np.arange(rows.size), rows.categories[:, j], known, spare))
                if (unknown := rows.categories[:, j] == GAP).any():
                    blocks[-1] = np.where(unknown[:, None], np.nan, blocks[-1])
            else:
                owners, codes = rows.tags_of(j - categories)
                if self.space.recipe.cosine:
                    empty = np.flatnonzero(rows.mark_empty_sets()[:, j - categories])
                    owners, codes = np.append(owners, empty), np.append(codes, np.full(len(empty), _EMPTY_SET))
                counts = _counts(rows.size, owners, codes, known, spare)
                norms = np.where(counts > 0, counts ** (1 / self.space.recipe.power), 0)
                blocks.append(norms / np.sqrt(np.maximum(counts.sum(axis=1, keepdims=True), 1)))
        if spans := vector_spans(self.space.recipe):
            lengths = self.space.vector_lengths(rows)
            blocks += [rows.vectors[:, span] / lengths[:, j, None] for j, span in enumerate(spans)]
        return np.hstack(blocks) if len(blocks) > 1 else rows.numbers

    def encode(self, rows: Rows) -> np.ndarray:
        encoded = self.expand(rows) - self.centre
        encoded *= self.factor
        return encoded

    def distances(self, queries: Rows, rows: Rows) -> np.ndarray:
        """Between every query and every row, in float32. Exact if the vocabularies hold all their labels."""
        recipe = self.space.recipe
        with np.errstate(all="ignore"):
            if recipe.cosine:
                (q, _), (x, _) = _shrunk(self.encode(queries)), _shrunk(self.encode(rows))
                lengths = np.outer(*(_length(each) for each in (q, x)))
                dots = sum(np.outer(a, b) for a, b in zip(q.T, x.T, strict=True))
                exact = np.where(lengths == 0, 1, (lengths - dots) / lengths)
                return np.where(exact < COSINE_NOISE, 0, exact).astype(np.float32)
            return _norm(self._gaps(queries, rows), recipe.power).astype(np.float32)

    def shares(self, query: Rows, rows: Rows) -> np.ndarray:
        """Each feature's share of the distance from one query to each row: (rows, features)."""
        recipe = self.space.recipe
        if recipe.cosine:
            gaps = np.abs(to_unit(self.encode(rows)) - to_unit(self.encode(query))).T
        else:
            gaps = self._gaps(query, rows)[:, 0]
        terms = (gaps / np.maximum(gaps.max(axis=0), 1e-300)) ** recipe.power
        totals = np.zeros((len(recipe.features), rows.size))
        np.add.at(totals, self.owners, terms)
        return (totals / np.maximum(totals.sum(axis=0), 1e-300)).T

    def _gaps(self, queries: Rows, rows: Rows) -> np.ndarray:
        """(dimensions, queries, rows). Subtract first: scaling first would round close values together."""
        q, x = (np.ascontiguousarray(self.expand(each).T) for each in (queries, rows))
        gaps = x[:, None, :] - q[:, :, None]
        gaps *= self.factor[:, None, None]
        if (place := self.space.recipe.place) is not None:
            asked, own = (each.numbers[:, place : place + 2].T for each in (queries, rows))
            gaps[place : place + 3] = 0
            gaps[place] = earth.arc(*own[:, None, :], *asked[:, :, None]) * self.space.factor[place]
        recipe, query_is_empty, row_is_empty = self.space.recipe, queries.mark_empty_sets(), rows.mark_empty_sets()
        for j, feature in enumerate(recipe.of("tags")):
            # A disjoint set of the same size would differ in twice as many dimensions.
            factors = np.where(query_is_empty[:, j, None] != row_is_empty[:, j], 2 ** (1 / recipe.power), 1)
            dimensions = np.flatnonzero(self.owners == recipe.features.index(feature))
            gaps[dimensions[0] : dimensions[-1] + 1] *= factors
        gaps[np.isnan(q)] = 0  # What a query leaves open does not count.
        return np.abs(gaps, out=gaps)


def to_unit(encoded: np.ndarray) -> np.ndarray:
    encoded, squares = _shrunk(encoded)
    lengths = np.sqrt(squares)
    return encoded / np.where(lengths < ZERO_LENGTH, np.inf, lengths)[:, None]


def _shrunk(encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows in the same directions whose squared lengths do not overflow, and those squares."""
    squares = np.einsum("ij,ij->i", encoded, encoded)
    if (far := squares > LARGEST_SQUARE).any():
        return _shrunk(encoded * np.where(far, SHRINK, 1)[:, None])
    return encoded, squares


def _length(encoded: np.ndarray) -> np.ndarray:
    length = np.sqrt(np.cumsum(encoded * encoded, axis=1)[:, -1])
    return np.where(length < ZERO_LENGTH, 0, length)


def _norm(gaps: np.ndarray, p: float) -> np.ndarray:
    if p in (1, 2):
        return gaps.sum(axis=0) if p == 1 else np.sqrt(np.square(gaps, out=gaps).sum(axis=0))
    top = gaps.max(axis=0)  # Relative to the largest gap, no power overflows.
    return np.where(top == 0, 0, top * ((gaps / top) ** p).sum(axis=0) ** (1 / p))


def _counts(size: int, owners: np.ndarray, codes: np.ndarray, known: np.ndarray, spare: int) -> np.ndarray:
    """How many of each row's labels fall in each slot."""
    width = len(known) + spare
    slots = slots_among(known, codes)
    unknown = slots == len(known)
    slots[unknown] = len(known) + (codes[unknown] & 0x7FFFFFFF) % spare
    return np.bincount(owners * width + slots, minlength=size * width).reshape(size, width)
