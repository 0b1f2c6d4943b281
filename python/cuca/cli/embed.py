"""`cuca embed`: a vector for each line of text."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import cuca
from cuca.cli.flags import AdapterFlag, ModelFlags
from cuca.cli.output import note, progress_bars
from cuca.cli.piped import file_or_piped
from cuca.sources.cache import replacing


def command(
    flags: ModelFlags,
    texts: Annotated[
        list[str] | None, typer.Argument(metavar="[TEXT]...", help="By default, stdin's lines.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="Embed each line of this file.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write one array to this new .npy file.")
    ] = None,
    prompt_name: Annotated[
        str | None, typer.Option(help="One of the model's prompts, such as `query`.")
    ] = None,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut a text that is too long, instead of failing.")
    ] = False,
    normalize: Annotated[bool, typer.Option(help="Give each vector the length 1.")] = True,
    adapter: AdapterFlag = None,
) -> None:
    """Print the embedding of each text, as one JSON array a line."""
    if texts and file:
        raise cuca.ConfigError("give texts or --file, but not both")
    if output and (os.path.lexists(output) or not os.access(output.parent, os.W_OK)):
        raise cuca.ConfigError(f"--output must be a new file in a writable folder, not {output}")
    texts = texts or _lines(file)
    with progress_bars() as on_progress, cuca.load(flags.config(on_progress=on_progress)) as model:
        rows = model.embed(
            texts,
            normalize=normalize,
            prompt_name=prompt_name,
            truncate=truncate,
            adapter=adapter,
            on_progress=on_progress,
        )
    if output is None:
        sys.stdout.writelines(json.dumps(row.tolist()) + "\n" for row in rows)
        return
    with replacing(output) as partial, open(partial, "wb") as out:
        np.save(out, rows)
    note(f"wrote {len(rows)} rows of {rows.shape[1]} values to {output}")


def _lines(file: Path | None) -> list[str]:
    """An empty line is a text too, so that row `n` is line `n`'s."""
    text = file_or_piped(file, "there is nothing to embed: give texts, --file or piped input")
    return text.removesuffix("\n").split("\n") if text else []
