"""The models in the Hub's cache, in cuca's own and in other programs' stores, and their removal."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants, scan_cache_dir

from cuca._paths import cache_dir
from cuca.config import LocalModelConfig
from cuca.errors import ConfigError, CucaError, DownloadError, ModelFileError
from cuca.sources import converted, foreign, gguf_names, hub, names, projectors
from cuca.sources.checkpoint import is_checkpoint, needed_files, processor_files, recipe
from cuca.sources.files import Folder, Watch
from cuca.sources.ollama import Modelfile
from cuca.sources.presets import PRESETS

CHECKPOINT, CONVERTED = "checkpoint", "converted "


@dataclass(frozen=True)
class Stored:
    name: str  # a source that loads it
    kind: str  # `gguf`, `checkpoint`, `incomplete`, `converted` and the format, or a program
    path: Path
    size: int
    # For a download: its repository, its name there, and its files in every cached commit.
    repository: str = ""
    file: str = ""
    links: tuple[Path, ...] = ()
    foreign: bool = False  # whether another program keeps it
    modelfile: Modelfile | None = None

    def summary(self) -> dict[str, Any]:
        return {"name": self.name, "kind": self.kind, "size": self.size, "path": str(self.path)}

    def ready(self, config: LocalModelConfig, cancelled: Callable[[], bool]) -> LocalModelConfig:
        """`config` with its files. It converts what is missing or outdated, but never downloads."""
        folder, format = None, self.kind.removeprefix(CONVERTED)
        if self.kind == CHECKPOINT:
            folder, format = self.path, config.quantize or "q8_0"
        elif self.kind.startswith(CONVERTED):
            folder = _checkpoint_of(self.name)
        if folder is None:
            return replace(config, source=self.path)
        watch = Watch(None, cancelled)
        path = converted.obtain(Folder(folder), self.name, format, cache_dir(config), watch)
        if config.projector == "auto":
            with suppress(ModelFileError):  # as in a load, it still runs as a text model
                for offer in projectors.offers(folder, self.name, replace(config, quantize=format)):
                    config = replace(config, projector=projectors.Found(offer.fetch(watch)))
        return replace(config, source=path, quantize=None)

    def remove(self) -> None:
        assert not self.foreign
        if self.repository:
            _remove_download(self.links)
        else:
            converted.remove(self.path)


def models(config: LocalModelConfig) -> list[Stored]:
    found = _own(config)
    own_paths = {model.path for model in found}  # llama.cpp may share the Hub's cache
    for model in foreign.models():
        with suppress(OSError):  # its program has just deleted it
            size = sum(file.stat().st_size for file in model.files)
            other = Stored(model.name, model.program, model.files[0], size)
            if other.path not in own_paths:
                found.append(replace(other, foreign=True, modelfile=model.modelfile))
    return sorted(found, key=lambda model: (model.name.lower(), model.kind))


def runnable(config: LocalModelConfig) -> Iterator[tuple[str, Stored]]:
    """Each whole model, with a name that has no folders. Further conversions get their format."""
    found, usual = models(config), CONVERTED + (config.quantize or "q8_0")
    named: set[str] = set()  # checkpoints
    for model in sorted(found, key=lambda model: (model.kind == CHECKPOINT, model.kind != usual)):
        name = Path(model.name).name if os.path.isabs(model.name) else model.name
        if model.kind.startswith(CONVERTED):
            yield (
                f"{name}:{model.kind.removeprefix(CONVERTED)}" if model.name in named else name,
                model,
            )
            named.add(model.name)
        elif model.kind == CHECKPOINT:
            if model.name not in named and _checkpoint_of(model.name) == model.path:
                yield name, model
        elif model.kind != "incomplete" and not gguf_names.is_companion(model.file):
            yield name, model


def _checkpoint_of(source: str) -> Path | None:
    """The folder of a conversion's source, if that is still on this machine."""
    name = None if os.path.isabs(source) else names.hub_name(source)
    folder = hub.cached(name) if name else Path(source)
    return folder if folder and folder.is_absolute() and any(folder.glob("*.safetensors")) else None


