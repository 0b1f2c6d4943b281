"""What each family's `config.json` means in GGUF. What would change the mathematics and has no
counterpart there is refused."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from cuca.errors import ModelFileError
from cuca.sources.checkpoint import deepseek, inkling, lfm, mamba, qwen, qwen4, routed
from cuca.sources.checkpoint.encoders import ENCODERS
from cuca.sources.checkpoint.gemma3n import gemma3n
from cuca.sources.checkpoint.gemma4 import gemma4, gemma4_unified
from cuca.sources.checkpoint.llama4 import llama4
from cuca.sources.checkpoint.modules import add_modules
from cuca.sources.checkpoint.reader import read_json
from cuca.sources.checkpoint.recipe import (
    FULL,
    SLIDING,
    Recipe,
    add_windows,
    decoder,
    pair_neighbours,
    plus_one,
    rope_of,
)
from cuca.sources.checkpoint.settings import Settings
from cuca.sources.files import Files

Family = Callable[[Settings], Recipe]


def recipe(files: Files) -> Recipe:
    if "config.json" not in files.names:
        raise ModelFileError(f"{files} holds neither a GGUF file nor a checkpoint's config.json")
    config = Settings(f"{files}/config.json", read_json(files, "config.json"))
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ModelFileError(
            f"{config.label} has the model type {kind!r:.80}, and only {', '.join(FAMILIES)} "
            "can be converted; look for a GGUF file of the model"
        )
    if config.get("quantization_config"):
        raise ModelFileError(f"{config.label} is of a quantized checkpoint; give the original one")
    made = FAMILIES[kind](config)
    if made.keys.get("attention.causal") is False:
        add_modules(made, files)
    return made


def _llama(config: Settings) -> Recipe:
    made = decoder("llama", config)
    pair_neighbours(made)
    return made


def _mistral(config: Settings) -> Recipe:
    made = _llama(config)
    size = config.values.get("sliding_window", 4096)  # `null` turns off the default one
    if size and config.count("sliding_window", 4096) < made.keys["context_length"]:
        add_windows(made, config, [True for _ in config.layers()])
    return made


def _mistral3(config: Settings) -> Recipe:
    """The text model of Mistral Small 3 is a Mistral. Ministral 3's also scales its queries."""
    config.require("model_type", "mistral", "ministral3")
    made = _mistral(config.over(head_dim=128).replace(sliding_window=config.get("sliding_window")))
    if rope_of(config).get("llama_4_scaling_beta"):
        made.architecture = "mistral3"
        made.keys["attention.temperature_scale"] = rope_of(config).number("llama_4_scaling_beta")
        original = rope_of(config).count("original_max_position_embeddings")
        made.keys["rope.scaling.original_context_length"] = original
    return made


def _idefics3(config: Settings) -> Recipe:
    config.require("model_type", "llama")
    made = _llama(config.over(num_attention_heads=32))
    made.renames = {r"^model\.text_model\.": "model."}
    return made


def _phi3(config: Settings) -> Recipe:
    if rope_of(config).get("long_factor"):
        config = config.over(original_max_position_embeddings=4096)
    made = decoder("phi3", config.over(rms_norm_eps=1e-5))
    context = made.keys["context_length"]
    made.keys["attention.sliding_window"] = config.count("sliding_window", context)
    return made


def _gemma3(config: Settings) -> Recipe:
    # Published configs leave out what equals the defaults of transformers.
    config = config.over(
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131072,
        rope_theta=1e6,
        tie_word_embeddings=True,
    )
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("attn_logit_softcapping")
    config.require("use_bidirectional_attention", False)
    ropes = config.inner("rope_parameters")
    full, windowed = ropes.inner(FULL), ropes.inner(SLIDING)
    windowed.require("rope_type", "default")
    made = decoder("gemma3", config, full if full.values else None)
    layers = made.keys["block_count"]

    period = config.count("sliding_window_pattern", 6)
    kinds = config.layer_types(SLIDING, FULL)
    if kinds:
        period = [*kinds, FULL].index(FULL) + 1
    is_periodic = all((kind == FULL) == (n % period == 0) for n, kind in enumerate(kinds, 1))
    pattern = period if is_periodic else [kind == SLIDING for kind in kinds]
    near_base = windowed.number("rope_theta", config.number("rope_local_base_freq", 1e4))
    made.keys |= {
        "attention.sliding_window": config.count("sliding_window", 4096),
        "attention.sliding_window_pattern": pattern,
        "rope.freq_base_swa": near_base,
    }
    if config.get("final_logit_softcapping"):
        made.keys["final_logit_softcapping"] = config.number("final_logit_softcapping")

    # llama.cpp reads no key for the scale of scores, so any but its own goes into Q's gain.
    width, heads = made.keys["embedding_length"], made.keys["attention.head_count"]
    assumed = width / heads if layers == 62 else made.head
    gain = math.sqrt(assumed / config.number("query_pre_attn_scalar", 256))
    made.edits = {
        "attn_q_norm.weight": lambda norm: plus_one(norm).map(lambda weight: weight * gain),
        "norm.weight": plus_one,
    }
    return made


