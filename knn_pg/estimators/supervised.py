"""The classifier and the regressor."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn import neighbors
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from knn_pg._math import voting
from knn_pg._recipe.recipe import check_choice
from knn_pg._recipe.weightings import WEIGHTS
from knn_pg.errors import InvalidInput
from knn_pg.estimators.base import MATRIX, NeighborsBase


class _Voting(NeighborsBase, ABC):
    _task: str
    weights: str | Callable[[np.ndarray], Any] | None

    def fit(self, X: Any, y: Any) -> Self:
        """y is (rows,), or (rows, outputs) for several outputs or labels."""
        self._check_options()
        if not callable(self.weights):
            check_choice("weights", self.weights or "uniform", WEIGHTS)
        names = list(getattr(y, "columns", [getattr(y, "name", None)]))
        X, y = validate_data(self, X, y, multi_output=True, **MATRIX)
        if sparse.issparse(y):
            raise InvalidInput("y is sparse, which is not supported. Pass y.toarray().")
        self._targets = self._encode(y)
        self._target_names = names
        self._build(X)
        return self

    @abstractmethod
    def _encode(self, y: np.ndarray) -> np.ndarray:
        """(outputs, rows): values, or positions among the classes."""

    def _columns(self) -> list[np.ndarray]:
        """Each output as it was given."""
        return list(self._targets)

    def _votes(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The positions of each query's neighbours, and their weights."""
        if not callable(self.weights):
            found = self._search(X, beyond=WEIGHTS[self.weights or "uniform"].beyond)
            return found.positions, voting.vote_weights(found, self.weights or "uniform")
        found = self._search(X)
        weights = np.asarray(self.weights(found.distances), float)
        if weights.shape != found.distances.shape:
            raise InvalidInput(f"weights returned shape {weights.shape}. Return one weight for each distance.")
        if not (np.isfinite(weights).all() and weights.any(axis=1).all()):
            raise InvalidInput("weights gave a query only zeros, or NaN or infinity. Return finite weights above 0.")
        return found.positions, weights

    def _voting(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        if callable(self.weights):
            raise InvalidInput("SQL cannot call a weights function. Use weights='uniform' or 'distance'.")
        columns, names = self._columns(), self._target_names
        if not all(isinstance(name, str) for name in names) or len(set(names)) != len(columns):
            names = ["target"] if len(columns) == 1 else [f"target{j}" for j in range(len(columns))]
        return dict(zip(names, columns, strict=True)), {
            "task": self._task,
            "weights": self.weights or "uniform",
        }


class KNeighborsClassifier(_Voting, neighbors.KNeighborsClassifier):
    """A vote among the k nearest rows, as in scikit-learn. A tied vote goes to the smallest label."""

    _task = "classification"

    def predict(self, X: Any) -> np.ndarray:
        """(queries,) or (queries, outputs). With X=None, each fitted row is predicted from the others."""
        positions, weights = self._votes(X)
        columns = [
            classes[voting.classify(labels[positions], weights, len(classes))]
            for labels, classes in zip(self._targets, self._classes, strict=True)
        ]
        return np.column_stack(columns) if self.outputs_2d_ else columns[0]

    def predict_proba(self, X: Any) -> Any:
        """(queries, classes) in the order of `classes_`; with several outputs, a list of those."""
        positions, weights = self._votes(X)
        tables = [
            voting.probabilities(labels[positions], weights, len(classes))
            for labels, classes in zip(self._targets, self._classes, strict=True)
        ]
        return tables if self.outputs_2d_ else tables[0]

    def _encode(self, y: np.ndarray) -> np.ndarray:
        several = y.ndim == 2 and y.shape[1] > 1
        y = y if several else column_or_1d(y, warn=True)
        self._classes, labels = zip(*map(_classes_and_labels, np.atleast_2d(y.T)), strict=True)
        self.classes_ = list(self._classes) if several else self._classes[0]
        self.outputs_2d_ = several
        return np.array(labels)

    def _columns(self) -> list[np.ndarray]:
        return [classes[labels] for labels, classes in zip(self._targets, self._classes, strict=True)]


class KNeighborsRegressor(_Voting, neighbors.KNeighborsRegressor):
    """The mean target of the k nearest rows, as in scikit-learn."""

    _task = "regression"

    def predict(self, X: Any) -> np.ndarray:
        """Shaped as y was. With X=None, each fitted row is predicted from the others."""
        positions, weights = self._votes(X)
        columns = [voting.regress(values[positions], weights) for values in self._targets]
        return columns[0] if self._flat else np.column_stack(columns)

    def _encode(self, y: np.ndarray) -> np.ndarray:
        self._flat = y.ndim == 1
        return np.array(y.T, float, order="C", ndmin=2)


def _classes_and_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if y.dtype != object or set(map(type, y)) != {str}:
        check_classification_targets(y)
        return np.unique(y, return_inverse=True)
    # NumPy would sort every row's text, which takes longer than building the tree.
    places = {label: place for place, label in enumerate(sorted(set(y)))}
    return np.array(list(places), object), np.fromiter(map(places.__getitem__, y), np.int64, len(y))
