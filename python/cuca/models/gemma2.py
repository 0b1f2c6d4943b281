"""Gemma 2: norms around each block, a window in every other layer, and capped scores."""

from cuca.graph import Builder, Layer, Value
from cuca.models.blocks import attention, gated_ffn, window
from cuca.models.registry import family
from cuca.models.rotary import heads, rope


def score_scale(m: Builder, layers_of_27b: int) -> float | None:
    """The 27B models divide by sqrt(width / heads). Only their depth tells them from the others."""
    return (m.width / heads(m.layers[0])) ** -0.5 if len(m.layers) == layers_of_27b else None


def gemma_ffn(layer: Layer, x: Value) -> Value:
    return layer.norm("post_ffw_norm", gated_ffn(layer, layer.norm("ffn_norm", x), "gelu"))


@family("gemma2")
def gemma2(m: Builder) -> Value:
    x, far = m.embed() * m.width**0.5, rope(m, "halves")
    near = rope(m, "halves", base=m.number("rope.freq_base_swa", 0.0) or None)
    scale, cap = score_scale(m, 46), m.number("attn_logit_softcapping", 50.0)
    for layer in m.layers:
        reach, normed = window(layer, period=2, default=4096), layer.norm("attn_norm", x)
        mixed = attention(
            layer, normed, near if reach else far, window=reach, scale=scale, softcap=cap
        )
        x += layer.norm("post_attention_norm", mixed)
        x += gemma_ffn(layer, x)
    return m.head(m.norm("output_norm", x)).softcap(m.number("final_logit_softcapping", 30.0))
