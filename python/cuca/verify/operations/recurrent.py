"""Cases for the operations that keep a state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cuca.graph import Value, ops
from cuca.graph.ops import Epilogue, Factor
from cuca.verify.operations.kit import (
    ALONE,
    F16,
    F32,
    INT8,
    Case,
    Kit,
    case,
    emit,
)
from cuca.verify.steps import Rows


def _conv(kit: Kit, width: int, taps: int, biased: bool = False) -> Value:
    state = ops.Recurrence((taps - 1) * width)
    op = ops.Conv(kit.input(width, 3), kit.constant(width * taps), taps, state)
    return emit(replace(op, bias=kit.constant(width) if biased else None), width, Epilogue("silu"))


def _recurrent_block(kit: Kit) -> Value:
    """A convolution and a gated norm, which one token leaves to the products around them."""
    weights = (kit.weight("Q8_0", 200, 96), kit.weight("F16", 188, 96))
    gate, x, _ = emit(ops.Matmul(kit.input(96), weights), 388).split([192, 192, 4])
    conv = ops.Conv(x, kit.constant(192 * 4), 4, ops.Recurrence(3 * 192), kit.constant(192))
    norm = ops.Normalize(emit(conv, 192, Epilogue("silu")), kit.norm(64))
    normed = emit(norm, 192, Epilogue(factor=Factor(gate, "silu"), scale=1.5))
    return emit(ops.Matmul(normed, (kit.weight("Q8_0", 50, 192),)), 50)


def _scan(kit: Kit, heads: int, head_size: int, groups: int, size: int) -> Value:
    width = heads * head_size
    xbc, step = kit.input(width + 2 * groups * size, 3), kit.input(heads, 1)
    bias, decay, skip = kit.constant(heads), kit.constant(heads, -2.0, -0.01), kit.constant(heads)
    op = ops.Scan(xbc, step, bias, decay, skip, groups, size, ops.Recurrence(width * size))
    return emit(op, width, Epilogue(factor=Factor(kit.input(width, 2), "silu")))


def _delta(
    kit: Kit,
    key_heads: int,
    heads: int,
    size: int,
    epsilon: float,
    shape: Callable[[Rows], Rows] = np.asarray,
) -> Value:
    width = (2 * key_heads + heads) * size
    qkv, beta, alpha = kit.input(width + 2 * heads, shape=shape).split([width, heads, heads])
    bias, decay = kit.constant(heads), kit.constant(heads, -0.4, -0.01)
    state = ops.Recurrence(heads * size * size)
    op = ops.Delta(qkv, beta, alpha, bias, decay, key_heads, size, epsilon, state)
    return emit(op, heads * size, Epilogue(scale=3.0))


def _extreme(x: Rows) -> Rows:
    """For two heads of 32. Values rise through f16's range, keys get alike, and one decay wipes."""
    heads, values, alphas, row = x[:, :64], x[:, 64:128], x[:, -2:], np.arange(len(x))
    heads[(row > 100) & (row < 120)] += 4
    values *= 10 ** (row[:, None] / 10 - 8)
    alphas[row == 120] = 1e6
    return x


CASES: dict[str, Case] = {
    "recurrent-block": Case(_recurrent_block, 1.5 * INT8, ALONE),
    "conv-4": case(F32, _conv, 333, 4),
    "conv-2": case(F32, _conv, 300, 2, biased=True),
    "delta-128": case(F16, _delta, 2, 4, 128, 1e-6),
    "delta-48": case(F16, _delta, 1, 3, 48, 5.0),
    "delta-20": case(F16, _delta, 1, 2, 20, 1e-6),
    "delta-extreme": case(F16, _delta, 1, 2, 32, 1e-6, _extreme),
    "scan": case(F32, _scan, 4, 64, 2, 128),
    "scan-odd": case(F32, _scan, 3, 21, 1, 20),
}
