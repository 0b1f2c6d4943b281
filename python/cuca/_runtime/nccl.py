"""Loads PyPI's NCCL, which is on no library path, so that the engine finds it by its bare name."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from pathlib import Path


@functools.cache
def prepare() -> None:
    """Without it the engine takes the system's, or does without."""
    for entry in sys.path:
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(Path(entry).absolute() / "nvidia/nccl/lib/libnccl.so.2"))
            return
