"""Tells one local model from another, so that a resumed job cannot mix two."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

_SAMPLES, _SAMPLE_BYTES = 64, 4096
_WEIGHTS = (".gguf", ".safetensors")


def fingerprint(source: str | os.PathLike[str]) -> str | None:
    """A digest of samples of the weights, or `None` where this machine has no such files.

    Names will not do: each run of a fine-tuning writes its `model.gguf` or its `final/`.
    """
    path = Path(os.path.expanduser(source))
    files = (
        [f for f in sorted(path.iterdir()) if f.suffix in _WEIGHTS]
        if os.path.isdir(path)
        else [path]
    )
    if not (files := [file for file in files if os.path.isfile(file)]):
        return None
    digest = hashlib.sha256()
    for file in files:
        last = max(file.stat().st_size - _SAMPLE_BYTES, 0)
        with file.open("rb") as opened:
            for sample in range(_SAMPLES + 1):
                opened.seek(last * sample // _SAMPLES)
                digest.update(opened.read(_SAMPLE_BYTES))
    return digest.hexdigest()
