"""The recipes of the LFM families."""

from __future__ import annotations

import numpy as np

from cuca.sources.checkpoint.recipe import (
    CONV,
    FULL,
    SLIDING,
    Recipe,
    add_experts,
    add_sigmoid_routing,
    add_windows,
    decoder,
    taps,
)
from cuca.sources.checkpoint.settings import Settings

_STILL = 1e30  # divides the frequency of a pair that does not turn


def lfm2(config: Settings) -> Recipe:
    width = config.count("block_ff_dim", config.get("intermediate_size"))
    if config.get("block_auto_adjust_ff_dim", True):
        width = int(2 * width / 3)
        if config.values.get("block_ffn_dim_multiplier", 1) is not None:
            step = config.count("block_multiple_of", 256)
            width = -(-int(config.number("block_ffn_dim_multiplier", 1) * width) // step) * step
    attends = config.get("full_attn_idxs", list(config.layers()))
    if not isinstance(attends, list):
        raise config.refuse("full_attn_idxs")
    kinds = [FULL if layer in attends else CONV for layer in config.layers()]
    return _lfm("lfm2", config.replace(intermediate_size=width).over(layer_types=kinds))


def lfm2_moe(config: Settings) -> Recipe:
    made = _lfm("lfm2moe", config)
    add_experts(made, config, config.get("norm_topk_prob", True))
    add_sigmoid_routing(made, config.number("routed_scaling_factor", 1))
    made.keys["leading_dense_block_count"] = config.count("num_dense_layers", 2, least=0)
    return made


def lfm3(config: Settings) -> Recipe:
    config = config.over(head_dim=128, conv_L_cache=7, sliding_window=256)
    full, windowed = (config.inner("rope_parameters").inner(kind) for kind in (FULL, SLIDING))
    if full.get("rope_type") != "proportional":
        raise config.refuse("rope_parameters")
    full.require("factor", 1)
    windowed.require("rope_type", "default")
    made = _lfm("lfm3", config, full.replace(rope_type="default", partial_rotary_factor=None))
    add_windows(made, config, [])
    made.keys["rope.freq_base_swa"] = windowed.number("rope_theta")
    # "Proportional" RoPE has a whole head's frequencies, and turns only the first pairs.
    turning = int(full.number("partial_rotary_factor", 1) * made.head) // 2
    divisors = np.where(np.arange(made.head // 2) < turning, 1, _STILL)
    made.computed["rope_freqs.weight"] = divisors.astype(np.float32)
    made.named_like, made.renames = ("lfm2",), {r"^model\.embedding_norm\.": "model.norm."}
    return made


def _lfm(architecture: str, config: Settings, rope: Settings | None = None) -> Recipe:
    config.require("conv_bias", False)
    tied = config.get("tie_embedding", config.get("tie_word_embeddings", True))
    config = config.replace(rms_norm_eps=config.number("norm_eps", 1e-5), tie_word_embeddings=tied)
    made = decoder(architecture, config.over(rope_theta=1e6), rope)
    if not (kinds := config.layer_types(CONV, FULL, *[SLIDING] * (architecture == "lfm3"))):
        raise config.refuse("layer_types")
    heads = made.keys["attention.head_count_kv"]
    made.keys["attention.head_count_kv"] = [0 if kind == CONV else heads for kind in kinds]
    made.keys["shortconv.l_cache"] = config.count("conv_L_cache", 3)
    made.edits["shortconv.conv.weight"] = taps
    return made