def _own(config: LocalModelConfig) -> list[Stored]:
    """What cannot be read, or is just being deleted or renamed, does not hide the rest."""
    found = []
    for path, record in converted.entries(cache_dir(config)):
        with suppress(OSError):
            size = path.stat().st_size
            found.append(Stored(record.source, CONVERTED + record.format, path, size))
    for repository, folder in hub.cached_repositories().items():
        with suppress(OSError):
            found += _downloads(repository, folder)
    return found


def matching(config: LocalModelConfig, checkpoint: bool) -> list[Stored]:
    """What `config.source` names. A checkpoint, which others may need, counts only if asked."""
    text, everything = os.fspath(config.source), _own(config)
    own_names = (text, os.path.abspath(os.path.expanduser(text)))
    found = [model for model in everything if model.name in own_names]
    if not found and (name := names.hub_name(text)):
        files = {m.file: m for m in everything if m.repository == name.repository}
        with suppress(DownloadError):
            file = gguf_names.gguf_sets([name.file])[0] if name.file else names.choose(name, files)
            found = [files[file]] if file in files else []
    if config.quantize:
        found = [m for m in found if m.kind in (CONVERTED + config.quantize, CHECKPOINT)]
    if not found and (other := names.foreign_model(text)):
        how = f"`ollama rm {other.name}`" if other.modelfile else "that program"
        raise ConfigError(f"`{text}` belongs to {other.program}, so remove it with {how}")
    if not found:
        hint = names.suggest(text, {model.name for model in everything} - {text})
        raise ConfigError(f"`{text}` is not among the models that `cuca list` shows{hint}")
    if not (found := [model for model in found if checkpoint or model.kind != CHECKPOINT]):
        raise ConfigError(
            f"`{text}` has no such conversion; --checkpoint removes its download, which other "
            "programs share"
        )
    return found


def _downloads(repository: str, folder: Path) -> Iterator[Stored]:
    commits = list(hub.snapshots(folder))
    presets = {place: name for name, place in PRESETS.items()}

    def stored(name: str, kind: str, path: Path, file: str, links: list[Path]) -> Stored:
        size = sum(blob.stat().st_size for blob in {link.resolve() for link in links})
        return Stored(name, kind, path, size, repository, file, tuple(links))

    for first in gguf_names.gguf_sets(file for _, files in commits for file in files):
        shards = gguf_names.shards(first)
        links = [commit / shard for commit, files in commits for shard in shards if shard in files]
        whole = next((commit for commit, files in commits if set(shards) <= set(files)), None)
        name = presets.get((repository, first), f"{repository}:main:{first}")
        kind, path = ("gguf", whole / first) if whole else ("incomplete", links[0])
        yield stored(name, kind, path, first, links)
    if unfinished := sorted(folder.glob("blobs/*.incomplete")):
        yield stored(repository, "incomplete", folder / "blobs", "", unfinished)
    for commit, files in commits:
        if is_checkpoint(files) and _is_convertible(commit):
            links = [
                commit / file
                for commit, files in commits
                for file in processor_files(files) + needed_files(files)
            ]
            yield stored(repository, CHECKPOINT, commit, "", links)
            break


def _is_convertible(snapshot: Path) -> bool:
    try:
        recipe(Folder(snapshot))
    except CucaError:
        return False
    return True


def _remove_download(paths: tuple[Path, ...]) -> None:
    """A commit's files are links to blobs, which `huggingface_hub` frees once none is left."""
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    wanted = {path.parent.resolve() / path.name for path in paths}
    commits = (commit for repository in cache.repos for commit in repository.revisions)
    cache.delete_files(*(f for c in commits for f in c.files if f.file_path in wanted)).execute()
    for path in paths:  # unfinished downloads, and what a damaged cache kept from the scan
        path.unlink(missing_ok=True)
