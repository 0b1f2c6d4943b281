"""Reads one reply as it is generated."""

from __future__ import annotations

from cuca.chat.events import Event, ToolCall
from cuca.chat.messages import Message
from cuca.chat.parsing.channels import ChannelReader
from cuca.chat.parsing.output import Output
from cuca.chat.parsing.reader import Reader, Step
from cuca.chat.parsing.reply import ReplyReader
from cuca.chat.shape import Shape
from cuca.chat.syntax.layouts import Channels


class OutputParser:
    """Give it the decoded text, with `Prompt.marker_tokens` spelled out and no end token."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._reader = Reader()
        self._output = Output(self._reader, shape.toolbox, bool(shape.options.lenient_calls))
        self._steps = self._read()
        self.problem: str | None = None
        """Set by `finish` if a tool call is malformed: the message of an `OutputError`."""
        self.unsent = ""
        """The end of `text` that no event gave: a call that broke after deltas of it went out."""
        self.pieces = self._output.text.pieces
        """The text so far, each piece with its position in what was fed, if it stood there."""

    def feed(self, text: str) -> list[Event]:
        self._reader.add(text)
        next(self._steps, None)
        events = self._output.events.copy()
        self._output.events.clear()
        return events

    def finish(self, cut: bool = False) -> list[Event]:
        """The last events. `cut`: the reply hit a limit or was cancelled, and did not end."""
        self._reader.ended, self._reader.cut = True, cut
        return self.feed("")

    def _read(self) -> Step[None]:
        reader, output, shape = self._reader, self._output, self._shape
        try:
            if isinstance(shape.syntax, Channels):
                yield from ChannelReader(reader, output, shape, shape.syntax).read()
            else:
                yield from ReplyReader(reader, output, shape).read()
        except ValueError as error:
            unfinished = reader.cut  # which is set only if the reading waited for the end
            yield from reader.until((), len)
            end = reader.position
            reader.seek(output.call_start)
            call = reader.take(end - output.call_start)
            output.text.separate()
            sent = len(output.events)
            output.text.write_now(call)
            if output.streaming:  # its deltas are out, and a stream gives nothing twice
                self.unsent = "".join(event.text for event in output.events[sent:])
                del output.events[sent:]
            if not unfinished and not output.lenient:
                self.problem = f"the model wrote a malformed tool call ({error}): {call}"
        output.text.end()

    @property
    def text(self) -> str:
        return str(self._output.text)

    @property
    def thinking(self) -> str:
        return str(self._output.thinking)

    @property
    def in_thought(self) -> bool:
        """Whether the text fed so far ends inside thinking."""
        return self._output.in_thought

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._output.calls.copy()

    @property
    def message(self) -> Message:
        """The reply as a message for the history."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.thinking:
            message["reasoning_content"] = self.thinking
        if self._output.calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self._output.calls
            ]
        return message
