"""Tiny seeded Hugging Face checkpoints, and the shapes and logits that transformers gives for them.

`python tests/checkpoints.py` records those again; it needs torch and transformers.
"""

import json
import re
import tempfile
import zlib
from pathlib import Path

import numpy as np

from vocabularies import byte_alphabet

RECORD = Path(__file__).with_name("checkpoints.npz")
PROMPT = [(7 * i * i + 3) % 280 for i in range(48)]
CROSSING = range(29, 37)  # lengths around the original context of 32
BASE = {
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 288,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"type": "longrope", "long_factor": [1, 2, 3, 4, 5, 6], "short_factor": [1, 1.5] * 3}
PHI = {"head_dim": 16, "partial_rotary_factor": 0.75, "rope_scaling": LONG_ROPE}
YARN = {"rope_type": "yarn", "factor": 8.0} | ORIGINAL
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 48}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    # Sections that leave pairs to no axis, which turn all the same.
    "rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 1, 1]},
}
ROUTED = EXPERTS | {"routed_scaling_factor": 2.5}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
LFM = {"layer_types": ["conv", "full_attention"], "head_dim": 16, "norm_eps": 1e-5}
TOWER = {"hidden_size": 32, "intermediate_size": 32}
QWEN_VL = {
    "vision_config": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "patch_size": 2},
    "rope_parameters": {"rope_type": "default", "rope_theta": 90.0, "mrope_section": [4, 2, 2]},
    "head_dim": 16,
}
LATENT = ROUTED | {"n_routed_experts": 8, "num_experts": 8, "n_group": 4, "topk_group": 2}
LATENT |= {"kv_lora_rank": 48, "q_lora_rank": 32, "num_key_value_heads": 4, "v_head_dim": 24}
LATENT |= {"qk_rope_head_dim": 8, "head_dim": 8, "qk_nope_head_dim": 16, "first_k_dense_replace": 1}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8}
NEMOTRON |= {"num_hidden_layers": 3}
GRANITE = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 8}
GRANITE |= {"attention_multiplier": 0.3, "embedding_multiplier": 3.0, "residual_multiplier": 0.7}
GRANITE |= {"logits_scaling": 2.0, "shared_intermediate_size": 48, "head_dim": 16}
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 3, "query_pre_attn_scalar": 12}
GEMMA |= {"sliding_window": 8}
QWEN_4 = DELTA_NET | {
    "hc_count": 3,
    "hc_lowrank": 24,
    "indexer_n_heads": 8,  # so many that no block scores 0: transformers settles a tie by chance
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "rope_parameters": DELTA_NET["rope_parameters"] | {"partial_rotary_factor": 0.5},
}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 30}
HASHES = {
    "layer_multipliers": [16304757896083889, 11435418644576253, 7275717464594479],
    "ngram_heads_offsets": [0, 31, 68, 109],
    "ngram_heads_vocab_sizes": [31, 37, 41, 43],
}
INKLING = {
    "layer_types": ["hybrid_sliding", "hybrid"],
    "vocab_size": 296,
    "unpadded_vocab_size": 288,
    "swa_num_attention_heads": 6,
    "swa_num_key_value_heads": 3,
    "swa_head_dim": 16,
    "sliding_window_size": 8,
    "d_rel": 4,
    "rel_extent": 12,
    "log_scaling_n_floor": 16,
    "log_scaling_alpha": 0.5,
    "intermediate_size": 32,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "qk_l2_clip_threshold": 2.0,
    "rel_l2_clip_threshold": 0.3,
    "n_layers_per_attn_res_block": 2,
    "mlp_gate_softcap": 1.0,
    "mlp_up_softcap": 2.0,
}
LLAMA_4 = {
    "intermediate_size": 32,
    "intermediate_size_mlp": 48,
    "num_local_experts": 3,
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 20,
    "floor_scale": 16,
    "attn_scale": 0.5,
}
# Each sets its family's quirks so that getting one wrong moves the logits.
CONFIGS = {
    "llama": {"attention_bias": True, "rope_scaling": LLAMA_3 | ORIGINAL},
    "mistral": {"sliding_window": 128, "tie_word_embeddings": True},
    "mistral-window": {"sliding_window": 8},
    "mistral-alternating": {
        "sliding_window": 8,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "qwen2-window": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen2": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 90.0}},
    "qwen3": {"rope_scaling": YARN},
    "qwen3-untruncated": {"rope_scaling": YARN | {"truncate": False, "attention_factor": 1.5}},
    "qwen3-mscale": {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED,
    "qwen2_moe": SHARED,
    "qwen2_5_vl": QWEN_VL,
    "qwen3_vl": QWEN_VL,
    "qwen3_vl_moe": QWEN_VL | EXPERTS | {"moe_intermediate_size": 48},
    "qwen3_next": DELTA_NET | SHARED | {"rope_parameters": None},
    "qwen4_exp_text": QWEN_4
    | SHARED
    | NGRAMS
    | {"split_ngram_parts": 2, "output_gate_type": "sigmoid", "eos_token_id": [PROMPT[44], 2]},
    "qwen4_text": QWEN_4 | {"indexer_compress_ratio": 3},
    "inkling2_text": INKLING,
    "inkling2_loop_text": INKLING
    | {
        "num_hidden_layers": 4,
        "layer_types": ["hybrid", "hybrid_sliding"] * 2,
        "n_layers_per_attn_res_block": 1,
        "loop_config": {"core_start": 1, "core_end": 3, "num_passes": 3, "gate_rank": 8},
    },
    "llama4_text": LLAMA_4 | {"rope_scaling": LLAMA_3 | ORIGINAL},
    "llama4_text-interleaved": LLAMA_4
    | {"interleave_moe_layer_step": 2, "use_qk_norm": False, "num_experts_per_tok": 2},
    "gemma3n_text": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 8,
        "num_kv_shared_layers": 1,
        "intermediate_size": [80, 48, 48],
        "activation_sparsity_pattern": [0.8, 0.0, 0.0],
        "vocab_size_per_layer_input": 200,
        "hidden_size_per_layer_input": 16,
        "laurel_rank": 8,
        "altup_num_inputs": 3,
        "altup_active_idx": 1,
    },
    "lfm2": LFM | {"block_multiple_of": 32},
    "lfm2_moe": LFM | ROUTED | {"num_dense_layers": 1},
    "lfm3": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "sliding_attention", "full_attention"],
        "sliding_window": 8,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 90.0}
            | {"partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        },
    },
    "hunyuan_v1_dense": {"rope_scaling": {"type": "dynamic", "alpha": 3.0, "factor": 1.0}},
    "glm4_moe": ROUTED
    | {"num_experts": 8, "n_routed_experts": 8, "n_group": 4, "topk_group": 2}
    | {"use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2},
    "glm4_moe_lite": LATENT,
    "deepseek_v2": LATENT
    | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}
    | {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "deepseek_v3": LATENT | {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M*-", "mlp_bias": True},
    "nemotron_h-experts": NEMOTRON
    | ROUTED
    | {"hybrid_override_pattern": "M*E", "n_routed_experts": 4, "moe_latent_size": 32}
    | {"moe_shared_expert_intermediate_size": 48},
    "granitemoehybrid": GRANITE | {"num_local_experts": 4, "mamba_n_groups": 2},
    "granitemoehybrid-dense": GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 16},
    "afmoe": EXPERTS | ALTERNATING | {"route_scale": 2.5},
    "laguna": SHARED
    | ALTERNATING
    | {
        "num_attention_heads_per_layer": [6, 4],
        "moe_routed_scaling_factor": 2.5,
        "moe_router_logit_softcapping": 1.0,
        "rope_parameters": {
            "full_attention": YARN | {"rope_theta": 90.0, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        },
    },
    "muse_glimmer": ALTERNATING
    | {
        "layer_rope_theta": [500.0, 0],
        "vision_config": TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},
    },
    "phi3": PHI | ORIGINAL,
    "phi3-short": PHI | {"original_max_position_embeddings": 64},
    "phi3-window": {"head_dim": 16, "sliding_window": 8},
    "gemma3_text": GEMMA
    | {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma3_text-v5": GEMMA
    | {
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        },
    },
}
SPECIALS = ["<unk>", "<s>", "</s>", "<|turn|>"]
MERGES = ["h e", "l l", "he ll", "hell o", "_ hello", "_ _"]  # `_` is a space
TEMPLATE = "{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}"


