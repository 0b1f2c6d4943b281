"""Reads piped input, however late it comes, without hanging on a pipe that nobody will write to.

`slow | cuca run MODEL PROMPT` must wait for `slow`. But editors, agents and CI runners start a
command with a pipe of their own for stdin, hold it open, and never use it.
"""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread

from cuca.cli.flags import decoded
from cuca.cli.output import note
from cuca.errors import ConfigError

PATIENCE_S = 3.0


def read_piped(required: bool) -> str:
    """All of stdin. Unless it is `required`, a silent pipe of the calling program's is left."""
    first: SimpleQueue[bytes] = SimpleQueue()

    def read_first() -> None:
        try:
            first.put(os.read(sys.stdin.fileno(), 1 << 16))
        except OSError:  # Not open for reading, as under nohup.
            first.put(b"")

    Thread(target=read_first, daemon=True).start()
    try:
        data = first.get(timeout=PATIENCE_S)
    except Empty:
        if not required and _is_the_callers(os.fstat(sys.stdin.fileno())):
            note("warning: going on without input, as the calling program sent none (see --stdin)")
            return ""
        note("Waiting for piped input. If there is none, close stdin, as with `< /dev/null`")
        data = first.get()
    try:
        return decoded(data and data + sys.stdin.buffer.read()).rstrip("\n")
    except UnicodeDecodeError as error:
        raise ConfigError(f"the piped input is not UTF-8 text: {error}") from None


def file_or_piped(file: Path | None, if_neither: str) -> str:
    """The text of `file`, or else of stdin. A terminal is refused, with the message given."""
    if file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise ConfigError(if_neither)
    try:
        return decoded(file.read_bytes()) if file else read_piped(required=True)
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file} is not UTF-8 text: {error}") from None


def _is_the_callers(stdin: os.stat_result) -> bool:
    """Whether a process that started this one holds the pipe's other end. In a shell's pipeline
    none does. Only Linux tells: elsewhere every pipe counts as a pipeline's."""
    if stat.S_ISSOCK(stdin.st_mode):  # what Node.js gives its children
        return True
    process = Path("/proc/self")
    with suppress(OSError):  # past the first process, or at another user's
        while True:
            for link in (process / "fd").iterdir():
                with suppress(FileNotFoundError):  # closed meanwhile
                    writes = link.lstat().st_mode & stat.S_IWUSR
                    if writes and os.readlink(link) == f"pipe:[{stdin.st_ino}]":
                        return True
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            process = Path("/proc", parent.decode())
    return False
