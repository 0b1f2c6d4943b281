"""The bytes that a run takes. docs/memory.md gives the formula."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cache

from cuca.graph import Graph
from cuca.graph.ops import (
    Attention,
    Cache,
    Constant,
    Embed,
    Experts,
    Matmul,
    Node,
    Normalize,
    Pick,
    Recurrence,
    Value,
    Weight,
)
from cuca.placement.limits import Limits
from cuca.placement.pools import PAGE

Formats = Mapping[str, tuple[int, int, int]]  # as `_native.formats` gives them
_TRANSFER = 32 * 2**20  # of streamed weights, as the file has them


def weight_bytes(weight: Weight, formats: Formats) -> int:
    block, size, _ = formats[weight.format]
    return weight.rows * (weight.cols // block) * size


def page_bytes(state: Cache) -> int:
    """Of keys and values. Backends pad an f16 head to 16 columns."""
    if state.quantized:
        return 2 * PAGE * state.heads * (state.head_size + 2 * -(-state.head_size // 32))
    return 2 * PAGE * state.heads * -(-state.head_size // 16) * 16 * 2


def _lives(run: Graph) -> dict[Node, int]:
    """For each value, a bit for each node at which a GPU keeps it. The CPU keeps none longer."""
    first = dict.fromkeys(run.inputs, 0) | {node: at for at, node in enumerate(run.nodes)}
    last = first | {v.node: at for at, node in enumerate(run.nodes) for v in node.uses(Value)}
    last |= dict.fromkeys([*run.inputs, *run.outputs], len(run.nodes))
    for at, node in enumerate(run.nodes):
        if (
            isinstance(node.op, Normalize) and node.epilogue.residual
        ):  # the next node may do its work
            for read in (node.op.x.node, node.epilogue.residual.node):
                last[read] = max(last[read], at + 1)
    for node in run.nodes:
        if isinstance(node.op, Pick):  # where all are output rows, its result is its operand
            last[node.op.x.node] = max(last[node.op.x.node], last[node])
    return {node: (2 << last[node]) - (1 << start) for node, start in first.items()}


def _shared(values: list[tuple[int, int]]) -> int:
    """Given bytes and lives, the bytes of the buffers that `Sharing` in the engine would make."""
    buffers: list[tuple[int, int]] = []
    for size, life in values:
        free = [(abs(held - size), n) for n, (held, busy) in enumerate(buffers) if not busy & life]
        if free:
            n = min(free)[1]
            buffers[n] = max(buffers[n][0], size), buffers[n][1] | life
        else:
            buffers.append((size, life))
    return sum(size for size, _ in buffers)


class Footprint:
    """A run's sizes in bytes. A GPU's run may leave some nodes to the host, which has `lent`."""

    def __init__(self, run: Graph, formats: Formats, hosted: Collection[Node] = ()) -> None:
        self.host_nodes = [index for index, node in enumerate(run.nodes) if node in hosted]
        lent = [run.nodes[index] for index in self.host_nodes]
        self.lent = Footprint(Graph(lent, []), formats) if lent else None
        streamed = [sum(weight_bytes(w, formats) for w in node.uses(Weight)) for node in lent]
        self.staging = max(streamed) + min(max(streamed), _TRANSFER) if lent else 0
        own = Graph([node for node in run.nodes if node not in hosted], [])
        others = Graph([node for node in own.nodes if not isinstance(node.op, Embed)], [])
        sizes = {weight: weight_bytes(weight, formats) for weight in own.uses(Weight)}
        multiplied = sum(sizes.pop(weight) for weight in others.uses(Weight))
        self.weights = multiplied + 4 * sum(constant.size for constant in run.uses(Constant))
        self.tables = sizes  # those that are only looked up in, and so can stay in the file
        self._caches = own.uses(Cache)
        self._slot = 4 * sum(state.size for state in own.uses(Recurrence))
        self._run = run
        self._lives = _lives(run)
        self._scratch = cache(self._count_scratch)

    def state(self, limits: Limits) -> int:
        pages = sum(
            page_bytes(state) * (limits.windowed_pages if state.window else limits.pages)
            for state in self._caches
        )
        return pages + self._slot * limits.slots

    def scratch(self, limits: Limits) -> int:
        return self._scratch(limits.tokens, limits.output_rows)

    def _count_scratch(self, tokens: int, output_rows: int) -> int:
        sizes = [
            (4 * (output_rows if node.output_rows else tokens) * node.width, life)
            for node, life in self._lives.items()
        ]
        values = min(_shared(sizes), _shared(sorted(sizes, key=lambda each: -each[0])))
        working = [0, 0, 0]  # operands rounded to f16; the experts' inner rows; their results
        for node in self._run.nodes:
            rows, op = output_rows if node.output_rows else tokens, node.op
            if isinstance(op, Matmul | Attention):
                working[0] = max(
                    working[0], 2 * rows * (op.x if isinstance(op, Matmul) else op.q).width
                )
            elif isinstance(op, Experts):
                inner = op.down.weight.cols
                needs = 2 * max(op.x.width, inner), 4 * inner, 4 * node.width
                working = [
                    max(most, rows * op.used * need)
                    for most, need in zip(working, needs, strict=True)
                ]
        gathered = sum(4 * tokens * table.cols for table in self.tables)
        return values + sum(working) + gathered
