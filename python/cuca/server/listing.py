"""The routes that are asked with GET: health, metrics and the lists of models."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import cuca
from cuca.protocols import ApiError, Service
from cuca.protocols.ollama import models as ollama
from cuca.protocols.wire import Json, to_json
from cuca.server.access import Access
from cuca.server.metrics import Metrics
from cuca.server.post import refusal

# Ollama's routes that would download a model or change the store.
_REFUSED = ("pull", "push", "create", "copy", "delete", "blobs/{digest}")


def _json(body: Json) -> Response:
    return Response(to_json(body), media_type="application/json")


@dataclass(frozen=True)
class Listing:
    service: Service
    access: Access
    metrics: Metrics

    def routes(self) -> list[Route]:
        gets = {
            "/health": self._health,
            "/metrics": self._scrape,
            "/v1/models": self._models,
            "/v1/models/{name:path}": self._model,
            "/api/tags": self._tags,
            "/api/ps": self._loaded,
            "/api/version": self._version,
        }
        routes = [Route(path, partial(self._checked, path, page)) for path, page in gets.items()]
        refuse = partial(self._checked, "/api/", self._refuse)
        methods = ["GET", "POST", "DELETE"]
        return routes + [Route(f"/api/{name}", refuse, methods=methods) for name in _REFUSED]

    async def _checked(
        self, route: str, page: Callable[[Request], Awaitable[Response]], request: Request
    ) -> Response:
        try:
            self.access.check(request.scope, needs_key=route != "/health")
            return await page(request)
        except ApiError as error:
            return refusal(
                error, "/v1/messages" if "anthropic-version" in request.headers else route
            )

    async def _health(self, _: Request) -> Response:
        await self.service.stats()
        return _json({"status": "ok"})

    async def _scrape(self, _: Request) -> Response:
        text = self.metrics.text(await self.service.stats())
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def _model(self, request: Request) -> Response:
        return _json((await self.service.card(request.path_params["name"])).entry())

    async def _models(self, _: Request) -> Response:
        entries = [card.entry() for card in await self.service.cards()]
        first, last = (entries[end]["id"] if entries else None for end in (0, -1))
        paging = {"has_more": False, "first_id": first, "last_id": last}
        return _json({"object": "list", "data": entries, **paging})

    async def _tags(self, _: Request) -> Response:
        return _json({"models": list(map(ollama.tag, await self.service.cards()))})

    async def _loaded(self, _: Request) -> Response:
        return _json({"models": list(map(ollama.process, await self.service.cards(loaded=True)))})

    async def _version(self, _: Request) -> Response:
        return _json({"version": ollama.API_VERSION, "cuca": cuca.__version__})

    async def _refuse(self, _: Request) -> Response:
        raise ApiError(
            "a request cannot download, make or delete a model: run `cuca pull` or `cuca rm` on "
            "the server's machine",
            403,
        )
