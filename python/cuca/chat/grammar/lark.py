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
    def __init__(
        self, markers: Mapping[str, int], end_tokens: Iterable[int], looseness: int = 0
    ) -> None:
        """`markers` are the pieces of the output's syntax that are single tokens.

        Of a tool that is not strict, a `looseness` of 1 keeps only names and types, and 2 nothing.
        """
        self.markers, self.looseness = markers, looseness
        self._marker = re.compile(f"({any_of(markers).pattern})")
        self._end_tokens = frozenset(end_tokens)
        self._rules: dict[str, str] = {}
        self._known: dict[tuple[str, str], str] = {}  # a rule's name, by its kind and body

    def __len__(self) -> int:
        return len(self._rules)

    def reserve(self) -> str:
        """The name of a rule that is defined later, so that it can refer to itself."""
        name = f"rule{len(self._rules)}"
        self._rules[name] = ""
        return name

    def rule(self, body: str, options: str = "", name: str | None = None) -> str:
        checkpoint()
        if name is None:
            return self._shared("rule", body, options)
        self._rules[name] = f"{name}[{options}]: {body}" if options else f"{name}: {body}"
        return name

    def terminal(self, body: str) -> str:
        return self._shared("TEXT", body, "")

    def _shared(self, kind: str, body: str, options: str) -> str:
        key = (kind + options, body)
        if key not in self._known:
            self._known[key] = self.rule(body, options, f"{kind}{len(self._rules)}")
        return self._known[key]

    def any_order(self, once: list[str], required: int, free: list[str], separator: str) -> str:
        """Rules in any order: each of `once` at most once, of which the first so many must come.

        The rules' parameter has a bit for each of `once`, set when it has come.
        """
        if not once:
            some = either(free)
            return f"({some} ({separator} {some})*)?" if free else ""
        one, more = self.reserve(), self.reserve()
        choices = [f"{r} {more}::set_bit({i}) %if bit_clear({i})" for i, r in enumerate(once)]
        self._rules[one] = f"{one}::_: " + " | ".join([*choices, *(f"{r} {more}::_" for r in free)])
        enough = f" %if is_ones([0:{required}])" if required else ""
        any_left = "" if free else f" %if not(is_ones([0:{len(once)}]))"
        self._rules[more] = f'{more}::_: ""{enough} | {separator} {one}::_{any_left}'
        start = self.rule(f"{one}::0x0")
        return start if required else f"{start}?"

    def has_token(self, text: str) -> bool:
        return self._marker.search(text) is not None

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self.markers[piece]}]>" if piece in self.markers else quoted(piece)
            for piece in self._marker.split(text)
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
        if found := self._marker.search(marker):  # a token ends the text, so none need be lazy
            head, rest = marker[: found.start()], marker[found.start() :]
            body = self.terminal(f"{body} {quoted(head)}") if head else body
            return f"{body} {self.literal(rest)}"
        return self.rule(f"{body} {quoted(marker)}", "lazy")

    def build(self, start: str) -> str:
        return "\n".join([f"start: {start}", *filter(None, self._rules.values()), ""])
