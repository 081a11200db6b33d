"""The list of commands, and the one place where an error becomes a message."""

import warnings
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperCommand

from knn_pg.cli.messages import as_flag, without_passwords
from knn_pg.cli.options import Dsn
from knn_pg.cli.output import note
from knn_pg.cli.parsing import shielded
from knn_pg.errors import KnnError

#: Each command's module, in the order of the help.
COMMANDS = {
    "demo": "demo",
    **dict.fromkeys(("load", "create"), "modelling"),
    **dict.fromkeys(("neighbors", "similar"), "searching"),
    "predict": "predicting",
    "explain": "searching",
    **dict.fromkeys(("duplicates", "outliers", "impute"), "jobs"),
    **dict.fromkeys(("shapes", "evaluate", "tune"), "scoring"),
    **dict.fromkeys(("status", "refresh", "export", "drop"), "tending"),
    **dict.fromkeys(("maintain", "install", "upgrade", "psql", "server"), "administering"),
}


class _TakesValues(TyperCommand):
    """A row or a key may start with a minus sign."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [shielded(each) for each in args])


def _before(ctx: typer.Context, dsn: Dsn = None) -> None:
    """Exact, always fresh k-nearest neighbours inside Postgres.

    Start with `knn-pg demo`. With a file of your own: load it, create a model, then predict.
    """
    ctx.default_map = {ctx.invoked_subcommand or "": {"dsn": dsn}}


def group_of(names: Iterable[str]) -> Any:
    """The program, with just these commands."""
    # Plain help, because importing Rich's formatting would take most of the time that --help has.
    app = typer.Typer(
        rich_markup_mode=None, pretty_exceptions_enable=False, context_settings={"max_content_width": 110}
    )
    app.callback()(_before)
    for name in names:
        module = COMMANDS[name]
        command = getattr(import_module(f"knn_pg.cli.{module}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            cls = _TakesValues if module in ("searching", "predicting") else None
            app.command(cls=cls, context_settings={"ignore_unknown_options": name == "psql"})(command)
    return typer.main.get_command(app)


def run(args: Sequence[str]) -> int:
    # Typer reads every option of every command that it is given, which takes longer than a search.
    group = group_of(args[:1] if args and args[0] in COMMANDS else COMMANDS)
    warnings.showwarning = lambda said, *_, **__: note(
        f"Warning: {said.worded(as_flag) if isinstance(said, KnnError) else said}"
    )
    try:
        return int(group.main(list(args) or ["--help"], "knn-pg", standalone_mode=False) or 0)
    except typer.TyperException as error:
        path = getattr(getattr(error, "ctx", None), "command_path", "knn-pg")
        return _fail(f"{error.format_message()}\nSee {path} --help.", error.exit_code)
    except KnnError as error:
        return _fail(error.worded(as_flag))
    except Exception as error:
        return _fail(f"{type(error).__name__}: {error}")


def _fail(message: str, status: int = 1) -> int:
    first, *rest = without_passwords(message).strip().split("\n")
    note(f"Error: {first}")
    if rest:
        note(" ".join(line.strip() for line in rest))
    return status
