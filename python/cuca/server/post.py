"""One POST, from its first byte to its last. It ends early if its client leaves or time is up."""

from __future__ import annotations

import asyncio
import time
from contextlib import aclosing
from functools import partial
from itertools import chain
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cuca.protocols import ApiError, Exchange, Service, parse_body
from cuca.protocols.exchange import listed
from cuca.protocols.ollama.models import SHOW, show
from cuca.protocols.service import SERVER_ROUTES
from cuca.protocols.wire import Json, checked_size, json_pieces, to_json
from cuca.server.access import Access
from cuca.server.admission import CLIENT_BYTES, Admission
from cuca.server.events import EventStream
from cuca.server.metrics import Metrics

IGNORED_HEADER = "x-cuca-ignored"
_CLIENT_LEFT = 499  # nginx's status for it, used only in the metrics
_WRITE_CHARACTERS = 1 << 16  # of a large answer, between which other requests get their turn
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    413: {"connection": "close"},  # or the rest of the body would be read after all
    429: {"retry-after": "1"},
}


def refusal(error: ApiError, path: str) -> Response:
    headers = _ERROR_HEADERS.get(error.status)
    return Response(to_json(error.body(path)), error.status, headers, "application/json")


class Posts:
    """What the POSTs of one application share."""

    def __init__(self, service: Service, access: Access, max_body_bytes: int, replicas: int):
        self.service, self.access, self.max_body_bytes = service, access, max_body_bytes
        self.admission = Admission(replicas * max(CLIENT_BYTES, 16 * max_body_bytes))
        self.metrics = Metrics()
        self.working: set[asyncio.Task[None]] = set()
        self.stopped = False

    def stop(self) -> None:
        """Ends every open request, and any later one, with a 503."""
        self.stopped = True
        for task in self.working:
            task.cancel()


class Post:
    """The ASGI application of one route."""

    def __init__(self, posts: Posts, route: str) -> None:
        self._posts, self._route = posts, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, metrics = _Call(self._posts, self._route, scope, receive, send), self._posts.metrics
        try:
            status = await call.run()
        except (ClientDisconnect, OSError):
            status = _CLIENT_LEFT
        finally:
            self._posts.admission.release(call.exchange)
        metrics.requests.labels(self._route, status).inc()
        metrics.seconds.labels(self._route).observe(time.monotonic() - call.began)


class _Call:
    def __init__(self, posts: Posts, route: str, scope: Scope, receive: Receive, send: Send):
        self._posts, self._route, self._asgi = posts, route, (scope, receive, send)
        self.exchange = Exchange(address=(scope.get("client") or ("",))[0])
        self._stream = EventStream(route, send)
        self._answer: Json | None = None
        self._tasks: list[asyncio.Task[None]] = []  # the work, then the watch on the client
        self.began = time.monotonic()

    async def run(self) -> int:
        """Gives the status."""
        error = None
        try:
            await self._work_while_wanted()
        except ApiError as failure:
            error = failure.detached()
        if self._stream.begun:
            await self._stream.end(error)
        elif error is not None:
            await refusal(error, self._route)(*self._asgi)
            return error.status
        else:
            await self._send_answer()
        return 200

    async def _work_while_wanted(self) -> None:
        posts, working = self._posts, asyncio.create_task(self._work())
        self._tasks.append(working)
        posts.working.add(working)
        if posts.stopped:
            working.cancel()
        try:
            await asyncio.wait([working])
        finally:
            posts.working.discard(working)
            while self._tasks:
                self._tasks.pop().cancel()
        if working.cancelled():
            raise (
                ApiError("the server is shutting down", 503) if posts.stopped else ClientDisconnect
            )
        working.result()

    async def _watch(self, working: asyncio.Task[None]) -> None:
        """Cancels the work, and with it the generation, when the client leaves."""
        while (await self._asgi[1]())["type"] != "http.disconnect":
            pass
        working.cancel()

    async def _work(self) -> None:
        posts, exchange = self._posts, self.exchange
        exchange.key = posts.access.check(self._asgi[0], needs_key=True)
        body = await self._read()
        if self._route == SHOW:
            self._answer = await show(posts.service.card, body, exchange)
            return
        streams = body.get("stream")
        if not (SERVER_ROUTES[self._route].streams_unasked if streams is None else streams is True):
            self._answer = await posts.service.answer(self._route, body, exchange)
            return
        async with aclosing(posts.service.frames(self._route, body, exchange)) as frames:
            await anext(frames)
            await self._stream.relay(frames, self._headers(), self._on_first_event)

    async def _read(self) -> Json:
        request, exchange = Request(*self._asgi[:2]), self.exchange
        limit, data = self._posts.max_body_bytes, bytearray()

        def hold(size: int) -> None:
            if size > limit:
                message = f"the body is over the limit of {limit} bytes"
                raise ApiError(message, 413, "body_too_large")
            self._posts.admission.hold(exchange, size)

        declared = request.headers.get("content-length", "")
        hold(int(declared) if declared.isdecimal() else 0)
        async for chunk in request.stream():
            data += chunk
            hold(len(data))
        self._tasks.append(asyncio.create_task(self._watch(self._tasks[0])))
        self._posts.admission.hold(exchange, await exchange.perform(partial(checked_size, data)))
        return await exchange.perform(partial(parse_body, data))

    def _on_first_event(self) -> None:
        self._posts.metrics.first_token.observe(time.monotonic() - self.began)

    def _headers(self) -> list[tuple[bytes, bytes]]:
        ignored = self.exchange.ignored
        return [(IGNORED_HEADER.encode(), listed(ignored).encode())] if ignored else []

    async def _send_answer(self) -> None:
        """A small one goes in one write, with its length."""
        send, headers = self._asgi[2], [(b"content-type", b"application/json"), *self._headers()]
        start: dict[str, Any] | None = {"type": "http.response.start", "status": 200}
        data = bytearray()
        for piece in chain(json_pieces(self._answer), [None]):
            more = piece is not None
            if not more or len(data) >= _WRITE_CHARACTERS:
                if start:
                    length = [] if more else [(b"content-length", b"%d" % len(data))]
                    await send({**start, "headers": headers + length})
                await send({"type": "http.response.body", "body": bytes(data), "more_body": more})
                start, data = None, bytearray()
                await asyncio.sleep(0)
            data += (piece or "").encode()
