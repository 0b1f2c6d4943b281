"""LFM 2 and 3: gated short convolutions, with attention in the layers that have K/V heads."""

from cuca.graph import Builder, Layer, Value
from cuca.models.blocks import attention, feed_forward, short_conv, window
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("lfm2", "lfm2moe", "lfm3")
def lfm(m: Builder) -> Value:
    x, far = m.embed(), rope(m, "halves")
    base = m.number("rope.freq_base_swa", 0.0)
    near = rope(m, "halves", base=base, scaled=False) if base else far
    for layer in m.layers:
        reach, normed = window(layer), layer.norm("attn_norm", x)
        if layer.integer("attention.head_count_kv", 0):
            rotation, gated = near if reach else far, layer.has("attn_gate")
            mixed = attention(layer, normed, rotation, qk_norm="head", window=reach, gated=gated)
        else:
            mixed = short_conv(layer, normed)
        x += _optional_norm(layer, "post_attention_norm", mixed)
        fed = feed_forward(layer, layer.norm("ffn_norm", x), score="sigmoid")
        x += _optional_norm(layer, "post_ffw_norm", fed)
    # LFM 2's files give the last norm the name of one that follows the embeddings.
    return m.head(m.norm("token_embd_norm" if m.has("token_embd_norm") else "output_norm", x))


def _optional_norm(layer: Layer, name: str, x: Value) -> Value:
    return layer.norm(name, x) if layer.has(name) else x
