"""`cuca pull`: gets a model ready without loading it."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument

from cuca import sources
from cuca._runtime import native_for
from cuca.cli.flags import CacheDirFlag, HfTokenFlag, Json, QuantizeFlag
from cuca.cli.output import print_json, printable, progress_bars
from cuca.config import LocalModelConfig


def command(
    source: Annotated[str, Argument(metavar="MODEL", help="A preset, or owner/name[:QUANT].")],
    quantize: QuantizeFlag = None,
    cache_dir: CacheDirFlag = None,
    hf_token: HfTokenFlag = None,
    as_json: Json = False,
) -> None:
    """Download a model, convert it if it is a checkpoint, and print its file's path."""
    config = LocalModelConfig(source, quantize=quantize, cache_dir=cache_dir, hf_token=hf_token)
    with progress_bars() as on_progress:
        path = sources.resolve(config, on_progress)
    native_for().Gguf(path)  # Raises unless what came is a whole model.
    print_path(path, as_json)


def print_path(path: Path, as_json: bool) -> None:
    if as_json:
        print_json({"path": path})
    else:
        print(printable(str(path)))
