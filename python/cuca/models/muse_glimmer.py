"""Muse Glimmer: normed embeddings, and gated attention that has RoPE only in its windows."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, gated_ffn, window
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("muse-glimmer")
def muse_glimmer(m: Builder) -> Value:
    x, rotation = m.norm(None, m.embed()), rope(m, "adjacent")
    epsilon = m.number("post_norm_epsilon", 1e-8)
    for layer in m.layers:
        reach, normed = window(layer, period=4), layer.norm("attn_norm", x)
        mixed = attention(
            layer, normed, rotation if reach else None, qk_norm="head", window=reach, gated=True
        )
        x += layer.norm("post_attention_norm", mixed, epsilon=epsilon)
        fed = gated_ffn(layer, layer.norm("ffn_norm", x))
        x += layer.norm("post_ffw_norm", fed, epsilon=epsilon)
    logits = m.head(m.norm("output_norm", x)) * m.number("logit_scale")
    return logits.softcap(m.number("final_logit_softcapping", 0.0))
