"""Why a row gets its prediction."""

import math
from numbers import Number
from typing import Any

import numpy as np

from knn_pg._batch import batch
from knn_pg._batch.cache import Nearest
from knn_pg._batch.predictions import Ballots
from knn_pg._batch.texts import read_texts
from knn_pg._db.steps import Steps
from knn_pg._inputs.queries import Queries
from knn_pg._inputs.values import as_text, query_of
from knn_pg._math.additive import Additive
from knn_pg._math.encoding import Encoding
from knn_pg._math.rows import Rows, codes_of
from knn_pg._math.ties import from_ranked_rows
from knn_pg._math.voting import Results, VoterBlock
from knn_pg._recipe.recipe import LOCATION, Recipe
from knn_pg._search.handle import Handle
from knn_pg._search.labels import Classes, get_calibrated_classes
from knn_pg._search.search import Page, Scope, find_voters, row_with_key, search, shown_columns
from knn_pg._store import fit
from knn_pg._store.catalog import Stored
from knn_pg._store.contents import Targets, typed
from knn_pg._store.fit import Fit
from knn_pg._store.labels import in_order
from knn_pg.results import Explanation, Neighbor, Voter


def explain(
    handle: Handle, model: Stored, row: Any, key: str | None, k: Any, scope: Scope, columns: Any
) -> Steps[Explanation]:
    """Of a query or, with a `key`, of that row of the table."""
    recipe, k = model.recipe, model.recipe.k_or(k)
    names = [feature.name for feature in recipe.features]
    chosen = [column.name for column in (yield from shown_columns(model, columns))]
    shown = list(dict.fromkeys([*chosen, *(column.name for column in recipe.asked)]))
    query, keys = query_of(recipe, row), None if key is None else [key]
    if recipe.targets:
        ranked = yield from find_voters(model, query, keys, k, scope, shown)
    else:
        ranked = [(neighbor, False) for neighbor in (yield from search(model, query, keys, Page(k), scope, shown))]
    neighbors, is_tied = [neighbor for neighbor, _ in ranked], np.array([tied for _, tied in ranked], bool)
    if key is not None:
        query = yield from row_with_key(model, key, shown)
    elif not isinstance(query, dict):
        query = dict(
            zip(names, query if len(query) == len(names) and not _is_flat(recipe, query) else [query], strict=True)
        )
    fitted = yield from fit.load(model)
    rows = (yield from read_texts(Queries.of(recipe, [query, *(each.row for each in neighbors)]))).rows()
    outcome: dict[str, Any] = {}
    parts: dict[int, dict[str, Any]] = {i: {} for i in range(len(neighbors))}
    if recipe.targets and neighbors:
        classes = yield from get_calibrated_classes(model, batch.classes(handle, model))
        outcome, parts = _vote(fitted, neighbors, is_tied, rows, k, classes)
    # Tied rows come in the order of their hashes.
    listed = sorted(parts, key=lambda i: (neighbors[i].distance, _get_sort_key(neighbors[i].key) if is_tied[i] else i))
    neighbors, is_tied = [neighbors[i] for i in listed], is_tied[listed]
    prepared = fitted.space.prepare(rows.take([0, *(i + 1 for i in listed)]))
    encoding = Encoding.fit(fitted.space, prepared, most_slots=math.inf)
    shares = encoding.shares(prepared.take([0]), prepared.take(slice(1, None)))
    if recipe.location:  # Its two columns are the last, and the first of them has the whole arc.
        shares = shares[:, :-1]
    # Overall, each neighbor counts by its distance, and the tied ones together count for the votes that they share.
    fractions = np.where(is_tied, (k - np.count_nonzero(~is_tied)) / max(np.count_nonzero(is_tied), 1), 1)
    overall = np.minimum([each.distance for each in neighbors], 1e39) * fractions @ shares
    return Explanation(
        query=_shown(recipe, query, chosen),
        columns=chosen,
        neighbors=[
            Voter(
                key=each.key,
                distance=each.distance,
                target=each.target,
                row=_shown(recipe, each.row or {}, chosen),
                shares=dict(zip(recipe.names, own, strict=True)),
                **parts[i],
            )
            for i, each, own in zip(listed, neighbors, shares.tolist(), strict=True)
        ],
        shares=dict(zip(recipe.names, (overall / (overall.sum() or 1)).tolist(), strict=True)),
        **outcome,
    )


def _get_sort_key(key: Any) -> Any:
    """Numbers sort by value and all else by its text, since a date that Python lacks stays text."""
    if isinstance(key, tuple):
        return tuple(map(_get_sort_key, key))
    return key if isinstance(key, Number) else str(key)


