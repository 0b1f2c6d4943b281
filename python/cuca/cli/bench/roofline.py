"""The work that a test cannot avoid, and from it the highest rate that a card allows.

Only products and attention count: their weights and K/V are read once a step, at the memory's peak
bandwidth, and multiplied at the peak rate of the matrix units with f16 operands.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cuca._runtime import native_for
from cuca.cli.bench.measure import Test
from cuca.device import LocalDevice
from cuca.graph import Graph, ops


@dataclass(frozen=True)
class Work:
    """For each of a test's tokens."""

    flops: float
    bytes: float

    def limit(self, bandwidth: float | None, matrix_rate: float | None) -> float | None:
        """Tokens a second, if both peaks are known."""
        if not (bandwidth and matrix_rate):
            return None
        return 1 / max(self.bytes / bandwidth, self.flops / matrix_rate)


def work(graph: Graph, test: Test) -> Work:
    """A prompt counts as one step, and decoding as a step for each token."""
    steps = 1 if test.kind == "prompt" else test.tokens
    flops = size = 0.0
    formats = native_for(LocalDevice.cpu()).formats()
    for node in graph.nodes:
        op = node.op
        # Of one sequence, the rows that this node has in all steps together.
        positions = test.depth + np.arange(test.tokens)[-steps if node.output_rows else 0 :]
        rows = len(positions) * test.sequences
        if isinstance(op, ops.Matmul | ops.HeadMatmul | ops.Experts):
            chosen = op.used / op.logits.width if isinstance(op, ops.Experts) else 1
            # The share of the experts that a step's rows choose, if they choose evenly.
            touched = 1 - (1 - chosen) ** (rows / steps)
            for weight in node.uses(ops.Weight):
                block, block_bytes, _ = formats[weight.format]
                flops += 2 * rows * chosen * weight.rows * weight.cols
                size += steps * touched * weight.rows * weight.cols * block_bytes / block
        elif isinstance(op, ops.Attention):
            cache = op.cache
            most = op.blocks.size * op.blocks.chosen.width if op.blocks else cache.window
            own = positions % most if most and op.mask == "chunked" else positions
            seen = np.minimum(own + 1, most or np.inf)
            columns = test.sequences * (cache.head_size + cache.value_size)
            flops += 2 * seen.sum() * columns * node.width / cache.value_size
            if cache.latent:
                columns = test.sequences * cache.head_size
            # A half for each value, or a byte for each and a half for every 32.
            size += (
                seen[-steps:].sum() * columns * cache.heads * (34 / 32 if cache.quantized else 2)
            )
    tokens = test.tokens * test.sequences
    return Work(flops / tokens, size / tokens)
