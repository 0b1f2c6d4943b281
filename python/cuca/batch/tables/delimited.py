"""CSV and TSV, as spreadsheets and programs save them.

Python's `csv` reads them. pyarrow's reader refuses a short row and a line of spaces, and takes all
that follows an unclosed quote for one cell, with no error.
"""

from __future__ import annotations

import codecs
import csv
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from cuca import ConfigError
from cuca import _limits as limits
from cuca.batch.tables.header import SAMPLE_LINES, find_header
from cuca.batch.tables.table import Column, Record, Table, TextOptions, as_text
from cuca.batch.tables.text import read_lines

log = logging.getLogger("cuca.batch")

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_WHOLLY_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_LATE_QUOTE = re.compile(r' +"(?:[^"]|"")*"?')
_TOTALS = re.compile(r"(grand )?totals?:?", re.I)
_FORMULA = re.compile(r"[\t\r\n]|[\s\0]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?", re.A)


class DelimitedTable(Table):
    def __init__(self, path: Path, names: Sequence[str], options: TextOptions) -> None:
        """`names` are columns that the header must have."""
        csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT.most))
        self.path, self._encoding = path, options.encoding
        first = options.header_line or 1
        with closing(read_lines(path, self._encoding)) as lines:
            sample = list(islice(lines, first - 1, first - 1 + SAMPLE_LINES))
        self._header = header = find_header(path, sample, first, names, options)
        limits.COLUMNS.check(str(path), len(header.cells))
        if any(line.strip() for line in sample[: header.line - first]):
            log.info("The header of %s is line %d; what is above is left out", path, header.line)
        self._dialect: dict[str, Any] = {
            "delimiter": header.delimiter,
            "skipinitialspace": header.is_spaced or self._spaces_lead_quotes(),
            "quoting": csv.QUOTE_NONE if self._quotes_are_text() else csv.QUOTE_MINIMAL,
        }
        self._first_repeat = 0  # the line of a second header
        self.columns = [Column(name) for name in header.cells[: self._checked_width()]]
        if self._first_repeat:
            log.info("Line %d repeats the header; such lines are left out", self._first_repeat)
        with path.open("rb") as file:
            self.needs_mark = file.read(3).startswith(_MARKS) or options.encoding is not None

    def _body(self) -> Iterator[str]:
        return islice(read_lines(self.path, self._encoding), self._header.last_line, None)

    def _spaces_lead_quotes(self) -> bool:
        """As in `1, "good, cheap"`, which people type below a header that has no spaces."""
        if (delimiter := self._header.delimiter) not in ",;|":
            return False
        with suppress(csv.Error):  # the check of the rows names it
            rows = csv.reader(self._body(), delimiter=delimiter)
            return any(_LATE_QUOTE.fullmatch(cell) for cells in rows for cell in cells[1:])
        return False

    def _quotes_are_text(self) -> bool:
        """Spreadsheets quote in TSV, and most programs do not. In a file of theirs each line is
        a whole row, and a cell such as `"Dune" is long` gives it away."""
        if self._header.delimiter != "\t":
            return False
        stray = False
        for line in filter(str.strip, self._body()):
            cells = line.removesuffix("\n").split("\t")
            if len(cells) != len(self._header.cells):
                return False
            stray = stray or any(c[:1] == '"' and not _WHOLLY_QUOTED.fullmatch(c) for c in cells)
        return stray

    def _rows(self) -> Iterator[Record]:
        """Those that hold data, each with as many cells as the file gives it."""
        reader = csv.reader(self._body(), strict=True, **self._dialect)
        line = first = self._header.last_line + 1
        try:
            for cells in reader:
                bare = [cell.strip() for cell in cells]
                # Joined files repeat their header. In a single column, its name may be a value.
                if bare == self._header.cells and self._header.filled > 1:
                    self._first_repeat = self._first_repeat or line
                elif any(bare) and cells != ["```"]:  # the end of a pasted block
                    yield Record(line, cells)
                line = first + reader.line_num
        except csv.Error as error:
            cause = "text follows a closing quote" if "expected after" in str(error) else error
            raise ConfigError(
                f"the row at line {line} of {self.path} cannot be read ({cause}). A cell that "
                'begins with a quote must end with one, and a quote inside it is written ""'
            ) from None

    def _checked_width(self) -> int:
        """How many columns have a name or a value. Raises for a row whose cells may be shifted."""
        names = self._header.cells
        width, count = max(at for at, name in enumerate(names, 1) if name), len(names)
        # Spare delimiters at a row's end are harmless, unless the last column may be empty: then
        # a delimiter in a cell that lacks its quotes looks just the same.
        longer, may_end_empty, row = None, False, None
        for row in self._rows():
            used = next(at for at in range(len(row.cells), 0, -1) if row.cells[at - 1].strip())
            if len(row.cells) > count and (longer is None or used > count):
                longer = row
            may_end_empty |= used < len(row.cells) == count
            if longer and (used > count or may_end_empty):
                raise ConfigError(
                    f"line {longer.line} of {self.path} has {len(longer.cells)} cells, and the "
                    f"header {count}. Put a cell with {self._header.delimiter!r} in it in quotes"
                )
            width = max(width, used)
        if row is None:
            raise ConfigError(f"{self.path} has no rows below its header")
        if _TOTALS.fullmatch(row.cells[0].strip()):
            log.warning("line %d looks like totals, and is taken as a row like any other", row.line)
        return width

    def _records(self) -> Iterator[Record]:
        width = len(self.columns)
        for line, cells in self._rows():
            yield Record(line, cells[:width] + [""] * (width - len(cells)))

    def in_prompt(self, cell: Any) -> str:
        """Spaces around one line are padding; before several they may be indentation."""
        return super().in_prompt(cell if "\n" in cell else cell.strip())


def write(
    path: Path, source: Table, added: list[Column], answers: Iterable[list[Any]], delimiter: str
) -> None:
    """Cells that come from such a file stay as they are. No other text can become a formula."""
    is_same_kind = isinstance(source, DelimitedTable)
    # Excel needs the mark to read UTF-8, and programs stumble on it.
    marked = isinstance(source, DelimitedTable) and source.needs_mark
    own = ([column.name for column in source.columns],), (r.cells for r in source.records())
    new = ([column.name for column in added],), answers
    with path.open(
        "w", encoding="utf-8-sig" if marked else "utf-8", errors="backslashreplace", newline=""
    ) as file:
        # `csv` quotes only the line breaks that it ends rows with, so it is told of both.
        lines = SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n"))
        writer = csv.writer(lines, delimiter=delimiter, lineterminator="\r\n")
        for cells, answer in zip(chain(*own), chain(*new), strict=True):
            writer.writerow(
                [*(cells if is_same_kind else map(_inert, cells)), *map(_inert, answer)]
            )


def _inert(cell: Any) -> str:
    """A spreadsheet takes what follows an apostrophe for text."""
    text = as_text(cell)
    if sys.version_info < (3, 11):  # its `csv` cannot write a NUL
        text = text.replace("\0", "\ufffd")
    is_formula = isinstance(cell, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
