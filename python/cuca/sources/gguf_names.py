"""What the names of GGUF files tell: shards, and files that are no model."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

_SHARD = re.compile(r"-[0-9]{5}-of-([0-9]{5})(?=\.gguf$)")
_COMPANION = re.compile(r"mmproj|imatrix\.gguf$|(^|/)mtp[-/]", re.IGNORECASE)


def is_companion(file: str) -> bool:
    """Whether it is published beside a model, and is not one."""
    return bool(_COMPANION.search(file))


def projector_path(model: Path) -> Path:
    """Where a conversion puts the projector of the model that it writes to `model`."""
    return model.with_name(f"mmproj-{model.name}")


def stem(file: str) -> str:
    """Without a shard's number and `.gguf`."""
    return _SHARD.sub("", file)[: -len(".gguf")]


def shards(file: str) -> list[str]:
    """All files of the set that `file` belongs to, the first one first."""
    match = _SHARD.search(file)
    count = int(match[1]) if match else 0
    return [_SHARD.sub(f"-{i + 1:05}-of-{count:05}", file) for i in range(count)] or [file]


def gguf_sets(files: Iterable[str]) -> list[str]:
    """The first file of each GGUF file or shard set."""
    ggufs = (file for file in files if file.lower().endswith(".gguf"))
    return sorted({_SHARD.sub(r"-00001-of-\1", file) for file in ggufs})
