"""Convolutions over a sequence's last few tokens, whose kernels are not simply a file's tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from cuca.graph import Layer, Value
from cuca.graph.builder import Scope
from cuca.graph.formula import Term, numbers, parts, total
from cuca.graph.ops import Constant, Conv, Recurrence


def convolve(scope: Scope, x: Value, taps: int, kernel: Callable[[], ArrayLike]) -> Value:
    """`kernel` gives [columns, taps], or one row for all. The last tap is the token's own."""
    weights = Constant(x.width * taps, lambda: np.broadcast_to(kernel(), (x.width, taps)))
    return scope.emit("conv", Conv(x, weights, taps, Recurrence((taps - 1) * x.width)), x.width)


def dilated(layer: Layer, name: str, x: Value, taps: int, step: int) -> Value:
    """A convolution whose taps are `step` tokens apart."""
    kernel, reach = layer.constant(f"{name}.weight", x.width * taps), (taps - 1) * step + 1
    return convolve(
        layer, x, reach, lambda: kernel.values().reshape(-1, taps) @ np.eye(reach)[::step]
    )


def smoothed(layer: Layer, name: str, x: Value, taps: int) -> Value:
    """`x` plus its convolution, at the size of `x`."""
    kernel = layer.constant(f"{name}.weight", x.width * taps)
    own = np.arange(taps) == taps - 1
    return convolve(
        layer, x, taps, lambda: (kernel.values().reshape(-1, taps) + own) / (taps + 1) ** 0.5
    )


def steered(layer: Layer, name: str, x: Value, taps: int, changes: Value, heads: int) -> Term:
    """Like `smoothed`, but each token adds its `changes`, [heads, tokens back], to the kernel."""
    kernel, size = layer.constant(f"{name}.weight", x.width * taps), x.width // heads
    # [heads, taps, size]: for each tap a copy of the head, which is then held back until its turn.
    copies = x.gather(np.arange(x.width).reshape(heads, 1, size).repeat(taps, axis=1))
    delays = np.tile(np.eye(taps).repeat(size, axis=0), (heads, 1))
    inputs = parts(convolve(layer, copies, taps, lambda: delays), size, heads)
    fixed = Constant(kernel.size, lambda: kernel.values().reshape(heads, size, taps).swapaxes(1, 2))
    by_tap = zip(inputs, parts(fixed, size, heads), numbers(changes, heads)[::-1], strict=True)
    mixed = total(past * (weight + change) for past, weight, change in by_tap)
    return (mixed + inputs[-1]) / math.sqrt(2 * taps + 1)
