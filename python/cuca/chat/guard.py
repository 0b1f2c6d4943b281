"""Finds the control tokens of a rendered prompt that came from a caller's text.

Before rendering, an invisible mark follows each character of the caller's that could begin a
token. Marks survive whatever the template does to the text (trimming, joining, `tojson`), so a
token that holds one afterwards was not written by the template.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable
from itertools import accumulate
from typing import Any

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
        self._starts = any_of({t if t[0].isalnum() or t[0].isspace() else t[0] for t in tokens})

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
            return self._starts.sub(lambda found: found[0] + mark, value)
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
        pieces = rendered.replace(f"\\u{ord(mark):04x}", mark).split(mark)
        text = "".join(pieces)
        marks = list(accumulate(map(len, pieces[:-1])))
        ranges: list[tuple[int, int]] = []
        for found in self._starts.finditer(text) if marks else ():
            start = found.start()
            following = bisect_right(marks, start)
            if following == len(marks):
                break
            for length in self._lengths:
                if start + length < marks[following]:
                    break
                if start + length <= len(text) and text[start : start + length] in self._tokens:
                    ranges.append((max(start, ranges[-1][1]) if ranges else start, start + length))
                    break
        return text, [(start, end) for start, end in ranges if start < end]
