"""One body for each call, whether it is awaited or blocks.

A call is a generator, `Steps`, that yields what it waits for: tickets, until any has news; a slow
function, for its result; a thread's `Future`, until it is done; an awaitable; or None, for nothing
but other tasks' turns. `blocking` and `awaiting` drive it.
"""

from __future__ import annotations

import asyncio
import itertools
import socket
import weakref
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future, wait
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from cuca._native import Engine, Ticket

T = TypeVar("T")
Steps: TypeAlias = Generator[
    "list[Ticket] | Callable[[], Any] | Future[Any] | Awaitable[Any] | None", Any, T
]

Offload: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]

SLICE_S = 0.05
"""How long a blocking call waits without the GIL, and so without seeing Ctrl-C."""


def read_rows(
    engine: Engine, ticket: Ticket, count: int, output: str
) -> Steps[NDArray[np.float32]]:
    """The `count` rows of an output that a ticket brings."""
    try:
        rows, filled = np.empty((count, engine.width(output)), np.float32), 0
        while True:
            yield [ticket]
            update = ticket.take()
            if update["error"] is not None:
                raise update["error"]
            part = np.frombuffer(update["rows"], np.float32)
            rows.reshape(-1)[filled : filled + part.size] = part
            filled += part.size
            if update["finish"]:
                return rows
    finally:
        ticket.cancel()


def shared_future() -> Future[Any]:
    """One that several calls may wait for. Cancelling such a call leaves it alone."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def blocking(steps: Steps[T]) -> T:
    resume, value = steps.send, None
    try:
        while True:
            wanted = resume(value)
            resume, value = steps.send, None
            if wanted is None:
                continue
            if isinstance(wanted, Future):
                while not wait([wanted], SLICE_S).done:
                    pass
                continue
            if callable(wanted):
                try:
                    value = wanted()
                except Exception as error:
                    resume, value = steps.throw, error
                continue
            assert isinstance(wanted, list), "only an awaited call may yield an awaitable"
            while not any(ticket.has_news() for ticket in wanted):
                wanted[0].wait(SLICE_S if len(wanted) == 1 else SLICE_S / 10)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        steps.close()


async def awaiting(steps: Steps[T], native: ModuleType, offload: Offload) -> T:
    resume, value = steps.send, None
    try:
        while True:
            wanted = resume(value)
            resume, value = steps.send, None
            if wanted is None:
                await asyncio.sleep(0)
                continue
            if isinstance(wanted, list):
                await _Waker.of(native).wait(wanted)
                continue
            if isinstance(wanted, Future):
                wanted = asyncio.wrap_future(wanted)
            try:
                value = await (offload(wanted) if callable(wanted) else wanted)
            except Exception as error:
                resume, value = steps.throw, error
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    finally:
        steps.close()


class _Waker:
    """Lets the engine's thread wake an event loop without the GIL. It lives as long as the loop."""

    _all: ClassVar[weakref.WeakValueDictionary[tuple[int, int], _Waker]] = (
        weakref.WeakValueDictionary()
    )
    _keys = itertools.count()

    @classmethod
    def of(cls, native: ModuleType) -> _Waker:
        loop = asyncio.get_running_loop()
        waker = cls._all.get((id(loop), id(native)))
        if waker is None:
            waker = cls._all[id(loop), id(native)] = cls(loop, native)
        return waker

    def __init__(self, loop: asyncio.AbstractEventLoop, native: ModuleType) -> None:
        self._loop = loop
        self._waiters: dict[int, asyncio.Future[bool]] = {}  # True for news, False to watch again
        self._socket, theirs = socket.socketpair()
        weakref.finalize(self, self._socket.close).atexit = False
        self._socket.setblocking(False)
        self._bell = native.Bell(theirs)
        self._listener: asyncio.Task[None] | None = None
        self._needs_listener = False
        try:
            loop.add_reader(self._socket, self._on_readable)
        except NotImplementedError:  # Windows' default loop
            self._needs_listener = True

    async def wait(self, tickets: list[Ticket]) -> None:
        key = next(self._keys)
        while not any(ticket.watch(self._bell, key) for ticket in tickets):
            if self._needs_listener and self._listener is None:
                self._listener = self._loop.create_task(self._listen())
                self._listener.add_done_callback(self._on_listener_end)
            future = self._waiters[key] = self._loop.create_future()
            try:
                if await future:
                    return
            finally:
                del self._waiters[key]
        await asyncio.sleep(0)  # or a stream that always has news would starve the loop

    def _on_readable(self) -> None:
        with suppress(BlockingIOError):
            self._socket.recv(4096)
        self._wake()

    async def _listen(self) -> None:
        while True:
            self._wake()  # first, as a cancelled listener may have taken the bell's only byte
            if not await self._loop.sock_recv(self._socket, 4096):
                raise ConnectionError("the socket that wakes the event loop was closed")

    def _on_listener_end(self, listener: asyncio.Task[None]) -> None:
        """A program may cancel all tasks. Only a call that still waits then starts another
        listener, so a loop that is closing is left with none."""
        self._listener = None
        error = None if listener.cancelled() else listener.exception()
        for future in self._waiters.values():
            if future.done():
                continue
            if error is None:
                future.set_result(False)
            else:
                future.set_exception(error)

    def _wake(self) -> None:
        for key in self._bell.take():
            future = self._waiters.get(key)
            if future is not None and not future.done():
                future.set_result(True)
