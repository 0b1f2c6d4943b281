"""The recipes of the transformers whose experts are chosen by a sigmoid."""

from __future__ import annotations

from cuca.sources.checkpoint.recipe import (
    FULL,
    SLIDING,
    Recipe,
    add_experts,
    add_sigmoid_routing,
    add_windows,
    decoder,
)
from cuca.sources.checkpoint.settings import Settings


def glm4_moe(config: Settings) -> Recipe:
    config = config.over(
        partial_rotary_factor=0.5, rms_norm_eps=1e-5, num_experts=config.get("n_routed_experts")
    )
    made = decoder("glm4moe", config)
    add_experts(made, config, config.get("norm_topk_prob", True))
    add_sigmoid_routing(made, config.number("routed_scaling_factor", 1))
    made.keys |= {
        "expert_shared_count": config.count("n_shared_experts", 1),
        "expert_group_count": config.count("n_group", 1),
        "expert_group_used_count": config.count("topk_group", 1),
        "leading_dense_block_count": config.count("first_k_dense_replace", 1, least=0),
    }
    made.renames[rf"^model\.layers\.{len(config.layers())}\..*"] = ""  # its MTP block
    return made


def minimax_m2(config: Settings) -> Recipe:
    head = config.count("head_dim", 128)
    config = config.over(
        head_dim=head,
        rope_theta=5e6,
        partial_rotary_factor=config.count("rotary_dim", head) / head,
        moe_intermediate_size=config.get("intermediate_size"),
    )
    made = decoder("minimax-m2", config)
    add_experts(made, config, renormalise=True)
    add_sigmoid_routing(made, 1.0)
    return made


def afmoe(config: Settings) -> Recipe:
    config = config.over(head_dim=128, rms_norm_eps=1e-5, sliding_window=1024)
    made, period = decoder("afmoe", config), config.count("global_attn_every_n_layers", 4)
    add_windows(made, config, [(layer + 1) % period != 0 for layer in config.layers()])
    add_experts(made, config, renormalise=True)
    add_sigmoid_routing(made, config.number("route_scale", 1))
    width = made.keys["embedding_length"]
    made.keys |= {
        "embedding_scale": width**0.5 if config.get("mup_enabled") else 1.0,
        "expert_shared_count": config.count("num_shared_experts", 2),
        "leading_dense_block_count": config.count("num_dense_layers", 1, least=0),
    }
    return made


def laguna(config: Settings) -> Recipe:
    config.require("moe_apply_router_weight_on_input", False)
    config = config.over(head_dim=128, sliding_window=512)
    full, windowed = (config.inner("rope_parameters").inner(kind) for kind in (FULL, SLIDING))
    if not full.values:
        raise config.refuse("rope_parameters")
    made = decoder("laguna", config, full)
    add_windows(made, config, [])
    if "attention.sliding_window" in made.keys:
        windowed.require("rope_type", "default")
        share = min(1, windowed.number("partial_rotary_factor", 1))
        made.keys["rope.freq_base_swa"] = windowed.number("rope_theta")
        made.keys["rope.dimension_count_swa"] = int(made.head * share)
    if heads := config.counts("num_attention_heads_per_layer", len(config.layers())):
        made.keys["attention.head_count"] = heads
    add_experts(made, config, renormalise=True)
    add_sigmoid_routing(made, config.number("moe_routed_scaling_factor", 1))
    made.keys["expert_shared_feed_forward_length"] = config.count("shared_expert_intermediate_size")
    if config.get("moe_router_logit_softcapping"):
        made.keys["router_logit_softcapping"] = config.number("moe_router_logit_softcapping")
    made.named_like = ("qwen2moe", "qwen3")
    return made
