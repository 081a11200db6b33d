"""How kernels are compiled and spread over the cores."""

import os
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile without the GIL, and without reference counts: a kernel allocates nothing."""
    import numba

    # Numba's cache notices a change to a kernel's own file only, and not to those that it takes code from.
    function.__qualname__ += f"_{_source_checksum():x}"
    options |= {"nogil": True, "_nrt": False, "error_model": "numpy"}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # No folder is writable.
        return numba.njit(function, **options)


@cache
def _source_checksum() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def inlined(function: Callable[..., Any], **options: Any) -> Any:
    return kernel(function, forceinline=True, no_cpython_wrapper=True, **options)


def cores() -> int:
    return os.process_cpu_count() or 1


def in_parallel[T, R](work: Callable[[T], R], parts: Iterable[T]) -> list[R]:
    """On threads of this call's own, since a shared pool would not survive a fork."""
    parts = list(parts)
    if len(parts) <= 1:
        return [work(part) for part in parts]
    pool = ThreadPoolExecutor(min(cores(), len(parts)))
    try:
        return list(pool.map(work, parts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for the rest.
