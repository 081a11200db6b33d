"""Create, start and stop the Postgres cluster of one home, one process at a time."""

import fcntl
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil
from filelock import FileLock

from knn_pg._embedded import account, binaries, probe, processes
from knn_pg._embedded.paths import PORT, USER, Paths
from knn_pg._embedded.processes import wait_until
from knn_pg.errors import ServerError

_PATIENCE_SECONDS = 300  # Enough to replay or flush a full write-ahead log.
_LOG_LINES = 10


def start(paths: Paths) -> None:
    paths.make_folder()
    with FileLock(paths.control_lock):
        _wait_while_busy(paths)
        if probe.state(paths) == "ready":
            return
        programs = binaries.fetch(binaries.default_prefix())
        _end_processes(paths)
        if not paths.data.exists():
            _create(paths, programs)
        _launch(paths, programs)
        _wait_until_ready(paths)


def stop(paths: Paths) -> None:
    if paths.folder.exists():
        paths.make_folder()
        with FileLock(paths.control_lock):
            _end_processes(paths)
    else:
        _end_processes(paths)


def _end_processes(paths: Paths) -> None:
    if not processes.end_all(paths, _PATIENCE_SECONDS):
        raise _failure(paths, "did not stop", f"Kill the postgres processes named {paths.name}.")
    with suppress(FileNotFoundError):
        if paths.socket_is_private():
            paths.socket.unlink(missing_ok=True)
            Path(f"{paths.socket}.lock").unlink(missing_ok=True)
            paths.socket_folder.rmdir()


def _create(paths: Paths, programs: Path) -> None:
    """Run initdb aside, so that the data folder is either whole or absent."""
    command = [str(programs / "initdb"), "-D", account.data_argument(), "-U", USER, "--no-instructions"]
    command += ["--encoding=UTF8", "--locale=C", "--auth-local=trust", "--auth-host=reject"]
    command += [f"--set={name}={value}" for name, value in _tuning().items()]
    with binaries.workspace(paths.data) as work, paths.log.open("ab") as log:
        account.hand_over(work, account.initdb_id())
        if _run(command, account.initdb_id(), work, log).returncode:
            raise _failure(paths, "could not create its data folder", "Check that the disk has room.")
        work.rename(paths.data)


def _tuning() -> dict[str, str]:
    """These go into postgresql.conf, so that ALTER SYSTEM can change them."""
    megabytes = psutil.virtual_memory().total >> 20
    return {
        "shared_buffers": f"{min(megabytes // 8, 2048)}MB",
        "maintenance_work_mem": f"{min(megabytes // 16, 512)}MB",
        "max_wal_size": "4GB",
        "jit": "off",
        "log_checkpoints": "off",
    }


def _launch(paths: Paths, programs: Path) -> None:
    command = [str(programs / "postgres"), "-D", account.data_argument(), f"--cluster_name={paths.name}"]
    command += ["--listen_addresses=", f"--port={PORT}", f"--unix_socket_directories={paths.socket_folder}"]
    # Every process of the server inherits this lock, so it is held until the last one is gone.
    with paths.data_lock.open("ab") as lock, paths.log.open("ab") as log:
        if not wait_until(lambda: _take(lock), 3):
            raise ServerError(
                f"Another server is using {paths.data}: the folder was moved while it ran, or another "
                f"container shares it. Stop that server first; its pid heads {paths.pid_file}."
            )
        # Postgres would trust a stale file whose pid is now a zombie's or another process's.
        paths.pid_file.unlink(missing_ok=True)
        paths.make_socket_folder()
        account.hand_over(paths.data, account.server_id())
        # The shell exits at once, which leaves the server outside the caller's tree of processes.
        detached = ["/bin/sh", "-c", '"$@" &', "sh", *command]
        options = {"pass_fds": [lock.fileno()], "start_new_session": True}
        _run(detached, account.server_id(), paths.data, log, **options)


def _run(
    command: list[str], user: int, folder: Path, log: BinaryIO, **options: Any
) -> subprocess.CompletedProcess[bytes]:
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    return subprocess.run(command, **account.process_options(user, folder) | streams | options)


def _take(lock: BinaryIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _wait_while_busy(paths: Paths) -> None:
    if not wait_until(lambda: probe.state(paths) != "busy", _PATIENCE_SECONDS):
        raise _failure(paths, "takes no connections", "Wait, or run `knn-pg server stop` and try again.")


def _wait_until_ready(paths: Paths) -> None:
    with paths.data_lock.open("ab") as lock:
        wait_until(lambda: probe.state(paths) == "ready" or _take(lock), _PATIENCE_SECONDS)
    if probe.state(paths) != "ready":
        raise _failure(paths, "did not start", "Mend what its log names, or set KNN_PG_HOME to a new folder.")


def _failure(paths: Paths, what: str, remedy: str) -> ServerError:
    lines = paths.log.read_text(errors="replace").splitlines() if paths.log.exists() else []
    tail = "\n".join(lines[-_LOG_LINES:])
    return ServerError(f"The embedded server {what}. {remedy}\nThe end of {paths.log}:\n{tail}")
