"""Reads one call in any frame.

The frame's tags and punctuation carry no meaning once the name and the arguments are plain, so
they are passed over wherever they stand: that is what makes a missing, doubled or misplaced one
harmless.
"""

from __future__ import annotations

import re
from functools import cached_property

from cuca.chat.parsing.literals import LiteralReader, Trust, read_literal
from cuca.chat.parsing.output import Output
from cuca.chat.parsing.parameters import ParameterReader
from cuca.chat.parsing.reader import MalformedError, Reader, Sink, Step
from cuca.chat.parsing.strings import END, QUOTES, spelled
from cuca.chat.schema import load_json
from cuca.chat.syntax.frame import (
    ID,
    INDEX,
    Frame,
    Literals,
    Notation,
    Parameters,
    pieces,
    spellings,
    tags,
)
from cuca.chat.tools import Tool
from cuca.chat.variants import Expected

_NAME = re.compile(r"[\w.:/：-]*")
_BRACES, _COMMAS = spelled("{"), spelled(",")
_LEADING = (*spelled(*"[:"), ">", "＞", "```json", "```xml", "```")
_TRAILING = (*spelled(*"}]),"), ">", "＞")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_OTHER_KEYS = ("id", "type", "function", "tool_call_id")


class CallReader:
    def __init__(self, reader: Reader, output: Output, frame: Frame) -> None:
        self._reader, self._output, self._frame = reader, output, frame
        self._closers = frame.closer_spellings
        self._tags = (*spellings(frame.openers), *self._closers, "<|python_tag|>")
        self._quote = frame.arguments.quote if isinstance(frame.arguments, Notation) else ""
        name, arguments = frame.keys
        self._name_keys, self._argument_keys = ("name", name), (*_ARGUMENT_KEYS, arguments)
        self._keys = (*self._name_keys, *self._argument_keys, *_OTHER_KEYS)
        self._name_is_key = frame.in_object and not name

    @cached_property
    def triggers(self) -> Literals:
        """What may begin a call anywhere in a text."""
        openers = self._frame.openers
        return (*openers, *(tag[:-1] for tag in openers if len(tag) > 6), "<|python_tag|>")

    @cached_property
    def line_triggers(self) -> Literals:
        """What may begin one at the start of a line, when its first tag is damaged or missing."""
        frame = self._frame
        names = () if frame.in_object else self._output.toolbox.by_name
        prefixes = {"", self._prefix}
        named = (prefix + name for name in names for prefix in prefixes)
        return (*self._tags, *_BRACES, "[", '"name"', *named)

    @cached_property
    def _prefix(self) -> str:
        """A word that is written before the name, such as `call:`."""
        last = pieces(self._frame.start)[-1:]
        return last[0] if last and _NAME.fullmatch(last[0]) else ""

    def next_name(self) -> Step[str | None]:
        """The name of the call that begins here. Empty for an object whose name is not plain."""

        def read() -> Step[str | None]:
            if (yield from self._lead()):
                return (yield from self._name_in_object())
            return (yield from self._name())

        return (yield from self._reader.ahead(read()))

    def read(self, name: str | None = None) -> Step[None]:
        """A call with the tags around it, or only the arguments of one whose `name` has come."""
        reader, output = self._reader, self._output
        start = reader.position

        def attempt(trust: Trust) -> Step[bool]:
            """Gives whether the brackets matched."""
            reader.seek(start)
            literal = self._literal(output.arguments, trust)
            yield from self._read(literal, name)
            yield from self._trail(literal)
            return not literal.unbalanced

        def works(trust: Trust) -> Step[bool]:
            try:
                yield from attempt(trust)
            except MalformedError:
                if output.streaming:  # what has gone out cannot be read anew
                    raise
                return False
            return True

        try:
            balanced = yield from attempt(Trust.TEXT)
        except MalformedError:
            if output.streaming:
                raise
            if not (yield from works(Trust.SCHEMA)):
                yield from attempt(Trust.NO_QUOTES)
        else:
            if not (balanced or output.streaming or (yield from works(Trust.SCHEMA))):
                yield from attempt(Trust.TEXT)
        output.end_call()
        yield from reader.attempt(self._only_tags())

    def _literal(self, emit: Sink = len, trust: Trust = Trust.TEXT) -> LiteralReader:
        around = (*self._frame.openers, *self._closers)
        return LiteralReader(self._reader, emit, around, self._quote, trust)

    def _read(self, literal: LiteralReader, name: str | None) -> Step[None]:
        reader, output, frame = self._reader, self._output, self._frame
        if name is None and (yield from self._lead()):
            yield from self._object(literal)
            return
        if name is None and (name := (yield from self._name())) is None:
            raise MalformedError("it has no name")
        expected = output.begin_call(name).expected
        if isinstance(frame.arguments, Parameters) and (yield from literal.mark()) != "{":
            yield from ParameterReader(reader, output, frame, expected, self._calls_end).read()
        else:
            yield from literal.arguments(expected)

    def _lead(self) -> Step[bool]:
        """Passes over what stands before a name. Gives whether that is in an object."""
        reader = self._reader
        marks = yield from reader.skip(*self._tags, *_LEADING, *_BRACES)
        if any(mark in _BRACES for mark in marks):
            return True
        return self._frame.in_object and not (yield from reader.ahead(self._known_name()))

    def _known_name(self) -> Step[bool]:
        name = yield from self._reader.run(_NAME)
        return name in self._output.toolbox.by_name and name not in self._keys

    def _name(self) -> Step[str | None]:
        """A name that stands by itself, if arguments or tags follow it."""
        reader, frame = self._reader, self._frame
        yield from reader.skip(*QUOTES)
        word = yield from reader.run(_NAME)
        if self._has_word_first and (yield from reader.skip(*frame.openers)):
            word = yield from reader.run(_NAME)
        elif self._prefix and word.rstrip(":：") == self._prefix[:-1]:
            yield from reader.space()
            word = yield from reader.run(_NAME)
        name = self._resolved(word)
        middle = spellings(piece for piece in pieces(frame.middle) if not piece.isspace())
        passed = yield from reader.skip(*middle, *QUOTES[2:], "＞")
        if passed and (ID in frame.middle or INDEX in frame.middle):
            yield from reader.attempt(self._id(middle))
        follows = (*spelled(*"{("), *self._closers)
        if isinstance(frame.arguments, Parameters):
            follows += spellings([frame.arguments.before.strip()])
        arguments = passed or (yield from reader.peek(*follows))
        known = name in self._output.toolbox.by_name and frame.middle.strip() == ">"
        return name if _is_name(name) and (arguments or known) else None

    @cached_property
    def _has_word_first(self) -> bool:
        """Whether an id or a fixed word stands between the tags before the name."""
        between = pieces(self._frame.start)[1:-1]
        return any(piece == ID or piece.isalpha() for piece in between)

    def _id(self, middle: Literals) -> Step[bool]:
        word = yield from self._reader.run(_NAME)
        passed = yield from self._reader.skip(*middle)
        return bool(word and (passed or (yield from self._reader.peek(*_BRACES))))

    def _resolved(self, word: str) -> str:
        """Without what a family, or a model's habit, puts around a name."""
        known, name = self._output.toolbox.by_name, word.replace("：", ":")
        if INDEX in self._frame.middle:
            name = re.sub(r":+\d*$", "", name)
        if self._prefix:
            name = name.removeprefix(self._prefix)
        for prefix in ("", ":", "functions.", self._prefix, self._prefix[:-1]):
            if name.removeprefix(prefix) in known:
                return name.removeprefix(prefix)
        return name

    def _name_in_object(self) -> Step[str]:
        reader, literal = self._reader, self._literal()

        def read() -> Step[str | None]:
            key = yield from literal.key(self._keys)
            if self._name_is_key:
                return key if (yield from literal.mark()) == "{" else None
            while key in _OTHER_KEYS:
                if not (yield from reader.skip(*_BRACES)):
                    yield from self._quoted_name()
                yield from reader.skip(*_COMMAS)
                key = yield from literal.key(self._keys)
            if key not in self._name_keys:
                return None
            name = yield from self._quoted_name()
            if not self._frame.opener and name in self._output.toolbox.by_name:
                return name
            yield from reader.skip(*_COMMAS)
            return name if (yield from literal.key(self._keys)) in self._argument_keys else None

        return (yield from reader.ahead(read())) or ""

    def _quoted_name(self) -> Step[str]:
        reader = self._reader
        yield from reader.skip(*QUOTES)
        name = self._resolved((yield from reader.run(_NAME)))
        if not _is_name(name):
            raise MalformedError("it has no name")
        for _ in range(2):  # its closing quote may be missing, or doubled
            if not (yield from self._literal().next_key()):
                yield from reader.accept(*QUOTES)
        return name

    def _object(self, literal: LiteralReader) -> Step[None]:
        """`{"name": ..., "arguments": ...}`, in any order and with any other keys."""
        reader, output = self._reader, self._output
        tool: Tool | None = None
        early: int | None = None  # the position of arguments that came before the name
        done = False  # with the arguments
        while True:
            yield from reader.skip(*_COMMAS)
            mark = yield from literal.mark()
            if mark == "}":
                reader.take(1)
                wanted = self._name_keys if tool is None else () if done else self._argument_keys
                if (yield from literal.next_key(_TRAILING)) in wanted:
                    continue
                break
            if mark == END and not done and reader.exhausted:
                raise MalformedError("it is not closed")
            if mark or (tool and done and (yield from literal.next_key()) in self._name_keys):
                literal.unbalanced = True
                break
            start = reader.position
            key = yield from literal.key((*self._keys, *(tool.expected.names if tool else ())))
            if tool is None and self._name_is_key:
                tool = output.begin_call(self._resolved(key))
                done = yield from self._arguments(literal, tool)
            elif tool is None and key in self._name_keys:
                tool = output.begin_call((yield from self._quoted_name()))
                if early is not None:
                    end = reader.position
                    reader.seek(early)
                    done = yield from self._arguments(literal, tool)
                    reader.seek(end)
            elif tool and not done and key in self._argument_keys:
                done = yield from self._arguments(literal, tool)
            elif tool and not done and key in tool.expected.names:  # with no object around them
                reader.seek(start)
                yield from literal.arguments(tool.expected, self._keys)
                return
            elif (
                tool and not done and key not in _OTHER_KEYS and (yield from literal.mark()) == "{"
            ):
                done = yield from self._arguments(literal, tool)  # under another name
            elif key != "function" or not (yield from reader.skip(*_BRACES)):
                early = reader.position if key in self._argument_keys else early
                yield from self._literal().value(Expected.of({}), "{")
        if tool is None:
            raise MalformedError("it has no name")
        if not done:
            if mark != "}" and mark != END:
                raise MalformedError("expected the arguments")
            output.arguments("{}")

    def _arguments(self, literal: LiteralReader, tool: Tool) -> Step[bool]:
        reader = self._reader
        yield from reader.space()
        if (yield from reader.accept("null", "None", '""', "[]")):
            self._output.arguments("{}")
        elif (yield from reader.peek('"{', "'{")):  # JSON in a string, as the API has them
            parts: list[str] = []
            yield from self._literal(parts.append).value(Expected.of({}), "{")
            self._output.arguments(read_literal(load_json("".join(parts)), tool.expected, True))
        else:
            yield from literal.arguments(tool.expected, self._keys)
        return True

    def _trail(self, literal: LiteralReader) -> Step[None]:
        """Passes over what closes a call. More of its arguments must not follow."""
        reader, start = self._reader, self._reader.position
        marks = yield from reader.skip(*self._closers, *_TRAILING)
        if (yield from reader.attempt(self._fence_and_closer())):
            return
        usual = (self._frame.end + (self._frame.between or "")).count("]")
        literal.unbalanced |= "}" in marks or marks.count("]") > usual
        if any(mark in self._closers for mark in marks) or (yield from literal.mark()) == END:
            return
        if (yield from self.next_name()):
            return
        end = reader.position
        reader.seek(start)
        passed = reader.take(end - start)
        if "," in marks or not ((yield from reader.next()).isalpha() or "\n" in passed):
            raise MalformedError("something follows its arguments")

    def _fence_and_closer(self) -> Step[bool]:
        """Of a call that stands in Markdown's code within its tags."""
        reader = self._reader
        return bool((yield from reader.accept("```")) and (yield from reader.skip(*self._closers)))

    def _only_tags(self) -> Step[bool]:
        yield from self._reader.skip(*self._tags, *_TRAILING, *tags(self._frame.middle))
        return not (yield from self._reader.next())

    def _calls_end(self) -> Step[bool]:
        """Whether only tags stand before the next call or the reply's own end."""
        reader = self._reader
        closed = yield from reader.skip(*self._closers, ">")
        if (yield from reader.attempt(self._only_tags())):
            return bool(closed) or not reader.cut
        opened = yield from reader.peek(*self._frame.openers)
        return bool(opened) and (yield from self.next_name()) in self._output.toolbox.by_name


def _is_name(word: str) -> bool:
    return word[:1].isalnum() or word[:1] == "_"
