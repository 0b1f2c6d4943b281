"""`cuca rm`: deletes what `cuca list` shows."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

from cuca.cli.flags import CacheDirFlag, Json
from cuca.cli.output import print_json, printable, size
from cuca.config import LocalModelConfig


def command(
    names: Annotated[list[str], Argument(metavar="MODEL...", help="As `cuca list` names them.")],
    quantize: Annotated[
        str | None, Option("--quantize", metavar="FORMAT", help="Only the conversion to this.")
    ] = None,
    checkpoint: Annotated[
        bool,
        Option("--checkpoint", help="The downloaded checkpoint too, which other programs share."),
    ] = False,
    cache_dir: CacheDirFlag = None,
    as_json: Json = False,
) -> None:
    """Delete downloaded or converted models. Your files and other programs' are never touched."""
    from cuca.sources import stored

    configs = [LocalModelConfig(name, quantize=quantize, cache_dir=cache_dir) for name in names]
    # Every name is checked before anything is deleted.
    models = dict.fromkeys(m for config in configs for m in stored.matching(config, checkpoint))
    for model in models:
        model.remove()
        if not as_json:
            print(printable(f"removed {model.name} ({model.kind}, {size(model.size)})"))
    if as_json:
        print_json([model.summary() for model in models])
