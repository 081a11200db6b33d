"""What a process remembers of a model between calls."""

from collections.abc import Callable
from typing import Any

from knn_pg._db.links import sqlstate_of
from knn_pg._db.steps import Steps, guarded
from knn_pg._store import catalog
from knn_pg._store.catalog import Stored
from knn_pg.errors import KnnError, ModelChanged

_ATTEMPTS = 4
_GONE = ("42883", "42P01")  # An undefined function, and an undefined table.


class Handle:
    """Each attribute is replaced whole, never changed in place, so threads need no lock."""

    def __init__(self, model: Stored) -> None:
        self.model = model
        self.cache: Any = None  # The rows in this process, once they have been worth reading.
        self.checked: dict[Any, Any] = {}  # Rows that cannot follow the table, by their content.
        self.seconds_in_sql = 0.0  # Spent on batches for want of that cache.
        self.seconds_a_query: float | None = None
        self.classes: tuple[Any, Any] = (None, None)  # What the model's version was, and its classes then.

    def using[T](self, operation: Callable[[Stored], Steps[T]]) -> Steps[T]:
        """Someone may have refreshed or replaced the model. If that is why it fails, start again."""
        for _ in range(_ATTEMPTS - 1):
            model = self.model
            try:
                return (yield from guarded(operation(model)))
            except KnnError as error:
                try:
                    latest = yield from guarded(catalog.find(model.recipe.name))
                except KnnError:
                    raise error from error.__cause__
                self.model = latest or (yield from guarded(catalog.get(model.recipe.name)))
                if self.model == model and sqlstate_of(error.__cause__) in _GONE and model.id in str(error):
                    raise model.changed() from error.__cause__  # Only an old snapshot still lists that store.
                if self.model == model and not isinstance(error, ModelChanged):
                    raise
        return (yield from guarded(operation(self.model)))
