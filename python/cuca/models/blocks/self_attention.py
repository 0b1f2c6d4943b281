"""Self-attention, and the windows of its layers."""

from __future__ import annotations

from typing import Literal

import numpy as np

from cuca.graph import Layer, Value
from cuca.graph.ops import (
    Activation,
    Attention,
    Blocks,
    Cache,
    CacheWrite,
    Mask,
    PositionScale,
    Projection,
    Rope,
    Uncached,
)
from cuca.models.rotary import head_size, heads


def window(layer: Layer, period: int = 0, default: int = 0, first: bool = False) -> int | None:
    """The layer's attention window.

    Unless the file says otherwise, the last of every `period` layers has none, or else the `first`.
    """
    size = layer.integer("attention.sliding_window", default)
    pattern = layer.model.key("attention.sliding_window_pattern", period)
    if isinstance(pattern, list | tuple):
        windowed = bool(layer.key("attention.sliding_window_pattern"))
    elif pattern:
        period = layer.integer("attention.sliding_window_pattern", period)
        windowed = layer.index % period != 0 if first else not layer.is_last_of(period)
    else:  # Phi's files say "no window" with one that spans the context
        windowed = size < layer.model.trained_context
    return size if size and windowed else None


def kv_heads(layer: Layer) -> int:
    return layer.integer("attention.head_count_kv", heads(layer))


def qkv(layer: Layer, q_rows: int, kv_rows: int) -> tuple[Projection, Projection, Projection]:
    """The three projections, whether the file keeps them apart or fused."""
    rows = {"attn_q": q_rows, "attn_k": kv_rows, "attn_v": kv_rows}
    q, k, v = layer.projections("attn_qkv", rows)
    return q, k, v


def attention(
    layer: Layer,
    x: Value,
    rope: Rope | None,
    *,
    qk_norm: Literal["head", "whole", "plain"] | None = None,
    window: int | None = None,
    blocks: Blocks | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    position_scale: PositionScale | None = None,
    gated: bool | Activation = False,
    both_ways: bool = False,
    mask: Mask = "causal",
) -> Value:
    """Self-attention, from the Q, K and V projections to the output projection.

    `scale` serves where the file names none, and is 1 / sqrt(head size) by default. `gated` is a
    gate's activation, or `True` for a sigmoid. The gate is `attn_gate`, with a row for each column
    or each head; in a file without that, each head of Q is followed by its gate. An encoder
    attends `both_ways`, with no cache, and its window reaches half its size to either side. A
    `plain` norm is by head, with no gain.
    """
    size, count = head_size(layer), heads(layer)
    reach = window // 2 + 1 if both_ways and window else window
    cache = (Uncached if both_ways else Cache)(kv_heads(layer), size, reach)
    in_q = bool(gated) and not layer.has("attn_gate")
    to_q, to_k, to_v = qkv(layer, (1 + in_q) * count * size, cache.heads * size)
    to_q, to_gate = to_q.halves(count) if in_q else (to_q, None)
    q, k, v = (layer.linear(projection, x) for projection in (to_q, to_k, to_v))
    gate = layer.linear(to_gate or "attn_gate", x) if gated else None
    q_norm = k_norm = None
    if qk_norm == "head":
        q_norm, k_norm = (layer.rms(f"attn_{part}_norm", size) for part in "qk")
    elif qk_norm == "plain":
        q_norm = k_norm = layer.rms(None, size)
    elif qk_norm:
        q, k = layer.norm("attn_q_norm", q), layer.norm("attn_k_norm", k)
    op = Attention(
        q,
        cache,
        CacheWrite(k, v, k_norm),
        layer.number("attention.scale", 0.0) or scale or size**-0.5,
        rope,
        q_norm,
        position_scale=position_scale,
        softcap=softcap or None,
        sinks=layer.optional_constant("attn_sinks.weight", count),
        mask="both_ways" if both_ways else mask,
        blocks=blocks,
    )
    mixed = layer.emit("attention", op, q.width)
    if gate:
        if gate.width == count:
            gate = gate.gather(np.arange(count).repeat(size))
        mixed *= gate.activate("sigmoid" if isinstance(gated, bool) else gated)
    return layer.linear("attn_output", mixed)
