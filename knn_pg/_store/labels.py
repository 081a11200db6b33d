"""A target's labels, which travel as text."""

from typing import Any

from knn_pg._db import expressions
from knn_pg._db.steps import Steps, value
from knn_pg._inputs.values import as_json, as_text, parser
from knn_pg._recipe.recipe import Column


def in_order(target: Column, labels: set[Any]) -> list[str]:
    return sorted(labels - {None}, key=parser(target) if target.is_numeric else None)


def spelled(target: Column, labels: list[Any], option: str = "class_weight") -> Steps[list[str]]:
    """As the target's column spells them."""
    given = expressions.typed(target, target.type, "$1", f"A label in {option}")
    spelling = yield from value("SELECT knn._sql_class($1::jsonb, 'label')", as_json(vars(target)))
    query = f"SELECT ARRAY(SELECT {spelling} FROM unnest({given}) label)"
    return list((yield from value(query, [as_text(label) for label in labels])))