def _gemma3_text(config: Settings) -> Recipe:
    if not config.get("use_bidirectional_attention"):
        return _gemma3(config)
    made = _gemma3(config.replace(use_bidirectional_attention=False, is_causal=None))
    made.architecture, made.named_like = "gemma-embedding", ("gemma3",)
    made.keys["attention.causal"] = False
    made.renames = {r"^(?=embed_tokens|layers|norm)": "model."}
    return made


def _hunyuan(config: Settings) -> Recipe:
    config, rope = config.over(rms_norm_eps=1e-5), rope_of(config)
    if not rope.get("alpha"):
        return decoder("hunyuan-dense", config)
    # Its "dynamic" scaling is a fixed change of the base.
    made = decoder("hunyuan-dense", config, rope.replace(rope_type="default"))
    made.keys["rope.freq_base"] *= rope.number("alpha") ** (made.head / max(made.head - 2, 1))
    return made


def _muse_glimmer(config: Settings) -> Recipe:
    config = config.over(head_dim=128, rms_norm_eps=1e-5, sliding_window=2048)
    made, layers = decoder("muse-glimmer", config), config.layers()
    add_windows(made, config, [(layers[-1] - layer) % 4 != 0 for layer in layers])
    # RoPE must be where the windows are.
    turned = config.get("layer_rope_theta") or [(layers[-1] - layer) % 4 for layer in layers]
    windowed = made.keys.get("attention.sliding_window_pattern", [False for _ in layers])
    if not isinstance(turned, list) or [bool(base) for base in turned] != windowed:
        raise config.refuse("layer_rope_theta")
    made.keys |= {
        "post_norm_epsilon": config.number("post_norm_eps", 1e-8),
        "logit_scale": config.number("output_multiplier", 26**-0.5),
        "final_logit_softcapping": config.number("final_logit_softcapping", 20),
    }
    for part, gain in ("q", config.number("qk_scale_factor", 3.87)), ("k", 1):
        gains = np.full(made.head, gain, np.float32)
        made.computed |= {f"blk.{layer}.attn_{part}_norm.weight": gains for layer in layers}
    made.named_like = ("gemma3",)
    made.edits = {"output_norm.weight": lambda gain: gain, "norm.weight": plus_one}
    pair_neighbours(made)
    return made


def _text_model(family: Family) -> Family:
    """For a model that also sees. Its config may keep the text model's settings apart."""

    def of_whole(config: Settings) -> Recipe:
        text = config.inner("text_config") if config.get("text_config") else config
        # Either level may tie the head. A checkpoint that has its own keeps it all the same.
        tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
        text = text.over(image_token_id=config.get("image_token_id"))
        return family(text.replace(tie_word_embeddings=tied or None))

    return of_whole


FAMILIES: dict[str, Family] = {
    "llama": _llama,
    "mistral": _mistral,
    "ministral": _mistral,
    "ministral3": _mistral3,
    "mistral3": _text_model(_mistral3),
    "idefics3": _text_model(_idefics3),
    "smolvlm": _text_model(_idefics3),
    "phi3": _phi3,
    "gemma3_text": _gemma3_text,
    "gemma3": _text_model(_gemma3),
    "gemma4_text": gemma4,
    "gemma4": _text_model(gemma4),
    "gemma4_unified": _text_model(gemma4_unified),
    "qwen2": qwen.qwen2,
    "qwen2_moe": qwen.qwen2_moe,
    "qwen2_vl": _text_model(qwen.qwen2_vl),
    "qwen2_5_vl": _text_model(qwen.qwen2_vl),
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_vl": _text_model(qwen.qwen3_vl),
    "qwen3_vl_moe": _text_model(qwen.qwen3_vl_moe),
    "qwen3_next": qwen.qwen3_next,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_5": _text_model(qwen.qwen3_5),
    "qwen3_5_moe_text": qwen.qwen3_5_moe,
    "qwen3_5_moe": _text_model(qwen.qwen3_5_moe),
    "qwen4_exp_text": qwen4.experimental,
    "qwen4_exp": _text_model(qwen4.experimental),
    "qwen4_moe_text": qwen4.with_experts,
    "qwen4_moe": _text_model(qwen4.with_experts),
    "qwen4_text": qwen4.dense,
    "qwen4": _text_model(qwen4.dense),
    "inkling2_text": inkling.inkling2,
    "inkling2": _text_model(inkling.inkling2),
    "inkling2_loop_text": inkling.looped,
    "inkling2_loop": _text_model(inkling.looped),
    "llama4_text": llama4,
    "llama4": _text_model(llama4),
    "gemma3n_text": gemma3n,
    "gemma3n": _text_model(gemma3n),
    "lfm2": lfm.lfm2,
    "lfm2_moe": lfm.lfm2_moe,
    "lfm3": lfm.lfm3,
    "hunyuan_v1_dense": _hunyuan,
    "muse_glimmer": _text_model(_muse_glimmer),
    "glm4_moe": routed.glm4_moe,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "deepseek_v2": deepseek.deepseek_v2,
    "deepseek_v3": deepseek.deepseek_v3,
    "nemotron_h": mamba.nemotron_h,
    "granitemoehybrid": mamba.granite_hybrid,
    "minimax_m2": routed.minimax_m2,
    "afmoe": routed.afmoe,
    "laguna": routed.laguna,
    **ENCODERS,
}
