"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

from __future__ import annotations

import re
from contextlib import aclosing
from functools import partial
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PrivateAttr

from cuca import Reply, Text, Thinking, ToolCall, ToolCallDelta
from cuca import _limits as limits
from cuca.chat import Message
from cuca.protocols.bodies import Body, Items, Request
from cuca.protocols.completions import ThinkingConfig
from cuca.protocols.errors import ApiError
from cuca.protocols.generation import Generation, thinking_options, without_billing
from cuca.protocols.served import Served
from cuca.protocols.wire import Frames, Json, named_frame, new_id

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Claude Code's two forms of `user_id`. Its first group is the same in all of one person's sessions.
_CLAUDE_CODE_USER = re.compile(
    r"(user_[0-9a-f]{64}_account_[0-9a-f-]*)_session_[0-9a-f-]+"
    r'|(\{"device_id": ?"[0-9a-f]{64}",[^{}]*?)"session_id": ?"[0-9a-f-]+"\}'
)


class TextBlock(Body):
    echoes = ("citations", "parsed_output")
    type: Literal["text"]
    text: str


class ImageSource(Body):
    echoes = ("media_type", "url", "file_id")  # an image's own bytes tell its format
    type: str
    data: str = ""


class ImageBlock(Body):
    type: Literal["image"]
    source: ImageSource

    def part(self) -> Json:
        if self.source.type != "base64":
            message = "an image's `source` must be of type `base64`: no URL is fetched"
            raise ApiError(message, param="messages")
        return {"type": "image_url", "image_url": {"url": "data:;base64," + self.source.data}}


