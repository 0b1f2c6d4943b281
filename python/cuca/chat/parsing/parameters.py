"""Reads arguments that stand between tags, such as `<parameter=key>value</parameter>`.

A value is unescaped and may itself hold such tags, so what follows a tag decides whether it ends
the value.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cuca.chat.parsing.literals import LiteralReader, read_literal
from cuca.chat.parsing.output import Output
from cuca.chat.parsing.reader import MalformedError, Reader, Sink, Step
from cuca.chat.parsing.strings import QUOTES, escaped
from cuca.chat.schema import load_json
from cuca.chat.syntax.frame import Frame, Parameters, is_tag, pieces, spellings, tags
from cuca.chat.variants import KINDS, Expected

_KEY = re.compile(r"[^<>＜＞\"'”\n]*")
_SCALAR = re.compile(r"[\w.+-]+")


def typed(text: str, expected: Expected) -> Any:
    """A value carries no type of its own here, so its schema decides. A misfit stays text."""
    may_be_text = "string" in expected.kinds
    word = text.strip()
    with suppress(ValueError):
        if not may_be_text:
            return load_json(read_literal(word, expected, repair=True))
        if text[:1] in ("[", "{") or _SCALAR.fullmatch(text):
            value = load_json(read_literal(word, expected, repair=False))
            spelled_right = not word.isalpha() or word in (json.dumps(value), repr(value))
            if not isinstance(value, str) and spelled_right and expected.fits(value):
                return value
    return text


class ParameterReader:
    def __init__(
        self,
        reader: Reader,
        output: Output,
        frame: Frame,
        expected: Expected,
        calls_end: Callable[[], Step[bool]],
    ) -> None:
        """`calls_end` tells whether only tags stand before the reply's end or the next call."""
        assert isinstance(frame.arguments, Parameters)
        self._reader, self._output, self._frame, self._form = reader, output, frame, frame.arguments
        self._expected, self._calls_end = expected, calls_end
        self._before, self._after = self._form.before.strip(), self._form.after.strip()
        self._befores = spellings([self._before])
        # A value may end with the character that the tag begins with.
        self._afters = tuple(tag for tag in spellings([self._after]) if tag[1:] != self._after)
        self._closers = frame.closer_spellings
        self._seen: set[str] = set()

    def read(self) -> Step[None]:
        reader, emit = self._reader, self._output.arguments
        emit("{")
        while found := (yield from reader.attempt(self._next_key())):
            key, link = found
            emit(f'{", " if self._seen else ""}"{escaped(key)}": ')
            self._seen.add(key)
            yield from self._value(key, link)
        yield from reader.attempt(self._doubled_after())
        closed = yield from reader.ahead(reader.skip(*self._closers))
        if not closed and not (self._seen and (yield from self._ends_unclosed())):
            raise MalformedError(f"expected `{self._before}`")
        emit("}")

    def _ends_unclosed(self) -> Step[bool]:
        return bool((yield from self._reader.ahead(self._calls_end())))

    def _doubled_after(self) -> Step[bool]:
        return bool((yield from self._reader.skip(*self._afters)))

    def _next_key(self) -> Step[tuple[str, str] | None]:
        if not self._output.exact:  # tags that came twice, or too early
            yield from self._reader.skip(self._after, *self._frame.closers, ">")
        return (yield from self._key())

    def _key(self, declared: bool = False) -> Step[tuple[str, str] | None]:
        """A name with the tags around it, and the link that it has."""
        reader, form, names = self._reader, self._form, self._expected.names
        before = yield from reader.skip(*self._befores, *QUOTES, ">")
        start = reader.position
        key = (yield from reader.run(_KEY)).strip()
        if key not in names:
            end = reader.position
            reader.seek(start)
            name = yield from reader.accept(*names)
            if name and not _SCALAR.match((yield from reader.next())):  # whatever else it holds
                key = name
            elif key and before == [self._before] and not declared:
                reader.seek(end)
            else:
                return None
        if link := (yield from reader.accept(*map(form.link_of, KINDS))):
            last = pieces(link)[-1]
            if is_tag(last) and not self._output.exact:
                yield from reader.accept(last)
            return key, link
        return (key, "") if (yield from self._damaged_link()) else None

    def _damaged_link(self) -> Step[bool]:
        reader = self._reader
        padded = self._form.link.endswith("\n")
        parts = [piece for piece in pieces(self._form.link) if not piece.isspace()]
        found = (yield from reader.accept(*QUOTES)) is not None
        for count, piece in enumerate(parts, 1):
            forms = {">": (">", "＞"), "true": ("true", "false")}.get(piece) or spellings([piece])
            while (yield from reader.attempt(self._spaced(*forms, ">" * (count < len(parts))))):
                found = True
        return bool(padded and (yield from reader.accept("\n", "\r\n"))) or found

    def _spaced(self, *literals: str) -> Step[str | None]:
        yield from self._reader.space()
        return (yield from self._reader.accept(*literals))

    def _value(self, key: str, link: str) -> Step[None]:
        reader, form, emit = self._reader, self._form, self._output.arguments
        expected = self._expected.member(key)
        marked = form.link != form.other_link and link == form.link and "string" in expected.kinds
        bracket = {"[": "array", "{": "object"}.get((yield from reader.next()))
        if marked or expected.kinds == {"string"}:
            emit('"')
            yield from self._text(key, lambda text: emit(escaped(text)))
            emit('"')
        elif self._output.exact and bracket in expected.kinds:
            yield from LiteralReader(reader, emit, (self._after,)).value(expected)
            yield from reader.skip(self._after)
        else:
            parts: list[str] = []
            yield from self._text(key, parts.append)
            emit(json.dumps(typed("".join(parts), expected), ensure_ascii=False))

    def _text(self, key: str, sink: Sink) -> Step[None]:
        """A value's text, and the tag after it."""
        reader, form, frame = self._reader, self._form, self._frame
        if self._output.exact:
            yield from reader.until((form.after,), sink)
            if (yield from reader.accept(form.after)):
                return
        afters = (*self._afters, f"</{key}>")
        pad = "\n" if form.after[0] == "\n" or form.before[0] == "\n" else ""
        ends = (self._before, *frame.closers, *(afters if form.after[0] == "\n" else ()))
        stops = (*afters, *frame.closers, *frame.openers, *(pad + end for end in ends))
        example = False  # whether the value holds a call of its own
        passed = False  # whether a closing tag has been taken for text
        nested = 0  # that call's parameters that are open
        while stop := (yield from reader.until(stops, sink)):
            tag = stop.lstrip("\n")
            if tag in frame.openers:
                example = True
            elif tag == self._before:
                if not example and (yield from reader.ahead(self._new_key())):
                    return
                nested += example
            elif tag in afters and nested:
                nested -= tag == self._after
            elif tag in afters:
                if (yield from reader.attempt(self._ends_at(stop))):
                    return
                passed |= stop == form.after
            elif not nested and (yield from self._ends_unclosed()):
                if passed:  # so it did end the value, and rubble followed
                    break
                return
            sink(reader.take(len(stop)))
        raise MalformedError(f"expected `{self._after}`")

    def _new_key(self) -> Step[bool]:
        found = yield from self._key(declared=bool(self._expected.names))
        return found is not None and found[0] not in self._seen

    def _ends_at(self, stop: str) -> Step[bool]:
        """Takes a tag that may end a value. One that is not exactly right needs more proof."""
        reader, exact = self._reader, stop == self._form.after
        reader.take(len(stop))

        def follows() -> Step[bool]:
            yield from reader.skip(*((self._after, ">") if exact else (">",)))
            if exact and (yield from reader.peek(self._before, *tags(self._frame.end))):
                return True
            if exact and not (yield from reader.next()):
                return True
            return (yield from self._ends_unclosed()) or (yield from self._new_key())

        return bool((yield from reader.ahead(follows())))
