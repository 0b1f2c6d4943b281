"""From a config's `source` to a GGUF file on disk: paths, presets, the Hub and checkpoints.

What is slow to import (`gguf`, `huggingface_hub`) is imported only for a source that needs it.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cuca._paths import cache_dir
from cuca._runtime import native_for
from cuca.config import LocalModelConfig, Progress
from cuca.errors import ConfigError
from cuca.sources import projectors
from cuca.sources.cache import refuse_to_replace
from cuca.sources.digest import of_files
from cuca.sources.files import Folder, Outline, Watch
from cuca.sources.gguf_names import projector_path, shards
from cuca.sources.names import HubName, foreign_model, parse
from cuca.sources.ollama import Modelfile
from cuca.sources.projectors import Offer

if TYPE_CHECKING:
    from cuca._native import Gguf
    from cuca.sources.hub import Selection

__all__ = [
    "Located",
    "confirm_identity",
    "convert",
    "header",
    "identity",
    "is_checkpoint",
    "modelfile_of",
    "resolve",
    "vocabulary",
    "with_modelfile",
]

log = logging.getLogger(__name__)

OnProgress = Callable[[Progress], object] | None
Cancelled = Callable[[], bool] | None


def resolve(
    config: LocalModelConfig, progress: OnProgress = None, cancelled: Cancelled = None
) -> Path:
    """The GGUF file for `config.source`, downloaded and converted where it must be.

    This blocks, and calls both functions on its own thread. Once `cancelled()` is true it raises
    `ClosedError`, and leaves nothing that looks complete.
    """
    return Located(config, Watch(progress, cancelled)).resolve()


class Located:
    """A config's source, looked up once."""

    def __init__(self, config: LocalModelConfig, watch: Watch | None = None) -> None:
        self._config, self.watch = config, watch or Watch()
        self._found, self._origin = _locate(config, self.watch)

    def resolve(self) -> Path:
        found = self._found
        path = found if isinstance(found, Path) else found.download()
        if path.is_dir():
            return _cached_conversion(self._config, path, self._origin, self.watch)
        return path

    def header(self) -> Gguf | Outline:
        found = self._found
        if not isinstance(found, Path) and not found.is_checkpoint:
            return Outline.of_gguf(found.repository, found.names)
        if isinstance(found, Path) and not found.is_dir():
            file: Gguf = native_for().Gguf(found)
            return file
        from cuca.sources.checkpoint import Conversion

        files = Folder(found) if isinstance(found, Path) else found.repository
        return Conversion(files, _format(self._config)).outline()

    def projectors(self) -> Iterable[Offer]:
        """Those that the config's `projector` may mean, the likeliest first."""
        config, wanted = self._config, self._config.projector
        if wanted is None:
            return ()
        if wanted == "auto":
            if kept := modelfile_of(config.source).projector:
                return projectors.named(kept, config, self.watch)
            return projectors.offers(self._found, self._origin, config)
        return projectors.named(wanted, config, self.watch)


def modelfile_of(source: str | os.PathLike[str]) -> Modelfile:
    """The settings that Ollama keeps with a model. They are empty for any other source."""
    found = foreign_model(source)
    return (found and found.modelfile) or Modelfile()


def with_modelfile(config: LocalModelConfig) -> LocalModelConfig:
    """`config`, over those of Ollama's settings for its source that a config can hold."""
    modelfile, name = modelfile_of(config.source), os.fspath(config.source)
    if modelfile.adapters and not config.adapters:
        raise ConfigError(
            f"Ollama's `{name}` is a model with a LoRA adapter: use `cuca serve`, or put "
            f"{modelfile.adapters[0]} in `adapters` and name it in each request"
        )
    if modelfile.system or modelfile.messages:
        log.warning("only `cuca serve` sends the system prompt that Ollama keeps for `%s`", name)
    return modelfile.under(config)


def convert(config: LocalModelConfig, out: Path | None, progress: OnProgress = None) -> Path:
    """Writes the checkpoint `config.source` to `out`, or else to the cache.

    Its projector goes beside that, unless the config's is `None`.
    """
    from cuca.sources.checkpoint import Conversion, ProjectorConversion, has_tower

    watch = Watch(progress)
    folder, origin = _fetch(config, watch, checkpoint_only=True)
    if out is None:
        out = _cached_conversion(config, folder, origin, watch)
        for offer in projectors.offers(folder, origin, config) if config.projector else ():
            offer.fetch(watch)
        return out
    refuse_to_replace(out, _files_of(folder))
    Conversion(files := Folder(folder), _format(config)).write(out, origin, watch)
    if config.projector and has_tower(files):
        ProjectorConversion(files, _format(config)).write(projector_path(out), origin, watch)
    return out


