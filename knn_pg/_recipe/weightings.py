"""The weightings: how much each neighbour's vote counts.

Each takes the distances, (queries, k) and nearest first, and which of those neighbours exist. An absent one gets 0.
NumPy is imported where it is used, since a single search never loads it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from knn_pg._recipe.choices import Choices

if TYPE_CHECKING:
    from numpy import ndarray

Weighting = Literal["uniform", "distance", "kernel"]

_FARTHEST = 1e39  # Stands in for a distance that overflowed float32, so that it still has a vote.


class Weigher(NamedTuple):
    weigh: Callable[["ndarray", "ndarray"], "ndarray"]
    beyond: int = 0  # It takes this many rows after the k-th, which get no vote.


def _uniform(distances: "ndarray", present: "ndarray") -> "ndarray":
    return present.astype(float)


def _by_distance(distances: "ndarray", present: "ndarray") -> "ndarray":
    """Neighbours at distance 0 share all the weight."""
    import numpy as np

    touching = distances == 0
    with np.errstate(divide="ignore"):
        return np.where(touching[:, :1], touching, present / np.minimum(distances, _FARTHEST))


def _kernel(distances: "ndarray", present: "ndarray") -> "ndarray":
    """Falls to 0 at the first row that does not vote. If there is none, or it ties with all, the votes are equal."""
    import numpy as np

    distances = np.minimum(distances, _FARTHEST)
    falls = present[:, -1:] & (distances[:, :1] < distances[:, -1:])
    weights = np.square(1 - distances / np.where(falls, distances[:, -1:], np.inf)) * present
    weights[:, -1] = 0
    return weights


WEIGHTS = Choices(
    "weighting", {"uniform": Weigher(_uniform), "distance": Weigher(_by_distance), "kernel": Weigher(_kernel, 1)}
)
