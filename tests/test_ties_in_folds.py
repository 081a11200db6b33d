"""Cross-validation shares tied votes as a stored model does, for every k at once."""

from dataclasses import replace

import numpy as np
import pytest

from knn_pg import reference
from knn_pg._engine import index, ties
from knn_pg._math.examples import Examples
from knn_pg._math.found import Found
from knn_pg._math.rows import Rows
from knn_pg._math.ties import Ties
from knn_pg._math.voting import Voters
from knn_pg._recipe.recipe import Column, Feature, Recipe
from knn_pg._tuning.evaluation import evaluate
from knn_pg._tuning.tuning import tune

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def create_problem(row_count, class_count, level_count=4):
    rng = np.random.default_rng(0)
    x = np.minimum(rng.geometric(0.6, (row_count, 2)), level_count).astype(float)
    y = x.sum(axis=1) + rng.normal(size=row_count) + np.linspace(0, 3, row_count)
    features = tuple(Feature(f"x{j}", scaling="none") for j in range(2))
    recipe, keys = Recipe(features, targets=(Column("y"),), task="regression"), np.arange(row_count) * 3
    if not class_count:
        return recipe, Examples(Rows.of(x), y[:, None], keys=keys)
    labels = np.argsort(np.argsort(y)) * class_count // row_count
    examples = Examples(Rows.of(x), labels[:, None], (np.arange(class_count),), keys=keys)
    return replace(recipe, task="classification"), examples


def compute_loss(recipe, examples, folds, k, weights, scoring):
    x, y, losses = examples.rows.numbers, examples.targets[:, 0], []
    for train, test in folds:
        for i in test:
            distances = np.sqrt(np.square(x[train] - x[i]).sum(axis=1)).astype(np.float32)
            order = np.argsort(distances, kind="stable")
            ranking = y[train][order].tolist(), distances[order].tolist(), weights
            options = {"k": k, "keys": examples.keys[train][order].tolist()}
            if scoring == "mae":
                losses.append(abs(reference.regress(*ranking, **options) - y[i]))
            elif scoring == "accuracy":
                losses.append(reference.classify(*ranking, recipe.class_weight, **options) == y[i])
            else:
                probabilities = reference.probabilities(*ranking, recipe.class_weight, **options)
                losses.append(np.log(max(probabilities.get(y[i], 0), np.finfo(float).eps)))
    return np.mean(losses)


@pytest.mark.parametrize(
    ("class_count", "scoring", "class_weight"),
    [(0, "mae", None), (2, "accuracy", None), (3, "neg_log_loss", {1: 3}), (40, "accuracy", None)],
)
@pytest.mark.parametrize("cv", ["loo", "split"])
def test_tuning_scores_match_reference(class_count, scoring, class_weight, cv):
    recipe, examples = create_problem(120, class_count)
    recipe, everyone = replace(recipe, class_weight=class_weight), np.arange(120)
    folds = [(np.delete(everyone, i), [i]) for i in everyone] if cv == "loo" else [(everyone[::2], everyone[1::2])]
    options = {"k": [1, 2, 3, 8, 21], "weights": ["uniform", "distance", "kernel"], "scoring": scoring}
    for result in tune(recipe, examples, cv=cv if cv == "loo" else folds, **options).results:
        expected = compute_loss(recipe, examples, folds, result["k"], result["weights"], scoring)
        assert result["score"] == pytest.approx(expected), result


@pytest.mark.parametrize("ks", [[3, 40], [3, 1100, 2500]])
@pytest.mark.parametrize("compiled", [False, True])
def test_large_ties_are_sampled_by_key_hash(monkeypatch, ks, compiled):
    monkeypatch.setattr(index.Index, "_is_small", lambda *_: not compiled)
    monkeypatch.setattr(ties, "MAX_PAIRS", 1)
    recipe, examples = create_problem(4030, 0, level_count=3)
    folds = [(np.arange(30, 4030), np.arange(30))]
    for result in tune(recipe, examples, k=ks, cv=folds, scoring="mae").results:
        assert result["score"] == pytest.approx(compute_loss(recipe, examples, folds, result["k"], "uniform", "mae"))


@pytest.mark.parametrize("options", [{}, {"class_weight": "balanced"}, {"weights": "distance"}])
def test_leave_one_out_does_not_depend_on_row_order(options):
    recipe, examples = create_problem(150, 3)
    recipe = replace(recipe, features=(Feature("x0", scaling="minmax"), Feature("x1", scaling="minmax")), **options)
    reversed_examples = examples.take(np.arange(150)[::-1])
    forward, backward = (evaluate(recipe, each, cv="loo").scores for each in (examples, reversed_examples))
    assert forward == pytest.approx(backward)


def test_effective_vote_count_includes_tied_rows():
    found = Found(np.array([[1.0, 2, 3], [1, 2, 2], [np.inf] * 3]), np.array([[0, 1, 2], [0, 1, 2], [-1] * 3]))
    tied = Ties.from_lists(np.array([1]), np.array([2.0]), np.array([4]), np.arange(1, 5))
    assert Voters(found, "uniform", [tied]).count_effective_votes() == pytest.approx([3, 9 / (1 + 4 * 0.5**2), 0])
