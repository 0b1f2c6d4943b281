"""What the families share: thinking, then text and calls. By itself, a family without tools."""

from __future__ import annotations

from typing import Any, ClassVar

from cuca.chat.lark import ANY_TEXT, Lark, either
from cuca.chat.messages import Message, one_call_each
from cuca.chat.output import Output
from cuca.chat.reader import Reader, Step
from cuca.chat.shape import Shape, Thought
from cuca.chat.tools import Tool, Toolbox


class Syntax:
    signs: ClassVar[tuple[str, ...]] = ()  # all of them stand in a template of this family
    opener: ClassVar[str] = ""  # of a call, or of a list of calls
    separator: ClassVar[str] = ""  # between calls
    closer: ClassVar[str] = ""
    markers: ClassVar[tuple[str, ...]] = ()  # other pieces of the syntax that may be tokens
    end_markers: ClassVar[tuple[str, ...]] = ()  # tokens that end a reply
    answer_opening: ClassVar[str] = ""
    several_calls: ClassVar[bool] = True  # whether one turn can hold them

    def history(self, messages: list[Message]) -> list[Message]:
        """Messages in the form that the template wants. They may be changed in place."""
        return messages if self.several_calls else one_call_each(messages)

    def variables(self, messages: list[Message], tools: list[Any] | None) -> dict[str, Any]:
        return {"messages": self.history(messages), "tools": tools}

    def call(self, lark: Lark, tool: Tool) -> str:
        """The grammar of one call, without the opener and the closer."""
        raise NotImplementedError

    def read_calls(self, reader: Reader, output: Output) -> Step[None]:
        """Reads what follows an opener."""
        raise NotImplementedError

    def after_opener(self, lark: Lark, toolbox: Toolbox) -> str:
        call = lark.rule(either(self.call(lark, tool) for tool in toolbox.allowed))
        closed = f"{call} {lark.literal(self.closer)}"
        more = f"({lark.literal(self.separator + self.opener)} {closed})*"
        return f"{closed} {more}" if toolbox.several and self.several_calls else closed

    def calls(self, lark: Lark, toolbox: Toolbox) -> str:
        return f"{lark.literal(self.opener)} {self.after_opener(lark, toolbox)}"

    def text_or_calls(self, lark: Lark, toolbox: Toolbox) -> str:
        """The grammar of free text, then any allowed calls."""
        if not toolbox.allowed:
            return lark.text_without(self.opener)
        calls = self.after_opener(lark, toolbox)
        if self.opener in lark.markers:
            return f"{lark.text_without(self.opener)} ({lark.literal(self.opener)} {calls})?"
        return either([ANY_TEXT, f"{lark.text_through(self.opener)} {calls}"])

    def read_reply(self, reader: Reader, output: Output, shape: Shape) -> Step[None]:
        closers: tuple[str, ...] = ()
        thought, exact = shape.thought, shape.options.constrains_answer
        if thought and (yield from self._read_thought(reader, output, shape, thought)):
            yield from (reader.accept(thought.gap) if exact else reader.space())
            tags = thought.answer_tags
            if tags and not exact and (yield from reader.accept(tags[0])):
                yield from reader.space()
                closers = (tags[1],)
        if not shape.toolbox.allowed or (exact and not (yield from self.at_call(reader, output))):
            while (yield from reader.until(closers, output.text.write)):
                output.text.trim()
        else:
            yield from self.read_text_and_calls(reader, output, closers)

    def at_call(self, reader: Reader, output: Output) -> Step[bool]:
        return (yield from reader.peek(self.opener)) is not None

    def read_text_and_calls(
        self, reader: Reader, output: Output, closers: tuple[str, ...]
    ) -> Step[None]:
        while marker := (yield from reader.until((self.opener, *closers), output.text.write)):
            if marker == self.opener:
                reader.taken = [marker]
                yield from self.read_calls(reader, output)
                yield from reader.space()
            output.text.trim()
            if not (yield from reader.at_end()):
                output.text.separate()

    @staticmethod
    def _read_thought(reader: Reader, output: Output, shape: Shape, thought: Thought) -> Step[bool]:
        space = yield from reader.space()
        if not (yield from reader.accept(thought.opener.rstrip())) and not shape.starts_in_thought:
            reader.unread(space)
            return False
        output.in_thought = True
        yield from reader.space()
        if (yield from reader.until((thought.closer,), output.thinking.write)):
            output.in_thought = False
        return True

    def read_closer(self, reader: Reader) -> Step[None]:
        """A call that is whole may lack its closer at the very end of a reply."""
        yield from reader.space()
        if self.closer and not (yield from reader.at_end()):
            yield from reader.expect(self.closer.strip())
