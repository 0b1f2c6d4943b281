"""How a family writes tool calls, as data. Grammars and parsers both follow from it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from cuca.chat.variants import KIND_OF

Literals: TypeAlias = tuple[str, ...]

# Places in a frame's text that the model fills with a call's id, or its number.
ID, INDEX = "\x00", "\x01"

_KIMI_TAG = r"<\|(?:open|close)\|>[^<]*(?:<\|sep\|>)?"
_TAG = rf"{_KIMI_TAG} | <[^<>\n]+> | <[^<>\n]+\Z | \[/?[A-Z_]+\] | ```\w*"
_PIECE = re.compile(rf"{_TAG} | [\w.:]+ | \s+ | .", re.X | re.S)
_IS_TAG = re.compile(_TAG, re.X)
_WIDE = str.maketrans('<>="|', "＜＞＝”｜")


def pieces(text: str) -> list[str]:
    """Tags, words, white space and punctuation. A tag may be open at the end: `<function=`."""
    return _PIECE.findall(text)


def is_tag(piece: str) -> bool:
    return _IS_TAG.fullmatch(piece) is not None


def tags(text: str) -> Literals:
    return tuple(filter(is_tag, pieces(text)))


def spellings(exact: Iterable[str]) -> Literals:
    """The tags, and what a model that slips writes for them."""
    return tuple(spelling for tag in exact for spelling in _spellings(tag))


@lru_cache(maxsize=1024)
def _spellings(tag: str) -> Literals:
    found = [tag, tag.translate(_WIDE), tag.replace("｜", "|")]
    if len(tag) > 5 and tag[0] != "`":
        for at in (at for at, character in enumerate(tag) if character in '<>[]/|｜="'):
            found.append(tag[:at] + tag[at + 1 :])
            if tag[at:] != ">":  # a second one there may begin a value
                found.append(tag[: at + 1] + tag[at:])
        if named := re.fullmatch(r'(<[^ =]+)(?:=| \w+=")', tag):
            found += [named[1] + link for link in ("=", ":", " ", " name=", ' name="')]
    return tuple(dict.fromkeys(found))


@dataclass(frozen=True)
class Notation:
    """A relative of JSON, in which a call's arguments are one value."""

    quote: str = ""  # Gemma's: it stands around unescaped strings, and keys are bare
    python: bool = False  # `(key='text', on=True)`


@dataclass(frozen=True)
class Parameters:
    """Each argument between tags: `before`, its name, `link`, its value, `after`.

    A string stands unescaped, and any other value as JSON.
    """

    before: str
    link: str
    after: str
    other_link: str  # before a number, which some families mark

    def link_of(self, kind: str) -> str:
        if kind == "string":
            return self.link
        return self.other_link.replace("number", kind.replace("integer", "number"))


@dataclass(frozen=True)
class Frame:
    """Calls are `start`, a name, `middle`, arguments, (`between`, the next call) and `end`."""

    start: str
    middle: str
    end: str = ""
    between: str | None = None  # None where a turn holds one call
    arguments: Notation | Parameters = Notation()

    @cached_property
    def in_object(self) -> bool:
        """Whether the name and the arguments are members of a JSON object."""
        return "{" in self.start

    @cached_property
    def keys(self) -> tuple[str, str]:
        """Of that object's name and arguments. Both are empty where the name is itself the key."""
        name, arguments = (re.findall(r'"(\w+)":', text) for text in (self.start, self.middle))
        return (name[-1], arguments[-1]) if name and arguments else ("", "")

    @cached_property
    def opener(self) -> str:
        """What sets calls apart from text. Empty where they are bare JSON."""
        first = pieces(self.start)[:1]
        return first[0] if first and first[0] not in "[{" else ""

    @cached_property
    def openers(self) -> Literals:
        """The tags before a name."""
        return tuple(dict.fromkeys(filter(None, (self.opener, *tags(self.start)))))

    @cached_property
    def closers(self) -> Literals:
        """The tags after the arguments."""
        after = (*tags(self.end), *tags(self.between or ""))
        return tuple(dict.fromkeys(tag for tag in after if tag not in self.openers))

    @cached_property
    def closer_spellings(self) -> Literals:
        return tuple(tag for tag in spellings(self.closers) if tag not in spellings(self.openers))

    @cached_property
    def text(self) -> str:
        """All of its fixed text, in which to look for tokens."""
        inner = [value for value in vars(self.arguments).values() if isinstance(value, str)]
        return " ".join([self.start, self.middle, self.between or "", self.end, *inner])

    def written(self, calls: list[dict[str, Any]]) -> str:
        """For a template that leaves out the calls of an earlier turn."""
        each = (call["name"] + self.middle + self._arguments(call["arguments"]) for call in calls)
        return self.start + (self.between or self.end + self.start).join(each) + self.end

    def _arguments(self, given: dict[str, Any]) -> str:
        form = self.arguments
        if isinstance(form, Parameters):
            values = {
                key: form.link + v
                if isinstance(v, str)
                else form.link_of(KIND_OF[type(v)]) + _json(v)
                for key, v in given.items()
            }
            return "".join(form.before + key + v + form.after for key, v in values.items())
        if form.python:
            each = (f"{k}={_json(v) if isinstance(v, str) else repr(v)}" for k, v in given.items())
            return f"({', '.join(each)})"
        return _json(given)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
