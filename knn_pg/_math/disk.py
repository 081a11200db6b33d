"""Arrays that are too large for memory. They lie in nameless temporary files, and are mapped."""

import math
import mmap
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from knn_pg.errors import InvalidInput, KnnError

_BLOCK = 64 << 20
_ALIGNMENT = 64
# No WeakSet: another thread would break its iteration, and its callback would swallow a Ctrl-C.
_mappings: set[weakref.ref[mmap.mmap]] = set()


def allowance() -> float:
    """How many bytes of memory a model's rows may take in this process."""
    if given := os.environ.get("KNN_PG_MEMORY_MB"):
        with suppress(ValueError):
            if 0 < float(given) < math.inf:
                return float(given) * 1e6
        raise InvalidInput(f"$KNN_PG_MEMORY_MB is {given!r}. Give a number of megabytes, such as 1000.")
    import psutil

    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container sees the whole machine's.
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return max(available / 2, 50e6)


class Growing:
    """An array that is appended to in place. It is in memory until it is moved `to_disk`."""

    def __init__(self, like: np.ndarray) -> None:
        self.rows, self._type, self._shape = 0, like.dtype.newbyteorder("="), like.shape[1:]
        self._held = bytearray()
        self._objects: list[np.ndarray] = [like[:0]]
        self._file: IO[bytes] | None = None

    def append(self, block: np.ndarray) -> None:
        self.rows += len(block)
        if self._type.hasobject:
            self._objects.append(block)
        elif self._file is None:
            self._held += _bytes(block.astype(self._type, copy=False))
        else:
            with _writing():
                self._file.write(_bytes(block.astype(self._type, copy=False)))

    def to_disk(self) -> Growing:
        if self._file is None:
            with _writing():
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`array` closes it)
                self._file.write(self._held)
            self._held = bytearray()
        return self

    def array(self) -> np.ndarray:
        """Nothing can be appended afterwards."""
        memory: Any = self._held
        if self._file is not None:
            with _writing(), self._file as file:
                file.flush()
                if file.tell():
                    memory = mmap.mmap(file.fileno(), 0)
                    _mappings.add(weakref.ref(memory, _mappings.discard))
        if self._type.hasobject:
            return np.concatenate(self._objects)
        return np.ndarray((self.rows, *self._shape), self._type, memory)


def holds(array: np.ndarray) -> bool:
    base: Any = array
    while _mappings and isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, mmap.mmap)


def joined(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """On disk if they come to more than a block. There must be one."""
    whole, size = None, 0
    for block in blocks:
        whole, size = whole or Growing(block), size + block.nbytes
        (whole.to_disk() if size > _BLOCK else whole).append(block)
    assert whole is not None
    return whole.array()


def put(array: np.ndarray) -> np.ndarray:
    """On disk, however small it is."""
    if holds(array):
        return array
    (whole := Growing(array).to_disk()).append(array)
    return whole.array()


def slices(count: int, row_bytes: int) -> Iterator[slice]:
    """Of as many rows as may be worked on at once. There is always one."""
    step = _BLOCK // max(row_bytes, 16) + 1
    return (slice(start, start + step) for start in range(0, max(count, 1), step))


def take(array: np.ndarray, which: Any) -> np.ndarray:
    """`array[which]`, with never more than a block of a file in memory."""
    if not holds(array):
        return array[which]
    if isinstance(which, slice) or which.dtype == bool:
        array, mask = (array[which], None) if isinstance(which, slice) else (array, which)
        blocks = slices(len(array), array.strides[0])
        return joined(_copied(array[some], slice(None) if mask is None else mask[some]) for some in blocks)
    places = which.ravel()
    taken = joined(_gathered(array, places[some]) for some in slices(len(places), array[:1].nbytes))
    return taken.reshape(*which.shape, *array.shape[1:])


def _gathered(array: np.ndarray, places: np.ndarray) -> np.ndarray:
    """In the order of the file, so that no page is read twice."""
    taken = np.empty((len(places), *array.shape[1:]), array.dtype)
    blocks = places % len(array) // (_BLOCK // array.strides[0] + 1)
    order = np.argsort(blocks.astype(np.uint16), kind="stable")
    for some in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
        taken[some] = _copied(array, places[some])
    return taken


def _copied(array: np.ndarray, which: Any) -> np.ndarray:
    """The system still caches the pages that were read, but no longer counts them as ours."""
    taken = np.array(array[which], copy=isinstance(which, slice) or None)
    for reference in _mappings.copy() if hasattr(mmap, "MADV_DONTNEED") else ():
        if (mapping := reference()) is not None:
            mapping.madvise(mmap.MADV_DONTNEED)
    return taken


class Shelf:
    """Objects that are put aside in one file. What is fetched from it maps its arrays, and does not read them."""

    def __init__(self) -> None:
        self._objects: list[tuple[int, int, list[slice]]] = []
        with _writing():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the shelf)

    def append(self, thing: Any) -> None:
        arrays: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(thing, 5, buffer_callback=arrays.append)
        with _writing():
            start, spans = self._skip_to(mmap.ALLOCATIONGRANULARITY), []
            for each in (memoryview(rest), *(array.raw() for array in arrays)):
                offset = self._skip_to(_ALIGNMENT) - start
                spans.append(slice(offset, offset + self._file.write(each)))
            self._file.flush()
        self._objects.append((start, self._file.tell() - start, spans))

    def __getitem__(self, number: int) -> Any:
        start, size, (rest, *arrays) = self._objects[number]
        memory = memoryview(mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_COPY, offset=start))
        return pickle.loads(memory[rest], buffers=[memory[each] for each in arrays])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self._objects)))

    def __del__(self) -> None:
        with suppress(AttributeError, OSError):
            self._file.close()

    def _skip_to(self, multiple: int) -> int:
        self._file.write(bytes(-self._file.tell() % multiple))
        return self._file.tell()


def _bytes(block: np.ndarray) -> memoryview:
    return np.ascontiguousarray(block).reshape(-1).view(np.uint8).data


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KnnError(
            f"Rows that do not fit in memory could not be kept in a temporary file: {error}."
            " Make room, or point $TMPDIR at a larger disk."
        ) from error
