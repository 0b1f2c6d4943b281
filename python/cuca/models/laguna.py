"""Laguna: attention gated by a softplus, with other heads and another RoPE in its windows."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, feed_forward, window
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("laguna")
def laguna(m: Builder) -> Value:
    x, far = m.embed(), rope(m, "halves")
    base, columns = m.number("rope.freq_base_swa", 0.0), m.integer("rope.dimension_count_swa", 0)
    near = rope(m, "halves", base=base or None, columns=columns, scaled=False)
    for layer in m.layers:
        reach, normed = window(layer, period=4, first=True), layer.norm("attn_norm", x)
        x += attention(
            layer, normed, near if reach else far, qk_norm="head", window=reach, gated="softplus"
        )
        x += feed_forward(layer, layer.norm("ffn_norm", x), score="sigmoid")
    return m.head(m.norm("output_norm", x))
