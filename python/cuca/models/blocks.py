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


def window(layer: Layer, period: int = 0, default: int = 0) -> int | None:
    """The layer's attention window. Unless the file says otherwise, every `period`th has none."""
    size = layer.integer("attention.sliding_window", default)
    pattern = layer.model.key("attention.sliding_window_pattern", period)
    if isinstance(pattern, list | tuple):
        windowed = bool(layer.key("attention.sliding_window_pattern"))
    elif pattern:
        windowed = not layer.is_last_of(layer.integer("attention.sliding_window_pattern", period))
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
    qk_norm: Literal["head", "whole"] | None = None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    position_scale: PositionScale | None = None,
    gated: bool = False,
) -> Value:
    """Self-attention, from the Q, K and V projections to the output projection.

    `scale` serves where the file names none, and is 1 / sqrt(head size) by default. If `gated`,
    each head of Q is followed by a gate.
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
        layer.number("attention.scale", 0.0) or scale or size**-0.5,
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
    key = "expert_shared_feed_forward_length" if suffix else "feed_forward_length"
    layer.confirm(key, up.weight.rows, f"`{up.weight.tensor}`")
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
    """Routing, and the weighted sum of the chosen experts.

    `renormalise` serves where the file does not say whether their shares add up to 1.
    """
    count, used = layer.integer("expert_count"), layer.integer("expert_used_count")
    if used > count:
        raise layer.invalid("expert_used_count", used)
    logits = layer.linear(layer.projection("ffn_gate_inp", count), router_input or x)
    if layer.has("ffn_gate.0"):
        raise ModelFileError(
            "the file has a tensor for each expert, as converters wrote until April 2024; "
            "get a newer file of the model, which stacks them"
        )
    if layer.has("ffn_gate_up_exps"):
        gate, up = layer.projection("ffn_gate_up_exps").halves(count)
    else:
        gate, up = layer.projection("ffn_gate_exps"), layer.projection("ffn_up_exps")
    down = layer.projection("ffn_down_exps", count * x.width)
    # Some families have no key for an expert's width but that of a dense block.
    width_key = "expert_" * ("expert_feed_forward_length" in layer.model.keys)
    layer.confirm(f"{width_key}feed_forward_length", down.weight.cols, f"`{down.weight.tensor}`")
    renormalise = bool(layer.key("expert_weights_norm", renormalise))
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
        raise layer.disagrees("ssm.inner_size", f"only {count} value heads of {size} can be run")
    width = (2 * key_heads + count) * size
    inputs = layer.projections("attn_qkv_gate", {"attn_qkv": width, "attn_gate": count * size})
    inputs += layer.projections("ssm_beta_alpha", {"ssm_beta": count, "ssm_alpha": count})
    mixed, gate, beta, alpha = (layer.linear(projection, x) for projection in inputs)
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
