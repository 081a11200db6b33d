"""Which rows are held out, and which predict them."""

import math
import warnings
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from knn_pg._math.examples import Examples
from knn_pg._recipe.recipe import Recipe, is_number
from knn_pg._tuning import time_order
from knn_pg.errors import InvalidInput, Option

MOST_QUERIES = 100_000
_MOST_REFITS = 2_000
_MOST_REFITTED_FEATURES = 30_000  # Over all refits.
_LEARNING_PARTS = 5


class Fold(NamedTuple):
    train: np.ndarray  # A mask, or ascending positions: key order decides ties.
    test: np.ndarray  # Ascending positions.


class Plan(NamedTuple):
    folds: list[Fold]
    name: str
    largest_k: int
    one_out: bool = False  # Every other row votes, and `train` only fits.
    pooled: bool = False  # All the folds are scored as one.
    notes: tuple[str, ...] = ()

    @property
    def queries(self) -> int:
        return sum(len(fold.test) for fold in self.folds)


def scorable(recipe: Recipe, examples: Examples) -> Examples:
    """The examples that count, if there is anything to learn from them."""
    if not recipe.targets:
        raise InvalidInput("The model has no target, so nothing can be scored.", "Create it with {}.", Option("target"))
    if not (complete := examples.rows.usable(recipe)).all():
        examples = examples.take(complete)
    if (size := examples.rows.size) < 2:
        raise InvalidInput(f"Too few rows can be scored: {size}. Add rows with a target and every feature.")
    if examples.classes and (examples.targets == examples.targets[0]).all():
        names = ", ".join(repr(target.name) for target in recipe.targets)
        raise InvalidInput(f"Every row is of one class in {names}. Add rows of a second class.")
    return examples


def plan_folds(recipe: Recipe, examples: Examples, cv: Any, seed: int, learning: bool = False) -> Plan:
    """`learning` says that each fit will look at the targets."""
    if not isinstance(seed, Integral) or not is_number(seed, 0, 2**32 - 1):
        raise InvalidInput(f"seed is {seed!r}. Give a whole number from 0 to {2**32 - 1}.")
    size = examples.rows.size
    counted = isinstance(cv, Integral)
    is_one_row_per_fold = counted and cv == size and examples.clusters is None
    if (isinstance(cv, str) and cv == "loo") or type(cv).__name__ == "LeaveOneOut" or is_one_row_per_fold:
        plan = _one_out(recipe, examples, seed, learning)
    else:
        plan = _folded(recipe, _dealt(examples, cv, seed) if counted else _given(examples, cv))
    return sampled(plan, seed, MOST_QUERIES) if size > MOST_QUERIES else plan


def plan_internal_folds(recipe: Recipe, examples: Examples, seed: int = 0) -> Plan:
    """Plan the folds on which options are selected and intervals are calibrated."""
    return plan_folds(recipe, examples, count_internal_folds(examples), seed, learning=True)


def count_internal_folds(examples: Examples) -> int:
    """Return 5, or the number of rows or of groups if that is smaller."""
    if examples.clusters is None:
        return min(_LEARNING_PARTS, examples.rows.size)
    if (group_count := len(np.unique(examples.clusters))) < 2:
        raise InvalidInput("All rows are in one group, so none can be held out. Use other groups, or add rows.")
    return min(_LEARNING_PARTS, group_count)


def _folded(recipe: Recipe, folds: list[Fold]) -> Plan:
    smallest = min(np.count_nonzero(train) if train.dtype == bool else len(train) for train, _ in folds)
    return Plan(folds, f"{len(folds)}-fold cross-validation" + " in time order" * bool(recipe.before), int(smallest))


def _dealt(examples: Examples, count: int, seed: int) -> list[Fold]:
    # Slow to import, and leave-one-out does without.
    from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold

    size = examples.rows.size
    if count < 2:
        raise InvalidInput(f"cv is {count!r}. Give 2 folds or more, or 'loo'.")
    if count > size:
        raise InvalidInput(f"{size} rows are too few for {count} folds.", "Use {}, or add rows.", Option("cv", "loo"))
    if examples.rows.moments.size:
        periods = (Fold(*pair) for pair in time_order.chained(examples.rows.moments[:, 0], count))
        return _parted(examples, [fold for period in periods for fold in _by_clusters(examples, period, seed)])
    if examples.clusters is not None:
        if count > (groups := len(np.unique(examples.clusters))):
            raise InvalidInput(f"{groups} groups are too few for {count} folds. Use fewer folds, or other groups.")
        return _given(examples, GroupKFold(count, shuffle=True, random_state=seed))
    strata = _strata(examples) if examples.classes else None
    # StratifiedKFold refuses when no class can reach every fold.
    splitter = StratifiedKFold if strata is not None and np.bincount(strata).max() >= count else KFold
    positions = np.arange(size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module="sklearn")  # Rare classes are no mistake.
        splits = splitter(count, shuffle=True, random_state=seed).split(positions, strata)
        return [Fold(np.isin(positions, test, invert=True), test) for _, test in splits]


def _by_clusters(examples: Examples, period: Fold, seed: int) -> list[Fold]:
    """If the groups that a period tests make up most of its past, they are tested some at a time."""
    if (clusters := examples.clusters) is None or np.isin(clusters[period.train], clusters[period.test]).mean() < 0.5:
        return [period]
    tested = np.random.default_rng(seed).permutation(np.unique(clusters[period.test]))
    parts = np.array_split(tested, min(len(tested), _LEARNING_PARTS))
    return [Fold(period.train, period.test[np.isin(clusters[period.test], part)]) for part in parts]


