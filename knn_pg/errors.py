"""Every error of ours. Each message gives the cause and then the remedy."""

from collections.abc import Callable
from typing import NamedTuple


class Option(NamedTuple):
    """An argument that a remedy names, which each interface spells in its own way."""

    name: str
    value: object = None  # None leaves the value to the user.

    def __str__(self) -> str:
        return f"{self.name}=" if self.value is None else f"{self.name}={self.value!r}"


class KnnError(Exception):
    """The root of every error that knn_pg raises."""

    def __init__(self, cause: str = "", remedy: str = "", *options: Option) -> None:
        """`remedy` has a {} for each option, so names and values of the user's belong in `cause`."""
        self._cause, self._remedy, self._options = cause, remedy, options
        super().__init__(self.worded(str))

    def worded(self, spell: Callable[[Option], str]) -> str:
        """The message, with its options as `spell` writes them."""
        remedy = self._remedy.format(*map(spell, self._options)) if self._options else self._remedy
        return f"{self._cause} {remedy}" if remedy else self._cause


class InvalidInput(KnnError, ValueError):
    """An argument, a query or a file cannot be used as it is."""


class NotFound(InvalidInput, LookupError):
    """A model, table, column or key does not exist."""


class AlreadyExists(InvalidInput):
    """A model or table of that name exists, and replacing it was not asked for."""


class PermissionDenied(KnnError):
    """The role lacks a right that the operation needs."""


class NeedsRefresh(KnnError):
    """The model no longer fits its table, or was created before the table had rows."""


class ServerError(KnnError):
    """The server cannot be reached, started or used."""


class ModelChanged(ServerError):
    """The model was refreshed or replaced while it was being used."""


class NotInstalled(KnnError, ImportError):
    """The call needs more than knn-pg-client brings."""

    @classmethod
    def needed_by(cls, what: str) -> NotInstalled:
        return cls(
            f"{what} needs the complete package, knn-pg. This is knn-pg-client, for searches, one-row predictions and"
            " status. To switch, run `pip uninstall knn-pg-client`, and then `pip install .` in the repository's root"
            " or `pip install` with its git URL."
        )


_BY_SQLSTATE: dict[str, type[KnnError]] = {
    "22": InvalidInput,
    "23": InvalidInput,
    "25006": PermissionDenied,
    "3F000": NotFound,
    "42501": PermissionDenied,
    "42602": InvalidInput,
    "42703": NotFound,
    "42704": NotFound,
    "42804": InvalidInput,
    "42883": InvalidInput,
    "42P01": NotFound,
    "42P07": AlreadyExists,
    "42723": AlreadyExists,
    "55000": NeedsRefresh,
    "KN001": ModelChanged,
    "P0002": NotFound,
}


def error_for(sqlstate: str | None) -> type[KnnError]:
    """The error that stands for a SQLSTATE, or for its class."""
    state = sqlstate or ""
    return _BY_SQLSTATE.get(state) or _BY_SQLSTATE.get(state[:2], ServerError)
