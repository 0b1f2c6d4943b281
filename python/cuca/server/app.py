"""The ASGI application. It has no middleware that would hide a client's leaving."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cuca import ConfigError, LocalModel
from cuca.protocols import ROUTES, ApiError, ModelService, Service
from cuca.protocols.wire import Json, to_json
from cuca.server.access import Access
from cuca.server.metrics import Metrics
from cuca.server.page import page_routes
from cuca.server.post import IGNORED_HEADER, Post, Posts, refusal

MAX_BODY_BYTES = 16 << 20


def create_app(
    model: LocalModel,
    *,
    api_key: str | Collection[str] | None = None,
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


def application(
    service: Service, access: Access, max_body_bytes: int, replicas: int = 1
) -> Starlette:
    """Its `state.stop_requests()` ends each open request with an error, for a shutdown."""
    posts = Posts(service, access, max_body_bytes, replicas)
    pages = _Pages(service, access, posts.metrics, int(time.time()))
    gets = {
        "/health": pages.health,
        "/metrics": pages.scrape,
        "/v1/models": pages.models,
        "/v1/models/{name:path}": pages.model,
    }
    routes = [Route(route, Post(posts, route), methods=["POST"]) for route in ROUTES]
    routes += [Route(path, partial(pages.get, page)) for path, page in gets.items()]
    routes += page_routes(access)
    cors = Middleware(
        CORSMiddleware,
        allow_origins=list(access.origins),
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=[IGNORED_HEADER],
    )
    app = Starlette(
        routes=routes,
        middleware=[cors] if access.origins else [],
        exception_handlers={HTTPException: _no_route},
    )
    app.state.stop_requests = posts.stop
    return app


def _json(body: Json) -> Response:
    return Response(to_json(body), media_type="application/json")


async def _no_route(request: Request, error: Any) -> Response:
    path = request.scope["path"]
    return refusal(ApiError(f"{error.detail}: {request.method} {path}", error.status_code), path)


@dataclass(frozen=True)
class _Pages:
    service: Service
    access: Access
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
            return refusal(error, "/v1/messages" if anthropic else "")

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
