"""Sends server-sent events, with keep-alives while there is nothing to say; or Ollama's lines."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import aclosing

from starlette.types import Send

from cuca.protocols import ApiError
from cuca.protocols.errors import OLLAMA_PREFIX
from cuca.protocols.served import cancel
from cuca.protocols.wire import Frames, data_frame, json_line, named_frame

# The status line waits this long for the first event, so that a refusal can still be a 4xx.
FIRST_WAIT_S = 2.0
KEEP_ALIVE_S = 5.0
# Events that follow a write within this time share the next one. A write costs more than a token.
WRITE_GAP_S = 0.02
MAX_PENDING = 512  # events; beyond that a slow client holds its own generation back

_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class EventStream:
    def __init__(self, route: str, send: Send) -> None:
        self._route, self._send = route, send
        self._lines = route.startswith(OLLAMA_PREFIX)  # JSON lines, which have no keep-alive
        self._pending: list[str] = []
        self._written = 0  # events
        self._ready, self._drained = asyncio.Event(), asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._alarm: asyncio.TimerHandle | None = None  # which sets `_ready` once `_due` has come
        self._due = 0.0
        self.begun = False
        """Whether the status has gone out. After that, an error can only be the last event."""

    async def relay(
        self, frames: Frames, headers: list[tuple[bytes, bytes]], on_first: Callable[[], None]
    ) -> None:
        """Sends all but the last few events, which are left to `end`. Raises what `frames` does."""
        collector = asyncio.create_task(self._collect(frames, on_first))
        collector.add_done_callback(lambda _: self._ready.set())
        try:
            if not self._lines:
                self._wake_at(self._loop.time() + FIRST_WAIT_S)
            await self._ready.wait()
            if collector.done() and not self._pending:
                collector.result()
            kind = b"application/x-ndjson" if self._lines else b"text/event-stream; charset=utf-8"
            self.begun, headers = True, [(b"content-type", kind), *_HEADERS, *headers]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            while not collector.done():
                self._ready.clear()
                self._drained.set()
                is_silent = not (self._pending or self._lines)
                await self._write(": keep-alive\n\n" * is_silent, more=True)
                await self._await_turn(collector)
            collector.result()
        finally:
            if self._alarm:
                self._alarm.cancel()
            await cancel(collector)

    async def end(self, error: ApiError | None = None) -> None:
        await self._write(self._error_frame(error) if error else "", more=False)

    async def _collect(self, frames: Frames, on_first: Callable[[], None]) -> None:
        pending, ready = self._pending, self._ready
        async with aclosing(frames):
            pending.append(await anext(frames))
            on_first()
            ready.set()
            async for frame in frames:
                pending.append(frame)
                ready.set()
                if len(pending) >= MAX_PENDING:
                    self._drained.clear()
                    await self._drained.wait()

    async def _await_turn(self, collector: asyncio.Task[None]) -> None:
        """After a write, until the next is due. The end of the stream is never kept waiting."""
        written = self._loop.time()
        self._wake_at(written + KEEP_ALIVE_S)
        await self._ready.wait()
        if (early := written + WRITE_GAP_S - self._loop.time()) > 0 and not collector.done():
            await asyncio.wait([collector], timeout=early)

    def _wake_at(self, due: float) -> None:
        """A timer that is set already serves for a later time too: setting one is costly."""
        self._due = due
        if self._alarm is None or due < self._alarm.when():
            if self._alarm:
                self._alarm.cancel()
            self._alarm = self._loop.call_at(due, self._on_alarm)

    def _on_alarm(self) -> None:
        alarm, self._alarm = self._alarm, None
        if alarm and self._due > alarm.when():
            self._wake_at(self._due)
        else:
            self._ready.set()

    async def _write(self, last: str, more: bool) -> None:
        text = "".join(self._pending) + last
        self._written += len(self._pending)
        self._pending.clear()
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    def _error_frame(self, error: ApiError) -> str:
        body = error.body(self._route)
        if self._route == "/v1/messages":
            return named_frame("error", error=body["error"])
        if self._route == "/v1/responses":
            details = {"code": error.code, "message": str(error), "param": error.param}
            number = self._written + len(self._pending)
            return named_frame("error", sequence_number=number, **details, **body)
        return json_line(body) if self._lines else data_frame(body)
