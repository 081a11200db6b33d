"""A script that installs conda-forge packages: download.py WORK_FOLDER FINAL_PREFIX SPEC...

It fills WORK_FOLDER/prefix, ready to be moved to FINAL_PREFIX, and prints its progress in percent.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


class _Reporter(rattler.InstallerReporter):
    def __init__(self, records: list[rattler.RepoDataRecord]) -> None:
        self._total = sum(record.size or 1 for record in records)
        self._received: dict[int, int] = {}

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._received[download_idx] = progress
        # One write a line, since downloads report from several threads.
        os.write(1, b"%d\n" % (100 * sum(self._received.values()) // self._total))


async def _install(work: Path, final_prefix: str, specs: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=work / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        work / "prefix",
        cache_dir=work / "packages",
        alternative_target_prefix=final_prefix,
        reporter=_Reporter(records),  # type: ignore[abstract]  # The other callbacks default to nothing.
    )


if __name__ == "__main__":
    try:
        asyncio.run(_install(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
    except Exception as error:
        sys.exit(str(error))
    os._exit(0)  # All is in place, and rattler's threads must not meet an interpreter that is shutting down.
