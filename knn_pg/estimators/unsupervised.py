"""NearestNeighbors, with its radius queries."""

from typing import Any, Self

import numpy as np
from sklearn import neighbors
from sklearn.utils.validation import validate_data

from knn_pg.estimators.base import MATRIX, NeighborsBase
from knn_pg.estimators.parameters import check_radius

_FIRST_K = 32
_GROWTH = 8
_NEIGHBOURS_AT_ONCE = 1 << 22


class NearestNeighbors(NeighborsBase, neighbors.NearestNeighbors):
    """Exact neighbour search, with the arguments and methods of scikit-learn's class of this name."""

    radius: float

    def fit(self, X: Any, y: Any = None) -> Self:
        self._check_options()
        if self.radius is not None:
            check_radius(self.radius)
        self._build(validate_data(self, X, **MATRIX))
        return self

    def radius_neighbors(
        self,
        X: Any = None,
        radius: float | None = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """For each query, an array of distances and one of row positions; always nearest first.

        A row at exactly the radius counts. With no X, no fitted row is its own neighbour.
        """
        distances, positions, counts = self._within(X, radius)
        ragged = _ragged(positions, counts)
        return (_ragged(distances, counts), ragged) if return_distance else ragged

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: float | None = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """A sparse (queries, fitted rows) matrix of ones or, with mode="distance", of distances."""
        return self._graph(*self._within(X, radius), mode)

    def _within(self, X: Any, radius: float | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All the distances and positions, query after query, and how many each query has."""
        queries = self._queries(X)
        radius = check_radius(self.radius if radius is None else radius)
        # Rounded as distances are, or a row at exactly 0.1 would fall outside a radius of 0.1.
        rounded = float(np.float32(min(radius, 3e38)))
        pending, k, parts = np.arange(queries.size), _FIRST_K, []
        while len(pending):
            k, again = min(k, self.n_samples_fit_), []
            for asking in np.array_split(pending, -(-len(pending) * k // _NEIGHBOURS_AT_ONCE)):
                distances, positions = self._index.search(queries.take(asking), k, radius=rounded)
                full = (positions[:, -1] >= 0) & (k < self.n_samples_fit_)  # There may be more.
                kept = (positions >= 0) & ~full[:, None]
                if X is None:
                    kept &= positions != asking[:, None]
                parts.append((np.repeat(asking, kept.sum(axis=1)), distances[kept], positions[kept]))
                again.append(asking[full])
            pending, k = np.concatenate(again), k * _GROWTH
        owners, distances, positions = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(owners, kind="stable")
        return (
            np.minimum(distances[order], radius),
            positions[order],
            np.bincount(owners, minlength=queries.size),
        )


def _ragged(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.fromiter(np.split(values, np.cumsum(counts)[:-1]), object, len(counts))
