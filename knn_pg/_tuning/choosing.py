"""Settle the options that were left to cross-validation, as a model is created."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, product
from typing import Any

import numpy as np

from knn_pg._math.examples import Examples
from knn_pg._math.sampling import rows_to_tune_on, sample
from knn_pg._progress import progress
from knn_pg._recipe.recipe import DEFAULT_CALIBRATION, DEFAULTS, Recipe
from knn_pg._tuning.calibration import calibrate_recipe
from knn_pg._tuning.folds import Plan, count_internal_folds, plan_internal_folds, scorable
from knn_pg._tuning.importance import learn_weights, relearn_weights
from knn_pg._tuning.scorecards import Detail
from knn_pg._tuning.scores import mean_of_known, score_named
from knn_pg._tuning.shuffling import shuffle_by_value
from knn_pg._tuning.tuning import SPARSE_KS, applied, tune
from knn_pg._tuning.validation import Validation, Voting
from knn_pg.errors import InvalidInput

_MOST_ROWS = 40_000
_ENOUGH_QUERIES = 8_000
# Plain ones first: they win a tie. The shapes are blind to pure interactions, which a plain distance sees.
_SPACES = (
    ("standard", "euclidean"),
    ("standard", "manhattan"),
    ("minmax", "euclidean"),
    ("learned", "manhattan"),
    ("stretched", "manhattan"),
)
_VOTINGS = (Voting("uniform"), Voting("distance"), Voting("kernel"), Voting("kernel", adjust=True))


def select_options(recipe: Recipe, examples: Examples) -> Recipe:
    """Return the recipe with the feature weights, k and other options that were left to cross-validation."""
    if recipe.learned:
        recipe = learn_weights(recipe, examples)
    if recipe.chosen:
        with progress("Choosing options", 1) as advance:
            return _choose(recipe, examples, advance)
    return _select_k(recipe, examples) if "k" in recipe.automatic else recalibrate(recipe, examples)


def reselect_options(recipe: Recipe, train: Examples, seed: int) -> Recipe:
    """Repeat `select_options` inside a fold. The stored selection is discarded: it has seen the held-out rows."""
    if recipe.chosen or "k" in recipe.automatic:
        recipe = _with(recipe, DEFAULTS) if recipe.chosen else replace(recipe, k=DEFAULTS["k"])
    if recipe.calibration:
        recipe = replace(recipe, calibration=DEFAULT_CALIBRATION)
    if recipe.learned:
        recipe = relearn_weights(recipe, train, seed)
    with suppress(InvalidInput):  # With too few rows or groups to select by, the defaults apply.
        if recipe.chosen:
            return _choose(recipe, train, lambda fraction: None)
        if "k" in recipe.automatic:
            return _select_k(recipe, train)
    return recalibrate(recipe, train)


def recalibrate(recipe: Recipe, examples: Examples) -> Recipe:
    """Fit the calibration of a recipe that has one. With too few rows or classes, it keeps its parameters."""
    with suppress(InvalidInput):
        if recipe.calibration:
            return calibrate_recipe(recipe, Validation(*_plan_selection(recipe, examples), [recipe.k], []))
    return recipe


def _plan_selection(recipe: Recipe, examples: Examples) -> tuple[Examples, Plan]:
    """Return a sample of the examples, and as many of its folds as give enough queries."""
    examples = shuffle_by_value(sample(scorable(recipe, examples), _MOST_ROWS))
    plan = plan_internal_folds(recipe, examples)
    sizes = accumulate(len(fold.test) for fold in reversed(plan.folds))
    return examples, plan._replace(folds=plan.folds[-1 - sum(size < _ENOUGH_QUERIES for size in sizes) :])


def _select_k(recipe: Recipe, examples: Examples) -> Recipe:
    examples = sample(scorable(recipe, examples), rows_to_tune_on(recipe))
    fold_count = count_internal_folds(examples)
    return replace(recipe, k=tune(recipe, examples, cv=fold_count, scoring=_scoring(recipe)).best_params["k"])


def _scoring(recipe: Recipe) -> str:
    """For classes a proper score, which rewards good chances. Weighted votes are no chances."""
    if recipe.scoring or recipe.task == "regression":
        return recipe.scoring or "mae"
    return "neg_brier_score" if recipe.class_weight is None else "balanced_accuracy"


def _choose(recipe: Recipe, examples: Examples, advance: Callable[[float], None]) -> Recipe:
    examples, plan = _plan_selection(recipe, examples)
    score = score_named(_scoring(recipe), examples)
    metrics = [("standard", "cosine")] * bool(recipe.of("vector"))
    spaces = _candidates(recipe, [{"scaling": each[0], "metric": each[1]} for each in (*_SPACES, *metrics)])
    votings = [Voting.of(each) for each in _candidates(recipe, [voting._asdict() for voting in _VOTINGS])]
    ks = [k for k in SPARSE_KS if k <= plan.largest_k] if "k" in recipe.chosen else [recipe.k]
    share = 1 / (plan.queries * len(spaces))
    validation = Validation(examples, plan, ks, votings, score.detail, lambda queries: advance(queries * share))
    if recipe.scoring and score.detail is Detail.CHANCES:  # In a log loss, probabilities of 0 would outweigh the rest.
        validation.calibration = recipe.calibration
    gains = score.sign * np.array([mean_of_known(validation.scores(space, score)) for space in spaces])
    if np.isnan(gains).all():
        raise InvalidInput(f"{_scoring(recipe)} is undefined in every fold. Add rows, or use another scoring.")
    space, voting, k = list(product(spaces, votings, ks))[np.nanargmax(gains)]
    selected = _with(space, {"k": k, **voting._asdict()})
    return calibrate_recipe(selected, validation) if recipe.calibration else selected


def _candidates(recipe: Recipe, settings: list[dict[str, Any]]) -> list[Recipe]:
    """The different recipes that these settings make of it, as far as it can take them."""
    found: list[Recipe] = []
    for setting in settings:
        with suppress(InvalidInput):
            found += [each for each in [_with(recipe, setting)] if each not in found]
    return [each for each in found if not (recipe.restricted_auto and each.revealing_option)]


def _with(recipe: Recipe, setting: dict[str, Any]) -> Recipe:
    free = {option: value for option, value in setting.items() if option in recipe.chosen}
    return replace(applied(recipe, free), chosen=recipe.chosen)
