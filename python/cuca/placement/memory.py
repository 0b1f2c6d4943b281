"""The bytes that a run takes. docs/memory.md gives the formula."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from cuca.graph import Graph
from cuca.graph.ops import Cache, Constant, Embed, Experts, Matmul, Node, Recurrence, Value, Weight
from cuca.placement.limits import Limits
from cuca.pools import PAGE

Formats = Mapping[str, tuple[int, int, int]]  # as `_native.formats` gives them


def weight_bytes(weight: Weight, formats: Formats) -> int:
    block, size, _ = formats[weight.format]
    return weight.rows * (weight.cols // block) * size


@dataclass(frozen=True)
class Footprint:
    """A run's sizes in bytes, apart from the limits that multiply them."""

    weights: int
    tables: dict[Weight, int]  # those that are only looked up in, and so can stay in the file
    page: int
    windowed_page: int
    slot: int
    token: int  # scratch for a row of the step
    picked_row: int

    @classmethod
    def of(cls, run: Graph, formats: Formats) -> Footprint:
        others = Graph([node for node in run.nodes if not isinstance(node.op, Embed)], [])
        sizes = {weight: weight_bytes(weight, formats) for weight in run.uses(Weight)}
        multiplied = sum(sizes.pop(weight) for weight in others.uses(Weight))
        pages = [0, 0]
        for cache in run.uses(Cache):
            pages[cache.window is not None] += PAGE * cache.heads * cache.head_size * 2 * 2
        return cls(
            weights=multiplied + 4 * sum(constant.size for constant in run.uses(Constant)),
            tables=sizes,
            page=pages[0],
            windowed_page=pages[1],
            slot=4 * sum(state.size for state in run.uses(Recurrence)),
            token=_row_bytes(run, picked=False),
            picked_row=_row_bytes(run, picked=True),
        )

    def state(self, limits: Limits) -> int:
        pages = self.page * limits.pages + self.windowed_page * limits.windowed_pages
        return pages + self.slot * limits.slots

    def scratch(self, limits: Limits) -> int:
        return self.token * limits.tokens + self.picked_row * limits.picked


def _row_bytes(run: Graph, picked: bool) -> int:
    """The most values that are live at once, and the largest working space of a node."""
    live, peak = set(run.outputs), 0
    for node in reversed(run.nodes):
        live.update(value.node for value in node.uses(Value))
        peak = max(peak, sum(other.width for other in live if other.picked == picked))
        live.discard(node)
    working = max((_working_bytes(node) for node in run.nodes if node.picked == picked), default=0)
    return 4 * peak + working


def _working_bytes(node: Node) -> int:
    op = node.op
    if isinstance(op, Matmul):
        return 2 * op.x.width
    if isinstance(op, Experts):
        return op.used * (6 * op.down.weight.cols + 4 * node.width) + 2 * op.x.width
    return 0
