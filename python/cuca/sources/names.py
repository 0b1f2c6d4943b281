"""What the text of a source means, and which of a repository's files it picks."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cuca.errors import ConfigError, DownloadError, ModelFileError
from cuca.sources import foreign
from cuca.sources.gguf_names import gguf_sets, is_companion, stem
from cuca.sources.presets import PRESETS

FORMS = (
    "a GGUF file, a checkpoint folder, a preset (`cuca list --presets`), `owner/name`, "
    "`owner/name:QUANT`, `owner/name:revision:file` or a name in `cuca list`"
)
_PART = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_NAME = re.compile(
    rf"(?P<repository>{_PART}/{_PART})(?::(?P<quant>[\w.-]+)|:(?P<revision>[^:\s]+):(?P<file>.+))?",
    re.ASCII,
)


@dataclass(frozen=True)
class HubName:
    repository: str
    quant: str | None = None
    revision: str | None = None
    file: str | None = None

    def __str__(self) -> str:
        return ":".join(filter(None, [self.repository, self.quant, self.revision, self.file]))


def parse(source: str | os.PathLike[str]) -> Path | HubName:
    """What exists on disk wins over a preset or a repository of the same name."""
    text = os.fspath(source)
    path = Path(os.path.expanduser(text))
    if os.path.exists(path):
        return _in_folder(path) if path.is_dir() else path
    if found := foreign_model(source):
        return found.files[0]
    if isinstance(source, str) and (name := hub_name(text)):
        return name
    if "://" in text:
        raise ConfigError(f"`{text}` is a URL; a source is {FORMS}")
    if not isinstance(source, str) or re.search(r"[/\\]|\.gguf$", text, re.IGNORECASE):
        beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        raise ModelFileError(f"{path} does not exist{suggest(path.name, beside)}")
    hint = suggest(text, [*PRESETS, *(model.name for model in foreign.models())])
    raise ConfigError(f"unknown model `{text}`{hint or f'; a source is {FORMS}'}")


def foreign_model(source: str | os.PathLike[str]) -> foreign.Foreign | None:
    """Another program's model. A path, a preset and a downloaded repository win over it."""
    if not isinstance(source, str) or os.path.exists(os.path.expanduser(source)):
        return None
    found, name = foreign.in_ollama(source), hub_name(source)
    if name is None:
        return found or foreign.in_folders(source)
    if found is None or source.lower() in PRESETS:
        return None
    from huggingface_hub import constants

    downloaded = Path(constants.HF_HUB_CACHE, "models--" + name.repository.replace("/", "--"))
    return None if downloaded.exists() else found


def hub_name(text: str) -> HubName | None:
    if preset := PRESETS.get(text.lower()):
        return HubName(preset[0], revision="main", file=preset[1])
    match = _HUB_NAME.fullmatch(text)
    if not match or match["repository"].lower().endswith(".gguf"):
        return None
    name = HubName(**match.groupdict())
    if name.file and name.revision and not (is_relative(name.file) and is_relative(name.revision)):
        raise ConfigError(f"`{text}` names a file outside its repository")
    if name.file and not name.file.lower().endswith(".gguf"):
        raise ConfigError(f"in `owner/name:revision:file` the file is a .gguf, not `{name.file}`")
    return name


def is_relative(name: str) -> bool:
    """Whether a name stays inside the folder that it is joined to, on any platform."""
    return not re.search(r"[\\:\0]", name) and not {"", ".", ".."} & set(name.split("/"))


def suggest(text: str, known: Iterable[str]) -> str:
    """The end of a message: the names that `text` starts or resembles, if there are any."""
    by_case, wanted = {name.lower(): name for name in known}, text.lower()
    near = [name for name in by_case if name.startswith(wanted)]
    near = near or difflib.get_close_matches(wanted, by_case, 1, 0.7)
    shown = " or ".join(f"`{by_case[name]}`" for name in near[:4])
    return f"; did you mean {shown}?" if near else ""


def choose(name: HubName, files: Collection[str]) -> str:
    """The one model among a repository's GGUF files that `name` can mean."""
    models = matches = _models(files)
    if name.quant and name.quant.lower().endswith(".gguf"):
        matches = [file for file in gguf_sets(files) if PurePosixPath(file).name == name.quant]
    elif name.quant:
        pattern = re.compile(rf"(^|[-._/]){re.escape(name.quant)}(?![a-z0-9_])", re.IGNORECASE)
        matches = [file for file in models if pattern.search(stem(file))]
        # `Q4_K_M` means `x-Q4_K_M`, where `x-UD-Q4_K_M` is there too.
        plain = [file for file in matches if "-ud-" not in file.lower()]
        matches = plain or matches
    if len(matches) == 1:
        return matches[0]
    if not models and name.quant:
        raise DownloadError(
            f"{name.repository} has no GGUF files; for a checkpoint, leave out `:{name.quant}` "
            "and set `quantize`"
        )
    if not models:
        raise DownloadError(f"{name.repository} has neither a GGUF model nor a checkpoint")
    if matches:
        raise ConfigError(
            f"`{name}` could mean any of {', '.join(matches)}; name one, as in "
            f"`{name.repository}:QUANT` or `{name.repository}:main:{matches[0]}`"
        )
    quants = [re.split(r"[-.]", stem(file))[-1] for file in models]
    raise DownloadError(
        f"{name.repository} has no file for `{name.quant}`, only {', '.join(models)}"
        + suggest(name.quant or "", quants)
    )


def _models(files: Iterable[str]) -> list[str]:
    sets = gguf_sets(files)
    return [file for file in sets if not is_companion(file)] or sets


def _in_folder(folder: Path) -> Path:
    """The folder if it is a checkpoint, or else the one GGUF model in it."""
    if any(folder.glob("*.safetensors")):
        return folder
    models = _models(file.name for file in folder.glob("*.gguf"))
    if len(models) > 1:
        raise ConfigError(f"{folder} holds several models; name one of {', '.join(models)}")
    return folder / models[0] if models else folder
