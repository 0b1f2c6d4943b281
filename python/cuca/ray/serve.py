"""The server's routes as a Ray Serve application: a gateway in front of the replicas."""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cuca import BlockingModel, LocalModelConfig
from cuca._extras import require
from cuca._lower.stages import for_stages
from cuca.placement.planner import SEQUENCES
from cuca.protocols import ApiError, Exchange, ModelService
from cuca.protocols.cards import Card, card_named
from cuca.protocols.service import COUNTERS, GAUGES, checked_defaults, name_of, requests_at_once
from cuca.protocols.wire import Frames, Json
from cuca.ray.cluster import Share
from cuca.ray.loading import load_awaitable
from cuca.ray.replica import Replica
from cuca.ray.stages import Staging
from cuca.sources import OnProgress

if TYPE_CHECKING:
    from cuca.server.catalog import Entry

_PREFIX_CHARACTERS = 4096
_MAX_QUEUE = 256  # requests that wait for any replica
_MAX_CONNECTIONS = 10_000
_STATS_PATIENCE_S = 5


def build_app(
    config: LocalModelConfig | str,
    *,
    replicas: int = 1,
    api_key: str | Collection[str] | None = None,
    name: str | None = None,
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
    max_body_bytes: int = 16 << 20,
    **defaults: Any,
) -> Any:
    """For `ray.serve.run`. `defaults` are options for the requests that do not set them."""
    require("ray", "fastapi")
    from ray import serve

    from cuca.server.access import Access
    from cuca.server.app import application

    share, access = Share.of(config, replicas), Access.of(api_key, allowed_hosts, allowed_origins)
    known_as = name or name_of(share.config)

    class Model(Replica):
        async def __init__(self, *arguments: Any) -> None:  # type: ignore[misc]
            super().__init__(*arguments)
            if error := await self.ready():
                raise error

        async def check_health(self) -> None:
            await self.stats()

    models = [
        serve.deployment(Model)
        .options(
            name=f"model-{index}",
            max_ongoing_requests=_MAX_CONNECTIONS,
            ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
        )
        .bind(share, known_as, checked_defaults(defaults, share.config))
        for index in range(replicas)
    ]

    class Gateway:
        def __init__(self, *handles: Any) -> None:
            self._router = Router(known_as, handles, share.config)

        def __serve_build_asgi_app__(self) -> Any:
            return application(self._router, access, max_body_bytes, replicas)

    gateway = serve.deployment(serve.ingress()(Gateway))
    options = {"max_ongoing_requests": _MAX_CONNECTIONS, "ray_actor_options": {"num_cpus": 0}}
    return gateway.options(name="gateway", **options).bind(*models)


@contextmanager
def staged_service(
    entry: Entry, stages: int, replicas: int, on_progress: OnProgress
) -> Iterator[tuple[Router, int]]:
    """For `cuca serve`: copies of a model that is loaded in stages, and their shortest context."""
    named = for_stages(entry.config)
    entry = replace(entry, config=named).fetched(on_progress)
    # Each worker finds the file for itself, by the name that was given.
    config = replace(entry.config, source=named.source, quantize=named.quantize)
    with ExitStack() as loaded:
        services = []
        for _ in range(replicas):
            watched = replace(config, on_progress=on_progress)
            model = load_awaitable(watched, Staging(stages, replicas))
            loaded.callback(BlockingModel(model._core).close)
            services.append(ModelService(model, entry.name, entry.defaults, entry.preamble))
        context = min(service.model.context_length for service in services)
        yield LocalRouter(entry.name, services, config), context


def prefix_of(body: Json) -> bytes:
    """What the turns of one conversation share: all up to its first question."""
    given = next((body[key] for key in ("messages", "input", "prompt") if key in body), None)
    if isinstance(given, list):
        roles = [item.get("role") if isinstance(item, dict) else None for item in given]
        given = given[: roles.index("user") + 1] if "user" in roles else given
    start = [body.get("tools"), body.get("system"), body.get("instructions"), given]
    return json.dumps(body.get("prompt_cache_key") or start)[:_PREFIX_CHARACTERS].encode()


