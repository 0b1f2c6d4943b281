"""Families whose calls are JSON: one in each tag, a list after a marker, or a bare object."""

from __future__ import annotations

import hashlib
import json
from typing import Any, ClassVar

from cuca.chat.lark import ANY_TEXT, Lark, either, quoted
from cuca.chat.messages import Message
from cuca.chat.output import ID_LENGTH, Output
from cuca.chat.reader import MalformedError, Reader, Step
from cuca.chat.schema import load_json
from cuca.chat.syntax.base import Syntax
from cuca.chat.tools import Tool, Toolbox


def arguments_grammar(lark: Lark, tool: Tool) -> str:
    schema = tool.parameters
    named, required = schema.get("properties"), schema.get("required", [])
    if named is not None and isinstance(required, list) and all(key in named for key in required):
        schema = {"additionalProperties": False, **schema}
    return lark.json(schema)


def _object_grammar(lark: Lark, tool: Tool, key: str = "arguments", cut: bool = True) -> str:
    """The lexer cannot go back, so the head must be cut as a rival that starts alike is: in
    pieces beside a JSON answer, and whole beside free text."""
    lexemes = ("{", '"name"', ": ", f'"{tool.name}"', ", ", f'"{key}"', ": ")
    head = " ".join(map(quoted, lexemes)) if cut else quoted("".join(lexemes))
    return f'{head} {arguments_grammar(lark, tool)} "}}"'


def _read_object(reader: Reader, output: Output) -> Step[None]:
    """`{"name": ..., "arguments": ...}`, in any order and with any other keys."""
    yield from reader.expect("{")
    named, streamed, held = False, False, "{}"
    while True:
        key = load_json((yield from reader.json()))
        yield from reader.expect(":")
        yield from reader.space()
        if key == "name" and not named:
            output.begin_call(load_json((yield from reader.json())))
            named = True
        elif key in ("arguments", "parameters"):
            if named and (yield from reader.peek("{")):
                yield from reader.json(output.arguments)
                streamed = True
            elif not (yield from reader.accept("null")):
                held = yield from reader.json()
        elif (yield from reader.peek('"', "{", "[")):
            yield from reader.json()
        else:
            yield from reader.through(",", "}")
            reader.unread(reader.taken.pop())
        if (yield from reader.expect(",", "}")) == "}":
            break
    if not named:
        raise MalformedError("it has no name")
    if not streamed:
        if held.startswith('"'):
            held = json.dumps(load_json(load_json(held)), ensure_ascii=False)
        output.arguments(held)
    output.end_call()


class Hermes(Syntax):
    signs = ("<tool_call>",)
    opener, separator, closer = "<tool_call>", "\n", "\n</tool_call>"

    def call(self, lark: Lark, tool: Tool) -> str:
        return f'"\\n" {_object_grammar(lark, tool)}'

    def read_calls(self, reader: Reader, output: Output) -> Step[None]:
        yield from _read_object(reader, output)
        yield from self.read_closer(reader)


class _Listed(Syntax):
    writes_calls: ClassVar[bool] = True  # whether the template shows a message's `tool_calls`

    def history(self, messages: list[Message]) -> list[Message]:
        for message in messages:
            if not self.writes_calls and "tool_calls" in message:
                calls = [call["function"] for call in message.pop("tool_calls")]
                listed = json.dumps(calls, ensure_ascii=False)
                message["content"] += self.opener + listed + self.closer
        return messages

    def after_opener(self, lark: Lark, toolbox: Toolbox) -> str:
        call = lark.rule(either(_object_grammar(lark, tool) for tool in toolbox.allowed))
        more = f'(", " {call})*' if toolbox.several else ""
        return f'"[" {call} {more} "]" {lark.literal(self.closer)}'

    def read_calls(self, reader: Reader, output: Output) -> Step[None]:
        yield from reader.space()
        listed = yield from reader.accept("[")
        yield from _read_object(reader, output)
        while listed and (yield from reader.expect(",", "]")) == ",":
            yield from _read_object(reader, output)
        yield from self.read_closer(reader)


class Granite(_Listed):
    signs = ("<|tool_call|>",)
    opener, writes_calls = "<|tool_call|>", False