def _strata(examples: Examples) -> np.ndarray:
    """A number for each class or, with several targets, for each combination of classes."""
    strata = examples.targets[:, 0]
    for labels, classes in zip(examples.targets.T[1:], examples.classes[1:], strict=True):
        strata = np.unique(strata * len(classes) + labels, return_inverse=True)[1]
    return strata


def _given(examples: Examples, cv: Any) -> list[Fold]:
    remedy = "Give a number of folds, 'loo', a scikit-learn splitter, or (train, test) pairs of row positions."
    remedy += " A splitter of groups needs groups= too." * ("Group" in type(cv).__name__ and examples.clusters is None)
    if isinstance(cv, str | bytes) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise InvalidInput(f"cv is {cv!r}. {remedy}")
    try:
        folds = list(_split(examples, cv))
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidInput(f"cv cannot split the rows: {str(error).rstrip('.')}. {remedy}") from error
    if not folds or not all(len(train) and len(test) for train, test in folds):
        raise InvalidInput(f"cv leaves nothing to train on or nothing to test. {remedy}")
    if any(np.isin(test, train).any() for train, test in folds):
        raise InvalidInput("cv tests rows that it trains on, so they would vote for themselves. Part them.")
    if examples.rows.moments.size:
        moments = examples.rows.moments[:, 0]
        folds = [Fold(time_order.past_only(moments, train, test), test) for train, test in folds]
    elif hasattr(cv, "split") and _chains_forward(cv, folds):
        raise InvalidInput(
            f"{type(cv).__name__} goes by the order of the rows in time, which this model does not know.",
            "Create it with {} naming the date's column.",
            Option("before"),
        )
    return _parted(examples, folds)


def _chains_forward(splitter: Any, folds: list[Fold]) -> bool:
    """Whether it only ever trains on rows before those it tests. A PredefinedSplit names its rows itself."""
    return not hasattr(splitter, "test_fold") and len(folds) > 1 and all(train[-1] < test[0] for train, test in folds)


def _parted(examples: Examples, folds: list[Fold]) -> list[Fold]:
    """The folds that have something to train on, once the groups that they test are taken out of it."""
    if (clusters := examples.clusters) is not None:
        folds = [Fold(train[np.isin(clusters[train], clusters[test], invert=True)], test) for train, test in folds]
    if not (folds := [fold for fold in folds if len(fold.train)]):
        raise InvalidInput("No fold has an earlier row, or one of another group, to train on. Use other folds.")
    return folds


def _split(examples: Examples, cv: Any) -> Iterator[Fold]:
    positions = np.arange(examples.rows.size)
    if hasattr(cv, "split"):
        if examples.rows.moments.size and not hasattr(cv, "test_fold"):
            positions = np.argsort(examples.rows.moments[:, 0], kind="stable")
        y = _strata(examples) if examples.classes else examples.targets[:, 0]
        groups = () if examples.clusters is None else (examples.clusters[positions],)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The groups parameter is ignored")  # They are parted afterwards.
            cv = list(cv.split(positions[:, None], y[positions], *groups))
    for train, test in cv:
        yield Fold(np.sort(positions[np.asarray(train)]), np.sort(positions[np.asarray(test)]))


def _one_out(recipe: Recipe, examples: Examples, seed: int, learning: bool) -> Plan:
    size = examples.rows.size
    everyone = np.arange(size)
    plan = Plan([Fold(everyone, everyone)], "leave-one-out", size - 1, one_out=True, pooled=True)
    if examples.clusters is not None:
        raise InvalidInput(
            "Leave-one-out would part a row from its group.", "Give a number, as in {}.", Option("cv", 5)
        )
    if recipe.before:
        note = "Each row was predicted from all the earlier ones, as fitted on those before its fold."
        folds = _dealt(examples, min(_LEARNING_PARTS, size), seed)
        return plan._replace(folds=folds, name="leave-one-out in time order", pooled=False, notes=(note,))
    if learning:
        parts = min(_LEARNING_PARTS, size)
        note = (
            f"What is learned from the targets was refitted {parts} times, not for each row. "
            "No row took part in the fit that scored it."
        )
        return plan._replace(folds=_dealt(examples, parts, seed), notes=(note,))
    if not recipe.needs_rows:
        return plan  # Nothing is fitted.
    if size <= _MOST_REFITS and size * len(recipe.features) <= _MOST_REFITTED_FEATURES:
        return plan._replace(folds=[Fold(everyone != i, everyone[i : i + 1]) for i in range(size)])
    return plan._replace(notes=("The scaling was fitted once on all rows, not refitted without each row.",))


def sampled(plan: Plan, seed: int, most: int) -> Plan:
    if plan.queries <= most:
        return plan
    rng, share = np.random.default_rng(seed), most / plan.queries
    folds = [
        Fold(train, np.sort(rng.choice(test, math.ceil(len(test) * share - 1e-6), replace=False)))
        for train, test in plan.folds
    ]
    plan = plan._replace(folds=folds)
    note = f"A random sample of {plan.queries:,} rows was scored. All the training rows could vote."
    return plan._replace(notes=(*plan.notes, note))
