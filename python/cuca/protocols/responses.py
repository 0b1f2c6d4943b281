"""OpenAI's /v1/responses. Nothing is stored: each request brings its whole history."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from cuca import CucaError, Reply, Text, Thinking, ToolCall, ToolCallDelta
from cuca.chat import Event, Message
from cuca.protocols.common import (
    Body,
    Call,
    Frames,
    Generation,
    Json,
    Served,
    answer_schema,
    named_frame,
    new_id,
    token_logprobs,
)
from cuca.protocols.completions import OPENAI_HINTS, NamedSchema, without_cache_control
from cuca.protocols.errors import ApiError


class _Item(Body):
    hints: ClassVar[tuple[str, ...]] = (
        "id",
        "status",
        "phase",
        "summary",
        "encrypted_content",
        "parsed_arguments",
    )


class MessageItem(_Item):
    type: Literal["message"]
    role: str
    content: str | list[Json]


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(_Item):
    hints = (*_Item.hints, "name")
    type: Literal["function_call_output"]
    call_id: str
    output: str | list[Json]


class ReasoningText(Body):
    hints = ("type",)
    text: str


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: list[ReasoningText] | None = None


Item = Annotated[
    MessageItem | CallItem | ResultItem | ReasoningItem,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message", **item} if isinstance(item, dict) else item),
]


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextConfig(Body):
    only: ClassVar = {"verbosity": ("medium",)}
    format: TextFormat | None = None


class Reasoning(Body):
    hints = ("summary", "generate_summary")
    effort: str | None = None


class Responses(Generation):
    hints = (*OPENAI_HINTS, "client_metadata", "stream_options", "max_tool_calls")
    only: ClassVar = {"background": (False,), "truncation": ("disabled", "auto")}

    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: Reasoning | None = None
    include: list[str] | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    chat_template_kwargs: Json | None = None

    @property
    def top(self) -> int | None:
        asked = "message.output_text.logprobs" in (self.include or ())
        return self.top_logprobs or (0 if asked else None)

    def history(self) -> list[Message]:
        history: list[Message] = []
        if self.instructions:
            history.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*history, {"role": "user", "content": self.input}]

        def turn(lacking: str | None = None) -> Message:
            """The assistant's message, which here comes as several items."""
            if not history or history[-1]["role"] != "assistant" or history[-1].get(lacking or ""):
                history.append({"role": "assistant"})
            return history[-1]

        for item in self.input:
            if isinstance(item, CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                turn().setdefault("tool_calls", []).append(
                    {"id": item.call_id, "function": function}
                )
            elif isinstance(item, ResultItem):
                history.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": item.output}
                )
            elif isinstance(item, ReasoningItem):
                if thinking := "".join(part.text for part in item.content or ()):
                    turn("reasoning_content")["reasoning_content"] = thinking
            elif item.role == "assistant":
                turn("content")["content"] = item.content
            else:
                history.append({"role": item.role, "content": item.content})
        return history

    def _call(self, served: Served) -> Call:
        wanted = self.text.format if self.text else None
        options = self.options(
            max_tokens=self.max_output_tokens,
            logprobs=self.top,
            tools=[without_cache_control(tool) for tool in self.tools or ()] or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            schema=wanted and answer_schema(wanted.type, wanted.schema_, wanted.description),
            thinking=served.thinking(self.reasoning.effort if self.reasoning else None),
            template_args=self.chat_template_kwargs,
        )
        return Call(self.history(), options)

    async def answer(self, served: Served) -> Json:
        response = _Response(self, served)
        async with aclosing(served.events([self._call(served)])) as events:
            async for _, stream, event in events:
                list(response.take(stream, event))
        return response.whole

    async def frames(self, served: Served) -> Frames:
        response, numbers = _Response(self, served), itertools.count()
        try:
            async with aclosing(served.events([self._call(served)])) as events:
                async for _, stream, event in events:
                    for kind, fields in response.take(stream, event):
                        yield named_frame(
                            f"response.{kind}", sequence_number=next(numbers), **fields
                        )
        except (CucaError, ApiError) as error:
            if not (number := next(numbers)):
                raise
            problem = {"code": "server_error", "message": str(error)}
            failed = {**response.whole, "status": "failed", "error": problem}
            yield named_frame("response.failed", sequence_number=number, response=failed)


