"""Writes grammars in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping

from cuca.chat.guard import any_of
from cuca.chat.interrupt import checkpoint
from cuca.chat.schema import Schema, rewritten

ANY_TEXT = "/(?s:.*)/"
# At most one space after a separator, so that a reply cannot spend its tokens on white space.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Formats of pydantic's that any string has, and that llguidance would refuse as unknown.
_FREE_FORMATS = ("binary", "password", "path")


def either(choices: Iterable[str]) -> str:
    return "(" + " | ".join(choices) + ")"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", "\\": "\\\\"}
    body = re.sub(r"\\.?|[/\n\r]", lambda c: escapes.get(c[0], c[0]), pattern, flags=re.S)
    return f"/{body}/" if body else '""'


def _without_free_format(node: Schema) -> Schema:
    return {k: v for k, v in node.items() if k != "format" or v not in _FREE_FORMATS}


class Lark:
    def __init__(self, markers: Mapping[str, int], end_tokens: Iterable[int]) -> None:
        """`markers` are the pieces of the output's syntax that are single tokens."""
        self.markers = markers
        self._end_tokens = frozenset(end_tokens)
        self._rules: dict[str, str] = {}

    def reserve(self) -> str:
        """The name of a rule that is defined later, so that it can refer to itself."""
        name = f"rule{len(self._rules)}"
        self._rules[name] = ""
        return name

    def rule(self, body: str, options: str = "", name: str | None = None) -> str:
        checkpoint()
        name = name or self.reserve()
        self._rules[name] = f"{name}[{options}]: {body}" if options else f"{name}: {body}"
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, name=f"TEXT{len(self._rules)}")

    def literal(self, text: str) -> str:
        pieces = re.split(f"({any_of(self.markers).pattern})", text)
        return " ".join(
            f"<[{self.markers[piece]}]>" if piece in self.markers else quoted(piece)
            for piece in pieces
            if piece
        )

    def json(self, schema: Schema) -> str:
        schema = rewritten(schema, _without_free_format)
        return self.rule("%json " + json.dumps({**schema, "x-guidance": _LAYOUT}))

    def token_except(self, *markers: str) -> str:
        """Any one token that neither ends the reply nor is one of `markers`."""
        ids = sorted(self._end_tokens | {self.markers[marker] for marker in markers})
        return f"<[^{','.join(map(str, ids))}]>" if ids else "<[*]>"

    def text_without(self, marker: str, text: str = ANY_TEXT) -> str:
        return self.terminal(f"{text} & ~({ANY_TEXT} {quoted(marker)} {ANY_TEXT})")

    def text_through(self, marker: str, text: str = ANY_TEXT) -> str:
        """`text`, which ends at the first `marker`, and the marker."""
        body = self.text_without(marker, text)
        if marker in self.markers:
            return f"{body} {self.literal(marker)}"
        return self.rule(f"{body} {quoted(marker)}", "lazy")

    def build(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules.values(), ""])