def header(config: LocalModelConfig) -> Gguf | Outline:
    """The metadata and tensor table that `resolve` would lead to, with no weights fetched."""
    return Located(config).header()


def is_checkpoint(config: LocalModelConfig) -> bool:
    """Whether the source is one that `quantize` applies to."""
    found, _ = _locate(config, Watch())
    return found.is_dir() if isinstance(found, Path) else found.is_checkpoint


def identity(config: LocalModelConfig, progress: OnProgress = None) -> str:
    """A digest of every byte of the model, its adapters and a named projector.

    It downloads what is missing. Names will not do: a revision of the Hub moves, and each run of
    a fine-tuning writes its `model.gguf` or its `final/`.
    """
    watch = Watch(progress)
    path, _ = _fetch(config, watch)
    adapters = sorted(config.adapters.items())
    files = [*_files_of(path), *(Path(os.path.expanduser(file)) for _, file in adapters)]
    facts = [_format(config) if path.is_dir() else "gguf", *(name for name, _ in adapters)]
    if config.projector not in (None, "auto"):  # "auto" goes with the model
        for offer in islice(projectors.named(config.projector, config, watch), 1):
            files.append(offer.fetch(watch))
    return of_files(facts, files, cache_dir(config), watch)


def vocabulary(config: LocalModelConfig, rows: int) -> dict[str, Any]:
    """A checkpoint's `rows` tokens and its templates, which `header` leaves out."""
    from cuca.sources.checkpoint.vocabulary import vocabulary_keys

    found, _ = _locate(config, Watch())
    if isinstance(found, Path):
        return vocabulary_keys(Folder(found), rows) if found.is_dir() else {}
    return vocabulary_keys(found.repository, rows) if found.is_checkpoint else {}


def confirm_identity(config: LocalModelConfig, expected: str) -> None:
    """For after a load: a file or a revision of the Hub may have changed, or differ by machine."""
    if identity(config) != expected:
        raise ConfigError(
            f"`{os.fspath(config.source)}` has changed since the job began, or is another model "
            "on this machine"
        )


def _files_of(path: Path) -> list[Path]:
    """All that is read of a checkpoint's folder, or of a GGUF file and its other shards."""
    if not path.is_dir():
        is_split = native_for().Gguf(path).metadata().get("split.count", 0) > 1
        return [path.with_name(name) for name in shards(path.name)] if is_split else [path]
    from cuca.sources.checkpoint import needed_files

    return [path / name for name in needed_files(Folder(path).names)]


def _fetch(
    config: LocalModelConfig, watch: Watch, checkpoint_only: bool = False
) -> tuple[Path, str]:
    found, origin = _locate(config, watch, checkpoint_only)
    return found if isinstance(found, Path) else found.download(), origin


def _locate(
    config: LocalModelConfig, watch: Watch, checkpoint_only: bool = False
) -> tuple[Path | Selection, str]:
    """A file, a checkpoint folder or files of the Hub, and a name for it that holds anywhere."""
    name = parse(config.source)
    found: Path | Selection
    if isinstance(name, HubName):
        from cuca.sources import hub

        found = hub.find(name, config.hf_token, watch)
        origin = str(name)
    else:
        found, origin = name, os.path.abspath(name)
    is_checkpoint = found.is_dir() if isinstance(found, Path) else found.is_checkpoint
    if isinstance(found, Path) and not is_checkpoint and (checkpoint_only or config.quantize):
        native_for().Gguf(found)  # names what else it is, such as a checkpoint's single file
    if not is_checkpoint and checkpoint_only:
        raise ConfigError(f"`{config.source}` is GGUF already; only a checkpoint can be converted")
    if not is_checkpoint and config.quantize is not None:
        raise ConfigError(
            f"quantize={config.quantize!r} is for checkpoints, but `{config.source}` is GGUF, "
            "which is run as it is"
        )
    return found, origin


def _cached_conversion(config: LocalModelConfig, folder: Path, origin: str, watch: Watch) -> Path:
    from cuca.sources import converted

    return converted.obtain(Folder(folder), origin, _format(config), cache_dir(config), watch)


def _format(config: LocalModelConfig) -> str:
    return config.quantize or "q8_0"
