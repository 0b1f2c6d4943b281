"""Reads JSON and its relatives as models write them, and gives out valid JSON as it goes.

Whatever is well formed is read as it stands: each repair acts only on text that no well-formed
value holds. The relatives are Python's literals, Gemma's bare keys and raw strings, and any of
these with full-width punctuation.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from enum import Enum, auto

from cuca.chat.parsing.reader import MalformedError, Reader, Sink, Step, read_whole
from cuca.chat.parsing.strings import (
    BETWEEN,
    DELIMITERS,
    END,
    MARKS,
    QUOTES,
    StringReader,
    escaped,
    spelled,
)
from cuca.chat.schema import load_json
from cuca.chat.syntax.frame import Literals
from cuca.chat.variants import Expected

_MAX_DEPTH = 64
_COMMAS, _COLONS, _CLOSING = spelled(","), spelled(":"), spelled(*"}])")
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(f"[^<\\n\\\\{re.escape(''.join((*MARKS, *QUOTES)))}]*")


class Trust(Enum):
    """What a reading goes by. The later ones are for text that the first could not make out."""

    TEXT = auto()
    SCHEMA = auto()  # it decides a value's shape, where the brackets disagree with it
    NO_QUOTES = auto()  # likewise, and a quote within a string's own brackets does not end it


class LiteralReader(StringReader):
    def __init__(
        self,
        reader: Reader,
        emit: Sink,
        tags: Literals = (),
        quote: str = "",
        trust: Trust = Trust.TEXT,
    ) -> None:
        """`tags` may follow the value, and `quote` stands around raw strings."""
        super().__init__(reader, tags, quote, wary=trust is Trust.NO_QUOTES)
        self.emit, self._guided = emit, trust is not Trust.TEXT
        self.unbalanced = False  # whether a bracket was missing or left over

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
        elif mark in DELIMITERS:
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
                stray = "[" not in inside or is_own((yield from self.next_key(BETWEEN)))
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
        if (yield from self.mark()) not in DELIMITERS and not (yield from self.next_key()):
            if "string" in expected.kinds:
                return False
            yield from reader.attempt(self._stray_quote())
        self.emit(literal)
        return True

    def _unquoted(self, expected: Expected, inside: str) -> Step[None]:
        """A string that lacks its opening quote, or both."""
        parts: list[str] = []
        closed = yield from self._string(None, inside, parts.append)
        text = "".join(parts)
        if not closed and (not expected.is_only("string") or "\\n" in text):
            raise MalformedError(f"`{text[:40]}` is not a value")
        self.emit(f'"{text if closed else text.rstrip(" ")}"')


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
