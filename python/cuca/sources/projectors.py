"""Where a model's vision projector is: beside it, in its repository, or in its checkpoint."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from cuca._paths import cache_dir
from cuca._runtime import native_for
from cuca.config import LocalModelConfig
from cuca.errors import CucaError, DownloadError
from cuca.graph import Source
from cuca.sources.files import Files, Folder, Outline, Watch
from cuca.sources.gguf_names import is_companion
from cuca.sources.names import parse

if TYPE_CHECKING:
    from cuca.sources.hub import Repository, Selection

# The words of a file's name that do not tell which model it is of.
_FILLERS = re.compile(
    r"(?<![a-z0-9])(ud|i1|[it]?q[0-9]\w*|b?fp?(16|32)|(mx|nv)fp4\w*|mmproj|model|gguf"
    r"|[0-9]{5}-of-[0-9]{5})(?![a-z0-9])|[^a-z0-9]"
)
_BEST_FIRST = ("(?<!b)f16", "bf16", "q8_0", "f32")


@dataclass(frozen=True)
class Offer:
    """A projector that may be a model's."""

    name: str
    header: Callable[[], Source]  # it fetches no weights
    fetch: Callable[[Watch], Path]
    remote: bool = False  # whether `fetch` has yet to download it


@dataclass(frozen=True)
class Found:
    """For a config's `projector`: the file that "auto" has led to. It still counts as "auto"."""

    path: Path

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def is_auto(config: LocalModelConfig) -> bool:
    return config.projector == "auto" or isinstance(config.projector, Found)


def offers(found: Path | Selection, origin: str, config: LocalModelConfig) -> Iterator[Offer]:
    """Those that come with a model's file or checkpoint, the likeliest first."""
    if isinstance(found, Path):
        if found.is_dir():
            yield from _of_checkpoint(Folder(found), lambda: found, origin, config)
        else:
            yield from _beside(found)
    elif found.is_checkpoint:
        yield from _of_checkpoint(found.repository, found.download, origin, config)
    else:
        try:
            listed = found.repository.names
        except DownloadError:  # the Hub has just answered for the model, and may not again
            listed = found.repository.cached_names()
        model = found.names[0]
        # Some repositories hold several models, each with a projector of its name.
        names = sorted(_projectors(listed), key=lambda name: not _named_alike(name, model))
        yield from (_in_repository(found.repository, name) for name in names)


def named(
    source: str | os.PathLike[str], config: LocalModelConfig, watch: Watch
) -> Iterator[Offer]:
    """A file, or those of a folder, a repository or a checkpoint, the likeliest first."""
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path) and (files := _projectors(os.listdir(path))):
        yield from (_at(path / file) for file in files)
        return
    name = parse(source)
    if isinstance(name, Path):
        yield from offers(name, os.path.abspath(name), config) if name.is_dir() else [_at(name)]
        return
    from cuca.sources import hub

    repository = hub.Repository(name, config.hf_token, watch)
    try:
        listed = _projectors(repository.names)
    except DownloadError:
        listed = []  # `find` says why, or falls back on the cache
    if listed and not name.file:
        files = [file for file in listed if (name.quant or "").lower() in file.lower()]
        yield from (_in_repository(repository, file) for file in files)
        return
    found = hub.find(name, config.hf_token, watch)
    if not name.file:
        yield from offers(found, str(name), config)
    else:
        yield _at(found) if isinstance(found, Path) else _in_repository(repository, name.file)


def _is_projector(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower() and name.lower().endswith(".gguf")


def _at(path: Path) -> Offer:
    return Offer(str(path), partial(native_for().Gguf, path, projector=True), lambda _: path)


def _in_repository(repository: Repository, name: str) -> Offer:
    def fetch(watch: Watch) -> Path:
        return repository.watched(watch).download([name]) / name

    header = partial(Outline.of_gguf, repository, [name], projector=True)
    return Offer(f"{repository}/{name}", header, fetch, remote=True)


def _of_checkpoint(
    files: Files, download: Callable[[], Path], origin: str, config: LocalModelConfig
) -> Iterator[Offer]:
    from cuca.sources import converted
    from cuca.sources.checkpoint import ProjectorConversion, has_tower

    format = config.quantize or "q8_0"

    def fetch(watch: Watch) -> Path:
        return converted.obtain(Folder(download()), origin, format, cache_dir(config), watch, True)

    if has_tower(files):
        yield Offer(origin, lambda: ProjectorConversion(files, format).outline(), fetch)


def _beside(model: Path) -> Iterator[Offer]:
    """A folder may hold many models, and two of one size take each other's projector unnoticed.

    So one counts only if its name is the model's, in the file's name or inside the file, or if the
    folder has no other model.
    """
    folder = model.absolute().parent
    # A repository keeps large models in folders such as `Q4_K_M`, and its projectors above those.
    for place in [folder] if _telling(folder.name) else [folder, folder.parent]:
        names: list[str] = []
        with suppress(OSError):
            names = [name for name in os.listdir(place) if name.lower().endswith(".gguf")]
        alone = all(is_companion(name) or _telling(name) == _telling(model.name) for name in names)
        for name in sorted(_projectors(names), key=lambda name: not _named_alike(name, model.name)):
            if alone or _named_alike(name, model.name) or _titled_alike(place / name, model):
                yield _at(place / name)


def _projectors(names: Collection[str]) -> list[str]:
    def rank(name: str) -> tuple[list[bool], str]:
        return [not re.search(format, name.lower()) for format in _BEST_FIRST], name

    return sorted(filter(_is_projector, names), key=rank)


def _telling(name: str) -> str:
    return _FILLERS.sub("", PurePosixPath(name).name.lower())


def _named_alike(projector: str, model: str) -> bool:
    return bool(_telling(projector)) and _telling(projector) in _telling(model)


def _titled_alike(projector: Path, model: Path) -> bool:
    with suppress(CucaError):
        files = native_for().Gguf(projector, projector=True), native_for().Gguf(model)
        ours, theirs = (_telling(str(file.metadata().get("general.name", ""))) for file in files)
        return bool(ours) and ours == theirs
    return False
