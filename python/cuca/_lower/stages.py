"""A model over stages: the plan that the engine's process makes, and each worker's part of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from cuca._lower import Prepared, budgets_for, placed, trace_for
from cuca._lower.spec import ModelSpec, Partition, Target
from cuca.config import LocalModelConfig
from cuca.errors import ConfigError
from cuca.graph import Graph, Source
from cuca.placement.budget import Budget
from cuca.placement.limits import Limits
from cuca.placement.stages import StagePlanner, stage_graphs
from cuca.sources.projectors import is_auto

if TYPE_CHECKING:
    from cuca._native import Relay


@dataclass(frozen=True)
class Cut:
    """All that a worker needs, besides the file, to find its part."""

    places: tuple[int, ...]  # the stage of each layer
    limits: Limits
    uploaded: frozenset[str]  # the embedding tables that go to a GPU

    def lowered(
        self, native: Any, source: Source, config: LocalModelConfig, stage: int
    ) -> tuple[Graph, Any]:
        """A stage's graph, and that as a `_native.Graph`."""
        graph = stage_graphs(trace_for(source, config), self.places)[stage]
        uploaded = self.uploaded if config.devices[0].required_feature else ()
        on_host = {it for it in graph.footprint(native).tables if it.tensor not in uploaded}
        return graph, graph.to_native(native, source, on_host)


def for_stages(config: LocalModelConfig) -> LocalModelConfig:
    """Refuses what stages cannot honour. They take no projector."""
    asked = {
        "several devices": isinstance(config.device, tuple),
        "gpu_layers": config.gpu_layers is not None,
        "cpu_experts": config.cpu_experts,
        "tensor_split": config.tensor_split,
        'split_mode="row"': config.split_mode == "row",
        'a drafter other than "lookup"': config.drafter not in (None, "auto", "lookup"),
        "a projector": config.projector is not None and not is_auto(config),
    }
    for name, given in asked.items():
        if given:
            raise ConfigError(f"stages cannot be used with {name}")
    return replace(config, projector=None)


def stage_budget(native: Any, config: LocalModelConfig, sharers: int) -> Budget:
    """Here, where so many stages use the same memory. `memory_limit` is for each."""
    whole = budgets_for(native, replace(config, memory_limit=None))[0]
    own = budgets_for(native, config)[0]

    def part(size: int | None, limit: int | None) -> int | None:
        return limit if size is None or limit is None else min(size // sharers, limit)

    return replace(own, most=part(whole.most, own.most), free=part(whole.free, own.free))


def prepare(
    native: Any, source: Source, planner: StagePlanner, relay: Relay
) -> tuple[Prepared, Cut]:
    """The engine gets the whole graph only for its shapes, and reads none of its weights."""
    plan, model = planner.plan(), planner.model
    placement = placed(planner, plan)
    whole = [Partition(model.graph.to_native(native, source), Target("cpu"))]
    spec = ModelSpec(whole, plan.limits, model.vocabulary, relay)
    prepared = Prepared(spec, None, placement, model.pooling, model.encoder, [], source.tensors())
    uploaded = frozenset(table.tensor for table in plan.uploaded)
    return prepared, Cut(plan.layout.split.places, plan.limits, uploaded)
