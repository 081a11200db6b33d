"""The commands that look after a model: status, refresh, export and drop."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

from knn_pg.cli.connecting import connect, open_model
from knn_pg.cli.options import Dsn, Format, Name
from knn_pg.cli.output import note, say, show, show_result
from knn_pg.errors import NotFound, PermissionDenied
from knn_pg.results.display import Table, shown_as

if TYPE_CHECKING:
    from knn_pg.database import Database
    from knn_pg.results import Status


def status(
    name: Annotated[str | None, Argument(metavar="MODEL", help="Without one, list them all.")] = None,
    format: Format = "table",
    dsn: Dsn = None,
) -> None:
    """Show how a model is doing, or list the models. Exits with 1 if one has a problem.

    \b
    Example: knn-pg status homes
    """
    with connect(dsn) as db:
        found = [db.model(name).status()] if name is not None else list(_statuses(db))
    if name is not None:
        show_result(found[0], format, [found[0].to_dict()])
    else:
        _list(found, format)
    if any(each.problem for each in found):
        raise Exit(1)


def _statuses(db: "Database") -> Iterator["Status"]:
    """Of the models that this role may use."""
    for name in db.models():
        with suppress(PermissionDenied, NotFound):
            yield db.model(name).status()


def _list(found: list["Status"], format: Format) -> None:
    columns = ("name", "table", "target", "k", "metric", "features", "search")
    rows = [[getattr(each, column) for column in columns] for each in found]
    for row, each in zip(rows, found, strict=True):
        row[2] = ", ".join(each.target) if isinstance(each.target, list) else each.target
    if format != "table":
        return show(
            Table((*columns, "problem"), [[*row, each.problem] for row, each in zip(rows, found, strict=True)]), format
        )
    if not rows:
        return note("There are no models. Make one with knn-pg create, or try knn-pg demo.")
    show(Table(columns, rows), format)
    for each in found:
        if each.problem:  # A table's column would cut it short.
            say(shown_as(f"{each.name}: {each.problem}"))


def refresh(name: Name, dsn: Dsn = None) -> None:
    """Fit a model's scaling again, and rebuild its index.

    \b
    Example: knn-pg refresh homes
    """
    with open_model(dsn, name) as model:
        model.refresh()
    note(f"Refreshed model {name}.")


def export(name: Name, dsn: Dsn = None) -> None:
    """Print SQL that creates a model, as fitted, on another database.

    \b
    Example: knn-pg export homes
    """
    with open_model(dsn, name) as model:
        say(model.export().removesuffix("\n"))


def drop(name: Name, dsn: Dsn = None) -> None:
    """Remove a model. Its table stays.

    \b
    Example: knn-pg drop homes
    """
    with open_model(dsn, name) as model:
        model.drop()
    note(f"Dropped model {name}. Its table is as it was.")
