"""MiniMax-M2: a norm over all heads, and experts chosen by a sigmoid."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, experts
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("minimax-m2")
def minimax_m2(m: Builder) -> Value:
    x, rotation = m.embed(), rope(m, "halves")
    for layer in m.layers:
        x += attention(layer, layer.norm("attn_norm", x), rotation, qk_norm="whole")
        x += experts(layer, layer.norm("ffn_norm", x), score="sigmoid")
    return m.head(m.norm("output_norm", x))
