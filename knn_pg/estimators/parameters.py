"""scikit-learn's arguments in our terms. Whatever we lack is refused."""

import math
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from knn_pg._recipe.metrics import METRICS
from knn_pg._recipe.recipe import check_choice, check_positive, is_number
from knn_pg._recipe.rules import MAX_P
from knn_pg.errors import InvalidInput

MOST_DENSE_VALUES = 1 << 27  # 1 GiB.
LARGEST_VALUE = 1e30  # Distances are rounded to float32, which ends at 3e38.

_ALIASES = {
    "l2": "euclidean",
    "l1": "manhattan",
    "cityblock": "manhattan",
    "infinity": "chebyshev",
    "p": "minkowski",
}
_NAMED_POWERS = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"}


def metric_and_p(metric: Any, p: Any, metric_params: Any) -> tuple[str, float | None]:
    """As in scikit-learn, only Minkowski looks at p."""
    if metric_params:
        raise InvalidInput("metric_params is not supported. Pass p= itself, or weight the columns beforehand.")
    check_choice("metric", metric, [*METRICS, *_ALIASES])
    if (name := _ALIASES.get(metric, metric)) != "minkowski":
        return name, None
    if not is_number(p, 1, MAX_P) and p != math.inf:
        raise InvalidInput(f"p is {p!r}. Give a number from 1 to {MAX_P}, or infinity.")
    return (_NAMED_POWERS[p], None) if p in _NAMED_POWERS else (name, float(p))


def check_hints(algorithm: Any, leaf_size: Any, n_jobs: Any) -> None:
    """These change no answer, so any value that scikit-learn takes will do."""
    check_choice("algorithm", algorithm, ("auto", "ball_tree", "kd_tree", "brute"))
    check_positive("leaf_size", leaf_size)
    if n_jobs is not None and not isinstance(n_jobs, Integral):
        raise InvalidInput(f"n_jobs is {n_jobs!r}. Give a whole number, or None.")


def check_radius(given: Any) -> float:
    if not is_number(given, 0, math.inf):
        raise InvalidInput(f"radius is {given!r}. Give a distance of 0 or more.")
    return float(given) if is_number(given, 0, 1e300) else math.inf


def dense(x: Any) -> np.ndarray:
    """A validated matrix as an array that the engine can search."""
    if sparse.issparse(x):
        if math.prod(x.shape) > MOST_DENSE_VALUES:
            raise InvalidInput(
                f"A sparse matrix is made dense, and {x.shape[0]:,} x {x.shape[1]:,} is over the limit of "
                f"{MOST_DENSE_VALUES:,} values. Reduce its columns first, with TruncatedSVD for example."
            )
        x = x.toarray()
    if max(float(x.max()), -float(x.min())) > LARGEST_VALUE:
        raise InvalidInput(f"X holds a value beyond {LARGEST_VALUE:g}. Scale its columns first.")
    return np.asarray(x)
