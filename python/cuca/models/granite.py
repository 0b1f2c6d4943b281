"""Granite: Llama with four scales of its own. A hybrid has Mamba-2 in most layers."""

from cuca.graph import Builder, Value
from cuca.models.blocks import attention, feed_forward, mamba2
from cuca.models.registry import family
from cuca.models.rotary import rope


@family("granite", "granitemoe", "granitehybrid")
def granite(m: Builder) -> Value:
    embedding, residual, logits = (
        m.number(f"{name}_scale", 0.0) or 1.0 for name in ("embedding", "residual", "logit")
    )
    # The converter uses this key as Granite's switch for RoPE.
    rotation = rope(m, "adjacent") if m.key("rope.scaling.finetuned", True) else None
    x = m.embed() * embedding
    for layer in m.layers:
        normed = layer.norm("attn_norm", x)
        mixed = mamba2(layer, normed) if layer.has("ssm_in") else attention(layer, normed, rotation)
        x += mixed * residual
        x += feed_forward(layer, layer.norm("ffn_norm", x)) * residual
    return m.head(m.norm("output_norm", x)) * (1 / logits)
