"""Mistral 3, whose queries grow with each multiple of the original context."""

from cuca.graph import Builder, Value
from cuca.graph.ops import PositionScale
from cuca.models.blocks import attention, feed_forward, window
from cuca.models.registry import family
from cuca.models.rotary import original_context, rope


@family("mistral3")
def mistral3(m: Builder) -> Value:
    x, rotation = m.with_images(m.embed()), rope(m, "adjacent")
    beta = m.number("attention.temperature_scale", 0.0)
    growth = PositionScale(beta, original_context(m)) if beta else None
    for layer in m.layers:
        normed = layer.norm("attn_norm", x)
        x += attention(layer, normed, rotation, position_scale=growth, window=window(layer))
        x += feed_forward(layer, layer.norm("ffn_norm", x))
    return m.head(m.norm("output_norm", x))
