"""Generated tokens to events: whole characters, stop strings, then the reply's parser."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Sequence

from cuca.chat import Event, Prompt, Text

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class StopFilter:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def feed(self, text: str) -> str:
        if self.stopped or not self._stops:
            return "" if self.stopped else text
        text = self._held + text
        # The one that ends first, so that it does not matter how the text was cut into pieces.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min(_unfinished(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _unfinished(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)


class Decoder:
    """Reads one reply. Stop strings act on the answer, never on thinking or a tool call."""

    def __init__(self, prompt: Prompt, stops: Sequence[str], spell: Callable[[list[int]], bytes]):
        self._spell = spell
        self._characters = _Utf8Decoder("replace")
        self._stop = StopFilter(stops)
        self._answer: list[str] = []
        self.parser = prompt.parser()
        self.all_answer = not (prompt.shape.may_think or prompt.shape.toolbox.tools)
        """Whether all the output is answer, so that stop strings can be sought in it as it is."""
        self._one_by_one = bool(stops) or prompt.shape.may_think
        self.reasoning_tokens = 0

    @property
    def stopped(self) -> bool:
        return self._stop.stopped

    @property
    def text(self) -> str:
        return "".join(self._answer)

    def feed(self, tokens: list[int]) -> tuple[int, list[Event]]:
        """How many of `tokens` come before the reply is stopped, and their events."""
        if not self._one_by_one:
            return len(tokens), self._read(self._characters.decode(self._spell(tokens)))
        events: list[Event] = []
        for count, token in enumerate(tokens, 1):
            was_in_thought = self.parser.in_thought
            events += self._read(self._characters.decode(self._spell([token])))
            self.reasoning_tokens += was_in_thought or self.parser.in_thought
            if self.stopped:
                return count, events
        return len(tokens), events

    def finish(self, cut: bool) -> list[Event]:
        events = self._read(self._characters.decode(b"", True))
        if self.all_answer:
            last = self.parser.feed(self._stop.flush()) + self.parser.finish(cut)
            return events + self._keep(last)
        last = self._filter(self.parser.finish(cut or self.stopped))
        return events + self._keep([*last, Text(self._stop.flush())])

    def _read(self, text: str) -> list[Event]:
        if not text or self.stopped:
            return []
        if self.all_answer:
            return self._keep(self.parser.feed(self._stop.feed(text)))
        return self._keep(self._filter(self.parser.feed(text)))

    def _filter(self, events: list[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Text):
                passed.append(Text(self._stop.feed(event.text)))
            elif not self.stopped:
                passed += [Text(self._stop.flush()), event]
        return passed

    def _keep(self, events: list[Event]) -> list[Event]:
        self._answer += [event.text for event in events if isinstance(event, Text)]
        return [event for event in events if event.text or not isinstance(event, Text)]
