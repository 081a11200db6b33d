"""Choose k, weights, adjust, metric and scaling, from one search for each fold, metric and scaling."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from knn_pg._inputs.values import listed
from knn_pg._math.examples import Examples
from knn_pg._progress import progress
from knn_pg._recipe.metrics import METRICS
from knn_pg._recipe.recipe import MAX_K, Feature, Recipe, check_choice, check_count
from knn_pg._recipe.rules import checked
from knn_pg._recipe.scalings import SCALINGS, is_learned
from knn_pg._tuning.folds import Plan, plan_folds, scorable
from knn_pg._tuning.scorecards import Detail
from knn_pg._tuning.scores import default_scoring, mean_and_std, positive_label, score_named
from knn_pg._tuning.validation import Validation, Voting
from knn_pg.errors import InvalidInput, NotFound
from knn_pg.results import Tuning

_DEFAULT_LARGEST_K = (30, 120)  # Twice the root of the number of rows, within these bounds.
_MOST_COMBINATIONS = 1_000_000
SPARSE_KS = (1, 2, 3, 5, 8, 12, 20, 30, 50, 80, 120)  # Where each k takes a vote of its own.


def tune(
    recipe: Recipe,
    examples: Examples,
    *,
    k: Any = None,
    weights: Any = None,
    adjust: Any = None,
    metric: Any = None,
    scaling: Any = None,
    cv: Any = 5,
    scoring: str | None = None,
    seed: int = 0,
) -> Tuning:
    """Each option up to scaling is one value or several. None keeps the recipe's, but for k."""
    examples = scorable(recipe, examples)
    scoring = default_scoring(examples) if scoring is None else scoring
    score = score_named(scoring, examples)
    votings, spaces = _grid(weights=weights, adjust=adjust), _grid(metric=metric, scaling=scaling)
    ways = [Voting.of(applied(recipe, voting)) for voting in votings]
    recipes = [applied(recipe, space) for space in spaces]
    learning = any(each.learned_scaling for each in recipes) or any(way.adjust for way in ways)
    # Whether leave-one-out has anything to refit depends on the scaling.
    refitted = recipe if scaling is None else applied(recipe, {"scaling": "standard"})
    plan = plan_folds(refitted, examples, cv, seed, learning)
    ks, notes = _ks(k, examples.rows.size, plan, sparse=any(way.depends_on_k for way in ways))
    _check_combinations(ks, votings, spaces)
    if recipe.chosen or recipe.learned:
        notes.append(
            "What auto chose has seen these rows, so the scores serve only to compare. evaluate holds them out."
        )
    with progress("Tuning", plan.queries * len(recipes)) as advance:
        calibration = recipe.calibration if score.detail >= Detail.CHANCES else None  # It changes no predicted class.
        validation = Validation(examples, plan, ks, ways, score.detail, advance, calibration=calibration)
        by_fold = np.stack([validation.scores(each, score) for each in recipes], axis=1)
    means, stds = mean_and_std(by_fold.reshape(len(by_fold), -1))
    if np.isnan(means).any():
        raise InvalidInput(f"{scoring} is undefined in every fold. Use fewer folds, or another scoring.")
    settings = [{"k": k, **voting, **space} for space, voting, k in product(spaces, votings, ks)]
    binary = any(len(classes) == 2 for classes in examples.classes)
    ranks = _ranks(score.sign * means, np.array([each["k"] for each in settings]), prefer_odd=binary)
    results = [
        {**setting, "score": mean, "std": None if math.isnan(std) else std, "rank": rank}
        for setting, mean, std, rank in zip(settings, means.tolist(), stds.tolist(), ranks.tolist(), strict=True)
    ]
    return Tuning(
        best_params=settings[ranks.argmin()],
        best_score=float(means[ranks.argmin()]),
        scoring=scoring,
        positive_class=positive_label(examples, 0) if score.of_one_class and not recipe.multi_output else None,
        results=results,
        rows=examples.rows.size,
        scored=plan.queries,
        cv=plan.name,
        notes=[*_note_on_sample(examples), *validation.notes(), *notes],
    )


def list_values(option: str, values: Any) -> list[Any] | None:
    """Return the values to try for an option of `tune` as a list, which can be iterated more than once."""
    return None if values is None else _several(option, values)


def list_fit_candidates(recipe: Recipe, adjust: Any, scaling: Any) -> list[Recipe]:
    """Return a recipe for each combination of the two options of `tune` that change what a fit holds."""
    return [applied(recipe, params) for params in _grid(adjust=adjust, scaling=scaling)]


