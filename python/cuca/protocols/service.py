"""Routes by name, answered by one model."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection
from contextlib import aclosing
from pathlib import Path
from typing import Protocol

from cuca import ConfigError, LocalModel, LocalModelConfig, Sampling
from cuca._engine.options import adapter_number
from cuca.chat import ChatOptions
from cuca.protocols.bodies import Request
from cuca.protocols.completions import ChatCompletion, Completion
from cuca.protocols.errors import ApiError
from cuca.protocols.exchange import Exchange, IgnoredLog
from cuca.protocols.messages import Messages, TokenCount
from cuca.protocols.responses import Responses
from cuca.protocols.served import Served
from cuca.protocols.vectors import Embeddings, Rerank
from cuca.protocols.wire import Frames, Json

ROUTES: dict[str, type[Request]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": TokenCount,
}
GAUGES = ("active", "queued", "kv_tokens_used", "kv_tokens")
COUNTERS = ("prompt_tokens", "cached_tokens", "completion_tokens", "drafted", "accepted")


class Service(Protocol):
    """What the HTTP application needs. Whatever fails raises `ApiError`."""

    name: str
    adapters: Collection[str]

    async def answer(self, route: str, body: Json, exchange: Exchange) -> Json: ...
    def frames(self, route: str, body: Json, exchange: Exchange) -> Frames:
        """The first is empty. It tells that the body is read, and `exchange.ignored` complete."""

    async def stats(self) -> dict[str, int]:
        """`GAUGES`, `COUNTERS` and `context_length`."""


def name_of(config: LocalModelConfig) -> str:
    """The source, without the folders of a local file: they are no business of a client's."""
    source = os.fspath(config.source)
    local = os.path.exists(os.path.expanduser(source))
    return Path(source).name.removesuffix(".gguf") if local else source


def requests_at_once(config: LocalModelConfig) -> int:
    """Enough that a request is waiting whenever one ends, and too few to be refused."""
    if config.max_queue is None:
        return 2 * config.max_sequences
    return max(1, min(2 * config.max_sequences, config.max_queue))


def checked_defaults(options: Json, config: LocalModelConfig) -> Json:
    """Refuses at the start what would otherwise fail every request."""
    rest = dict(options)
    adapter_number(options.get("adapter"), config.adapters)
    ChatOptions.take(rest)
    Sampling(**{key: value for key, value in rest.items() if hasattr(Sampling, key)})
    return options


class ModelService:
    def __init__(self, model: LocalModel, name: str | None = None, defaults: Json | None = None):
        self.name = name or name_of(model.config)
        self.adapters: Collection[str] = tuple(model.config.adapters)
        if self.name in self.adapters:
            raise ConfigError(f"the model and one of its adapters are both named `{self.name}`")
        self._model, self._defaults = model, defaults or {}
        self._totals: Counter[str] = Counter()
        self._log = IgnoredLog()

    def _served(self, name: object, exchange: Exchange, streams: bool) -> Served:
        """With adapters a request's `model` decides the answer, so a wrong one is refused."""
        if not self.adapters or name in (None, self.name):
            name, defaults = self.name, self._defaults
        elif isinstance(name, str) and name in self.adapters:
            defaults = self._defaults | {"adapter": name}
        else:
            names = ", ".join(f"`{known}`" for known in (self.name, *self.adapters))
            raise ApiError(f"`model` must be one of {names}", 404, "model_not_found", "model")
        return Served(self._model, name, defaults, self._totals, exchange, streams)

    async def _read(self, route: str, body: Json, served: Served) -> Request:
        def read() -> Request:
            request = ROUTES[route].model_validate(body, context=served.exchange)
            request.read(served)
            return request

        request = await served.exchange.perform(read)
        self._log.tell(route, served.exchange.ignored)
        return request

    async def answer(self, route: str, body: Json, exchange: Exchange | None = None) -> Json:
        try:
            served = self._served(body.get("model"), exchange or Exchange(), streams=False)
            return await (await self._read(route, body, served)).answer(served)
        except Exception as error:
            raise ApiError.of(error) from None

    async def frames(self, route: str, body: Json, exchange: Exchange) -> Frames:
        try:
            served = self._served(body.get("model"), exchange, streams=True)
            request = await self._read(route, body, served)
            yield ""
            async with aclosing(request.frames(served)) as frames:
                async for frame in frames:
                    yield frame
        except Exception as error:
            raise ApiError.of(error) from None

    async def stats(self) -> dict[str, int]:
        model, totals = self._model, self._totals
        if model.closed:
            raise ApiError("the model is closed", 503)
        stats = model.stats()
        figures = {name: getattr(stats, name, totals[name]) for name in (*GAUGES, *COUNTERS)}
        return {**figures, "context_length": model.context_length}
