"""Find and end one server's processes.

They are known by the cluster's name, which Postgres puts in each command line. A pid file would
not do: it omits orphaned backends, and its pid may by now be a zombie's or a stranger's.
"""

import signal
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from knn_pg._embedded import account
from knn_pg._embedded.paths import Paths


def postmaster(paths: Paths) -> psutil.Process | None:
    # A backend shows its parent's command line for an instant, so take the oldest.
    found = _showing(f"cluster_name={paths.name}")
    return min(found, key=lambda process: process.info["create_time"], default=None)


def end_all(paths: Paths, seconds: float) -> bool:
    """Shut down cleanly, then kill the backends of any dead postmaster. False if time runs out."""
    if running := postmaster(paths):
        _send(running, signal.SIGINT)
    if not wait_until(lambda: postmaster(paths) is None, seconds):
        return False
    for orphan in _showing(paths.name):
        _send(orphan, signal.SIGKILL)
    return wait_until(lambda: not _showing(paths.name), seconds)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.01
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.2, 0.5)
    return True


def _showing(text: str) -> list[psutil.Process]:
    return [
        process
        for process in psutil.process_iter(["name", "uids", "cmdline", "create_time"])
        if process.info["name"] == "postgres"
        and text in " ".join(process.info["cmdline"] or ())
        and process.info["uids"].real == account.server_id()
    ]


def _send(process: psutil.Process, number: signal.Signals) -> None:
    with suppress(psutil.NoSuchProcess):
        process.send_signal(number)
