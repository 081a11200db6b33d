"""Whether a model's targets are classes or amounts."""

from knn_pg._recipe.kinds import LABEL_FORMS
from knn_pg._recipe.recipe import TASKS, Column, check_choice
from knn_pg.errors import InvalidInput, Option


def task_for(targets: list[Column], task: str | None) -> str | None:
    if task is not None:
        check_choice("task", task, TASKS)
        if not targets:
            raise InvalidInput(f"task is {task!r}, but there is nothing to predict. Give a target.")
    tasks = {_task_of(target, task) for target in targets}
    if len(tasks) > 1:
        raise InvalidInput(
            "Some targets are classes and some are amounts.", "Set {}, or create a model for each.", Option("task")
        )
    return tasks.pop() if tasks else None


def _task_of(target: Column, task: str | None) -> str:
    if target.is_array or target.form not in (*LABEL_FORMS, "number", "real", "bool", "date"):
        raise InvalidInput(f'Target "{target.name}" has type {target.declared}. Predict a number, text or boolean.')
    if task is None and target.is_integer:
        raise InvalidInput(
            f'Target "{target.name}" holds integers, which could be classes or amounts.',
            "Say which with {} or {}.",
            Option("task", "classification"),
            Option("task", "regression"),
        )
    if task == "regression" and not target.is_numeric:
        raise InvalidInput(f'Target "{target.name}" is no number.', "Use {}.", Option("task", "classification"))
    return task or ("regression" if target.is_numeric else "classification")
