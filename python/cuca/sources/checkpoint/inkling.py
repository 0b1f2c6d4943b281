"""The recipes of Inkling 2, from the names that it is published with."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from cuca.sources.checkpoint.lazy import Lazy
from cuca.sources.checkpoint.recipe import LAYER, Recipe, add_experts, decoder, taps
from cuca.sources.checkpoint.settings import Settings

_DEFAULTS = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "swa_head_dim": 128,
    "swa_num_key_value_heads": 8,
}
_NUMBERS = {
    "expert_weights_scale": ("route_scale", 8),
    "activation.situ_beta": ("mlp_gate_softcap", 4),
    "activation.situ_linear_beta": ("mlp_up_softcap", 25),
    "final_logit_softcapping": ("final_logit_softcapping", 30),
    "attention.qk_clip": ("qk_l2_clip_threshold", 512**0.5),
    "attention.relative_clip": ("rel_l2_clip_threshold", 8),
    "attention.log_scale_alpha": ("log_scaling_alpha", 0.1),
}
_COUNTS = {
    "attention.sliding_window": ("sliding_window_size", 1024),
    "attention.relative_length": ("d_rel", 16),
    "attention.relative_extent": ("rel_extent", 1024),
    "attention.log_scale_floor": ("log_scaling_n_floor", 128000),
    "attn_res.block_size": ("n_layers_per_attn_res_block", 6),
    "shortconv.l_cache": ("conv_kernel_size", 4),
}
_OF_A_LAYER = {
    r"attn\.w(q|k|v)_d[uv]": r"attn_\2",
    r"attn\.wo_ud": "attn_output",
    r"attn\.wr_du": "attn_rel",
    r"attn\.gate_attn": "attn_gate",
    r"attn\.attn_sink_proj": "attn_sink_proj",
    r"attn\.(q|rel)_l2_clip\.scale": r"attn_\2_clip",
    r"attn\.rel_logits_proj\.proj": "attn_rel_bias",
    r"attn\.(k|v)_sconv(\.static_w)?": r"attn_\2_conv",
    r"attn\.(k|v)_sconv\.weight_proj": r"attn_\2_conv_proj",
    "attn_norm": "attn_norm",
    "(q|k|v)_input_norm": r"attn_\2_inp_norm",
    "attn_sconv": "attn_post_conv",
    "mlp_sconv": "ffn_post_conv",
    "mlp_norm": "ffn_norm",
    r"mlp\.gate": "ffn_gate_inp",
    r"mlp\.experts\.w13_weight": "ffn_gate_up_exps",
    r"mlp\.experts\.w2_weight": "ffn_down_exps",
    r"controllers\.attn\.(\w+)_weight": r"loop_q_ctrl_\2",
    r"controllers\.mlp\.(\w+)_weight": r"loop_ffn_ctrl_\2",
    r"controllers\.(k|v)\.(\w+)_weight": r"loop_\2_ctrl_\3",
}
_NAMES = {
    **{LAYER + old: rf"blk.\1.{new}" for old, new in _OF_A_LAYER.items()},
    r"model\.attn_res\.mlp_queries\.([0-9]+)": r"blk.\1.ffn_res_query",
    r"model\.attn_res\.output_query": "output_res_query",
    r"model\.embed": "token_embd",
    r"model\.embed_norm": "token_embd_norm",
    r"model\.unembed": "output",
}
_ATTENTION_QUERY = re.compile(r"model\.attn_res\.attn_queries\.([0-9]{1,6})")
_MESSAGES = ("model.middle_cycle_cross_pass_queries", "model.middle_cycle_cross_pass_kv_queries")


def inkling2(config: Settings, architecture: str = "inkling2") -> Recipe:
    for name in ("q_bias", "o_bias", "n_shared_experts"):
        config.require(name, False)
    for name in ("use_value_norm_no_gamma", "attn_res_normalize_values"):
        config.require(name, True)
    config.require("scoring_func", "sigmoid")
    inner = config.get("moe_intermediate_size", config.get("intermediate_size"))
    config = config.replace(intermediate_size=inner, moe_intermediate_size=inner).over(
        max_position_embeddings=config.get("model_max_length", 2**20),
        conv_kernel_size=config.get("sconv_kernel_size"),
        num_experts=config.get("n_routed_experts"),
        swa_num_attention_heads=48,
        **_DEFAULTS,
    )
    made, layers = decoder(architecture, config), config.layers()
    add_experts(made, config, renormalise=True)
    kinds = config.layer_types("hybrid", "hybrid_sliding")
    local = config.get("local_layer_ids", [layer for layer in layers if (layer + 1) % 6])
    if not isinstance(local, list):
        raise config.refuse("local_layer_ids")
    windowed = [kind != "hybrid" for kind in kinds] or [layer in local for layer in layers]

    def by_layer(name: str) -> list[int]:
        return [config.count(f"swa_{name}" if own else name) for own in windowed]

    made.keys |= {key: config.number(*setting) for key, setting in _NUMBERS.items()}
    made.keys |= {key: config.count(*setting) for key, setting in _COUNTS.items()}
    made.keys |= {
        "attention.sliding_window_pattern": windowed,
        "attention.head_count": by_layer("num_attention_heads"),
        "attention.head_count_kv": by_layer("num_key_value_heads"),
        "attention.key_length_swa": config.count("swa_head_dim"),
        "attention.value_length_swa": config.count("swa_head_dim"),
        "rope.dimension_count": 0,
        "vocab_size_unpadded": config.count("unpadded_vocab_size", 200058),
    }
    made.renames = {
        r".*(mtp\.|markov_head|nextn_predict).*": "",
        rf"{LAYER}mlp\.gate\.bias": r"blk.\1.exp_probs_b.bias",
    }
    made.names, made.arrange = _NAMES, partial(_arranged, made)
    made.edits = {"_conv.weight": taps}
    return made


def looped(config: Settings) -> Recipe:
    made = inkling2(
        config.over(swa_num_attention_heads=24, log_scaling_n_floor=8192), "inkling2_loop"
    )
    for key, inner, own, default in (
        ("start", "core_start", "loop_layer_index_start", 6),
        ("end", "core_end", "loop_layer_index_end", 18),
        ("count", "num_passes", "loop_num_passes", 3),
        ("gate_rank", "gate_rank", "loop_gate_rank", 64),
    ):
        usual = config.count(own, default)
        made.keys[f"loop.{key}"] = config.inner("loop_config").count(inner, usual)
    return made


def _arranged(made: Recipe, stored: dict[str, Lazy]) -> dict[str, Lazy]:
    """In GGUF's layouts. Every name ends with `.weight` or `.bias`."""
    stored = {name.replace("model.llm.", "model."): tensor for name, tensor in stored.items()}
    tensors, tokens = {}, made.keys["vocab_size_unpadded"]
    if all(name in stored for name in _MESSAGES):
        # The first has each layer's queries for Q and the experts, the second those for K and V.
        both = Lazy.join([stored.pop(name) for name in _MESSAGES])
        rows = np.arange(both.height).reshape(2, -1, 2)
        for number, ((q, ffn), (k, v)) in enumerate(rows.swapaxes(0, 1)):
            layer = made.keys.get("loop.start", 0) + number
            tensors[f"blk.{layer}.loop_msg_query.weight"] = both.take(np.array([q, k, v, ffn]))
    for name, tensor in stored.items():
        if match := _ATTENTION_QUERY.fullmatch(name):  # the first layer has none
            name = f"blk.{int(match[1]) + 1}.attn_res_query"
        elif name.endswith(".w13_weight"):  # the rows of gate and up alternate
            order = np.arange(tensor.height).reshape(tensor.shape[0], -1, 2).swapaxes(1, 2)
            tensor = tensor.take(order.reshape(tensor.shape[:-1]))
        elif name.endswith(".static_w"):  # [tokens back, columns]
            tensor = tensor.transposed().map(lambda rows: rows[:, ::-1])
        elif name.endswith(".proj"):
            tensor = tensor.transposed()
        elif name.endswith(("embed.weight", "lm_head.weight")) and tensor.height > tokens:
            tensor = Lazy((tokens, tensor.shape[-1]), tensor.rows)
        tensors[name if name.endswith((".weight", ".bias")) else f"{name}.weight"] = tensor
    return tensors
