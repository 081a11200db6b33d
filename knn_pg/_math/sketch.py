"""Short float32 vectors whose distances are lower bounds of the true ones. Indexes hold only these."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knn_pg._math.encoding import COSINE_NOISE, Encoding, to_unit
from knn_pg._math.rows import Rows
from knn_pg._math.scaling import Space

LARGEST = 1e15  # Clamping only shortens distances, and keeps their squares within float32.
LARGEST_HALF = 65000
MOST_DIMS = 1900  # A longer vector does not fit in a Postgres page.
_MOST_STORED = 16_000  # pgvector takes no more, so SQL projects only the first ones.
NARROW = 64
# Added to the norm of what a projection leaves out. Without it that norm is the root of a rounding error.
SMOOTHING = 1e-3
# A projection keeps this share of the variance, in at most so many dimensions. Postgres reads every one of them,
# while the kernels give up on a row as soon as its first ones rule it out. A graph must steer by them.
_FOR_CELLS, _FOR_GRAPH, _IN_PROCESS = (0.87, 255), (0.95, 383), (0.97, 383)
_VALUES_AT_ONCE = 1 << 18


class Tolerance(NamedTuple):
    """A row within d of a query has a sketch within d * stretch + per_length * |query's sketch| + floor."""

    stretch: float
    per_length: float
    floor: float


@dataclass(frozen=True, eq=False)
class Sketcher:
    encoding: Encoding
    origin: np.ndarray  # Centred, or large values such as timestamps would collapse in float32.
    basis: np.ndarray | None  # Principal components, as rows.
    half: bool = False  # Rounded to float16, which halves what a search must read.

    @classmethod
    def fit(cls, space: Space, rows: Rows, *, stored: bool, turned: bool = True) -> Sketcher:
        """`stored`: for Postgres. In the process, boxes gain from turning even narrow rows to their principal axes.

        Unless they may be `turned`, each dimension stays one feature's, so that a query can leave it open.
        """
        encoding = Encoding.fit(space, rows)
        dims = len(encoding.owners)
        sample = _encode(encoding, rows.take(slice(None, None, max(1, rows.size // (2 * min(dims, 1000) + 1000)))))
        if stored:
            dims, sample = min(dims, _MOST_STORED), sample[:, :_MOST_STORED]
        if not len(sample):
            return cls(encoding, np.zeros(dims), None)
        origin = (
            np.median(sample, axis=0) if dims <= NARROW else sample.mean(axis=0).clip(-LARGEST, LARGEST).astype("f")
        )
        if not turned or space.recipe.power != 2 or (dims <= NARROW and stored):
            return cls(encoding, origin, None)
        sample = np.clip(sample - origin, -LARGEST, LARGEST)
        basis = _components(
            sample, *((_FOR_GRAPH if space.recipe.search_recall else _FOR_CELLS) if stored else _IN_PROCESS)
        )
        suits_half = 0.01 < np.median(np.linalg.norm(sample, axis=1)) < LARGEST_HALF / 4
        return cls(encoding, origin, basis, bool(stored and basis is not None and suits_half))

    @property
    def projects(self) -> bool:
        return self.basis is not None and len(self.basis) < len(self.origin)

    @property
    def dims(self) -> int:
        return min(len(self.origin), MOST_DIMS) if self.basis is None else len(self.basis) + self.projects

    @property
    def faithful(self) -> bool:
        """Whether nothing is lost but rounding."""
        return self.encoding.lossless and self.dims == len(self.origin) and not self.projects

    def tolerance(self, norm: float) -> Tolerance:
        """For sketches that are compared under the p-norm `norm`."""
        recipe = self.encoding.space.recipe
        differing = sum(feature.rules.differing for feature in recipe.features) + recipe.location
        differing = self.dims if math.isinf(differing) else differing
        stretch = differing ** max(0.0, 1 / norm - 1 / recipe.power)
        rounding = 1.5e-3 if self.half else 5e-4 if self.projects else 2.0**-21
        floor = 1e-18 + 2.0**-48 * float(np.abs(self.origin).sum() + recipe.cosine)
        # The smallest float16 values lie far apart, and SQL brings a lone vector to unit length in float32.
        floor += 2e-6 * (self.half or (recipe.lone_vector and recipe.cosine))
        return Tolerance(stretch * (1 + 3 * rounding + 2.0**-22 * self.dims), rounding, floor)

    def reach(self, sketches: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """The most by which, in any one dimension, the sketch of a row at such a distance differs from its query's."""
        stretch, per_length, floor = self.tolerance(math.inf)
        if self.encoding.space.recipe.cosine:
            distances = np.sqrt(2 * (distances + 2 * COSINE_NOISE))
        lengths = np.linalg.norm(np.fmax(np.abs(sketches), 0, dtype=float), axis=1)
        return np.asarray(distances * stretch + per_length * lengths + floor)

    def sketch(self, rows: Rows) -> np.ndarray:
        sketches = np.empty((rows.size, self.dims), np.float32)
        step = max(256, _VALUES_AT_ONCE // len(self.origin))
        for start in range(0, rows.size, step):
            x = _encode(self.encoding, rows.take(slice(start, start + step)))[:, : len(self.origin)]
            x -= self.origin
            sketches[start : start + step] = self._shorten(np.clip(x, -LARGEST, LARGEST, out=x))
        return self.rounded(sketches)

    def rounded(self, sketches: np.ndarray) -> np.ndarray:
        """To values that the stored type holds exactly."""
        if not self.half:
            return sketches
        # Pulled into a ball. Clamping each value would leave the others with rounding errors beyond the tolerance.
        lengths = np.sqrt(np.einsum("ij,ij->i", sketches, sketches))[:, None]
        return (sketches * (LARGEST_HALF / np.maximum(lengths, LARGEST_HALF))).astype("e").astype("f")

    def _shorten(self, x: np.ndarray) -> np.ndarray:
        if self.basis is None:
            return x[:, :MOST_DIMS]
        if not self.projects:
            return np.einsum("ij,jk->ik", x, self.basis.T.copy())  # BLAS would leave threads spinning.
        kept = x.astype(np.float32) @ self.basis.T
        whole, part = (np.einsum("ij,ij->i", each, each, dtype=float) for each in (x, kept))
        return np.column_stack([kept, np.sqrt(np.maximum(whole * (1 + SMOOTHING) - part, 0))])


def _encode(encoding: Encoding, rows: Rows) -> np.ndarray:
    encoded = encoding.encode(rows)
    return to_unit(encoded) if encoding.space.recipe.cosine else encoded


def _components(sample: np.ndarray, variance: float, most: int) -> np.ndarray | None:
    count, dims = sample.shape
    if dims <= MOST_DIMS:
        spreads, axes = np.linalg.eigh(sample.T @ sample)
        spreads, axes = spreads[::-1], axes.T[::-1]
    else:
        # Too wide to decompose whole: take what one round of subspace iteration finds.
        probes = np.random.default_rng(0).standard_normal((count, min(count, most + 64)))
        span = np.linalg.qr(sample.T @ (sample @ np.linalg.qr(sample.T @ probes).Q)).Q
        _, singular, turn = np.linalg.svd(sample @ span, full_matrices=False)
        spreads, axes = singular**2, turn @ span.T
    if dims <= NARROW:
        return np.ascontiguousarray(axes)
    needed = int(np.searchsorted(np.cumsum(spreads), variance * np.square(sample).sum()))
    kept = min(most, dims - 1, needed | 31)  # Short of a multiple of 32: the norm of the rest takes the last place.
    return np.ascontiguousarray(axes[:kept], np.float32)