class Router:
    """Sends equal prefixes to one replica, for its cache, unless that one is full or down."""

    def __init__(self, name: str, handles: Collection[Any], config: LocalModelConfig) -> None:
        self.name, self._handles = name, list(handles)
        self._running = [0] * len(handles)
        self._by_client: Counter[tuple[str, str]] = Counter()  # of the running ones
        self._full = config.max_sequences or SEQUENCES
        self._most = requests_at_once(config) * len(handles) + (config.max_queue or _MAX_QUEUE)
        self._up = [True] * len(handles)
        self._probes: dict[int, asyncio.Task[Any]] = {}

    def choose(self, body: Json) -> int:
        prefix = prefix_of(body)
        # Rendezvous hashing: a replica that drops out moves only its own prefixes.
        ranked = sorted(
            (index for index, up in enumerate(self._up) if up),
            key=lambda index: hashlib.sha256(b"%d:%b" % (index, prefix)).digest(),
        )
        if not ranked:
            raise ApiError("no replica is running", 503)
        with_room = (index for index in ranked if self._running[index] < self._full)
        return next(with_room, min(ranked, key=self._running.__getitem__))

    @contextmanager
    def admitted(self, body: Json, exchange: Exchange) -> Iterator[int]:
        """Counts a request as running on the replica that it gives. A client with more requests
        counts as having no more than this one, so a flood fills the queue only for its sender."""
        client, by_client = exchange.client, self._by_client
        if sum(min(count, by_client[client] + 1) for count in by_client.values()) >= self._most:
            raise ApiError("the queue of waiting requests is full", 429, "rate_limit_exceeded")
        index = self.choose(body)
        self._running[index] += 1
        by_client[client] += 1
        try:
            yield index
        finally:
            self._running[index] -= 1
            by_client[client] -= 1
            if not by_client[client]:
                del by_client[client]

    def _lost(self, index: int, error: Exception) -> ApiError:
        async def until_back() -> None:
            while not self._up[index]:
                try:
                    await self._handles[index].stats.remote()
                    self._up[index] = True
                except Exception:
                    await asyncio.sleep(1)

        if self._up[index]:
            self._up[index] = False
            self._probes[index] = asyncio.create_task(until_back())
        return ApiError(f"the replica was lost ({type(error).__name__}); try again", 503)

    async def answer(self, route: str, body: Json, exchange: Exchange) -> Json:
        with self.admitted(body, exchange) as index:
            call = self._handles[index].answer.remote(route, body, exchange)
            try:
                outcome: tuple[Json, set[str]] | ApiError = await call
            except Exception as error:
                raise self._lost(index, error) from None
            finally:
                call.cancel()
        if isinstance(outcome, ApiError):
            raise outcome
        answer, exchange.ignored = outcome
        return answer

    async def frames(self, route: str, body: Json, exchange: Exchange) -> Frames:
        with self.admitted(body, exchange) as index:
            call = self._handles[index].options(stream=True).frames.remote(route, body, exchange)
            try:
                async for frame in call:
                    if isinstance(frame, ApiError):
                        raise frame
                    if isinstance(frame, set):
                        exchange.ignored, frame = frame, ""
                    yield frame
            except ApiError:
                raise
            except Exception as error:
                raise self._lost(index, error) from None
            finally:
                call.cancel()

    async def stats(self) -> dict[str, int]:
        each = await self._from_all("stats")
        return {key: sum(stats[key] for stats in each) for key in (*GAUGES, *COUNTERS)}

    async def cards(self, loaded: bool = False) -> list[Card]:
        """Those of the replica with the shortest context."""
        each = await self._from_all("cards", loaded)
        cards: list[Card] = min(each, key=lambda cards: cards[0].context_length)
        return cards

    async def card(self, name: object) -> Card:
        return card_named(await self.cards(), name)

    def _call(self, handle: Any, method: str, *arguments: object) -> Any:
        return getattr(handle, method).remote(*arguments)

    async def _from_all(self, method: str, *arguments: object) -> list[Any]:
        """What each replica answers, if it does so in time."""

        async def one(handle: Any) -> Any:
            return await self._call(handle, method, *arguments)

        asked = [asyncio.wait_for(one(handle), _STATS_PATIENCE_S) for handle in self._handles]
        results = await asyncio.gather(*asked, return_exceptions=True)
        if not (each := [result for result in results if not isinstance(result, BaseException)]):
            raise ApiError("no replica is running", 503)
        return each


class LocalRouter(Router):
    """Over `ModelService`s in this process, whose models' stages are on the cluster."""

    async def answer(self, route: str, body: Json, exchange: Exchange) -> Json:
        with self.admitted(body, exchange) as index:
            answer: Json = await self._handles[index].answer(route, body, exchange)
            return answer

    async def frames(self, route: str, body: Json, exchange: Exchange) -> Frames:
        with self.admitted(body, exchange) as index:
            async with aclosing(self._handles[index].frames(route, body, exchange)) as frames:
                async for frame in frames:
                    yield frame

    def _call(self, handle: Any, method: str, *arguments: object) -> Any:
        return getattr(handle, method)(*arguments)
