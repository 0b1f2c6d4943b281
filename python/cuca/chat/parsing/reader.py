"""Text that arrives in pieces, read by generators that `yield` when they need more of it.

No method's result depends on where the pieces were cut, so neither does any parser's.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

from cuca.chat.syntax.frame import Literals

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedError(ValueError):
    """The output breaks the syntax that is being read."""


def _index(literals: Literals) -> tuple[re.Pattern[str], dict[str, list[str]]]:
    """A pattern of their first characters, and those that begin with each, longest first."""
    groups: dict[str, list[str]] = {}
    for literal in sorted(filter(None, literals), key=len, reverse=True):
        groups.setdefault(literal[0], []).append(literal)
    return re.compile(f"[{re.escape(''.join(groups))}]" if groups else "(?!)"), groups


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self.cut = False  # it ended at a limit, and not because the model was done
        self._index = cache(_index)
        self._past: list[str] = []
        self._base = 0  # characters in `_past`
        self._text, self._at = "", 0

    def add(self, text: str) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
        self._base += self._at
        self._text, self._at = self._text[self._at :] + text, 0

    @property
    def position(self) -> int:
        return self._base + self._at

    @property
    def exhausted(self) -> bool:
        """Whether all of the reply has been taken. Ask only after `next`, which waits to know."""
        return self.ended and self._at == len(self._text)

    def seek(self, position: int) -> None:
        """Goes to any position that has been reached before."""
        if position < self._base:
            pieces = [self._text]
            while position < self._base:
                pieces.append(self._past.pop())
                self._base -= len(pieces[-1])
            self._text = "".join(reversed(pieces))
        self._at = position - self._base

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        return text

    def ahead(self, step: Step[T]) -> Step[T | None]:
        """The result of `step`, or None if it fails, with nothing taken."""
        start = self.position
        try:
            result: T | None = yield from step
        except ValueError:
            result = None
        self.seek(start)
        return result

    def attempt(self, step: Step[T]) -> Step[T | None]:
        """The result of `step`, which takes nothing if that is None or False."""
        start = self.position
        result = yield from step
        if result is None or result is False:
            self.seek(start)
        return result

    def next(self) -> Step[str]:
        """The next character, which is not taken. Empty at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def peek(self, *literals: str) -> Step[str | None]:
        """The longest of `literals` that the text goes on with."""
        candidates = self._index(literals)[1].get((yield from self.next()), [])
        while (found := self._match(candidates, self._at)) == "":
            yield
        return found

    def accept(self, *literals: str) -> Step[str | None]:
        literal = yield from self.peek(*literals)
        return literal and self.take(len(literal))

    def run(self, characters: re.Pattern[str]) -> Step[str]:
        """Takes all that `characters`, a class followed by `*`, matches."""
        pieces = []
        while True:
            found = characters.match(self._text, self._at)
            pieces.append(self.take(len(found[0]) if found else 0))
            if self._at < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def space(self) -> Step[str]:
        return self.run(_SPACE)

    def skip(self, *literals: str) -> Step[list[str]]:
        """Takes white space and any of `literals`, and gives those.

        It stops after 32, or looking ahead from each of a long row would take quadratic time.
        """
        found: list[str] = []
        while len(found) < 32:
            yield from self.space()
            if (literal := (yield from self.accept(*literals))) is None:
                break
            found.append(literal)
        return found

    def until(self, markers: Literals, sink: Sink) -> Step[str | None]:
        """Gives `sink` the text before the next marker, which is not taken. None at the end."""
        firsts, groups = self._index(markers)
        while True:
            end, marker = len(self._text), None
            for first in firsts.finditer(self._text, self._at):
                if (marker := self._match(groups[first[0]], first.start())) is not None:
                    end = first.start()
                    break
            if end > self._at:
                sink(self.take(end - self._at))
            if marker or self.ended:
                return marker
            yield

    def _match(self, candidates: list[str], at: int) -> str | None:
        """The first candidate that stands at `at`. Empty if more text must decide."""
        text = self._text
        for candidate in candidates:
            if text.startswith(candidate, at):
                return candidate
            if len(text) - at < len(candidate) and not self.ended:  # noqa: SIM102
                if candidate.startswith(text[at:]):
                    return ""
        return None


def read_whole(text: str, read: Callable[[Reader], Step[T]]) -> T:
    """What `read` makes of a text that is all there."""
    reader = Reader()
    reader.add(text)
    reader.ended = True
    try:
        next(read(reader))
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("a reader waited for more after the end")