def config_of(case):
    text = BASE | {"model_type": case.split("-")[0]} | CONFIGS[case]
    if vision := text.pop("vision_config", None):
        inner = text | {"model_type": text["model_type"] + "_text"}
        text = {"model_type": text["model_type"], "text_config": inner, "vision_config": vision}
    return text | {"_name_or_path": case}


def weights(config, shapes=None):
    """Seeded by name. The names and shapes are those that transformers saves."""
    shapes = shapes or json.loads(np.load(RECORD)["shapes"].item())[config["_name_or_path"]]
    gemma = config["model_type"].startswith("gemma")

    def fill(name, shape):
        if hashes := HASHES.get(name.rpartition(".")[2]):
            return np.array(hashes, "<i8")
        raw = np.random.PCG64(zlib.crc32(name.encode())).random_raw(shape)
        values = (raw % 65).astype(np.float32) / 32 - 1  # exact in f16 and bf16, as below
        return values / 4 + ("norm" in name and not gemma)

    return {name: fill(name, shape) for name, shape in shapes.items()}


def safetensors(tensors, dtype="BF16"):
    table, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        kind = "I64" if values.dtype == np.int64 else dtype
        halves = (values.view(np.uint32) >> 16).astype("<u2")
        raw = (
            halves if kind == "BF16" else values.astype("<f2") if kind == "F16" else values
        ).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        table[name] = {"dtype": kind, "shape": values.shape, "data_offsets": offsets}
        data += raw
    header = json.dumps(table).encode()
    return len(header).to_bytes(8, "little") + header + data


