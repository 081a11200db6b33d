"""A typed row as the model reads it, and the predictions for a row or a file."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from knn_pg._inputs.reading import Options
from knn_pg.cli import parsing

if TYPE_CHECKING:
    import pyarrow as pa

    from knn_pg import Model


def row(model: "Model", given: Sequence[str], **reading: Any) -> Any:
    """JSON has types of its own. Anything else means what it would in a file."""
    from knn_pg._load.bound import read_row

    if parsing.is_json(given):
        return parsing.row(given)
    return model._runner.run(lambda: read_row(model.recipe, parsing.row(given), Options(**reading)), True, False)


def for_row(
    model: "Model", row: Any, k: int | None, coverage: float | None, probability_of: Any, **scope: Any
) -> "pa.Table":
    from knn_pg._jobs.predicting_file import answers_to
    from knn_pg._search.search import Scope

    def steps() -> Any:
        within = yield from Scope.of(model.recipe.key, **scope)
        return (yield from model._many(answers_to, [row], k, within, coverage, probability_of))

    return model._runner.run(steps, True, True)


def added(model: "Model", table: "pa.Table", coverage: float | None) -> range:
    """The places of the columns that were not in the input."""
    each = 2 if model.recipe.task == "classification" else 1 if coverage is None else 3
    return range(table.num_columns - each * len(model.recipe.targets), table.num_columns)
