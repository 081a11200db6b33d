"""PostgreSQL and pgvector, fetched once into a cache that all of a user's servers share."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from knn_pg._embedded import account
from knn_pg._progress import progress
from knn_pg.errors import ServerError

# A data folder works with one major version only.
MAJOR = 18
_PACKAGES = [f"postgresql {MAJOR}.*", "pgvector >=0.8"]


def default_prefix() -> Path:
    from platformdirs import user_cache_path

    # The server's user could not run programs that are kept in root's home.
    cache = Path("/var/cache/knn-pg") if account.is_root() else user_cache_path("knn-pg")
    return cache / f"postgresql-{MAJOR}"


def version(prefix: Path) -> str | None:
    """The version of PostgreSQL in `prefix`, or None before it is fetched."""
    records = (prefix / "conda-meta").glob(f"postgresql-{MAJOR}.*.json")
    return next((record.name.split("-")[1] for record in records), None)


def fetch(prefix: Path) -> Path:
    """Install into `prefix` unless that is done, and return the folder of programs."""
    programs = prefix / "bin"
    if not (programs / "postgres").exists():
        from filelock import FileLock

        _make_cache(prefix.parent)
        with FileLock(f"{prefix}.lock"):
            if not (programs / "postgres").exists():
                _install(prefix)
    return programs


@contextmanager
def workspace(destination: Path) -> Iterator[Path]:
    """A new folder in which to prepare `destination`. Clears away those of interrupted runs."""
    stem = f"{destination.name}.partial-"
    for leftover in destination.parent.glob(f"{stem}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=stem, dir=destination.parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _make_cache(cache: Path) -> None:
    if not cache.exists():
        cache.mkdir(parents=True, exist_ok=True)
        cache.chmod(0o755)  # Whatever the umask, the server's user must get through.


def _install(prefix: Path) -> None:
    print(f"Fetching PostgreSQL {MAJOR} and pgvector from conda-forge, once.", file=sys.stderr)
    with workspace(prefix) as work:
        _download(work, prefix)
        shutil.rmtree(prefix, ignore_errors=True)
        (work / "prefix").rename(prefix)


def _download(work: Path, prefix: Path) -> None:
    # A process of its own keeps rattler's event loop and threads, and the umask, out of the caller's.
    command = [sys.executable, "-P", str(Path(__file__).with_name("download.py")), str(work), str(prefix)]
    messages, shown = [], 0
    with (
        progress("Fetching PostgreSQL", total=100) as advance,
        subprocess.Popen(
            [*command, *_PACKAGES], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, umask=0o022
        ) as process,
    ):
        for line in process.stdout or ():
            if line.strip().isdigit():
                advance(int(line) - shown)
                shown = int(line)
            else:
                messages.append(line)
    if process.returncode:
        cause = "".join(messages).strip() or f"the download ended with status {process.returncode}."
        raise ServerError(
            f"PostgreSQL could not be fetched from conda-forge: {cause}\n"
            "Check the network and try again, or set KNN_PG_DSN to a Postgres with pgvector."
        )
