"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

from __future__ import annotations

import asyncio
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from cuca import Reply, Text, Thinking, ToolCall, ToolCallDelta
from cuca.chat import Message
from cuca.protocols.common import (
    Body,
    Call,
    Frames,
    Generation,
    Json,
    Request,
    Served,
    named_frame,
    new_id,
)
from cuca.protocols.errors import ApiError

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class TextBlock(Body):
    hints = ("cache_control", "citations", "parsed_output")
    type: Literal["text"]
    text: str


class ThinkingBlock(Body):
    hints = ("cache_control", "signature", "data")
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Body):
    hints = ("cache_control", "caller")
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Body):
    hints = ("cache_control",)
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[TextBlock, Field(discriminator="type")]] = ""
    is_error: bool = False


Block = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[Annotated[Block, Field(discriminator="type")]]


class Tool(Body):
    hints = ("cache_control", "eager_input_streaming", "defer_loading")
    only: ClassVar = {"type": ("custom",), "allowed_callers": (["direct"],)}
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] | None = None
    strict: bool | None = None

    def definition(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return {
            "name": self.name,
            "description": self.description,
            "parameters": {**self.input_schema, **examples},
            "strict": self.strict,
        }


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    hints = ("display",)
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class ContextEdit(Body):
    """The template decides which thinking stays, so this edit is no more than a hint."""

    hints = ("keep",)
    type: str = Field(pattern="^clear_thinking")


class ContextManagement(Body):
    edits: list[ContextEdit] | None = None


def _text(content: str | list[Any]) -> str:
    if isinstance(content, str):
        return content
    return "\n\n".join(block.text for block in content if isinstance(block, TextBlock))


class _Conversation(Request):
    hints: ClassVar[tuple[str, ...]] = (
        "model",
        "metadata",
        "service_tier",
        "cache_control",
        "inference_geo",
        "speed",
    )

    messages: list[Turn] = Field(min_length=1)
    system: str | list[TextBlock] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None
    chat_template_kwargs: Json | None = None

    def history(self) -> list[Message]:
        turns: list[tuple[str, list[Any]]] = []  # neighbours of one role are one turn
        for turn in self.messages:
            content = turn.content
            blocks = [TextBlock(type="text", text=content)] if isinstance(content, str) else content
            if turns and turns[-1][0] == turn.role:
                turns[-1][1].extend(blocks)
            else:
                turns.append((turn.role, list(blocks)))
        history = [{"role": "system", "content": _text(self.system)}] if self.system else []
        return history + [message for turn in turns for message in _messages(*turn)]

    def chat_options(self, served: Served) -> Json:
        config = self.output_config or OutputConfig()
        options: Json = {
            "tools": [tool.definition() for tool in self.tools or ()] or None,
            "template_args": self.chat_template_kwargs,
            "continue_final_message": self.messages[-1].role == "assistant" or None,
        }
        if answer := config.format or self.output_format:
            options["schema"] = answer.schema_
        if choice := self.tool_choice:
            names = {"any": "required", "tool": {"name": choice.name}}
            options["tool_choice"] = names.get(choice.type, choice.type)
            options["parallel_tool_calls"] = False if choice.disable_parallel_tool_use else None
        # "adaptive" leaves it to the model, and one that cannot think does not.
        if (wanted := self.thinking) and (
            wanted.type != "adaptive" or served.model.capabilities.reasoning
        ):
            on = wanted.type != "disabled"
            options["thinking"] = on and (served.thinking(config.effort) or True)
            options["thinking_budget"] = wanted.budget_tokens
        return {name: value for name, value in options.items() if value is not None}


def _messages(role: str, blocks: list[Any]) -> list[Message]:
    results: list[Message] = []
    message: Message = {"role": role, "content": _text(blocks)}
    for block in blocks:
        if isinstance(block, TextBlock):
            continue
        if role != ("user" if isinstance(block, ToolResultBlock) else "assistant"):
            raise ApiError(f"a `{block.type}` block cannot be in a message of the role `{role}`")
        if isinstance(block, ToolResultBlock):
            content = ("Error: " if block.is_error else "") + _text(block.content)
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        elif isinstance(block, ToolUseBlock):
            function = {"name": block.name, "arguments": block.input}
            message.setdefault("tool_calls", []).append({"id": block.id, "function": function})
        else:
            message["reasoning_content"] = message.get("reasoning_content", "") + block.thinking
    return [*results, message] if message["content"] or not results else results


class TokenCount(_Conversation):
    hints = (*_Conversation.hints, "max_tokens")

    async def answer(self, served: Served) -> Json:
        options = served.defaults | self.chat_options(served)
        count = partial(served.model.chat_tokens, self.history(), **options)
        return {"input_tokens": len(await asyncio.to_thread(count))}


class Messages(_Conversation, Generation):
    max_tokens: int
    stop_sequences: list[str] | None = None

    def _call(self, served: Served) -> Call:
        own = {"max_tokens": self.max_tokens, "stop": self.stop_sequences or None}
        options = self.options(**own, **self.chat_options(served))
        return Call(self.history(), options)

    def _ending(self, served: Served, reply: Reply) -> Json:
        reason = _STOP_REASONS[str(reply.finish_reason)]
        tokenizer = served.model.tokenizer
        if (
            reason == "end_turn"
            and self.stop_sequences
            and reply.tokens[-1] not in tokenizer.end_ids
        ):
            # The text that was cut off begins with the sequence.
            written = tokenizer.decode(reply.tokens, special=False)
            rest = written[max(written.rfind(reply.text), 0) :] if reply.text else written
            if found := [(rest.find(stop), stop) for stop in self.stop_sequences if stop in rest]:
                return {"stop_reason": "stop_sequence", "stop_sequence": min(found)[1]}
        return {"stop_reason": reason, "stop_sequence": None}

    async def answer(self, served: Served) -> Json:
        (reply,) = await served.replies([self._call(served)])
        parts: list[Text | Thinking] = [Thinking(reply.thinking), Text(reply.text)]
        content = [_block(part, part.text) for part in parts if part.text]
        content += [_block(call, call.arguments) for call in reply.tool_calls]
        return {**_message(served, reply), "content": content, **self._ending(served, reply)}

    async def frames(self, served: Served) -> Frames:
        index, current = -1, None
        async with aclosing(served.events([self._call(served)])) as events:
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
                    ending = self._ending(served, event)
                    yield named_frame("message_delta", delta=ending, usage=_usage(event))
                else:
                    yield named_frame("content_block_delta", index=index, delta=_delta(event))
        yield named_frame("message_stop")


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
