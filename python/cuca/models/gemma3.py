"""Gemma 3: five windowed layers to a full one, each kind with its own RoPE. Also its encoder."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, window
from cuca.models.gemma2 import gemma_ffn, score_scale
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("gemma3")
def gemma3(m: Builder) -> Value:
    return m.head(_trunk(m)).softcap(m.number("final_logit_softcapping", 0.0))


@family("gemma-embedding")
def gemma_embedding(m: Builder) -> Value:
    return _trunk(m, both_ways=True)


def _trunk(m: Builder, both_ways: bool = False) -> Value:
    x, far, scale = m.with_images(m.embed() * m.width**0.5), rope(m, "halves"), score_scale(m, 62)
    near = rope(m, "halves", base=m.number("rope.freq_base_swa", 1e4), scaled=False)
    for layer in m.layers:
        reach, normed = window(layer, period=6), layer.norm("attn_norm", x)
        mixed = attention(
            layer,
            normed,
            near if reach else far,
            qk_norm="head",
            window=reach,
            scale=scale,
            both_ways=both_ways,
            mask="by_span" if m.projector else "causal",
        )
        x += layer.norm("post_attention_norm", mixed)
        x += gemma_ffn(layer, x)
    return m.norm("output_norm", x)
