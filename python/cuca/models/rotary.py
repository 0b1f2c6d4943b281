"""RoPE's frequencies, under each kind of scaling that a file can ask for."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cuca.errors import ModelFileError
from cuca.graph import Builder, Layer
from cuca.graph.ops import Constant, Pairs, Rope

_SCALINGS = ("none", "linear", "yarn", "longrope")


def head_size(layer: Layer, suffix: str = "") -> int:
    """`suffix` is `_swa` where windowed layers have a size of their own."""
    usual = layer.integer("attention.key_length" + suffix, layer.model.width // heads(layer))
    if (values := layer.integer("attention.value_length" + suffix, usual)) != usual:
        raise ModelFileError(f"keys of {usual} and values of {values} columns are not supported")
    return usual


def heads(layer: Layer) -> int:
    return layer.integer("attention.head_count")


def original_context(m: Builder) -> int:
    return m.integer("rope.scaling.original_context_length", 0) or m.trained_context


def rope(
    m: Builder,
    pairs: Pairs,
    *,
    base: float | None = None,
    columns: int | None = None,
    scaled: bool = True,
) -> Rope:
    """The rotation that the file describes. Not `scaled`, it leaves out all context scaling."""
    columns = columns or m.integer("rope.dimension_count", 0) or head_size(m.layers[0])
    base = m.number("rope.freq_base", 1e4) if base is None else base
    if columns % 2 or columns > 1 << 16 or base <= 1:
        raise ModelFileError(f"RoPE cannot turn {columns} columns with the base {base}")
    frequencies = base ** (-np.arange(0, columns, 2) / columns)
    if not scaled:
        return Rope(Constant(columns // 2, lambda: frequencies), pairs)

    kind = m.key("rope.scaling.type", "linear")
    if kind not in _SCALINGS:
        raise ModelFileError(f"unknown RoPE scaling `{kind}`; supported: {', '.join(_SCALINGS)}")
    factor = m.number("rope.scaling.factor", m.number("rope.scale_linear", 1.0)) or 1.0
    magnitude = m.number("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        stretched = _yarn_shares(m, columns, base)
        frequencies = frequencies * (stretched / factor + 1 - stretched)
        growth = 0.1 * math.log(max(factor, 1.0))
        magnitude *= (1 + growth) / (1 + growth * m.number("rope.scaling.yarn_log_multiplier", 0.0))
    elif kind != "none":
        frequencies = frequencies / factor
    divisors = _divisors(m, columns // 2)
    table = Constant(columns // 2, lambda: frequencies / (divisors.values() if divisors else 1))
    return Rope(table, pairs, magnitude)


def on_text(m: Builder, rotation: Rope) -> Rope:
    """Interleaved multimodal RoPE, for text: a pair that no axis claims stays still."""
    sections = m.key("rope.dimension_sections")
    valid = isinstance(sections, list | tuple) and all(isinstance(n, int) for n in sections)
    if not valid or len(sections) < 3 or sum(sections) <= 0:
        raise m.invalid("rope.dimension_sections", sections)
    table = rotation.frequencies
    place = np.arange(table.size) % sum(sections)
    turns = place // 3 < np.array(sections)[place % 3]
    return replace(rotation, frequencies=Constant(table.size, lambda: table.values() * turns))


def _yarn_shares(m: Builder, columns: int, base: float) -> NDArray[np.float64]:
    """How far each pair is stretched: 0 if it turns often in the original context, 1 if seldom."""

    def pair_that_turns(key: str, default: float) -> float:
        turns = m.number(f"rope.scaling.{key}", default) or default
        return columns / 2 * math.log(original_context(m) / (2 * math.pi * turns), base)

    low = max(0, math.floor(pair_that_turns("yarn_beta_fast", 32.0)))
    high = min(columns - 1, math.ceil(pair_that_turns("yarn_beta_slow", 1.0)))
    return np.clip((np.arange(columns // 2) - low) / max(high - low, 1e-3), 0.0, 1.0)


def _divisors(m: Builder, count: int) -> Constant | None:
    """Llama 3's and LongRoPE's scaling, which arrive as tensors."""
    short, long = (
        m.optional_constant(f"rope_factors_{n}.weight", count) for n in ("short", "long")
    )
    if m.has("rope_freqs") or not (short and long):
        return m.optional_constant("rope_freqs.weight", count) or short or long
    original = original_context(m)
    return Constant(count, lambda: (long if m.context_length > original else short).values())
