"""Finds the control tokens of a rendered prompt that came from a caller's text.

Before rendering, an invisible mark follows each character of the caller's that could begin a
token. Marks survive whatever the template does to the text (trimming, joining, `tojson`), so a
token that holds one afterwards was not written by the template.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from cuca import _limits as limits
from cuca.chat.interrupt import checkpoint
from cuca.errors import ConfigError

# Noncharacters, then private use: no white space, no case, and `repr` escapes them as JSON does.
_MARKS = (*range(0xFDD0, 0xFDF0), *range(0xE000, 0xF900))
_ESCAPED = re.compile(r"\\u([ef][0-9a-f]{3})")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `texts`, and nothing if there are none."""
    ordered = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, ordered)) or "(?!)")


class Guard:
    def __init__(self, tokens: Collection[str]) -> None:
        self._tokens = frozenset(tokens)
        self._lengths = sorted({len(token) for token in tokens}, reverse=True)
        # A token that begins like ordinary prose is marked only where it stands whole.
        prose = {token for token in tokens if token[0].isalnum() or token[0].isspace()}
        self._whole, self._firsts = any_of(prose), {token[0] for token in self._tokens - prose}
        self._starts = any_of({token[:2] for token in tokens})

    @staticmethod
    def free_mark(inputs: Any) -> str:
        """A mark that occurs nowhere in `inputs`, neither as itself nor as its escape."""
        used = set(_ESCAPED.findall(json.dumps(inputs, default=str, skipkeys=True)))
        for code in _MARKS:
            if f"{code:04x}" not in used:
                return chr(code)
        raise ConfigError("the conversation holds every private-use character")

    def marked(self, value: Any, mark: str, names: bool = False) -> Any:
        """A marked copy. `names` is for schemas, whose keys a template may put in brackets."""
        if isinstance(value, str):
            if names and not self._tokens.isdisjoint((f"<{value}>", f"</{value}>")):
                return value[:1] + mark + value[1:]
            value = self._whole.sub(rf"\g<0>{mark}", value)
            for first in self._firsts:
                value = value.replace(first, first + mark)
            return value
        checkpoint()
        if isinstance(value, dict):
            return {
                self.marked(key, mark, names): self.marked(item, mark, names)
                for key, item in value.items()
            }
        if isinstance(value, (list, tuple)):
            return [self.marked(item, mark, names) for item in value]
        return value

    def resolve(self, rendered: str, mark: str) -> tuple[str, list[tuple[int, int]]]:
        """The text without marks, and the ranges of it that must stay text."""
        rendered = rendered.replace(f"\\u{ord(mark):04x}", mark)
        text = rendered.replace(mark, "")
        # Where each mark stood in the text. There may be millions, so they are not listed.
        marks = (found.start() - i for i, found in enumerate(re.finditer(mark, rendered)))
        following, start = 0, -1
        ranges: list[tuple[int, int]] = []
        while found := self._starts.search(text, start + 1):
            checkpoint()
            start = found.start()
            if following <= start and not (following := next((m for m in marks if m > start), 0)):
                break
            for length in self._lengths:
                if start + length < following:
                    break
                if start + length <= len(text) and text[start : start + length] in self._tokens:
                    ranges.append((max(start, ranges[-1][1]) if ranges else start, start + length))
                    limits.TOKEN_NAMES.check("the conversation", len(ranges))
                    break
        return text, [(start, end) for start, end in ranges if start < end]
