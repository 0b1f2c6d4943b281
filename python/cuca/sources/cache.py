"""Where cuca keeps what it makes, and writing that a kill or a full disk cannot spoil."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cuca.config import LocalModelConfig
from cuca.errors import ModelFileError

log = logging.getLogger(__name__)
PARTIAL = ".partial"


def cache_dir(config: LocalModelConfig) -> Path:
    """`config.cache_dir`, `CUCA_CACHE_DIR`, or the platform's folder. It may not exist yet.

    Where the platform's cannot be made, as in a read-only home, a temporary one stands in.
    """
    if chosen := config.cache_dir or os.environ.get("CUCA_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    usual = _platform_cache() / "cuca"
    nearest = next(path for path in (usual, *usual.parents) if os.path.exists(path))
    if usual.is_absolute() and nearest.is_dir() and os.access(nearest, os.W_OK):
        return usual
    private = _private_temporary()
    log.warning("%s cannot be written, so the cache is %s; see CUCA_CACHE_DIR", usual, private)
    return private


def _platform_cache() -> Path:
    variable, usual = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.path.expanduser(os.environ.get(variable) or usual))


def _private_temporary() -> Path:
    user = getattr(os, "getuid", lambda: 0)()
    path = Path(tempfile.gettempdir(), f"cuca-{user}")
    with suppress(OSError):
        path.mkdir(mode=0o700, exist_ok=True)
        # Another user of the machine could have made it first, to plant files.
        if path.lstat().st_uid == user and not path.is_symlink():
            return path
    return Path(tempfile.mkdtemp(prefix="cuca-"))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in any error of the file system."""
    try:
        yield
    except OSError as error:
        raise ModelFileError(f"{path} cannot be written: {error.strerror or error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only if the block ends well."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with writing(path):
            yield partial
            with open(partial, "r+b") as file:
                os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()
