"""The names that an option can take, each with what it stands for."""

from collections.abc import Mapping
from typing import NoReturn

from knn_pg.errors import InvalidInput


class Choices[Entry](dict[str, Entry]):
    """What a user gives is checked beforehand, so a name that is not here was stored by a later release."""

    def __init__(self, what: str, entries: Mapping[str, Entry]) -> None:
        super().__init__(entries)
        self._what = what

    def __missing__(self, name: str) -> NoReturn:
        raise InvalidInput(
            f"This release of knn_pg knows no {self._what} {name!r}, only: {', '.join(self)}."
            " Upgrade the package, or use this model through SQL."
        )
