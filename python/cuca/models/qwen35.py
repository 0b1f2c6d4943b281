"""Qwen 3.5 and 3.6, and Qwen3-Next: delta nets, with gated attention in every fourth layer."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, delta_net, feed_forward
from cuca.models.registry import family
from cuca.models.rotary import mrope


@family("qwen35", "qwen35moe", "qwen3next")
def qwen35(m: Builder) -> Value:
    x, rotation = m.with_images(m.embed()), mrope(m)
    period = m.integer("full_attention_interval", 4)
    for layer in m.layers:
        normed = layer.norm("attn_norm", x)
        if layer.key("attention.recurrent_layers", not layer.is_last_of(period)):
            x += delta_net(layer, normed, grouped=m.architecture == "qwen3next")
        else:
            x += attention(layer, normed, rotation, qk_norm="head", gated=True)
        x += feed_forward(layer, layer.norm("post_attention_norm", x))
    return m.head(m.norm("output_norm", x))
