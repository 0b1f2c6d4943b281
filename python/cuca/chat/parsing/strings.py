"""Finds where a string ends, when its quotes may be missing, doubled, foreign or unescaped.

A place that looks like the end of a string is one only if no proper closing quote comes next, so a
well-formed string is read as it stands.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection

from cuca.chat.parsing.reader import MalformedError, Reader, Sink, Step
from cuca.chat.syntax.frame import Literals

END = "end"  # in place of a mark: a tag of the call's frame, or the end of the reply
MARKS = {
    spelling: group[0]
    for group in ("{｛", "}｝", "[［【", "]］】", "(（", ")）", ",，、;；", ":：=＝")
    for spelling in group
}
_DOUBLE, _SINGLE = ("”", '"', "＂"), ("’", "'")
# The quotes that close a string, by the one that opens it.
_QUOTES = {'"': ('"',), "'": ("'",), "“": _DOUBLE, "”": _DOUBLE, "＂": _DOUBLE, "‘": _SINGLE}
DELIMITERS = (",", "}", "]", ")", END)
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_NAME = re.compile(r"[\w.$@-]*")


def spelled(*marks: str) -> Literals:
    """Every spelling of the marks."""
    return tuple(spelling for spelling, mark in MARKS.items() if mark in marks)


QUOTES = (*_QUOTES, "’")
BETWEEN = spelled(*"{}[]),")


def escaped(text: str) -> str:
    """As it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class StringReader:
    """Also reads the punctuation around strings, which is what tells where they end."""

    def __init__(self, reader: Reader, tags: Literals, quote: str, wary: bool) -> None:
        """With `wary`, a quote within a string's own brackets does not end it."""
        self.reader, self._tags, self._raw, self._wary = reader, tags, quote, wary
        self.quotes = (*QUOTES, quote)
        self._names: Collection[str] = ()  # the keys that may come, at any depth

    def mark(self) -> Step[str]:
        """The punctuation that comes after any white space, in ASCII; or END; or nothing."""
        yield from self.reader.space()
        following = yield from self.reader.next()
        if not following or (yield from self.reader.peek(*self._tags)):
            return END
        return MARKS.get(following, "")

    def next_key(self, past: Literals = ()) -> Step[str | None]:
        """The name that comes next, after any of `past`, if a colon follows it."""

        def read() -> Step[str | None]:
            yield from reader.skip(*past)
            quote = yield from reader.accept(*self.quotes)
            name = yield from reader.run(_NAME)
            closed = yield from reader.accept(*self._closers(quote))
            yield from reader.space()
            whole = name and (closed or not quote) and (yield from reader.peek(*spelled(":")))
            return name if whole else None

        reader = self.reader
        return (yield from reader.ahead(read()))

    def _stray_quote(self) -> Step[bool]:
        quote = yield from self.reader.accept(*self.quotes)
        return quote is not None and (yield from self.mark()) in DELIMITERS

    def _closers(self, quote: str | None) -> Literals:
        if quote is None:
            return (self._raw,) if self._raw else ('"', "'", "”")
        return _QUOTES.get(quote, (quote,))

    def _string(self, quote: str | None, inside: str, emit: Sink) -> Step[bool]:
        """What follows an opening quote. Gives whether a closing one came."""
        reader, closers = self.reader, self._closers(quote)
        raw = closers == (self._raw,)
        stops = (*closers, *BETWEEN, "(", "”", "" if raw else "\\")
        start = reader.position
        inner = 0  # quotes that the model did not escape
        depth = 0  # brackets that the text itself has opened
        proper = -1  # the position of a closing quote that has been seen ahead
        while stop := (yield from reader.until(stops, lambda text: emit(escaped(text)))):
            if stop == "\\":
                emit((yield from self._escape()))
                continue
            if stop in closers:
                first = reader.position == start
                reader.take(len(stop))
                if inner or (self._wary and depth > 0 and not raw):
                    if (yield from reader.ahead(self._ends(inside, depth <= 0, inner % 2 == 0))):
                        return True
                elif (yield from reader.attempt(self._after_quote(inside, closers))):
                    return True
                elif first and (yield from reader.ahead(self._next_closer(quote))):
                    continue  # the opening quote was doubled
                if raw:
                    raise MalformedError("a string is not closed")
                inner += 1
                emit(escaped(stop))
                continue
            mark = MARKS.get(stop, stop)
            may_end = depth <= 0 and mark not in "{[(" and reader.position > proper
            if may_end and (yield from reader.ahead(self._ends_unclosed(inside, quote, inner))):
                proper = (yield from reader.ahead(self._next_closer(quote))) or -1
                if proper < 0:
                    return (yield from reader.accept("”")) is not None
            depth = max(0, depth + (mark in "{[(") - (mark in "}])"))
            emit(reader.take(1))
        raise MalformedError("a string is not closed")

    def _after_quote(self, inside: str, closers: Literals) -> Step[bool]:
        """Whether what follows a string's first quote shows that it is the closing one."""
        reader, start = self.reader, self.reader.position
        mark = yield from self.mark()
        if mark in DELIMITERS or (yield from self.next_key()) in (self._names or ()):
            return True
        if not (yield from reader.peek(*closers)):
            return False
        if reader.position == start and (yield from reader.attempt(self._stray_quote())):
            return True
        return inside[-1:] == "[" and bool((yield from reader.ahead(self._whole_string())))

    def _whole_string(self) -> Step[bool]:
        quote = yield from self.reader.accept(*self.quotes)
        return quote is not None and (yield from self._next_closer(quote)) is not None

    def _ends(self, inside: str, by_key: bool, by_item: bool) -> Step[bool]:
        """Whether a known key, the next item or the call's end comes next."""
        reader = self.reader
        marks = [MARKS[mark] for mark in (yield from self._punctuation())]
        if (yield from self.mark()) == END:
            closed = not inside or any(mark in "}])" for mark in marks)
            return closed and not (reader.cut and reader.exhausted)
        if "," not in marks:
            return False
        if key := (yield from self.next_key()):
            return by_key and (key in self._names or not self._names)
        in_array = marks == [","] and inside[-1:] == "["
        return by_item and in_array and (yield from self._whole_string())

    def _punctuation(self) -> Step[list[str]]:
        found: list[str] = []
        while len(found) < 16 and (yield from self.mark()) in ("{", "[", "}", "]", ")", ","):
            found.append(self.reader.take(1))
        return found

    def _ends_unclosed(self, inside: str, quote: str | None, inner: int) -> Step[bool]:
        yield from self.reader.accept("”")
        if quote is None and inside[-1:] == "[":
            return (yield from self.mark()) in (",", "]")
        return (yield from self._ends(inside, inner % 2 == 0, not inner))

    def _next_closer(self, quote: str | None) -> Step[int | None]:
        """The position after the next quote, if that is followed as a closing one would be."""
        if not (yield from self._to_quote(quote, len)):
            return None
        position = self.reader.position
        return position if (yield from self.mark()) in DELIMITERS else None

    def _to_quote(self, quote: str | None, emit: Sink) -> Step[bool]:
        closers = self._closers(quote)
        stops = closers if closers == (self._raw,) else (*closers, "\\")
        while (yield from self.reader.until(stops, lambda text: emit(escaped(text)))) == "\\":
            emit((yield from self._escape()))
        return (yield from self.reader.accept(*closers)) is not None

    def _escape(self) -> Step[str]:
        """A backslash that begins no escape, as in a regular expression, stands for itself."""
        reader = self.reader
        reader.take(1)
        start, letter = reader.position, (yield from reader.next())
        reader.take(1)
        if letter in _ESCAPES:
            return escaped(_ESCAPES[letter])
        digits = ""
        while len(digits) < _HEX_DIGITS.get(letter, 0) and (yield from reader.next()):
            digits += reader.take(1)
        whole = len(digits) == _HEX_DIGITS.get(letter) and re.fullmatch("[0-9a-fA-F]+", digits)
        if whole and int(digits, 16) <= 0x10FFFF:
            return json.dumps(chr(int(digits, 16)))[1:-1]
        reader.seek(start)
        return "\\\\"
