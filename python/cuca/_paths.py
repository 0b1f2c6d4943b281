"""Where cuca keeps what it makes."""

from __future__ import annotations

import logging
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from cuca.config import LocalModelConfig

log = logging.getLogger(__name__)


def cache_dir(config: LocalModelConfig) -> Path:
    """`config.cache_dir`, `CUCA_CACHE_DIR`, or the platform's folder. It may not exist yet.

    Where the platform's cannot be made, as in a read-only home, a temporary one stands in.
    """
    if chosen := config.cache_dir or os.environ.get("CUCA_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    usual = platform_cache() / "cuca"
    nearest = next(path for path in (usual, *usual.parents) if os.path.exists(path))
    if usual.is_absolute() and nearest.is_dir() and os.access(nearest, os.W_OK):
        return usual
    private = _private_temporary()
    log.warning("%s cannot be written, so the cache is %s; see CUCA_CACHE_DIR", usual, private)
    return private


def platform_cache() -> Path:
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
