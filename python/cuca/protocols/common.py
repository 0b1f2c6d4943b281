"""What the routes share: strict bodies, running generations, and server-sent events."""

from __future__ import annotations

import asyncio
import json
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

import pydantic

from cuca import LocalModel, Reply
from cuca.chat import Event
from cuca.protocols.errors import ApiError

Json: TypeAlias = dict[str, Any]
Frames: TypeAlias = AsyncGenerator[str, None]

MAX_CHOICES = 128
_LEVELS = {"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}
to_json = json.JSONEncoder(separators=(",", ":")).encode


class Body(pydantic.BaseModel):
    """A field that is not declared is refused, since it might change the answer."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, defer_build=True)
    hints: ClassVar[tuple[str, ...]] = ()  # accepted and dropped: they cannot change the answer
    only: ClassVar[dict[str, tuple[Any, ...]]] = {}  # accepted with the values that ask for nothing

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_hints(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            key: _whole(value)
            for key, value in given.items()
            if value is not None and key not in cls.hints and value not in cls.only.get(key, ())
        }


def _whole(value: Any) -> Any:
    """JSON does not tell 4.0 from 4, and data frames export the first."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Request(Body):
    """The body of a route."""

    async def answer(self, served: Served) -> Json:
        raise NotImplementedError

    def frames(self, served: Served) -> Frames:
        """The answer as events. None is yielded before the engine has accepted the request."""
        raise NotImplementedError


class Generation(Request):
    """The fields that every generating route takes, under the names of cuca's own options."""

    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    grammar: str | None = None

    def options(self, **own: Any) -> Json:
        given = {name: getattr(self, name) for name in Generation.model_fields if name != "stream"}
        if self.top_k == -1:  # vLLM's spelling of off
            given["top_k"] = 0
        return {name: value for name, value in {**given, **own}.items() if value is not None}


@dataclass(frozen=True)
class Call:
    """One generation: a chat's messages, or a completion's prompt."""

    prompt: Any
    options: Json
    chat: bool = True


@dataclass
class Served:
    model: LocalModel
    name: str
    defaults: Json  # options of a request that does not set them
    totals: Counter[str] = field(default_factory=Counter)

    def thinking(self, effort: str | None) -> bool | str | None:
        """The `thinking` option for an API's reasoning effort."""
        if effort is None or effort == "none":
            return None if effort is None else False
        if effort == "minimal":
            able = self.model.capabilities
            return "low" if able.reasoning and not able.can_disable_thinking else False
        if effort not in _LEVELS:
            raise ApiError(f"the reasoning effort `{effort}` is not known")
        return _LEVELS[effort]

    async def replies(self, calls: Sequence[Call]) -> list[Reply]:
        async def whole(call: Call) -> Reply:
            method = self.model.chat if call.chat else self.model.complete
            reply = await method(call.prompt, **self.defaults | call.options)
            self._count(reply)
            return _finished(reply)

        tasks = [asyncio.create_task(whole(call)) for call in calls]
        try:
            return await asyncio.gather(*tasks)
        finally:
            await cancel(*tasks)

    async def events(
        self, calls: Sequence[Call]
    ) -> AsyncGenerator[tuple[int, Any, Event | Reply], None]:
        """Runs streams side by side. Each gives (index, stream, event), and its `Reply` last."""
        async with AsyncExitStack() as stack:
            streams: list[Any] = []
            stack.callback(lambda: self._count(*(stream.reply for stream in streams)))
            for call in calls:
                method = self.model.chat_stream if call.chat else self.model.complete_stream
                stream = method(call.prompt, **self.defaults | call.options)
                streams.append(await stack.enter_async_context(stream))
            if len(streams) == 1:  # spared a queue and a task
                async for event in streams[0]:
                    yield 0, streams[0], event
                yield 0, streams[0], _finished(streams[0].reply)
                return
            queue: asyncio.Queue[tuple[int, Event | Reply | Exception]] = asyncio.Queue(64)
            tasks = [asyncio.create_task(_forward(i, s, queue)) for i, s in enumerate(streams)]
            stack.push_async_callback(cancel, *tasks)
            running = len(streams)
            while running:
                index, item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                running -= isinstance(item, Reply)
                yield index, streams[index], item

    def _count(self, *replies: Reply) -> None:
        for reply in replies:
            for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
                self.totals[name] += getattr(reply.usage, name)


def _finished(reply: Reply) -> Reply:
    if reply.finish_reason == "cancelled":
        raise ApiError("the model was closed before the reply ended", 503)
    return reply


async def _forward(index: int, stream: Any, queue: asyncio.Queue[Any]) -> None:
    try:
        async for event in stream:
            await queue.put((index, event))
        await queue.put((index, _finished(stream.reply)))
    except Exception as error:
        await queue.put((index, error))


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def data_frame(value: Json) -> str:
    return f"data: {to_json(value)}\n\n"


def named_frame(kind: str, /, **fields: Any) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"


def arguments_text(arguments: Json) -> str:
    return json.dumps(arguments, ensure_ascii=False)


def answer_schema(kind: str, schema: Json | None, description: str | None = None) -> Json | None:
    """The `schema` option for one of OpenAI's formats."""
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    if schema is None:
        raise ApiError("the format `json_schema` needs a `schema`")
    return {"description": description, **schema} if description else schema


def token_logprobs(served: Served, reply: Reply, top: int, start: int = 0) -> list[Json]:
    """OpenAI's entry for each token from `start` on, but for the one that ended the reply."""
    tokenizer = served.model.tokenizer

    def entry(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, -9999.0), "bytes": list(data)}

    tokens = reply.tokens
    if reply.finish_reason in ("stop", "tool_calls") and tokens and tokens[-1] in tokenizer.end_ids:
        tokens = tokens[:-1]
    entries = []
    for token, row in zip(tokens[start:], (reply.logprobs or [])[start:], strict=False):
        likeliest = sorted(row.items(), key=lambda pair: -pair[1])[:top]
        entries.append({**entry(token, row[token]), "top_logprobs": [entry(*p) for p in likeliest]})
    return entries
