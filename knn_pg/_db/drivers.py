"""The two loops that carry out an operation's requests: one blocks, one awaits."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import psycopg

from knn_pg._db.links import Link, PsycopgLink
from knn_pg._db.steps import Control, CopyIn, Request, Steps, in_utf8

_UTF8 = ("UTF8", "UTF-8", "'UTF-8'")  # PgBouncer repeats the client's own spelling.


def run[T](connection: Link | psycopg.Connection[Any], steps: Steps[T]) -> T:
    link = connection if isinstance(connection, Link) else PsycopgLink(connection)
    steps = _encoded(link, steps)
    reply: Any = None
    while True:
        finished, request = _advance(steps, reply)
        if finished:
            return request
        try:
            reply = link.perform(request)
        except BaseException as error:  # Ctrl-C too: the operation has its own cleaning up to do.
            reply = link.translated(error)


async def run_async[T](link: Link, steps: Steps[T], computes: bool = False) -> T:
    """With `computes`, the work between requests runs in a thread and leaves the event loop free."""
    steps = _encoded(link, steps)
    request: Any = None
    if link.cancels_at_once and not computes:  # Until it opens a transaction or a savepoint, it needs no task.
        finished, request = _advance(steps, None)
        while not finished and not isinstance(request, Control):
            try:
                reply = await link.perform(request)
            except Exception as error:
                reply = link.translated(error)
            finished, request = _advance(steps, reply)
        if finished:
            return request
    running = _Running(link, steps, computes, request)
    try:
        return await asyncio.shield(running.task)
    except asyncio.CancelledError:
        running.cancel()
        while not running.task.done():
            with suppress(asyncio.CancelledError):  # AnyIO cancels again at every await.
                await asyncio.wait([running.task])
        raise


class _Running:
    """An operation in a task of its own, which is cancelled only once, and only where it can clean up."""

    def __init__(self, link: Link, steps: Steps[Any], computes: bool, first: Request | None) -> None:
        self._link = link
        self._interruptible = self._cancel_next = False
        self.task = asyncio.create_task(self._run(steps, computes, first))

    def cancel(self) -> None:
        if self._interruptible:
            self.task.cancel()
        else:
            self._cancel_next = True

    async def _run(self, steps: Steps[Any], computes: bool, first: Request | None) -> Any:
        reply = None if first is None else await self._reply(first)
        while True:
            finished, request = await asyncio.to_thread(_advance, steps, reply) if computes else _advance(steps, reply)
            if finished:
                return request
            reply = await self._reply(request)

    async def _reply(self, request: Request) -> Any:
        try:
            return await self._perform(request)
        except BaseException as error:
            return self._link.translated(error)

    async def _perform(self, request: Request) -> Any:
        if not isinstance(request, Control):
            self._stop_if_cancelled()
        if isinstance(request, CopyIn):
            request = CopyIn(request.text, self._until_cancelled(request.blocks))
        # psycopg would leave the connection in the middle of a COPY, so that stops between blocks.
        self._interruptible = not isinstance(request, Control | CopyIn)
        try:
            return await self._link.perform(request)
        finally:
            self._interruptible = False

    def _until_cancelled[T](self, blocks: Iterable[T]) -> Iterator[T]:
        for block in blocks:
            self._stop_if_cancelled()
            yield block

    def _stop_if_cancelled(self) -> None:
        if self._cancel_next:
            self._cancel_next = False
            raise asyncio.CancelledError


def _encoded[T](link: Link, steps: Steps[T]) -> Steps[T]:
    encoding = None if link.closed else link.encoding()
    return steps if encoding is None or encoding.upper() in _UTF8 else in_utf8(steps, encoding)


def _advance(steps: Steps[Any], reply: Any) -> tuple[bool, Any]:
    try:
        return False, steps.throw(reply) if isinstance(reply, BaseException) else steps.send(reply)
    except StopIteration as stop:
        return True, stop.value
