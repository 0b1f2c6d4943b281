"""From a file and a config to the graphs that each device runs."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cuca._paths import cache_dir
from cuca._runtime import native_for
from cuca.config import LocalModelConfig
from cuca.device import LocalDevice
from cuca.errors import ConfigError
from cuca.graph import Graph, Source
from cuca.graph.ops import Cache
from cuca.models import Pooling, Traced, trace
from cuca.placement.budget import gpu_budget, host_budget
from cuca.placement.limits import Limits
from cuca.placement.planner import Planner
from cuca.placement.report import Placement

__all__ = ["Prepared", "plan", "planner_for", "prepare", "target", "trace_for"]

_log = logging.getLogger("cuca")


@dataclass(frozen=True)
class Prepared:
    """All that the engine needs to load a model.

    `runs` are a `_native.Graph` and a target's JSON each. One's outputs are the next one's inputs.
    The last one gives the logits and, where there is `pooling`, the rows to pool.
    """

    runs: list[tuple[Any, str]]
    limits: Limits
    context_length: int
    vocabulary: int
    placement: Placement
    pooling: Pooling | None
    follower: tuple[Any, str] | None  # the run of a drafter that reads the model's hidden states
    graphs: list[tuple[LocalDevice, Graph]]  # what each device runs, for its self-check


def plan(header: Source, config: LocalModelConfig) -> Placement:
    """What `prepare` would choose, from the file's header alone."""
    planner = planner_for(native_for(config.devices[0]), header, config)
    return planner.placement(planner.plan())


def prepare(native: Any, gguf: Source, config: LocalModelConfig) -> Prepared:
    """`config.device` must not be "auto". A model that does not fit raises `OutOfMemoryError`."""
    planner = planner_for(native, gguf, config)
    chosen, model = planner.plan(), planner.model
    placement, context = planner.placement(chosen), chosen.limits.context
    if not placement.fits:
        raise planner.refusal(chosen)
    if context > model.builder.trained_context:
        _log.warning(
            "context_length=%d is past the %d tokens that the model was trained on",
            *(context, model.builder.trained_context),
        )
    model.builder.context_length = context
    runs, drafter = [], model.follower
    for where, run, footprint in chosen.layout.runs:
        on_host = footprint.tables.keys() - chosen.uploaded
        device = planner.budgets[where].device
        described = target(device, config, footprint.host_nodes)
        source = drafter.builder.source if drafter and run is drafter.graph else gguf
        runs.append((run.to_native(native, source, on_host), described))
    follower = runs.pop() if drafter else None
    graphs = [(planner.budgets[where].device, run) for where, run, _ in chosen.layout.runs]
    return Prepared(
        runs, chosen.limits, context, model.vocabulary, placement, model.pooling, follower, graphs
    )


def _as_text(folder: os.PathLike[str]) -> str | None:
    """JSON cannot name a folder whose name is not Unicode. Kernels are then not kept."""
    try:
        return os.fspath(folder).encode().decode()
    except UnicodeEncodeError:
        return None


def target(device: LocalDevice, config: LocalModelConfig, host_nodes: Sequence[int] = ()) -> str:
    """The JSON that opens a backend on `device`. A GPU leaves `host_nodes` to the CPU."""
    hosts_a_part = device != config.devices[0] and device.required_feature is None
    return json.dumps(
        {
            "device": str(device),
            "kernels": "tuned" if hosts_a_part else config.kernels,
            "threads": config.threads,
            "cache_dir": _as_text(cache_dir(config)),
            "host_nodes": host_nodes,
        }
    )


def planner_for(native: Any, gguf: Source, config: LocalModelConfig) -> Planner:
    gpus = [device for device in config.devices if device != LocalDevice.cpu()]
    if config.split_mode == "none":
        if len(gpus) > 1 and config.tensor_split:
            raise ConfigError('tensor_split has no meaning with split_mode="none"')
        gpus = gpus[:1]
    limit = config.memory_limit if isinstance(config.memory_limit, int) else None
    budgets = [*(gpu_budget(native, gpu, limit) for gpu in gpus), host_budget(native)]
    return Planner(trace_for(gguf, config), config, budgets, native)


def trace_for(gguf: Source, config: LocalModelConfig) -> Traced:
    """The model, with its keys and values stored as `kv_type` says."""
    model = trace(gguf)
    if config.kv_type == "q8_0":
        for graph in (part.graph for part in (model, model.follower) if part):
            caches = {cache: replace(cache, quantized=True) for cache in graph.uses(Cache)}
            for node in graph.nodes:
                node.rewrite(Cache, caches.__getitem__)
    return model
