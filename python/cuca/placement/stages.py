"""Deals a model's layers to stages: workers that each have one device, and perhaps a machine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from cuca.config import LocalModelConfig
from cuca.device import LocalDevice
from cuca.errors import ConfigError
from cuca.graph import Graph
from cuca.graph.ops import Cache, Recurrence, Weight
from cuca.models import Traced
from cuca.placement.budget import HOST_CARD, Budget
from cuca.placement.planner import Layout, Plan, Planner
from cuca.placement.report import Part, Placement
from cuca.placement.split import Split, boundaries, cut

_FLOAT_BYTES = 4
_TRIES, _EASED = 32, 0.96  # a stage that is too full has its share cut so often, by this factor


def check_stage_count(model: Traced, stages: int) -> None:
    if stages > model.layers:
        raise ConfigError(f"stages={stages} is more than the model's {model.layers} layers")
    if stages > (most := len(boundaries(model)) - 1):
        raise ConfigError(f"stages={stages} would part layers that share K/V: the most is {most}")


def head_layers(model: Traced) -> float:
    """How many layers the head counts for: half its size, since a prompt's tokens skip it."""
    sizes: Counter[bool] = Counter()
    for node in (node for node in model.graph.nodes if node.layer >= 0):
        sizes[node.layer >= model.layers] += sum(it.rows * it.cols for it in node.uses(Weight))
    return model.layers * sizes[True] / max(sizes[False], 1) / 2


def stage_places(
    starts: Sequence[int], shares: Sequence[float], head: float = 0
) -> tuple[int, ...]:
    """The stage of each layer. Each gets at least one; `starts` are the boundaries.

    The last stage's share includes the `head`, in layers.
    """
    places: list[int] = []
    for stage, so_far in enumerate(accumulate(shares)):
        later = len(shares) - stage - 1
        ends = [end for end in starts[: len(starts) - later] if end > len(places)]
        ideal = (starts[-1] + head) * so_far / sum(shares)
        places += [stage] * (min((abs(end - ideal), end) for end in ends)[1] - len(places))
    return tuple(places)


def stage_graphs(model: Traced, places: tuple[int, ...]) -> list[Graph]:
    """One for each stage, since a step never goes back to an earlier one."""
    forwards = list(accumulate(map(Split(places).place, model.graph.nodes), max))
    graphs = [graph for _, graph in cut(model.graph, forwards)]
    states = Counter(it for graph in graphs for it in (*graph.uses(Cache), *graph.uses(Recurrence)))
    if len(graphs) != places[-1] + 1 or max(states.values(), default=1) > 1:
        raise ConfigError(f"this model cannot be cut into {places[-1] + 1} stages")
    return graphs


class StagePlanner(Planner):
    """A place is a stage. The host stands for the tables that GPUs leave in their mapped files."""

    def __init__(
        self, model: Traced, config: LocalModelConfig, stages: Sequence[Budget], native: Any
    ) -> None:
        check_stage_count(model, len(stages))
        own = [replace(budget, card=str(stage)) for stage, budget in enumerate(stages)]
        host = Budget(LocalDevice.cpu(), HOST_CARD, None, None)
        super().__init__(model, config, [*own, host], native)
        known = all(budget.free for budget in stages)
        self.shares = [(known and budget.free) or 1 for budget in stages]
        self._on_cpu = {n for n, budget in enumerate(stages) if not budget.device.required_feature}
        self._head = head_layers(model)
        self._layouts: dict[tuple[int, ...], Layout] = {}

    def plan(self) -> Plan:
        """Layers differ in size, and the ends hold the vocabulary: a full stage hands some on."""
        by_memory = self.shares
        for _ in range(_TRIES):
            layout = self._layout(0, 0)
            least = Plan(layout, self._least(self.context, layout.tokens), frozenset())
            if not (full := {int(budget.card) for budget, _, _ in self._shortfalls(least)}):
                return super().plan()
            self.shares = [share * _EASED ** (n in full) for n, share in enumerate(self.shares)]
        self.shares = by_memory
        return super().plan()

    def placement(self, plan: Plan) -> Placement:
        handed_on = (graph.outputs for _, graph, _ in plan.layout.partitions[:-1])
        return replace(
            super().placement(plan),
            gpu_layers=sum(place not in self._on_cpu for place in plan.layout.split.places),
            link_bytes=tuple(_FLOAT_BYTES * sum(n.width for n in nodes) for nodes in handed_on),
        )

    def _cures(self, plan: Plan) -> Iterator[str]:
        if context := self.max_context(plan.layout):
            yield f"context_length={context}"
        yield "more stages, on more machines or GPUs"

    def _layout(self, gpu_layers: int, host_experts: int) -> Layout:
        places = stage_places(self.starts, self.shares, self._head)
        if places not in self._layouts:
            graphs = enumerate(stage_graphs(self.model, places))
            partitions = [(stage, graph, graph.footprint(self.native)) for stage, graph in graphs]
            self._layouts[places] = Layout(Split(places), partitions)
        return self._layouts[places]

    def _has_small_steps(self, layout: Layout) -> bool:
        return bool(self._on_cpu) or super()._has_small_steps(layout)

    def _parts(self, plan: Plan) -> tuple[Part, ...]:
        """A CPU stage's tables are its own."""
        own = (it.tables for stage, _, it in plan.layout.partitions if stage in self._on_cpu)
        return super()._parts(replace(plan, uploaded=plan.uploaded.union(*own)))
