"""Reads JSON and its relatives as models write them, and gives out valid JSON as it goes.

Whatever is well formed is read as it stands: each repair acts only on text that no well-formed
value holds. The relatives are Python's literals, Gemma's bare keys and raw strings, and any of
these with full-width punctuation.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from enum import Enum, auto

from cuca.chat.parsing.reader import MalformedError, Reader, Sink, Step, read_whole
from cuca.chat.schema import load_json
from cuca.chat.syntax.frame import Literals
from cuca.chat.variants import Expected

END = "end"  # in place of a mark: a tag of the call's frame, or the end of the reply
_MAX_DEPTH = 64
_MARKS = {
    spelling: group[0]
    for group in ("{｛", "}｝", "[［【", "]］】", "(（", ")）", ",，、;；", ":：=＝")
    for spelling in group
}
_DOUBLE, _SINGLE = ("”", '"', "＂"), ("’", "'")
# The quotes that close a string, by the one that opens it.
_QUOTES = {'"': ('"',), "'": ("'",), "“": _DOUBLE, "”": _DOUBLE, "＂": _DOUBLE, "‘": _SINGLE}
_DELIMITERS = (",", "}", "]", ")", END)
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORD, _NAME = re.compile(r"[\w.+-]*"), re.compile(r"[\w.$@-]*")
_BARE_KEY = re.compile(f"[^<\\n\\\\’{re.escape(''.join((*_MARKS, *_QUOTES)))}]*")


def spelled(*marks: str) -> Literals:
    """Every spelling of the marks."""
    return tuple(spelling for spelling, mark in _MARKS.items() if mark in marks)


QUOTES = (*_QUOTES, "’")
_COMMAS, _COLONS, _CLOSING = spelled(","), spelled(":"), spelled(*"}])")
_BETWEEN = spelled(*"{}[]),")


def escaped(text: str) -> str:
    """As it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Trust(Enum):
    """What a reading goes by. The later ones are for text that the first could not make out."""

    TEXT = auto()
    SCHEMA = auto()  # it decides a value's shape, where the brackets disagree with it
    NO_QUOTES = auto()  # likewise, and a quote within a string's own brackets does not end it


