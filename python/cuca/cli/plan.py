"""`cuca plan`: where a model would go, and whether it fits."""

from __future__ import annotations

import cuca
from cuca.cli.flags import Json, ModelFlags
from cuca.cli.output import print_json, print_table, size


def command(flags: ModelFlags, as_json: Json = False) -> None:
    """Show the memory that a load would take, from the file's header alone."""
    placement = cuca.plan(flags.config())
    if as_json:
        print_json({**vars(placement), "parts": [vars(part) for part in placement.parts]})
        return
    rows = []
    for part in placement.parts:
        sizes = (part.weights_bytes, part.kv_bytes, part.scratch_bytes, part.total_bytes)
        rows.append((part.device, part.layers, *map(size, (*sizes, part.available_bytes))))
    print_table(("DEVICE", "LAYERS", "WEIGHTS", "K/V", "SCRATCH", "TOTAL", "AVAILABLE"), rows)
    if placement.cpu_expert_layers:
        print(f"The experts of {placement.cpu_expert_layers} GPU layers run on the CPU.")
    if placement.projector_bytes:
        own = size(placement.projector_bytes)
        print(f"The projector for images takes {own} of that; --no-projector leaves it out.")
    if placement.kv_tokens:
        print(
            f"Up to {placement.max_sequences} requests share {placement.kv_tokens} tokens of K/V."
        )
    verdict = "fits" if placement.fits else "does not fit"
    longest = f"The longest that fits is {placement.max_context}."
    if not placement.max_context:
        longest = "None does: try --gpu-layers fit, or a smaller model."
    print(f"A context of {placement.context_length} {verdict}. {longest}")
