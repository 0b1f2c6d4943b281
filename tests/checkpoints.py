"""Tiny seeded Hugging Face checkpoints, and the logits that transformers gives for them.

`python tests/checkpoints.py` records those again; it needs torch and transformers.
"""

import json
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
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 3, "query_pre_attn_scalar": 12}
GEMMA |= {"sliding_window": 8}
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
    return BASE | {"model_type": case.split("-")[0]} | CONFIGS[case]


def attention_shapes(config):
    kind, width, head = config["model_type"], config["hidden_size"], config["head_dim"]
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    gated = "linear_num_key_heads" in config
    inputs = {"qkv": q + 2 * kv} if kind == "phi3" else {"q": q * (1 + gated), "k": kv, "v": kv}
    shapes = {f"{name}_proj.weight": (rows, width) for name, rows in inputs.items()}
    shapes["o_proj.weight"] = (width, q)
    if config.get("attention_bias") or kind.startswith("qwen2"):
        biased = inputs | ({"o": width} if kind == "llama" else {})
        shapes |= {f"{name}_proj.bias": (rows,) for name, rows in biased.items()}
    if kind.startswith(("qwen3", "gemma")):
        shapes |= {f"{name}_norm.weight": (head,) for name in "qk"}
    return {f"self_attn.{name}": shape for name, shape in shapes.items()}


def delta_net_shapes(config):
    width, size = config["hidden_size"], config["linear_key_head_dim"]
    heads = config["linear_num_value_heads"]
    mixed = (2 * config["linear_num_key_heads"] + heads) * size
    inputs = {"qkv": mixed, "z": heads * size, "a": heads, "b": heads}
    shapes = {f"in_proj_{name}.weight": (rows, width) for name, rows in inputs.items()}
    shapes |= {"conv1d.weight": (mixed, 1, 4), "A_log": (heads,), "dt_bias": (heads,)}
    shapes |= {"norm.weight": (size,), "out_proj.weight": (width, heads * size)}
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def feed_forward_shapes(config, index):
    width = config["hidden_size"]

    def dense(prefix, ffn):
        inner = {"gate_up": 2 * ffn} if config["model_type"] == "phi3" else {"gate": ffn, "up": ffn}
        shapes = {f"{prefix}.{name}_proj.weight": (rows, width) for name, rows in inner.items()}
        return shapes | {f"{prefix}.down_proj.weight": (width, ffn)}

    if "num_experts" not in config or index in config.get("mlp_only_layers", []):
        return dense("mlp", config["intermediate_size"])
    count, ffn = config["num_experts"], config["moe_intermediate_size"]
    shapes = {"mlp.gate.weight": (count, width)}
    if config["model_type"] == "qwen3_5_moe_text":
        shapes["mlp.experts.gate_up_proj"] = (count, 2 * ffn, width)
        shapes["mlp.experts.down_proj"] = (count, width, ffn)
    else:
        for expert in range(count):
            shapes |= dense(f"mlp.experts.{expert}", ffn)
    if shared := config.get("shared_expert_intermediate_size"):
        shapes |= dense("mlp.shared_expert", shared) | {"mlp.shared_expert_gate.weight": (1, width)}
    return shapes


def weights(config):
    width, gemma = config["hidden_size"], config["model_type"].startswith("gemma")
    norms = ["input", "post_attention", *["pre_feedforward", "post_feedforward"] * gemma]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    for index, kind in enumerate(config.get("layer_types", [""] * config["num_hidden_layers"])):
        layer = (delta_net_shapes if kind == "linear_attention" else attention_shapes)(config)
        layer |= feed_forward_shapes(config, index)
        layer |= {f"{name}_layernorm.weight": (width,) for name in norms}
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (width,)
    if not config.get("tie_word_embeddings", gemma):
        shapes["lm_head.weight"] = (config["vocab_size"], width)

    def fill(name, shape):
        raw = np.random.PCG64(zlib.crc32(name.encode())).random_raw(shape)
        values = (raw % 65).astype(np.float32) / 32 - 1  # exact in f16 and bf16, as below
        return values / 4 + ("norm" in name and not gemma)

    return {name: fill(name, shape) for name, shape in shapes.items()}


def safetensors(tensors, dtype="BF16"):
    table, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        halves = (values.view(np.uint32) >> 16).astype("<u2")
        raw = {"BF16": halves, "F16": values.astype("<f2"), "F32": values}[dtype].tobytes()
        offsets = [len(data), len(data) + len(raw)]
        table[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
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


def transformers_logits(case, lengths, last):
    """For each length, the `last` rows of one pass over that much of `PROMPT`."""
    import torch
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model, report = AutoModelForCausalLM.from_pretrained(
            write_checkpoint(Path(folder), case), dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        return np.vstack([model(torch.tensor([PROMPT[:n]])).logits[0, -last:] for n in lengths])


if __name__ == "__main__":
    record = {case: transformers_logits(case, [len(PROMPT)], last=2) for case in CONFIGS}
    record["phi3-crossing"] = transformers_logits("phi3", CROSSING, last=1)
    np.savez(RECORD, **record)
