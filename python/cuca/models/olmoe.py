"""OLMoE, whose experts keep their share of the softmax over all of them."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, experts
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("olmoe")
def olmoe(m: Builder) -> Value:
    x, rotation = m.embed(), rope(m, "halves")
    for layer in m.layers:
        x += attention(layer, layer.norm("attn_norm", x), rotation, qk_norm="whole")
        x += experts(layer, layer.norm("ffn_norm", x), renormalise=False)
    return m.head(m.norm("output_norm", x))
