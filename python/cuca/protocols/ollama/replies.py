"""Ollama's /api/chat and /api/generate."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import aclosing
from typing import Any, ClassVar, Literal

from pydantic import Field

from cuca import Reply, TextToken, Thinking, ToolCall, ToolCallDelta
from cuca import _limits as limits
from cuca.chat import Message
from cuca.protocols import logprobs
from cuca.protocols.bodies import Body, Items
from cuca.protocols.errors import ApiError
from cuca.protocols.generation import format_options, thinking_options
from cuca.protocols.ollama.base import OllamaRequest, nanoseconds, timestamp
from cuca.protocols.served import Served
from cuca.protocols.tools import Tools
from cuca.protocols.wire import Frames, Json, json_line, new_id
from cuca.sources.ollama import PENALTY_WINDOW


class _Replying(OllamaRequest):
    """A request with nothing to answer loads its model, or with `keep_alive: 0` unloads it."""

    only: ClassVar = {"template": ("",), "_debug_render_only": (False,)}
    streams_unasked: ClassVar = True
    subject: ClassVar[str]  # the field that there is to answer

    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    truncate: bool = False
    shift: bool = False
    # Who shares cached prefixes, as on the other routes
    user: str = ""
    cache_salt: str | None = None
    cache_prompt: bool | None = None

    @classmethod
    def content(cls, text: str = "", thinking: str = "", calls: Sequence[ToolCall] = ()) -> Json:
        """The fields that hold a reply, or a piece of one."""
        raise NotImplementedError

    def ask(self, served: Served) -> None:
        raise NotImplementedError

    @classmethod
    def farewell(cls, body: Json) -> Json | None:
        if cls.keep_s(body) != 0 or not cls._is_empty(body):
            return None
        return {"created_at": timestamp(), **cls.content(), "done": True, "done_reason": "unload"}

    @classmethod
    def _is_empty(cls, fields: Json) -> bool:
        return not any(fields.get(name) for name in (cls.subject, "suffix", "images"))

    def read(self, served: Served) -> None:
        super().read(served)
        for name in ("truncate", "shift"):  # too long a prompt is refused, whatever they say
            if getattr(self, name):
                served.exchange.ignore(name)
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs: true`", param="top_logprobs")
        if not self._is_empty(vars(self)):
            self.ask(served)

    def asked_options(self, served: Served, **own: Any) -> Json:
        given = self.options
        if self.format:
            schema = None if isinstance(self.format, str) else self.format
            own.update(format_options("json_object", schema))  # the prompt is not added to
        stops = [given.stop] if isinstance(given.stop, str) else given.stop or ()
        own.update(max_tokens=given.num_predict, stop=[stop for stop in stops if stop] or None)
        options = given.options(
            served, logprobs=self.top_logprobs if self.logprobs else None, **own
        )
        options |= served.identity({self.user} - {""}, self.cache_salt or given.cache_salt)
        if (
            "repeat_last_n" not in served.defaults
            and served.model.config.sampling.repeat_last_n is None
        ):
            options.setdefault("repeat_last_n", PENALTY_WINDOW)
        if self.cache_prompt is not None:
            options["cache"] = self.cache_prompt
        return options

    def thinking_options(self, served: Served) -> Json:
        """A model that can think does, unless the request or the server's defaults say not."""
        able = served.model.capabilities.reasoning
        if self.think and not able:
            raise ApiError(f"`{served.name}` does not support thinking", param="think")
        unasked = self.think is None and able and "thinking" not in served.defaults
        return thinking_options(served, "think", unasked or self.think)

    def _part(self, served: Served, content: Json, tokens: Sequence[TextToken] | None) -> Json:
        part = {"model": self.name(served), "created_at": timestamp(), **content, "done": False}
        if tokens:
            part["logprobs"] = logprobs.entries(served.model.tokenizer, self.top_logprobs, tokens)
        return part

    def ending(self, served: Served, reply: Reply) -> Json:
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            **self.durations(served),
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_cached_count": reply.usage.cached_tokens,
            "prompt_eval_duration": nanoseconds(reply.timings.prompt_s),
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": nanoseconds(reply.timings.decode_s),
        }

    async def answer(self, served: Served) -> Json:
        if self._is_empty(vars(self)):
            return self._part(served, self.content(), None) | {"done": True, "done_reason": "load"}
        (reply,) = await served.replies()
        content = self.content(reply.text, reply.thinking, reply.tool_calls)
        return self._part(served, content, reply.text_tokens) | self.ending(served, reply)

    async def frames(self, served: Served) -> Frames:
        if self._is_empty(vars(self)):
            yield json_line(await self.answer(served))
            return
        sent = 0  # tokens whose log-probabilities have gone out
        async with aclosing(served.events()) as events:
            async for _, stream, event in events:
                if isinstance(event, ToolCallDelta):  # a call goes out whole
                    continue
                tokens = stream.text_tokens(sent) if self.logprobs else []
                sent += len(tokens)
                ending: Json = {}
                if isinstance(event, Reply):
                    content, ending = self.content(), self.ending(served, event)
                elif isinstance(event, ToolCall):
                    content = self.content(calls=[event])
                elif isinstance(event, Thinking):
                    content = self.content(thinking=event.text)
                else:
                    content = self.content(event.text)
                yield json_line(self._part(served, content, tokens) | ending)


