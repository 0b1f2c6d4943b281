"""Models that other programs keep on this machine. They are used in place, and never written to."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cuca._paths import platform_cache
from cuca.sources import ollama
from cuca.sources.gguf_names import is_companion, shards, stem
from cuca.sources.ollama import Modelfile

OLLAMA, LM_STUDIO, LLAMA_CPP = "ollama", "lm-studio", "llama.cpp"
_HUB_FOLDER = re.compile(r"^models--(.+?)--(.+?)/snapshots/[^/]+")


@dataclass(frozen=True)
class Foreign:
    name: str
    program: str
    files: tuple[Path, ...]  # its shards, in order
    modelfile: Modelfile | None = None


def models() -> list[Foreign]:
    return [*_in_ollama(), *_in_folders()]


def in_ollama(name: str) -> Foreign | None:
    return next(_in_ollama(name), None)


def in_folders(name: str) -> Foreign | None:
    """By its whole name, or by its file's name if no other model has that."""
    found, wanted = list(_in_folders()), name.lower().removesuffix(".gguf")
    whole = [model for model in found if model.name.lower() == wanted]
    short = [model for model in found if model.name.lower().rpartition("/")[2] == wanted]
    return whole[0] if whole else short[0] if len(short) == 1 else None


def _in_ollama(only: str | None = None) -> Iterator[Foreign]:
    for name, path, modelfile in ollama.models(only):
        yield Foreign(name, OLLAMA, (path,), modelfile)


def _in_folders() -> Iterator[Foreign]:
    """LM Studio keeps `PUBLISHER/MODEL/FILE`. llama.cpp keeps single files, or the Hub's layout."""
    llama_cpp = Path(os.environ.get("LLAMA_CACHE") or platform_cache() / "llama.cpp")
    places = [(LM_STUDIO, folder, "*/*/") for folder in _lm_studio_folders()]
    places += [(LLAMA_CPP, llama_cpp, ""), (LLAMA_CPP, llama_cpp, "models--*/snapshots/*/")]
    seen = set()
    for program, folder, pattern in places:
        # The shards of a large model often have a folder of their own.
        patterns = [pattern, pattern + "*/"] if pattern else [pattern]
        found = (file for each in patterns for file in glob.glob(each + "*.gguf", root_dir=folder))
        for file in sorted(Path(file).as_posix() for file in found):
            name = _HUB_FOLDER.sub(r"\1/\2", stem(file))
            files = tuple(folder.absolute() / shard for shard in shards(file))
            if not is_companion(file) and name not in seen and all(map(os.path.isfile, files)):
                seen.add(name)
                yield Foreign(name, program, files)


def _lm_studio_folders() -> Iterator[Path]:
    """Its home can be moved, and so can the models within its settings."""
    user = Path(os.path.expanduser("~"))
    homes = [user / ".lmstudio", user / ".cache" / "lm-studio"]
    with suppress(OSError, ValueError):
        homes.insert(0, Path((user / ".lmstudio-home-pointer").read_text("utf-8-sig").strip()))
    for home in filter(Path.is_absolute, homes):
        with suppress(OSError, ValueError, LookupError, TypeError):
            chosen = Path(json.loads((home / "settings.json").read_bytes())["downloadsFolder"])
            if chosen.is_absolute():  # an empty one would mean the working folder
                yield chosen
        yield home / "models"
