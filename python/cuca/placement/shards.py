"""The split by row, which is tensor parallelism: each GPU gets a graph with a part of every layer.

The product that ends a block is cut into *bands* of its input's columns: whole heads, or a run of
the inner width. A GPU multiplies its band, and the sum of those terms is the block's result, which
all then have. Going back from there, a GPU keeps only the columns that its bands depend on.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import lcm

import numpy as np

from cuca.graph import Graph, ops
from cuca.graph.ops import Cache, Constant, Epilogue, Node, Op, Projection, Value, Weight
from cuca.placement.narrowing import Indexes, columns_of, entries, narrow
from cuca.placement.split import HOST, cut

Formats = Mapping[str, tuple[int, int, int]]  # as `_native.formats` gives them
Partitions = list[tuple[int, Graph]]

MAIN = 0
"""The GPU that also has the inputs, the embeddings and the head."""
_CHUNK = 32  # columns that every band starts at a multiple of
_ENDS_A_BLOCK = re.compile(
    r"blk\.\d+\.(attn_output|ffn_down(_shexp)?|ssm_out|shortconv\.out_proj)\.weight(\.lora_a)?"
)


def by_row(
    partitions: Partitions, hosted: Collection[Node], shares: Sequence[float], formats: Formats
) -> Partitions:
    """Divides what follows the last node on the host. The main GPU's part comes last."""
    *earlier, (place, graph) = partitions
    start = max((at + 1 for at, node in enumerate(graph.nodes) if node in hosted), default=0)
    if place == HOST or not any(map(_ends, graph.nodes[start:])):
        return partitions
    *before, (_, graph) = cut(graph, [at >= start for at in range(len(graph.nodes))])
    division = _Division(graph, shares, formats)
    gpus = [*(gpu for gpu, share in enumerate(shares) if share and gpu != MAIN), MAIN]
    whole = [(place, own) for _, own in before]
    return [*earlier, *whole, *((gpu, _Shard(division, gpu).graph()) for gpu in gpus)]


def _ends(node: Node) -> tuple[Weight, ...]:
    """If it ends a block, the weights that are cut into bands."""
    op = node.op
    if isinstance(op, ops.Experts):
        return (op.down.weight,)
    if isinstance(op, ops.Matmul) and all(_ENDS_A_BLOCK.fullmatch(w.tensor) for w in op.weights):
        return () if op.gate else op.weights
    return ()


def _sources(x: Value) -> list[Node]:
    """Its node, and those whose columns that one only passes on or scales."""
    node = x.node
    op, factor = node.op, node.epilogue.factor
    operands = [op.x] if isinstance(op, ops.Map | ops.Pick | ops.Normalize) else []
    operands += [factor.x] if factor else []
    return [node, *(it for y in operands if y.width == x.width for it in _sources(y))]


def _grain(node: Node, gpus: int) -> int:
    """The columns that belong together: a head, or the heads of a group where there are enough."""
    match op := node.op:
        case ops.Attention(cache=cache):
            return node.width // cache.heads if cache.heads >= gpus else cache.value_size
        case ops.Scan():
            return node.width // (op.groups if op.groups >= gpus else op.step.width)
        case ops.HeadMatmul():
            return node.width // op.heads
        case ops.Delta():
            return op.head_size
        case ops.Normalize():
            return op.norm.group
    return 1


