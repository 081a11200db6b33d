"""The nearest rows of many queries."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Found(NamedTuple):
    """(queries, k), nearest first. Where there are too few rows, distances are inf and positions -1."""

    distances: np.ndarray
    positions: np.ndarray

    def first(self, k: int) -> Found:
        return Found(self.distances[:, :k], self.positions[:, :k])

    def merge(self, queries: np.ndarray, more: Found, order: np.ndarray | None = None) -> None:
        """In place: those queries also found `more`, among other rows.

        A tie goes to the earlier position, or by an `order` of each query's old neighbours and then its new ones.
        """
        fresh = self.positions[queries, 0] < 0
        self.distances[queries[fresh]], self.positions[queries[fresh]] = more.distances[fresh], more.positions[fresh]
        some = ~fresh & (more.positions[:, 0] >= 0)
        distances, positions = (np.hstack([old[queries[some]], new[some]]) for old, new in zip(self, more, strict=True))
        ties = np.where(positions < 0, np.int64(0xFFFFFFFF), positions if order is None else order[some])
        ranks = distances.astype(np.float32).view(np.int32).astype(np.int64) << 32 | ties
        best = np.argsort(ranks, axis=1, kind="stable")[:, : self.positions.shape[1]]
        self.distances[queries[some]] = np.take_along_axis(distances, best, 1)
        self.positions[queries[some]] = np.take_along_axis(positions, best, 1)

    def without(self, own: np.ndarray) -> Found:
        """One fewer for each query: the row at its position in `own` or, if that is absent, the last."""
        dropped = self.positions == own[:, None]
        dropped &= self.positions >= 0
        dropped[:, -1] |= ~dropped.any(axis=1)
        return Found(*(each[~dropped].reshape(len(own), dropped.shape[1] - 1) for each in self))


class Pairs(NamedTuple):
    """Query indices and row positions side by side, in any order."""

    queries: np.ndarray
    positions: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[Pairs]) -> Pairs:
        empty = cls(np.empty(0, np.int64), np.empty(0, np.int64))
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))
