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
LONG_ROPE = {"type": "longrope", "long_factor": [1, 2, 3, 4, 5, 6], "short_factor": [1.0] * 6}
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 3, "query_pre_attn_scalar": 12}
GEMMA |= {"sliding_window": 8}
# Each sets its family's quirks so that getting one wrong moves the logits.
CONFIGS = {
    "llama": {"attention_bias": True, "rope_scaling": LLAMA_3 | ORIGINAL},
    "mistral": {"sliding_window": 128, "tie_word_embeddings": True},
    "qwen2": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 90.0}},
    "qwen3": {"rope_scaling": {"rope_type": "yarn", "factor": 8.0} | ORIGINAL},
    "phi3": {"head_dim": 16, "partial_rotary_factor": 0.75, "rope_scaling": LONG_ROPE} | ORIGINAL,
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


def weights(config):
    kind, width, ffn = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head, gemma = config["head_dim"], kind.startswith("gemma")
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention = {"qkv": q + 2 * kv} if kind == "phi3" else {"q": q, "k": kv, "v": kv}
    inner = {"gate_up": 2 * ffn} if kind == "phi3" else {"gate": ffn, "up": ffn}
    layer = {f"self_attn.{n}_proj.weight": (rows, width) for n, rows in attention.items()}
    layer |= {f"mlp.{n}_proj.weight": (rows, width) for n, rows in inner.items()}
    layer |= {"self_attn.o_proj.weight": (width, q), "mlp.down_proj.weight": (width, ffn)}
    norms = ["input", "post_attention", *["pre_feedforward", "post_feedforward"] * gemma]
    layer |= {f"{name}_layernorm.weight": (width,) for name in norms}
    if kind in ("llama", "qwen2"):
        biased = attention | ({"o": width} if kind == "llama" else {})
        layer |= {f"self_attn.{n}_proj.bias": (rows,) for n, rows in biased.items()}
    if kind == "qwen3" or gemma:
        layer |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    for index in range(config["num_hidden_layers"]):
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


def transformers_logits(case):
    import torch
    from transformers import AutoModelForCausalLM

    with tempfile.TemporaryDirectory() as folder:
        model, report = AutoModelForCausalLM.from_pretrained(
            write_checkpoint(Path(folder), case), dtype=torch.float32, output_loading_info=True
        )
        assert not any(report.values()), report
        return model(torch.tensor([PROMPT])).logits[0, -2:].detach().numpy()


if __name__ == "__main__":
    np.savez(RECORD, **{case: transformers_logits(case) for case in CONFIGS})
