"""An additive model of the target: a shape for each number and category, which add up."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from knn_pg._math.rows import Rows

MOST_KNOTS = 20  # As knn._stride has it.


@dataclass(frozen=True, eq=False)
class Additive:
    """Numbers come first, then categories. A number's shape is straight between its knots, and level beyond them.

    A feature's `values` are (1 + outputs, its knots or codes + 1). The first row holds its positions, which learned
    distances are measured between. The last column is for a missing number, or any other label.
    An amount has one output. A target of classes has the log-odds of each class against its first.
    """

    knots: list[np.ndarray]
    codes: list[np.ndarray]  # Ascending.
    values: list[np.ndarray]
    spreads: np.ndarray  # The deviation of each feature's position over the rows.
    intercepts: np.ndarray
    units: np.ndarray  # What an output is multiplied by to give an amount,
    relative: np.ndarray  # or, where this is true, its logarithm.
    classes: list[np.ndarray]  # For each target, the codes of its labels. 0 stands for all the rarest.

    def positions(self, rows: Rows) -> np.ndarray:
        positions = np.empty((rows.size, len(self.values)))
        for some in _blocks(rows.size):
            positions[some] = np.vstack(list(self._at(rows.take(some), slice(1)))).T
        return positions

    def stretched(self) -> Additive:
        """With each number's position the way travelled along its shape, so that its values keep their order."""
        values = [each.copy() for each in self.values]
        for own in (each[0] for each in values[: len(self.knots)]):
            travelled = np.round(np.abs(np.diff(own[:-1], prepend=0)).cumsum(), 9)
            own[:] = np.append(travelled, travelled[np.abs(own[:-1] - own[-1]).argmin()])
        return replace(self, values=values)

    def effects(self, rows: Rows) -> np.ndarray:
        """(features, rows, outputs)."""
        effects = np.array([own.T for own in self._at(rows, slice(1, None))])
        return effects.reshape(len(self.values), rows.size, len(self.units)) * self.units

    def scores(self, rows: Rows) -> np.ndarray:
        """(rows, outputs), added up in SQL's order."""
        scores = np.repeat(self.intercepts[:, None], rows.size, axis=1)
        for some in _blocks(rows.size):
            for own in self._at(rows.take(some), slice(1, None)):
                scores[:, some] += own
        return np.ascontiguousarray(scores.T)

    def outputs_of(self, target: int) -> slice:
        sizes = [len(codes) - 1 for codes in self.classes] or [1] * len(self.units)
        return slice(sum(sizes[:target]), sum(sizes[: target + 1]))

    def slots_of(self, target: int, codes: np.ndarray) -> np.ndarray:
        """Where these labels are among the target's classes; after the last if they have no shape."""
        known = self.classes[target]
        order = np.argsort(known)
        return np.append(order, len(known))[slots_among(known[order], codes)]

    def to_json(self) -> dict[str, Any]:
        return {name: [part.tolist() for part in each] for name, each in vars(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Additive:
        types = {"knots": float, "values": float, "codes": np.int64, "classes": np.int64}
        lists = {name: [np.array(each, type) for each in stored[name]] for name, type in types.items()}
        arrays = {name: np.array(stored[name], float) for name in ("spreads", "intercepts", "units")}
        return cls(**lists, **arrays, relative=np.array(stored["relative"], bool))  # type: ignore[arg-type]

    def _at(self, rows: Rows, which: slice) -> Iterator[np.ndarray]:
        for knots, values, x in zip(self.knots, self.values, rows.numbers.T.copy(), strict=False):
            yield _curve(knots, values[which], x)
        for codes, values, labels in zip(self.codes, self.values[len(self.knots) :], rows.categories.T, strict=True):
            yield values[which].take(slots_among(codes, labels), axis=1)


def _blocks(size: int) -> Iterator[slice]:
    """Small enough to stay in the cache."""
    return (slice(start, start + 16_384) for start in range(0, size, 16_384))


def slots_among(known: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The place of each code among the ascending known ones; after the last if it is not there."""
    slots = np.searchsorted(known, codes)
    slots[np.append(known, 0)[slots] != codes] = len(known)
    return slots


def pieces_of(knots: np.ndarray, x: np.ndarray) -> np.ndarray:
    """How many knots each value has reached. With so few, comparing is quicker than a binary search."""
    pieces = np.zeros(len(x), np.int8)
    for knot in knots:
        pieces += (x >= knot).view(np.int8)
    return pieces.astype(np.intp)


def _curve(knots: np.ndarray, values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """In the very steps of knn._shapes_of and knn._at_number, so that SQL gets the same last digit."""
    y, slopes = values[:, :-1], np.zeros((len(values), len(knots) + 1))
    slopes[:, 1:-1] = np.diff(y) / np.diff(knots)
    levels = np.hstack([y[:, :1], y - slopes[:, 1:] * knots])
    pieces = pieces_of(knots, x)
    found = levels.take(pieces, axis=1) + slopes.take(pieces, axis=1) * (x + 1e-100)
    found[:, np.isnan(x)] = values[:, -1:]
    return found
