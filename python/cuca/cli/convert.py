"""`cuca convert`: a checkpoint to a GGUF file."""

from __future__ import annotations

import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cuca import ConfigError, sources
from cuca.cli.flags import CacheDirFlag, HfTokenFlag, Json, QuantizeFlag
from cuca.cli.output import progress_bars
from cuca.cli.pull import print_path
from cuca.config import LocalModelConfig


def command(
    source: Annotated[str, Argument(metavar="CHECKPOINT", help="A folder, or owner/name.")],
    file: Annotated[
        Path | None, Argument(metavar="FILE", help="The file to write. By default, in the cache.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "--outfile", "-o", metavar="FILE", help="FILE, as a flag.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace FILE if it exists.")] = False,
    quantize: QuantizeFlag = None,
    cache_dir: CacheDirFlag = None,
    hf_token: HfTokenFlag = None,
    as_json: Json = False,
) -> None:
    """Convert a Hugging Face checkpoint to GGUF, and print the file's path."""
    if file and output:
        raise ConfigError(f"two files to write were named: {file} and {output}")
    path = file or output
    if path and path.is_dir():
        raise ConfigError(f"{path} is a folder; name the file to write")
    if path and path.exists() and not (force and path.is_file()):
        raise ConfigError(f"{path} exists; --force replaces a file")
    config = LocalModelConfig(source, quantize=quantize, cache_dir=cache_dir, hf_token=hf_token)
    # By default SIGTERM ends the process at once, which would leave the partial file behind.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with progress_bars() as on_progress:
            path = sources.convert(config, path, on_progress)
    finally:
        signal.signal(signal.SIGTERM, before)
    print_path(path, as_json)
