"""The commands for a server: install, upgrade, maintain, psql, and starting and stopping the embedded one."""

import os
import shutil
import signal
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Typer

from knn_pg.cli.connecting import connect, named_server
from knn_pg.cli.options import Dsn, Format, Many, flag, option
from knn_pg.cli.output import note, say, show, show_json, tabulated
from knn_pg.errors import InvalidInput, ServerError
from knn_pg.results.display import Table

if TYPE_CHECKING:
    from knn_pg._embedded import Server

# libpq takes none of these from the environment.
_OTHER_SECRETS = {"sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key"}

server = Typer(help="Start, stop or look at the embedded server.", rich_markup_mode=None)


def install(
    print_only: Annotated[bool, flag("--print", "Print the SQL for review, without connecting.")] = False,
    remove: Annotated[bool, flag("--remove", "Remove the schema. Tables and pgvector stay.")] = False,
    drop_models: Annotated[bool, flag("--drop-models", "Let --remove drop every model too.")] = False,
    dsn: Dsn = None,
) -> None:
    """Install or remove the knn schema.

    The first `create` installs it too, if its role may. Run again, it repairs code and grants.

    \b
    Example: knn-pg install --print
    """
    if (print_only and remove) or (drop_models and not remove):
        raise InvalidInput("Those options do not go together. Pass --print alone, or --remove [--drop-models].")
    if print_only:
        from knn_pg._store.scripts import install_script

        return say(install_script().removesuffix("\n"))
    with connect(dsn) as db:
        if remove and not drop_models and (models := db.models()):
            raise InvalidInput(f"These models would go too: {', '.join(models)}. Pass --drop-models to accept that.")
        db.uninstall() if remove else db.install()
    note(f"The knn schema is {'removed' if remove else 'installed'}.")


def upgrade(
    print_only: Annotated[bool, flag("--print", "Print the SQL for review, without connecting.")] = False,
    dsn: Dsn = None,
) -> None:
    """Bring the knn schema and every model up to this release.

    It is all or nothing, and searches and writes go on meanwhile.

    \b
    Example: knn-pg upgrade
    """
    if print_only:
        from knn_pg._store.scripts import upgrade_statements

        return say("".join(upgrade_statements()) + "\n-- Now call knn.maintain() until it returns true.")
    with connect(dsn) as db:
        db.upgrade()
    note("The knn schema is up to date.")


def maintain(
    seconds: Annotated[float | None, option("N", "Stop after this long. By default, when all is done.")] = None,
    dsn: Dsn = None,
) -> None:
    """Do all that your models need: merge their logs, check their tables, and mend what can be mended.

    \b
    Example: knn-pg maintain --seconds 60
    """
    with connect(dsn) as db:
        done = db.maintain(seconds)
    note("Nothing is left to do." if done else "There is more to do. Run this again.")


def psql(
    arguments: Annotated[Many, Argument(metavar="ARGUMENTS", help="Passed on to psql.")] = None, dsn: Dsn = None
) -> None:
    """Open psql on the server.

    \b
    Example: knn-pg psql -c 'SELECT name, k FROM knn.models'
    """
    if named := named_server(dsn):
        if (program := shutil.which("psql")) is None:
            raise ServerError("There is no psql on the PATH. Install PostgreSQL's client programs.")
    else:
        named, program = _embedded().start(), str(_embedded().program("psql"))
    public, environment = _without_password(named)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and psql would inherit that.
    os.execve(program, [program, f"--dbname={public}", *(arguments or ())], os.environ | environment)


@server.command()
def start() -> None:
    """Start it, fetching PostgreSQL on first use, and print its DSN.

    \b
    Example: knn-pg server start
    """
    say(_embedded().start())


@server.command()
def stop() -> None:
    """Stop it. Its data stays.

    \b
    Example: knn-pg server stop
    """
    _embedded().stop()
    note("The embedded server is stopped.")


@server.command()
def status(format: Format = "table") -> None:
    """Say whether it runs, and where.

    \b
    Example: knn-pg server status
    """
    found = _embedded().status()
    if format == "table":
        rows = [(name, value) for name, value in vars(found).items() if name != "running" and value is not None]
        show(Table(("server", "running" if found.running else "stopped"), rows), format, keep=(0, 1))
    else:
        show_json(found) if format == "json" else show(tabulated([vars(found)]), format)


def _embedded() -> "Server":
    from knn_pg._embedded import Server

    return Server()


def _without_password(dsn: str) -> tuple[str, dict[str, str]]:
    """Every user of the machine can read a command line, so the password goes by the environment."""
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict, make_conninfo

    try:
        parts = conninfo_to_dict(dsn)
    except ProgrammingError:  # Its message quotes the DSN.
        raise InvalidInput("The DSN cannot be read. Give one such as postgresql://user@host/database.") from None
    if secrets := _OTHER_SECRETS & set(parts):
        raise InvalidInput(f"psql would show {min(secrets)} on its command line. Move it to ~/.pg_service.conf.")
    password = parts.pop("password", None)
    return make_conninfo("", **parts), {} if password is None else {"PGPASSWORD": str(password)}
