"""The ASGI application. It has no middleware that would hide a client's leaving."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from cuca import ConfigError, LocalModel
from cuca.protocols import ApiError, ModelService, Service
from cuca.protocols.ollama.models import SHOW
from cuca.protocols.service import SERVER_ROUTES
from cuca.server.access import Access
from cuca.server.listing import Listing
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
    routes = [
        Route(route, Post(posts, route), methods=["POST"]) for route in (*SERVER_ROUTES, SHOW)
    ]
    routes += Listing(service, access, posts.metrics).routes()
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


async def _no_route(request: Request, error: Any) -> Response:
    path = request.scope["path"]
    return refusal(ApiError(f"{error.detail}: {request.method} {path}", error.status_code), path)
