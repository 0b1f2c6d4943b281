"""All that decides a job's answers besides its rows, so that a resumed job cannot mix two."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from cuca import sources
from cuca.config import LocalModelConfig
from cuca.protocols.service import name_of
from cuca.protocols.wire import Json

_SAMPLES, _SAMPLE_BYTES = 64, 4096
_WEIGHTS = (".gguf", ".safetensors")


@dataclass(frozen=True)
class Settings:
    """A row's id is a digest of its request and `text`.

    What changes only the rounding, such as the device, is left out. So is the context length:
    `Job` answers again the rows that it cut.
    """

    weights: str = ""  # `sources.identity`
    text: str = ""
    text_of_0_1: str = ""  # what version 0.1 put in ids, so that its jobs resume
    defaults: Json = field(default_factory=dict)  # the options that the flags set

    @classmethod
    def of(
        cls, config: LocalModelConfig, defaults: Json, progress: sources.OnProgress = None
    ) -> Settings:
        weights = sources.identity(config, progress)
        # Keys are not sorted any deeper: the order of a schema's is that of the reply's.
        facts = [weights, config.kv_type, config.chat_template, sorted(defaults.items())]
        model = _sampled(config.source) or name_of(config)
        old = [model, config.quantize, config.chat_template, defaults]
        old += [f"{name}={_sampled(path)}" for name, path in sorted(config.adapters.items())]
        return cls(weights, json.dumps(facts), json.dumps(old, sort_keys=True), defaults)


def _sampled(source: str | os.PathLike[str]) -> str | None:
    """Version 0.1's digest, of samples of the weights. `None` for a model of the Hub."""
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
