"""From a file and a config to the graphs that each device runs."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cuca._lower.spec import ModelSpec, Partition, Target, TrainedDrafter
from cuca._paths import cache_dir
from cuca._runtime import module_with, native_for, nccl
from cuca._runtime.hardware import card_file
from cuca.config import LocalModelConfig
from cuca.device import LocalDevice
from cuca.errors import ConfigError
from cuca.graph import Graph, Source
from cuca.graph.ops import Cache
from cuca.models import Pooling, Traced, trace
from cuca.models.projectors import Projector
from cuca.placement.budget import Budget, Freed, gpu_budget, host_budget
from cuca.placement.limits import projector_limits
from cuca.placement.planner import Layout, Plan, Planner
from cuca.placement.report import Placement
from cuca.placement.split import HOST

__all__ = [
    "Prepared",
    "budgets_for",
    "placed",
    "plan",
    "planner_for",
    "prepare",
    "prepare_projector",
    "target",
    "trace_for",
]

_log = logging.getLogger("cuca")


@dataclass(frozen=True)
class Prepared:
    """A model, ready to load. Its last partition gives the logits, and any rows to pool."""

    model: ModelSpec
    mtp: TrainedDrafter | None
    placement: Placement
    pooling: Pooling | None
    encoder: bool
    graphs: list[tuple[LocalDevice, Graph]]  # what each device runs, for its self-check
    tensors: Mapping[str, tuple[str, Sequence[int]]]  # the file's formats and shapes


def plan(header: Source, config: LocalModelConfig, freed: Freed | None = None) -> Placement:
    """What `prepare` would choose, from the file's header alone."""
    planner = planner_for(native_for(config.devices[0], config), header, config, freed)
    return planner.placement(planner.plan())


def prepare(native: Any, gguf: Source, config: LocalModelConfig) -> Prepared:
    """`config.device` must not be "auto". A model that does not fit raises `OutOfMemoryError`."""
    planner = planner_for(native, gguf, config)
    chosen, model = planner.plan(), planner.model
    placement = placed(planner, chosen)
    partitions, graphs, mtp = [], [], model.mtp
    caches, pinned = planner.caches(chosen), planner.pinnable(chosen)
    for (where, graph, footprint), cache in zip(chosen.layout.partitions, caches, strict=True):
        on_host = footprint.tables.keys() - chosen.uploaded
        device = planner.budgets[where].device
        source = mtp.drafter.builder.source if mtp and graph is mtp.graph else gguf
        described = target(device, config, footprint.host_nodes)
        described = replace(described, expert_cache=cache, pinned=pinned)
        partitions.append(Partition(graph.to_native(native, source, on_host), described))
        graphs.append((device, graph))
    proposer = None
    if mtp:
        limits = planner.limits_of(mtp.graph, chosen.limits)
        proposer = TrainedDrafter(partitions.pop(), limits, mtp.drafter.shifted, mtp.drafter.block)
    if planner.row_shares and config.devices[0].backend == "cuda":
        nccl.prepare()
    # The host reads every step of an encoder, and of a model with a trained drafter.
    pipelined = not (mtp or model.encoder) and _can_overlap(chosen.layout)
    spec = ModelSpec(partitions, chosen.limits, model.vocabulary, pipelined=pipelined)
    return Prepared(spec, proposer, placement, model.pooling, model.encoder, graphs, gguf.tensors())


def _can_overlap(layout: Layout) -> bool:
    """Whether it is split by layer. Two partitions that use the CPU would fight for its cores."""
    gpus = {place for place, graph, _ in layout.partitions if not graph.has_sums} - {HOST}
    on_cpu = [place == HOST or bool(it.host_nodes) for place, _, it in layout.partitions]
    return len(gpus) > 1 and sum(on_cpu) <= 1


def placed(planner: Planner, chosen: Plan) -> Placement:
    """For a load: it raises unless the plan fits."""
    placement, trained = planner.placement(chosen), planner.model.builder.trained_context
    if not placement.fits:
        raise planner.refusal(chosen)
    if chosen.limits.context > trained:
        _log.warning(
            "context_length=%d is past the %d tokens that the model was trained on",
            *(chosen.limits.context, trained),
        )
    return placement


def prepare_projector(
    native: Any, projector: Projector, config: LocalModelConfig, device: LocalDevice
) -> ModelSpec:
    """In the memory that the model's plan has kept for it."""
    limits = projector_limits(projector, on_gpu=config.devices[0] != LocalDevice.cpu())
    graph = projector.graph.to_native(native, projector.source)
    return ModelSpec([Partition(graph, target(device, config))], limits, vocabulary=1)


def _as_text(folder: os.PathLike[str]) -> str | None:
    """Kernels are not kept in a folder whose name is not Unicode."""
    try:
        return os.fspath(folder).encode().decode()
    except UnicodeEncodeError:
        return None


def target(device: LocalDevice, config: LocalModelConfig, host_nodes: Sequence[int] = ()) -> Target:
    """What opens a backend on `device`. A GPU leaves `host_nodes` to the CPU."""
    hosts_a_part = device != config.devices[0] and device.required_feature is None
    kernels = "tuned" if hosts_a_part else config.kernels
    where = Target(str(device), kernels, config.threads, _as_text(cache_dir(config)), host_nodes)
    if device.required_feature is None:
        return where
    return replace(where, tuning=card_file(module_with(device.backend), device, config).tuning)


def planner_for(
    native: Any, gguf: Source, config: LocalModelConfig, freed: Freed | None = None
) -> Planner:
    budgets = budgets_for(native, config, freed)
    return Planner(trace_for(gguf, config), config, budgets, native)


def budgets_for(native: Any, config: LocalModelConfig, freed: Freed | None = None) -> list[Budget]:
    """Those of the GPUs, then the host's. `memory_limit` binds the host only if there is no GPU."""
    gpus = [device for device in config.devices if device != LocalDevice.cpu()]
    if config.split_mode == "none":
        if len(gpus) > 1 and config.tensor_split:
            raise ConfigError('tensor_split has no meaning with split_mode="none"')
        gpus = gpus[:1]
    limit = config.memory_limit if isinstance(config.memory_limit, int) else None
    host = host_budget(native, None if gpus else limit, freed)
    return [*(gpu_budget(native, gpu, limit, freed) for gpu in gpus), host]


def trace_for(gguf: Source, config: LocalModelConfig) -> Traced:
    """The model, with its keys and values stored as `kv_type` says."""
    model = trace(gguf)
    if model.encoder and (config.drafter not in (None, "auto") or config.kv_type == "q8_0"):
        raise ConfigError(
            "an encoder writes no text and keeps no K/V: leave out drafter and kv_type"
        )
    if config.kv_type == "q8_0":
        for graph in (part.graph for part in (model, model.mtp) if part):
            caches = {cache: replace(cache, quantized=True) for cache in graph.uses(Cache)}
            for node in graph.nodes:
                node.rewrite(Cache, caches.__getitem__)
    return model
