"""The file of results, which is also the record of what is done: there is no other state.

For a job on a table it is the journal, and also notes the digest of each table written from it.
"""

from __future__ import annotations

import glob
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from cuca import ConfigError
from cuca.batch.rows import Row
from cuca.protocols import ApiError
from cuca.protocols.wire import Json, to_json
from cuca.sources.cache import clear_partials, replacing, try_lock

FORMAT = 1
_ROW_START = b'{"id":"batch_req_'
_SYNC_S = 5.0  # a kill loses nothing that was written; a power cut, at most this much


def _open_alone(path: Path) -> BinaryIO:
    file = path.open("a+b")
    if not try_lock(file):
        file.close()
        raise ConfigError(f"another job is writing to {path}")
    return file


def _table_line(digest: str) -> bytes:
    note = {"id": "batch_req_table", "error": None, "cuca_format": FORMAT, "cuca_table": digest}
    return to_json(note).encode() + b"\n"


class Results:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise ConfigError(f"the output {path} must be a file, so that the job can resume")
        self._path = path.resolve()
        self._file = _open_alone(self._path)
        clear_partials(self._path.parent, glob.escape(self._path.name))
        self._synced = time.monotonic()
        self._whole_bytes = 0  # up to the end of the last whole row
        self.tables: set[str] = set()  # as far as `earlier` has read
        self.is_finished = False  # no result has come since the last of those

    def earlier(self) -> Iterator[tuple[Json, bytes]]:
        """The rows of earlier runs, but for a last one that was cut."""
        self._file.seek(0)
        self._whole_bytes = 0
        for number, line in enumerate(self._file, 1):
            start = line.rstrip(b"\0")[: len(_ROW_START)]
            if not line.endswith(b"\n") and _ROW_START.startswith(start):
                return
            self._whole_bytes += len(line)
            if not line.strip():
                continue
            row = self._parsed(line, number)
            self.is_finished = "cuca_table" in row
            if self.is_finished:
                self.tables.add(row["cuca_table"])
            else:
                yield row, line

    def places(self) -> Iterator[tuple[str, int]]:
        """Each result's id, and the byte at which its line starts."""
        return ((row["id"], self._whole_bytes - len(line)) for row, line in self.earlier())

    def line_at(self, start: int) -> bytes:
        self._file.seek(start)
        return self._file.readline()

    def note_table(self, digest: str) -> None:
        """After `earlier` has been read to its end."""
        if not self.is_finished or digest not in self.tables:
            self._file.write(_table_line(digest))
            self._sync()

    def _parsed(self, line: bytes, number: int) -> Json:
        try:
            row: Json = json.loads(line)
            version, _, _ = row["cuca_format"], row["id"], row["error"]
        except (ValueError, KeyError, TypeError):
            raise ConfigError(
                f"line {number} of {self._path} is not a result of `cuca batch`: "
                "choose another --output"
            ) from None
        if version != FORMAT:
            raise ConfigError(f"{self._path} has the format {version}, which needs a newer cuca")
        return row

    def drop_cut_row(self) -> None:
        """After `earlier` has been read to its end."""
        self._file.truncate(self._whole_bytes)

    def keep_only(self, wanted: Callable[[Json], bool]) -> None:
        with replacing(self._path) as draft:
            with draft.open("wb") as file:
                file.writelines(map(_table_line, self.tables))
                file.writelines(line for row, line in self.earlier() if wanted(row))
            shutil.copymode(self._path, draft)
            self._file.close()
        self._file = _open_alone(self._path)

    def write(self, row: Row, outcome: Json | ApiError, context_length: int) -> None:
        status, body, error = 200, outcome, None
        if isinstance(outcome, ApiError):
            status, body = outcome.status, outcome.body(row.route)
            code = outcome.code or ("server_error" if status >= 500 else "invalid_request")
            error = {"code": code, "message": f"line {row.line}: {outcome}", "line": row.line}
        response = {"status_code": status, "request_id": row.id, "body": body}
        result = {
            "id": row.id,
            "custom_id": row.custom_id,
            "response": None if row.problem else response,
            "error": error,
            "cuca_format": FORMAT,
            "cuca_context_length": context_length,
        }
        self._file.write(to_json(result).encode() + b"\n")
        self._file.flush()
        if time.monotonic() > self._synced + _SYNC_S:
            self._sync()

    def _sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def close(self) -> None:
        with self._file:
            self._sync()
