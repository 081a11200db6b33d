"""Shards on the workers of a Dask cluster. Workers only search: the client reads, votes and writes."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from knn_pg._batch.shards import Search
from knn_pg._engine.groups import GroupedIndex
from knn_pg._math.found import Found
from knn_pg.errors import InvalidInput, KnnError, ServerError

_RETRY_DELAYS = (0.2, 1, 5)


def check_client(client: Any) -> None:
    from distributed import Client

    if not isinstance(client, Client) or client.asynchronous:
        raise InvalidInput("client is not a blocking Dask client. Pass a distributed.Client(...).")


class OnCluster:
    """Scatters each shard to one worker on first use. After that the scheduler tracks where it is."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._shard_builders: list[Callable[[], GroupedIndex]] = []
        self._shard_futures: dict[int, Any] = {}
        with _translate_cluster_errors():
            self.least_shards = 2 * max(sum(client.nthreads().values()), 1)

    def add(self, make: Callable[[], GroupedIndex]) -> None:
        self._shard_builders.append(make)

    def search(self, searches: Iterator[tuple[int, Search]]) -> Iterator[Found]:
        """Retry on failure, because Dask cannot recompute scattered data that was lost with a worker."""
        requests = list(searches)
        with _translate_cluster_errors():
            for delay in _RETRY_DELAYS:
                with suppress(Exception):  # The loss of a worker raises many types of exception.
                    return self._run_searches(requests)
                time.sleep(delay)
            return self._run_searches(requests)

    def _run_searches(self, requests: list[tuple[int, Search]]) -> Iterator[Found]:
        futures = [self._submit_search(shard, search) for shard, search in requests]
        return iter([future.result() for future in futures])

    def _submit_search(self, shard: int, search: Search) -> Any:
        # The location is looked up each time: a worker that retires moves its shards, and one that dies loses them.
        workers = self._locate_shard(shard) or self._scatter_shard(shard)
        (search_future,) = self._client.scatter([search], workers, hash=False)
        return self._client.submit(
            _search_shard,
            self._shard_futures[shard],
            search_future,
            key=_create_task_key(),
            workers=workers,
            allow_other_workers=True,  # Otherwise the task would never run if its worker retired first.
        )

    def _locate_shard(self, shard: int) -> list[str]:
        if (future := self._shard_futures.get(shard)) is None or future.status != "finished":
            return []
        return list(self._client.who_has([future])[future.key])

    def _scatter_shard(self, shard: int) -> list[str]:
        index = self._shard_builders[shard]()
        # An adaptive cluster starts a worker only for a pending task, and keeps it while it holds that task's result.
        placeholder = None
        while not (workers := sorted(self._client.nthreads())):
            placeholder = self._client.submit(bool, key=_create_task_key())
            placeholder.result()
        worker = workers[shard % len(workers)]
        (self._shard_futures[shard],) = self._client.scatter([index], [worker], hash=False)
        return [worker]


def _create_task_key() -> str:
    return f"knn-pg-{uuid.uuid4().hex}"


def _search_shard(shard: GroupedIndex, search: Search) -> Found:
    return shard.search(*search)


@contextmanager
def _translate_cluster_errors() -> Iterator[None]:
    try:
        yield
    except KnnError:
        raise
    except Exception as error:
        message = f"The Dask cluster failed ({error!r}), and nothing was written. Check its workers."
        raise ServerError(message) from error
