"""The split by row: each feed-forward block is cut along its inner width, and the pieces dealt out.

A piece is some rows of the gate and up matrices and the matching columns of the down matrix. The
block's result is the sum of the pieces', so nothing as wide as the inner width changes device.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from cuca.graph import Graph
from cuca.graph.ops import NO_EPILOGUE, Constant, Experts, Matmul, Node, Projection, Weight

Formats = Mapping[str, tuple[int, int, int]]  # as `_native.formats` gives them

_MOST_PIECES = 8
_CHUNK = 32  # columns that every piece is a multiple of
_DENSE = re.compile(r"blk\.\d+\.ffn_(gate|up|down)(_shexp)?\.weight(?P<adapter>\.lora_[ab])?")


def shard(
    graph: Graph, layers: Container[int], shares: Sequence[float], formats: Formats
) -> dict[Node, int]:
    """Rewrites those layers, and gives the GPU of each piece's nodes. The main GPU has the rest."""

    def size(nodes: list[Node]) -> int:
        weights = Graph(nodes, []).uses(Weight)
        return sum(w.rows * w.cols // formats[w.format][0] * formats[w.format][1] for w in weights)

    blocks = {last: block for last, block in _blocks(graph).items() if last.layer in layers}
    inside = {node for block in blocks.values() for node in block}
    others = [node for node in graph.nodes if node not in inside and node.layer >= 0]
    held = [size(others)] + [0] * (len(shares) - 1)
    places: dict[Node, int] = {}
    nodes = []
    for node in graph.nodes:
        if node not in blocks:
            nodes += [] if node in inside else [node]
            continue
        pieces, gpus = _pieces(blocks[node], len(shares), formats), []
        for piece in pieces:
            gpu = min(
                (load / share, gpu)
                for gpu, (load, share) in enumerate(zip(held, shares, strict=True))
                if share
            )[1]
            held[gpu] += size(piece)
            gpus.append(gpu)
        for piece, gpu in zip(pieces, sorted(gpus), strict=True):
            places.update(dict.fromkeys(piece, gpu))
            nodes += piece
    graph.nodes = nodes
    return places


def _blocks(graph: Graph) -> dict[Node, list[Node]]:
    """By its last node, each block: experts, or a gated product and the product of its result."""
    readers, blocks = graph.readers(), {}
    for node in graph.nodes:
        op = node.op
        if node.epilogue.activation:
            continue
        if isinstance(op, Experts):
            blocks[node] = [node]
        elif isinstance(op, Matmul) and len(op.weights) == 1 and not op.norm and op.x.is_whole:
            gated = op.x.node
            is_gated = (
                isinstance(gated.op, Matmul) and gated.op.gate and gated.epilogue == NO_EPILOGUE
            )
            if is_gated and readers[gated] == 1:
                blocks[node] = [gated, node]
    return blocks | _adapted_blocks(graph)


def _adapted_blocks(graph: Graph) -> dict[Node, list[Node]]:
    """Dense blocks with the products of LoRA adapters among theirs. They are dealt out whole."""
    places: dict[int, list[int]] = defaultdict(list)
    adapted = set()
    for place, node in enumerate(graph.nodes):
        for match in filter(None, (_DENSE.fullmatch(w.tensor) for w in node.uses(Weight))):
            places[node.layer].append(place)
            adapted |= {node.layer} if match["adapter"] else set()
    blocks = [graph.nodes[places[layer][0] : places[layer][-1] + 1] for layer in adapted]
    return {b[-1]: b for b in blocks if not any(isinstance(node.op, Experts) for node in b)}


def _pieces(block: list[Node], gpus: int, formats: Formats) -> list[list[Node]]:
    """Equal pieces: the fewest that give each GPU one, as far as the format's blocks allow."""
    last = block[-1]
    op, epilogue, gated = last.op, last.epilogue, block[0].op
    if len(block) > 2:
        return [block]
    assert isinstance(op, Experts | Matmul)
    down = op.down if isinstance(op, Experts) else Projection(op.weights[0], op.bias)
    inner, unit = down.weight.cols, max(_CHUNK, formats[down.weight.format][0])
    counts = [count for count in range(1, _MOST_PIECES + 1) if inner % (count * unit) == 0]
    count = next((count for count in counts if count >= gpus), max(counts, default=1))
    if count == 1 or down.weight.run != down.weight.stride:
        return [block]

    width, pieces, so_far = inner // count, [], epilogue.residual
    for index in range(count):
        # Seen as a tensor of `width` columns, every `count`th row is this piece of a true row.
        start = down.weight.start * count + index
        columns = replace(down.weight, cols=width, start=start, run=1, stride=count)
        bias = None if index else down.bias
        final = index == count - 1
        own = last if final else replace(last, name=f"{last.name}.{index}")  # readers keep `last`
        own.epilogue = replace(
            epilogue, residual=so_far, total_scale=epilogue.total_scale if final else 1.0
        )
        part = slice(index * width, (index + 1) * width)
        if isinstance(op, Experts):
            gate, up = (
                Projection(_rows(p.weight, inner, part), _biases(p.bias, inner, part))
                for p in (op.gate or op.up, op.up)
            )
            own.op = replace(op, gate=op.gate and gate, up=up, down=Projection(columns, bias))
            pieces.append([own])
        else:
            assert isinstance(gated, Matmul)
            weights = tuple(_rows(weight, inner, part) for weight in gated.weights)
            joined = replace(gated, weights=weights, bias=_biases(gated.bias, inner, part))
            first = replace(block[0], name=f"{block[0].name}.{index}", op=joined, width=width)
            own.op = Matmul(first.value, (columns,), bias=bias)
            pieces.append([first, own])
        so_far = own.value
    return pieces


def _rows(weight: Weight, inner: int, part: slice) -> Weight:
    """That part of every `inner` rows."""
    width, stride = part.stop - part.start, inner if weight.run == weight.stride else weight.stride
    rows = weight.rows // inner * width
    return replace(weight, rows=rows, start=weight.start + part.start, run=width, stride=stride)


def _biases(bias: Constant | None, inner: int, part: slice) -> Constant | None:
    if bias is None:
        return None
    size = bias.size // inner * (part.stop - part.start)
    return Constant(size, lambda: bias.values().reshape(-1, inner)[:, part])
