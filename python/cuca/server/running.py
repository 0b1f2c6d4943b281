"""Runs the application under uvicorn, and ends the process within the drain time."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cuca import _limits as limits

_CLOSING_S = 2.0  # for sending the last errors and closing the model


class _Connection(HttpToolsProtocol):
    """httptools would keep headers of any length in memory, before any key is checked."""

    _unparsed = 0  # bytes received since the last piece of a body, or the last request's end

    def data_received(self, data: bytes) -> None:
        self._unparsed += len(data)
        super().data_received(data)
        if self._unparsed > limits.HEAD.most and not self.transport.is_closing():
            self.send_400_response(str(limits.HEAD.error("the request")))

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unparsed = 0
        super().on_message_complete()


class Server(uvicorn.Server):
    def __init__(self, app: Starlette, drain_seconds: float) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=75,  # longer than clients keep an idle connection
        )
        super().__init__(config)
        self._loop = asyncio.get_running_loop()
        self._stop_requests: Callable[[], None] = app.state.stop_requests
        self._patience_s = drain_seconds - min(_CLOSING_S, drain_seconds / 4)

    async def serve_on(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        # uvicorn handles these only while it serves, and closing the model comes after that.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.handle_exit)
        _allow_many_connections()
        listener.listen(self.config.backlog)
        on_ready()
        await self.serve([listener])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal starts the drain, and a Ctrl-C after it cuts that short."""
        patience_s = 0 if self.should_exit and sig == signal.SIGINT else self._patience_s
        self.should_exit = True
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._loop.call_later, patience_s, self._stop_requests)
        # A client that does not read, or a long step of the engine, must not hold the process.
        last_resort = threading.Timer(patience_s + _CLOSING_S, os._exit, [0])
        last_resort.daemon = True
        last_resort.start()


def _allow_many_connections() -> None:
    """With the usual 1,024 descriptors, one client's connections could keep all others out."""
    if sys.platform != "win32":
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):  # macOS refuses its own hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
