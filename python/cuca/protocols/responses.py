"""OpenAI's /v1/responses. Nothing is stored: each request brings its whole history."""

from __future__ import annotations

import itertools
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo

from cuca import CucaError
from cuca import _limits as limits
from cuca.chat import Message
from cuca.protocols.bodies import Body, Items
from cuca.protocols.completions import NamedSchema, Reasoning
from cuca.protocols.errors import ApiError
from cuca.protocols.generation import (
    OpenAiGeneration,
    format_options,
    thinking_options,
    without_billing,
)
from cuca.protocols.response_events import Response
from cuca.protocols.served import Served
from cuca.protocols.tools import Tools, custom_arguments, shown_name
from cuca.protocols.wire import Frames, Json, named_frame

_LOGPROBS = "message.output_text.logprobs"
# What OpenAI's own tools leave in a history that began with one of its models.
_HOSTED_ITEMS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_list_tools",
)


class _Item(Body):
    path = "input."
    echoes: ClassVar[tuple[str, ...]] = (
        *("id", "status", "phase", "summary", "encrypted_content", "parsed_arguments"),
        *("execution", "caller"),
    )
    lengths: ClassVar = {"content": limits.PARTS, "output": limits.PARTS, "tools": limits.TOOLS}


class MessageItem(_Item):
    type: Literal["message"]
    role: str
    content: str | Items[Json]


class CallItem(_Item):
    type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    call_id: str = ""
    name: str = "tool_search"
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""

    def call(self) -> Json:
        if self.type != "tool_search_call" and "name" not in self.model_fields_set:
            raise ApiError(f"a `{self.type}` needs a `name`", param="input")
        custom = self.type == "custom_tool_call"
        arguments = custom_arguments(self.input) if custom else self.arguments
        function = {"name": shown_name(self.name, self.namespace), "arguments": arguments}
        return {"id": self.call_id, "function": function}


class ResultItem(_Item):
    echoes = (*_Item.echoes, "name", "namespace")
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | Items[Json]


class ToolsItem(_Item):
    """Tools that are added on the way, or that the client's `tool_search` has found."""

    echoes = (*_Item.echoes, "role")
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str = ""
    tools: Items[Json]


class ReasoningText(Body):
    echoes = ("type",)
    text: str


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Items[ReasoningText] | None = None


def _typed(item: Any, info: ValidationInfo) -> Any:
    if not isinstance(item, dict):
        return item
    if item.get("type") in _HOSTED_ITEMS and info.context:
        info.context.ignore(f"input.{item['type']}")
        return {"type": "reasoning"}  # an item that shows nothing
    return {**item, "type": item.get("type") or "message"}


Item = Annotated[
    MessageItem | CallItem | ResultItem | ToolsItem | ReasoningItem,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class TextFormat(NamedSchema):
    path = "text.format."
    type: Literal["text", "json_object", "json_schema"]


class TextConfig(Body):
    path = "text."
    format: TextFormat | None = None


class Responses(OpenAiGeneration):
    aliases: ClassVar = {**OpenAiGeneration.aliases, "n_predict": "max_output_tokens"}
    lengths: ClassVar = {
        **OpenAiGeneration.lengths,
        "input": limits.PARTS._replace(unit="items"),
        "tools": limits.TOOLS,
    }

    input: str | Items[Item]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: Reasoning | None = None
    include: Items[str] | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    chat_template_kwargs: Json | None = None
    _response: Response = PrivateAttr()

    def _history(self, tools: Tools) -> list[Message]:
        """It also adds the tools that the items bring."""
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

        def result(call_id: str, content: Any) -> None:
            history.append({"role": "tool", "tool_call_id": call_id, "content": content})

        for item in self.input:
            if isinstance(item, CallItem):
                turn().setdefault("tool_calls", []).append(item.call())
            elif isinstance(item, ResultItem):
                result(item.call_id, item.output)
            elif isinstance(item, ToolsItem):
                names = [name for tool in item.tools for name in tools.add(tool, again=True)]
                if item.type == "tool_search_output":
                    result(item.call_id, f"Tools found: {', '.join(names) or 'none'}")
            elif isinstance(item, ReasoningItem):
                if thinking := "".join(part.text for part in item.content or ()):
                    turn("reasoning_content")["reasoning_content"] = thinking
            elif item.role == "assistant":
                turn("content")["content"] = item.content
            else:
                history.append({"role": item.role, "content": item.content})
        return history

    def read(self, served: Served) -> None:
        tools, included = Tools(served.exchange, self.tools), set(self.include or ())
        history = without_billing(self._history(tools), served)
        for name in included - {_LOGPROBS}:
            served.exchange.ignore(f"include.{name}")
        top = self.top_logprobs or (0 if _LOGPROBS in included else None)
        wanted = self.text.format if self.text else None
        effort = self.reasoning.effort if self.reasoning else None
        options = self.options(
            served,
            max_tokens=self.max_output_tokens,
            logprobs=top,
            template_args=self.chat_template_kwargs,
            **tools.options(self.tool_choice, self.parallel_tool_calls),
            **(format_options(wanted.type, wanted.schema_, wanted.description) if wanted else {}),
            **thinking_options(served, "reasoning.effort", effort),
        )
        served.ask([history], options)
        repeated = ("instructions", "max_output_tokens", "temperature", "top_p")
        settings = {name: getattr(self, name) for name in repeated} | {
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }
        self._response = Response(served, tools, top, settings)

    async def answer(self, served: Served) -> Json:
        self._response.fill(*await served.replies())
        return self._response.whole

    async def frames(self, served: Served) -> Frames:
        response, numbers = self._response, itertools.count()
        try:
            async with aclosing(served.events()) as events:
                async for _, stream, event in events:
                    for kind, fields in response.take(event, stream.text_tokens):
                        yield named_frame(
                            f"response.{kind}", sequence_number=next(numbers), **fields
                        )
        except (CucaError, ApiError) as error:
            if not (number := next(numbers)):
                raise
            problem = {"code": "server_error", "message": str(ApiError.of(error))}
            failed = {**response.whole, "status": "failed", "error": problem}
            yield named_frame("response.failed", sequence_number=number, response=failed)