class LiteralReader:
    def __init__(
        self,
        reader: Reader,
        emit: Sink,
        tags: Literals = (),
        quote: str = "",
        trust: Trust = Trust.TEXT,
    ) -> None:
        """`tags` may follow the value, and `quote` stands around raw strings."""
        self.reader, self.emit, self._tags, self._raw = reader, emit, tags, quote
        self._guided, self._wary = trust is not Trust.TEXT, trust is Trust.NO_QUOTES
        self.unbalanced = False  # whether a bracket was missing or left over
        self.quotes = (*QUOTES, quote)
        self._names: Collection[str] = ()  # the keys that may come, at any depth

    def arguments(self, expected: Expected, outer: Collection[str] = ()) -> Step[None]:
        """An object, whose opening bracket may be missing. `outer` are the keys around it."""
        self._names = expected.all_names and {*expected.all_names, *outer}
        mark = yield from self.mark()
        if mark in ("{", "("):
            self.reader.take(1)
        elif mark == END and expected.names:
            raise MalformedError("expected the arguments")
        yield from self._object(expected, "{", outer)

    def value(
        self, expected: Expected, inside: str = "", outer: Collection[str] = ()
    ) -> Step[None]:
        """`inside` holds the brackets that are open around it."""
        if len(inside) > _MAX_DEPTH:
            raise MalformedError("it is nested too deeply")
        reader = self.reader
        mark = yield from self.mark()
        if mark == "{":
            reader.take(1)
            yield from self._object(expected, inside + "{", outer)
        elif mark in ("[", "(") and not (self._guided and expected.is_only("string")):
            reader.take(1)
            if self._guided and "array" not in expected.item.kinds:
                yield from reader.skip(*spelled("["))
            yield from self._array(expected.item, inside + "[", outer)
        elif mark in _DELIMITERS:
            raise MalformedError("a value is missing")
        elif "string" not in expected.kinds and (yield from self.next_key()) in expected.names:
            self.unbalanced = True
            yield from self._object(expected, inside + "{", outer)
        elif self._guided and expected.is_only("array") and not (yield from self._at_null()):
            yield from self._array(expected.item, inside + "[", outer)
        elif quote := (yield from reader.accept(*self.quotes)):
            self.emit('"')
            yield from self._string(quote, inside, self.emit)
            self.emit('"')
        elif not (yield from reader.attempt(self._word(expected))):
            yield from self._unquoted(expected, inside)

    def mark(self) -> Step[str]:
        """The punctuation that comes after any white space, in ASCII; or END; or nothing."""
        yield from self.reader.space()
        following = yield from self.reader.next()
        if not following or (yield from self.reader.peek(*self._tags)):
            return END
        return _MARKS.get(following, "")

    def key(self, names: Literals) -> Step[str]:
        """A member's name, and its colon, which one of `names` can do without."""
        reader = self.reader
        if (key := (yield from reader.attempt(self._exact_key(names)))) is not None:
            return key
        yield from reader.skip(*self.quotes)
        start = reader.position
        key = (yield from reader.run(_BARE_KEY)).strip()
        yield from reader.skip(*self.quotes)
        if key and (yield from reader.skip(*_COLONS)):
            return key
        reader.seek(start)
        key = (yield from reader.accept(*names)) or ""
        if not key or (yield from reader.next()).isalpha():
            raise MalformedError("expected a key")
        if not self._raw:
            yield from reader.accept('"', "”")
        return key

    def next_key(self, past: Literals = ()) -> Step[str | None]:
        """The name that comes next, after any of `past`, if a colon follows it."""

        def read() -> Step[str | None]:
            yield from reader.skip(*past)
            quote = yield from reader.accept(*self.quotes)
            name = yield from reader.run(_NAME)
            closed = yield from reader.accept(*self._closers(quote))
            yield from reader.space()
            whole = name and (closed or not quote) and (yield from reader.peek(*_COLONS))
            return name if whole else None

        reader = self.reader
        return (yield from reader.ahead(read()))

    def close(self) -> None:
        """Stands in for a closing bracket."""
        self.unbalanced = True
        if self.reader.cut and self.reader.exhausted:
            raise MalformedError("it is not closed")

    def _exact_key(self, names: Literals) -> Step[str | None]:
        reader = self.reader
        if not (quote := (yield from reader.accept(*self.quotes))):
            key = yield from reader.accept(*names)
        else:
            parts: list[str] = []
            if not (yield from self._to_quote(quote, parts.append)):
                return None
            key = load_json(f'"{"".join(parts)}"')
        return key if (yield from reader.skip(*_COLONS)) else None

    def _object(self, expected: Expected, inside: str, outer: Collection[str]) -> Step[None]:
        reader, names = self.reader, expected.names
        seen: set[str] = set()

        def is_own(key: str | None) -> bool:
            return key in names and key not in seen and key not in outer

        self.emit("{")
        while True:
            comma = yield from reader.skip(*_COMMAS)
            mark = yield from self.mark()
            if mark in ("}", ")"):
                reader.take(1)
                may_go_on = inside == "{" or self._guided  # it may have been closed too early
                if may_go_on and is_own((yield from self.next_key((*_CLOSING, *_COMMAS)))):
                    self.unbalanced = True
                    continue
                break
            if mark == END:
                if reader.exhausted and (comma or not seen):
                    raise MalformedError("it is not closed")
                self.close()
                break
            if mark in ("{", "(", "]"):
                self.unbalanced = True
                if mark == "{" and seen and inside[-2:] in ("[{", "{"):
                    break  # the next item, or the next call
                stray = "[" not in inside or is_own((yield from self.next_key(_BETWEEN)))
                if mark == "]" and not stray:
                    break
                reader.take(1)
                continue
            if self._guided and names:
                following = yield from self.next_key()
                if following not in names and following in outer:
                    break
            key = yield from self.key(names)
            self.emit(f'{", " if seen else ""}"{escaped(key)}": ')
            seen.add(key)
            yield from self.value(expected.member(key), inside, names)
        self.emit("}")

    def _array(self, item: Expected, inside: str, outer: Collection[str]) -> Step[None]:
        reader, last = self.reader, None  # the mark that began the last item
        self.emit("[")
        while True:
            comma = yield from reader.skip(*_COMMAS)
            mark = yield from self.mark()
            if mark in ("]", ")"):
                reader.take(1)
                break
            if mark == "}" and last == "{" and (yield from reader.ahead(self._items_go_on())):
                self.unbalanced = True
                reader.take(1)
                continue
            if mark == END and reader.exhausted and (comma or last is None):
                raise MalformedError("it is not closed")
            key = None if mark else (yield from self.next_key())
            if mark in ("}", END) or (key and key not in item.names and len(inside) > 1):
                self.close()
                break
            self.emit("" if last is None else ", ")
            last = mark
            yield from self.value(item, inside, outer)
        self.emit("]")

    def _items_go_on(self) -> Step[bool]:
        self.reader.take(1)
        yield from self.reader.skip(*_COMMAS)
        return (yield from self.mark()) in ("{", "]")

    def _at_null(self) -> Step[bool]:
        return (yield from self.reader.peek("null", "None")) is not None

    def _word(self, expected: Expected) -> Step[bool]:
        """A number, a truth value or null."""
        reader = self.reader
        word = yield from reader.run(_WORD)
        if not (literal := _WORDS.get(word.lower(), word if _NUMBER.fullmatch(word) else "")):
            return False
        if (yield from self.mark()) not in _DELIMITERS and not (yield from self.next_key()):
            if "string" in expected.kinds:
                return False
            yield from reader.attempt(self._stray_quote())
        self.emit(literal)
        return True

    def _stray_quote(self) -> Step[bool]:
        quote = yield from self.reader.accept(*self.quotes)
        return quote is not None and (yield from self.mark()) in _DELIMITERS

    def _unquoted(self, expected: Expected, inside: str) -> Step[None]:
        """A string that lacks its opening quote, or both."""
        parts: list[str] = []
        closed = yield from self._string(None, inside, parts.append)
        text = "".join(parts)
        if not closed and (not expected.is_only("string") or "\\n" in text):
            raise MalformedError(f"`{text[:40]}` is not a value")
        self.emit(f'"{text if closed else text.rstrip(" ")}"')

    def _closers(self, quote: str | None) -> Literals:
        if quote is None:
            return (self._raw,) if self._raw else ('"', "'", "”")
        return _QUOTES.get(quote, (quote,))

    def _string(self, quote: str | None, inside: str, emit: Sink) -> Step[bool]:
        """What follows an opening quote. Gives whether a closing one came."""
        reader, closers = self.reader, self._closers(quote)
        raw = closers == (self._raw,)
        stops = (*closers, *_BETWEEN, "(", "”", "" if raw else "\\")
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
            mark = _MARKS.get(stop, stop)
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
        if mark in _DELIMITERS or (yield from self.next_key()) in (self._names or ()):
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
        marks = [_MARKS[mark] for mark in (yield from self._punctuation())]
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
        return position if (yield from self.mark()) in _DELIMITERS else None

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


def read_literal(text: str, expected: Expected, repair: bool) -> str:
    """The JSON for all of `text`. With `repair`, its brackets need not match."""

    def read(reader: Reader, trust: Trust) -> Step[tuple[str, bool] | None]:
        parts: list[str] = []
        literal = LiteralReader(reader, parts.append, trust=trust)
        yield from literal.value(expected)
        left_over = yield from reader.skip(*_CLOSING)
        if (yield from reader.next()):
            return None
        return "".join(parts), not (literal.unbalanced or left_over)

    def reading(trust: Trust) -> tuple[str, bool] | None:
        return read_whole(text, lambda reader: reader.ahead(read(reader, trust)))

    found = reading(Trust.TEXT)
    if not (found and found[1]):
        found = (reading(Trust.SCHEMA) or found or reading(Trust.NO_QUOTES)) if repair else None
    if found is None:
        raise MalformedError("it is not a value")
    return found[0]
