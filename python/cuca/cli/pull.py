"""`cuca pull`: gets a model ready without loading it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument

from cuca import sources
from cuca._engine import projectors
from cuca._runtime import native_for
from cuca.cli.flags import CacheDirFlag, HfTokenFlag, Json, NoProjectorFlag, QuantizeFlag
from cuca.cli.output import print_json, printable, progress_bars
from cuca.config import LocalModelConfig
from cuca.sources.files import Watch


def command(
    source: Annotated[str, Argument(metavar="MODEL", help="A preset, or owner/name[:QUANT].")],
    quantize: QuantizeFlag = None,
    cache_dir: CacheDirFlag = None,
    hf_token: HfTokenFlag = None,
    no_projector: NoProjectorFlag = False,
    as_json: Json = False,
) -> None:
    """Download a model and any projector, convert a checkpoint, and print the model's path."""
    config = LocalModelConfig(source, quantize=quantize, cache_dir=cache_dir, hf_token=hf_token)
    config = replace(config, projector=None) if no_projector else config
    with progress_bars() as on_progress:
        located = sources.Located(config, Watch(on_progress))
        path = located.resolve()
        native_for().Gguf(path)  # Raises unless what came is a whole model.
        projectors.fetch(config, located, path)
    print_path(path, as_json)


def print_path(path: Path, as_json: bool) -> None:
    if as_json:
        print_json({"path": path})
    else:
        print(printable(str(path)))
