"""The methods of a model that work on many rows."""

from typing import Any

import numpy as np

from knn_pg._batch import batch, predictions, shapes
from knn_pg._batch.batch import Batch
from knn_pg._batch.cache import Nearest
from knn_pg._batch.predictions import Ballots, side_by_side
from knn_pg._batch.texts import read_texts
from knn_pg._db.steps import Steps
from knn_pg._inputs.queries import Queries
from knn_pg._search.handle import Handle
from knn_pg._search.labels import check_task, known_spellings
from knn_pg._search.search import Scope
from knn_pg._store import fit
from knn_pg._store.catalog import Stored
from knn_pg._store.contents import typed
from knn_pg.results import Shapes


def kneighbors(handle: Handle, model: Stored, X: Any, k: Any, scope: Scope) -> Steps[tuple[np.ndarray, np.ndarray]]:
    _, nearest = yield from _search(handle, model, X, k, scope, voters=False)
    return predictions.distances_and_keys(model.recipe, nearest)


def predict(handle: Handle, model: Stored, X: Any, k: Any, scope: Scope) -> Steps[np.ndarray]:
    check_task(model.recipe, None, "predict")
    ballots = yield from Ballots.of(model.recipe, *(yield from _search(handle, model, X, k, scope)))
    return ballots.predictions()


def predict_proba(handle: Handle, model: Stored, X: Any, k: Any, scope: Scope, label: Any) -> Steps[Any]:
    check_task(model.recipe, "classification", "predict_proba")
    searches, nearest = yield from _search(handle, model, X, k, scope)
    columns = (yield from searches.classes()) if label is None or model.recipe.calibration else ()
    ballots = yield from Ballots.of(model.recipe, searches, nearest, columns)
    if label is not None:
        labels = yield from spellings(handle, model, label)
        return side_by_side([ballots.chance_of(*pair) for pair in enumerate(labels)])
    shares = [ballots.probabilities(j, labels) for j, labels in enumerate(columns)]
    return shares if model.recipe.multi_output else shares[0]


def classes(handle: Handle, model: Stored) -> Steps[Any]:
    check_task(model.recipe, "classification", "classes")
    texts = yield from batch.classes(handle, model)
    labels = [typed(*pair) for pair in zip(model.recipe.targets, texts, strict=True)]
    return labels if model.recipe.multi_output else labels[0]


def shapes_of(handle: Handle, model: Stored) -> Steps[Shapes]:
    return (yield from shapes.shapes_of(model))


def predict_interval(
    handle: Handle, model: Stored, X: Any, k: Any, scope: Scope, coverage: float
) -> Steps[tuple[np.ndarray, np.ndarray]]:
    check_task(model.recipe, "regression", "predict_interval")
    cached = yield from batch.whole_cache(handle, model)
    calibrations = yield from predictions.calibrate_intervals(cached, model.recipe.k_or(k))
    ballots = yield from Ballots.of(model.recipe, *(yield from _search(handle, model, X, k, scope)))
    ends = [each.interval(*ballots.get_votes(j).summarize(), coverage) for j, each in enumerate(calibrations)]
    return side_by_side([low for low, _ in ends]), side_by_side([high for _, high in ends])


def transform(handle: Handle, model: Stored, X: Any) -> Steps[np.ndarray]:
    fitted = yield from fit.load(model)
    queries = (yield from read_texts(Queries.of(model.recipe, X))).checked()
    encoded = fitted.encoding.encode(fitted.space.prepare(queries.rows()))
    return encoded[:, np.argsort(fitted.encoding.owners, kind="stable")]


def spellings(handle: Handle, model: Stored, label: Any) -> Steps[list[str]]:
    texts = yield from batch.classes(handle, model)
    return (yield from known_spellings(model, label, texts))


def _search(
    handle: Handle, model: Stored, X: Any, k: Any, scope: Scope, voters: bool = True
) -> Steps[tuple[Batch, Nearest]]:
    queries = (yield from read_texts(Queries.of(model.recipe, X))).checked()
    searches = Batch(handle, model, scope, len(queries))
    return searches, (yield from searches.nearest(queries, model.recipe.k_or(k) + model.recipe.beyond * voters, voters))
