"""Replies as they are generated, and the results of many conversations as they finish.

A request starts when its stream is entered or first read. Leaving the block, closing the stream,
dropping it, or interrupting a read cancels the request.
"""

from __future__ import annotations

from typing import Generic, Protocol, TypeAlias, TypeVar

from cuca._engine.core import Core
from cuca._engine.request import Request
from cuca._engine.waiting import Steps, blocking
from cuca.chat import Event
from cuca.errors import CucaError
from cuca.reply import Reply, TextToken

Result: TypeAlias = tuple[int, Reply | CucaError]
_Item_co = TypeVar("_Item_co", covariant=True)
_Awaited = TypeVar("_Awaited", bound="_AsyncItems[object]")
_Blocking = TypeVar("_Blocking", bound="_BlockingItems[object]")


class _Work(Protocol[_Item_co]):
    core: Core

    def start(self) -> Steps[None]: ...
    def next(self) -> Steps[_Item_co | None]: ...
    def cancel(self) -> None: ...
    def close(self) -> Steps[None]: ...


def _is_interruption(error: BaseException | None) -> bool:
    """After Ctrl-C or a task's cancellation, nothing more should be waited for."""
    return error is not None and not isinstance(error, Exception)


class _AsyncItems(Generic[_Item_co]):
    def __init__(self, work: _Work[_Item_co]) -> None:
        self._work = work

    def __aiter__(self: _Awaited) -> _Awaited:
        return self

    async def __anext__(self) -> _Item_co:
        item = await self._work.core.perform(self._work.next())
        if item is None:
            raise StopAsyncIteration
        return item

    async def __aenter__(self: _Awaited) -> _Awaited:
        await self._work.core.perform(self._work.start())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._work.cancel()
        if not _is_interruption(error):
            await self.aclose()

    async def aclose(self) -> None:
        """Cancels what is unfinished, and returns once its place is free."""
        await self._work.core.perform(self._work.close())

    close = aclose


class _BlockingItems(Generic[_Item_co]):
    def __init__(self, work: _Work[_Item_co]) -> None:
        self._work = work

    def __iter__(self: _Blocking) -> _Blocking:
        return self

    def __next__(self) -> _Item_co:
        item = blocking(self._work.next())
        if item is None:
            raise StopIteration
        return item

    def __enter__(self: _Blocking) -> _Blocking:
        blocking(self._work.start())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._work.cancel()
        if not _is_interruption(error):
            self.close()

    def close(self) -> None:
        """Cancels what is unfinished, and returns once its place is free."""
        blocking(self._work.close())


class _Replying:
    _work: _Work[Event]

    @property
    def reply(self) -> Reply:
        """What has been read so far."""
        assert isinstance(self._work, Request)
        return self._work.reply

    def text_tokens(self, start: int = 0) -> list[TextToken]:
        """`reply.text_tokens[start:]`, at a cost that does not grow with the reply."""
        assert isinstance(self._work, Request)
        return self._work.text_tokens(start)


class Stream(_AsyncItems[Event], _Replying):
    """An async iterator and context manager of a reply's events."""


class BlockingStream(_BlockingItems[Event], _Replying):
    """An iterator and context manager of a reply's events."""


class Results(_AsyncItems[Result]):
    """An async iterator and context manager of `(index, Reply or CucaError)`."""


class BlockingResults(_BlockingItems[Result]):
    """An iterator and context manager of `(index, Reply or CucaError)`."""
