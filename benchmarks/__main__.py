"""Run the suites on a throwaway server, and print a Markdown table for each."""

import argparse
import importlib
import os
import sys
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

SUITES = (
    "search",
    "sizes",
    "batches",
    "tuning",
    "ties",
    "quality",
    "calibration",
    "jobs",
    "app",
    "clients",
    "tenants",
    "upkeep",
    "bulk_writes",
    "embeddings",
    "documents",
    "files",
    "corners",
    "shipping",
    "scale",
    "memory",
)


@contextmanager
def server(dsn):
    from knn_pg._embedded import Server

    if dsn:
        yield dsn
        return
    with tempfile.TemporaryDirectory() as home:
        embedded = Server(Path(home))
        try:
            yield embedded.start()
        finally:
            embedded.stop()


@contextmanager
def scratch_database(dsn):
    import psycopg
    from psycopg.conninfo import make_conninfo

    name = f"knn_bench_{uuid.uuid4().hex[:8]}"
    with psycopg.connect(dsn, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
        try:
            yield make_conninfo(dsn, dbname=name)
        finally:
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def use_the_widest_blas_kernels():
    """faiss's own OpenBLAS takes a processor newer than itself for an ancient one, and is then unfairly slow."""
    flags = Path("/proc/cpuinfo").read_text().split()
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    if kernels := "SkylakeX" if "avx512f" in flags else "Haswell" if "avx2" in flags else None:
        os.environ["OPENBLAS_CORETYPE"] = kernels


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    suites = f"any of {', '.join(SUITES)}; by default all. tenants:filters,batch runs only those parts"
    parser.add_argument("suites", nargs="*", metavar="suite", help=suites)
    parser.add_argument("--dsn", help="a server to make scratch databases on, instead of a throwaway one")
    options = parser.parse_args()
    if unknown := {suite.partition(":")[0] for suite in options.suites} - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    use_the_widest_blas_kernels()

    from benchmarks.harness import Bench

    with server(options.dsn) as dsn:
        for suite in options.suites or SUITES:
            with scratch_database(dsn) as scratch, Bench(scratch) as bench:
                print(
                    f"\n## {suite}\n\n| job | knn_pg | peer | its figure | ratio | target |\n|---|--:|---|--:|--:|---|"
                )
                name, _, parts = suite.partition(":")
                importlib.import_module(f"benchmarks.{name}").run(bench, *(parts.split(",") if parts else ()))
                sys.stdout.flush()


if __name__ == "__main__":
    main()
