"""The recipes of the families with latent attention."""

from __future__ import annotations

import math

import numpy as np

from cuca.sources.checkpoint.lazy import Lazy
from cuca.sources.checkpoint.recipe import (
    Recipe,
    add_experts,
    add_sigmoid_routing,
    decoder,
    rope_of,
)
from cuca.sources.checkpoint.settings import Settings


def deepseek_v2(config: Settings) -> Recipe:
    config.require("norm_topk_prob", False)
    config.require("topk_method", "greedy", "group_limited_greedy")
    if config.get("topk_method", "greedy") == "greedy":
        config = config.replace(n_group=1, topk_group=1)
    made = _latent(config.over(first_k_dense_replace=0, n_shared_experts=2), renormalise=False)
    made.keys["expert_gating_func"] = 1
    made.keys["expert_weights_scale"] = config.number("routed_scaling_factor", 1)
    return made


def deepseek_v3(config: Settings) -> Recipe:
    config = config.over(first_k_dense_replace=3, n_group=8, topk_group=4)
    made = _latent(config, config.get("norm_topk_prob", True))
    add_sigmoid_routing(made, config.number("routed_scaling_factor", 2.5))
    return made


def glm4_moe_lite(config: Settings) -> Recipe:
    kinds = config.get("mlp_layer_types", ["dense"])
    if not isinstance(kinds, list):
        raise config.refuse("mlp_layer_types")
    config = config.replace(first_k_dense_replace=[*kinds, "sparse"].index("sparse"))
    config = config.over(qk_nope_head_dim=192, v_head_dim=256, rms_norm_eps=1e-5)
    return deepseek_v3(config.over(n_group=1, topk_group=1, routed_scaling_factor=1.8))


def _latent(config: Settings, renormalise: object) -> Recipe:
    config.require("rope_interleave", True)
    rank, turned = config.count("kv_lora_rank", 512), config.count("qk_rope_head_dim", 64)
    unturned, value = config.count("qk_nope_head_dim", 128), config.count("v_head_dim", 128)
    config = config.replace(head_dim=turned, num_experts=config.get("n_routed_experts"))
    made = decoder("deepseek2", config)
    add_experts(made, config, renormalise)
    made.keys |= {
        "attention.head_count_kv": 1,
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + turned,
        "attention.value_length": rank,
        "attention.key_length_mla": unturned + turned,
        "attention.value_length_mla": value,
        "expert_shared_count": config.count("n_shared_experts", 1),
        "expert_group_count": config.count("n_group"),
        "expert_group_used_count": config.count("topk_group"),
        "leading_dense_block_count": config.count("first_k_dense_replace", least=0),
    }
    if config.get("q_lora_rank"):
        made.keys["attention.q_lora_rank"] = config.count("q_lora_rank")
    _scale_scores(made, rope_of(config))
    heads = made.keys["attention.head_count"]

    def by_head(both: Lazy, part: slice) -> Lazy:
        if both.shape != (heads * (unturned + value), rank):
            raise ValueError(f"does not hold {heads} keys of {unturned} and values of {value}")
        return both.take(np.arange(both.height).reshape(heads, -1)[:, part])

    made.splits["attn_kv_b.weight"] = {
        "attn_k_b.weight": lambda both: by_head(both, slice(unturned)).transposed(),
        "attn_v_b.weight": lambda both: by_head(both, slice(unturned, None)),
    }
    made.renames[rf"^model\.layers\.{len(config.layers())}\..*"] = ""  # its MTP block
    return made


def _scale_scores(made: Recipe, rope: Settings) -> None:
    """With `mscale_all_dim`, scores get a factor, and GGUF takes RoPE's own to be 1."""
    if not rope.get("mscale_all_dim") or "rope.scaling.type" not in made.keys:
        return
    if made.keys["rope.scaling.type"] != "yarn":
        raise rope.refuse("mscale_all_dim")
    made.keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope.number("mscale_all_dim")
    usual = 1 + 0.1 * math.log(max(made.keys["rope.scaling.factor"], 1))
    magnitude = made.keys.pop("rope.scaling.attn_factor", 1) * usual
    if not math.isclose(magnitude, 1):
        made.keys["rope.scaling.attn_factor"] = magnitude
