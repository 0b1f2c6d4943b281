"""SmolLM3, which leaves RoPE out of every fourth layer."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, gated_ffn
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("smollm3")
def smollm3(m: Builder) -> Value:
    x, rotation = m.embed(), rope(m, "adjacent")
    for layer in m.layers:
        turns = layer.key("attention.rope_pattern", not layer.is_last_of(4))
        x += attention(layer, layer.norm("attn_norm", x), rotation if turns else None)
        x += gated_ffn(layer, layer.norm("ffn_norm", x))
    return m.head(m.norm("output_norm", x))
