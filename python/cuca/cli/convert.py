"""`cuca convert`: a checkpoint to a GGUF file."""

from __future__ import annotations

import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cuca import ConfigError, sources
from cuca.cli.flags import CacheDirFlag, HfTokenFlag, Json, NoProjectorFlag, QuantizeFlag
from cuca.cli.output import progress_bars
from cuca.cli.pull import print_path
from cuca.config import LocalModelConfig
from cuca.sources.gguf_names import projector_path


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
    no_projector: NoProjectorFlag = False,
    as_json: Json = False,
) -> None:
    """Convert a checkpoint to GGUF, and print the file's path. A projector goes to mmproj-FILE."""
    if file and output:
        raise ConfigError(f"two files to write were named: {file} and {output}")
    path = file or output
    if path and path.is_dir():
        raise ConfigError(f"{path} is a folder; name the file to write")
    for taken in (path, projector_path(path)) if path else ():
        if taken.exists() and not (force and taken.is_file()):
            raise ConfigError(f"{taken} exists; --force replaces a file")
    config = LocalModelConfig(source, quantize=quantize, cache_dir=cache_dir, hf_token=hf_token)
    config = replace(config, projector=None) if no_projector else config
    # By default SIGTERM ends the process at once, which would leave the partial file behind.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with progress_bars() as on_progress:
            path = sources.convert(config, path, on_progress)
    finally:
        signal.signal(signal.SIGTERM, before)
    print_path(path, as_json)
