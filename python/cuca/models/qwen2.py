"""Qwen 2 and 2.5, with experts or as the text model of Qwen2-VL, and Phi-3 and Phi-4."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, feed_forward, window
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("qwen2", "qwen2moe", "qwen2vl", "phi3")
def qwen2(m: Builder) -> Value:
    x, rotation = m.embed(), rope(m, "halves")
    for layer in m.layers:
        x += attention(layer, layer.norm("attn_norm", x), rotation, window=window(layer))
        x += feed_forward(layer, layer.norm("ffn_norm", x), renormalise=False)
    return m.head(m.norm("output_norm", x))
