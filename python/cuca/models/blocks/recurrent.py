"""The blocks that keep a state of fixed size in place of keys and values."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from cuca.graph import Layer, Value
from cuca.graph.ops import Activation, Conv, Delta, Recurrence, Scan


def short_conv(layer: Layer, x: Value) -> Value:
    """A convolution over the last few tokens, with a gate before it and one after."""
    inputs = layer.linear(layer.projection("shortconv.in_proj", 3 * x.width), x)
    before, after, values = inputs.split([x.width] * 3)
    mixed = _conv(layer, "shortconv.conv", layer.integer("shortconv.l_cache"), before * values)
    return layer.linear("shortconv.out_proj", mixed * after)


def delta_net(
    layer: Layer, x: Value, grouped: bool = False, activation: Activation = "silu"
) -> Value:
    """Linear attention: a short convolution, the gated delta rule, and a gated norm.

    Value heads take the key heads in turn, unless those of one key head are `grouped`. The
    `activation` is the gate's.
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
    return layer.linear("ssm_out", out * gate.activate(activation))


def mamba2(layer: Layer, x: Value) -> Value:
    """A short convolution, the selective scan, and a gated norm over each group of heads."""
    inner, heads = layer.integer("ssm.inner_size"), layer.integer("ssm.time_step_rank")
    size, groups = layer.integer("ssm.state_size"), layer.integer("ssm.group_count")
    if inner % heads or heads % groups:
        raise layer.disagrees("ssm.time_step_rank", f"{inner} columns are in {groups} groups")
    widths = [inner, inner + 2 * groups * size, heads]
    gate, xbc, step = layer.linear(layer.projection("ssm_in", sum(widths)), x).split(widths)
    xbc = _conv(layer, "ssm_conv1d", layer.integer("ssm.conv_kernel"), xbc).activate("silu")
    bias, decay, skip = (layer.constant(name, heads) for name in ("ssm_dt.bias", "ssm_a", "ssm_d"))
    scan = Scan(xbc, step, bias, decay, skip, groups, size, Recurrence(inner * size))
    gated = layer.emit("scan", scan, inner) * gate.activate("silu")
    normed = layer.norm(layer.constant("ssm_norm.weight", inner), gated, inner // groups)
    return layer.linear("ssm_out", normed)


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
    state, bias = Recurrence((taps - 1) * x.width), layer.optional_constant(f"{name}.bias", x.width)
    return layer.emit("conv", Conv(x, kernel, taps, state, bias), x.width)