def _with_images(text: str, images: Sequence[str]) -> str | list[Json]:
    """An image is base64 with no media type, and comes before the text."""
    parts: list[Json] = [
        {"type": "image_url", "image_url": {"url": f"data:;base64,{image}"}} for image in images
    ]
    return [*parts, {"type": "text", "text": text}] if parts else text


class ChatMessage(Body):
    path = "messages."
    lengths: ClassVar = {"images": limits.PARTS, "tool_calls": limits.PARTS}
    only: ClassVar = {"audio": (), "image": (), "video": ()}

    role: str
    content: str = ""
    thinking: str = ""
    images: Items[str] = Field(default_factory=list)
    tool_calls: Items[Json] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""


def _history(messages: Sequence[ChatMessage]) -> list[Message]:
    """Calls often have no ids, and a result then names its tool."""
    history: list[Message] = []
    unanswered: dict[str, list[str]] = {}  # the last turn's ids by tool, the earliest last
    for given in messages:
        calls = [{**call, "id": call.get("id") or new_id("")[:9]} for call in given.tool_calls]
        if calls:
            unanswered = {}
        for call in reversed(calls):
            if isinstance(function := call.get("function"), dict):
                unanswered.setdefault(str(function.get("name")), []).append(call["id"])
        waiting = unanswered.get(given.tool_name)
        optional = {
            "reasoning_content": given.thinking,
            "tool_calls": calls,
            "name": given.tool_name,
            "tool_call_id": given.tool_call_id or (waiting and waiting.pop()),
        }
        message = {"role": given.role.lower(), "content": _with_images(given.content, given.images)}
        history.append(message | {key: value for key, value in optional.items() if value})
    return history


def _without_blanks(tool: Json) -> Json:
    """Go's clients send "" and null for the parts of a tool that they leave unset."""

    def filled(fields: Json) -> Json:
        return {key: value for key, value in fields.items() if value not in ("", None)}

    function = tool.get("function")
    if isinstance(function, dict) and isinstance(function.get("parameters"), dict):
        parameters = {"type": "object", **filled(function["parameters"])}
        tool = {**tool, "function": {**function, "parameters": parameters}}
    return filled(tool)


class Chat(_Replying):
    subject = "messages"
    lengths: ClassVar = {"messages": limits.MESSAGES, "tools": limits.TOOLS}

    messages: Items[ChatMessage] = Field(default_factory=list)
    tools: Items[Json] | None = None

    def ask(self, served: Served) -> None:
        history = _history(self.messages)
        own = Tools(served.exchange, map(_without_blanks, self.tools or ())).options(None, None)
        # Ollama goes on with a last message of the assistant's. Thinking, a call and a format
        # all begin a message, so with those another one follows it.
        if len(history) > 1 and history[-1]["role"] == "assistant":
            if not history[-1]["content"] and "tool_calls" not in history[-1]:
                history.pop()
            elif not ("tool_calls" in history[-1] or self.think or self.tools or self.format):
                own["continue_final_message"] = True
        if self.think is not None or "continue_final_message" not in own:
            own |= self.thinking_options(served)
        served.ask([history], self.asked_options(served, **own))

    @classmethod
    def content(cls, text: str = "", thinking: str = "", calls: Sequence[ToolCall] = ()) -> Json:
        message: Json = {"role": "assistant", "content": text}
        if thinking:
            message["thinking"] = thinking
        if calls:
            message["tool_calls"] = [
                {
                    "id": c.id,
                    "function": {"index": c.index, "name": c.name, "arguments": c.arguments},
                }
                for c in calls
            ]
        return {"message": message}


class Generate(_Replying):
    subject = "prompt"
    lengths: ClassVar = {"images": limits.PARTS, "context": limits.TOKENS}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Items[str] = Field(default_factory=list)
    raw: bool = False
    context: Items[int] = Field(default_factory=list)

    @property
    def _has_template(self) -> bool:
        return not (self.raw or self.suffix)

    def ask(self, served: Served) -> None:
        if not self._has_template:
            for name in ("system", "context", "images", "think"):
                if getattr(self, name):
                    raise ApiError(f"`{name}` cannot be used with `raw` or `suffix`", param=name)
            options = self.asked_options(served, suffix=self.suffix or None)
            served.ask([self.prompt], options, chat=False)
            return
        if self.context and self.images:
            raise ApiError("`context` cannot be used with `images`", param="context")
        history = [{"role": "user", "content": _with_images(self.prompt, self.images)}]
        if self.system:
            history.insert(0, {"role": "system", "content": self.system})
        served.earlier = self.context
        served.ask([history], self.asked_options(served, **self.thinking_options(served)))

    @classmethod
    def content(cls, text: str = "", thinking: str = "", calls: Sequence[ToolCall] = ()) -> Json:
        return {"response": text} | ({"thinking": thinking} if thinking else {})

    def ending(self, served: Served, reply: Reply) -> Json:
        ending = super().ending(served, reply)
        if self._has_template and not self.images:  # ids cannot stand for an image
            ending["context"] = [*served.prompt_tokens, *reply.tokens]
        return ending
