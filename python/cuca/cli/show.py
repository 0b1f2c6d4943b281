"""`cuca show`: what a model is, from its header."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

from cuca import sources
from cuca._engine.describe import describe
from cuca.cli.flags import CacheDirFlag, HfTokenFlag, Json, QuantizeFlag
from cuca.cli.output import print_json, printable, size
from cuca.config import LocalModelConfig


def command(
    source: Annotated[str, Argument(metavar="MODEL", help="Any source; nothing is downloaded.")],
    only_template: Annotated[
        bool, Option("--template", help="Print only the chat template.")
    ] = False,
    quantize: QuantizeFlag = None,
    cache_dir: CacheDirFlag = None,
    hf_token: HfTokenFlag = None,
    as_json: Json = False,
) -> None:
    """Show a model's family, size, context, capabilities and chat template."""
    config = LocalModelConfig(source, quantize=quantize, cache_dir=cache_dir, hf_token=hf_token)
    modelfile = sources.modelfile_of(source)
    model = describe(modelfile.under(config))
    facts = {
        "family": model.family,
        "parameters": model.parameters,
        "quantization": model.quantization,
        "size": model.size,
        "context_length": model.number("context_length"),
        "embedding_length": model.number("embedding_length"),
        "capabilities": model.capabilities,
        "system": modelfile.system or None,
        "settings": modelfile.parameters or None,
        "problem": model.problem,
    }
    if as_json:
        print_json({**facts, "template": model.template})
    elif only_template:
        print(printable(model.template))
    else:
        facts |= {
            "parameters": model.parameter_size,
            "size": size(model.size),
            "capabilities": ", ".join(model.capabilities),
            "template": f"\n{model.template}" if model.template else "none",
        }
        for name, value in facts.items():
            if value:
                print(printable(f"{name.replace('_', ' '):<18}{value}"))