class _Division:
    """Who multiplies which columns."""

    def __init__(self, graph: Graph, shares: Sequence[float], formats: Formats) -> None:
        self.graph, self._formats = graph, formats
        self._shares = np.array(shares) / sum(shares)
        self._owed = np.zeros(len(shares))  # weights, by which each has so far had too little
        self._dealt: dict[object, list[range]] = {}
        self.bands: dict[Node, list[range]] = {}  # for each GPU
        self.carried: set[Node] = set()  # whose terms are added to the next node's, before one sum
        readers = graph.readers()
        for node in graph.nodes:
            if isinstance(node.op, ops.Embed | ops.Ngrams):  # only the main GPU knows each token
                self.bands[node] = [range(gpu == MAIN) for gpu in range(len(shares))]
            elif weights := _ends(node):
                self.bands[node] = self._bands(node, weights)
                x = node.epilogue.residual
                if x and x.is_whole and x.node in self.bands and readers[x.node] == 1:
                    self.carried.add(x.node)

    def _bands(self, node: Node, weights: Sequence[Weight]) -> list[range]:
        """Layers that share K/V or weights get the same ones."""
        op, columns = node.op, weights[0].cols
        sources = _sources(op.x) if isinstance(op, ops.Matmul) else []
        gpus = int(np.count_nonzero(self._shares))
        blocks = (self._formats[weight.format][0] for weight in weights)
        unit = lcm(_CHUNK, *blocks, *(_grain(source, gpus) for source in sources))
        if node.epilogue.activation or (isinstance(op, ops.Matmul) and op.norm):
            unit = columns  # it is not linear in its bands, so one GPU gets it all
        caches = (it.op.cache for it in sources if isinstance(it.op, ops.Attention))
        key = next(caches, weights[0]), columns, unit
        if key not in self._dealt:
            self._dealt[key] = self._deal(columns, unit, sum(weight.rows for weight in weights))
        return self._dealt[key]

    def _deal(self, columns: int, unit: int, rows: int) -> list[range]:
        """Each gets the whole units of its share. The rest go to those that are owed the most."""
        units = max(1, columns // unit)
        counts, size = np.floor(self._shares * units).astype(int), rows * columns / units
        self._owed += size * (self._shares * units - counts)
        takers = sorted(np.flatnonzero(self._shares), key=lambda gpu: -self._owed[gpu])
        for gpu in takers[: units - counts.sum()]:
            counts[gpu] += 1
            self._owed[gpu] -= size
        ends = [columns if end == units else end * unit for end in accumulate(counts.tolist())]
        return [range(start, end) for start, end in pairwise([0, *ends])]

    def term(self, node: Node, gpu: int) -> tuple[Op, Epilogue] | None:
        """What a GPU adds to a node's result. The first with a band has the bias and residual."""
        bands, epilogue = self.bands[node], node.epilogue
        first, residual = not any(bands[:gpu]), epilogue.residual
        if residual and residual.node in self.carried:
            residual = residual if self.term(residual.node, gpu) else None
        elif not (first and bands[gpu]):
            residual = None
        if not bands[gpu]:
            scaled = Epilogue(total_scale=epilogue.total_scale)
            return (ops.Map(residual), scaled) if residual else None
        op = node.op if sum(map(bool, bands)) == 1 else _banded(node.op, bands[gpu], first)
        return op, replace(epilogue, residual=residual)


def _banded(op: Op, band: range, biased: bool) -> Op:
    def columns(weight: Weight) -> Weight:
        return replace(weight, cols=len(band), band=(band.start, weight.cols))

    if isinstance(op, ops.Matmul):
        weights = tuple(map(columns, op.weights))
        return ops.Matmul(op.x[band.start : band.stop], weights, bias=op.bias if biased else None)
    assert isinstance(op, ops.Experts)
    inner, count = op.down.weight.cols, op.logits.width

    def rows(side: Projection) -> Projection:
        """That band of every expert's."""
        weight = side.weight
        stride = inner if weight.run == weight.stride else weight.stride
        own = replace(weight, rows=count * len(band), run=len(band), stride=stride)
        bias = side.bias and entries(
            side.bias, np.add.outer(inner * np.arange(count), band).ravel()
        )
        return Projection(replace(own, start=weight.start + band.start), bias)

    down = Projection(columns(op.down.weight), op.down.bias if biased else None)
    return replace(op, gate=op.gate and rows(op.gate), up=rows(op.up), down=down)


class _Shard:
    """One GPU's graph."""

    def __init__(self, division: _Division, gpu: int) -> None:
        self._division, self._whole, self._gpu = division, division.graph, gpu
        self._kv_heads: dict[Cache | ops.Uncached, set[int]] = defaultdict(set)  # that it keeps
        self._nodes: list[Node] = []
        self._made: dict[Node, tuple[Node, Indexes]] = {}  # with the columns that it has
        self._zeros: dict[int, Value] = {}

    def graph(self) -> Graph:
        # A cache's last reader is met first, and may not want all the heads that the others do.
        parts, kept_before = self._parts(), 0
        while kept_before < (kept_now := sum(map(len, self._kv_heads.values()))):
            parts, kept_before = self._parts(), kept_now
        caches = {it: replace(it, heads=len(heads)) for it, heads in self._kv_heads.items()}
        for node in self._whole.inputs:
            given = node.value if self._gpu == MAIN else self._nothing(node)
            self._add(node, np.arange(node.width), ops.Map(given), ops.NO_EPILOGUE, summed=True)
        for node in self._whole.nodes:
            summed = node in self._division.bands and node not in self._division.carried
            if node in parts:
                kept, op, epilogue = parts[node]
                if isinstance(op, ops.Attention):
                    op = replace(op, cache=caches[op.cache])
                op, epilogue = ops.rewrite((op, epilogue), Value, self._operand)
                self._add(node, kept, op, epilogue, summed)
            elif summed:
                zeros = ops.Map(self._nothing(node))
                self._add(node, np.arange(node.width), zeros, ops.NO_EPILOGUE, summed)
        if self._gpu != MAIN:
            return Graph(self._nodes, self._nodes[-1:])
        outputs = [self._made[node][0] for node in self._whole.outputs]
        return Graph(self._nodes, outputs, self._whole.names)

    def _parts(self) -> dict[Node, tuple[Indexes, Op, Epilogue]]:
        """What it computes of each node. The operands are still the whole graph's."""
        wanted = {
            node: np.zeros(node.width, bool) for node in (*self._whole.inputs, *self._whole.nodes)
        }
        for node in self._whole.outputs if self._gpu == MAIN else ():
            wanted[node][:] = True
        parts = {}
        for node in reversed(self._whole.nodes):
            op, kv_heads = node.op, set[int]()
            if isinstance(op, ops.Attention) and (wanted[node].any() or op.cache in self._kv_heads):
                kv_heads = self._kv_heads[op.cache]
                if op.write and not wanted[node].any():  # it runs only for a later layer's sake
                    wanted[node][min(kv_heads) * node.width // op.cache.heads] = True
            if node in self._division.bands:
                if term := self._division.term(node, self._gpu):
                    parts[node] = np.arange(node.width), *term
            elif wanted[node].any():
                parts[node] = narrow(node, np.flatnonzero(wanted[node]), kv_heads)
            for x in ops.find(parts.get(node, ())[1:], Value):
                wanted[x.node][columns_of(x)] = True
        return parts

    def _add(self, node: Node, kept: Indexes, op: Op, epilogue: Epilogue, summed: bool) -> None:
        own = replace(node, op=op, width=len(kept), epilogue=epilogue, summed=summed)
        self._nodes.append(own)
        self._made[node] = own, kept

    def _emit(self, name: str, op: Op, width: int) -> Value:
        value = ops.emit(name, op, width)
        self._nodes.append(value.node)
        return value

    def _operand(self, x: Value) -> Value:
        node, kept = self._made[x.node]
        places = np.searchsorted(kept, columns_of(x))
        if (np.diff(places) == 1).all():
            return Value(node, int(places[0]), x.width)
        columns = Constant(x.width, lambda: places)
        return self._emit(node.name, ops.Gather(node.value, columns), x.width)

    def _nothing(self, node: Node) -> Value:
        """Zeros in its shape."""
        width = node.width
        if width not in self._zeros:
            table = Constant(width, lambda: np.zeros(width))
            self._zeros[width] = self._emit("zeros", ops.Lookup(table, width, 0), width)
        zeros = self._zeros[width]
        return self._emit("zeros", ops.Pick(zeros), width) if node.output_rows else zeros
