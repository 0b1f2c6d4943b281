"""The cache of converted checkpoints.

An entry is `NAME.gguf` and `NAME.json`, a record that is written last. There is one entry for each
source and format, which a changed checkpoint replaces. Its projector is a second entry.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from cuca._runtime import native_for
from cuca.sources.cache import clear_partials, replacing, writing
from cuca.sources.checkpoint import Conversion, ProjectorConversion, needed_files
from cuca.sources.files import Folder, Outline, Watch
from cuca.sources.gguf_names import projector_path

log = logging.getLogger(__name__)
# Counts changes to the record. `_is_current` notices those to what a conversion writes.
VERSION = 1
_PROJECTOR = "mmproj "  # before the format, in a projector's record


@dataclass(frozen=True)
class Record:
    version: int
    source: str
    format: str
    checkpoint: str  # a digest of its files' names, sizes and times
    size: int
    modified_ns: int
    crc32: int

    @classmethod
    def of(cls, model: Path) -> Record | None:
        try:
            return cls(**json.loads(model.with_suffix(".json").read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError):
            return None


def obtain(
    folder: Folder, source: str, format: str, cache: Path, watch: Watch, projector: bool = False
) -> Path:
    """The conversion of the checkpoint in `folder`, made now unless a sound one is there.

    It is of the language model, or else of the `projector`.
    """
    label = re.sub(r"[^A-Za-z0-9._-]+", "_", Path(source).name)[:60].lstrip(".")
    model = cache / f"converted-v{VERSION}" / f"{label}-{_digest(source)}-{format}.gguf"
    checkpoint = _fingerprint(folder)
    conversion = (ProjectorConversion if projector else Conversion)(folder, format)
    if projector:
        model, format = projector_path(model), _PROJECTOR + format

    def is_usable() -> bool:
        return _is_sound(model, checkpoint, watch) and _is_current(model, conversion.outline())

    if is_usable():
        return model
    _clear_abandoned(model.parent)
    with _locked(model, watch):
        if is_usable():  # made by whoever held the lock
            return model
        log.info("converting %s to %s", source, format)
        _delete(model)
        conversion.write(model, source, watch)
        status = model.stat()
        record = Record(
            VERSION,
            source,
            format,
            checkpoint,
            status.st_size,
            status.st_mtime_ns,
            _crc(model, watch),
        )
        with replacing(model.with_suffix(".json")) as partial:
            partial.write_text(json.dumps(asdict(record), indent=2))
    return model


def entries(cache: Path) -> Iterator[tuple[Path, Record]]:
    """The language models."""
    for model in sorted(cache.glob("converted-v*/*.gguf")):
        if (record := Record.of(model)) and not str(record.format).startswith(_PROJECTOR):
            yield model, record


def remove(model: Path) -> None:
    with _locked(model, Watch()):
        _delete(projector_path(model))
        _delete(model)
    _clear_abandoned(model.parent)


def _delete(model: Path) -> None:
    for path in (model.with_suffix(".json"), model):
        path.unlink(missing_ok=True)


def _clear_abandoned(folder: Path) -> None:
    """Deletes what killed conversions left: partial files, and models that got no record."""
    clear_partials(folder)
    for model in folder.glob("*.gguf"):
        # The lock is busy, which is an `OSError` too, while its writer lives.
        with suppress(OSError), filelock.FileLock(model.with_suffix(".lock"), timeout=0):
            if not model.with_suffix(".json").exists():
                model.unlink()


def _is_current(model: Path, wanted: Outline) -> bool:
    """An earlier version may have left out a key or a tensor that changes the results."""
    file = native_for().Gguf(model, projector=wanted.keys.get("general.type") == "mmproj")
    keys = file.metadata()

    def has(key: str, value: Any) -> bool:
        found = keys.get(key)
        if found is None or np.asarray(value).dtype.kind != "f":
            return np.array_equal(found, value)
        return np.array_equal(np.float32(found), np.float32(value))

    return file.tensors().keys() == wanted.table.keys() and all(starmap(has, wanted.keys.items()))


def _is_sound(model: Path, checkpoint: str, watch: Watch) -> bool:
    record = Record.of(model)
    if record is None or (record.version, record.checkpoint) != (VERSION, checkpoint):
        return False
    with suppress(OSError):
        status = model.stat()
        # Only a file that was touched or copied since it was made is read through.
        untouched = status.st_mtime_ns == record.modified_ns
        return status.st_size == record.size and (untouched or _crc(model, watch) == record.crc32)
    return False


@contextmanager
def _locked(model: Path, watch: Watch) -> Iterator[None]:
    """The system releases the lock if its holder is killed."""
    with writing(model):
        model.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(model.with_suffix(".lock"))
        while not lock.is_locked:
            watch.check()
            with suppress(filelock.Timeout):
                lock.acquire(timeout=0.2)
        try:
            yield
        finally:
            lock.release()


def _fingerprint(folder: Folder) -> str:
    # In the Hub's cache a file's real path is its hash, which a new commit need not change.
    paths = [(name, os.path.realpath(folder.path / name)) for name in needed_files(folder.names)]
    return _digest(
        [(*pair, os.stat(pair[1]).st_size, os.stat(pair[1]).st_mtime_ns) for pair in paths]
    )


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _crc(path: Path, watch: Watch) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(2**24):
            watch.check()
            crc = zlib.crc32(block, crc)
    return crc
