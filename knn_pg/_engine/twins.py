"""Rows that are equal in every feature. Only the first k of them can be among anyone's k nearest."""

from typing import NamedTuple

import numpy as np

from knn_pg._math.rows import Rows

_SAMPLE = 2000


class Twins(NamedTuple):
    positions: np.ndarray  # Equal rows side by side, each run in key order.
    firsts: np.ndarray  # For each of those, the index at which its run starts.

    @classmethod
    def find(cls, rows: Rows, positions: np.ndarray, sketches: np.ndarray) -> Twins | None:
        """None unless there are many."""
        mixing = np.sqrt(np.arange(2, sketches.shape[1] + 2) + np.pi)
        sample = np.einsum("ij,j->i", sketches[:: max(1, len(sketches) // _SAMPLE)], mixing)
        counts = np.unique(sample, return_counts=True)[1]
        if len(counts) > 0.95 * len(sample) and counts.max() < 4:
            return None
        positions = positions[np.argsort(np.einsum("ij,j->i", sketches, mixing), kind="stable")]
        repeats = positions[1:] > positions[:-1]
        # Sets whose codes have one sum are as surely equal as labels of one code are.
        tags = np.diff(np.append(0, np.cumsum(rows.tags))[rows.tag_spans], axis=2)[:, :, 0]
        for column in (*rows.numbers.T, *rows.categories.T, *tags.T, *rows.vectors.T):
            values = column[positions]
            repeats &= values[1:] == values[:-1]
        for moments in rows.moments.T[:1]:  # A twin stands in for another only if it is no later.
            repeats &= moments[positions[1:]] >= moments[positions[:-1]]
        starts = np.where(np.append(False, repeats), 0, np.arange(len(positions)))
        return cls(positions, np.maximum.accumulate(starts))

    def first(self, k: int, allowed: np.ndarray) -> np.ndarray:
        """`allowed`, without the rows that have k allowed twins before them."""
        counted = allowed[self.positions]
        before = np.cumsum(counted) - counted
        kept = allowed.copy()
        kept[self.positions[before - before[self.firsts] >= k]] = False
        return kept
