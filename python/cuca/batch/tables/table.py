"""What the formats share: columns, records, and a cell as text."""

from __future__ import annotations

import base64
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cuca import ConfigError


class Column(NamedTuple):
    name: str
    kind: str = "string"
    """`string`, `integer`, `number` or `boolean`, or with `[]` after it a list of those; `vector`;
    or `json` for any value. Only Parquet needs it."""


class Record(NamedTuple):
    line: int  # where it starts, from 1; in Parquet, the row's number
    cells: list[Any]


class Fraction(float):
    """A number of a JSON file, with its spelling: `1.50` keeps its zero."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Fraction:
        number = cls(text)
        number.text = text
        return number


@dataclass(frozen=True)
class TextOptions:
    """What the user says of a text file, where that cannot be told from it."""

    delimiter: str | None = None
    header_line: int | None = None
    encoding: str | None = None


class Table:
    """A file that has been checked whole, and can be read any number of times."""

    path: Path
    columns: list[Column]

    def records(self, only: Sequence[int] | None = None) -> Iterator[Record]:
        """With `only`, the cells of those columns alone."""
        for line, cells in self._records():
            yield Record(line, cells if only is None else [cells[at] for at in only])

    def _records(self) -> Iterator[Record]:
        raise NotImplementedError

    def in_prompt(self, cell: Any) -> str:
        return unicodedata.normalize("NFC", as_text(cell))

    def find(self, name: str) -> int:
        """The place of the column that a prompt calls `name`."""
        names = [column.name for column in self.columns]
        found = [at for at, own in enumerate(names) if own == name]
        found = found or [at for at, own in enumerate(names) if folded(own) == folded(name)]
        if not found:
            raise unknown_column(self.path, name, names)
        if len(found) > 1:
            which = " and ".join(f"column {at + 1} (`{names[at]}`)" for at in found[:2])
            raise ConfigError(f"`{{{name}}}` fits both {which} of {self.path}: rename one")
        return found[0]


def folded(name: str) -> str:
    """A column's name without its letter case and spacing: `Review  Text` is `review_text`."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


def listed(names: Sequence[str], most: int = 100) -> str:
    shown = ", ".join(f"`{name[:60]}`" for name in names[:most] if name)
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def unknown_column(path: Path, name: str, names: Sequence[str], hint: str = "") -> ConfigError:
    hint = hint or "For a brace that is only text, write it twice"
    return ConfigError(f"{path} has no column `{name}`. Its columns are {listed(names)}. {hint}")


def as_json(cell: Any) -> str:
    if isinstance(cell, Fraction):
        return cell.text
    return json.dumps(cell, ensure_ascii=False, default=_plain)


def as_text(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return as_json(cell) if isinstance(cell, (int, float, list, dict)) else _plain(cell)


def _plain(value: Any) -> str:
    """For what Parquet has and JSON lacks."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
