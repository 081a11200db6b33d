"""Who runs Postgres: the caller, unless that is root, which Postgres refuses."""

import os
import sys
from pathlib import Path
from typing import Any

from knn_pg.errors import ServerError

# Debian and systemd give this id to no account, so no other service can read the server's files.
_SERVER_ID = 65521
# initdb insists on an account with a name, so `nobody` runs it and then loses the files.
_NOBODY_ID = 65534


def is_root() -> bool:
    return os.geteuid() == 0


def server_id() -> int:
    return _SERVER_ID if is_root() else os.geteuid()


def initdb_id() -> int:
    return _NOBODY_ID if is_root() else os.geteuid()


def require_supported_system() -> None:
    if os.name != "posix" or (is_root() and sys.platform != "linux"):
        raise ServerError(
            "The embedded server runs on Linux, and on macOS for users other than root. "
            "Set KNN_PG_DSN to a Postgres with pgvector instead."
        )


def data_argument() -> str:
    """How Postgres names the data folder, which is its working directory.

    Root's folders are closed to the server's user. Linux's link to the working directory leads
    past them into this one folder, so none of them has to be opened up.
    """
    return "/proc/self/cwd" if is_root() else "."


def process_options(user: int, folder: Path) -> dict[str, Any]:
    """Arguments for `subprocess` that run a program as `user`, away from the caller's PG variables."""
    identity = {"user": user, "group": user, "extra_groups": []} if is_root() else {}
    return {"cwd": folder, "env": {"PATH": os.defpath, "LC_ALL": "C"}, **identity}


def hand_over(folder: Path, user: int) -> None:
    """Give a folder of ours to `user`. The top goes last, so that an interrupted run is repeated."""
    if is_root() and folder.stat().st_uid != user:
        for path in [*folder.rglob("*"), folder]:
            os.lchown(path, user, user)
