"""Writing that a kill or a full disk cannot spoil."""

from __future__ import annotations

import glob
import os
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from cuca.errors import ConfigError, ModelFileError

_PARTIAL = "." + "[0-9a-f]" * 8 + ".partial"  # a pattern: what `replacing` adds to a file's name


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in any error of the file system."""
    try:
        yield
    except OSError as error:
        raise ModelFileError(f"{path} cannot be written: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only if the block ends well.

    What a killed writer of the same path left behind is deleted first.
    """
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with writing(path):
            clear_partials(path.parent, glob.escape(path.name))
            with open(partial, "xb") as held:
                try_lock(held)
                yield partial
                os.fsync(held.fileno())
                if sys.platform == "win32":  # it cannot rename an open file
                    held.close()
                os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def clear_partials(folder: Path, names: str = "*") -> None:
    """Deletes what killed writers left of the files that match the pattern `names`."""
    for path in folder.glob(names + _PARTIAL):
        with suppress(OSError):
            with open(path, "r+b") as file:
                abandoned = try_lock(file)
            if abandoned:
                path.unlink()  # Windows refuses while its writer has it open


def try_lock(file: IO[bytes]) -> bool:
    """Locks `file` until it is closed or the process dies. False where another holds the lock."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # any other error comes from a file system without locks
            return not isinstance(error, BlockingIOError)
    return True


def refuse_to_replace(output: Path, inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Raises if `output` is one of `inputs`, under any name or link."""
    for path in map(os.path.expanduser, inputs):
        if output.exists() and os.path.exists(path) and output.samefile(path):
            raise ConfigError(f"the output cannot be the input {path}: name another file")
