"""Single operations at the sizes of a real model, timed on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cuca.graph import Graph, Value, ops
from cuca.verify.compare import Comparison
from cuca.verify.operations import Kit
from cuca.verify.steps import Schedule

_REPEATS = 3  # a card's clocks rise under load


@dataclass(frozen=True)
class Workload:
    """The schedule's last step is what is timed."""

    build: Callable[[Kit], Value]
    schedule: Schedule

    def seconds(self, comparison: Comparison) -> float:
        kit = Kit()
        graph = Graph.of(self.build(kit))
        with comparison.open(kit.source, graph, self.schedule) as runner:
            for step in kit.steps(graph, self.schedule):
                runner.forward(*step)
            return min(runner.seconds() for _ in range(_REPEATS))


def product(tokens: int, rows: int, cols: int) -> Workload:
    def build(kit: Kit) -> Value:
        return ops.emit(
            "product", ops.Matmul(kit.input(cols), (kit.weight("Q4_K", rows, cols),)), rows
        )

    return Workload(build, [[(0, tokens, 1)]])


def attention(heads: int, chunk: int, chunks: int, tokens: int) -> Workload:
    """Of `tokens` tokens, after so many chunks. Four heads of 128 columns share a K/V head."""
    return Workload(partial(_attention, heads), [*[[(0, chunk, 1)]] * chunks, [(0, tokens, 1)]])


def _attention(heads: int, kit: Kit) -> Value:
    widths = [128 * heads, 32 * heads, 32 * heads]
    q, k, v = kit.input(sum(widths)).split(widths)
    op = ops.Attention(q, ops.Cache(heads // 4, 128), ops.CacheWrite(k, v), 128**-0.5, None)
    return ops.emit("attention", op, q.width)


def rate(comparison: Comparison, tokens: int = 512, size: int = 4096) -> float:
    """In FLOP a second. The product takes the slowest GPUs a tenth of a second."""
    return 2 * tokens * size * size / product(tokens, size, size).seconds(comparison)
