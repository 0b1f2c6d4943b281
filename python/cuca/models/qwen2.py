"""Qwen 2 and 2.5, and Phi-3 and Phi-4, whose files fuse Q, K and V, and gate and up."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, gated_ffn, window
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("qwen2", "phi3")
def qwen2(m: Builder) -> Value:
    x, rotation = m.embed(), rope(m, "halves")
    for layer in m.layers:
        x += attention(layer, layer.norm("attn_norm", x), rotation, window=window(layer))
        x += gated_ffn(layer, layer.norm("ffn_norm", x))
    return m.head(m.norm("output_norm", x))
