"""The blocks that families are made of. Each adds a bias wherever the file has one."""

from __future__ import annotations

from typing import Literal

from cuca.errors import ModelFileError
from cuca.graph import Layer, Value
from cuca.graph.ops import (
    Attention,
    Cache,
    CacheWrite,
    Conv,
    Delta,
    Experts,
    Gate,
    PositionScale,
    Projection,
    Recurrence,
    Rope,
    Route,
)
from cuca.models.rotary import head_size, heads


def window(layer: Layer, period: int, default: int = 0) -> int | None:
    """The layer's attention window. Unless the file says otherwise, every `period`th has none."""
    size = layer.integer("attention.sliding_window", default)
    if isinstance(layer.model.key("attention.sliding_window_pattern", period), list | tuple):
        windowed = bool(layer.key("attention.sliding_window_pattern"))
    else:
        period = layer.integer("attention.sliding_window_pattern", period)
        windowed = not layer.is_last_of(period)
    return size if size and windowed else None


def kv_heads(layer: Layer) -> int:
    return layer.integer("attention.head_count_kv", heads(layer))


def qkv(layer: Layer, q_rows: int, kv_rows: int) -> tuple[Projection, Projection, Projection]:
    """The three projections, whether the file keeps them apart or fused."""
    if not layer.has("attn_qkv"):
        k, v = (layer.projection(name, kv_rows) for name in ("attn_k", "attn_v"))
        return layer.projection("attn_q", q_rows), k, v
    fused = layer.projection("attn_qkv", q_rows + 2 * kv_rows)
    k, v = (fused.select(start, kv_rows) for start in (q_rows, q_rows + kv_rows))
    return fused.select(0, q_rows), k, v


def attention(
    layer: Layer,
    x: Value,
    rope: Rope | None,
    *,
    qk_norm: Literal["head", "whole"] | None = None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    position_scale: PositionScale | None = None,
    gated: bool = False,
) -> Value:
    """Self-attention, from the Q, K and V projections to the output projection.

    `scale` is 1 / sqrt(head size) by default. If `gated`, each head of Q is followed by a gate.
    """
    size, count = head_size(layer), heads(layer)
    cache = Cache(kv_heads(layer), size, window)
    to_q, to_k, to_v = qkv(layer, (1 + gated) * count * size, cache.heads * size)
    to_q, to_gate = to_q.halves(count) if gated else (to_q, None)
    q, k, v = (layer.linear(projection, x) for projection in (to_q, to_k, to_v))
    gate = to_gate and layer.linear(to_gate, x)
    if qk_norm:
        group = size if qk_norm == "head" else None
        q, k = layer.norm("attn_q_norm", q, group), layer.norm("attn_k_norm", k, group)
    op = Attention(
        q,
        cache,
        CacheWrite(k, v),
        scale or size**-0.5,
        rope,
        position_scale=position_scale,
        softcap=softcap or None,
        sinks=layer.optional_constant("attn_sinks.weight", count),
    )
    mixed = layer.emit("attention", op, q.width)
    return layer.linear("attn_output", mixed * gate.activate("sigmoid") if gate else mixed)


def gated_ffn(
    layer: Layer, x: Value, activation: Literal["silu", "gelu"] = "silu", suffix: str = ""
) -> Value:
    """Where the file has no gate matrix, the first half of the up matrix is the gate."""
    up = layer.projection(f"ffn_up{suffix}")
    has_gate = layer.has(f"ffn_gate{suffix}")
    gate, up = (
        (layer.projection(f"ffn_gate{suffix}", up.weight.rows), up) if has_gate else up.halves()
    )
    inner = layer.linear(gate, x).activate(activation) * layer.linear(up, x)
    return layer.linear(f"ffn_down{suffix}", inner)


def experts(
    layer: Layer,
    x: Value,
    join: Gate = "silu",
    *,
    renormalise: bool = True,
    router_input: Value | None = None,
) -> Value:
    """Routing, and the weighted sum of the chosen experts."""
    count, used = layer.integer("expert_count"), layer.integer("expert_used_count")
    if used > count:
        raise layer.invalid("expert_used_count", used)
    logits = layer.linear(layer.projection("ffn_gate_inp", count), router_input or x)
    if layer.has("ffn_gate_up_exps"):
        gate, up = layer.projection("ffn_gate_up_exps").halves(count)
    else:
        gate, up = layer.projection("ffn_gate_exps"), layer.projection("ffn_up_exps")
    down = layer.projection("ffn_down_exps", count * x.width)
    scales = layer.optional_constant("ffn_down_exps.scale", count)
    shares = layer.emit("route", Route(logits, used, renormalise=renormalise), count)
    op = Experts(x, shares, used, gate, up, down, join, scales=scales, routed=True)
    return layer.emit("experts", op, x.width) * (layer.number("expert_weights_scale", 0.0) or 1.0)


def feed_forward(layer: Layer, x: Value) -> Value:
    """A dense block, or experts and their shared expert: whichever the layer has."""
    if not layer.has("ffn_gate_inp"):
        return gated_ffn(layer, x)
    if not layer.has("ffn_up_shexp"):
        return experts(layer, x)
    shared = gated_ffn(layer, x, suffix="_shexp")
    if layer.has("ffn_gate_inp_shexp"):
        shared *= layer.linear("ffn_gate_inp_shexp", x).activate("sigmoid")
    return experts(layer, x) + shared


def delta_net(layer: Layer, x: Value) -> Value:
    """Linear attention: a short convolution, the gated delta rule, and a gated norm."""
    size, taps = layer.integer("ssm.state_size"), layer.integer("ssm.conv_kernel")
    key_heads, count = layer.integer("ssm.group_count"), layer.integer("ssm.time_step_rank")
    if layer.integer("ssm.inner_size", count * size) != count * size:
        raise ModelFileError("a delta net's key and value heads must have the same size")
    width = (2 * key_heads + count) * size
    mixed = layer.linear(layer.projection("attn_qkv", width), x)
    gate, beta, alpha = (layer.linear(name, x) for name in ("attn_gate", "ssm_beta", "ssm_alpha"))
    kernel = layer.constant("ssm_conv1d.weight", width * taps)
    conv = Conv(mixed, kernel, taps, Recurrence((taps - 1) * width))
    delta = Delta(
        layer.emit("conv", conv, width).activate("silu"),
        beta,
        alpha,
        layer.constant("ssm_dt.bias", count),
        layer.constant("ssm_a", count),
        key_heads,
        size,
        layer.model.epsilon,
        Recurrence(count * size * size),
    )
    out = layer.norm("ssm_norm", layer.emit("delta", delta, count * size), size)
    return layer.linear("ssm_out", out * gate.activate("silu"))
