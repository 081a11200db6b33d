"""Outlier scores: the local outlier factor, or the mean distance to the k nearest neighbors."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from knn_pg._db.steps import Steps
from knn_pg._jobs.destination import Destination
from knn_pg._jobs.job import Job
from knn_pg._jobs.sources import Chunk
from knn_pg._math import disk
from knn_pg._recipe.recipe import check_count
from knn_pg.errors import InvalidInput

_Near = tuple[np.ndarray, np.ndarray, np.ndarray]  # Some rows, and the distances and positions of their neighbours.
_LEAST_REACH = 1e-10  # Added to each, as scikit-learn does.


def write(job: Job, k: Any, method: Any) -> Steps[Destination]:
    if not isinstance(method, str) or method not in _SCORERS:
        raise InvalidInput(f"method must be {' or '.join(map(repr, _SCORERS))}, got {method!r}.")
    k, key = check_count("k", k), job.model.recipe.key
    out = yield from job.destination({"key": key.type, "score": "double precision"})
    source = yield from job.own_rows(only_allowed=True)
    found: Any = disk.Shelf() if 8 * k * source.rows > disk.allowance() / 8 else []

    def search(chunk: Chunk) -> Steps[None]:
        asked = np.flatnonzero(chunk.answerable)
        distances, positions = (yield from chunk.nearest(asked, k, math.inf)).found
        distances = np.where(positions >= 0, np.minimum(distances, 3e38), 0).astype(np.float32)
        found.append((chunk.positions[asked], distances, positions.astype(np.int32)))

    def score(chunk: Chunk) -> Steps[None]:
        column = pa.array(scores[chunk.positions], from_pandas=True)
        yield from out.write([chunk.keys, column], column.null_count)

    yield from job.do("Searching", source, k, search)
    scores = _SCORERS[method](found, len(source.part.usable))
    yield from job.do("Writing", source, 0, score)
    return out


def _factors(found: Iterable[_Near], count: int) -> np.ndarray:
    """NaN for a row with no neighbour. The last place of each array is for the absent neighbours."""
    farthest, reaches = np.zeros(count + 1, np.float32), np.full(count + 1, np.nan)
    for rows, distances, _ in found:
        farthest[rows] = distances.max(axis=1)
    for rows, distances, positions in found:
        reaches[rows] = _mean(np.maximum(distances, farthest[positions], dtype=float), positions >= 0)
    # Among more than k copies the density has no bound, and would make any row beside them the worst of all.
    known = ~np.isnan(reaches)
    reaches[reaches == 0] = reaches.sum(where=known) / max(known.sum(), 1)
    reaches += _LEAST_REACH
    scores = np.full(count, np.nan)
    for rows, _, positions in found:
        densities = 1 / reaches[positions]
        scores[rows] = _mean(densities, ~np.isnan(densities)) * reaches[rows]
    return scores


def _compute_mean_distances(found: Iterable[_Near], count: int) -> np.ndarray:
    """NaN for a row with no neighbor."""
    scores = np.full(count, np.nan)
    for rows, distances, positions in found:
        scores[rows] = _mean(distances.astype(float), positions >= 0)
    return scores


def _mean(values: np.ndarray, counted: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.einsum("ij->i", np.where(counted, values, 0)) / np.count_nonzero(counted, axis=1))


_SCORERS = {"lof": _factors, "distance": _compute_mean_distances}