class ThinkingBlock(Body):
    echoes = ("signature", "data")
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Body):
    echoes = ("caller",)
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolReference(Body):
    """What a client's search for tools has found. The model is shown every tool anyway."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return self.tool_name


ResultPart = TextBlock | ImageBlock | ToolReference


class ToolResultBlock(Body):
    lengths: ClassVar = {"content": limits.PARTS}
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[ResultPart, Field(discriminator="type")]] = ""
    is_error: bool = False


Block = TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class Turn(Body):
    path = "messages."
    lengths: ClassVar = {"content": limits.PARTS}
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[Block, Field(discriminator="type")]]
    clear_at: Literal["next_user_message", "never"] = "never"


class Tool(Body):
    path = "tools."
    type: str = "custom"  # any other is one that Anthropic runs, or whose schema only it knows
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: Items[Json] | None = None
    strict: bool | None = None

    def definition(self) -> Json:
        if self.input_schema is None:
            raise ApiError(f"the tool `{self.name}` has no `input_schema`", param="tools")
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return {
            "name": self.name,
            "description": self.description,
            "parameters": {**self.input_schema, **examples},
            "strict": self.strict,
        }


class ToolChoice(Body):
    path = "tool_choice."
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(Body):
    path = "output_config.format."
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Body):
    path = "output_config."
    effort: str | None = None
    format: OutputFormat | None = None


class Metadata(Body):
    path = "metadata."
    user_id: str = ""


def _text(content: str | list[Any]) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(b.text for b in content if isinstance(b, (TextBlock, ToolReference)))


def _content(content: str | list[Any], lead: str = "") -> str | list[Json]:
    """The text of some blocks, or its parts where there are images among them."""
    if isinstance(content, str) or not any(isinstance(block, ImageBlock) for block in content):
        return lead + _text(content)
    parts: list[Json] = [{"type": "text", "text": lead}]
    for are_images, blocks in groupby(content, lambda block: isinstance(block, ImageBlock)):
        if are_images:
            parts += (block.part() for block in blocks)
        else:
            parts.append({"type": "text", "text": _text(list(blocks))})
    return [part for part in parts if part.get("text") != ""]


class _Conversation(Request):
    lengths: ClassVar = {"messages": limits.MESSAGES, "system": limits.PARTS, "tools": limits.TOOLS}

    messages: Items[Turn] = Field(min_length=1)
    system: str | Items[TextBlock] | None = None
    tools: Items[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    chat_template_kwargs: Json | None = None

    def history(self, served: Served) -> list[Message]:
        last_user = max((i for i, t in enumerate(self.messages) if t.role == "user"), default=0)
        turns: list[tuple[str, list[Any]]] = []  # neighbours of one role are one turn
        for index, turn in enumerate(self.messages):
            if turn.role == "system" and turn.clear_at != "never" and index < last_user:
                continue
            content = turn.content
            blocks = [TextBlock(type="text", text=content)] if isinstance(content, str) else content
            if turns and turns[-1][0] == turn.role:
                turns[-1][1].extend(blocks)
            else:
                turns.append((turn.role, list(blocks)))
        limits.PARTS.check("`messages`", sum(len(blocks) for _, blocks in turns))
        history = [{"role": "system", "content": _text(self.system)}] if self.system else []
        history += [message for turn in turns for message in _messages(*turn)]
        return without_billing(history, served)

    def chat_options(self, served: Served) -> Json:
        config, tools = self.output_config or OutputConfig(), []
        for tool in self.tools or ():
            if tool.type == "custom" or tool.input_schema is not None:
                tools.append(tool.definition())
            else:
                served.exchange.ignore(f"tools.{tool.type}")
        options: Json = {
            "tools": tools or None,
            "template_args": self.chat_template_kwargs,
            "continue_final_message": self.messages[-1].role == "assistant" or None,
        }
        if answer := config.format or self.output_format:
            options["schema"] = answer.schema_
        if choice := self.tool_choice:
            names = {"any": "required", "tool": {"name": choice.name}}
            options["tool_choice"] = names.get(choice.type, choice.type)
            options["parallel_tool_calls"] = False if choice.disable_parallel_tool_use else None
        if wanted := self.thinking:
            effort = wanted.type != "disabled" and (config.effort or True)
            options |= thinking_options(served, "thinking", effort, wanted.budget_tokens)
        if config.effort and not options.get("thinking"):
            served.exchange.ignore("output_config.effort")
        return {name: value for name, value in options.items() if value is not None}


def _messages(role: str, blocks: list[Any]) -> list[Message]:
    results: list[Message] = []
    message: Message = {"role": role, "content": _content(blocks)}
    thoughts: list[str] = []
    for block in blocks:
        if isinstance(block, TextBlock | ImageBlock):
            continue
        if role != ("user" if isinstance(block, ToolResultBlock) else "assistant"):
            raise ApiError(f"a `{block.type}` block cannot be in a message of the role `{role}`")
        if isinstance(block, ToolResultBlock):
            content = _content(block.content, "Error: " * block.is_error)
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        elif isinstance(block, ToolUseBlock):
            function = {"name": block.name, "arguments": block.input}
            message.setdefault("tool_calls", []).append({"id": block.id, "function": function})
        else:
            thoughts.append(block.thinking)
    if thoughts:
        message["reasoning_content"] = "".join(thoughts)
    return [*results, message] if message["content"] or not results else results


class TokenCount(_Conversation):
    _count: partial[list[int]] = PrivateAttr()

    def read(self, served: Served) -> None:
        options = served.defaults | self.chat_options(served)
        history = served.preamble.before(self.history(served))
        self._count = partial(served.model.chat_tokens, history, **options)

    async def answer(self, served: Served) -> Json:
        return {"input_tokens": len(await served.exchange.offload(self._count))}


class Messages(_Conversation, Generation):
    only: ClassVar = Generation.only
    lengths: ClassVar = (
        _Conversation.lengths | Generation.lengths | {"stop_sequences": limits.STOPS}
    )

    max_tokens: int
    stop_sequences: Items[str] | None = None
    metadata: Metadata | None = None

    def users(self) -> set[str]:
        user = self.metadata.user_id if self.metadata else ""
        if len(user) <= limits.NAME.most and (found := _CLAUDE_CODE_USER.fullmatch(user)):
            user = found[1] or found[2]
        return {user} - {""}

    def read(self, served: Served) -> None:
        own = {"max_tokens": self.max_tokens, "stop": self.stop_sequences or None}
        served.ask([self.history(served)], self.options(served, **own, **self.chat_options(served)))

    async def answer(self, served: Served) -> Json:
        (reply,) = await served.replies()
        parts: list[Text | Thinking] = [Thinking(reply.thinking), Text(reply.text)]
        content = [_block(part, part.text) for part in parts if part.text]
        content += [_block(call, call.arguments) for call in reply.tool_calls]
        return {**_message(served, reply), "content": content, **_ending(reply)}

    async def frames(self, served: Served) -> Frames:
        index, current = -1, None
        async with aclosing(served.events()) as events:
            async for _, stream, event in events:
                if isinstance(event, ToolCall):
                    continue
                kind = event.id if isinstance(event, ToolCallDelta) else type(event)
                if kind != current:
                    if current is None:
                        message = _message(served, stream.reply)
                        message["usage"]["output_tokens"] = 0
                        yield named_frame("message_start", message=message)
                    else:
                        yield named_frame("content_block_stop", index=index)
                    index, current = index + 1, kind
                    if not isinstance(event, Reply):
                        block = _block(event, {} if isinstance(event, ToolCallDelta) else "")
                        yield named_frame("content_block_start", index=index, content_block=block)
                if isinstance(event, Reply):
                    yield named_frame("message_delta", delta=_ending(event), usage=_usage(event))
                else:
                    yield named_frame("content_block_delta", index=index, delta=_delta(event))
        yield named_frame("message_stop")


def _ending(reply: Reply) -> Json:
    if reply.finish_reason == "stop" and reply.stop is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop}
    return {"stop_reason": _STOP_REASONS[str(reply.finish_reason)], "stop_sequence": None}


def _block(event: Text | Thinking | ToolCall | ToolCallDelta, content: Any) -> Json:
    if isinstance(event, Text):
        return {"type": "text", "text": content}
    if isinstance(event, Thinking):
        return {"type": "thinking", "thinking": content, "signature": ""}
    return {"type": "tool_use", "id": event.id, "name": event.name, "input": content}


def _delta(event: Text | Thinking | ToolCallDelta) -> Json:
    if isinstance(event, Text):
        return {"type": "text_delta", "text": event.text}
    if isinstance(event, Thinking):
        return {"type": "thinking_delta", "thinking": event.text}
    return {"type": "input_json_delta", "partial_json": event.arguments}


def _usage(reply: Reply) -> Json:
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }


def _message(served: Served, reply: Reply) -> Json:
    return {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": served.name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(reply),
    }