def _shown(recipe: Recipe, row: dict[str, Any], chosen: list[str]) -> dict[str, Any]:
    place = {LOCATION: [row[each.name] for each in recipe.located]} if recipe.location else {}
    return {name: row[name] for name in (*chosen, *(each.name for each in recipe.features)) if name in row} | place


def _is_flat(recipe: Recipe, query: list[Any]) -> bool:
    """Whether it is the one feature's own list, rather than a row of one value."""
    return not recipe.mixed and recipe.features[0].rules.listed and not isinstance(query[0], list | None)


def _vote(
    fitted: Fit, neighbors: list[Neighbor], is_tied: np.ndarray, rows: Rows, k: int, classes: Classes
) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
    """Return the prediction and, by index in `neighbors`, each voter's part in the first target's.

    `rows` has the query, and then the neighbors.
    """
    recipe, shapes, count = fitted.recipe, fitted.space.shapes if fitted.recipe.adjust else None, len(neighbors)
    by_target = zip(*(each.target if recipe.multi_output else [each.target] for each in neighbors), strict=True)
    targets = Targets.of(recipe, [[as_text(value) for value in values] for values in by_target], count)
    distances = [each.distance for each in neighbors]
    found, ties = from_ranked_rows((1, k + recipe.beyond), [0] * count, range(count), distances, is_tied.tolist())
    voter_scores, query_scores = (fitted.scores(rows.take(selected)) for selected in (slice(1, None), [0]))
    ballots = Ballots(
        recipe, Nearest(found, np.empty(0), targets, None, voter_scores, query_scores, ties), fitted, classes
    )

    def get_positions(block: VoterBlock) -> Results:
        return (block.positions + 1,)  # A padded result is filled with zeros.

    ((positions,),) = ballots.voters.map(get_positions)
    (values,), (weights,) = ballots.get_votes(0).map(lambda values, weights, _: (values, weights))
    positions, values, weights = positions[positions > 0] - 1, values[positions > 0], weights[positions > 0]
    votes = {}
    for j, (target, labels) in enumerate(zip(recipe.targets, targets.labels, strict=False)):
        labels = in_order(target, {*labels, *classes[j]}) if classes else labels
        probabilities = ballots.probabilities(j, labels)[0]
        listed = np.flatnonzero(probabilities)
        if not classes:  # The label of a voter whose weight is 0 is listed too.
            listed = np.union1d(listed, targets.values[positions[~is_tied[positions]], j])
        votes[target.name] = dict(
            zip(typed(target, labels)[listed].tolist(), probabilities[listed].tolist(), strict=True)
        )
    prediction = ballots.predictions().tolist()[0]
    if recipe.multi_output:
        prediction = {target.name: each for target, each in zip(recipe.targets, prediction, strict=True)}
    parts: dict[int, dict[str, Any]] = {
        i: {"vote": vote} for i, vote in zip(positions.tolist(), (weights / weights.sum()).tolist(), strict=True)
    }
    if shapes:
        names, adjustments = [feature.name for feature in recipe.by_kind], _adjustments(shapes, rows, targets)
        for (i, part), value in zip(parts.items(), values.tolist(), strict=True):
            part |= {
                "adjustments": {n: each for n, each in zip(names, adjustments[i], strict=False) if n in recipe.names},
                "adjusted": None if votes else value,
            }
    return {
        "prediction": prediction,
        "votes": (votes if recipe.multi_output else votes.get(recipe.targets[0].name)) or None,
    }, parts


def _adjustments(shapes: Additive, rows: Rows, targets: Targets) -> list[list[float]]:
    """(neighbours, features). For classes, in the log-odds of the neighbour's label against the others'."""
    effects = shapes.effects(rows)[:, :, shapes.outputs_of(0)]
    changes = (effects[:, :1] - effects[:, 1:]).transpose(1, 2, 0)
    if not targets.labels:
        changes, total = changes[:, 0], changes[:, 0].sum(axis=1, keepdims=True)
        if shapes.relative[0]:  # The whole change is shared out as the logarithms are.
            growth = np.divide(np.expm1(total.clip(-50, 50)), total, out=np.ones_like(total), where=total != 0)
            changes = changes * growth * targets.values[:, :1]
        return list(changes.tolist())
    changes = np.pad(changes, ((0, 0), (1, 0), (0, 0)))
    classes = changes.shape[1]
    changes = (changes - changes.mean(axis=1, keepdims=True)) * classes / max(classes - 1, 1)
    slots = shapes.slots_of(0, codes_of(targets.labels[0]))[targets.values[:, 0]]
    return list(np.pad(changes, ((0, 0), (0, 1), (0, 0)))[np.arange(len(slots)), slots].tolist())
