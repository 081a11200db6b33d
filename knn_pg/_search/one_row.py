"""Predictions for one row, voted in SQL. They are lists, in the shapes of the arrays that a batch gives."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from knn_pg._db.spellings import with_labels
from knn_pg._db.steps import Query, Steps
from knn_pg._inputs.values import as_json, listed, parser, query_of
from knn_pg._search import labels
from knn_pg._search.handle import Handle
from knn_pg._search.labels import check_task
from knn_pg._search.search import EVERY_ROW, Scope
from knn_pg._store.catalog import Stored
from knn_pg.errors import InvalidInput, ModelChanged, NotInstalled

_ARGUMENTS = f"""(
    $1::text, $2::jsonb, $3::integer, $4::jsonb, coalesce($5::text[], {EVERY_ROW}), $6::text[], target => t.name)"""
_ANSWERS = {
    "regression": f"knn.regress{_ARGUMENTS}",
    "classification": f"knn.classify{_ARGUMENTS}",
    "shares": f"(SELECT ARRAY[array_agg(label), array_agg(knn._text(probability))] FROM knn.probabilities{_ARGUMENTS})",
}


def predict(handle: Handle, model: Stored, X: Any, k: Any, scope: Scope) -> Steps[list[Any]]:
    recipe = model.recipe
    check_task(recipe, None, "predict")
    answers = yield from _ask(model, str(recipe.task), X, k, scope)
    if recipe.task == "regression":
        return _one_row([math.nan if each is None else each for each in answers])
    pairs = zip(recipe.targets, answers, strict=True)
    return _one_row([None if label is None else parser(target)(label) for target, label in pairs])


def predict_proba(handle: Handle, model: Stored, X: Any, k: Any, scope: Scope, label: Any) -> Steps[list[Any]]:
    check_task(model.recipe, "classification", "predict_proba")
    votes = [dict(zip(*each, strict=True)) if each else {} for each in (yield from _ask(model, "shares", X, k, scope))]
    known = yield from labels.classes(handle, model)
    if label is not None:
        spellings = yield from labels.known_spellings(model, label, known)
        return _one_row(list(map(_share, votes, spellings, strict=True)))
    pairs = list(zip(votes, known, strict=True))
    if any(shares.keys() - set(each) for shares, each in pairs):
        raise ModelChanged("A class left the table while its probability was being computed. Try again.")
    tables = [[[_share(shares, name) for name in each]] for shares, each in pairs]
    return tables if model.recipe.multi_output else tables[0]


def classes(handle: Handle, model: Stored) -> Steps[list[Any]]:
    check_task(model.recipe, "classification", "classes")
    known = yield from labels.classes(handle, model)
    pairs = zip(model.recipe.targets, known, strict=True)
    typed = [list(map(parser(target), texts)) for target, texts in pairs]
    return typed if model.recipe.multi_output else typed[0]


def _ask(model: Stored, question: str, X: Any, k: Any, scope: Scope) -> Steps[list[Any]]:
    """An answer for each target. One statement, so that all are of the same moment and the same version."""
    recipe = model.recipe
    rows = yield Query(
        f"SELECT (SELECT version FROM {model.named('gate')}), {_ANSWERS[question]}"
        " FROM unnest($7::text[]) WITH ORDINALITY t (name, place) ORDER BY t.place",
        (
            recipe.name,
            as_json((yield from with_labels(recipe, query_of(recipe, _only_row(X))))),
            recipe.k_or(k),
            scope.filter and as_json(scope.filter),
            scope.among,
            scope.exclude,
            [target.name for target in recipe.targets],
        ),
        binary=True,
    )
    model.check_current(rows[0])
    return [answer for _, answer in rows]


def _only_row(X: Any) -> Any:
    if isinstance(X, str | bytes) or not hasattr(X, "__iter__"):
        raise InvalidInput(f"X is a {type(X).__name__}. Give a list of one row.")
    is_frame = hasattr(X, "columns")  # A frame of one row is a row.
    rows = [X] * len(X) if is_frame else [X] if isinstance(X, Mapping) else listed(X, "X")
    if any(isinstance(row, str) or not isinstance(row, Iterable) for row in rows):
        raise InvalidInput("X must hold one row for each query. For a single query, pass [row].")
    if len(rows) != 1:
        raise NotInstalled.needed_by(f"Predicting {len(rows)} rows in one call")
    return rows[0]


def _share(shares: Mapping[str, str], label: str) -> float:
    return float(shares.get(label, 0)) if shares else math.nan


def _one_row(by_target: list[Any]) -> list[Any]:
    return by_target if len(by_target) == 1 else [by_target]
