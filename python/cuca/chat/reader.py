"""Text that arrives in pieces, read by generators that `yield` when they need more of it.

No method's result depends on where the pieces were cut, so neither does any parser's.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_IN_STRING, _IN_VALUE = re.compile(r'["\\]'), re.compile(r'["{}\[\]]')
_CONTROL_ESCAPES = {code: f"\\u{code:04x}" for code in range(0x20)}


class MalformedError(ValueError):
    """The output breaks the syntax that is being read."""


class Reader:
    def __init__(self) -> None:
        self.buffer = ""
        self.ended = False
        self.taken: list[str] = []  # kept to report a malformed call with its text

    def take(self, count: int) -> str:
        text, self.buffer = self.buffer[:count], self.buffer[count:]
        self.taken.append(text)
        return text

    def unread(self, text: str) -> None:
        self.buffer = text + self.buffer

    def at_end(self) -> Step[bool]:
        while not self.buffer and not self.ended:
            yield
        return not self.buffer

    def peek(self, *literals: str) -> Step[str | None]:
        """The first of `literals` that the text goes on with."""
        for literal in literals:
            while self._may_become(literal):
                yield
            if self.buffer.startswith(literal):
                return literal
        return None

    def _may_become(self, literal: str) -> bool:
        short = len(self.buffer) < len(literal)
        return short and not self.ended and literal.startswith(self.buffer)

    def accept(self, *literals: str) -> Step[str | None]:
        literal = yield from self.peek(*literals)
        return None if literal is None else self.take(len(literal))

    def space(self) -> Step[str]:
        pieces = []
        while not (yield from self.at_end()) and self.buffer[0].isspace():
            pieces.append(self.take(len(self.buffer) - len(self.buffer.lstrip())))
        return "".join(pieces)

    def expect(self, *literals: str) -> Step[str]:
        """One of `literals`, after any white space."""
        yield from self.space()
        literal = yield from self.accept(*literals)
        if literal is None:
            raise MalformedError("expected " + " or ".join(f"`{text}`" for text in literals))
        return literal

    def until(self, markers: Sequence[str], sink: Sink) -> Step[str | None]:
        """Gives `sink` the text before the next marker, and takes the marker. None at the end."""
        while True:
            found = [(at, marker) for marker in markers if (at := self.buffer.find(marker)) >= 0]
            held = len(self.buffer) if self.ended else self._partial(markers)
            if found and min(found)[0] < held:
                at, marker = min(found)
                sink(self.take(at))
                return self.take(len(marker))
            sink(self.take(held))
            if self.ended:
                return None
            yield

    def _partial(self, markers: Sequence[str]) -> int:
        """Where the earliest unfinished marker may begin."""
        earliest = end = len(self.buffer)
        for marker in markers:
            at = self.buffer.find(marker[0], max(0, end - len(marker) + 1))
            while at >= 0 and not marker.startswith(self.buffer[at:]):
                at = self.buffer.find(marker[0], at + 1)
            if at >= 0:
                earliest = min(earliest, at)
        return earliest

    def through(self, *markers: str) -> Step[tuple[str, str]]:
        """The text before the next marker, and that marker, which must come."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        if marker is None:
            raise MalformedError(f"expected `{markers[0].strip()}`")
        return "".join(pieces), marker

    def json(self, sink: Sink = len) -> Step[str]:
        """The text of a JSON string, object or array, which `sink` gets as it comes.

        Models write raw line breaks in strings, which clients refuse, so those are escaped.
        """
        yield from self.space()
        if (yield from self.peek('"', "{", "[")) is None:
            raise MalformedError("expected JSON")
        pieces: list[str] = []
        depth, in_string, escaped = 0, False, False
        while not pieces or depth or in_string:
            if (yield from self.at_end()):
                raise MalformedError("the JSON is not closed")
            found = (
                None if escaped else (_IN_STRING if in_string else _IN_VALUE).search(self.buffer)
            )
            piece = self.take(1 if escaped else found.end() if found else len(self.buffer))
            pieces.append(piece.translate(_CONTROL_ESCAPES) if in_string and not escaped else piece)
            sink(pieces[-1])
            character = found[0] if found else " "
            escaped = character == "\\"
            in_string ^= character == '"'
            depth += (character in "{[") - (character in "}]")
        return "".join(pieces)
