"""Routes by name, answered by one model."""

from __future__ import annotations

import os
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from cuca import ConfigError, LocalModel, LocalModelConfig, Sampling
from cuca._engine.describe import Description, describe_loaded
from cuca._engine.options import adapter_number
from cuca.chat import ChatOptions
from cuca.device import LocalDevice
from cuca.placement.planner import MANY_SEQUENCES, SEQUENCES
from cuca.protocols.bodies import Request
from cuca.protocols.cards import Card, card_named, unknown_model
from cuca.protocols.completions import ChatCompletion, Completion
from cuca.protocols.errors import ApiError
from cuca.protocols.exchange import Exchange, IgnoredLog
from cuca.protocols.infill import Infill
from cuca.protocols.messages import Messages, TokenCount
from cuca.protocols.ollama import embed, replies
from cuca.protocols.responses import Responses
from cuca.protocols.served import Preamble, Served
from cuca.protocols.tokens import Detokenize, Tokenize
from cuca.protocols.vectors import Embeddings, Rerank
from cuca.protocols.wire import Frames, Json

ROUTES: dict[str, type[Request]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/infill": Infill,
    "/v1/responses": Responses,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": TokenCount,
}
SERVER_ROUTES: dict[str, type[Request]] = {
    **ROUTES,  # which batch jobs take too
    "/api/chat": replies.Chat,
    "/api/generate": replies.Generate,
    "/api/embed": embed.Embed,
    "/api/embeddings": embed.Embeddings,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}
GAUGES = ("active", "queued", "kv_tokens_used", "kv_tokens")
COUNTERS = ("prompt_tokens", "cached_tokens", "completion_tokens", "drafted", "accepted")


class Service(Protocol):
    """What the HTTP application needs. Whatever fails raises `ApiError`."""

    async def answer(self, route: str, body: Json, exchange: Exchange) -> Json: ...
    def frames(self, route: str, body: Json, exchange: Exchange) -> Frames:
        """The first is empty. It tells that the body is read, and `exchange.ignored` complete."""

    async def stats(self) -> dict[str, int]:
        """`GAUGES` and `COUNTERS`."""

    async def cards(self, loaded: bool = False) -> list[Card]:
        """One for each name; or for each model that is `loaded`."""

    async def card(self, name: object) -> Card: ...


def name_of(config: LocalModelConfig) -> str:
    """The source, without the folders of a local file: they are no business of a client's."""
    source = os.fspath(config.source)
    local = os.path.exists(os.path.expanduser(source))
    return Path(source).name.removesuffix(".gguf") if local else source


def requests_at_once(config: LocalModelConfig, sequences: int | None = None) -> int:
    """Enough that a request is waiting whenever one ends, and too few to be refused.

    Without the loaded model's `sequences`, it is enough for any device that the config may get.
    """
    usual = SEQUENCES if config.device == LocalDevice.cpu() else MANY_SEQUENCES[0] // 2
    wanted = 2 * (sequences or config.max_sequences or usual)
    return wanted if config.max_queue is None else max(1, min(wanted, config.max_queue))


def checked_defaults(options: Json, config: LocalModelConfig) -> Json:
    """Refuses at the start what would otherwise fail every request."""
    rest = dict(options)
    adapter_number(options.get("adapter"), config.adapters)
    ChatOptions.take(rest)
    Sampling(**{key: value for key, value in rest.items() if hasattr(Sampling, key)})
    return options


class ModelService:
    def __init__(
        self,
        model: LocalModel,
        name: str | None = None,
        defaults: Json | None = None,
        preamble: Preamble | None = None,
        unloads: bool = False,
    ) -> None:
        """With `unloads`, the caller sees to a request's `keep_alive`."""
        self.model, self.name = model, name or name_of(model.config)
        self._adapters = tuple(model.config.adapters)
        if self.name in self._adapters:
            raise ConfigError(f"the model and one of its adapters are both named `{self.name}`")
        self._defaults, self._preamble = defaults or {}, preamble or Preamble()
        self._unloads, self._started = unloads, time.time()
        self._totals: Counter[str] = Counter()
        self._log = IgnoredLog()

    def _served(self, name: object, exchange: Exchange, streams: bool) -> Served:
        """With adapters a request's `model` decides the answer, so a wrong one is refused."""
        if not self._adapters or name in (None, self.name):
            name, defaults = self.name, self._defaults
        elif isinstance(name, str) and name in self._adapters:
            defaults = self._defaults | {"adapter": name}
        else:
            raise unknown_model(name, (self.name, *self._adapters))
        own = self._totals, exchange, streams, self._preamble, self._unloads
        return Served(self.model, name, defaults, *own)

    async def _read(self, route: str, body: Json, served: Served) -> Request:
        def read() -> Request:
            request = SERVER_ROUTES[route].model_validate(body, context=served.exchange)
            request.read(served)
            return request

        request = await served.exchange.perform(read)
        self._log.tell(route, served.exchange.ignored)
        return request

    async def answer(
        self, route: str, body: Json, exchange: Exchange | None = None, name: str | None = None
    ) -> Json:
        """`name` takes the place of the body's `model`."""
        try:
            served = self._served(name or body.get("model"), exchange or Exchange(), streams=False)
            return await (await self._read(route, body, served)).answer(served)
        except Exception as error:
            raise ApiError.of(error) from None

    async def frames(
        self, route: str, body: Json, exchange: Exchange, name: str | None = None
    ) -> Frames:
        try:
            served = self._served(name or body.get("model"), exchange, streams=True)
            request = await self._read(route, body, served)
            yield ""
            async with aclosing(request.frames(served)) as frames:
                async for frame in frames:
                    yield frame
        except Exception as error:
            raise ApiError.of(error) from None

    async def stats(self) -> dict[str, int]:
        if self.model.closed:
            raise ApiError("the model is closed", 503)
        return {**self.figures(), "context_length": self.model.context_length}

    def figures(self) -> dict[str, int]:
        """`GAUGES` and `COUNTERS`, also once the model is closed."""
        stats = self.model.stats()
        return {name: getattr(stats, name, self._totals[name]) for name in (*GAUGES, *COUNTERS)}

    async def cards(self, loaded: bool = False) -> list[Card]:
        model = self.model
        card = Card(self.name, self._description, self._started, model.context_length)
        card = replace(card, placement=model.placement, defaults=self._defaults)
        return [card, *(replace(card, name=name) for name in self._adapters if not loaded)]

    async def card(self, name: object) -> Card:
        return card_named(await self.cards(), name)

    @cached_property
    def _description(self) -> Description:
        return describe_loaded(self.model._core, self.model.capabilities)
