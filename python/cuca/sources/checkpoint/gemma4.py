"""Gemma 4's text model."""

from __future__ import annotations

import numpy as np

from cuca.sources.checkpoint.recipe import FULL, SLIDING, Recipe, add_experts, decoder
from cuca.sources.checkpoint.settings import Settings

_LAYER = r"model\.layers\.([0-9]+)\."
_IN_LAYERS = {
    "layer_scalar": "layer_output_scale",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_([12])": r"post_ffw_norm_\2",
    r"experts\.(gate|up|down)_proj": r"ffn_\2_exps",
    r"router(\.proj)?": "ffn_gate_inp",  # and its `.scale`
    "expert_scales": "ffn_down_exps",
}
_OUTSIDE = {
    r"model\.embed_tokens_per_layer": "per_layer_token_embd",
    r"model\.per_layer_model_projection": "per_layer_model_proj",
    r"model\.per_layer_projection_norm": "per_layer_proj_norm",
}


def gemma4(config: Settings, layer_embeddings: int = 256) -> Recipe:
    config = config.over(head_dim=256, max_position_embeddings=131072, tie_word_embeddings=True)
    config.require("hidden_activation", "gelu_pytorch_tanh")
    own_width = config.count("hidden_size_per_layer_input", layer_embeddings, least=0)
    # GGUF has no key for it: an image's tokens see each other where layers have no embeddings.
    config.require("use_bidirectional_attention", *() if own_width else ["vision"])
    far, near = (config.inner("rope_parameters").inner(kind) for kind in (FULL, SLIDING))
    far.require("rope_type", "proportional")
    far.require("factor", 1)
    near.require("rope_type", "default")
    plain = Settings(config.label, {"rope_theta": far.number("rope_theta", 1e6)})
    made = decoder("gemma4", config.replace(hidden_activation=None, hidden_act=None), plain)

    layers = config.layers()
    kinds = config.layer_types(SLIDING, FULL) or [SLIDING if (n + 1) % 6 else FULL for n in layers]
    windowed = [kind == SLIDING for kind in kinds[:-1]] + [False]
    heads, width = made.keys["attention.head_count_kv"], made.keys["feed_forward_length"]
    size, far_heads = _full_layers(config, heads)
    shared = config.count("num_kv_shared_layers", 0, least=0)
    doubled = len(layers) - shared if config.get("use_double_wide_mlp") else len(layers)
    made.keys |= {
        "feed_forward_length": [width * (1 + (layer >= doubled)) for layer in layers],
        "attention.head_count_kv": [heads if is_near else far_heads for is_near in windowed],
        "attention.sliding_window": config.count("sliding_window", 512),
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": own_width,
        "rope.freq_base_swa": near.number("rope_theta", 1e4),
    }
    for name in "attention.key_length", "attention.value_length", "rope.dimension_count":
        made.keys |= {name: size, f"{name}_swa": made.head}
    if config.get("final_logit_softcapping"):
        made.keys["final_logit_softcapping"] = config.number("final_logit_softcapping")
    if config.get("enable_moe_block"):
        add_experts(made, config.over(num_experts_per_tok=config.get("top_k_experts")), True)

    # A huge divisor stops the pairs that do not turn.
    turning = int(size * far.number("partial_rotary_factor", 0.25) / 2)
    divisors = np.where(np.arange(min(size, 2**16) // 2) < turning, 1, 1e30)
    made.computed["rope_freqs.weight"] = divisors.astype(np.float32)
    made.named_like = ("gemma3",)
    made.renames = {
        r"layer_scalar$": "layer_scalar.weight",
        r"router\.per_expert_scale$": "expert_scales.scale",
        r"^model\.language_model\.": "model.",
    }
    made.names = _OUTSIDE | {_LAYER + old: rf"blk.\1.{new}" for old, new in _IN_LAYERS.items()}
    return made


def gemma4_unified(config: Settings) -> Recipe:
    return gemma4(config.over(sliding_window=1024), layer_embeddings=0)


def _full_layers(config: Settings, heads: int) -> tuple[int, int]:
    """The head size and the K/V heads of the layers without a window."""
    by_layer = config.inner("per_layer_config")
    if by_layer.values:
        own = by_layer.inner(next(iter(by_layer.values)))
        return own.count("head_dim", config.get("head_dim")), own.count(
            "num_key_value_heads", heads
        )
    if config.get("attention_k_eq_v"):
        heads = config.count("num_global_key_value_heads", heads)
    return config.count("global_head_dim", 512), heads
