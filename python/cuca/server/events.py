"""Sends server-sent events, with keep-alives while there is nothing to say."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import aclosing

from starlette.types import Send

from cuca.protocols import ApiError
from cuca.protocols.common import Frames, cancel, data_frame, named_frame

# The status line waits this long for the first event, so that a refusal can still be a 4xx.
FIRST_WAIT_S = 2.0
KEEP_ALIVE_S = 5.0
# Events that follow a write within this time share the next one. A write costs more than a token.
WRITE_GAP_S = 0.02
MAX_PENDING = 512  # events; beyond that a slow client holds its own generation back

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def send_events(route: str, frames: Frames, send: Send, on_first: Callable[[], None]) -> None:
    """Raises `ApiError` while nothing has been sent; after that an error is an event."""
    pending: list[str] = []
    ready, drained = asyncio.Event(), asyncio.Event()

    async def collect() -> None:
        async with aclosing(frames):
            pending.append(await anext(frames))
            on_first()
            ready.set()
            async for frame in frames:
                pending.append(frame)
                ready.set()
                if len(pending) >= MAX_PENDING:
                    drained.clear()
                    await drained.wait()

    async def wait(seconds: float) -> None:
        if not ready.is_set():
            timer = asyncio.get_running_loop().call_later(seconds, ready.set)
            await ready.wait()
            timer.cancel()

    collector = asyncio.create_task(collect())
    collector.add_done_callback(lambda _: ready.set())
    try:
        await wait(FIRST_WAIT_S)
        if collector.done() and not pending:
            collector.result()
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        while not collector.done():
            text = "".join(pending) or ": keep-alive\n\n"
            pending.clear()
            ready.clear()
            drained.set()
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            await asyncio.sleep(WRITE_GAP_S)
            await wait(KEEP_ALIVE_S)
        if isinstance(error := collector.exception(), Exception):
            pending.append(_error_frame(route, ApiError.of(error)))
        await send({"type": "http.response.body", "body": "".join(pending).encode()})
    finally:
        await cancel(collector)


def _error_frame(route: str, error: ApiError) -> str:
    body = error.body(route)
    if route == "/v1/messages":
        return named_frame("error", error=body["error"])
    if route == "/v1/responses":
        details = {"code": error.code, "message": str(error), "param": error.param}
        return named_frame("error", sequence_number=0, **details, **body)
    return data_frame(body)
