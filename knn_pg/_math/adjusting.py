"""Correct each neighbour's part in a prediction for how it differs from the query. Arrays are (queries, k)."""

from typing import Any, NamedTuple

import numpy as np

from knn_pg._math.additive import Additive
from knn_pg._math.voting import tally


class Expected(NamedTuple):
    """What the additive model makes of one target: an amount, or the chance of each class."""

    queries: np.ndarray
    neighbours: np.ndarray  # (queries, k), and for classes one more axis.
    slots: np.ndarray | None = None  # Each neighbour's class among those.
    relative: bool = False  # They are logarithms of amounts.

    @classmethod
    def of(
        cls, shapes: Additive, target: int, asked: np.ndarray, near: np.ndarray, codes: Any, labels: np.ndarray
    ) -> Expected:
        """From the scores of the queries and of their neighbours. Their `labels` are places among the `codes`."""
        own = shapes.outputs_of(target)
        if not shapes.classes:
            unit = shapes.units[target]
            return cls(asked[..., target] * unit, near[..., target] * unit, None, bool(shapes.relative[target]))
        return cls(_chances(asked[..., own]), _chances(near[..., own]), shapes.slots_of(target, codes)[labels])

    def adjust(self, targets: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As knn._adjusted_amounts and knn._adjusted_votes do. These may be just the nearest of the neighbours."""
        near = self.neighbours[:, : targets.shape[1]]
        if self.slots is None:
            change = self.queries[:, None] - near
            return targets * np.exp(change.clip(-50, 50)) if self.relative else targets + change, weights
        slots, classes = self.slots[:, : targets.shape[1]], self.queries.shape[1]
        sums, squares = weights.sum(axis=1), np.einsum("ij,ij->i", weights, weights)
        weights = weights * (sums / np.maximum(squares, 1e-300))[:, None]
        observed = tally(slots, weights, classes + 1)[:, :-1]
        expected = (weights[:, None, :] @ near)[:, 0]
        factors = self.queries * (observed + 1) / (expected + 1) / np.maximum(observed, 1e-300)
        factors = np.column_stack([factors, 1 / np.maximum(weights.sum(axis=1), 1)])
        return targets, weights * np.take_along_axis(factors, slots, 1)


def _chances(scores: np.ndarray) -> np.ndarray:
    """Classes along the first axis while they are summed, since NumPy is slow along a short last one."""
    odds = np.zeros((scores.shape[-1] + 1, *scores.shape[:-1]))
    odds[1:] = np.moveaxis(scores, -1, 0)
    odds = np.exp(np.maximum(odds - odds.max(axis=0), -50))
    return np.ascontiguousarray(np.moveaxis(odds / odds.sum(axis=0), 0, -1))
