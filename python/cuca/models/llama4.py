"""Llama 4: attention within chunks, a layer without RoPE to see past them, and weighted experts."""

from typing import Literal

from cuca.graph import Builder, Layer, Value
from cuca.graph.formula import parts
from cuca.graph.ops import Mask, PositionScale, Route
from cuca.models.blocks import attention, gated_ffn
from cuca.models.blocks.ffn import mixture
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("llama4")
def llama4(m: Builder) -> Value:
    x, rotation = m.embed(), rope(m, "adjacent")
    # llama.cpp's files name none of these, but for a window of 0 where there are no chunks.
    usual = (
        m.integer("attention.sliding_window", 0) if "attention.sliding_window" in m.keys else 8192
    )
    chunk = m.integer("attention.chunk_size", 0) or usual
    normed = m.key("use_qk_norm", m.integer("expert_count", 0) != 128)
    norm: Literal["plain"] | None = "plain" if normed else None
    beta = m.number("attention.temperature_scale", 0.1 if chunk else 0.0)
    growth = PositionScale(beta, m.integer("attention.temperature_length", 8192), lead=1)
    mask: Mask = "chunked" if chunk else "causal"
    for layer in m.layers:
        y = layer.norm("attn_norm", x)
        if layer.key("attention.rope_pattern", not (chunk and layer.is_last_of(4))):
            x += attention(layer, y, rotation, qk_norm=norm, window=chunk or None, mask=mask)
        else:
            x += attention(layer, y, None, position_scale=growth if beta else None)
        y = layer.norm("ffn_norm", x)
        x += _experts(layer, y) if layer.has("ffn_gate_inp") else gated_ffn(layer, y)
    return m.head(m.norm("output_norm", x))


def _experts(layer: Layer, x: Value) -> Value:
    """An expert's share multiplies its input, and not its result. So each choice is a node."""
    count, used = layer.integer("expert_count"), layer.integer("expert_used_count")
    logits = layer.linear(layer.projection("ffn_gate_inp", count), x)
    if used > count:
        raise layer.invalid("expert_used_count", used)
    y = gated_ffn(layer, x, suffix="_shexp")
    for _ in range(used):
        best = layer.emit("route", Route(logits, 1), count)  # 1 for the best, and else 0
        (scores,), (chosen,) = parts(logits), parts(best)
        share = layer.compute("share", (scores * chosen).sum().activate("sigmoid"))
        y += mixture(layer, x * share, best, 1)
        logits = layer.compute("others", scores - 1e9 * chosen)
    return y
