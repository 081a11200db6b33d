"""Each database operation is written once, as a generator of requests that a driver carries out."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from psycopg import sql


class Query(NamedTuple):
    """Run a statement with $1-style parameters, or a script without any. The reply is its rows."""

    text: str
    params: Sequence[Any] = ()
    binary: bool = False


class Control(Query):
    """Begins or ends a transaction or a savepoint. Never cancelled, or nobody would know which are open."""


class CopyIn(NamedTuple):
    """Run COPY ... FROM STDIN and feed it these blocks."""

    text: str
    blocks: Iterable[bytes | memoryview]


class InTransaction(NamedTuple):
    """Ask whether statements now run inside a transaction, ours or the caller's."""


class Changing(NamedTuple):
    """Announce that the operation changes the database, so that a driver that only reads refuses it at the start."""


class Pause(NamedTuple):
    seconds: float


SAVEPOINT, _RELEASE = Control("SAVEPOINT knn_pg"), Control("RELEASE knn_pg")
Request = Query | CopyIn | InTransaction | Changing | Pause
type Steps[T] = Generator[Request, Any, T]


def identifier(*parts: str) -> str:
    return sql.Identifier(*parts).as_string()


def literal(value: object) -> str:
    return sql.Literal(value).as_string().strip()


def execute(text: str, *params: Any) -> Steps[list[Any]]:
    return (yield Query(text, params))


def row(text: str, *params: Any) -> Steps[Any]:
    """The first row of a query, or None."""
    rows = yield Query(text, params)
    return rows[0] if rows else None


def value(text: str, *params: Any) -> Steps[Any]:
    """The first value of a query, or None."""
    first = yield from row(text, *params)
    return first[0] if first else None


def atomic[T](
    steps: Steps[T], settings: Mapping[str, str] | None = None, isolation: str = "READ COMMITTED"
) -> Steps[T]:
    """All of `steps` or none: in a transaction of ours, or under a savepoint in the one that is open."""
    nested = yield InTransaction()
    yield SAVEPOINT if nested else Control(f"BEGIN ISOLATION LEVEL {isolation}")
    try:
        before = (yield from _set(settings)) if settings else {}
        result = yield from steps
        if nested and before:
            yield from _set(before)  # Local settings outlive the savepoint.
    except GeneratorExit:
        raise
    except BaseException as error:
        try:
            yield Control("ROLLBACK TO knn_pg; RELEASE knn_pg" if nested else "ROLLBACK")
        except Exception:
            raise error from error.__cause__  # The connection is gone, and the first error says why.
        raise
    yield _RELEASE if nested else Control("COMMIT")
    return result


def changing[T](steps: Steps[T]) -> Steps[T]:
    yield Changing()
    return (yield from steps)


def guarded[T](steps: Steps[T]) -> Steps[T]:
    """An error in `steps` leaves the caller's transaction usable."""
    return (yield from atomic(steps) if (yield InTransaction()) else steps)


def in_utf8[T](steps: Steps[T], encoding: str) -> Steps[T]:
    """For a connection in another `encoding`, which could not carry every key and label."""
    if (yield InTransaction()):
        return (yield from atomic(steps, {"client_encoding": "UTF8"}))
    restore = Control(f"SET client_encoding = {literal(encoding)}")
    yield Control("SET client_encoding = 'UTF8'")
    try:
        result = yield from steps
    except GeneratorExit:
        raise
    except BaseException:
        yield restore
        raise
    yield restore
    return result


def _set(settings: Mapping[str, str]) -> Steps[dict[str, str]]:
    """Change settings for this transaction, and return what they were."""
    rows = yield Query(
        "SELECT name, current_setting(name), set_config(name, setting, true)"
        " FROM unnest($1::text[], $2::text[]) s (name, setting)",
        (list(settings), list(settings.values())),
    )
    return {name: before for name, before, _ in rows}
