"""What the three estimators share: an index over the fitted rows, and k-nearest queries."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.utils.validation import check_is_fitted, validate_data

from knn_pg._engine.index import Index
from knn_pg._math.found import Found
from knn_pg._math.rows import Rows
from knn_pg._math.scaling import Space
from knn_pg._recipe.recipe import Feature, Recipe, check_choice, check_positive
from knn_pg.errors import InvalidInput
from knn_pg.estimators.parameters import check_hints, dense, metric_and_p
from knn_pg.estimators.storing import store

MATRIX = {"accept_sparse": "csr", "dtype": "numeric"}


class NeighborsBase:
    """Replaces the search of the scikit-learn class that follows it among an estimator's bases.

    The estimators subclass scikit-learn's because other libraries, such as imbalanced-learn, dispatch on `isinstance`.
    """

    # scikit-learn reads these, and `_fit_X`, from an instance of its classes that is passed in place of X.
    _fit_method = "brute"
    _tree = None

    n_neighbors: int
    algorithm: str
    leaf_size: int
    metric: str
    p: float
    metric_params: dict[str, Any] | None
    n_jobs: int | None

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Distances and row positions, each (queries, k). A tie goes to the earlier row.

        With no X, the queries are the fitted rows, and none is its own neighbour.
        """
        found = self._search(X, n_neighbors)
        return tuple(found) if return_distance else found.positions

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Any:
        """A sparse (queries, fitted rows) matrix of ones or, with mode="distance", of distances."""
        distances, positions = self._search(X, n_neighbors)
        counts = np.full(len(positions), positions.shape[1])
        return self._graph(distances.ravel(), positions.ravel(), counts, mode)

    def to_model(self, db: Any, name: str, *, table: str | None = None, replace: bool = False) -> Any:
        """Store the fitted rows with keys 1 to n, and return a model with the same neighbors and options.

        The table is `<name>_rows` unless one is named. `replace` overwrites both the table and the model.
        """
        check_is_fitted(self)
        recipe = self._index.space.recipe
        names = list(getattr(self, "feature_names_in_", [feature.name for feature in recipe.features]))
        features = dict(zip(names, self._index.rows.numbers.T, strict=True))
        targets, options = self._voting()
        options |= {"k": self.n_neighbors, "metric": recipe.metric, "p": recipe.p, "scaling": "none"}
        table = f"{name}_rows" if table is None else table
        return store(db, name, table, features, targets, options, replace)

    @property
    def _fit_X(self) -> np.ndarray:
        return np.asarray(self._index.rows.numbers)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_index")

    def _voting(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """The target columns of a stored model, and the options that go with them."""
        return {}, {}

    def _check_options(self) -> None:
        check_hints(self.algorithm, self.leaf_size, self.n_jobs)
        metric_and_p(self.metric, self.p, self.metric_params)
        if self.n_neighbors is not None:
            check_positive("n_neighbors", self.n_neighbors)

    def _build(self, X: Any) -> None:
        metric, p = metric_and_p(self.metric, self.p, self.metric_params)
        rows = Rows.of(dense(X))
        features = tuple(Feature(f"x{j}", scaling="none") for j in range(X.shape[1]))
        # Unscaled features leave nothing to fit, so no row need be read.
        space = Space.fit(Recipe(features, metric=metric, p=p), rows.take(slice(0)))
        self._index = Index(space, rows, np.ones(rows.size, bool))
        self.effective_metric_ = metric if self.metric in ("minkowski", "p") else self.metric
        self.effective_metric_params_ = {} if p is None else {"p": p}
        self.n_samples_fit_ = rows.size

    def _queries(self, X: Any) -> Rows:
        check_is_fitted(self)
        return self._index.rows if X is None else Rows.of(dense(validate_data(self, X, reset=False, **MATRIX)))

    def _search(self, X: Any, k: int | None = None, beyond: int = 0) -> Found:
        queries = self._queries(X)
        k = check_positive("n_neighbors", self.n_neighbors if k is None else k)
        if k > (most := self.n_samples_fit_ - (X is None)):
            raise InvalidInput(
                f"n_neighbors = {k}, but with n_samples_fit = {self.n_samples_fit_} a query has only {most} "
                "possible neighbours. Lower n_neighbors, or fit on more rows."
            )
        if X is None:
            return self._index.search(queries, k + beyond + 1).without(np.arange(queries.size))
        return self._index.search(queries, k + beyond)

    def _graph(self, distances: np.ndarray, positions: np.ndarray, counts: np.ndarray, mode: str) -> Any:
        check_choice("mode", mode, ("connectivity", "distance"))
        values = distances if mode == "distance" else np.ones(len(positions))
        kind = sparse.csr_array if get_config().get("sparse_interface") == "sparray" else sparse.csr_matrix
        return kind((values, positions, np.append(0, np.cumsum(counts))), (len(counts), self.n_samples_fit_))
