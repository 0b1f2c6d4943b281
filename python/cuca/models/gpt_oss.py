"""gpt-oss: attention sinks, a window in every other layer, and clamped experts."""

from cuca.graph import Builder, Value
from cuca.graph.ops import Gate
from cuca.models.blocks import attention, experts, window
from cuca.models.registry import family
from cuca.models.rotary import rope

_JOIN: Gate = {"clamped_silu": {"alpha": 1.702, "limit": 7.0}}


@family("gpt-oss")
def gpt_oss(m: Builder) -> Value:
    x, far = m.embed(), rope(m, "halves")
    near = rope(m, "halves", base=m.number("rope.freq_base_swa", 0.0) or None)
    for layer in m.layers:
        reach = window(layer, period=2)
        x += attention(layer, layer.norm("attn_norm", x), near if reach else far, window=reach)
        x += experts(layer, layer.norm("post_attention_norm", x), _JOIN)
    return m.head(m.norm("output_norm", x))
