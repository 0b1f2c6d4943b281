"""The dense Hunyuan, which norms its queries and keys after RoPE."""

from dataclasses import replace

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, gated_ffn
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("hunyuan-dense")
def hunyuan(m: Builder) -> Value:
    # Turning keeps a head's length, so only the norms' gains have to wait for it.
    x, rotation = m.embed(), replace(rope(m, "halves"), before_gains=True)
    for layer in m.layers:
        x += attention(layer, layer.norm("attn_norm", x), rotation, qk_norm="head")
        x += gated_ffn(layer, layer.norm("ffn_norm", x))
    return m.head(m.norm("output_norm", x))
