"""Generated tokens to events: whole characters, the reply's parser, then stop strings."""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import Callable, Sequence

from cuca._engine.text_tokens import Alignment
from cuca.chat import Event, Prompt, Text, Thinking
from cuca.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class StopFilter:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.met: str | None = None

    def feed(self, text: str) -> str:
        if self.met or not self._stops:
            return "" if self.met else text
        text = self._held + text
        # The one that ends first, so that it does not matter how the text was cut into pieces.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.met, self._held = text[start:end], ""
            return text[:start]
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


def engine_stops(
    stops: Sequence[str], prompt: Prompt, tokenizer: Tokenizer, chat: bool
) -> list[str]:
    """Those that the engine can seek in its tokens' bytes, to end a reply without waking Python.

    It must not match what the caller never sees: thinking, a call, a part of a control token's
    name, or the space before a reply. A stop string with a whole such name does mean that token.
    """
    if not stops:
        return []
    hidden = tokenizer.control_names
    shown = {name for name, token in prompt.markers.items() if token in prompt.marker_tokens}
    names, edges = "\0".join(hidden), {edge for name in hidden for edge in (name[0], name[-1])}

    def is_safe(stop: str) -> bool:
        if not edges.isdisjoint(stop):
            return any(name in stop for name in hidden if name not in shown)
        unseen = stop in names or "\ufffd" in stop or (chat and stop[0] == " ")
        return prompt.shape.plain and not unseen

    return list(filter(is_safe, stops))


def joined(events: deque[Event]) -> deque[Event]:
    """The same, with one event for each run of text or of thinking."""
    if len(events) < 2:
        return events
    runs: deque[Event] = deque()
    for event in events:
        if runs and isinstance(event, (Text, Thinking)) and type(runs[-1]) is type(event):
            runs[-1] = type(event)(runs[-1].text + event.text)
        else:
            runs.append(event)
    return runs


class Decoder:
    """Reads one reply. Stop strings act on the answer, never on thinking or a tool call."""

    def __init__(
        self,
        prompt: Prompt,
        stops: Sequence[str],
        spell: Callable[[list[int]], bytes],
        aligns: bool = False,
    ) -> None:
        """With `aligns`, it finds where each token stands in the text."""
        self._spell = spell
        self._characters = _Utf8Decoder("replace")
        self._stop = StopFilter(stops)
        self._answer: list[str] = []
        self._length = 0
        self._finished = False
        self.parser = prompt.parser()
        self._alignment = Alignment(self.parser.pieces) if aligns else None
        self._one_by_one = bool(stops) or prompt.shape.may_think or aligns
        self.reasoning_tokens = 0

    @property
    def stop(self) -> str | None:
        """The stop string that has ended the reply."""
        return self._stop.met

    @property
    def text(self) -> str:
        return "".join(self._answer)

    @property
    def text_tokens(self) -> list[tuple[int, int, bytes]]:
        if self._alignment is None:
            return []
        self._alignment.advance(self._length, self._finished)
        return self._alignment.found

    def feed(self, tokens: list[int]) -> tuple[int, list[Event]]:
        """How many of `tokens` come before the reply is stopped, and their events."""
        if not self._one_by_one:
            return len(tokens), self._read(self._characters.decode(self._spell(tokens)))
        events: list[Event] = []
        for count, token in enumerate(tokens, 1):
            was_in_thought, data = self.parser.in_thought, self._spell([token])
            text = self._characters.decode(data)
            if self._alignment is not None:
                self._alignment.add(data, len(text), self._characters.getstate()[0])
            events += self._read(text)
            self.reasoning_tokens += was_in_thought or self.parser.in_thought
            if self.stop:
                return count, events
        return len(tokens), events

    def finish(self, cut: bool) -> list[Event]:
        events = self._read(self._characters.decode(b"", True))
        last = self._filter(self.parser.finish(cut or self.stop is not None))
        events += self._keep([*last, Text(self._stop.flush())])
        if not self.stop:
            self._keep([Text(self.parser.unsent)])
        self._finished = True
        return events

    def _read(self, text: str) -> list[Event]:
        if not text or self.stop:
            return []
        return self._keep(self._filter(self.parser.feed(text)))

    def _filter(self, events: list[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Text):
                passed.append(Text(self._stop.feed(event.text)))
            elif not self.stop:
                passed += [Text(self._stop.flush()), event]
        return passed

    def _keep(self, events: list[Event]) -> list[Event]:
        texts = [event.text for event in events if isinstance(event, Text)]
        self._answer += texts
        self._length += sum(map(len, texts))
        return [event for event in events if event.text or not isinstance(event, Text)]
