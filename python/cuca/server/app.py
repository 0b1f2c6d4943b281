"""The ASGI application. It has no middleware that would hide a client's leaving."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from cuca import ConfigError, LocalModel
from cuca.protocols import ROUTES, ApiError, ModelService, Service, parse_body
from cuca.protocols.common import Json, cancel, to_json
from cuca.server.access import Access
from cuca.server.events import send_events
from cuca.server.metrics import Metrics

MAX_BODY_BYTES = 16 << 20
_CLIENT_LEFT = 499  # nginx's status for it, used only in the metrics


def create_app(
    model: LocalModel,
    *,
    api_key: str | None = None,
    name: str | None = None,
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
    max_body_bytes: int = MAX_BODY_BYTES,
) -> Starlette:
    """The server's routes for `model`, which the caller loads and closes."""
    if not isinstance(model, LocalModel):
        raise ConfigError("`create_app` takes a LocalModel, from `await LocalModel.load(...)`")
    access = Access.of(api_key, allowed_hosts, allowed_origins)
    return application(ModelService(model, name), access, max_body_bytes)


def application(service: Service, access: Access, max_body_bytes: int) -> Starlette:
    server = _Server(service, access, max_body_bytes, Metrics(), int(time.time()))
    pages = {
        "/health": server.health,
        "/metrics": server.scrape,
        "/v1/models": server.models,
        "/v1/models/{name:path}": server.model,
    }
    routes = [Route(route, _Post(server, route), methods=["POST"]) for route in ROUTES]
    routes += [Route(path, partial(server.get, page)) for path, page in pages.items()]
    cors = Middleware(
        CORSMiddleware, allow_origins=list(access.origins), allow_methods=["*"], allow_headers=["*"]
    )
    return Starlette(
        routes=routes,
        middleware=[cors] if access.origins else [],
        exception_handlers={HTTPException: _no_route},
    )


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def _refusal(error: ApiError, path: str) -> Response:
    headers = {
        401: {"www-authenticate": "Bearer"},
        413: {"connection": "close"},  # or the rest of the body would be read after all
        429: {"retry-after": "1"},
    }
    return _json(error.body(path), error.status, headers.get(error.status))


async def _no_route(request: Request, error: Any) -> Response:
    path = request.scope["path"]
    return _refusal(ApiError(f"{error.detail}: {request.method} {path}", error.status_code), path)


@dataclass(frozen=True)
class _Server:
    service: Service
    access: Access
    max_body_bytes: int
    metrics: Metrics
    started: int

    async def get(
        self, page: Callable[[Request], Awaitable[Response]], request: Request
    ) -> Response:
        try:
            self.access.check(request.scope, needs_key=page != self.health)
            return await page(request)
        except ApiError as error:
            anthropic = "anthropic-version" in request.headers
            return _refusal(error, "/v1/messages" if anthropic else "")

    async def health(self, _: Request) -> Response:
        await self.service.stats()
        return _json({"status": "ok"})

    async def scrape(self, _: Request) -> Response:
        text = self.metrics.text(await self.service.stats())
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def model(self, request: Request) -> Response:
        name, service = request.path_params["name"], self.service
        if service.adapters and name not in (service.name, *service.adapters):
            raise ApiError(f"there is no model named `{name}`", 404, "model_not_found")
        return _json(await self._card(name if service.adapters else service.name))

    async def models(self, _: Request) -> Response:
        names = [self.service.name, *self.service.adapters]
        cards = [await self._card(name) for name in names]
        paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return _json({"object": "list", "data": cards, **paging})

    async def _card(self, name: str) -> Json:
        """With the fields of both APIs."""
        return {
            "id": name,
            "object": "model",
            "created": self.started,
            "owned_by": "cuca",
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.started)),
            "max_model_len": (await self.service.stats())["context_length"],
        }


@dataclass(frozen=True)
class _Post:
    server: _Server
    route: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        metrics, began, status = self.server.metrics, time.monotonic(), 200
        try:
            self.server.access.check(scope, needs_key=True)
            body = parse_body(await self._read(Request(scope, receive)))
            await _while_connected(self._respond(body, began, scope, receive, send), receive)
        except ApiError as error:
            status = error.status
            await _refusal(error, self.route)(scope, receive, send)
        except (ClientDisconnect, OSError):
            status = _CLIENT_LEFT
        metrics.requests.labels(self.route, status).inc()
        metrics.seconds.labels(self.route).observe(time.monotonic() - began)

    async def _read(self, request: Request) -> bytes:
        limit, data = self.server.max_body_bytes, bytearray()
        too_large = ApiError(f"the body is over the limit of {limit} bytes", 413, "body_too_large")
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > limit:
            raise too_large
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
        return bytes(data)

    async def _respond(
        self, body: Json, began: float, scope: Scope, receive: Receive, send: Send
    ) -> None:
        service, first_token = self.server.service, self.server.metrics.first_token
        if body.get("stream") is True:
            frames = service.frames(self.route, body)
            await send_events(
                self.route, frames, send, lambda: first_token.observe(time.monotonic() - began)
            )
        else:
            await _json(await service.answer(self.route, body))(scope, receive, send)


async def _while_connected(work: Awaitable[None], receive: Receive) -> None:
    """Cancels `work`, and with it the generation, when the client leaves."""

    async def leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(leaving())
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(working, watching)
    if working.cancelled():
        raise ClientDisconnect
    working.result()
