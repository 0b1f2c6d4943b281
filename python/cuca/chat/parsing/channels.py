"""Reads a reply that is a row of messages, each with a header that says what it holds."""

from __future__ import annotations

import re
from dataclasses import replace

from cuca.chat.parsing.calls import CallReader
from cuca.chat.parsing.output import Output
from cuca.chat.parsing.reader import Reader, Step
from cuca.chat.parsing.reply import read_exact_answer
from cuca.chat.shape import Shape
from cuca.chat.syntax.frame import spellings
from cuca.chat.syntax.layouts import Channels

_WORD = re.compile(r"[\w.:/=＝-]*")
_RECIPIENT = re.compile(r"(?:to[=＝]+|(?=functions\.))(?:functions\.+)*(.*)")
_HEADER_WORDS = ("assistant", "analysis", "commentary", "final", "json", "code")
_NO_TOOLS = ("self", "user", "assistant")  # as recipients
_MAX_HEADER = 16  # tags and words


class ChannelReader:
    def __init__(self, reader: Reader, output: Output, shape: Shape, syntax: Channels) -> None:
        self._reader, self._output, self._shape, self._syntax = reader, output, shape, syntax
        frame = syntax.frame
        assert frame is not None
        self._openers = frame.openers if frame.start else None  # None if the header has the name
        # To a call's reader, the tags that end its message close the call.
        end = frame.end + "".join((*syntax.message_ends, syntax.header_tags[0]))
        self._calls = CallReader(reader, output, replace(frame, end=end, between=None))
        self._last_tags = (*syntax.body_tags, *spellings(syntax.body_tags[:1]))
        self._tags = (*self._last_tags, *spellings(syntax.header_tags))

    def read(self) -> Step[None]:
        reader, output, shape, syntax = self._reader, self._output, self._shape, self._syntax
        answered = False
        while (yield from reader.next()):
            output.call_start = reader.position
            header = (yield from reader.attempt(self._header())) or []
            recipients = (found[1] for word in header if (found := _RECIPIENT.fullmatch(word)))
            name = next((name for name in recipients if name not in _NO_TOOLS), None)
            if name is not None or any(sign in header for sign in syntax.call_signs):
                output.in_thought, output.exact = False, shape.constrains and not answered
                yield from self._calls.read(name if self._openers is None else None)
                while self._openers and (yield from reader.peek(*self._openers)):
                    output.call_start = reader.position
                    yield from self._calls.read()
                continue
            output.in_thought = any(sign in header for sign in syntax.thinking_signs)
            answered |= not output.in_thought
            if shape.options.constrains_answer and not output.in_thought:
                yield from read_exact_answer(reader, output.text, syntax.answer_closing)
            else:
                yield from self._body(bool(header))

    def _header(self) -> Step[list[str] | None]:
        """Its tags and words. Without its last tag, it ends at the last of them that is known."""
        reader, syntax = self._reader, self._syntax
        found: list[str] = []
        known, end = 0, reader.position
        while len(found) < _MAX_HEADER:
            yield from reader.skip(*syntax.message_ends, ">")
            if tag := (yield from reader.accept(*self._tags)):
                found.append(tag)
                if tag in self._last_tags:
                    yield from reader.accept(tag)
                    return found
                known, end = len(found), reader.position
                continue
            may_be_word = found or syntax.call_signs  # Inkling's begins with the tool's name
            if not (may_be_word or (yield from reader.peek("to=", "to＝", *_HEADER_WORDS))):
                break
            if not (word := (yield from reader.run(_WORD))):
                break
            found.append(word)
            if known == len(found) - 1 and (word in _HEADER_WORDS or _RECIPIENT.fullmatch(word)):
                known, end = len(found), reader.position
        if not any(word in self._tags or "functions." in word for word in found[:known]):
            return None
        reader.seek(end)
        return found[:known]

    def _body(self, headed: bool) -> Step[None]:
        reader, output, syntax = self._reader, self._output, self._syntax
        channel = output.thinking if output.in_thought else output.text
        channel.separate()
        # A header may come with no end before it, except in a thought that a grammar left free.
        free = output.in_thought and self._shape.constrains
        stops = syntax.message_ends[:1] if free else (*syntax.message_ends, *syntax.header_tags)
        start = reader.position
        while stop := (yield from reader.until(stops, channel.write)):
            end = reader.position
            reader.take(len(stop))
            stuck = end == start and not headed and stop in syntax.header_tags
            if stuck or (not free and (yield from reader.next()) == "`"):
                channel.write(stop)
                continue
            if stop in syntax.header_tags:
                reader.seek(end)
            output.in_thought = False
            return
