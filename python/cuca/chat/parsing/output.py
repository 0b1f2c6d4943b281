"""Turns what a syntax reads into events, and keeps their sum."""

from __future__ import annotations

import secrets
import string
from dataclasses import replace

from cuca.chat.events import ID_LENGTH, Event, Text, Thinking, ToolCall, ToolCallDelta
from cuca.chat.parsing.reader import MalformedError, Reader
from cuca.chat.schema import load_json
from cuca.chat.tools import Tool, Toolbox

# A call's deltas wait until it is whole or its arguments are this long. So a usual call that
# proves broken has sent nothing, and a long one, such as a file being written, shows progress.
HELD_CHARACTERS = 512


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))


class Channel:
    """Text or thinking. White space is held back until it is known not to border on a marker."""

    def __init__(self, kind: type[Text | Thinking], reader: Reader, events: list[Event]) -> None:
        self._kind, self._reader, self._events = kind, reader, events
        self._space: list[tuple[str, int | None]] = []
        self.pieces: list[tuple[str, int | None]] = []
        """Each with its position in the model's output, or None if the model did not write it."""

    def write(self, text: str) -> None:
        """Adds what the reader has just taken."""
        start, body = self._reader.position - len(text), text.rstrip()
        if body:
            self._space.append((body, start))
            self.flush()
        if len(text) > len(body):
            self._space.append((text[len(body) :], start + len(body)))

    def write_now(self, text: str) -> None:
        """As `write`, where no marker can follow."""
        self.write(text)
        self.flush()

    def flush(self) -> None:
        if self._space:
            self.pieces += self._space
            self._events.append(self._kind("".join(text for text, _ in self._space)))
            self._space = []

    def trim(self) -> None:
        self._space = []

    def separate(self) -> None:
        """Sets what follows apart from what came before, if anything did."""
        self._space = [("\n", None)] if self.pieces else []

    def end(self) -> None:
        if self._space and self._space[-1][1] is not None:
            self.flush()

    def __str__(self) -> str:
        return "".join(text for text, _ in self.pieces)


class Output:
    def __init__(self, reader: Reader, toolbox: Toolbox, lenient: bool = False) -> None:
        self.toolbox, self.lenient = toolbox, lenient
        self.events: list[Event] = []
        self.text = Channel(Text, reader, self.events)
        self.thinking = Channel(Thinking, reader, self.events)
        self.calls: list[ToolCall] = []
        self.in_thought = False
        self.call_start = 0  # the position of the call that is being read
        self.exact = False  # whether a grammar has made that call
        self.streaming = False  # whether deltas of it have gone out
        self._arguments: list[str] = []
        self._length = 0
        self._head = ToolCallDelta(0, "", "", "")

    def begin_call(self, name: str) -> Tool:
        tool = self.toolbox.by_name.get(name)
        if tool is None and self.lenient and name:
            tool = Tool({"function": {"name": name}}, {"type": "object"})
        if tool is None:
            raise MalformedError(f"no tool is named {name!r}")
        if self.calls and not self.toolbox.several:
            raise MalformedError("only one call is allowed")
        if tool.strict and not self.exact:
            raise MalformedError("the call of a strict tool was written outside its grammar")
        self._arguments, self._length = [], 0
        self._head = ToolCallDelta(len(self.calls), _new_id(), tool.name, "")
        return tool

    def arguments(self, text: str) -> None:
        self._arguments.append(text)
        self._length += len(text)
        if not self.streaming:
            if self._length > HELD_CHARACTERS:
                self._release()
        elif self.events and isinstance(last := self.events[-1], ToolCallDelta):
            self.events[-1] = replace(last, arguments=last.arguments + text)
        elif text:
            self.events.append(replace(self._head, arguments=text))

    def end_call(self) -> None:
        arguments = load_json("".join(self._arguments))
        if not self.streaming:
            self._release()
        self.streaming = False
        self.calls.append(ToolCall(self._head.id, self._head.name, arguments, self._head.index))
        self.events.append(self.calls[-1])
        self.text.separate()

    def _release(self) -> None:
        self.streaming = True
        self.events += [self._head, replace(self._head, arguments="".join(self._arguments))]
