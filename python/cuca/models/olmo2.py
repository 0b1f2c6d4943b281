"""OLMo 2, which norms what a block gives, and OLMo 3, which adds windows."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, gated_ffn, window
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("olmo2")
def olmo2(m: Builder) -> Value:
    x, far = m.embed(), rope(m, "halves")
    near = rope(m, "halves", base=m.number("rope.freq_base_swa", 0.0) or None, scaled=False)
    for layer in m.layers:
        reach = window(layer, period=4)
        mixed = attention(layer, x, near if reach else far, qk_norm="whole", window=reach)
        x += layer.norm("post_attention_norm", mixed)
        x += layer.norm("post_ffw_norm", gated_ffn(layer, x))
    return m.head(m.norm("output_norm", x))
