"""Exact, always fresh k-nearest neighbours inside Postgres."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from knn_pg.errors import (
    AlreadyExists,
    InvalidInput,
    KnnError,
    ModelChanged,
    NeedsRefresh,
    NotFound,
    NotInstalled,
    PermissionDenied,
    ServerError,
)

if TYPE_CHECKING:
    from knn_pg import aio, alembic, reference
    from knn_pg._recipe.metrics import Metric
    from knn_pg._recipe.recipe import Missing, Task
    from knn_pg._recipe.scalings import Scaling
    from knn_pg._recipe.weightings import Weighting
    from knn_pg.database import Database, connect, embedded
    from knn_pg.estimators import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
    from knn_pg.model import Model
    from knn_pg.results import Evaluation, Explanation, Loaded, Neighbor, Predicted, Shapes, Status, Tuning, Written

__all__ = [
    "AlreadyExists",
    "Database",
    "Evaluation",
    "Explanation",
    "InvalidInput",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KnnError",
    "Loaded",
    "Metric",
    "Missing",
    "Model",
    "ModelChanged",
    "NearestNeighbors",
    "NeedsRefresh",
    "Neighbor",
    "NotFound",
    "NotInstalled",
    "PermissionDenied",
    "Predicted",
    "Scaling",
    "ServerError",
    "Shapes",
    "Status",
    "Task",
    "Tuning",
    "Weighting",
    "Written",
    "aio",
    "alembic",
    "connect",
    "embedded",
    "reference",
]

_MODULES = {
    **dict.fromkeys(("Database", "connect", "embedded"), "database"),
    **dict.fromkeys(("KNeighborsClassifier", "KNeighborsRegressor", "NearestNeighbors"), "estimators"),
    **dict.fromkeys(("Evaluation", "Explanation", "Loaded", "Neighbor", "Predicted", "Status", "Tuning"), "results"),
    **dict.fromkeys(("Shapes", "Written"), "results"),
    **dict.fromkeys(("Missing", "Task"), "_recipe.recipe"),
    "Metric": "_recipe.metrics",
    "Model": "model",
    "Scaling": "_recipe.scalings",
    "Weighting": "_recipe.weightings",
}


if not TYPE_CHECKING:  # A checker that saw this would take any misspelt name for one of ours.

    def __getattr__(name: str) -> Any:
        """Each name is imported on first use, so that importing the package loads no other library."""
        if name in ("aio", "alembic", "reference"):
            return import_module(f"knn_pg.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'knn_pg' has no attribute {name!r}")
        return getattr(import_module(f"knn_pg.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
