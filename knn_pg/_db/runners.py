"""Pick the server for an operation, and run it there."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from knn_pg._db import drivers
from knn_pg._db.connections import create_acquirer, create_async_acquirer, differs_by_thread, has_open_transaction
from knn_pg._db.pool import POOL_SIZE, POOL_TIMEOUT, Pool
from knn_pg._db.steps import Steps
from knn_pg._recipe.recipe import check_count, is_number
from knn_pg.errors import InvalidInput

_REST_SECONDS = 5
_PRIMARY = {"connect_timeout": 10}
# A replica whose machine vanishes says no farewell, and TCP alone would wait for minutes.
_REPLICA = {"connect_timeout": 2, "keepalives_idle": 2, "keepalives_interval": 1, "tcp_user_timeout": 5000}


class Runner:
    """Sends reads to the replicas in turn. Whatever a replica cannot answer goes to the primary.

    Its error may only mean that it lags, and lacks a model or a key. So the caller sees the primary's errors alone.
    """

    def __init__(
        self, primary: Any, replicas: Sequence[Any], pool_size: int = POOL_SIZE, pool_timeout: float = POOL_TIMEOUT
    ) -> None:
        if not isinstance(replicas, list | tuple):
            raise InvalidInput("replicas is not a list. Pass one, such as replicas=[dsn].")
        if not is_number(pool_timeout, 0, math.inf):
            raise InvalidInput(f"pool_timeout is {pool_timeout!r}. Give the seconds to wait, 0 or more.")
        self._limits = check_count("pool_size", pool_size), float(pool_timeout)
        self._pools: list[Pool] = []
        self._target, self._replica_targets = primary, tuple(replicas)
        self._primary = self._source(primary, _PRIMARY)
        self._replicas = [self._source(replica, _REPLICA) for replica in replicas]
        if not self._pools and self._limits != (POOL_SIZE, POOL_TIMEOUT):
            raise InvalidInput(
                "pool_size and pool_timeout are for a DSN. Set those of your own pool where you make it."
            )
        self._resting_until = [0.0] * len(replicas)
        self._turns = itertools.count()
        self._twins: dict[Any, Runner] = {}

    def run[T](self, operation: Callable[[], Steps[T]], reads: bool, computes: bool) -> Any:
        for replica in self._awake() if reads and self._replicas else ():
            used = None
            with suppress(Exception), self._replicas[replica]() as link:
                used = link
                return drivers.run(link, operation())
            if not self._rest_if_down(replica, used):
                break
        with self._primary() as link:
            return drivers.run(link, operation())

    @property
    def differs_by_thread(self) -> bool:
        return differs_by_thread(self._target)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()
        for twin in list(self._twins.values()):
            twin.close()

    def twin(self) -> Runner | None:
        """One that awaits if this one blocks, and the reverse. None unless every server was given by its DSN."""
        if len(self._pools) <= len(self._replicas):
            return None
        loop = None if isinstance(self, AsyncRunner) else asyncio.get_running_loop()  # A pool serves one loop.
        if loop not in self._twins:
            for ended in [each for each in list(self._twins) if each is not None and each.is_closed()]:
                if old := self._twins.pop(ended, None):
                    old.close()
            kind = Runner if loop is None else AsyncRunner
            self._twins.setdefault(loop, kind(self._target, self._replica_targets, *self._limits))
        return self._twins[loop]

    def _source(self, target: Any, defaults: dict[str, Any]) -> Any:
        if not isinstance(target, str):
            return self._borrowing(target)
        self._pools.append(Pool(target, defaults, *self._limits))
        return self._borrowing(self._pools[-1])

    def _borrowing(self, target: Any) -> Any:
        return target.borrow if isinstance(target, Pool) else create_acquirer(target)

    def _awake(self) -> Iterator[int]:
        if has_open_transaction(self._target):
            return iter(())  # No replica has its writes, its snapshot or its role.
        first, count = next(self._turns), len(self._replicas)
        in_turn = ((first + step) % count for step in range(count))
        return (replica for replica in in_turn if self._resting_until[replica] < time.monotonic())

    def _rest_if_down(self, replica: int, link: Any) -> bool:
        if is_down := link is None or link.closed:
            self._resting_until[replica] = time.monotonic() + _REST_SECONDS
        return is_down


class AsyncRunner(Runner):
    async def run[T](self, operation: Callable[[], Steps[T]], reads: bool, computes: bool) -> T:
        for replica in self._awake() if reads and self._replicas else ():
            used = None
            with suppress(Exception):
                async with self._replicas[replica]() as link:
                    used = link
                    return await drivers.run_async(link, operation(), computes)
            if not self._rest_if_down(replica, used):
                break
        async with self._primary() as link:
            return await drivers.run_async(link, operation(), computes)

    def _borrowing(self, target: Any) -> Any:
        return target.borrow_async if isinstance(target, Pool) else create_async_acquirer(target)
