"""GLM-4.5 and its successors without latent attention: experts chosen by a sigmoid."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, feed_forward
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("glm4moe")
def glm4moe(m: Builder) -> Value:
    x, rotation = m.embed(), rope(m, "halves")
    for layer in m.layers:
        normed, has_norms = layer.norm("attn_norm", x), layer.has("attn_q_norm")
        x += attention(layer, normed, rotation, qk_norm="head" if has_norms else None)
        x += feed_forward(layer, layer.norm("post_attention_norm", x), score="sigmoid")
    return m.head(m.norm("output_norm", x))
