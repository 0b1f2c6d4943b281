"""The recipes of the Qwen families."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cuca.sources.checkpoint.lazy import Lazy, Order
from cuca.sources.checkpoint.recipe import (
    FULL,
    RECURRENT,
    Recipe,
    add_experts,
    add_windows,
    decoder,
    plus_one,
    taps,
)
from cuca.sources.checkpoint.settings import Settings

_LINEAR = "linear_attention"


def qwen2(config: Settings, architecture: str = "qwen2") -> Recipe:
    made = decoder(architecture, config)
    if _has_window(config):
        first = config.get("max_window_layers", 28)
        if type(first) is not int:
            raise config.refuse("max_window_layers")
        add_windows(made, config, [layer >= first for layer in config.layers()])
    return made


def qwen3(config: Settings) -> Recipe:
    return qwen2(config.over(head_dim=128), "qwen3")


def qwen3_moe(config: Settings) -> Recipe:
    made = decoder("qwen3moe", config)
    add_experts(made, config, renormalise=False)
    if _has_window(config):
        made.keys["attention.sliding_window"] = config.count("sliding_window", 4096)
    return made


def qwen3_5(config: Settings) -> Recipe:
    return _hybrid("qwen35", config.over(head_dim=256, partial_rotary_factor=0.25))


def qwen3_5_moe(config: Settings) -> Recipe:
    width = config.count("moe_intermediate_size")
    config = config.over(head_dim=256, partial_rotary_factor=0.25, intermediate_size=width)
    made = _hybrid("qwen35moe", config)
    add_experts(made, config, renormalise=True)
    made.keys["expert_weights_norm"] = True  # it has no such switch
    made.keys["expert_shared_feed_forward_length"] = config.count("shared_expert_intermediate_size")
    return made


def _has_window(config: Settings) -> bool:
    return bool(config.get("use_sliding_window") and config.values.get("sliding_window", True))


def _add_axes(made: Recipe, config: Settings, usual: list[int]) -> None:
    """How many of RoPE's pairs go to each axis of an image: time, height and width."""
    rope = config.inner("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    sections = rope.get("mrope_section", usual)
    listed = isinstance(sections, list) and len(sections) == len(usual)
    if not listed or any(type(pairs) is not int or not 0 <= pairs < 2**16 for pairs in sections):
        raise rope.refuse("mrope_section")
    made.keys["rope.dimension_sections"] = [*sections, 0]


def _hybrid(architecture: str, config: Settings) -> Recipe:
    """Delta nets and gated attention, with the MTP block where the checkpoint has one."""
    made, layers = decoder(architecture, config), config.layers()
    _add_axes(made, config, [11, 11, 10])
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
        r"\.dt_bias$": ".dt_proj.bias",
        r"^mtp\.layers\.0\.": f"model.layers.{len(layers)}.",
        r"^mtp\.fc\.": f"{mtp}eh_proj.",
        r"^mtp\.norm\.": f"{mtp}shared_head_norm.",
        r"^mtp\.pre_fc_norm_embedding\.": f"{mtp}enorm.",
        r"^mtp\.pre_fc_norm_hidden\.": f"{mtp}hnorm.",
    }

    # The checkpoint puts the value heads of a key head together. GGUF deals them out in turn.
    by_head = np.arange(heads).reshape(key_heads, -1).T.ravel()
    by_column = (by_head[:, None] * size + np.arange(size)).ravel()
    first_value = 2 * key_heads * size
    with_keys = np.concatenate([np.arange(first_value), first_value + by_column])
    made.edits = {
        "attn_qkv.weight": _reordered(with_keys, 0),
        "ssm_conv1d.weight": lambda kernel: _reordered(with_keys, 0)(taps(kernel)),
        "attn_gate.weight": _reordered(by_column, 0),
        "ssm_alpha.weight": _reordered(by_head, 0),
        "ssm_beta.weight": _reordered(by_head, 0),
        "ssm_dt.bias": _reordered(by_head, -1),
        "ssm_a": lambda log: _reordered(by_head, -1)(log).map(lambda rows: -np.exp(rows)),
        "ssm_out.weight": _reordered(by_column, -1),
        "ssm_norm.weight": lambda gain: gain,
        "norm.weight": plus_one,
    }
    return made


def _reordered(order: Order, axis: int) -> Callable[[Lazy], Lazy]:
    """Of a matrix's rows (axis 0), or of the columns (axis -1)."""

    def edit(tensor: Lazy) -> Lazy:
        if (found := tensor.shape[-1] if axis else tensor.height) != len(order):
            raise ValueError(f"has an axis of {found}, but config.json means {len(order)}")
        return tensor.map(lambda rows: rows[:, order]) if axis else tensor.take(order)

    return edit
