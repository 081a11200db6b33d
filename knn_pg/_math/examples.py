"""Rows with their targets: what a model is scored, tuned and calibrated on."""

from typing import Any, NamedTuple

import numpy as np

from knn_pg._math.rows import Rows


class Examples(NamedTuple):
    """The rows that can vote, not yet prepared. They are read in key order."""

    rows: Rows
    targets: np.ndarray  # (rows, targets): float64 values, or int64 positions in `classes`
    classes: tuple[np.ndarray, ...] = ()  # For each target its labels, smallest first. Empty for a regression.
    groups: np.ndarray | None = None  # Under `same=`, an int64 for each row.
    codes: tuple[np.ndarray, ...] = ()  # Of the `classes`.
    clusters: np.ndarray | None = None  # Rows that share one are never on both sides of a fold.
    drawn_from: int | None = None  # If only a sample was read, how many rows there are.
    keys: np.ndarray | None = None  # Their hashes sample large ties. If None, a row's position is its key.

    def take(self, which: Any) -> Examples:
        optional = self.groups, self.clusters, self.keys
        groups, clusters, keys = (None if each is None else each[which] for each in optional)
        rows, targets = self.rows.take(which), self.targets[which]
        return self._replace(rows=rows, targets=targets, groups=groups, clusters=clusters, keys=keys)

    def sample(self, most: int) -> Examples:
        """The same rows every time."""
        if self.rows.size <= most:
            return self
        return self.take(np.sort(np.random.default_rng(0).choice(self.rows.size, most, replace=False)))