class Phi(_Listed):
    """Phi 4 mini, which reads its tools as JSON text in the system message."""

    signs = ("<|tool|>", "<|/tool|>")
    opener, closer, writes_calls = "<|tool_call|>", "<|/tool_call|>", False

    def variables(self, messages: list[Message], tools: list[Any] | None) -> dict[str, Any]:
        if tools:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            functions = [tool["function"] for tool in tools]
            messages[0]["tools"] = json.dumps(functions, ensure_ascii=False)
        return super().variables(messages, tools)


def _with_short_ids(messages: list[Message]) -> list[Message]:
    def short(given: str) -> str:
        fits = len(given) == ID_LENGTH and given.isascii() and given.isalnum()
        return given if fits else hashlib.sha256(given.encode()).hexdigest()[:ID_LENGTH]

    waiting: list[str] = []  # a result without an id answers the next call in order
    for message in messages:
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                call["id"] = short(call["id"])
            waiting = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool":
            in_order = waiting.pop(0) if waiting else ""
            message["tool_call_id"] = short(message.get("tool_call_id", in_order))
    return messages


class Mistral(_Listed):
    signs = ("[TOOL_CALLS]",)
    opener = "[TOOL_CALLS]"

    def history(self, messages: list[Message]) -> list[Message]:
        return _with_short_ids(messages)


class MistralNamed(Syntax):
    """Mistral from 2025 on: `[TOOL_CALLS]name[ARGS]{...}` for each call."""

    signs = ("[TOOL_CALLS]", "[ARGS]")
    opener, markers = "[TOOL_CALLS]", ("[ARGS]", "[CALL_ID]")

    def history(self, messages: list[Message]) -> list[Message]:
        return _with_short_ids(messages)

    def call(self, lark: Lark, tool: Tool) -> str:
        return f"{lark.literal(tool.name + '[ARGS]')} {arguments_grammar(lark, tool)}"

    def read_calls(self, reader: Reader, output: Output) -> Step[None]:
        head, _ = yield from reader.through("[ARGS]")
        output.begin_call(head.partition("[CALL_ID]")[0].strip())
        yield from reader.json(output.arguments)
        output.end_call()


class Llama(Syntax):
    """A call is a reply that begins with a JSON object of a name and parameters."""

    signs = ("<|start_header_id|>", "ipython")
    opener, end_markers, several_calls = "<|python_tag|>", ("<|eom_id|>",), False

    def calls(self, lark: Lark, toolbox: Toolbox) -> str:
        return either(_object_grammar(lark, tool, "parameters") for tool in toolbox.allowed)

    def text_or_calls(self, lark: Lark, toolbox: Toolbox) -> str:
        head = r'/\s*(<\|python_tag\|>|\{\s*"(name|type)")/'
        text = lark.terminal(f"{ANY_TEXT} & ~({head} {ANY_TEXT})")
        calls = (_object_grammar(lark, tool, "parameters", cut=False) for tool in toolbox.allowed)
        return either([text, *calls])

    def at_call(self, reader: Reader, output: Output) -> Step[bool]:
        reader.taken = []
        found = yield from self._read_head(reader, output.toolbox)
        reader.unread("".join(reader.taken))
        return found

    def _read_head(self, reader: Reader, toolbox: Toolbox) -> Step[bool]:
        try:
            if (yield from reader.expect("{", self.opener)) == self.opener:
                return True
            if (yield from reader.expect('"name"', '"type"')) == '"type"':
                for literal in (":", '"function"', ",", '"name"'):
                    yield from reader.expect(literal)
            yield from reader.expect(":")
            name = yield from reader.json()
            if any(name == f'"{tool.name}"' for tool in toolbox.allowed):
                return True
            yield from reader.expect(",")
            yield from reader.expect('"parameters"', '"arguments"')
        except MalformedError:
            return False
        return True

    def read_text_and_calls(
        self, reader: Reader, output: Output, closers: tuple[str, ...]
    ) -> Step[None]:
        while (yield from self.at_call(reader, output)):
            yield from reader.space()
            reader.taken = []
            yield from reader.accept(self.opener)
            yield from _read_object(reader, output)
            yield from reader.space()
            yield from reader.accept(";", ",")
        yield from super().read_text_and_calls(reader, output, closers)

    def read_calls(self, reader: Reader, output: Output) -> Step[None]:
        yield from _read_object(reader, output)
