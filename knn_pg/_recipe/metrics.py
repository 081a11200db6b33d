"""The metrics: how the differences in all features add up to one distance."""

import math
from typing import Literal, NamedTuple

from knn_pg._recipe.choices import Choices

Metric = Literal["euclidean", "manhattan", "cosine", "chebyshev", "minkowski"]


class Norm(NamedTuple):
    power: float | None  # The p of a p-norm. None: the user gives it.
    cosine: bool = False  # Rows are compared by direction, which orders them as that norm does at unit length.


METRICS = Choices(
    "metric",
    {
        "euclidean": Norm(2.0),
        "manhattan": Norm(1.0),
        "cosine": Norm(2.0, cosine=True),
        "chebyshev": Norm(math.inf),
        "minkowski": Norm(None),
    },
)
