"""Lets a caller stop or pause the slow work of making a prompt, which runs on another thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

_hook: ContextVar[Callable[[], object] | None] = ContextVar("hook", default=None)


class Interrupted(BaseException):
    """For a hook to raise. It is no `Exception`, so nothing takes it for a template's fault."""


@contextmanager
def interruptible(hook: Callable[[], object]) -> Iterator[None]:
    """Within the block, each `checkpoint` on this thread calls `hook`, which may wait or raise."""
    token = _hook.set(hook)
    try:
        yield
    finally:
        _hook.reset(token)


def uninterrupted() -> AbstractContextManager[None]:
    """For brief work whose result is cached under a lock, which a waiting hook must not hold."""
    return interruptible(lambda: None)


def checkpoint() -> None:
    """Called often, and with no lock held, while rendering and while writing a grammar."""
    if (hook := _hook.get()) is not None:
        hook()
