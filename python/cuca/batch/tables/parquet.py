"""Parquet, through pyarrow. From one such file to another, columns keep their types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cuca import ConfigError
from cuca import _limits as limits
from cuca.batch.tables.table import Column, Record, Table, as_text

_ROWS = 1024  # read at a time
_GROUP_BYTES = 1 << 20  # of a row group that is written, before compression
_TYPES = {
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "string": pa.string(),
    "json": pa.string(),
    "vector": pa.list_(pa.float32()),
}


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self.schema = file.schema_arrow
            if not file.metadata.num_rows:
                raise ConfigError(f"{path} has no rows")
        limits.COLUMNS.check(str(path), len(self.schema))
        self.columns = [Column(name, "json") for name in self.schema.names]

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        # Without a buffer's size, pyarrow reads a whole row group at once.
        with self.path.open("rb") as stream:
            try:
                yield pq.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                raise ConfigError(f"{self.path} cannot be read as Parquet: {error}") from None

    def batches(self) -> Iterator[Any]:
        with self._opened() as file:
            yield from file.iter_batches(_ROWS, use_threads=False)

    def records(self, only: Sequence[int] | None = None) -> Iterator[Record]:
        line, places = 1, range(len(self.columns)) if only is None else only
        for batch in self.batches():
            for cells in zip(*(_cells(batch.column(at)) for at in places), strict=True):
                yield Record(line, list(cells))
                line += 1


def _cells(array: Any) -> list[Any]:
    """Arrow spells times itself, as Python's have no nanoseconds, and a float32 in few digits."""
    if pa.types.is_timestamp(array.type) or pa.types.is_time(array.type):
        array = array.cast(pa.string())
    elif pa.types.is_float32(array.type):
        array = array.cast(pa.string()).cast(pa.float64())
    return [None if cell != cell else cell for cell in array.to_pylist()]  # NaN is a missing value


def write(path: Path, source: Table, added: list[Column], answers: Iterable[list[Any]]) -> None:
    if isinstance(source, ParquetTable):
        schema, own = source.schema, (batch.columns for batch in source.batches())
    else:
        schema, records = pa.schema(map(_field, source.columns)), source.records()
        chunks = iter(lambda: [record.cells for record in islice(records, _ROWS)], [])
        own = (_arrays(source.columns, chunk) for chunk in chunks)
    schema, answers = pa.schema([*schema, *map(_field, added)], schema.metadata), iter(answers)
    with path.open("wb") as stream, pq.ParquetWriter(stream, schema) as writer:
        group: list[Any] = []
        for arrays in own:
            arrays += _arrays(added, list(islice(answers, len(arrays[0]))))
            group.append(pa.RecordBatch.from_arrays(arrays, schema=schema))
            if sum(batch.nbytes for batch in group) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group.clear()
        if group:
            writer.write_table(pa.Table.from_batches(group))
        list(answers)  # to their end, where they check that the input has not changed


def _field(column: Column) -> Any:
    item = _TYPES[column.kind.removesuffix("[]")]
    return pa.field(column.name, pa.list_(item) if column.kind.endswith("[]") else item)


def _arrays(columns: list[Column], rows: list[list[Any]]) -> list[Any]:
    return [
        pa.array([_fitted(row[at], column.kind) for row in rows], _field(column).type)
        for at, column in enumerate(columns)
    ]


def _fitted(cell: Any, kind: str) -> Any:
    if cell is None:
        return None
    if kind.endswith("[]"):
        return [_fitted(item, kind[:-2]) for item in cell]
    if kind in ("string", "json"):  # JSON can hold a lone surrogate, and UTF-8 cannot
        return as_text(cell).encode(errors="backslashreplace")
    return cell
