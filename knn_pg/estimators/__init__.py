"""Drop-ins for scikit-learn's estimators of the same names. They fit in memory and need no server."""

from knn_pg.estimators.supervised import KNeighborsClassifier, KNeighborsRegressor
from knn_pg.estimators.unsupervised import NearestNeighbors

__all__ = ["KNeighborsClassifier", "KNeighborsRegressor", "NearestNeighbors"]
