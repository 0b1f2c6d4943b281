"""A job on a table. Answers go to a journal as they come, and the table is written at the end."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from cuca import ConfigError
from cuca.batch.job import Job
from cuca.batch.rows import Row, row_id
from cuca.batch.settings import Settings
from cuca.batch.tables.formats import write_table
from cuca.batch.tables.table import Column
from cuca.batch.tables.tasks import Prompt, Task
from cuca.protocols import ApiError
from cuca.protocols.wire import Json
from cuca.sources.cache import refuse_to_replace, replacing

log = logging.getLogger("cuca.batch")


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.journal")


class TableJob(Job):
    """A row is known by its request and not by its place, so the input may be sorted or grow."""

    def __init__(self, prompt: Prompt, task: Task, output: Path, settings: Settings) -> None:
        self._prompt, self._task, self._output = prompt, task, output
        self._table, self._journal = prompt.table, journal_of(output)
        error, *others = self._named_apart([Column("error"), *task.columns])
        self._added = [*others, error]
        refuse_to_replace(output, [self._table.path])
        if not self._journal.exists():
            self._check_output(set())
        super().__init__(self._table.path, self._journal, settings)

    def _named_apart(self, columns: list[Column]) -> list[Column]:
        """No column of the input is replaced: a second `reply` is `reply_2`."""
        taken, named = {column.name.casefold() for column in self._table.columns}, []
        for wanted, kind in columns:
            name, count = wanted, 1
            while name.casefold() in taken:
                count += 1
                name = f"{wanted}_{count}"
            if count > 1:
                log.info("The name `%s` is taken, so the new column is `%s`", wanted, name)
            taken.add(name.casefold())
            named.append(Column(name, kind))
        return named

    def _check_output(self, written: set[str]) -> None:
        """Only an empty file may be replaced, or one that has a digest in `written`."""
        output = self._output
        if output.exists() and not output.is_file():
            raise ConfigError(f"the output {output} must be a file")
        if output.exists() and output.stat().st_size and _digest(output) not in written:
            raise ConfigError(
                f"{output} exists, and is not as this job wrote it: choose another --output, "
                "or delete it"
            )

    def _rows(self) -> Iterator[Row]:
        with closing(sqlite3.connect("")) as seen:  # on disk, as the index of rows is
            seen.executescript(
                "PRAGMA cache_size = -512;"
                "CREATE TABLE seen (request TEXT PRIMARY KEY, count INT) WITHOUT ROWID"
            )
            for line, messages in self._prompt.rows():
                problem = messages if isinstance(messages, ApiError) else None
                body = {} if isinstance(messages, ApiError) else self._task.body(messages)
                request = row_id([self._task.route, body, str(problem), self._settings.text])
                found = seen.execute("SELECT count FROM seen WHERE request = ?", (request,))
                (before,) = found.fetchone() or (0,)  # equal rows above this one
                seen.execute("REPLACE INTO seen VALUES (?, ?)", (request, before + 1))
                name = f"{request}_{before}"
                yield Row(line, name, name, None, self._task.route, body, problem)

    def _resume(self) -> None:
        for _ in self._results.earlier():
            pass
        self._check_output(self._results.tables)
        # To delete a finished table is the way to start another job under its name.
        is_deleted = self._results.is_finished and not self._output.exists()
        if is_deleted and any(self._state(r["id"]) is None for r, _ in self._results.earlier()):
            self._results.keep_only(lambda result: self._state(result["id"]) is not None)
        super()._resume()

    def _foreign(self, result: Json) -> ConfigError:
        files = [path for path in (self._output, self._journal) if path.exists()]
        return ConfigError(
            f"{self._journal} has answers from another prompt, model or set of flags, or to rows "
            f"that {self._table.path} no longer has: choose another --output, or to start again "
            f"delete {' and '.join(map(str, files))}"
        )

    def write(self, delimiter: str | None = None) -> None:
        """Once every row is done, writes the table. A kill leaves the old one or the new one."""
        self._index.execute("CREATE TABLE places (id TEXT PRIMARY KEY, start INT) WITHOUT ROWID")
        self._index.executemany("REPLACE INTO places VALUES (?, ?)", self._results.places())
        self.tally.failed = 0  # counted again, with the answers that do not fit their columns
        output = Path(os.path.realpath(self._output))
        with replacing(output) as draft:
            if output.exists():
                shutil.copymode(output, draft)
            write_table(draft, self._output, self._table, self._added, self._answers(), delimiter)
            self._check_output(self._results.tables)  # it may have been edited meanwhile
            self._results.note_table(_digest(draft))

    def _answers(self) -> Iterator[list[Any]]:
        cut = 0
        for row in self._unchanged_rows():
            (start,) = self._ask("SELECT start FROM places WHERE id = :id", id=row.id)
            result = json.loads(self._results.line_at(start))
            try:
                if error := result["error"]:
                    raise ValueError(error["message"].removeprefix(f"line {error['line']}: "))
                answer = result["response"]["body"]
                cells = [*self._task.cells(answer), None]
                cut += any(c["finish_reason"] == "length" for c in answer.get("choices", ()))
            except ValueError as problem:
                self.tally.failed += 1
                cells = [*(None for _ in self._task.columns), str(problem)]
            yield cells
        if cut:
            log.warning("%d replies were cut, by --max-tokens or by the context", cut)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()
