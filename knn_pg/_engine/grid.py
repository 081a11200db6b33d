"""Long sketches as 16-bit integers. They take half the memory, and are measured four times as fast."""

import math
from typing import NamedTuple

import numpy as np

from knn_pg._engine.simd import CHUNK

_STEPS = 16_000  # To the edge. Twice a value then fits in 16 bits, and a squared distance in 32.


class Grid(NamedTuple):
    step: float
    error: float  # How many steps farther apart two sketches can get by rounding.

    @classmethod
    def fit(cls, sketches: np.ndarray) -> Grid:
        lengths = _lengths(sketches)
        edge = min(lengths.max(), 8 * np.median(lengths) or math.inf) or 1  # An outlier must not make it coarse.
        return cls(float(edge) / _STEPS, math.sqrt(sketches.shape[1]) + 1)

    def snap(self, sketches: np.ndarray) -> np.ndarray:
        """In whole steps. Those beyond the edge are pulled onto it, which only shortens distances."""
        steps = np.maximum(self.step, _lengths(sketches) / _STEPS)[:, None]
        snapped = np.divide(sketches, steps, out=np.empty_like(sketches), casting="same_kind")
        return np.rint(snapped, out=snapped)


def pack(snapped: np.ndarray, factor: int) -> np.ndarray:
    """Cells of 32 bits, typed as the tree's floats: for each chunk its values times `factor`, then its squared length.

    So a row's cells with a factor of 1, and a query's with -2, give a squared distance by multiplying and adding.
    """
    count, dims = snapped.shape
    values = np.zeros((count, -(-dims // CHUNK), CHUNK), np.int16)
    values.reshape(count, values.shape[1] * CHUNK)[:, :dims] = snapped
    squares = np.einsum("ijk,ijk->ij", values, values, dtype=np.int32)
    values *= factor
    cells = np.concatenate([values.view(np.int32), squares[:, :, None]], axis=2)
    return cells.reshape(count, cells.shape[1] * cells.shape[2]).view(np.float32)


def _lengths(sketches: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", sketches, sketches, dtype=float)))
