"""Digests of whole files. A large file's is remembered for as long as the file is untouched."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from cuca.errors import ModelFileError
from cuca.sources.files import Watch

_BLOCK = 2**24  # bytes. Each block is hashed alone, so that several cores share a file.
_THREADS = 8
_HEX_DIGITS = 64


def of_files(facts: Sequence[str], files: Sequence[Path], cache: Path, watch: Watch) -> str:
    """Of `facts` and the files' contents, in order. Their names and places do not count."""
    return _of_json([facts, [_remembered(file, cache / "digests-1", watch) for file in files]])


def _remembered(file: Path, folder: Path, watch: Watch) -> str:
    try:
        status = file.stat()
    except OSError as error:
        raise ModelFileError(f"{file} cannot be read: {error.strerror}") from error
    if status.st_size <= _BLOCK:
        return _of_file(file, status.st_size, watch)
    # A program can set the time of modification back, but not that of the last change.
    stamp = [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = folder / _of_json(stamp)
    with suppress(OSError, ValueError):
        if len(known := note.read_text("ascii")) == _HEX_DIGITS:
            return known
    found = _of_file(file, status.st_size, watch)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        note.write_text(found, "ascii")
    return found


def _of_file(file: Path, size: int, watch: Watch) -> str:
    def of_block(start: int) -> bytes:
        with file.open("rb") as opened:
            opened.seek(start)
            return hashlib.sha256(opened.read(_BLOCK)).digest()

    whole, pool = hashlib.sha256(), ThreadPoolExecutor(_THREADS)
    try:
        for count, block in enumerate(pool.map(of_block, range(0, size, _BLOCK)), 1):
            whole.update(block)
            watch.report("checksum", min(count * _BLOCK, size), size)
    finally:
        pool.shutdown(cancel_futures=True)
    return whole.hexdigest()


def _of_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
