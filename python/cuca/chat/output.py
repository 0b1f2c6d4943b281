"""Turns what a syntax reads into events, and keeps their sum."""

from __future__ import annotations

import secrets
import string
from dataclasses import replace

from cuca.chat.events import Event, Text, Thinking, ToolCall, ToolCallDelta
from cuca.chat.reader import MalformedError
from cuca.chat.schema import load_json
from cuca.chat.tools import Tool, Toolbox

ID_LENGTH = 9  # letters and digits: the one form that every template takes


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))


class Channel:
    """Text or thinking. White space is held back until it is known not to border on a marker."""

    def __init__(self, kind: type[Text | Thinking], events: list[Event]) -> None:
        self._kind, self._events = kind, events
        self._pieces: list[str] = []
        self._space = ""

    def write(self, text: str) -> None:
        body = text.rstrip()
        if body:
            self._space += body
            self.flush()
        self._space += text[len(body) :]

    def flush(self) -> None:
        if self._space:
            self._pieces.append(self._space)
            self._events.append(self._kind(self._space))
            self._space = ""

    def trim(self) -> None:
        self._space = ""

    def separate(self) -> None:
        """Sets what follows apart from what came before, if anything did."""
        self._space = "\n" if self._pieces else ""

    def __str__(self) -> str:
        return "".join(self._pieces)


class Output:
    def __init__(self, toolbox: Toolbox, lenient: bool) -> None:
        self.toolbox, self.lenient = toolbox, lenient
        self.events: list[Event] = []
        self.text = Channel(Text, self.events)
        self.thinking = Channel(Thinking, self.events)
        self.calls: list[ToolCall] = []
        self.in_thought = False
        self._arguments: list[str] = []
        self._head = ToolCallDelta(0, "", "", "")

    def begin_call(self, name: object) -> Tool:
        tool = next((tool for tool in self.toolbox.allowed if tool.name == name), None)
        if tool is None and self.lenient and isinstance(name, str) and name:
            tool = Tool({"function": {"name": name}})
        if tool is None:
            raise MalformedError(f"no tool is named {name!r}")
        if self.calls and not self.toolbox.several:
            raise MalformedError("only one call is allowed")
        self._arguments = []
        self._head = ToolCallDelta(len(self.calls), _new_id(), tool.name, "")
        self.events.append(self._head)
        return tool

    def arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self.events.append(replace(self._head, arguments=text))

    def end_call(self) -> None:
        arguments = load_json("".join(self._arguments))
        if not isinstance(arguments, dict):
            raise MalformedError("the arguments are not an object")
        self.calls.append(ToolCall(self._head.id, self._head.name, arguments, self._head.index))
        self.events.append(self.calls[-1])
