"""Threads that keep slow work off the event loop, and share themselves fairly among clients.

Every job starts in a quick place. One that outlasts `QUICK_S` moves to a slow place, so that the
usual request never waits for a costly one. A job may be stopped at a `checkpoint` and run again
from its start, so it must have no side effects before its last one.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from cuca.chat.interrupt import Interrupted, checkpoint, interruptible

T = TypeVar("T")

PLACES = 2  # quick ones, and as many slow ones; more would only fight for the GIL
QUICK_S = 0.05  # of processor time, like all times here
# A slow job lets go of the GIL this often. Left alone it would keep the event loop waiting for
# 5 ms after each of the loop's system calls.
_BREATH_S = 0.001
# A slow job gives way once it has run this many times as long as one that waits did.
_GIVE_WAY = 20

_helped = threading.local()


def charge(seconds: float) -> None:
    """Counts time that another thread has spent on the current job, and passes a `checkpoint`."""
    _helped.seconds = getattr(_helped, "seconds", 0.0) + seconds
    checkpoint()


def _clock() -> float:
    return time.thread_time() + getattr(_helped, "seconds", 0.0)


@dataclass(frozen=True)
class Work(Generic[T]):
    """A function, with the client whose turn it uses."""

    function: Callable[[], T]
    client: tuple[str, ...] = ()  # as the option has it

    def __call__(self) -> T:
        return self.function()


@dataclass
class _Job:
    work: Work[Any]
    outcome: Future[Any] = field(default_factory=Future)
    slow: bool = False  # the kind of place that it has, or waits for
    began: float = 0.0  # on its thread's clock
    ran_s: float = 0.0  # since then, as of its last pause

    @property
    def client(self) -> tuple[str, ...]:
        """Without a fourth name, which the server gives to each request: a flood is one client."""
        return self.work.client[:3]


class _Lane:
    """Places, and a line for them in which clients take turns (start-time fair queueing)."""

    def __init__(self) -> None:
        self.free = PLACES
        self.line: list[tuple[int, int, _Job]] = []  # a heap, by round and then by arrival
        self._arrivals = itertools.count()
        self._round = 0
        self._last_rounds: dict[tuple[str, ...], int] = {}  # of the clients that are in the line

    def push(self, job: _Job) -> None:
        client = job.client
        turn = self._last_rounds[client] = self._last_rounds.get(client, self._round) + 1
        heapq.heappush(self.line, (turn, next(self._arrivals), job))

    def pop(self) -> _Job:
        self._round, _, job = heapq.heappop(self.line)
        if self._last_rounds[job.client] == self._round:
            del self._last_rounds[job.client]
        return job


class Workers:
    """Any thread and event loop may use it. Its threads start on demand, and end with it."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2 * PLACES, "cuca-prompts")
        self._lock = threading.Lock()
        self._quick, self._slow = _Lane(), _Lane()

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Cancelling the future stops the work at its next `checkpoint`."""
        job = _Job(work if isinstance(work, Work) else Work(work))
        with self._lock:
            self._quick.push(job)
            self._fill()
        return asyncio.wrap_future(job.outcome)

    def _fill(self) -> None:
        """Gives free places to those who wait. The lock is held."""
        for lane in (self._quick, self._slow):
            while lane.free and lane.line:
                job = lane.pop()
                if not job.outcome.cancelled():
                    lane.free -= 1
                    self._threads.submit(self._attempt, job)

    def _attempt(self, job: _Job) -> None:
        job.began, job.ran_s, again = _clock(), 0.0, False
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            try:
                with interruptible(partial(self._checkpoint, job)):
                    result = job.work()
            except Interrupted:
                again = not job.outcome.cancelled()
            except BaseException as error:
                job.outcome.set_exception(error)
            else:
                job.outcome.set_result(result)
        with self._lock:
            (self._slow if job.slow else self._quick).free += 1
            if again:
                job.slow = True
                self._slow.push(job)
            self._fill()
        del job  # an error's traceback holds this frame, and would keep the model alive

    def _checkpoint(self, job: _Job) -> None:
        if job.outcome.cancelled():
            raise Interrupted
        ran_s = _clock() - job.began
        if ran_s < (job.ran_s + _BREATH_S if job.slow else QUICK_S):
            return
        job.ran_s = ran_s
        with self._lock:
            slow = self._slow
            if job.slow:
                if any(ran_s > _GIVE_WAY * waiting.ran_s for *_, waiting in slow.line):
                    raise Interrupted
            elif slow.free:
                job.slow, slow.free = True, slow.free - 1
                self._quick.free += 1
                self._fill()
            else:
                raise Interrupted
        time.sleep(0)
