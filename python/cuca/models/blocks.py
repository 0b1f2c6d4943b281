"""The blocks that families are made of. Each adds a bias wherever the file has one."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from cuca.errors import ModelFileError
from cuca.graph import Layer, Value
from cuca.graph.ops import (
    Activation,
    Attention,
    Cache,
    CacheWrite,
    Conv,
    Delta,
    Experts,
    Gate,
    Groups,
    PositionScale,
    Projection,
    Recurrence,
    Rope,
    Route,
)
from cuca.models.rotary import head_size, heads

Score = Literal["softmax", "sigmoid"]
_SCORES: dict[int, Score] = {1: "softmax", 2: "sigmoid"}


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
    qk_norm: Literal["head", "whole"] | None = None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    position_scale: PositionScale | None = None,
    gated: bool | Activation = False,
) -> Value:
    """Self-attention, from the Q, K and V projections to the output projection.

    `scale` serves where the file names none, and is 1 / sqrt(head size) by default. `gated` is a
    gate's activation, or `True` for a sigmoid. The gate is `attn_gate`, with a row for each column
    or each head; in a file without that, each head of Q is followed by its gate.
    """
    size, count = head_size(layer), heads(layer)
    cache = Cache(kv_heads(layer), size, window)
    in_q = bool(gated) and not layer.has("attn_gate")
    to_q, to_k, to_v = qkv(layer, (1 + in_q) * count * size, cache.heads * size)
    to_q, to_gate = to_q.halves(count) if in_q else (to_q, None)
    q, k, v = (layer.linear(projection, x) for projection in (to_q, to_k, to_v))
    gate = layer.linear(to_gate or "attn_gate", x) if gated else None
    q_norm = k_norm = None
    if qk_norm == "head":
        q_norm, k_norm = (layer.rms(f"attn_{part}_norm", size) for part in "qk")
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
    )
    mixed = layer.emit("attention", op, q.width)
    if gate:
        if gate.width == count:
            gate = gate.gather(np.arange(count).repeat(size))
        mixed *= gate.activate("sigmoid" if isinstance(gated, bool) else gated)
    return layer.linear("attn_output", mixed)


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


def route(layer: Layer, x: Value, score: Score, renormalise: bool) -> tuple[Value, int]:
    """Each expert's share, and how many are chosen. The file's keys count before the arguments."""
    count, used = layer.integer("expert_count"), layer.integer("expert_used_count")
    if used > count:
        raise layer.invalid("expert_used_count", used)
    code = layer.integer("expert_gating_func", 0)
    if code and code not in _SCORES:
        raise layer.invalid("expert_gating_func", code)
    groups = layer.integer("expert_group_count", 0)
    logits = layer.linear(layer.projection("ffn_gate_inp", count), x)
    op = Route(
        logits.softcap(layer.number("router_logit_softcapping", 0.0)),
        used,
        _SCORES.get(code, score),
        bool(layer.key("expert_weights_norm", renormalise)),
        layer.optional_constant("exp_probs_b.bias", count),
        Groups(groups, layer.integer("expert_group_used_count")) if groups > 1 else None,
    )
    return layer.emit("route", op, count), used


def experts(
    layer: Layer,
    x: Value,
    join: Gate = "silu",
    *,
    score: Score = "softmax",
    renormalise: bool = True,
    router_input: Value | None = None,
) -> Value:
    """Routing, and the weighted sum of the chosen experts.

    `score` and `renormalise`, which makes the shares add up to 1, serve where the file is silent.
    """
    shares, used = route(layer, router_input or x, score, renormalise)
    count = shares.width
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
    own = "expert_feed_forward_length" in layer.model.keys
    key = "expert_feed_forward_length" if own else "feed_forward_length"
    layer.confirm(key, down.weight.cols, f"`{down.weight.tensor}`")
    scales = layer.optional_constant("ffn_down_exps.scale", count)
    op = Experts(x, shares, used, gate, up, down, join, scales=scales, routed=True)
    return layer.emit("experts", op, x.width) * (layer.number("expert_weights_scale", 0.0) or 1.0)


def feed_forward(
    layer: Layer, x: Value, *, score: Score = "softmax", renormalise: bool = True
) -> Value:
    """A dense block, or experts and their shared expert: whichever the layer has."""
    if not layer.has("ffn_gate_inp"):
        return gated_ffn(layer, x)
    shared = gated_ffn(layer, x, suffix="_shexp") if layer.has("ffn_up_shexp") else None
    if shared and layer.has("ffn_gate_inp_shexp"):
        shared *= layer.linear("ffn_gate_inp_shexp", x).activate("sigmoid")
    routed = experts(layer, x, score=score, renormalise=renormalise)
    return routed + shared if shared else routed


def short_conv(layer: Layer, x: Value) -> Value:
    """A convolution over the last few tokens, with a gate before it and one after."""
    inputs = layer.linear(layer.projection("shortconv.in_proj", 3 * x.width), x)
    before, after, values = inputs.split([x.width] * 3)
    mixed = _conv(layer, "shortconv.conv", layer.integer("shortconv.l_cache"), before * values)
    return layer.linear("shortconv.out_proj", mixed * after)


def delta_net(layer: Layer, x: Value, grouped: bool = False) -> Value:
    """Linear attention: a short convolution, the gated delta rule, and a gated norm.

    Value heads take the key heads in turn, unless those of one key head are `grouped`.
    """
    size, taps = layer.integer("ssm.state_size"), layer.integer("ssm.conv_kernel")
    key_heads, count = layer.integer("ssm.group_count"), layer.integer("ssm.time_step_rank")
    if layer.integer("ssm.inner_size", count * size) != count * size:
        raise layer.disagrees("ssm.inner_size", f"only {count} value heads of {size} can be run")
    if count % key_heads:
        raise layer.invalid("ssm.group_count", key_heads)
    width = (2 * key_heads + count) * size
    if layer.has("ssm_in"):
        mixed, gate = _by_key_head(layer, x, size, key_heads, count)
    else:
        rows = {"attn_qkv": width, "attn_gate": count * size}
        mixed, gate = (layer.linear(to, x) for to in layer.projections("attn_qkv_gate", rows))
    if layer.has("ssm_ba"):
        rates = list(layer.projection("ssm_ba", 2 * count).halves(key_heads))
    else:
        rates = layer.projections("ssm_beta_alpha", {"ssm_beta": count, "ssm_alpha": count})
    beta, alpha = (layer.linear(to, x) for to in rates)
    mixed = _conv(layer, "ssm_conv1d", taps, mixed).activate("silu")
    if grouped and count > key_heads:  # each value head gets a copy of its query and its key
        copies = [count // key_heads] * (2 * key_heads) + [1] * count
        mixed = mixed.gather(np.arange(width).reshape(-1, size).repeat(copies, axis=0))
        key_heads = count
    delta = Delta(
        mixed,
        beta,
        alpha,
        layer.constant("ssm_dt" if layer.has("ssm_dt", "") else "ssm_dt.bias", count),
        layer.constant("ssm_a", count),
        key_heads,
        size,
        layer.model.epsilon,
        Recurrence(count * size * size),
    )
    out = layer.norm("ssm_norm", layer.emit("delta", delta, count * size), size)
    return layer.linear("ssm_out", out * gate.activate("silu"))


def _by_key_head(layer: Layer, x: Value, size: int, key_heads: int, count: int) -> list[Value]:
    """A delta net's Q, K and V, and its gate, from Qwen3-Next's early files."""
    both = layer.linear(layer.projection("ssm_in", 2 * (key_heads + count) * size), x)
    return [both.gather(columns) for columns in delta_inputs(size, key_heads, count)]


def delta_inputs(size: int, key_heads: int, heads: int) -> list[NDArray[np.intp]]:
    """Where Q, K and V are, and where the gate is, if each key head has its four together."""
    places = np.arange(2 * (key_heads + heads) * size).reshape(key_heads, -1)
    q, k, v, gate = np.hsplit(places, np.cumsum([size, size, heads // key_heads * size]))
    return [np.concatenate([q, k, v], axis=None), gate.ravel()]


def _conv(layer: Layer, name: str, taps: int, x: Value) -> Value:
    kernel = layer.constant(f"{name}.weight", x.width * taps)
    return layer.emit("conv", Conv(x, kernel, taps, Recurrence((taps - 1) * x.width)), x.width)
