"""RoPE's frequencies, under each kind of scaling that a file can ask for."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cuca.errors import ModelFileError
from cuca.graph import Builder, Layer
from cuca.graph.ops import Constant, LongRope, Pairs, Rope

_SCALINGS = ("none", "linear", "yarn", "longrope")


def head_size(layer: Layer, suffix: str = "") -> int:
    """`suffix` is `_swa` where windowed layers have a size of their own."""
    common = layer.integer("attention.key_length", layer.model.width // heads(layer))
    usual = layer.integer("attention.key_length" + suffix, common)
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
    latent = "attention.kv_lora_rank" in m.keys  # its heads have a part for RoPE alone
    size = m.integer("rope.dimension_count") if latent else head_size(m.layers[0])
    columns = columns or m.integer("rope.dimension_count", 0) or size
    base = m.number("rope.freq_base", 1e4) if base is None else base
    if columns % 2 or columns > 1 << 16 or base <= 1:
        raise ModelFileError(f"RoPE cannot turn {columns} columns with the base {base}")
    if m.integer("rope.dimension_count", 0) > size:
        raise m.disagrees("rope.dimension_count", f"a head has {size} columns")
    frequencies = base ** (-np.arange(0, columns, 2) / columns)
    if not scaled:
        return Rope(_divided(frequencies, None), pairs)

    kind = m.key("rope.scaling.type", "linear")
    if kind not in (*_SCALINGS, "", "default"):
        raise ModelFileError(f"unknown RoPE scaling `{kind}`; supported: {', '.join(_SCALINGS)}")
    factor = m.number("rope.scaling.factor", 1.0) or 1.0
    if kind == "longrope" or m.has("rope_factors_long"):
        return _long_rope(m, pairs, frequencies)
    magnitude = m.number("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        stretched = _yarn_shares(m, columns, base)
        frequencies = frequencies * (stretched / factor + 1 - stretched)
        magnitude *= _yarn_magnitude(m, factor)
    elif kind == "linear":
        frequencies = frequencies / factor
    divisors = m.optional_constant("rope_freqs.weight", columns // 2)  # Llama 3's scaling
    return Rope(_divided(frequencies, divisors), pairs, magnitude)


def mrope(m: Builder) -> Rope:
    """Qwen's M-RoPE, whose pairs turn by time, row and column in turn. Text has all three alike."""
    rotation = rope(m, "halves")
    if not m.projector:
        return rotation
    sections = m.key("rope.dimension_sections")
    if not isinstance(sections, list) or [type(count) for count in sections[:3]] != [int] * 3:
        raise m.invalid("rope.dimension_sections", sections)
    pairs = np.arange(rotation.frequencies.size)
    axes = np.where(pairs // 3 < np.array(sections[:3])[pairs % 3], pairs % 3, 0)
    return replace(rotation, axes=Constant(len(axes), lambda: axes))


def longrope_magnitude(stretch: float, original: int) -> float:
    """For a context of `stretch` times the `original` one, unless the model names another."""
    return math.sqrt(1 + math.log(max(stretch, 1), max(original, 2)))


def _long_rope(m: Builder, pairs: Pairs, frequencies: NDArray[np.float64]) -> Rope:
    short, long = (
        _divided(frequencies, m.constant(f"rope_factors_{length}.weight", len(frequencies)))
        for length in ("short", "long")
    )
    original = original_context(m)
    usual = longrope_magnitude(m.trained_context / original, original)
    magnitude = m.number("rope.scaling.attn_factor", usual)
    return Rope(short, pairs, magnitude, long=LongRope(long, magnitude, original))


def _divided(frequencies: NDArray[np.float64], divisors: Constant | None) -> Constant:
    return Constant(len(frequencies), lambda: frequencies / (divisors.values() if divisors else 1))


def _yarn_shares(m: Builder, columns: int, base: float) -> NDArray[np.float64]:
    """How far each pair is stretched: 0 if it turns often in the original context, 1 if seldom."""

    def pair_that_turns(key: str, default: float) -> float:
        turns = m.number(f"rope.scaling.{key}", default) or default
        return columns / 2 * math.log(original_context(m) / (2 * math.pi * turns), base)

    low, high = pair_that_turns("yarn_beta_fast", 32.0), pair_that_turns("yarn_beta_slow", 1.0)
    if m.key("rope.scaling.yarn_truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, columns - 1)
    return np.clip((np.arange(columns // 2) - low) / (high - low or 1e-3), 0.0, 1.0)


def _yarn_magnitude(m: Builder, factor: float) -> float:
    """What YaRN multiplies queries and keys by."""
    growth = 0.1 * math.log(max(factor, 1.0))
    usual = (1 + growth) / (1 + growth * m.number("rope.scaling.yarn_log_multiplier", 0.0))
    # The key holds a config's `attention_factor`, which replaces the usual value, or else vLLM's
    # `attn_factor`, which transformers ignores. Published configs have the latter only beside
    # vLLM's `extrapolation_factor`, or to cancel the usual value.
    stated = m.number("rope.scaling.yarn_attn_factor", 0.0)
    for_vllm = "rope.scaling.yarn_ext_factor" in m.keys or abs(stated * usual - 1) < 1e-4
    return usual if for_vllm or not stated else stated
