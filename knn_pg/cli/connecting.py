"""Which server a command talks to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import knn_pg
from knn_pg.cli.output import note
from knn_pg.errors import InvalidInput

if TYPE_CHECKING:
    from knn_pg import Database, Model


def named_server(dsn: str | None) -> str | None:
    """None stands for the embedded server, which is then announced."""
    if dsn is not None and not dsn.strip():
        # An unset variable in a script must not send its command to another server.
        raise InvalidInput("--dsn is empty. Give a DSN, or leave the option out.")
    if not (dsn := dsn or os.environ.get("KNN_PG_DSN")):
        note("Using the embedded server. --dsn or $KNN_PG_DSN picks another.")
        return None
    from knn_pg._db.dsn import convert_to_libpq_dsn  # Imports psycopg, which --help does not need.

    return convert_to_libpq_dsn(dsn)


def connect(dsn: str | None) -> "Database":
    return knn_pg.connect(named) if (named := named_server(dsn)) else knn_pg.embedded()


@contextmanager
def open_model(dsn: str | None, name: str) -> Iterator["Model"]:
    with connect(dsn) as db:
        yield db.model(name)
