"""One row of a search's answer."""

from typing import Any, NamedTuple

from knn_pg.results.display import jsonable


class Neighbor(NamedTuple):
    key: Any
    distance: float
    target: Any = None
    row: dict[str, Any] | None = None  # The columns that were asked for.

    def to_dict(self) -> dict[str, Any]:
        """Every field, in types that `json.dumps` takes."""
        return dict(jsonable(self))
