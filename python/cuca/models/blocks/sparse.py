"""The indexer of sparse attention: a few small heads that choose the blocks of keys to read."""

from __future__ import annotations

import math

import numpy as np

from cuca.graph import Builder, Layer, Value
from cuca.graph.formula import Term, parts, rotary, total
from cuca.graph.ops import BlockKeys, Blocks, Constant, Rope, Select
from cuca.models.blocks.taps import convolve

_LARGEST_BLOCK = 64  # tokens. A sequence keeps as many of its latest keys, for their mean.


class Indexer:
    """A block's key is the mean of its tokens', turned as the first of them is."""

    def __init__(self, m: Builder, rope: Rope) -> None:
        """`rope` pairs the halves of what it turns."""
        frequencies, axes = rope.frequencies, rope.axes

        def on_axis(axis: int) -> Term:
            own = Constant(frequencies.size, lambda: frequencies.values() * (_axes(axes) == axis))
            return parts(own)[0] * rotary(axis)

        angles = total(map(on_axis, range(3 if axes else 1)))
        turns = m.compute("turns", angles.cos() * rope.magnitude, angles.sin() * rope.magnitude)
        self._turns = {1: turns}  # the cosines and sines of a block's first token, by its size

    def __call__(self, layer: Layer, x: Value) -> Blocks | None:
        """What each token of this layer attends to, or `None` if that is all."""
        if not (block := layer.integer("attention.compress_ratios", 0)):
            return None
        if block > _LARGEST_BLOCK:
            raise layer.invalid("attention.compress_ratios", block)
        budget = layer.integer("attention.indexer.top_k")
        if budget % block:
            raise layer.disagrees("attention.indexer.top_k", f"a block has {block} tokens")
        heads, size = (
            layer.integer(f"attention.indexer.{n}") for n in ("head_count", "key_length")
        )
        if size < self._turns[1].width:
            raise layer.disagrees("attention.indexer.key_length", "RoPE turns more columns")
        q = layer.linear(layer.projection("indexer.q_proj", heads * size), x)
        k = layer.linear(layer.projection("indexer.k_proj", size), x)
        if block > 1:
            k = convolve(layer, k, block, lambda: 1 / block)
        if block not in self._turns:
            self._turns[block] = convolve(layer, self._turns[1], block, lambda: np.eye(block)[0])
        q, k = (
            _turned(layer, "q", q, size, self._turns[1]),
            _turned(layer, "k", k, size, self._turns[block]),
        )
        op = Select(q, k, block, budget // block, BlockKeys.of(size, block))
        return Blocks(layer.emit("indexer", op, op.budget), block)


def _axes(axes: Constant | None) -> np.ndarray | int:
    return axes.values() if axes else 0


def _turned(layer: Layer, name: str, x: Value, size: int, turns: Value) -> Value:
    """Each head of `x`, normed and turned. It is cut into pieces, so that pairs are whole terms."""
    piece = math.gcd(turns.width // 2, size)
    raw, factors = parts(x, piece, x.width // size), parts(turns, piece, 0)
    gains = parts(layer.constant(f"indexer.{name}_norm.weight", size), piece, 0)
    scale = 1 / (total(part * part for part in raw).sum() / size + layer.model.epsilon).sqrt()
    head = [part * scale * gain for part, gain in zip(raw, gains, strict=True)]
    for first in range(half := len(factors) // 2):
        (a, b), (cos, sin) = (head[first], head[first + half]), factors[first::half]
        head[first], head[first + half] = a * cos - b * sin, b * cos + a * sin
    return layer.compute(f"indexer.{name}", *head)
