"""Qwen 3, dense or with experts, and Qwen3-VL."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, feed_forward, window
from cuca.models.registry import family
from cuca.models.rotary import mrope


@family("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe")
def qwen3(m: Builder) -> Value:
    x, rotation = m.with_images(m.embed()), mrope(m)
    for layer in m.layers:
        normed = layer.norm("attn_norm", x)
        x += attention(layer, normed, rotation, qk_norm="head", window=window(layer))
        x += feed_forward(layer, layer.norm("ffn_norm", x))
        x = m.with_images(x, layer.index + 1)  # DeepStack: what the projector's layers saw
    return m.head(m.norm("output_norm", x))
