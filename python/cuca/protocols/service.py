"""Routes by name, answered by one model."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from cuca import ConfigError, LocalModel, LocalModelConfig, Sampling
from cuca._engine.options import adapter_number
from cuca.chat import ChatOptions
from cuca.protocols.common import Frames, Json, Request, Served
from cuca.protocols.completions import ChatCompletion, Completion
from cuca.protocols.errors import ApiError
from cuca.protocols.messages import Messages, TokenCount
from cuca.protocols.responses import Responses
from cuca.protocols.vectors import Embeddings, Rerank

ROUTES: dict[str, type[Request]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": TokenCount,
}
GAUGES = ("active", "queued", "kv_tokens_used", "kv_tokens")
COUNTERS = ("prompt_tokens", "cached_tokens", "completion_tokens", "drafted", "accepted")


class Service(Protocol):
    """What the HTTP application needs. Whatever fails raises `ApiError`."""

    name: str
    adapters: Collection[str]

    async def answer(self, route: str, body: Json) -> Json: ...
    def frames(self, route: str, body: Json) -> Frames: ...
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


def parse_body(data: bytes | str) -> Json:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not a number")

    try:
        body = json.loads(data, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(body, dict):
        raise ApiError("expected a JSON object", code="invalid_json")
    return body


class ModelService:
    def __init__(self, model: LocalModel, name: str | None = None, defaults: Json | None = None):
        self.name = name or name_of(model.config)
        self.adapters: Collection[str] = tuple(model.config.adapters)
        if self.name in self.adapters:
            raise ConfigError(f"the model and one of its adapters are both named `{self.name}`")
        self._served = Served(model, self.name, defaults or {})

    def _served_as(self, name: object) -> Served:
        """With adapters a request's `model` decides the answer, so a wrong one is refused."""
        if not self.adapters or name in (None, self.name):
            return self._served
        if not isinstance(name, str) or name not in self.adapters:
            names = ", ".join(f"`{known}`" for known in (self.name, *self.adapters))
            raise ApiError(f"`model` must be one of {names}", 404, "model_not_found", "model")
        return replace(self._served, name=name, defaults=self._served.defaults | {"adapter": name})

    async def answer(self, route: str, body: Json) -> Json:
        try:
            served = self._served_as(body.get("model"))
            return await ROUTES[route].model_validate(body).answer(served)
        except Exception as error:
            raise ApiError.of(error) from None

    async def frames(self, route: str, body: Json) -> Frames:
        try:
            served = self._served_as(body.get("model"))
            async with aclosing(ROUTES[route].model_validate(body).frames(served)) as frames:
                async for frame in frames:
                    yield frame
        except Exception as error:
            raise ApiError.of(error) from None

    async def stats(self) -> dict[str, int]:
        model, totals = self._served.model, self._served.totals
        if model.closed:
            raise ApiError("the model is closed", 503)
        stats = model.stats()
        figures = {name: getattr(stats, name, totals[name]) for name in (*GAUGES, *COUNTERS)}
        return {**figures, "context_length": model.context_length}
