"""The recipes of the hybrids of Mamba-2 and attention."""

from __future__ import annotations

import math

import numpy as np

from cuca.sources.checkpoint.lazy import Lazy
from cuca.sources.checkpoint.recipe import (
    FULL,
    Edit,
    Recipe,
    add_experts,
    add_sigmoid_routing,
    decoder,
    pair_neighbours,
    taps,
)
from cuca.sources.checkpoint.settings import Settings

_LAYER = r"model\.layers\.([0-9]+)\."
_ATTENTION, _MAMBA = ("attention", FULL), ("mamba", "linear_attention")
_LETTERS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
_MAMBA_NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt_proj": "ssm_dt",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}
_NEMOTRON_NAMES = {
    **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
    "o_proj": "attn_output",
    "gate": "ffn_gate_inp",
    "fc1_latent_proj": "ffn_latent_down",
    "fc2_latent_proj": "ffn_latent_up",
    **{f"{part}_proj": f"ffn_{part}" for part in ("up", "down")},
    **{f"experts.{part}_proj": f"ffn_{part}_exps" for part in ("up", "down")},
    **{f"shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("up", "down")},
}


def nemotron_h(config: Settings) -> Recipe:
    config.require("mlp_hidden_act", "relu2")
    config.require("mamba_hidden_act", "silu")
    pattern = config.get("hybrid_override_pattern")
    letters = [_LETTERS.get(letter) for letter in pattern] if isinstance(pattern, str) else None
    if not isinstance(kinds := config.get("layers_block_type", letters), list):
        raise config.refuse("layers_block_type")
    config = config.replace(
        num_hidden_layers=len(kinds),
        layer_types=kinds,
        rms_norm_eps=config.number("layer_norm_epsilon", 1e-5),
        partial_rotary_factor=None,  # it has no RoPE
    ).over(head_dim=config.get("attention_head_dim", 128), num_key_value_heads=8)
    kinds = config.layer_types(*_ATTENTION, *_MAMBA, "moe", "mlp")
    made = decoder("nemotron_h_moe" if "moe" in kinds else "nemotron_h", config)
    widths = {"mlp": made.keys["feed_forward_length"]}
    if "moe" in kinds:
        _add_routing(made, config)
        widths["moe"] = made.keys["expert_feed_forward_length"]
    made.keys["feed_forward_length"] = [widths.get(kind, 0) for kind in kinds]
    made.keys["attention.layer_norm_epsilon"] = made.keys["attention.layer_norm_rms_epsilon"]
    made.renames = {r"^backbone\.": "model.", r"^mtp\..*": ""}
    made.names = {
        r"model\.embeddings?": "token_embd",
        r"model\.norm_f": "output_norm",
        rf"{_LAYER}norm": r"blk.\1.attn_norm",
        **_in_layer("mixer", _NEMOTRON_NAMES),
    }
    config = config.over(
        mamba_n_heads=config.get("mamba_num_heads", 128),
        mamba_n_groups=config.get("n_groups", 8),
        mamba_d_state=config.get("ssm_state_size", 128),
        mamba_d_conv=config.get("conv_kernel"),
    )
    inner = config.count("mamba_n_heads") * config.count("mamba_head_dim", 64)
    _add_mamba(made, config, "mixer", inner)
    return made


def _add_routing(made: Recipe, config: Settings) -> None:
    config = config.replace(num_experts=config.get("n_routed_experts"))
    add_experts(made, config, config.get("norm_topk_prob", True))
    add_sigmoid_routing(made, config.number("routed_scaling_factor", 1))
    made.keys |= {
        "expert_shared_feed_forward_length": config.count("moe_shared_expert_intermediate_size"),
        "expert_group_count": config.count("n_group", 1),
        "expert_group_used_count": config.count("topk_group", 1),
    }
    if config.get("moe_latent_size"):
        made.keys["moe_latent_size"] = config.count("moe_latent_size")


def granite_hybrid(config: Settings) -> Recipe:
    config = config.over(layer_types=["mamba" for _ in config.layers()])
    made = decoder("granitehybrid", config)
    pair_neighbours(made)
    made.keys |= {
        "attention.scale": config.number("attention_multiplier", 1),
        "embedding_scale": config.number("embedding_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
        "rope.scaling.finetuned": config.get("position_embedding_type") == "rope",
    }
    shared = config.count("shared_intermediate_size", 1024)
    routed = config.count("num_local_experts", 8, least=0) > 0
    if routed:
        sizes = config.replace(moe_intermediate_size=made.keys["feed_forward_length"])
        add_experts(made, sizes.over(num_local_experts=8, num_experts_per_tok=2), renormalise=True)
    made.keys["expert_shared_feed_forward_length" if routed else "feed_forward_length"] = shared
    made.names = _in_layer("block_sparse_moe", {"router(?:.layer)?": "ffn_gate_inp"})
    for block, suffix in ("block_sparse_moe", "_exps"), ("shared_mlp", "_shexp" * routed):
        names = {"input_linear": f"ffn_gate_up{suffix}", "output_linear": f"ffn_down{suffix}"}
        made.names |= _in_layer(block, names)
        made.splits[f"ffn_gate_up{suffix}.weight"] = {
            f"ffn_{part}{suffix}.weight": _half(half) for half, part in enumerate(("gate", "up"))
        }
    config.layer_types(*_ATTENTION, *_MAMBA)
    config = config.over(mamba_n_heads=128, mamba_n_groups=1, mamba_d_state=256)
    _add_mamba(made, config, "mamba", config.count("mamba_expand", 2) * config.count("hidden_size"))
    return made


def _half(which: int) -> Edit:
    """Of the rows of a matrix, or of each in a stack."""

    def edit(both: Lazy) -> Lazy:
        if len(both.shape) < 2 or both.shape[-2] % 2:
            raise ValueError("does not hold two halves")
        return both.take(np.arange(both.height).reshape(*both.shape[:-2], 2, -1)[..., which, :])

    return edit


def _in_layer(block: str, names: dict[str, str]) -> dict[str, str]:
    return {rf"{_LAYER}{block}\.{old}": rf"blk.\1.{new}" for old, new in names.items()}


def _add_mamba(made: Recipe, config: Settings, block: str, inner: int) -> None:
    """`config` has Granite's names for the sizes, and `block` is the module's own."""
    for name in ("time_step_limit", "mamba_dt_limit"):  # JSON has no infinity of its own
        config.require(name, [0, math.inf], [0, {"__float__": "Infinity"}])
    heads, groups = config.count("mamba_n_heads"), config.count("mamba_n_groups")
    kv_heads = made.keys["attention.head_count_kv"]
    made.keys |= {
        "attention.head_count_kv": [
            kv_heads * (k in _ATTENTION) for k in config.get("layer_types")
        ],
        "ssm.conv_kernel": config.count("mamba_d_conv", 4),
        "ssm.inner_size": inner,
        "ssm.state_size": config.count("mamba_d_state"),
        "ssm.time_step_rank": heads,
        "ssm.group_count": groups,
    }
    made.renames |= _in_layer(block, {"A_log$": "ssm_a", "D$": "ssm_d"})
    made.names |= _in_layer(block, _MAMBA_NAMES)
    made.edits |= {
        "ssm_conv1d.weight": taps,
        "ssm_a": lambda logarithms: _in_rows(logarithms, heads).map(lambda log: -np.exp(log)),
        "ssm_d": lambda skips: _in_rows(skips, heads),
        "ssm_norm.weight": lambda gain: _in_rows(gain, groups),
    }


def _in_rows(vector: Lazy, count: int) -> Lazy:
    if len(vector.shape) != 1 or vector.shape[0] % count:
        raise ValueError(f"is not a vector of {count} equal parts")
    shape = (count, vector.shape[0] // count)
    return Lazy(shape, lambda first, rows: vector.rows(0, 1).reshape(shape)[first : first + rows])
