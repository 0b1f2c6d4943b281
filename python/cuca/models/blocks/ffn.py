"""Feed-forward blocks: dense, or routed experts."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from cuca.errors import ModelFileError
from cuca.graph import Layer, Value
from cuca.graph.ops import Activation, Experts, Gate, Groups, Projection, Route

Score = Literal["softmax", "sigmoid"]
_SCORES: dict[int, Score] = {1: "softmax", 2: "sigmoid"}


def gate_and_up(layer: Layer, suffix: str = "") -> tuple[Projection, Projection]:
    """Where the file has no gate matrix, the first half of the up matrix is the gate."""
    up = layer.projection(f"ffn_up{suffix}")
    has_gate = layer.has(f"ffn_gate{suffix}")
    gate, up = (
        (layer.projection(f"ffn_gate{suffix}", up.weight.rows), up) if has_gate else up.halves()
    )
    key = "expert_shared_feed_forward_length" if suffix else "feed_forward_length"
    layer.confirm(key, up.weight.rows, f"`{up.weight.tensor}`")
    return gate, up


def gated_ffn(layer: Layer, x: Value, activation: Activation = "silu", suffix: str = "") -> Value:
    gate, up = gate_and_up(layer, suffix)
    inner = layer.linear(gate, x).activate(activation) * layer.linear(up, x)
    return layer.linear(f"ffn_down{suffix}", inner)


def squared_relu_ffn(layer: Layer, x: Value, suffix: str = "") -> Value:
    """A dense block with no gate."""
    up = layer.projection(f"ffn_up{suffix}")
    key = "expert_shared_feed_forward_length" if suffix else "feed_forward_length"
    layer.confirm(key, up.weight.rows, f"`{up.weight.tensor}`")
    return layer.linear(f"ffn_down{suffix}", layer.linear(up, x).activate("squared_relu"))


def route(layer: Layer, x: Value, score: Score, renormalise: bool) -> tuple[Value, int]:
    """Each expert's share, and how many are chosen. The file's keys count before the arguments."""
    count, used = layer.integer("expert_count"), layer.integer("expert_used_count")
    if used > count:
        raise layer.invalid("expert_used_count", used)
    code = layer.integer("expert_gating_func", 0)
    if code and code not in _SCORES:
        raise layer.invalid("expert_gating_func", code)
    score, groups = _SCORES.get(code, score), layer.integer("expert_group_count", 0)
    best = 1 if score == "softmax" else 2  # of a group, as in DeepSeek-V2 and in V3
    logits = layer.linear(layer.projection("ffn_gate_inp", count), x)
    op = Route(
        logits.softcap(layer.number("router_logit_softcapping", 0.0)),
        used,
        score,
        bool(layer.key("expert_weights_norm", renormalise)),
        layer.optional_constant("exp_probs_b.bias", count),
        Groups(groups, layer.integer("expert_group_used_count"), best) if groups > 1 else None,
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
    gated: bool = True,
) -> Value:
    """Routing, and the weighted sum of the chosen experts.

    `score` and `renormalise`, which makes the shares add up to 1, serve where the file is silent.
    Experts that are not `gated` have a squared ReLU.
    """
    shares, used = route(layer, router_input or x, score, renormalise)
    return mixture(layer, x, shares, used, join, gated)


def mixture(
    layer: Layer, x: Value, shares: Value, used: int, join: Gate = "silu", gated: bool = True
) -> Value:
    """The sum of the `used` experts that have the largest of a `Route`'s `shares`."""
    count = shares.width
    if layer.has("ffn_gate.0"):
        raise ModelFileError(
            "the file has a tensor for each expert, as converters wrote until April 2024; "
            "get a newer file of the model, which stacks them"
        )
    if not gated:
        gate, up = None, layer.projection("ffn_up_exps")
    elif layer.has("ffn_gate_up_exps"):
        gate, up = layer.projection("ffn_gate_up_exps").halves(count)
    else:
        gate, up = layer.projection("ffn_gate_exps"), layer.projection("ffn_up_exps")
    down = layer.projection("ffn_down_exps", count * x.width)
    # Some families have no key for an expert's width but that of a dense block.
    own = "expert_feed_forward_length" in layer.model.keys
    key = "expert_feed_forward_length" if own else "feed_forward_length"
    layer.confirm(key, down.weight.cols, f"`{down.weight.tensor}`")
    scales = None
    if down.weight.scales and down.weight.scales.size == count and not down.bias:
        # They cost nothing as factors on the shares.
        scales, down = down.weight.scales, Projection(replace(down.weight, scales=None))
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
