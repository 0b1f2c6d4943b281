"""Synthetic models: the tensors and metadata of a real family, with seeded random weights."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from cuca.verify import stream_tensors
from cuca.verify.shapes import Shape
from cuca.verify.tensors import InMemory, Kind, block_of, byte_count, dequantize, fill, kind_of

# A tensor is (name, numpy shape, role); the role says how it is filled.
Tensor = tuple[str, tuple[int, ...], str]

_SANDWICHED = ("gemma", "afmoe", "muse-glimmer", "lfm3")  # a norm before and after each block
_NO_FFN_NORM = ("qwen35", "qwen3next", "gpt-oss", "glm4moe")  # it is named `post_attention_norm`
_HEAD_NORMS = (
    "qwen3",
    "qwen4",
    "gemma3",
    "gemma4",
    "lfm",
    "hunyuan",
    "glm4moe",
    "afmoe",
    "laguna",
    "muse",
)
_GATED_BY_COLUMN, _GATED_BY_HEAD = (
    ("afmoe", "muse-glimmer", "inkling2", "inkling2_loop"),
    ("laguna", "lfm3"),
)


def shares_kv(s: Shape, layer: int) -> bool:
    return layer >= s.layers - int(s.keys.get("attention.shared_kv_layers", 0))


def ffn_width(s: Shape, layer: int) -> int:
    """Gemma 4 doubles the feed-forward width in the layers that share a K/V cache."""
    if layer < s.keys.get("leading_dense_block_count", 0):
        return int(s.keys.get("feed_forward_length", s.ffn))
    return s.ffn * (2 if shares_kv(s, layer) else 1)


def delta_net_tensors(s: Shape) -> Iterator[Tensor]:
    state, v_heads = s.keys["ssm.state_size"], s.keys["ssm.time_step_rank"]
    mixed = state * (2 * s.keys["ssm.group_count"] + v_heads)
    yield "attn_qkv.weight", (mixed, s.width), "matrix"
    yield "attn_gate.weight", (state * v_heads, s.width), "matrix"
    yield "ssm_conv1d.weight", (mixed, s.keys["ssm.conv_kernel"]), "f32-matrix"
    yield "ssm_dt.bias", (v_heads,), "bias"
    yield "ssm_a", (v_heads,), "decay"
    if s.arch == "qwen3next":
        yield "ssm_ba.weight", (2 * v_heads, s.width), "matrix"
    else:
        yield "ssm_beta.weight", (v_heads, s.width), "matrix"
        yield "ssm_alpha.weight", (v_heads, s.width), "matrix"
    yield "ssm_norm.weight", (state,), "gain"
    yield "ssm_out.weight", (s.width, state * v_heads), "matrix"


def short_conv_tensors(s: Shape) -> Iterator[Tensor]:
    yield "shortconv.in_proj.weight", (3 * s.width, s.width), "matrix"
    yield "shortconv.conv.weight", (s.width, s.keys["shortconv.l_cache"]), "f32-matrix"
    yield "shortconv.out_proj.weight", (s.width, s.width), "matrix"


def mamba_tensors(s: Shape) -> Iterator[Tensor]:
    inner, heads, groups = (
        s.keys[f"ssm.{k}"] for k in ("inner_size", "time_step_rank", "group_count")
    )
    mixed = inner + 2 * groups * s.keys["ssm.state_size"]
    yield "ssm_in.weight", (inner + mixed + heads, s.width), "matrix"
    yield "ssm_conv1d.weight", (mixed, s.keys["ssm.conv_kernel"]), "f32-matrix"
    yield "ssm_conv1d.bias", (mixed,), "bias"
    yield "ssm_dt.bias", (heads,), "bias"
    yield "ssm_a", (heads, 1), "decay"
    yield "ssm_d", (heads, 1), "gain"
    yield "ssm_norm.weight", (groups, inner // groups), "gain"
    yield "ssm_out.weight", (s.width, inner), "matrix"


def latent_tensors(s: Shape) -> Iterator[Tensor]:
    q_rank, rank = s.keys["attention.q_lora_rank"], s.keys["attention.kv_lora_rank"]
    key, value = s.keys["attention.key_length_mla"], s.keys["attention.value_length_mla"]
    turned = s.keys["rope.dimension_count"]
    yield "attn_q_a.weight", (q_rank, s.width), "matrix"
    yield "attn_q_a_norm.weight", (q_rank,), "gain"
    yield "attn_q_b.weight", (s.heads * key, q_rank), "matrix"
    yield "attn_kv_a_mqa.weight", (rank + turned, s.width), "matrix"
    yield "attn_kv_a_norm.weight", (rank,), "gain"
    yield "attn_k_b.weight", (s.heads, rank, key - turned), "matrix"
    yield "attn_v_b.weight", (s.heads, value, rank), "matrix"
    yield "attn_output.weight", (s.width, s.heads * value), "matrix"


def kv_heads(s: Shape, layer: int) -> int:
    return int(s.keys.get("attention.head_count_kv", [s.kv_heads] * s.layers)[layer])


def attention_tensors(s: Shape, layer: int) -> Iterator[Tensor]:
    sliding = s.arch == "gemma4" and s.keys["attention.sliding_window_pattern"][layer]
    head = s.keys["attention.key_length_swa"] if sliding else s.head
    q = s.heads * head
    kv = kv_heads(s, layer) * head
    parts = {"q": 2 * q if "full_attention_interval" in s.keys else q, "k": kv, "v": kv}
    if s.arch == "phi3":
        parts = {"qkv": q + 2 * kv}
    elif shares_kv(s, layer) and s.type != "Q8_0":  # published Q8_0 files keep the unused K and V
        parts = {"q": q}
    elif s.arch == "gemma4" and s.experts and not sliding:  # V is the K projection
        del parts["v"]
    for part, rows in parts.items():
        yield f"attn_{part}.weight", (rows, s.width), "matrix"
        if s.arch.startswith(("qwen2", "gpt-oss", "glm4moe")):
            yield f"attn_{part}.bias", (rows,), "bias"
    yield "attn_output.weight", (s.width, q), "matrix"
    if s.arch in _GATED_BY_COLUMN + _GATED_BY_HEAD:
        yield "attn_gate.weight", (s.heads if s.arch in _GATED_BY_HEAD else q, s.width), "matrix"
    if s.arch == "gpt-oss":
        yield "attn_output.bias", (s.width,), "bias"
        yield "attn_sinks.weight", (s.heads,), "about-2"
    elif s.arch in ("olmo2", "olmoe", "minimax-m2"):
        yield "attn_q_norm.weight", (q,), "gain"
        yield "attn_k_norm.weight", (kv,), "gain"
    elif s.arch.startswith(_HEAD_NORMS):
        yield "attn_q_norm.weight", (head,), "gain"
        if "k" in parts:  # Gemma 4 does not scale its scores: the key gain does that work
            unscaled = s.arch in ("gemma3n", "gemma4")
            yield "attn_k_norm.weight", (head,), "small-gain" if unscaled else "gain"


def expert_tensors(s: Shape) -> Iterator[Tensor]:
    yield "ffn_gate_inp.weight", (s.experts, s.width), "f32-matrix"
    for part, rows in (
        {"gate_up": 2 * s.ffn} if s.arch == "gemma4" else {"gate": s.ffn, "up": s.ffn}
    ).items():
        yield f"ffn_{part}_exps.weight", (s.experts, rows, s.width), "matrix"
    yield "ffn_down_exps.weight", (s.experts, s.width, s.ffn), "matrix"
    if s.arch == "gemma4":
        yield "ffn_gate_inp.scale", (s.width,), "big-gain"
        yield "ffn_down_exps.scale", (s.experts,), "gain"
        for norm in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
            yield f"{norm}.weight", (s.width,), "gain"
    if s.arch == "gpt-oss":
        yield "ffn_gate_inp.bias", (s.experts,), "bias"
        for part, rows in (("gate", s.ffn), ("up", s.ffn), ("down", s.width)):
            yield f"ffn_{part}_exps.bias", (s.experts, rows), "bias"
    if "expert_gating_func" in s.keys:
        yield "exp_probs_b.bias", (s.experts,), "bias"
    if shared := s.keys.get("expert_shared_feed_forward_length"):
        if s.arch.startswith("qwen"):
            yield "ffn_gate_inp_shexp.weight", (s.width,), "f32-matrix"
        yield "ffn_gate_shexp.weight", (shared, s.width), "matrix"
        yield "ffn_up_shexp.weight", (shared, s.width), "matrix"
        yield "ffn_down_shexp.weight", (s.width, shared), "matrix"


def nemotron_tensors(s: Shape, layer: int) -> Iterator[Tensor]:
    """A layer is one block, and nothing has a gate."""
    yield "attn_norm.weight", (s.width,), "gain"
    if kv_heads(s, layer):
        yield from attention_tensors(s, layer)
    elif not s.keys["feed_forward_length"][layer]:
        yield from mamba_tensors(s)
    elif s.experts:
        gates = ("ffn_gate_exps", "ffn_gate_shexp")
        yield from (tensor for tensor in expert_tensors(s) if not tensor[0].startswith(gates))
    else:
        yield "ffn_up.weight", (s.ffn, s.width), "matrix"
        yield "ffn_down.weight", (s.width, s.ffn), "matrix"


def layer_tensors(s: Shape, layer: int) -> Iterator[Tensor]:
    sandwich = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
    norms = sandwich if s.arch.startswith(_SANDWICHED) else sandwich[::2]
    if s.arch == "olmo2":
        norms = sandwich[1::2]
    elif s.arch.startswith(_NO_FFN_NORM):
        norms = sandwich[:2]
    elif s.arch.startswith(("inkling2", "qwen4exp")):
        norms = [] if s.arch == "qwen4exp" else ["ffn_norm"]
    for norm in norms:
        yield f"{norm}.weight", (s.width,), "gain"
    yield from stream_tensors.of_layer(s, layer)
    if (layer + 1) % s.keys.get("full_attention_interval", 1):
        yield from delta_net_tensors(s)
    elif not kv_heads(s, layer):
        yield from mamba_tensors(s) if "ssm.state_size" in s.keys else short_conv_tensors(s)
    elif "attention.kv_lora_rank" in s.keys:
        yield from latent_tensors(s)
    else:
        yield from attention_tensors(s, layer)
    ffn = ffn_width(s, layer)
    routed = s.experts and layer >= s.keys.get("leading_dense_block_count", 0)
    if routed:
        yield from expert_tensors(s)
    if not routed or s.arch == "gemma4":
        if s.arch != "phi3":
            yield "ffn_gate.weight", (ffn, s.width), "matrix"
        yield "ffn_up.weight", (2 * ffn if s.arch == "phi3" else ffn, s.width), "matrix"
        yield "ffn_down.weight", (s.width, ffn), "matrix"
    if per_layer := s.keys.get("embedding_length_per_layer_input"):
        yield "inp_gate.weight", (per_layer, s.width), "matrix"
        yield "proj.weight", (s.width, per_layer), "matrix"
        yield "post_norm.weight", (s.width,), "gain"
    if s.arch == "gemma4":
        yield "layer_output_scale.weight", (1,), "gain"


def tensors(s: Shape) -> Iterator[Tensor]:
    pairs = s.keys.get("rope.dimension_count", s.head) // 2
    yield "token_embd.weight", (s.vocab, s.width), "matrix"
    last_norm = "token_embd_norm" if s.arch.startswith("lfm2") else "output_norm"
    if s.arch != "qwen4exp":
        yield f"{last_norm}.weight", (s.width,), "gain"
    yield from stream_tensors.of_model(s)
    if not s.tied:
        yield "output.weight", (s.vocab, s.width), "matrix"
    if labels := s.keys.get("classifier.output_labels"):
        yield "cls.output.weight", (len(labels), s.width), "matrix"
    if s.arch == "llama":
        yield "rope_freqs.weight", (pairs,), "about-2"
    if s.arch == "phi3":
        yield "rope_factors_long.weight", (pairs,), "about-2"
        yield "rope_factors_short.weight", (pairs,), "about-2"
    if s.arch in ("gemma4", "lfm3"):
        yield "rope_freqs.weight", (pairs,), "rope-quarter"
    if per_layer := s.keys.get("embedding_length_per_layer_input"):
        yield "per_layer_token_embd.weight", (s.vocab, per_layer * s.layers), "matrix"
        yield "per_layer_model_proj.weight", (per_layer * s.layers, s.width), "matrix"
        yield "per_layer_proj_norm.weight", (per_layer,), "gain"
    of_layer = nemotron_tensors if s.arch.startswith("nemotron") else layer_tensors
    for layer in range(s.layers):
        for name, shape, role in of_layer(s, layer):
            yield f"blk.{layer}.{name}", shape, role


def matrix_type(s: Shape, name: str) -> Kind:
    """The type of one matrix; Q4_K_M, Q4_0 and MXFP4_MOE are mixes, as in published files."""
    if s.type == "MXFP4_MOE":
        return Type.MXFP4 if "_exps" in name else Type.Q8_0
    if s.type not in ("Q4_K_M", "Q4_0"):
        return kind_of(s.type)
    if name == ("token_embd.weight" if s.tied else "output.weight"):
        return Type.Q8_0 if (s.arch, s.type) == ("gemma4", "Q4_0") else Type.Q6_K
    if name == "per_layer_model_proj.weight":
        return Type.BF16
    if s.type == "Q4_0":
        return Type.Q4_0
    if "attn_qkv" in name:
        return Type.Q5_K
    if "attn_v" in name or "ffn_down" in name:
        layer, eighth = int(name.split(".")[1]), s.layers // 8
        if layer < eighth or layer >= 7 * s.layers // 8 or (layer - eighth) % 3 == 2:
            return Type.Q6_K
    return Type.Q4_K


def metadata(s: Shape) -> dict[str, Any]:
    ffn = [ffn_width(s, layer) for layer in range(s.layers)]
    keys = {
        "context_length": s.context,
        "embedding_length": s.width,
        "block_count": s.layers,
        "feed_forward_length": ffn if len(set(ffn)) > 1 else s.ffn,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head,
        "attention.value_length": s.head,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": s.head,
        "rope.freq_base": 1e4,
        **({"expert_count": s.experts, "expert_feed_forward_length": s.ffn} if s.experts else {}),
        **s.keys,
    }
    return {f"{s.arch}.{key}": value for key, value in keys.items()}


def add_metadata(out: gguf.GGUFWriter, s: Shape) -> None:
    add: dict[type, Any] = {
        bool: out.add_bool,
        int: out.add_uint32,
        float: out.add_float32,
        str: out.add_string,
        list: out.add_array,
    }
    for key, value in metadata(s).items():
        add[type(value)](key, value)

    words = ["\u2581", *(f"\u2581w{i}" for i in range(s.vocab - 260))]
    out.add_tokenizer_model("llama")
    out.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), *words])
    out.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(words))
    out.add_token_scores([0.0] * 259 + [-float(i) for i in range(len(words))])
    out.add_unk_token_id(0)
    out.add_bos_token_id(1)
    out.add_eos_token_id(2)
    out.add_chat_template(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )


def typed_tensors(s: Shape) -> Iterator[tuple[str, tuple[int, ...], str, Kind]]:
    for name, shape, role in tensors(s):
        kind = matrix_type(s, name) if role == "matrix" else Type.F32
        if shape[-1] % block_of(kind)[0]:  # as llama.cpp's mixes fall back to blocks of 32
            kind = Type.Q5_0 if kind == Type.Q4_K else Type.Q8_0
        yield name, shape, role, kind
        if kind == Type.NVFP4 and name.startswith("blk.") and s.arch != "gemma4":
            yield name.replace(".weight", ".scale"), shape[:-2] or (1,), "gain", Type.F32


def in_memory(s: Shape, seed: int = 0) -> InMemory:
    model = InMemory({"general.architecture": s.arch, **metadata(s)})
    for tensor in typed_tensors(s):
        model.add(*tensor, seed)
    return model


def write(
    s: Shape,
    path: Path,
    seed: int = 0,
    dequantized: bool = False,
    special_tokens: dict[str, int] | None = None,
) -> Path:
    """Write the model; `dequantized` stores the same values as F32, for a reference run."""
    plan = list(typed_tensors(s))
    out = gguf.GGUFWriter(path, s.arch)
    add_metadata(out, s)
    for role, token in (special_tokens or {}).items():
        out.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
    for name, shape, _, kind in plan:
        stored: Any = Type.F32 if dequantized else kind
        # Any dtype but bytes says that the shape counts weights.
        out.add_tensor_info(name, shape, np.dtype(np.float32), byte_count(shape, stored), stored)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    for name, shape, role, kind in plan:
        data = fill(name, shape, role, kind, seed)
        out.write_tensor_data(dequantize(data, kind) if dequantized else data)
    out.close()
    return path


def bytes_per_token(s: Shape) -> int:
    """Weight bytes that one decode step must read: over memory bandwidth, its least time."""
    total = 0.0
    for name, shape, _, kind in typed_tensors(s):
        if name == "per_layer_token_embd.weight" or (name == "token_embd.weight" and not s.tied):
            continue
        used = s.keys["expert_used_count"] / s.experts if "_exps" in name else 1
        total += used * byte_count(shape, kind)
    return int(total)
