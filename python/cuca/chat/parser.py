"""Reads one reply as it is generated."""

from __future__ import annotations

from cuca.chat.events import Event, ToolCall
from cuca.chat.messages import Message
from cuca.chat.output import Output
from cuca.chat.reader import Reader, Step
from cuca.chat.shape import Shape

# Characters read at a time. The reader copies its buffer at each quote, so that must stay short.
_PIECE = 4096


class OutputParser:
    """Give it the decoded text, with `Prompt.marker_tokens` spelled out and no end token."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._reader = Reader()
        self._output = Output(shape.toolbox, bool(shape.options.lenient_calls))
        self._steps = self._read()
        self._cut = False
        self.problem: str | None = None
        """Set by `finish` if a tool call is malformed: the message of an `OutputError`."""

    def feed(self, text: str) -> list[Event]:
        for start in range(0, len(text) or 1, _PIECE):
            self._reader.buffer += text[start : start + _PIECE]
            next(self._steps, None)
        events = self._output.events.copy()
        self._output.events.clear()
        return events

    def finish(self, cut: bool = False) -> list[Event]:
        """The last events. `cut`: the reply hit a limit or was cancelled, and did not end."""
        self._reader.ended, self._cut = True, cut
        return self.feed("")

    def _read(self) -> Step[None]:
        reader, output = self._reader, self._output
        try:
            yield from self._shape.syntax.read_reply(reader, output, self._shape)
        except ValueError as error:
            unfinished = reader.ended and self._cut
            yield from reader.until((), len)
            call = "".join(reader.taken)
            output.text.separate()
            output.text.write(call)
            if not unfinished and not output.lenient:
                self.problem = f"the model wrote a malformed tool call ({error}): {call}"
        output.text.flush()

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
