"""Chooses a table's reader and writer by its file's extension."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from cuca import ConfigError
from cuca._extras import require
from cuca.batch.rows import check_is_file
from cuca.batch.tables import delimited, json_lines
from cuca.batch.tables.table import Column, Table, TextOptions

_FORMATS = {
    **dict.fromkeys((".csv", ".txt"), "csv"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
}


def is_table(path: Path) -> bool:
    """Whether its name rules out a file in OpenAI's batch format."""
    return path.suffix.lower() in (".csv", ".tsv", ".tab", ".parquet", ".pq", ".xlsx")


def _format(path: Path) -> str:
    if (found := _FORMATS.get(path.suffix.lower())) is None:
        raise ConfigError(
            f"a table's name must end in .csv, .tsv, .parquet or .jsonl, unlike {path}. "
            "From a spreadsheet, save it as CSV"
        )
    if found == "parquet":
        require("tables", "pyarrow")
    return found


def open_table(path: Path, output: Path, names: Sequence[str], options: TextOptions) -> Table:
    """Also refuses at the start what could not be written to `output` at the end.

    `names` are the columns that the prompt asks for, which help to find a header.
    """
    check_is_file(path)
    kind, written = _format(path), _format(output)
    if options.delimiter and kind not in ("csv", "tsv") and written != "csv":
        raise ConfigError(f"--delimiter is for CSV, and neither {path} nor {output} is")
    table = _open(path, kind, names, options)
    name, count = Counter(column.name for column in table.columns).most_common(1)[0]
    if written in ("parquet", "jsonl") and count > 1:
        raise ConfigError(
            f"{path} has {count} columns {f'named `{name}`' if name else 'with no name'}, "
            f"which {output} cannot hold: name them apart, or write CSV"
        )
    return table


def _open(path: Path, kind: str, names: Sequence[str], options: TextOptions) -> Table:
    if kind in ("csv", "tsv"):
        return delimited.DelimitedTable(path, names, options)
    if options.header_line or (options.encoding and kind == "parquet"):
        flag = "--header-line" if options.header_line else "--encoding"
        raise ConfigError(f"{flag} does not apply to a file such as {path}")
    if kind == "jsonl":
        return json_lines.JsonLinesTable(path, options.encoding)
    from cuca.batch.tables.parquet import ParquetTable

    return ParquetTable(path)


def write_table(
    draft: Path,
    output: Path,
    source: Table,
    added: list[Column],
    answers: Iterable[list[Any]],
    delimiter: str | None,
) -> None:
    """Writes each row of `source` and then its answer to `draft`, in the format of `output`."""
    kind = _format(output)
    if kind == "jsonl":
        json_lines.write(draft, source, added, answers)
    elif kind == "parquet":
        from cuca.batch.tables import parquet

        parquet.write(draft, source, added, answers)
    else:
        delimited.write(draft, source, added, answers, "\t" if kind == "tsv" else delimiter or ",")
