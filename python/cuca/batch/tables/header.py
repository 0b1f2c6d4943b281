"""Finds the delimiter and the header of a CSV or TSV file, from its first lines."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cuca import ConfigError
from cuca.batch.tables.table import TextOptions, folded, unknown_column

SAMPLE_LINES = 200
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, where a comma in a line is text
_MOST_TITLES = 30  # rows above the header


@dataclass(frozen=True)
class SampleRow:
    """A row that is not empty, as one delimiter splits it."""

    delimiter: str
    line: int
    last_line: int
    cells: list[str]
    after_gap: bool = False  # an empty row is above it
    is_spaced: bool = False  # a space follows a delimiter, as in prose

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    def has(self, names: Sequence[str]) -> bool:
        return {*map(folded, names)} <= {*map(folded, self.cells)}


def find_header(
    path: Path, lines: list[str], first: int, names: Sequence[str], options: TextOptions
) -> SampleRow:
    """The row that has all of `names`, with only titles above it. `lines` begin at line `first`."""
    delimiters = (options.delimiter or "") + _DELIMITERS
    if lines and (said := re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.I)):  # a line for Excel
        lines, first, delimiters = lines[1:], first + 1, said[1]
    samples = [list(_rows(lines, first, delimiter)) for delimiter in delimiters]
    if not any(samples):
        raise ConfigError(f"{path} has no rows" + f" from line {first}" * (first > 1))
    if options.header_line:
        samples = [rows[:1] for rows in samples]
    found = [header for rows in samples if (header := _header(rows, names))]
    if not found:
        raise _missing(path, samples, names)
    header = min(found, key=lambda row: (len(row.cells) == 1, row.line))
    if len(header.cells) > 1 or len(delimiters) == 1:
        return header
    for rows in samples:
        below = [row for row in rows if row.line > header.line]
        widths = {len(row.cells) for row in below}
        if len(below) > 1 and len(widths) == 1 and widths != {1} and not below[0].is_spaced:
            raise ConfigError(
                f"line {header.line} of {path} names one column, but each row below has "
                f"{len(below[0].cells)} cells. If it is a title, give the header's line with "
                f"--header-line; if it is the header, give --header-line {header.line}"
            )
    return SampleRow(_NO_DELIMITER, header.line, header.last_line, header.cells)


def _rows(lines: list[str], first: int, delimiter: str) -> Iterator[SampleRow]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start, after_gap = first, False
    with suppress(csv.Error):  # the whole file's check names it
        for cells in reader:
            cells, end = [cell.strip() for cell in cells], first + reader.line_num
            if any(cells):
                is_spaced = f"{delimiter} " in lines[start - first]
                yield SampleRow(delimiter, start, end - 1, cells, after_gap, is_spaced)
            start, after_gap = end, not any(cells)


def _header(rows: list[SampleRow], names: Sequence[str]) -> SampleRow | None:
    found = None
    for at, row in enumerate(rows[: _MOST_TITLES + 1]):
        if not row.has(names) or (at and not _has_titles(rows[:at], row, rows[at + 1 :])):
            continue
        # A title, too, may be the very name of a column.
        was_title = found and found.filled == 1 and found.cells[0]
        if found is None or (was_title and (row.filled > 1 or row.after_gap)):
            found = row
    return found


def _has_titles(above: list[SampleRow], header: SampleRow, below: list[SampleRow]) -> bool:
    """Data must not be taken for titles because one of its cells is the name that was asked for."""
    # Rows may leave out their last cells. But a row above that has the name of one of the columns
    # may head a single column of prose, so then the rows must be whole.
    may_be_short = not any(header.has(row.cells[:1]) for row in above if row.filled == 1)
    least = min(header.filled, 2) if may_be_short else header.filled
    alike = sum(
        least <= len(row.cells) and not any(row.cells[len(header.cells) :]) for row in below
    )
    if not alike or 2 * alike < len(below):
        return False
    above = [r for r in above if r.cells[0][:1] != "#" and r.is_spaced <= header.is_spaced]
    rivals = [row for row in above if row.filled >= header.filled]
    return not rivals or header.after_gap or (len(rivals) == 1 and header.filled == 1)


def _missing(path: Path, samples: list[list[SampleRow]], names: Sequence[str]) -> ConfigError:
    """Names the columns of the likeliest header: the first row that is as full as most."""

    def usual(rows: list[SampleRow]) -> tuple[int, int]:
        width, count = Counter(row.filled for row in rows).most_common(1)[0]
        return count * (width > 1), width

    rows = max(filter(None, samples), key=usual)
    width = usual(rows)[1]
    header = next(row for row in rows if row.filled >= width or 1 < row.filled == width - 1)
    other = next((row for rows in samples for row in rows if row.has(names)), None)
    hint = other and f"If the header is line {other.line}, give --header-line {other.line}"
    if (name := next((name for name in names if not header.has([name])), None)) is None:
        return ConfigError(f"the header of {path} cannot be told from the rows above it. {hint}")
    return unknown_column(path, name, header.cells, hint or "")
