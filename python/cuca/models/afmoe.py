"""Arcee's Trinity: gated attention, with RoPE only in the layers that have a window."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, feed_forward, window
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("afmoe")
def afmoe(m: Builder) -> Value:
    x = m.embed() * m.number("embedding_scale", m.width**0.5)
    rotation = rope(m, "halves")
    for layer in m.layers:
        reach, normed = window(layer, period=4), layer.norm("attn_norm", x)
        mixed = attention(
            layer, normed, rotation if reach else None, qk_norm="head", window=reach, gated=True
        )
        x += layer.norm("post_attention_norm", mixed)
        fed = feed_forward(layer, layer.norm("ffn_norm", x), score="sigmoid")
        x += layer.norm("post_ffw_norm", fed)
    return m.head(m.norm("output_norm", x))
