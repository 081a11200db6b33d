"""The rules that a model's options must meet."""

from collections.abc import Mapping

from knn_pg._recipe.metrics import METRICS
from knn_pg._recipe.recipe import LOCATION, MISSING, Recipe, check_choice, check_count, is_number
from knn_pg._recipe.weightings import WEIGHTS
from knn_pg.errors import InvalidInput, Option

MAX_P = 1_000


def checked(recipe: Recipe) -> Recipe:
    """For what a user gives. A stored recipe is taken as it is, since a later release may have written it."""
    check_count("k", recipe.k)
    check_choice("metric", recipe.metric, METRICS)
    check_choice("weights", recipe.weights, WEIGHTS)
    check_choice("missing", "skip" if recipe.missing is None else recipe.missing, MISSING)
    _check_p(recipe)
    _check_features(recipe)
    _check_location(recipe)
    _check_shapes(recipe)
    _check_class_weight(recipe)
    _check_search_recall(recipe)
    _check_groups(recipe)
    if not isinstance(recipe.shared_fit, bool):
        raise InvalidInput(f"shared_fit must be True or False, got {recipe.shared_fit!r}.")
    return recipe


def _check_groups(recipe: Recipe) -> None:
    if recipe.groups and not recipe.targets:
        raise InvalidInput("groups requires a target.", "Pass {}, or leave out {}.", Option("target"), Option("groups"))
    if target := next((column for column in recipe.groups if column in recipe.targets), None):
        raise InvalidInput(f'groups must not include the target "{target.name}": no fold could predict it.')
    if recipe.groups and set(recipe.groups) <= set(recipe.same):
        raise InvalidInput("groups needs a column that is not in same: a held-out group would have no neighbors.")


def _check_p(recipe: Recipe) -> None:
    if METRICS[recipe.metric].power is not None:
        if recipe.p is not None:
            raise InvalidInput(
                f"p has no meaning for {recipe.metric}.", "Drop it, or use {}.", Option("metric", "minkowski")
            )
    elif not is_number(recipe.p, 1, MAX_P):
        raise InvalidInput(
            f"{recipe.metric} needs p from 1 to {MAX_P}, not {recipe.p!r}.", "Pass {}, for example.", Option("p", 3)
        )


def _check_features(recipe: Recipe) -> None:
    for feature in recipe.features:
        feature.scaled_by(feature.pin or feature.scaling)
        if feature.weight != 0 and not is_number(feature.weight, 1e-12, 1e12):
            raise InvalidInput(f"The weight of {feature.name!r} is {feature.weight!r}. Use 0, or 1e-12 to 1e12.")
    if not any(feature.weight for feature in recipe.features):
        raise InvalidInput("No feature counts. Name at least one, with a weight above 0.")


def _check_location(recipe: Recipe) -> None:
    if not recipe.location:
        return
    if recipe.cosine:
        raise InvalidInput("A location has no direction for cosine to compare. Use another metric.")
    if recipe.names.count(LOCATION) > 1:
        raise InvalidInput(f'A column and the location would both be the feature "{LOCATION}". Leave the column out.')
    if len({(each.weight, each.scaling) for each in recipe.located}) > 1:
        raise InvalidInput(f'Latitude and longitude are one feature. Weigh or scale it as "{LOCATION}".')


def _check_shapes(recipe: Recipe) -> None:
    if not isinstance(recipe.adjust, bool):
        raise InvalidInput(f"adjust is {recipe.adjust!r}. Give True or False.")
    if not recipe.has_shapes:
        return
    option = Option("scaling", recipe.learned_scaling) if recipe.learned_scaling else Option("adjust", True)
    if not recipe.targets:
        raise InvalidInput("There is no target to learn effects on.", "Give one, or leave out {}.", option)
    if not recipe.shaped:
        raise InvalidInput("Only numbers and categories have effects.", "Add one, or leave out {}.", option)
    if recipe.learned_scaling and any(feature.scaling != recipe.learned_scaling for feature in recipe.shaped):
        raise InvalidInput("Scalings are learned for all features together.", "Use {} alone.", option)
    if recipe.learned_scaling and recipe.learned:
        raise InvalidInput(
            "A learned scaling already weighs the features.", "Leave out {}.", Option("feature_weights", "auto")
        )


def _check_class_weight(recipe: Recipe) -> None:
    given = recipe.class_weight
    if given is not None and recipe.task != "classification":
        raise InvalidInput(
            "class_weight needs classes.", "Leave out {}, or give a target to classify.", Option("class_weight")
        )
    if isinstance(given, Mapping):
        if not all(is_number(weight, 1e-12, 1e12) for weight in given.values()):
            raise InvalidInput("A class weight is out of range. Give each label a number above 0.")
    elif given is not None and str(given) != "balanced":
        raise InvalidInput(
            f"class_weight is {given!r}.",
            "Use {}, or weigh labels, as in {}.",
            Option("class_weight", "balanced"),
            Option("class_weight", {"spam": 2}),
        )


def _check_search_recall(recipe: Recipe) -> None:
    if recipe.search_recall is None:
        return
    if not is_number(recipe.search_recall, 0.01, 1):
        raise InvalidInput(
            f"search_recall is {recipe.search_recall!r}.", "Give a share, such as {}.", Option("search_recall", 0.95)
        )
    if not recipe.index:
        raise InvalidInput("Without an index every search is exact.", "Leave out {}.", Option("search_recall"))
    if recipe.power not in (1, 2):
        raise InvalidInput(
            "search_recall works with euclidean, manhattan and cosine.",
            "Use one, or leave out {}.",
            Option("search_recall"),
        )
