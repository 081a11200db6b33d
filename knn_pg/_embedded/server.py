"""The embedded server as its callers see it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from knn_pg._embedded import account, probe
from knn_pg._embedded.paths import Paths
from knn_pg.errors import ServerError


@dataclass(frozen=True)
class Status:
    running: bool
    dsn: str
    home: Path
    version: str | None  # None until PostgreSQL is fetched.
    pid: int | None


class Server:
    """A private Postgres whose files are in `home`: by default $KNN_PG_HOME, else the user's data folder."""

    def __init__(self, home: Path | None = None) -> None:
        account.require_supported_system()
        self.home = Path(home or os.environ.get("KNN_PG_HOME") or _default_home()).expanduser().resolve()
        self.paths = Paths(self.home)

    @property
    def dsn(self) -> str:
        """A URL for psycopg and psql, the same across restarts."""
        return self.paths.dsn

    def start(self) -> str:
        """Fetch, create and start whatever is missing, and return the DSN. The server outlives the caller."""
        if probe.state(self.paths) != "ready":
            from knn_pg._embedded import cluster

            with self._reporting("start"):
                cluster.start(self.paths)
        return self.dsn

    def stop(self) -> None:
        """Shut the server down if it runs. Its data stays."""
        from knn_pg._embedded import cluster

        with self._reporting("stop"):
            cluster.stop(self.paths)

    def status(self) -> Status:
        """Report without fetching, creating or starting anything."""
        from knn_pg._embedded import binaries, processes

        process = processes.postmaster(self.paths)
        version = binaries.version(binaries.default_prefix())
        return Status(process is not None, self.dsn, self.home, version, process.pid if process else None)

    def program(self, name: str) -> Path:
        """The path of a PostgreSQL program such as psql or pg_dump, fetched if need be."""
        from knn_pg._embedded import binaries

        with self._reporting("be fetched"):
            path = binaries.fetch(binaries.default_prefix()) / name
        if not path.is_file():
            raise ServerError(f"PostgreSQL has no program {name!r}. Choose one from {path.parent}.")
        return path

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ServerError(
                f"The embedded server in {self.home} could not {action}: {error}. Make that path a folder "
                "that you can write to, or set KNN_PG_HOME or KNN_PG_DSN to use another server."
            ) from error


def _default_home() -> Path:
    from platformdirs import user_data_path

    return user_data_path("knn-pg")
