"""The recipe of Llama 4's text model."""

from __future__ import annotations

from cuca.sources.checkpoint.lazy import Lazy
from cuca.sources.checkpoint.recipe import FULL, LAYER, Recipe, add_experts, decoder
from cuca.sources.checkpoint.settings import Settings

_CHUNKED = "chunked_attention"
_NAMES = {
    rf"{LAYER}feed_forward\.router": r"blk.\1.ffn_gate_inp",
    rf"{LAYER}feed_forward\.(gate|up|down)_proj": r"blk.\1.ffn_\2",
    rf"{LAYER}feed_forward\.shared_expert\.(gate|up|down)_proj": r"blk.\1.ffn_\2_shexp",
    rf"{LAYER}\w+\.experts\.(gate|up|down)_proj": r"blk.\1.ffn_\2_exps",
}


def llama4(config: Settings) -> Recipe:
    config = config.replace(
        intermediate_size=config.count("intermediate_size_mlp", 16384),
        moe_intermediate_size=config.count("intermediate_size", 8192),
    ).over(head_dim=128, num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=5e5)
    made, layers = decoder("llama4", config), config.layers()
    step = config.count("interleave_moe_layer_step", 1, least=0)
    if config.get("moe_layers", 0 < step <= len(layers)):
        add_experts(made, config.over(num_local_experts=16, num_experts_per_tok=1), False)
    period = config.count("no_rope_layer_interval", 4)
    turned = [bool(own) for own in config.counts("no_rope_layers", len(layers))]
    turned = turned or [(layer + 1) % period != 0 for layer in layers]
    chunks = config.values.get("attention_chunk_size", True) is not None
    chunked = [kind == _CHUNKED for kind in config.layer_types(_CHUNKED, FULL)]
    if chunked and chunked != turned and any(chunked):  # chunks must be where RoPE is, or nowhere
        raise config.refuse("layer_types")
    if chunks and (any(chunked) or not chunked):
        made.keys["attention.chunk_size"] = config.count("attention_chunk_size", 8192)
    else:
        made.keys["attention.sliding_window"] = 0
    tuned = config.get("attn_temperature_tuning", True)
    made.keys |= {
        "interleave_moe_layer_step": step,
        "use_qk_norm": bool(config.get("use_qk_norm", True)),
        "attention.rope_pattern": turned,
        "attention.temperature_scale": config.number("attn_scale", 0.1) if tuned else 0.0,
        "attention.temperature_length": config.count("floor_scale", 8192),
    }
    made.names, made.arrange = _NAMES, _transposed_experts
    return made


def _transposed_experts(tensors: dict[str, Lazy]) -> dict[str, Lazy]:
    """They are stored as [experts, columns, rows], which a square matrix's shape does not show."""
    stacks = ("experts.gate_up_proj", "experts.down_proj")
    return {name: x.transposed() if name.endswith(stacks) else x for name, x in tensors.items()}
