"""A file's rows with their predictions beside them."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from knn_pg._batch import methods
from knn_pg._db.steps import Steps, guarded
from knn_pg._inputs.names import match_name
from knn_pg._inputs.queries import Queries
from knn_pg._inputs.reading import Options
from knn_pg._load.bound import bound_for, read_for
from knn_pg._recipe.recipe import Recipe
from knn_pg._search.handle import Handle
from knn_pg._search.search import Scope
from knn_pg._store import catalog
from knn_pg._store.catalog import Stored
from knn_pg.errors import InvalidInput, Option
from knn_pg.results import files
from knn_pg.results.files import distinct


def predict_file(
    many: Callable[..., Steps[Any]], source: Any, output: Any, replace: bool, reading: Options, *asking: Any
) -> Steps[pa.Table]:
    """`many` runs steps on the model as it is now, again if need be. A pipe can be read only once, so not there."""
    path = None if output is None else Path(output).expanduser()
    if path:
        files.check_destination(path, files.TABLE_ENDINGS, replace)
    recipe = yield from many(_current)
    given = (yield from guarded(read_for(recipe.table, bound_for(recipe), source, reading, recipe))).table
    if path:
        files.check_size(given, path)
    asked = _queries(given, recipe)
    answerable = Queries.of(recipe, asked).answerable()
    answers = yield from many(answers_to, asked.filter(answerable), *asking)
    # A row that lacks a value keeps its place, with nothing beside it.
    answers = answers.take(pa.array(np.cumsum(answerable) - 1, mask=~answerable))
    names = distinct([*given.column_names, *answers.column_names])
    for wanted, name in zip(answers.column_names, names[given.num_columns :], strict=True):
        if name != wanted:
            warnings.warn(f"The file has a column {wanted}, so the new one is {name}.", stacklevel=1)
    table = pa.table([*given.columns, *answers.columns], names=names)
    if path:
        files.write_table(table, path, replace)
    return table


def answers_to(
    handle: Handle, model: Stored, X: Any, k: Any, scope: Scope, coverage: float | None, label: Any
) -> Steps[pa.Table]:
    recipe, search = model.recipe, (handle, model, X, k, scope)
    found = {"prediction": (yield from methods.predict(*search))}
    if coverage is not None:
        if recipe.task != "regression":
            raise InvalidInput("This model predicts classes, which have no range.", "Leave out {}.", Option("coverage"))
        found["low"], found["high"] = yield from methods.predict_interval(*search, coverage)
    if label is not None:
        found["probability"] = yield from methods.predict_proba(*search, label)
    elif recipe.task == "classification":
        shares = yield from methods.predict_proba(*search, None)
        largest = np.column_stack([each.max(1, initial=0) for each in (shares if recipe.multi_output else [shares])])
        found["probability"] = np.where(largest > 0, largest, np.nan)
    columns = {}
    for j, target in enumerate(recipe.targets):
        for name, values in found.items():
            own = values.reshape(len(X), len(recipe.targets))[:, j].tolist()
            columns[f"{name}_{target.name}" if recipe.multi_output else name] = pa.array(own, from_pandas=True)
    return pa.table(columns)


def _current(handle: Handle, model: Stored) -> Steps[Recipe]:
    handle.model = yield from catalog.get(model.recipe.name)
    return handle.model.recipe


def _queries(given: pa.Table, recipe: Recipe) -> pa.Table:
    columns = {}
    for wanted in (column.name for column in recipe.asked):
        if (name := match_name(wanted, given.column_names)) is None:
            raise InvalidInput(
                f'The file lacks "{wanted}", which the model needs. It has: {", ".join(given.column_names)}.',
                "Add it, or name the file's columns with {}.",
                Option("names"),
            )
        columns[wanted] = given[name]
    return pa.table(columns)
