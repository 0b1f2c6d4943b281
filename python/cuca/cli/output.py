"""What commands print: results to stdout, and all else to stderr."""

from __future__ import annotations

import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import cuca

# Control characters but tab and newline. Text from a model or a file must not drive the terminal.
# The surrogates stand for bytes of a path that are not UTF-8, which cannot be printed.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_STAGES = {
    "download": "Downloading",
    "convert": "Converting",
    "checksum": "Reading weights",
    "upload": "Uploading weights",
    "compile": "Compiling kernels",
    "embed": "Embedding",
    "tune": "Timing tiles",
    "score": "Scoring",
}


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: "" if found[0] == "\r" else ascii(found[0])[1:-1], text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_error(error: object) -> None:
    note("error: " + " ".join(str(error).splitlines()))


def print_json(value: object) -> None:
    """Devices and paths are written as their text."""
    print(json.dumps(value, indent=2, default=str))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that are never cut or wrapped, so that they survive a pipe."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def size(count: int | None) -> str:
    """Bytes, for people."""
    if count is None:
        return "-"
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        note(("warning: " if warning else "") + record.getMessage())


@contextmanager
def progress_bars() -> Iterator[Callable[[cuca.Progress], None]]:
    """Gives an `on_progress` that draws on a terminal's stderr, and shows cuca's log meanwhile."""
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[count]}"),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    tasks: dict[str, progress.TaskID] = {}

    def update(event: cuca.Progress) -> None:
        counts = event.stage in ("compile", "embed", "tune", "score")
        show: Callable[[int], str] = str if counts else size
        count = f"{show(event.done)} of {show(event.total)}" if event.total else show(event.done)
        if event.stage not in tasks:
            tasks[event.stage] = bars.add_task(_STAGES[event.stage], count=count)
        bars.update(
            tasks[event.stage], completed=event.done, total=event.total or None, count=count
        )

    with showing_log(), bars:
        yield update


@contextmanager
def showing_log() -> Iterator[None]:
    logger, handler = logging.getLogger("cuca"), _Notes()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
