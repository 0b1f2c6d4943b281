"""`cuca plan`: where a model would go, and whether it fits."""

from __future__ import annotations

import cuca
from cuca._engine.loading import stage_planner
from cuca.cli.cluster_flags import RayFlag, StagesFlag, cluster
from cuca.cli.flags import Json, ModelFlags
from cuca.cli.output import print_json, print_table, size


def command(
    flags: ModelFlags, ray: RayFlag = None, stages: StagesFlag = None, as_json: Json = False
) -> None:
    """Show the memory that a load would take, from the file's header alone."""
    placement = _placement(flags.config(), ray, stages)
    if as_json:
        print_json({**vars(placement), "parts": [vars(part) for part in placement.parts]})
        return
    rows = []
    for part in placement.parts:
        sizes = (part.weights_bytes, part.kv_bytes, part.scratch_bytes, part.total_bytes)
        rows.append((part.device, part.layers, *map(size, (*sizes, part.available_bytes))))
    columns = ("DEVICE", "LAYERS", "WEIGHTS", "K/V", "SCRATCH", "TOTAL", "AVAILABLE")
    if ray is None and stages is None:
        print_table(columns, rows)
    else:
        links = enumerate([*placement.link_bytes, "-"])
        print_table(("STAGE", *columns, "BYTES/TOKEN"), [(n + 1, *rows[n], to) for n, to in links])
        print("BYTES/TOKEN go from a stage to the next.")
        if tables := placement.parts[-1].total_bytes:
            print(f"{size(tables)} of embedding tables stay in the file, beside their GPU.")
        if ray is None:
            print("Each stage is taken to have a machine like this one; --ray asks a cluster.")
    if placement.cpu_expert_layers:
        print(f"The experts of {placement.cpu_expert_layers} GPU layers stay on the host.")
    if placement.expert_cache_bytes:
        print(f"{size(placement.expert_cache_bytes)} of the GPU's weights are a cache of those.")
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


def _placement(
    config: cuca.LocalModelConfig, ray: str | None, stages: int | None
) -> cuca.Placement:
    if ray is not None:
        from cuca.ray import plan

        with cluster(ray, config, stages):
            return plan(config, stages=stages or 1)
    if stages is None:
        return cuca.plan(config)
    planner = stage_planner(config, stages)
    return planner.placement(planner.plan())
