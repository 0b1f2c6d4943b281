"""Llama, Mistral and Mixtral, and the dense ERNIE 4.5."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, feed_forward, window
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("llama", "ernie4_5")
def llama(m: Builder) -> Value:
    x, rotation = m.with_images(m.embed()), rope(m, "adjacent")
    for layer in m.layers:
        x += attention(layer, layer.norm("attn_norm", x), rotation, window=window(layer))
        x += feed_forward(layer, layer.norm("ffn_norm", x))
    return m.head(m.norm("output_norm", x))
