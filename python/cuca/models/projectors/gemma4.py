"""Gemma 4's two projectors. Both scale an image to about a fixed number of tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from cuca.errors import ConfigError, ModelFileError
from cuca.graph import Builder, Layer, Value
from cuca.graph.formula import numbers, parts
from cuca.graph.ops import Attention, CacheWrite, Constant, Floats, LayerNorm, Pick, Rope, Uncached
from cuca.models.projectors.base import COLUMN, ROW, Projector, Size, axial_rope, looked_up

_USUAL_TOKENS, _MOST_TOKENS = 280, 1120


class Gemma4(Projector):
    families = ("gemma4",)
    placeholder = "<|image|>"

    def configure(self, m: Builder, most_tokens: int | None) -> None:
        self.merge = m.integer("projector.scale_factor", 3)
        own = m.integer("image_max_pixels", 0) // self.token_side**2 or _USUAL_TOKENS
        self.tile_tokens = most_tokens or min(own, _MOST_TOKENS)
        if self.tile_tokens > _MOST_TOKENS:
            raise ConfigError(f"max_image_tokens={most_tokens} is past Gemma 4's {_MOST_TOKENS}")
        self.mean, self.deviation = self._normalising()

    def _normalising(self) -> tuple[Floats, Floats]:
        """The tower takes `2 * x - 1` of what the processor gives."""
        half = self.deviation * np.float32(0.5)
        return self.mean + half, half

    def describe(self, m: Builder) -> Value:
        x = self._with_positions(m, self.embedded(m, self.pixels(m)))
        size = m.layers[0].weight("attn_q_norm").cols
        rotation = axial_rope(size, "halves", m.number("rope.freq_base", 100.0), (COLUMN, ROW))
        for layer in m.layers:
            x += layer.norm("attn_post_norm", _attention(layer, layer.norm("ln1", x), rotation))
            normed = layer.norm("ln2", x)
            inner = _linear(layer, "ffn_gate", normed).activate("gelu")
            inner *= _linear(layer, "ffn_up", normed)
            x += layer.norm("ffn_post_norm", _linear(layer, "ffn_down", inner))
        x = self.merged(m, x, mean=True) * math.sqrt(m.width)
        if m.has("v.std_bias", ""):
            (bias,), (scale,) = (
                parts(m.constant(f"v.std_{n}", m.width)) for n in ("bias", "scale")
            )
            x = m.compute("standardized", (parts(x)[0] - bias) * scale)
        return m.linear("mm.input_projection", m.norm(None, x))

    def _with_positions(self, m: Builder, x: Value) -> Value:
        """The file has a table for columns and one for rows, far longer than any image needs."""
        name, _, shape = m.tensor("v.position_embd.weight")
        if len(shape) != 3 or (shape[0], shape[2]) != (2, x.width):
            raise ModelFileError(f"`{name}` has the shape {shape}, not two tables of {x.width}")
        both, rows = (
            m.constant(name, math.prod(shape)),
            min(shape[1], self.tile_tokens * self.merge),
        )

        def table(number: int) -> Constant:
            return Constant(rows * x.width, lambda: both.values().reshape(shape)[number, :rows])

        return x + looked_up(m, table(0), x.width, COLUMN) + looked_up(m, table(1), x.width, ROW)

    def scaled(self, width: int, height: int) -> Size:
        side, most = self.token_side, self.tile_tokens
        growth = math.sqrt(most * side**2 / (width * height))
        columns, rows = (math.floor(growth * size / side) for size in (width, height))
        if not rows or not columns:  # a thin strip
            columns, rows = (min(max(n, 1), most) for n in (width // height, height // width))
        return columns * side, rows * side

    def pieces(self, width: int, height: int) -> Sequence[str | int]:
        return "<|image>", math.prod(self.grid(width, height)), "<image|>"


class Gemma4Unified(Gemma4):
    """The 12B's has no transformer: a patch is as large as a token, and the model does the rest."""

    def configure(self, m: Builder, most_tokens: int | None) -> None:
        super().configure(m, most_tokens)
        self.patch, self.merge = self.token_side, 1

    def _normalising(self) -> tuple[Floats, Floats]:
        return self.mean, self.deviation

    def describe(self, m: Builder) -> Value:
        def normed(number: int, x: Value) -> Value:
            name = f"v.patch_norm.{number}"
            op = LayerNorm(x, m.rms(name, x.width, 1e-5), m.constant(f"{name}.bias", x.width))
            return m.emit(name, op, x.width)

        x = normed(2, self.embedded(m, normed(1, self.pixels(m))))
        x = normed(3, self._with_positions(m, x))
        return m.linear("mm.input_projection", m.norm(None, m.emit("tokens", Pick(x), x.width)))


def _attention(layer: Layer, x: Value, rotation: Rope) -> Value:
    size = 2 * rotation.frequencies.size
    # Each half of a head is turned by itself. With the middle quarters swapped, it is one turn.
    order = np.arange(size).reshape(2, 2, -1).swapaxes(0, 1).ravel()

    def swapped(part: str) -> Value:
        y, gain = (
            _linear(layer, f"attn_{part}", x),
            layer.constant(f"attn_{part}_norm.weight", size),
        )
        y = y.gather((np.arange(0, y.width, size)[:, None] + order).ravel())
        return layer.norm(Constant(size, lambda: gain.values()[order]), y, size)

    q, k, v = swapped("q"), swapped("k"), layer.norm(None, _linear(layer, "attn_v", x), size)
    heads = Uncached(max(k.width // size, 1), size)
    op = Attention(q, heads, CacheWrite(k, v), 1.0, rotation, mask="both_ways")
    return _linear(layer, "attn_output", layer.emit("attention", op, q.width))


def _linear(layer: Layer, name: str, x: Value) -> Value:
    """In E2B and E4B, training has fixed the range of each product's input and output."""
    product = layer.linear(name, _clamped(layer, f"{name}.input", x))
    return _clamped(layer, f"{name}.output", product)


def _clamped(layer: Layer, name: str, x: Value) -> Value:
    if not layer.has(f"{name}_min", ""):
        return x
    (y,) = parts(x)
    low, high = (layer.constant(f"{name}_{end}", 1) for end in ("min", "max"))
    # The least of two is the greatest of their negatives, negated. GPUs get no infinite bound.
    bounds = Constant(2, lambda: np.nan_to_num(np.concatenate([low.values(), -high.values()])))
    floor, negated_ceiling = numbers(bounds)
    return layer.compute(name, (y.max(floor) * -1.0).max(negated_ceiling) * -1.0)
