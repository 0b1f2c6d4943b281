"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba-2, attention or feed-forward."""

from cuca.graph import Builder, Layer, Value
from cuca.models.blocks import attention, experts, mamba2, squared_relu_ffn
from cuca.models.registry import family


@family("nemotron_h", "nemotron_h_moe")
def nemotron_h(m: Builder) -> Value:
    x = m.embed()
    for layer in m.layers:
        normed = layer.norm("attn_norm", x)
        if layer.has("ssm_in"):
            x += mamba2(layer, normed)
        elif layer.has("ffn_gate_inp"):
            x += _experts(layer, normed)
        elif layer.has("ffn_up"):
            x += squared_relu_ffn(layer, normed)
        else:
            x += attention(layer, normed, None)
    return m.head(m.norm("output_norm", x))


def _experts(layer: Layer, x: Value) -> Value:
    """In the larger models the routed ones work in a narrower space."""
    shared, narrowed = squared_relu_ffn(layer, x, "_shexp"), layer.has("ffn_latent_down")
    inner = layer.linear("ffn_latent_down", x) if narrowed else x
    routed = experts(layer, inner, score="sigmoid", router_input=x, gated=False)
    return (layer.linear("ffn_latent_up", routed) if narrowed else routed) + shared