def _note_on_sample(examples: Examples) -> Iterator[str]:
    if examples.drawn_from:
        yield (
            f"Only a sample of {examples.rows.size:,} of the {examples.drawn_from:,} rows was read. With all, scores"
            " tend to be better and the best k larger. To use all, give a scikit-learn splitter as cv in Python."
        )


def applied(recipe: Recipe, params: Mapping[str, Any]) -> Recipe:
    """The recipe with the settings of a tuning, such as its `best_params`."""
    changes = {name: params[name] for name in ("k", "weights", "adjust", "metric", "calibration") if name in params}
    changes["chosen"] = tuple(name for name in recipe.chosen if name not in params)
    changes["automatic"] = tuple(name for name in recipe.automatic if name not in params)
    changes["pinned"] = False  # The fit that came with an export may not suit these settings.
    if "metric" in params:
        check_choice("metric", metric := params["metric"], METRICS)
        if METRICS[metric].power is not None:
            changes["p"] = None
        elif recipe.p is None:
            raise InvalidInput(f"{metric} has no p to be tuned with. Create the model with that metric and a p.")
    if "scaling" in params:
        changes["features"] = _rescaled(recipe, params["scaling"])
    return checked(replace(recipe, **changes))


def _rescaled(recipe: Recipe, scaling: Any) -> tuple[Feature, ...]:
    numbers = [feature.name for feature in recipe.shaped if feature.rules.scaled]
    shaped = scaling if is_learned(scaling) else "none"
    if not isinstance(scaling, Mapping):
        check_choice("scaling", scaling, SCALINGS)
        scaling = dict.fromkeys(numbers, scaling)
    if unknown := [name for name in scaling if name not in numbers]:
        raise NotFound(f"scaling names {unknown[0]!r}, which is no number feature. Use: {', '.join(numbers)}.")
    return tuple(
        feature.scaled_by(scaling.get(feature.name, "standard" if feature.rules.scaled else shaped))
        if feature in recipe.shaped
        else feature
        for feature in recipe.features
    )


def _several(option: str, given: Any) -> list[Any]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given]
    if not (values := listed(given, option, MAX_K)):
        raise InvalidInput(f"{option} is empty. Give at least one value, or leave it out.")
    return values


def _grid(**options: Any) -> list[dict[str, Any]]:
    """Every combination of the options that were given."""
    given = {name: _several(name, values) for name, values in options.items() if values is not None}
    _check_combinations(*given.values())
    return [dict(zip(given, values, strict=True)) for values in product(*given.values())]


def _check_combinations(*options: list[Any]) -> None:
    if (count := math.prod(map(len, options))) > _MOST_COMBINATIONS:
        raise InvalidInput(f"These make {count:,} combinations, and the limit is {_MOST_COMBINATIONS:,}. Try fewer.")


def _ks(given: Any, rows: int, plan: Plan, sparse: bool) -> tuple[list[int], list[str]]:
    """Those that every fold can fill, ascending, and a note on any that it cannot."""
    if given is None and sparse:
        return [each for each in SPARSE_KS if each <= plan.largest_k], []
    if given is None:
        largest = int(np.clip(2 * math.sqrt(rows), *_DEFAULT_LARGEST_K))
        return list(range(1, min(largest, plan.largest_k) + 1)), []
    wanted = sorted({check_count("k", each) for each in _several("k", given)})
    ks = [each for each in wanted if each <= plan.largest_k]
    if not ks:
        raise InvalidInput(f"Too few rows for k={wanted[0]}: a fold trains on {plan.largest_k}. Lower k, or add rows.")
    note = f"No k above {plan.largest_k} was tried, since a fold trains on only that many rows."
    return ks, [note] if ks != wanted else []


def _ranks(gains: np.ndarray, ks: np.ndarray, prefer_odd: bool) -> np.ndarray:
    """From 1. Among equal scores an odd k, which cannot tie two classes, comes first; then the smaller."""
    descending = np.argsort(-gains, kind="stable")
    ordered = gains[descending]
    # Scores that differ only by the rounding of their sums are equal.
    levels = np.cumsum(-np.diff(ordered, prepend=ordered[0]) > 1e-12 * np.abs(ordered))
    ks = ks[descending]
    return np.argsort(descending[np.lexsort((descending, ks, prefer_odd & (ks % 2 == 0), levels))]) + 1
