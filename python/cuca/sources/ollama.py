"""Ollama's store, which is only ever read.

A model is a manifest, `manifests/HOST/NAMESPACE/MODEL/TAG`, whose layers are files in `blobs/`.
"""

from __future__ import annotations

import glob
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from cuca._runtime import native_for
from cuca.config import LocalModelConfig, Sampling
from cuca.errors import ModelFileError
from cuca.sources.go_template import as_jinja

log = logging.getLogger(__name__)

PENALTY_WINDOW = 64  # tokens; Ollama's default for `repeat_last_n`
_USUAL_PREFIXES = ("registry.ollama.ai/", "library/")  # which Ollama leaves out of a name
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MOST_BYTES = 1 << 20  # of a manifest, or of a layer of text


@dataclass(frozen=True)
class Modelfile:
    """What a model has beside its weights."""

    system: str = ""
    messages: tuple[dict[str, Any], ...] = ()
    parameters: dict[str, Any] = field(default_factory=dict, hash=False)
    adapters: tuple[Path, ...] = ()
    projector: Path | None = None
    digest: str = ""  # of the manifest, which is the model's id in Ollama
    template: str = ""  # in Go's language
    weights: Path | None = None

    def under(self, config: LocalModelConfig) -> LocalModelConfig:
        """`config`, with the sampling and the template that it leaves open."""
        if config.chat_template is None and self.weights and self.template:
            config = replace(config, chat_template=_missing_template(self.weights, self.template))
        return replace(config, sampling=config.sampling.over(self._sampling()))

    def _sampling(self) -> Sampling:
        given = {**self.parameters, "repetition_penalty": self.parameters.get("repeat_penalty")}
        if any(name.endswith("_penalty") for name in self.parameters):
            given.setdefault("repeat_last_n", PENALTY_WINDOW)
        known = {each.name: given.get(each.name) for each in fields(Sampling)}
        return Sampling(**known | {name: None for name in ("seed", "top_k") if known[name] == -1})


@cache  # a blob is named after its content
def _missing_template(weights: Path, template: str) -> str | None:
    """`template` in Jinja, if the file has none of its own."""
    # This is no chat format: the model has none, or Ollama writes its prompts in code.
    if "".join(template.split()) == "{{.Prompt}}":
        return None
    try:
        has_own = native_for().Gguf(weights).metadata().get("tokenizer.chat_template")
        return None if has_own else as_jinja(template)
    except (ModelFileError, OSError):
        return None  # its load will say what is wrong
    except (ValueError, RecursionError) as error:
        log.warning("Ollama's template for %s cannot be used: %s", weights.name, error)
        return None


def short_name(name: str) -> str:
    """In the one form that all of Ollama's spellings of a name have in common."""
    return _without_prefixes(name.lower()).removesuffix(":latest")


def _without_prefixes(name: str) -> str:
    for prefix in _USUAL_PREFIXES:
        name = name.removeprefix(prefix)
    return name


def models(only: str | None = None) -> Iterator[tuple[str, Path, Modelfile]]:
    """The name, GGUF file and settings of each whole model, or of those named `only`."""
    for store in _stores():
        for place in sorted(glob.glob("*/*/*/*", root_dir=store / "manifests")):
            name = _without_prefixes(":".join(Path(place).as_posix().rsplit("/", 1)))
            if only is None or short_name(name) == short_name(only):
                try:
                    found = _read(store, store / "manifests" / place)
                except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
                    level = logging.WARNING if only else logging.DEBUG
                    log.log(level, "passing over Ollama's `%s`: %r", name, error)
                else:
                    yield name, *found


def _stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(os.path.abspath(os.path.expanduser(chosen)))]
    homes = [os.path.expanduser("~"), "/usr/share/ollama"]  # the second is the Linux service's
    return [Path(home, ".ollama", "models") for home in homes]


def _read(store: Path, manifest: Path) -> tuple[Path, Modelfile]:
    text = _text(manifest)
    layers: dict[str, list[Path]] = {}
    for layer in json.loads(text)["layers"]:
        if not (digest := _DIGEST.fullmatch(layer["digest"])):
            raise ValueError("a layer has no SHA-256 digest")
        kind = str(layer["mediaType"]).removeprefix(_LAYER)
        layers.setdefault(kind, []).append(store / "blobs" / f"sha256-{digest[1]}")
    if "model" not in layers:
        raise ValueError("it has no GGUF file, as with a model in the cloud")
    layers["model"][0].stat()
    system, messages, parameters, template = (
        _text(layers[kind][-1]) if kind in layers else ""
        for kind in ("system", "messages", "params", "template")
    )
    return layers["model"][0], Modelfile(
        system,
        tuple(map(dict, json.loads(messages or "[]"))),
        dict(json.loads(parameters or "{}")),
        tuple(layers.get("adapter", ())),
        layers["projector"][0] if "projector" in layers else None,
        hashlib.sha256(text.encode()).hexdigest(),
        template,
        layers["model"][0],
    )


def _text(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is missing, or over {_MOST_BYTES} bytes")
    return path.read_bytes().decode("utf-8-sig")
