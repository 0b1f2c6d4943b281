"""Finds the rows that are still to do, and keeps a service busy with them."""

from __future__ import annotations

import asyncio
import math
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuca import ConfigError, CucaError
from cuca.batch.context import may_be_limited, token_ceiling
from cuca.batch.results import Results
from cuca.batch.rows import Row, read_rows
from cuca.batch.settings import Settings
from cuca.protocols import ApiError
from cuca.protocols.served import cancel
from cuca.protocols.wire import Json
from cuca.sources.cache import refuse_to_replace

_MOST_FAULTS = 16  # in a row, before the fault is taken to be the engine's and not the rows'
_EITHER_ID = "id = :id OR id_of_0_1 = :id"
_TABLE = """CREATE TABLE rows (
    id TEXT PRIMARY KEY,
    id_of_0_1 TEXT UNIQUE,
    name BLOB UNIQUE,
    line INT,
    ceiling REAL,          -- the most tokens that it asks for
    done INT DEFAULT 0,
    failed INT DEFAULT 0,
    limited_at INT         -- the context length that cut or refused it; 0 where that is unknown
)"""


@dataclass
class Tally:
    total: int = 0
    done: int = 0
    failed: int = 0  # among those done
    resumed: int = 0  # done by earlier runs


class Job:
    """Making one checks both files. The index of rows is on disk, so memory does not grow."""

    def __init__(self, source: Path, output: Path, settings: Settings) -> None:
        refuse_to_replace(output, [source])
        self._source, self._settings, self._results_path = source, settings, output
        self.tally = Tally()
        with ExitStack() as stack:
            # With no name it is a temporary file that even a kill does not leave behind.
            self._index = stack.enter_context(closing(sqlite3.connect("")))
            self._index.executescript(f"PRAGMA cache_size = -512; {_TABLE}")
            self._list_rows()
            self._results = stack.enter_context(closing(Results(output)))
            self._resume()
            self.close = stack.pop_all().close

    def _rows(self) -> Iterator[Row]:
        return read_rows(self._source, self._settings)

    def _list_rows(self) -> None:
        for row in self._rows():
            name = row.custom_id and row.custom_id.encode(errors="surrogatepass")
            try:
                facts = (
                    row.id,
                    row.id_of_0_1,
                    name,
                    row.line,
                    token_ceiling(row, self._settings.defaults),
                )
                self._index.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, 0, 0, NULL)", facts)
            except sqlite3.IntegrityError:
                (first,) = self._index.execute(
                    "SELECT line FROM rows WHERE name = ?", (name,)
                ).fetchone()
                raise ConfigError(
                    f"the custom_id {row.custom_id!r} is on both line {first} and line {row.line} "
                    f"of {self._source}"
                ) from None
            self.tally.total += 1

    def _resume(self) -> None:
        """Errors for rows that were since corrected, and faults of the engine's, are done again."""
        stale = False
        for result, _ in self._results.earlier():
            error, known = result["error"], self._state(result["id"])
            if known is None and error is None:
                raise self._foreign(result)
            if known is None or (error and error["code"] == "server_error"):
                stale = True
            elif not known:
                self._mark_done(result)
        self._results.drop_cut_row()
        self._settle(stale)

    def _foreign(self, result: Json) -> ConfigError:
        return ConfigError(
            f"{self._results_path} has an answer to {result.get('custom_id')!r} from another "
            "request, model or set of flags: choose another --output, or remove that line"
        )

    def _mark_done(self, result: Json) -> None:
        (ceiling,) = self._ask(f"SELECT ceiling FROM rows WHERE {_EITHER_ID}", id=result["id"])
        limited = may_be_limited(result, ceiling)
        self._ask(
            f"UPDATE rows SET done = 1, failed = :failed, limited_at = :at WHERE {_EITHER_ID}",
            id=result["id"],
            failed=result["error"] is not None,
            at=result.get("cuca_context_length", 0) if limited else None,
        )

    def _settle(self, stale: bool) -> None:
        """Counts what earlier runs did. With `stale`, drops the results that no longer count."""
        done, failed = self._ask("SELECT COUNT(*), TOTAL(failed) FROM rows WHERE done")
        self.tally.done, self.tally.resumed, self.tally.failed = done, done, int(failed)
        if stale:
            self._results.keep_only(lambda result: bool(self._state(result["id"])))

    def _ask(self, query: str, **values: object) -> Any:
        return self._index.execute(query, values).fetchone()

    def _state(self, identifier: str) -> bool | None:
        """Whether a row is done, or None if the input has no such row."""
        found = self._ask(f"SELECT done FROM rows WHERE {_EITHER_ID}", id=identifier)
        return bool(found[0]) if found else None

    def has_work(self, context_length: int | None) -> bool:
        """Whether a model with this context has rows to answer. `None` is any context."""
        query = "SELECT 1 FROM rows WHERE NOT done OR limited_at < :context"
        return bool(self._ask(query, context=context_length or math.inf))

    def _unchanged_rows(self) -> Iterator[Row]:
        count = 0
        for count, row in enumerate(self._rows(), 1):  # noqa: B007
            if self._state(row.id) is None:
                raise ConfigError(f"line {row.line} of {self._source} changed during the job")
            yield row
        if count != self.tally.total:
            raise ConfigError(f"{self._source} changed during the job")

    async def run(
        self,
        answer: Callable[[str, Json], Awaitable[Json]],
        at_once: int,
        context_length: int,
        on_row: Callable[[Tally], object] = id,
    ) -> None:
        """Only this process writes, and only once a row is answered, so none is written twice."""
        again = "UPDATE rows SET done = 0 WHERE limited_at < ?"
        self._settle(stale=self._index.execute(again, (context_length,)).rowcount > 0)
        rows, faults = (row for row in self._unchanged_rows() if not self._state(row.id)), 0

        async def work() -> None:
            nonlocal faults
            for row in rows:
                outcome: Json | ApiError
                try:
                    outcome = row.problem or await answer(row.route, row.body)
                    faults = 0
                except ApiError as error:
                    if error.status == 429:
                        raise CucaError(f"line {row.line} needs a larger --max-queue") from None
                    outcome = error
                    faults += error.status >= 500 and error.code is None
                    if error.status == 503 or faults >= _MOST_FAULTS:
                        raise CucaError(f"the job stopped at line {row.line}: {error}") from None
                self._results.write(row, outcome, context_length)
                self.tally.done += 1
                self.tally.failed += isinstance(outcome, ApiError)
                on_row(self.tally)

        workers = [asyncio.create_task(work()) for _ in range(at_once)]
        try:
            await asyncio.gather(*workers)
        finally:
            await cancel(*workers)
