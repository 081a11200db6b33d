"""Every name is an entry in a table, and one that is not is never taken for another."""

import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
from answers import FEATURES, HOME, HOUSES
from support import force_path

from knn_pg import reference
from knn_pg._math.found import Found
from knn_pg._math.voting import vote_weights
from knn_pg._recipe.kinds import KINDS, Kind
from knn_pg._recipe.metrics import METRICS, Metric
from knn_pg._recipe.recipe import MISSING, Column, Feature, Missing, Recipe
from knn_pg._recipe.scalings import SCALINGS, Scaling
from knn_pg._recipe.weightings import WEIGHTS, Weighting
from knn_pg.errors import InvalidInput

pytestmark = pytest.mark.installed


def test_each_type_names_the_entries_of_its_table():
    tables = {Kind: KINDS, Metric: METRICS, Scaling: SCALINGS, Weighting: WEIGHTS, Missing: MISSING}
    assert {names: get_args(names) for names in tables} == {names: tuple(table) for names, table in tables.items()}


def test_the_tables_load_without_numpy():
    code = "import sys, knn_pg._recipe.recipe; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("distances", [[1, 2, 4], [0, 0, 3], [np.inf] * 3])
def test_each_weighting_votes_as_the_reference_does(weights, distances):
    (votes,) = vote_weights(Found(np.array([[*distances, np.inf]]), np.array([[0, 1, 2, -1]])), weights)
    assert list(votes / votes.sum()) == pytest.approx([*reference.probabilities("abc", distances, weights).values(), 0])


def test_the_reference_refuses_names_that_it_does_not_know():
    for options in ({"metric": "new"}, {"scaling": "new"}, {"scaling": {"c": "new"}}, {"missing": "new"}):
        with pytest.raises(ValueError, match=r".new."):
            reference.Reference({"x": [1, 2], "c": ["a", "b"]}, [1, 2], **options)
    with pytest.raises(ValueError, match=r".new."):
        reference.regress([1], [1], "new")


def test_keys_that_a_later_release_stored_are_passed_over():
    recipe = Recipe((Feature("x"),), targets=(Column("y"),), same=(Column("g"),), task="regression")
    stored = recipe.to_json() | {"new": 1}
    for column in (stored["key"], *stored["features"], *stored["targets"], *stored["same"]):
        column["new"] = 1
    assert Recipe.from_json(stored) == recipe


@pytest.mark.parametrize("option", ["metric", "weights", "missing", "task", "scaling", "kind"])
def test_a_name_from_a_later_release_fails_only_where_python_computes(db, sql, monkeypatch, option):
    sql.execute(HOUSES)
    expected = db.create_model("homes", "houses", FEATURES, "price").neighbors(HOME)
    read = Recipe.from_json

    def later(stored):
        (stored["features"][0] if option in ("scaling", "kind") else stored)[option] = "new"
        return read(stored)

    monkeypatch.setattr(Recipe, "from_json", later)
    force_path(monkeypatch, "process")
    model = db.model("homes")
    assert model.neighbors(HOME) == expected
    assert len(model.similar(1, columns="*")) == 5
    for compute in (lambda: model.predict([HOME]), model.evaluate, model.refresh):
        with pytest.raises(InvalidInput, match=r".new."):
            compute()
