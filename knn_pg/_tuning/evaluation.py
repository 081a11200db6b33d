"""Cross-validated scores of one recipe, beside a baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from knn_pg._math.examples import Examples
from knn_pg._progress import progress
from knn_pg._recipe.recipe import Recipe
from knn_pg._tuning import importance
from knn_pg._tuning.choosing import reselect_options
from knn_pg._tuning.folds import Plan, plan_folds, scorable
from knn_pg._tuning.scorecards import ClassScorecard, Detail, Scorecard
from knn_pg._tuning.scores import PER_CLASS, mean_and_std, mean_of_known, positive_label, score_named
from knn_pg._tuning.validation import Validation, Voting
from knn_pg.errors import InvalidInput
from knn_pg.results import Evaluation

_CLASS_SCORES = ("accuracy", "balanced_accuracy", "auc", "f1", "log_loss", "brier_score")
_VALUE_SCORES = ("mae", "rmse", "r2")
_MOST_CONFUSED = 1_000


def evaluate(
    recipe: Recipe, examples: Examples, model_clusters: np.ndarray | None = None, *, cv: Any = 5, seed: int = 0
) -> Evaluation:
    """Cross-validate a recipe. Each fold refits the feature weights, shapes and options that came from the targets.

    `examples.clusters` only separate the scored rows from the training rows. Options are selected with
    `model_clusters`, the model's own groups: any other folds would select, and so score, another model.
    """
    selection_examples = scorable(recipe, examples._replace(clusters=model_clusters))
    examples = scorable(recipe, examples)
    has_selection = bool(recipe.chosen or recipe.calibration) or "k" in recipe.automatic
    plan = plan_folds(recipe, examples, cv, seed, learning=recipe.learned or recipe.has_shapes or has_selection)
    if recipe.k > plan.largest_k and "k" not in (*recipe.chosen, *recipe.automatic):
        raise InvalidInput(f"Too few rows for k={recipe.k}: a fold trains on {plan.largest_k}. Lower k, or add rows.")
    names = _CLASS_SCORES if examples.classes else _VALUE_SCORES
    scores = [score_named(name, examples) for name in names]
    with progress("Evaluating", plan.queries) as advance:
        by_fold, answers, notes = [], [], []
        is_per_fold = has_selection or (recipe.learned and not plan.pooled)
        for own, part in _select_per_fold(recipe, selection_examples, plan, seed) if is_per_fold else [(recipe, plan)]:
            detail = Detail.RANKS if examples.classes else Detail.WINNERS
            validation = Validation(
                examples, part, [own.k], [Voting.of(own)], detail, advance, calibration=own.calibration
            )
            if recipe.learned and not is_per_fold:
                validation.learn = partial(importance.relearn_weights, seed=seed)
            for (cards,) in validation.scorecards(own):
                pairs = [(card, card.baseline()) for (card,) in cards]
                by_fold.append([[[score.of(card)[0] for score in scores] for card in pair] for pair in pairs])
                answers.append([_answers(card) for (card,) in cards])
            notes += [note for note in validation.notes() if note not in notes]
    notes += ["The options that auto chose were chosen anew inside each fold."] * has_selection
    by_target = np.array(by_fold).swapaxes(0, 1)  # (targets, folds, model and baseline, scores)
    task = "classification" if examples.classes else "regression"
    new = partial(Evaluation, task=task, rows=examples.rows.size, scored=plan.queries, cv=plan.name)
    each = [new(**_summary(names, table)) for table in by_target]
    for t, classes in enumerate(examples.classes):
        actual, predicted = np.hstack([fold[t] for fold in answers])
        details = _class_details(classes.tolist(), actual, predicted)
        each[t] = replace(each[t], positive_class=positive_label(examples, t), **details)
    if len(each) == 1:
        return replace(each[0], notes=notes)
    targets = {target.name: result for target, result in zip(recipe.targets, each, strict=True)}
    return new(**_summary(names, mean_of_known(by_target)), targets=targets, notes=notes)


def _select_per_fold(recipe: Recipe, examples: Examples, plan: Plan, seed: int) -> Iterator[tuple[Recipe, Plan]]:
    """Yield each fold with the recipe that `create_model` would store for its training rows."""
    for fold in plan.folds:
        yield reselect_options(recipe, examples.take(fold.train), seed), plan._replace(folds=[fold])


def _answers(card: Scorecard) -> np.ndarray:
    """The actual and the predicted class of each query."""
    if not isinstance(card, ClassScorecard):
        return np.empty((2, 0))
    return np.array([card.actual, np.concatenate(card.predictions)])


def _summary(names: Sequence[str], by_fold: np.ndarray) -> dict[str, Any]:
    (scores, baseline), (std, _) = mean_and_std(by_fold)
    columns = {"scores": scores, "baseline": baseline, "std": std}
    return {field: dict(zip(names, column.tolist(), strict=True)) for field, column in columns.items()}


def _class_details(labels: list[Any], actual: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    classes = len(labels)
    counts = [np.bincount(each, minlength=classes) for each in (actual[actual == predicted], predicted, actual)]
    columns = {name: measure(*counts).tolist() for name, measure in PER_CLASS.items()}
    columns["support"] = counts[-1].tolist()
    report = {label: {name: each[i] for name, each in columns.items()} for i, label in enumerate(labels)}
    confusion = None
    if classes <= _MOST_CONFUSED:
        confusion = np.bincount(actual * classes + predicted, minlength=classes**2).reshape(-1, classes).tolist()
    return {"labels": labels, "report": report, "confusion_matrix": confusion}
