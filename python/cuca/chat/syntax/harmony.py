"""gpt-oss: a reply is a row of messages, whose headers name a channel and perhaps a function."""

from __future__ import annotations

import re
from typing import Any

from cuca.chat.lark import Lark, either
from cuca.chat.messages import Message
from cuca.chat.output import Output
from cuca.chat.reader import Reader, Step
from cuca.chat.shape import Shape
from cuca.chat.syntax.base import Syntax
from cuca.chat.syntax.json_calls import arguments_grammar
from cuca.chat.tools import Toolbox

_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]*)")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")


class Harmony(Syntax):
    signs = ("<|channel|>", "<|message|>")
    opener, answer_opening = "<|channel|>", "<|channel|>final<|message|>"
    markers = ("<|start|>", "<|message|>", "<|constrain|>", "<|end|>")
    end_markers, several_calls = ("<|call|>", "<|return|>"), False

    def variables(self, messages: list[Message], tools: list[Any] | None) -> dict[str, Any]:
        for tool in tools or ():
            tool["function"].setdefault("description", "")
        for message in messages:
            if thinking := message.pop("reasoning_content", ""):
                if "tool_calls" in message and message["content"]:  # the template takes only one
                    thinking, message["content"] = f"{thinking}\n{message['content']}", ""
                message["thinking"] = thinking
        return super().variables(messages, tools)

    def calls(self, lark: Lark, toolbox: Toolbox) -> str:
        header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
        return either(
            f"{lark.literal(header.format(tool.name))} {arguments_grammar(lark, tool)}"
            for tool in toolbox.allowed
        )

    def text_or_calls(self, lark: Lark, toolbox: Toolbox) -> str:
        text = f"{lark.literal(self.answer_opening)} {lark.text_without('<|end|>')}"
        return either([text, self.calls(lark, toolbox)]) if toolbox.allowed else text

    def read_reply(self, reader: Reader, output: Output, shape: Shape) -> Step[None]:
        while not (yield from reader.at_end()):
            reader.taken = []
            pieces: list[str] = []
            if (yield from reader.peek("<|start|>", "<|channel|>", " to=", "to=")):
                yield from reader.until(("<|message|>",), pieces.append)
            header = "".join(pieces)
            if recipient := _RECIPIENT.search(header):
                output.begin_call(recipient[1])
                yield from reader.json(output.arguments)
                output.end_call()
                yield from reader.space()
                yield from reader.accept(*_ENDS)
                continue
            output.in_thought = "<|channel|>analysis" in header
            channel = output.thinking if output.in_thought else output.text
            channel.separate()
            exact = shape.options.constrains_answer and not output.in_thought
            if (yield from reader.until(() if exact else _ENDS, channel.write)):
                output.in_thought = False
