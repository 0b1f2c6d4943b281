"""The recipes of the Qwen families."""

from __future__ import annotations

import numpy as np

from cuca.models.blocks.recurrent import delta_inputs
from cuca.sources.checkpoint.lazy import Lazy, Order
from cuca.sources.checkpoint.recipe import (
    FULL,
    RECURRENT,
    Edit,
    Recipe,
    add_experts,
    add_windows,
    decoder,
    plus_one,
    rope_of,
    taps,
)
from cuca.sources.checkpoint.settings import Settings

_LINEAR = "linear_attention"


def qwen2(config: Settings, architecture: str = "qwen2") -> Recipe:
    made = decoder(architecture, config)
    if _has_window(config):
        first = config.count("max_window_layers", 28, least=0)
        add_windows(made, config, [layer >= first for layer in config.layers()])
    return made


def qwen2_moe(config: Settings) -> Recipe:
    made = decoder("qwen2moe", config)
    add_shared_experts(made, config, config.get("norm_topk_prob"))
    if _has_window(config):
        end = config.count("max_window_layers", 28, least=0)
        add_windows(made, config, [layer < end and layer % 2 == 0 for layer in config.layers()])
    return made


def qwen2_vl(config: Settings) -> Recipe:
    made = qwen2(config.over(rope_theta=1e6, rms_norm_eps=1e-5, max_window_layers=80), "qwen2vl")
    return _with_axes(made, config, [16, 24, 24])


def qwen3(config: Settings) -> Recipe:
    return qwen2(config.over(head_dim=128), "qwen3")


def qwen3_moe(config: Settings) -> Recipe:
    made = decoder("qwen3moe", config)
    add_experts(made, config, config.get("norm_topk_prob"))
    if _has_window(config):
        made.keys["attention.sliding_window"] = config.count("sliding_window", 4096)
    return made


def qwen3_vl(config: Settings) -> Recipe:
    made = decoder("qwen3vl", config.over(head_dim=128, rope_theta=5e5))
    return _with_axes(made, config, [24, 20, 20])


def qwen3_vl_moe(config: Settings) -> Recipe:
    made = decoder("qwen3vlmoe", config.over(rope_theta=5e5))
    add_experts(made, config, renormalise=True)
    return _with_axes(made, config, [24, 20, 20])


def qwen3_next(config: Settings) -> Recipe:
    made = _hybrid("qwen3next", config)
    add_shared_experts(made, config, config.get("norm_topk_prob", True))
    mixed, gate = delta_inputs(*_delta_sizes(made))
    made.splits["ssm_in.weight"] = {
        "attn_qkv.weight": by_rows(mixed, len(mixed) + len(gate)),
        "attn_gate.weight": by_rows(gate, len(mixed) + len(gate)),
    }
    return made


def qwen3_5(config: Settings, architecture: str = "qwen35") -> Recipe:
    made = _hybrid(architecture, config)
    # The checkpoint puts the value heads of a key head together. GGUF deals them out in turn.
    size, key_heads, heads = _delta_sizes(made)
    by_head = np.arange(heads).reshape(key_heads, -1).T.ravel()
    by_column = (by_head[:, None] * size + np.arange(size)).ravel()
    first_value = 2 * key_heads * size
    with_keys = np.concatenate([np.arange(first_value), first_value + by_column])
    made.edits |= {
        "attn_qkv.weight": by_rows(with_keys),
        "ssm_conv1d.weight": by_rows(with_keys),  # which also drops its middle axis
        "attn_gate.weight": by_rows(by_column),
        "ssm_alpha.weight": by_rows(by_head),
        "ssm_beta.weight": by_rows(by_head),
        "ssm_dt.bias": _columns(by_head),
        "ssm_a": lambda logarithms: _decays(_columns(by_head)(logarithms)),
        "ssm_out.weight": _columns(by_column),
    }
    return _with_axes(made, config, [11, 11, 10])


def qwen3_5_moe(config: Settings) -> Recipe:
    config = config.over(intermediate_size=config.count("moe_intermediate_size"))
    made = qwen3_5(config, "qwen35moe")
    add_shared_experts(made, config, renormalise=True)
    return made


def add_shared_experts(made: Recipe, config: Settings, renormalise: object) -> None:
    add_experts(made, config, renormalise)
    made.keys["expert_shared_feed_forward_length"] = config.count("shared_expert_intermediate_size")


def _has_window(config: Settings) -> bool:
    return bool(config.get("use_sliding_window") and config.values.get("sliding_window", True))


def _with_axes(made: Recipe, config: Settings, usual: list[int]) -> Recipe:
    """How many of RoPE's pairs go to each axis of an image: time, height and width."""
    sections = rope_of(config).counts("mrope_section", len(usual)) or usual
    made.keys["rope.dimension_sections"] = [*sections, 0]
    return made


def _hybrid(architecture: str, config: Settings) -> Recipe:
    """Delta nets and gated attention, with the MTP block where the checkpoint has one."""
    config = config.over(head_dim=256, partial_rotary_factor=0.25)
    made, layers = decoder(architecture, config), config.layers()
    size = config.count("linear_key_head_dim", 128)
    config.require("linear_value_head_dim", size)
    key_heads = config.count("linear_num_key_heads", 16)
    heads = config.count("linear_num_value_heads", 32)
    if heads % key_heads or heads * size > 2**20:
        raise config.refuse("linear_num_value_heads")
    period = config.count("full_attention_interval", 4)
    recurrent = [kind == _LINEAR for kind in config.layer_types(_LINEAR, FULL)]
    made.keys |= {
        RECURRENT: recurrent or [(layer + 1) % period != 0 for layer in layers],
        "ssm.conv_kernel": config.count("linear_conv_kernel_dim", 4),
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * size,
    }
    mtp = f"blk.{len(layers)}.nextn."
    made.renames = {
        r"^mtp\.layers\.0\.": f"model.layers.{len(layers)}.",
        r"^mtp\.fc\.": f"{mtp}eh_proj.",
        r"^mtp\.norm\.": f"{mtp}shared_head_norm.",
        r"^mtp\.pre_fc_norm_embedding\.": f"{mtp}enorm.",
        r"^mtp\.pre_fc_norm_hidden\.": f"{mtp}hnorm.",
    }
    made.edits = {
        "ssm_conv1d.weight": taps,
        "ssm_a": _decays,
        "ssm_norm.weight": lambda gain: gain,
        "norm.weight": plus_one,
    }
    return made


def _delta_sizes(made: Recipe) -> list[int]:
    """A head's columns, and the counts of key heads and of value heads."""
    return [made.keys[f"ssm.{name}"] for name in ("state_size", "group_count", "time_step_rank")]


def _decays(logarithms: Lazy) -> Lazy:
    return logarithms.map(lambda rows: -np.exp(rows))


def by_rows(order: Order, height: int = 0) -> Edit:
    """Takes these rows of a tensor that has `height`, or else as many."""

    def edit(tensor: Lazy) -> Lazy:
        if tensor.height != (wanted := height or len(order)):
            raise ValueError(f"has {tensor.height} rows, but config.json means {wanted}")
        return tensor.take(order)

    return edit


def _columns(order: Order) -> Edit:
    def edit(tensor: Lazy) -> Lazy:
        if tensor.shape[-1] != len(order):
            raise ValueError(f"has {tensor.shape[-1]} columns, but config.json means {len(order)}")
        return tensor.map(lambda rows: rows[:, order])

    return edit
