"""The sizes and metadata of synthetic models: some real ones, and a tiny one for each family."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Shape:
    arch: str
    width: int = 256
    ffn: int = 512
    layers: int = 4
    heads: int = 4
    kv_heads: int = 2
    head: int = 64
    vocab: int = 512
    context: int = 4096
    tied: bool = False
    experts: int = 0
    type: str = "F32"
    keys: dict[str, Any] = field(default_factory=dict)  # metadata under "<arch>."


def gemma4(
    layers: int, period: int, shared: int, head: int, window: int, per_layer: int, cap: float
) -> dict[str, Any]:
    return {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": [(i + 1) % period != 0 for i in range(layers)],
        "attention.shared_kv_layers": shared,
        "attention.key_length_swa": head // 2,
        "attention.value_length_swa": head // 2,
        "rope.dimension_count_swa": head // 2,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "embedding_length_per_layer_input": per_layer,
        "final_logit_softcapping": cap,
    }


DELTA_NET = {
    "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
    "full_attention_interval": 4,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 64,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 256,
}
GRANITE = {
    "attention.scale": 0.2,
    "embedding_scale": 12.0,
    "residual_scale": 0.22,
    "logit_scale": 8.0,
}
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 1024,
}
LONGROPE = {"rope.scaling.original_context_length": 4096, "rope.scaling.attn_factor": 1.19}
WINDOW = {"attention.sliding_window": 16}
ROUTED = {"expert_used_count": 2}
SHARED = {"expert_shared_feed_forward_length": 256}
SIGMOID = {**ROUTED, "expert_gating_func": 2, "expert_weights_scale": 2.5}
DENSE_FIRST = {**SIGMOID, "leading_dense_block_count": 1}
SHORT_CONV = {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 2]}
HALF_ROPE = {"rope.dimension_count": 32}
M_ROPE = {"rope.dimension_sections": [12, 10, 10, 0]}
STREAMS = {
    "full_attention_interval": 2,
    "hyper_connection.count": 3,
    "hyper_connection.low_rank": 256,
    "attention.compress_ratios": [0, 4],
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 32,
    "attention.indexer.top_k": 48,
    "ple.layers": [0],
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 1,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": 2,
    "ple.layer_multipliers": [1630475789, 1143541865, 727571747],
    "ple.head_offsets": [0, 101],
    "ple.head_vocab_sizes": [101, 103],
}
INKLING = {
    **SIGMOID,
    **WINDOW,
    "attention.sliding_window_pattern": [True, False],
    "attention.relative_length": 16,
    "attention.relative_extent": 24,
    "attention.qk_clip": 6.0,
    "attention.relative_clip": 4.0,
    "attention.log_scale_floor": 16,
    "attention.log_scale_alpha": 0.3,
    "shortconv.l_cache": 4,
    "attn_res.block_size": 2,
    "activation.situ_beta": 1.0,
    "activation.situ_linear_beta": 2.0,
    "final_logit_softcapping": 4.0,
}
LOOP = {
    "attention.sliding_window_pattern": [False, True],
    "attn_res.block_size": 1,
    "loop.start": 1,
    "loop.end": 2,
    "loop.count": 2,
    "loop.gate_rank": 32,
}


def with_experts(arch: str, keys: dict[str, Any], layers: int = 2) -> Shape:
    return Shape(arch, ffn=256, layers=layers, experts=8, keys=keys)


def latent(q_rank: int, rank: int, turned: int, key: int, value: int) -> dict[str, Any]:
    return {
        "attention.q_lora_rank": q_rank,
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + turned,
        "attention.value_length": rank,
        "attention.key_length_mla": key,
        "attention.value_length_mla": value,
        "rope.dimension_count": turned,
    }


def mamba(heads: int, head: int, groups: int, state: int) -> dict[str, Any]:
    return {
        "ssm.conv_kernel": 4,
        "ssm.inner_size": heads * head,
        "ssm.time_step_rank": heads,
        "ssm.group_count": groups,
        "ssm.state_size": state,
    }


def nemotron(pattern: str, ffn: int) -> dict[str, Any]:
    """In the pattern `M` is Mamba-2, `*` attention, and `E` or `-` a feed-forward block."""
    return {
        "attention.head_count_kv": [2 * (kind == "*") for kind in pattern],
        "feed_forward_length": [ffn * (kind in "E-") for kind in pattern],
    }


SHAPES = {
    "llama-8b": Shape(
        "llama",
        4096,
        14336,
        32,
        32,
        8,
        128,
        128256,
        131072,
        type="Q4_K_M",
        keys={"rope.freq_base": 5e5},
    ),
    "llama-1b": Shape(
        "llama",
        2048,
        8192,
        16,
        32,
        8,
        64,
        128256,
        131072,
        True,
        type="Q4_K_M",
        keys={"rope.freq_base": 5e5},
    ),
    "phi4-mini": Shape(
        "phi3",
        3072,
        8192,
        32,
        24,
        8,
        128,
        200064,
        131072,
        True,
        type="Q4_K_M",
        keys={"rope.dimension_count": 96, **LONGROPE},
    ),
    "gemma4-e2b": Shape(
        "gemma4",
        1536,
        6144,
        35,
        8,
        1,
        512,
        262144,
        131072,
        True,
        type="Q4_0",
        keys=gemma4(35, 5, 20, 512, 512, 256, 30.0),
    ),
    "qwen3-30b-a3b": Shape(
        "qwen3moe",
        2048,
        768,
        48,
        32,
        4,
        128,
        151936,
        40960,
        experts=128,
        type="Q4_K_M",
        keys={"expert_used_count": 8, "rope.freq_base": 1e6},
    ),
    "gpt-oss-20b": Shape(
        "gpt-oss",
        2880,
        2880,
        24,
        64,
        8,
        64,
        201088,
        131072,
        experts=32,
        type="MXFP4_MOE",
        keys={
            "expert_used_count": 4,
            "attention.sliding_window": 128,
            "rope.freq_base": 1.5e5,
            **YARN,
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        },
    ),
    "qwen35-35b-a3b": Shape(
        "qwen35moe",
        2048,
        512,
        40,
        16,
        2,
        256,
        248320,
        262144,
        experts=256,
        type="Q4_K_M",
        keys={
            "expert_used_count": 8,
            "expert_shared_feed_forward_length": 512,
            **DELTA_NET,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "rope.freq_base": 1e7,
            "ssm.state_size": 128,
            "ssm.group_count": 16,
            "ssm.time_step_rank": 32,
            "ssm.inner_size": 4096,
        },
    ),
    "glm-4.7-flash": Shape(
        "deepseek2",
        2048,
        1536,
        47,
        20,
        1,
        vocab=154880,
        context=202752,
        experts=64,
        type="Q4_K_M",
        keys={
            **DENSE_FIRST,
            **latent(768, 512, 64, 256, 256),
            "feed_forward_length": 10240,
            "expert_used_count": 4,
            "expert_shared_feed_forward_length": 1536,
            "expert_weights_norm": True,
            "expert_weights_scale": 1.8,
            "rope.freq_base": 1e6,
        },
    ),
    "nemotron-3-nano": Shape(
        "nemotron_h_moe",
        2688,
        1856,
        52,
        32,
        2,
        128,
        131072,
        262144,
        experts=128,
        type="Q4_K_M",
        keys={
            **SIGMOID,
            **mamba(64, 64, 8, 128),
            **nemotron("MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", 1856),
            "expert_used_count": 6,
            "expert_shared_feed_forward_length": 3712,
        },
    ),
    # Tiny shapes set each quirk so that ignoring it moves the logits far past the tolerance.
    "tiny-llama": Shape("llama", tied=True, keys={"rope.freq_base": 5e5}),
    "tiny-mixtral": Shape("llama", ffn=256, experts=8, keys={"expert_used_count": 2}),
    "tiny-mistral3": Shape(
        "mistral3",
        head=128,
        keys={
            **YARN,
            "rope.scaling.original_context_length": 32,
            "rope.scaling.yarn_log_multiplier": 1.0,
            "attention.temperature_scale": 0.5,
        },
    ),
    "tiny-qwen2": Shape("qwen2"),
    "tiny-qwen3": Shape("qwen3", head=128, keys=YARN),
    "tiny-phi3": Shape("phi3", keys={"rope.dimension_count": 48, **LONGROPE}),
    "tiny-smollm3": Shape("smollm3", tied=True),
    "tiny-granite": Shape("granite", tied=True, keys=GRANITE),
    "tiny-ernie4_5": Shape("ernie4_5", head=128, tied=True),
    "tiny-olmo2": Shape("olmo2"),
    "tiny-gemma2": Shape(
        "gemma2",
        tied=True,
        keys={
            "attention.sliding_window": 16,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 4.0,
        },
    ),
    "tiny-gemma3": Shape(
        "gemma3",
        layers=6,
        tied=True,
        keys={
            "attention.sliding_window": 16,
            "rope.freq_base": 1e6,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
        },
    ),
    "tiny-gemma4": Shape(
        "gemma4", layers=6, kv_heads=1, head=128, tied=True, keys=gemma4(6, 3, 3, 128, 16, 256, 4.0)
    ),
    "tiny-qwen3moe": Shape("qwen3moe", ffn=256, experts=8, keys={"expert_used_count": 2}),
    "tiny-olmoe": Shape("olmoe", ffn=256, kv_heads=4, experts=8, keys={"expert_used_count": 2}),
    "tiny-qwen35": Shape("qwen35", keys=DELTA_NET),
    "tiny-qwen35moe": Shape(
        "qwen35moe",
        ffn=256,
        experts=8,
        keys={"expert_used_count": 2, "expert_shared_feed_forward_length": 256, **DELTA_NET},
    ),
    "tiny-granitemoe": Shape(
        "granitemoe", ffn=256, tied=True, experts=8, keys={"expert_used_count": 2, **GRANITE}
    ),
    "tiny-gemma4moe": Shape(
        "gemma4",
        ffn=256,
        layers=6,
        head=128,
        tied=True,
        experts=8,
        keys={
            "expert_used_count": 2,
            "attention.head_count_kv": [2, 2, 1] * 2,
            **gemma4(6, 3, 0, 128, 16, 0, 4.0),
        },
    ),
    "tiny-gpt-oss": Shape(
        "gpt-oss",
        ffn=256,
        experts=8,
        keys={"expert_used_count": 2, "attention.sliding_window": 16, **YARN},
    ),
    "tiny-qwen2moe": with_experts("qwen2moe", ROUTED | SHARED),
    "tiny-qwen2vl": Shape("qwen2vl", layers=2, keys=M_ROPE),
    "tiny-qwen3vl": Shape("qwen3vl", layers=2, keys=M_ROPE),
    "tiny-qwen3vlmoe": with_experts("qwen3vlmoe", ROUTED | M_ROPE),
    "tiny-qwen3next": with_experts(
        "qwen3next", {**ROUTED, **SHARED, **DELTA_NET, "full_attention_interval": 2}
    ),
    "tiny-lfm2": Shape("lfm2", layers=2, tied=True, keys=SHORT_CONV),
    "tiny-lfm2moe": with_experts("lfm2moe", DENSE_FIRST | SHORT_CONV),
    "tiny-lfm3": Shape(
        "lfm3",
        layers=3,
        tied=True,
        keys={
            **WINDOW,
            "shortconv.l_cache": 7,
            "attention.head_count_kv": [0, 2, 2],
            "attention.sliding_window_pattern": [False, False, True],
            "rope.freq_base_swa": 100.0,
        },
    ),
    "tiny-deepseek2": with_experts(
        "deepseek2",
        {**DENSE_FIRST, **SHARED, **YARN, **latent(256, 64, 16, 48, 64)}
        | {"attention.head_count_kv": [1, 1], "rope.scaling.yarn_log_multiplier": 0.1},
    ),
    "tiny-nemotron_h": Shape(
        "nemotron_h", layers=3, keys=mamba(8, 32, 2, 32) | nemotron("M*-", 512)
    ),
    "tiny-nemotron_h_moe": with_experts(
        "nemotron_h_moe", SIGMOID | SHARED | mamba(8, 32, 2, 32) | nemotron("ME*", 256), layers=3
    ),
    "tiny-granitehybrid": with_experts(
        "granitehybrid",
        {**ROUTED, **SHARED, **GRANITE, **mamba(8, 32, 1, 32)}
        | {"attention.head_count_kv": [0, 2], "rope.scaling.finetuned": False},
    ),
    "tiny-hunyuan-dense": Shape("hunyuan-dense", layers=2, tied=True),
    "tiny-glm4moe": with_experts("glm4moe", DENSE_FIRST | SHARED | HALF_ROPE),
    "tiny-minimax-m2": with_experts("minimax-m2", SIGMOID | HALF_ROPE),
    "tiny-afmoe": with_experts(
        "afmoe", {**DENSE_FIRST, **SHARED, **WINDOW, "attention.sliding_window_pattern": 2}
    ),
    "tiny-laguna": with_experts(
        "laguna",
        {**DENSE_FIRST, **SHARED, **WINDOW, **YARN, **HALF_ROPE, "rope.dimension_count_swa": 64},
    ),
    "tiny-qwen4exp": with_experts("qwen4exp", ROUTED | SHARED | DELTA_NET | STREAMS),
    "tiny-inkling2": with_experts("inkling2", INKLING),
    "tiny-inkling2_loop": with_experts("inkling2_loop", INKLING | LOOP),
    "tiny-llama4": with_experts(
        "llama4",
        {
            **SHARED,
            "expert_used_count": 1,
            "attention.rope_pattern": [True, False],
            "attention.chunk_size": 24,
            "attention.temperature_scale": 0.5,
            "attention.temperature_length": 16,
        },
    ),
    "tiny-gemma3n": Shape(
        "gemma3n",
        layers=3,
        tied=True,
        keys={
            **WINDOW,
            "attention.sliding_window_pattern": [True, False, True],
            "attention.shared_kv_layers": 1,
            "embedding_length_per_layer_input": 256,
            "altup.num_inputs": 4,
            "activation_sparsity_scale": [0.5, -math.inf, -math.inf],
        },
    ),
    "tiny-muse-glimmer": Shape(
        "muse-glimmer",
        layers=2,
        keys={
            **WINDOW,
            "attention.sliding_window_pattern": [True, False],
            "logit_scale": 0.5,
            "final_logit_softcapping": 4.0,
        },
    ),
}
