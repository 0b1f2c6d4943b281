"""The recipe of Qwen3.8-Flash-Next and of Qwen 4, which is the same with or without its extras."""

from __future__ import annotations

import re

import numpy as np

from cuca.sources.checkpoint.lazy import Lazy
from cuca.sources.checkpoint.qwen import add_shared_experts, by_rows, qwen3_5
from cuca.sources.checkpoint.recipe import FULL, LAYER, RECURRENT, Recipe, plus_one, taps
from cuca.sources.checkpoint.settings import Settings

_SHARD = re.compile(r"(.*\.ngram_embedding)\.shard_([0-9]{1,6})\.weight")
_INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_MIXERS = {
    rf"{LAYER}attn_hyper_connection": r"blk.\1.hc_attn",
    rf"{LAYER}mlp_hyper_connection": r"blk.\1.hc_ffn",
    r".*\.hyper_connection_mixer": "output_hc",
}
_OF_A_MIXER = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_NAMES = {
    **{
        rf"{mixer}\.{old}": f"{name}_{new}"
        for mixer, name in _MIXERS.items()
        for old, new in _OF_A_MIXER.items()
    },
    rf"{LAYER}self_attn\.indexer\.index_qk_proj": r"blk.\1.indexer.qk_proj",
    rf"{LAYER}self_attn\.indexer\.(q|k)_layernorm": r"blk.\1.indexer.\2_norm",
    rf"{LAYER}ple\.(key|value)_proj": r"blk.\1.ple_\2",
    rf"{LAYER}ple\.(norm_\w+|conv1d)": r"blk.\1.ple_\2",
    r".*\.ngram_embedding": "per_layer_token_embd",
}


def dense(config: Settings) -> Recipe:
    return _streams(config.over(indexer_n_heads=16, **_INDEXER))


def with_experts(config: Settings) -> Recipe:
    return experimental(config.over(indexer_n_heads=4, **_INDEXER))


def experimental(config: Settings) -> Recipe:
    made = _streams(config.over(intermediate_size=config.count("moe_intermediate_size")))
    add_shared_experts(made, config, config.get("norm_topk_prob", True))
    if not config.get("ple_layer_ids"):
        return made
    (layer,) = config.counts("ple_layer_ids", 1)  # GGUF has room for one table
    ends = config.get("eos_token_id")
    separator = config.replace(eos_token_id=ends[0]) if ends and isinstance(ends, list) else config
    made.keys |= {
        "ple.layers": [layer - 1],
        "ple.ngram_size": config.count("ngram_size", 3),
        "ple.heads_per_ngram": config.count("heads_per_ngram", 8),
        "ple.conv_kernel": config.count("ple_conv_kernel_size", 4),
        "ple.eos_token_id": separator.count("eos_token_id", least=0),
    }
    if config.get("image_token_id"):
        made.keys["ple.image_token_id"] = config.count("image_token_id")
    made.integers = {
        ".layer_multipliers": "ple.layer_multipliers",
        ".ngram_heads_offsets": "ple.head_offsets",
        ".ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    }
    made.edits |= {f"ple_norm_{part}.weight": plus_one for part in ("key", "query", "conv")}
    made.edits["ple_conv1d.weight"], made.arrange = taps, _with_one_table
    return made


def _streams(config: Settings) -> Recipe:
    kinds = config.layer_types("linear_attention", "indexed_attention", FULL)
    kinds = [FULL if kind == "indexed_attention" else kind for kind in kinds]
    config = config.replace(layer_types=kinds).over(partial_rotary_factor=1)
    config.require("indexer_kv_heads", 1)
    config.require("output_gate_type", "sigmoid", "silu")
    made, block = qwen3_5(config, "qwen4exp"), config.count("indexer_compress_ratio")
    heads, size = config.count("indexer_n_heads"), config.count("indexer_head_dim")
    if heads * size > 2**20:
        raise config.refuse("indexer_n_heads")
    made.keys |= {
        "ssm.silu_gate": config.get("output_gate_type") != "sigmoid",
        "hyper_connection.count": config.count("hc_count", 4),
        "hyper_connection.low_rank": config.count("hc_lowrank", 320),
        "attention.indexer.head_count": heads,
        "attention.indexer.key_length": size,
        "attention.indexer.top_k": config.count("indexer_budget"),
        "attention.compress_ratios": [0 if own else block for own in made.keys[RECURRENT]],
    }
    q, k = np.split(np.arange((heads + 1) * size), [heads * size])
    made.splits["indexer.qk_proj.weight"] = {
        f"indexer.{part}_proj.weight": by_rows(rows, len(q) + len(k))
        for part, rows in (("q", q), ("k", k))
    }
    made.renames, made.names = {r"^mtp\..*": ""}, _NAMES
    made.named_like = ("qwen35moe", "qwen35")
    return made


def _with_one_table(tensors: dict[str, Lazy]) -> dict[str, Lazy]:
    """The n-gram table is stored in hundreds of shards."""
    found = {int(match[2]): match for match in map(_SHARD.fullmatch, tensors) if match}
    if not found:
        return tensors
    if max(found) >= len(found):
        raise ValueError("the shards of the n-gram table have a gap")
    shards = [tensors.pop(found[number][0]) for number in range(len(found))]
    return tensors | {f"{found[0][1]}.weight": Lazy.join(shards)}
