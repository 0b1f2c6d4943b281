"""Text with `{column}` in it."""

from __future__ import annotations

import re
from collections.abc import Mapping

# A name does not begin with a quote, so that an example in JSON needs no escapes.
_FIELD = r"""\{\s*(?P<name>[^\s{}"'][^{}\n]*)\}"""


class Template:
    """Unlike in `str.format`, a name may have dots, colons and brackets, as headers do."""

    def __init__(self, text: str) -> None:
        self._text = text
        # Where nothing opens with `{{`, a `}}` is the end of nested JSON.
        self._pattern = re.compile(r"\{\{|\}\}|" + _FIELD if "{{" in text else _FIELD)
        self.names = [m["name"].strip() for m in self._pattern.finditer(text) if m["name"]]

    def fill(self, cells: Mapping[str, str]) -> str:
        """In one pass, so that braces in a cell stay text."""
        return self._pattern.sub(
            lambda found: cells[found["name"].strip()] if found["name"] else found[0][0], self._text
        )
