"""Gemma 4: shared K/V, an embedding for each layer, and experts beside the dense block."""

import math

from cuca.errors import ModelFileError
from cuca.graph import Builder, Layer, Value
from cuca.graph.ops import Attention, Cache, CacheWrite, Mask, Rope
from cuca.models.blocks import experts, gated_ffn, kv_heads, qkv, window
from cuca.models.gemma2 import gemma_ffn
from cuca.models.registry import family
from cuca.models.rotary import head_size, heads, rope


@family("gemma4")
def gemma4(m: Builder) -> Value:
    x, (near, far) = m.with_images(m.embed() * m.width**0.5), ropes(m)
    embeddings = layer_embeddings(m, x, m.integer("embedding_length_per_layer_input", 0))
    caches: dict[int | None, Cache] = {}  # the latest for each window
    if len({_has_keys(layer) for layer in m.layers if _shares(layer)}) > 1:
        raise m.disagrees("attention.shared_kv_layers", "some of those layers have their own keys")
    for layer in m.layers:
        mixed = sharing_attention(layer, layer.norm("attn_norm", x), near, far, caches)
        x += layer.norm("post_attention_norm", mixed)
        x += _with_experts(layer, x) if layer.has("ffn_gate_inp") else gemma_ffn(layer, x)
        if embeddings:
            gated = layer.linear("inp_gate", x).activate("gelu") * embeddings[layer.index]
            x += layer.norm("post_norm", layer.linear("proj", gated))
        x *= layer.optional_constant("layer_output_scale.weight", 1) or 1.0
    return m.head(m.norm("output_norm", x)).softcap(m.number("final_logit_softcapping", 0.0))


def ropes(m: Builder) -> tuple[Rope, Rope]:
    """For the layers with a window, and for the others."""
    far, base = rope(m, "halves"), m.number("rope.freq_base_swa", 1e4)
    columns = m.integer("rope.dimension_count_swa", 2 * far.frequencies.size)
    return rope(m, "halves", base=base, columns=columns, scaled=False), far


def layer_embeddings(m: Builder, x: Value, size: int) -> list[Value]:
    """For each layer `size` columns, from the token and from its embedding `x`."""
    if not size:
        return []
    if (rows := m.weight("per_layer_token_embd").rows) != m.weight("token_embd").rows:
        raise ModelFileError(f"`per_layer_token_embd.weight` has {rows} rows, not one a token")
    looked_up = m.embed("per_layer_token_embd") * math.sqrt(size)
    projected = m.linear("per_layer_model_proj", x) * (1 / math.sqrt(m.width))
    both = (m.norm("per_layer_proj_norm", projected, size) + looked_up) * math.sqrt(0.5)
    return both.split([size] * len(m.layers))


def _shares(layer: Layer) -> bool:
    return len(layer.model.layers) - layer.index <= layer.integer("attention.shared_kv_layers", 0)


def _mask(layer: Layer, reach: int | None) -> Mask:
    """An image's tokens see each other in windowed layers. No key says that E2B's and E4B's do
    not, but only those have an embedding for each layer."""
    is_small = layer.integer("embedding_length_per_layer_input", 0)
    return "by_span" if layer.model.projector and reach and not is_small else "causal"


def _has_keys(layer: Layer) -> bool:
    return layer.has("attn_k") or layer.has("attn_qkv")


def sharing_attention(
    layer: Layer, x: Value, near: Rope, far: Rope, caches: dict[int | None, Cache], period: int = 6
) -> Value:
    """The last layers have no keys of their own: they read the latest cache with their window."""
    reach = window(layer, period)
    size = head_size(layer, "_swa" if reach else "")
    q_rows, kv_rows = heads(layer) * size, kv_heads(layer) * size
    shares = _shares(layer)
    if layer.has("attn_qkv") or (layer.has("attn_v") and not shares):
        q, k, v = (layer.linear(to, x) for to in qkv(layer, q_rows, kv_rows))
    else:
        q = layer.linear(layer.projection("attn_q", q_rows), x)
        k = v = q if shares else layer.linear(layer.projection("attn_k", kv_rows), x)
    if shares:
        layer.ignore("attn_k", "attn_v")  # some files keep them
        if reach not in caches:
            raise ModelFileError(f"layer {layer.index} has no earlier layer to share K/V with")
        write = None
    else:
        caches[reach] = Cache(kv_heads(layer), size, reach)
        write = CacheWrite(layer.norm("attn_k_norm", k, size), layer.norm(None, v, size))
    q, rotation = layer.norm("attn_q_norm", q, size), near if reach else far
    op = Attention(q, caches[reach], write, 1.0, rotation, mask=_mask(layer, reach))
    return layer.linear("attn_output", layer.emit("attention", op, q_rows))


def _with_experts(layer: Layer, x: Value) -> Value:
    dense = layer.norm("post_ffw_norm_1", gated_ffn(layer, layer.norm("ffn_norm", x), "gelu"))
    router_input = layer.norm(layer.constant("ffn_gate_inp.scale", x.width) * x.width**-0.5, x)
    routed = experts(layer, layer.norm("pre_ffw_norm_2", x), "gelu", router_input=router_input)
    return layer.norm("post_ffw_norm", dense + layer.norm("post_ffw_norm_2", routed))
