"""Finds which of a reply's tokens make its text, and where in it each stands."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from typing import NamedTuple


class _Token(NamedTuple):
    data: bytes
    start: int  # among the output's characters, of those that it completes
    end: int
    before: int  # bytes of its first character that earlier tokens gave
    after: bytes  # of a character that later tokens complete


class Alignment:
    """The output is all that the model wrote, and the text is the part that the caller sees."""

    def __init__(self, pieces: list[tuple[str, int | None]]) -> None:
        """`pieces` is the parser's growing list of the text."""
        self._pieces, self._read = pieces, 0
        self._tokens: list[_Token] = []
        self._characters: list[str] = []
        self._origins = array("q")  # each character's position in the output
        self._next = 0
        self.found: list[tuple[int, int, bytes]] = []
        """A token's index, its offset in the text, and those of its bytes that are seen."""

    def add(self, data: bytes, characters: int, unfinished: bytes) -> None:
        last = self._tokens[-1] if self._tokens else _Token(b"", 0, 0, 0, b"")
        end = last.end + characters
        self._tokens.append(_Token(data, last.end, end, len(last.after), unfinished))

    def advance(self, length: int, finished: bool) -> None:
        """The caller has seen `length` characters. A token is listed once no more of it can be."""
        origins = self._origins
        for text, start in self._pieces[self._read :]:
            self._characters += text
            if start is not None:  # a separator counts as a part of the token after it
                origins.extend([start] * (len(self._characters) - len(text) - len(origins)))
                origins.extend(range(start, start + len(text)))
        self._read = len(self._pieces)
        seen = origins[length - 1] + 1 if length else 0
        while self._next < len(self._tokens):
            token = self._tokens[self._next]
            if not finished and token.end + bool(token.after) > seen:
                return
            first, last = (bisect_left(origins, at, 0, length) for at in (token.start, token.end))
            if data := self._visible(token, first, last, length):
                self.found.append((self._next, first, data))
            self._next += 1

    def _visible(self, token: _Token, first: int, last: int, length: int) -> bytes:
        origins = self._origins
        goes_on = last < length and origins[last] == token.end
        if last - first == token.end - token.start and (goes_on or not token.after):
            return token.data
        data = "".join(self._characters[first:last]).encode()
        if first < last and origins[first] == token.start:
            data = data[token.before :]
        return data + token.after if goes_on else data
