"""OpenAI's /v1/chat/completions and /v1/completions."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any, ClassVar, Literal

from pydantic import Field

from cuca import Reply, Text, Thinking, ToolCallDelta
from cuca.chat import Event
from cuca.protocols.common import (
    MAX_CHOICES,
    Body,
    Call,
    Frames,
    Generation,
    Json,
    Served,
    answer_schema,
    arguments_text,
    data_frame,
    new_id,
    to_json,
    token_logprobs,
)
from cuca.protocols.errors import ApiError

OPENAI_HINTS = (
    "model",
    "metadata",
    "store",
    "user",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_control",
    "cache_prompt",
)


class StreamOptions(Body):
    hints = ("include_obfuscation",)
    include_usage: bool = False


class NamedSchema(Body):
    hints = ("name", "strict")
    description: str | None = None
    schema_: Json | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class _Choices(Generation):
    """What the two routes share: several choices, their usage, and chunks."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # of a whole answer, and of a chunk

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: str | list[str] | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    @property
    def top(self) -> int | None:
        """How many alternatives each token's log-probability comes with, if that is asked for."""
        raise NotImplementedError

    def calls(self, served: Served) -> list[Call]:
        raise NotImplementedError

    def whole(self, served: Served, index: int, reply: Reply) -> Json:
        raise NotImplementedError

    def piece(self, served: Served, index: int, event: Event | Reply | None) -> Json | None:
        """A chunk's choice for an event, for a reply's end, or with None for its beginning."""
        raise NotImplementedError

    def logprobs_of(self, served: Served, reply: Reply, start: int) -> tuple[Json, int]:
        """The `logprobs` of the tokens from `start` on, and how many those are."""
        raise NotImplementedError

    def each(self, prompts: Sequence[Any], chat: bool, **own: Any) -> list[Call]:
        if not 0 < len(prompts) * self.n <= MAX_CHOICES:
            raise ApiError(f"a request must ask for 1 to {MAX_CHOICES} choices")
        if (wanted := self.response_format) is not None:
            named = wanted.json_schema or NamedSchema.model_validate({})
            own["schema"] = answer_schema(wanted.type, named.schema_, named.description)
        options = self.options(stop=self.stop or None, logprobs=self.top, **own)
        seeds = [{} if self.seed is None else {"seed": self.seed + i} for i in range(self.n)]
        return [Call(prompt, options | seed, chat) for prompt in prompts for seed in seeds]

    def _head(self, served: Served, kind: str) -> Json:
        identifier, now = new_id(self.id_prefix), int(time.time())
        return {"id": identifier, "object": kind, "created": now, "model": served.name}

    def _usage(self, replies: list[Reply]) -> Json:
        prompts = [reply.usage for reply in replies[:: self.n]]  # a prompt counts once
        prompt = sum(usage.prompt_tokens for usage in prompts)
        completion = sum(reply.usage.completion_tokens for reply in replies)
        reasoning = sum(reply.usage.reasoning_tokens for reply in replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in prompts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    async def answer(self, served: Served) -> Json:
        replies = await served.replies(self.calls(served))
        choices = [
            {
                "index": index,
                **self.whole(served, index, reply),
                "logprobs": None if self.top is None else self.logprobs_of(served, reply, 0)[0],
                "finish_reason": reply.finish_reason,
            }
            for index, reply in enumerate(replies)
        ]
        head = self._head(served, self.objects[0])
        return {**head, "choices": choices, "usage": self._usage(replies)}

    async def frames(self, served: Served) -> Frames:
        head, calls = self._head(served, self.objects[1]), self.calls(served)
        with_usage = self.stream_options is not None and self.stream_options.include_usage
        opening = f"data: {to_json({**head, 'usage': None} if with_usage else head)[:-1]}"

        def chunk(index: int, piece: Json, logprobs: Json | None, finish: str | None) -> str:
            choice = {"index": index, **piece, "logprobs": logprobs, "finish_reason": finish}
            return f'{opening},"choices":[{to_json(choice)}]}}\n\n'

        sent: dict[int, int] = {}  # tokens of each choice whose log-probabilities have gone out
        replies: dict[int, Reply] = {}
        async with aclosing(served.events(calls)) as events:
            async for index, stream, event in events:
                if index not in sent:
                    sent[index] = 0
                    if first := self.piece(served, index, None):
                        yield chunk(index, first, None, None)
                if (piece := self.piece(served, index, event)) is None:
                    continue
                logprobs = finish = None
                if self.top is not None:
                    logprobs, count = self.logprobs_of(served, stream.reply, sent[index])
                    sent[index] += count
                if isinstance(event, Reply):
                    replies[index], finish = event, event.finish_reason
                yield chunk(index, piece, logprobs, finish)
        if with_usage:
            usage = self._usage([replies[index] for index in sorted(replies)])
            yield data_frame({**head, "choices": [], "usage": usage})
        yield "data: [DONE]\n\n"


class ChatCompletion(_Choices):
    hints = (*OPENAI_HINTS, "prediction")
    only: ClassVar = {"modalities": (["text"],), "verbosity": ("medium",)}
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    messages: list[Json]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None

    @property
    def top(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs: true`", param="top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None

    def calls(self, served: Served) -> list[Call]:
        limit = self.max_completion_tokens
        return self.each(
            [self.messages],
            chat=True,
            max_tokens=self.max_tokens if limit is None else limit,
            tools=[without_cache_control(tool) for tool in self.tools or ()] or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            thinking=served.thinking(self.reasoning_effort),
            thinking_budget=self.thinking_budget,
            template_args=self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
        )

    def whole(self, served: Served, index: int, reply: Reply) -> Json:
        content = reply.text or (None if reply.tool_calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reply.thinking:
            message["reasoning_content"] = reply.thinking
        if reply.tool_calls:
            message["tool_calls"] = [
                _call(call.id, call.name, arguments_text(call.arguments))
                for call in reply.tool_calls
            ]
        return {"message": message}

    def piece(self, served: Served, index: int, event: Event | Reply | None) -> Json | None:
        if isinstance(event, Text):
            return {"delta": {"content": event.text}}
        if isinstance(event, Thinking):
            return {"delta": {"reasoning_content": event.text}}
        if isinstance(event, ToolCallDelta):
            more = {"function": {"arguments": event.arguments}}
            call = more if event.arguments else _call(event.id, event.name, "")
            return {"delta": {"tool_calls": [{"index": event.index, **call}]}}
        if event is None:
            return {"delta": {"role": "assistant", "content": ""}}
        return {"delta": {}} if isinstance(event, Reply) else None

    def logprobs_of(self, served: Served, reply: Reply, start: int) -> tuple[Json, int]:
        entries = token_logprobs(served, reply, self.top or 0, start)
        return {"content": entries, "refusal": None}, len(entries)


def _call(identifier: str, name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def without_cache_control(tool: Json) -> Json:
    """Templates print a tool whole, so the hint would otherwise become part of the prompt."""
    return {key: value for key, value in tool.items() if key != "cache_control"}


class Completion(_Choices):
    hints = OPENAI_HINTS
    only: ClassVar = {"best_of": (1,), "suffix": ("",)}
    id_prefix, objects = "cmpl-", ("text_completion", "text_completion")

    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int | None = None
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False

    @property
    def top(self) -> int | None:
        if self.echo and self.logprobs is not None:
            raise ApiError("`echo` with `logprobs` is not supported", param="echo")
        return self.logprobs

    @property
    def _prompts(self) -> Sequence[Any]:
        single = isinstance(self.prompt, str) or any(isinstance(p, int) for p in self.prompt[:1])
        return [self.prompt] if single else self.prompt

    def calls(self, served: Served) -> list[Call]:
        usual = served.defaults.get("max_tokens") or 16  # the API's own default
        limit = usual if self.max_tokens is None else self.max_tokens
        return self.each(self._prompts, chat=False, max_tokens=limit)

    def _echoed(self, served: Served, index: int) -> str:
        prompt = self._prompts[index // self.n] if self.echo else ""
        return prompt if isinstance(prompt, str) else served.model.tokenizer.decode(prompt)

    def whole(self, served: Served, index: int, reply: Reply) -> Json:
        return {"text": self._echoed(served, index) + reply.text}

    def piece(self, served: Served, index: int, event: Event | Reply | None) -> Json | None:
        if event is None:
            return {"text": self._echoed(served, index)} if self.echo else None
        return {"text": "" if isinstance(event, Reply) else event.text}

    def logprobs_of(self, served: Served, reply: Reply, start: int) -> tuple[Json, int]:
        entries = token_logprobs(served, reply, self.top or 0, start)
        offsets = [len(served.model.tokenizer.decode(reply.tokens[:start]))]
        for entry in entries:
            offsets.append(offsets[-1] + len(entry["token"]))
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {other["token"]: other["logprob"] for other in (*entry["top_logprobs"], entry)}
                for entry in entries
            ],
            "text_offset": offsets[:-1],
        }, len(entries)
