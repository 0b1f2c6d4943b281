"""`cuca list`: the models on this machine, or the presets."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from cuca.cli.flags import CacheDirFlag, Json
from cuca.cli.output import note, print_json, print_table, size
from cuca.config import LocalModelConfig
from cuca.sources.presets import PRESETS


def command(
    presets: Annotated[bool, Option("--presets", help="List the presets instead.")] = False,
    cache_dir: CacheDirFlag = None,
    as_json: Json = False,
) -> None:
    """List the models on this machine: cuca's, Ollama's, LM Studio's and llama.cpp's."""
    if presets and as_json:
        print_json([{"name": n, "repository": r, "file": f} for n, (r, f) in PRESETS.items()])
    elif presets:
        print_table(["NAME", "REPOSITORY", "FILE"], [(n, *place) for n, place in PRESETS.items()])
    else:
        from cuca.sources import stored

        models = stored.models(LocalModelConfig(cache_dir=cache_dir))
        if as_json:
            print_json([model.summary() for model in models])
        elif models:
            print_table(["NAME", "KIND", "SIZE"], [(m.name, m.kind, size(m.size)) for m in models])
        else:
            note("No models yet: `cuca pull MODEL` gets one, and `cuca list --presets` names some.")
