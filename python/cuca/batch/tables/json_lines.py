"""Plain JSON Lines: an object on each line, whose keys are the columns."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cuca import ConfigError
from cuca import _limits as limits
from cuca.batch.rows import PADDING
from cuca.batch.tables.table import Column, Fraction, Record, Table, as_json
from cuca.batch.tables.text import read_lines

_decode = json.JSONDecoder(parse_float=Fraction.parse).decode
_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", Fraction: "number"}


class JsonLinesTable(Table):
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self._encoding = path, encoding
        kinds: dict[str, set[str]] = {}
        for _, row in self._objects():
            for name, value in row.items():
                kinds.setdefault(name, set()).update(_kinds(value))
            limits.COLUMNS.check(str(path), len(kinds))
        if not kinds:
            raise ConfigError(f"{path} has no rows")
        self.columns = [Column(name, _common(found)) for name, found in kinds.items()]

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(read_lines(self.path, self._encoding), 1):
            if not (text := line.strip(PADDING)):
                continue
            try:
                if not isinstance(row := _decode(text), dict):
                    raise ValueError("it is no object")
            except (ValueError, RecursionError) as error:
                raise ConfigError(
                    f"{self.path} must have one whole JSON object on each line, which line "
                    f"{number} is not: {getattr(error, 'msg', error)}"
                ) from None
            yield number, row

    def _records(self) -> Iterator[Record]:
        for line, row in self._objects():
            yield Record(line, [row.get(column.name) for column in self.columns])


def _kinds(value: Any) -> set[str]:
    """Of a list, those of its items. `long` is a whole number that a float would round."""
    if isinstance(value, list):
        items = (_kinds(item) if not isinstance(item, list) else {"json"} for item in value)
        return {"[]", *(f"{kind}[]" for kinds in items for kind in kinds)}
    if isinstance(value, int) and abs(value) > 2**53:
        return {"long" if abs(value) < 2**63 else "json"}
    return set() if value is None else {_SCALARS.get(type(value), "json")}


def _common(kinds: set[str]) -> str:
    """The kind of column that holds all of these with no loss."""
    if "[]" in kinds:
        items = {kind[:-2] if kind.endswith("[]") else "json" for kind in kinds - {"[]"}}
        return "json" if (item := _common(items)) == "json" else f"{item}[]"
    for kind, holds in (("integer", {"long", "integer"}), ("number", {"integer", "number"})):
        if kinds and kinds <= holds:
            return kind
    return "json" if len(kinds) > 1 else min(kinds, default="string")


def write(path: Path, source: Table, added: list[Column], answers: Iterable[list[Any]]) -> None:
    keys = [as_json(column.name) for column in (*source.columns, *added)]
    # A lone surrogate goes back to the escape that it came as.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for record, answer in zip(source.records(), answers, strict=True):
            cells = map(_value, (*record.cells, *answer))
            file.write("{" + ", ".join(map(": ".join, zip(keys, cells, strict=True))) + "}\n")


def _value(cell: Any) -> str:
    """JSON has no NaN, which is how data frames mark a missing number."""
    return "null" if type(cell) is float and not math.isfinite(cell) else as_json(cell)