def tokenizer(sentencepiece):
    space = "▁" if sentencepiece else "Ġ"
    merges = [merge.replace("_", space).split() for merge in MERGES]
    if sentencepiece:
        alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁helo"]
        steps = {"normalizer": {"type": "Prepend", "prepend": "▁"}}
    else:
        alphabet = list(byte_alphabet().values())
        steps = {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False}}
    tokens = [*SPECIALS, "<think>", *alphabet, *map("".join, merges)]
    added = [{"id": i, "content": t, "special": t in SPECIALS} for i, t in enumerate(tokens[:5])]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": sentencepiece}
    return {"model": model, "added_tokens": added, **steps}


def checkpoint_files(case="llama", shards=1, dtype="BF16", tensors=None, **changes):
    """Names and bytes. `changes` go into config.json alone."""
    tensors = weights(config_of(case)) if tensors is None else tensors
    files = {
        "config.json": config_of(case) | changes,
        "generation_config.json": {"eos_token_id": [2, 3], "temperature": 0.5, "top_k": 20},
        "tokenizer.json": tokenizer(sentencepiece=not case.startswith(("llama", "qwen"))),
        "tokenizer_config.json": {"chat_template": TEMPLATE, "add_bos_token": True},
    }
    names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    names = names if shards > 1 else ["model.safetensors"]
    places = {name: names[index % shards] for index, name in enumerate(tensors)}
    if shards > 1:
        files["model.safetensors.index.json"] = {"metadata": {}, "weight_map": places}
    files = {name: json.dumps(value).encode() for name, value in files.items()}
    for shard in names:
        files[shard] = safetensors({n: t for n, t in tensors.items() if places[n] == shard}, dtype)
    return files


def write_checkpoint(folder, *arguments, **options):
    folder.mkdir(exist_ok=True)
    for name, data in checkpoint_files(*arguments, **options).items():
        (folder / name).write_bytes(data)
    return folder


def matches(found, case, rows=slice(None)):
    """The weights are exact in f16: what is left is the rounding of K and V."""
    expected = np.load(RECORD)[case][rows]
    return np.abs(found - expected).max() < 0.01 * expected.std()


def recorded(case, folder):
    """The shapes of the text model's tensors, and the logits after some lengths of `PROMPT`."""
    import torch
    import transformers
    from safetensors.numpy import load_file

    config = config_of(case)
    sees = "vision_config" in config
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    write_checkpoint(folder, case, tensors={})
    auto.from_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    shapes = {name: t.shape for name, t in saved.items() if not re.search("vision|visual", name)}
    write_checkpoint(folder, case, tensors=saved | weights(config, shapes))
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        passes = [model(torch.tensor([PROMPT[:n]])).logits[0] for n in (len(PROMPT), *CROSSING)]
    return shapes, passes[0][-2:].numpy(), np.stack([rows[-1] for rows in passes[1:]])


if __name__ == "__main__":
    record, shapes = {}, {}
    for case in CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            shapes[case], record[case], crossing = recorded(case, Path(folder))
        if case == "phi3":
            record["phi3-crossing"] = crossing
    np.savez_compressed(RECORD, shapes=json.dumps(shapes).encode(), **record)
