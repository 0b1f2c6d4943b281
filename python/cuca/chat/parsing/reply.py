"""Reads a reply of thinking, text and calls, and tells a call from a marker that is only quoted."""

from __future__ import annotations

from cuca.chat.parsing.calls import CallReader
from cuca.chat.parsing.output import Channel, Output
from cuca.chat.parsing.reader import Reader, Step
from cuca.chat.shape import Shape
from cuca.chat.syntax.frame import Literals, pieces
from cuca.chat.syntax.layouts import Thought

_QUOTING = ("`", "'", '"', "“", "‘", "«")
_PROSE = (*_QUOTING, " ", "”", "’", "»", ".", ",", ";", ":", ")", "*", "?", "!")


class Prose:
    """Passes text on to a channel, and knows whether it ends within Markdown's code."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._fenced = False
        self._head = ""  # of the line, after its indentation
        self._ticks = 0  # runs of backticks in the line
        self.last = "\n"

    def write(self, text: str) -> None:
        self._channel.write(text)
        for number, line in enumerate(text.split("\n")):
            if number:
                self._fenced ^= self._head == "```" and self._ticks == 1
                self._head, self._ticks, self.last = "", 0, "\n"
            self._head = (self._head + line).lstrip()[:3]
            if "`" in line:
                pairs = zip(self.last + line, line, strict=False)
                self._ticks += sum(before != "`" == tick for before, tick in pairs)
            self.last = line[-1:] or self.last

    @property
    def at_line_start(self) -> bool:
        return not self._head

    @property
    def quoting(self) -> bool:
        return self._fenced or self._ticks % 2 == 1 or self.last in _QUOTING[1:]


class ReplyReader:
    def __init__(self, reader: Reader, output: Output, shape: Shape) -> None:
        self._reader, self._output, self._shape = reader, output, shape
        self._frame = frame = shape.syntax.frame if shape.toolbox.allowed else None
        self._calls = CallReader(reader, output, frame) if frame else None
        self._answer_start = 0
        self._failures = 0
        self._tried = 0  # the end of the last calls that proved not to end the reply

    def read(self) -> Step[None]:
        reader, output, shape = self._reader, self._output, self._shape
        syntax, thought, exact = shape.syntax, shape.thought, shape.options.constrains_answer
        closers: Literals = (syntax.answer_closing,)
        if thought and (yield from self._thinking(thought)):
            if exact:
                yield from reader.accept(thought.gap)
            else:
                yield from reader.skip(thought.gap.strip(), thought.closer)
                closers += (thought.gap.strip(),)
        if (tags := thought and not exact and thought.answer_tags) and (
            yield from reader.accept(tags[0])
        ):
            closers += (tags[1],)
            yield from reader.space()
        if syntax.answer_opening:
            yield from reader.accept(syntax.answer_opening)
        self._answer_start = reader.position
        if exact:
            if self._calls and (yield from self._is_exact()) and (yield from self._is_named()):
                yield from self._read_calls()
            yield from read_exact_answer(reader, output.text, syntax.answer_closing)
        elif not self._calls and not any(closers):
            yield from reader.until((), output.text.write_now)
        else:
            while (yield from self._scan(output.text, closers)):
                output.text.separate()

    def _thinking(self, thought: Thought) -> Step[bool]:
        reader, output = self._reader, self._output
        openers = (thought.opener.rstrip(), thought.first_tag)
        yield from reader.space()
        if not (yield from reader.accept(*openers)) and not self._shape.starts_in_thought:
            reader.seek(0)
            return False
        output.in_thought = True
        yield from reader.skip(*openers)
        if (yield from self._scan(output.thinking, (thought.closer,))):
            output.in_thought = False
        return True

    def _scan(self, channel: Channel, closers: Literals) -> Step[bool]:
        """Gives `channel` the text up to one of `closers`, and reads any calls in it."""
        reader, calls, prose = self._reader, self._calls, Prose(channel)
        if self._output.in_thought and self._shape.constrains:
            calls = None  # the grammar lets a call come only after the thought
        stops = (*closers, "\n", *calls.triggers) if calls else closers
        while True:
            trigger = None
            if calls and prose.last == "\n":
                prose.write((yield from reader.space()))
                trigger = yield from reader.peek(*calls.line_triggers, *closers)
            stop = trigger or (yield from reader.until(stops, prose.write))
            if stop is None:
                return False
            if stop in closers:
                reader.take(len(stop))
                in_ticks = prose.last == "`" and prose.quoting and not self._shape.constrains
                if not in_ticks or (yield from reader.next()) != "`":
                    return True
                prose.write(stop)
            elif stop != "\n" and (yield from self._begins_call(stop, prose, closers)):
                yield from self._read_calls()
                if self._output.in_thought:
                    yield from reader.skip(*closers)
                    return True
                prose = Prose(channel)
            else:
                prose.write(reader.take(1))

    def _begins_call(self, trigger: str, prose: Prose, closers: Literals) -> Step[bool]:
        reader, frame, calls = self._reader, self._frame, self._calls
        assert frame is not None and calls is not None
        opens = trigger in (frame.opener, "<|python_tag|>")
        following = yield from reader.ahead(self._after(trigger))
        if opens and (yield from self._is_exact()):
            return following != "`"
        name = yield from calls.next_name()
        known = name in self._output.toolbox.by_name
        is_tag = trigger[0] == "<" or (len(trigger) > 1 and trigger.isupper())
        bare = not frame.opener and not self._output.text.pieces
        if self._output.in_thought or prose.quoting or not (is_tag or opens or bare):
            # Here a call may be a draft or an example. It is meant only if it ends the reply.
            meant = known or (name and opens and not prose.quoting)
            return bool(meant) and bool((yield from reader.ahead(self._ends_reply(closers))))
        if not opens:
            return known or bool(name and prose.at_line_start)
        if known or (name == "" and following == "{"):
            return True
        return following not in (*_PROSE, "/") and (bool(name) or prose.last != " ")

    def _after(self, trigger: str) -> Step[str]:
        """The character after a trigger. `{` if JSON follows, and `/` if a closing tag does."""
        reader, frame = self._reader, self._frame
        assert frame is not None
        reader.take(len(trigger))
        following = yield from reader.next()
        if (yield from reader.peek(*frame.closers)):
            return "/"
        yield from reader.skip("[")
        return "{" if (yield from reader.next()) == "{" else following

    def _is_named(self) -> Step[bool]:
        """Whether a bare object is a call, and not the JSON answer that was asked for."""
        assert self._frame is not None and self._calls is not None
        return bool(self._frame.opener or (yield from self._calls.next_name()))

    def _is_exact(self) -> Step[bool]:
        """Whether what comes next is where the grammar takes hold of a call."""
        reader, frame = self._reader, self._frame
        assert frame is not None
        if not self._shape.constrains:
            return False
        if frame.opener:
            return (yield from reader.peek(frame.opener)) is not None
        start = "".join(pieces(frame.start)[:4])
        return reader.position == self._answer_start and bool((yield from reader.peek(start)))

    def _read_calls(self) -> Step[None]:
        assert self._calls is not None
        self._output.exact = yield from self._is_exact()
        yield from _read_row(self._reader, self._output, self._calls)

    def _ends_reply(self, closers: Literals) -> Step[bool]:
        reader, frame = self._reader, self._frame
        assert frame is not None
        if reader.position < self._tried:
            return False
        scratch = Output(reader, self._output.toolbox, lenient=True)
        try:
            yield from _read_row(reader, scratch, CallReader(reader, scratch, frame))
        except ValueError:
            # A real call may lie within what a broken one took in, but each try can be long.
            self._failures += 1
            self._tried = scratch.call_start if self._failures < 8 else reader.position
            return False
        self._tried = reader.position
        yield from reader.skip(*closers)
        return not (yield from reader.next()) and not reader.cut


def _read_row(reader: Reader, output: Output, calls: CallReader) -> Step[None]:
    """A call, and those that follow it with no text between."""
    while True:
        output.call_start = reader.position
        yield from calls.read()
        if not (yield from calls.next_name()):
            return


def read_exact_answer(reader: Reader, channel: Channel, closing: str) -> Step[None]:
    """An answer that a grammar has made, in which any marker is text."""
    while (yield from reader.until((closing,), channel.write_now)):
        reader.take(len(closing))
        if (yield from reader.next()):
            channel.write_now(closing)