class _Response:
    """Builds the response from events, and tells each change as the API's stream does."""

    def __init__(self, request: Responses, served: Served) -> None:
        self._top, self._served = request.top, served
        self._begun = False
        self._kind: object = None  # of the open item: Text, Thinking or a call's id
        self._pieces: list[str] = []
        self._logprobs: list[Json] = []
        self._tokens = 0  # whose log-probabilities are accounted for
        self.whole: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "tools": request.tools or [],
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "metadata": {},
            "store": False,
        }

    def take(self, stream: Any, event: Event | Reply) -> Iterator[tuple[str, Json]]:
        if not self._begun:
            self._begun = True
            yield "created", {"response": self.whole}
            yield "in_progress", {"response": self.whole}
        logprobs: list[Json] = []
        if self._top is not None:
            logprobs = token_logprobs(self._served, stream.reply, self._top, self._tokens)
            self._tokens += len(logprobs)
        if isinstance(event, ToolCall):
            yield from self._close("completed")
        elif isinstance(event, Reply):
            cut = event.finish_reason == "length"
            status = "incomplete" if cut else "completed"
            yield from self._close(status)
            details = {"reason": "max_output_tokens"} if cut else None
            self.whole.update(status=status, incomplete_details=details, usage=_usage(event))
            yield status, {"response": self.whole}
        else:
            kind = event.id if isinstance(event, ToolCallDelta) else type(event)
            if kind != self._kind:
                yield from self._close("incomplete" if isinstance(self._kind, str) else "completed")
                self._kind = kind
                yield from self._open(event)
            self._pieces.append(event.arguments if isinstance(event, ToolCallDelta) else event.text)
            fields = {**self._place(), "delta": self._pieces[-1]}
            if kind is Text:
                self._logprobs += logprobs
                fields["logprobs"] = logprobs
            yield f"{self._name()}.delta", fields

    def _name(self) -> str:
        if isinstance(self._kind, str):
            return "function_call_arguments"
        return "output_text" if self._kind is Text else "reasoning_text"

    def _place(self) -> Json:
        output = self.whole["output"]
        place = {"item_id": output[-1]["id"], "output_index": len(output) - 1}
        return place if isinstance(self._kind, str) else {**place, "content_index": 0}

    def _part(self, text: str) -> Json:
        more = {"annotations": [], "logprobs": self._logprobs} if self._kind is Text else {}
        return {"type": self._name(), "text": text, **more}

    def _open(self, event: Text | Thinking | ToolCallDelta) -> Iterator[tuple[str, Json]]:
        item: Json
        if isinstance(event, ToolCallDelta):
            item = {"id": new_id("fc_"), "type": "function_call", "call_id": event.id}
            item.update(name=event.name, arguments="")
        elif isinstance(event, Text):
            item = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
        else:
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
        item["status"] = "in_progress"
        self.whole["output"].append(item)
        self._pieces, self._logprobs = [], []
        yield "output_item.added", {"output_index": len(self.whole["output"]) - 1, "item": item}
        if "content" in item:
            yield "content_part.added", {**self._place(), "part": self._part("")}

    def _close(self, status: str) -> Iterator[tuple[str, Json]]:
        if self._kind is None:
            return
        item, text, place = self.whole["output"][-1], "".join(self._pieces), self._place()
        item["status"] = status
        if "content" in item:
            item["content"] = [self._part(text)]
            more = {"logprobs": self._logprobs} if self._kind is Text else {}
            yield f"{self._name()}.done", {**place, "text": text, **more}
            yield "content_part.done", {**place, "part": item["content"][0]}
        else:
            item["arguments"] = text
            yield f"{self._name()}.done", {**place, "name": item["name"], "arguments": text}
        yield "output_item.done", {"output_index": place["output_index"], "item": item}
        self._kind = None


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
