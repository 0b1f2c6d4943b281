"""What each family's `config.json` means in GGUF. What would change the mathematics and has no
counterpart there is refused."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuca.errors import ModelFileError
from cuca.sources.checkpoint.reader import read_json
from cuca.sources.files import Files

Rows = NDArray[np.float32]


@dataclass(frozen=True)
class Settings:
    """An object of `config.json`. `null` counts as absent."""

    label: str
    values: dict[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def refuse(self, name: str) -> ModelFileError:
        if self.get(name) is None:
            return ModelFileError(f"{self.label} lacks `{name}`")
        return ModelFileError(f"{self.label}: `{name}` = {self.get(name)!r:.80} is not supported")

    def count(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        if type(value) is not int or not 0 < value < 2**31:
            raise self.refuse(name)
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise self.refuse(name)
        return float(value)

    def require(self, name: str, *allowed: object) -> None:
        if self.get(name) not in (None, *allowed):
            raise self.refuse(name)

    def inner(self, name: str) -> Settings:
        if not isinstance(values := self.get(name, {}), dict):
            raise self.refuse(name)
        return Settings(self.label, values)

    def over(self, **defaults: Any) -> Settings:
        return Settings(self.label, self.values | {k: self.get(k, v) for k, v in defaults.items()})


@dataclass
class Recipe:
    architecture: str
    keys: dict[str, Any]  # under `<architecture>.`
    tied: bool  # whether the embedding table is the head
    head: int  # columns
    computed: dict[str, Rows] = field(default_factory=dict)  # tensors that GGUF adds
    # Changes to the tensors whose GGUF names end so, applied to the rows of whole heads.
    edits: dict[str, Callable[[Rows], Rows]] = field(default_factory=dict)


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
    return FAMILIES[kind](config)


def _base(architecture: str, config: Settings, rope: Settings | None = None) -> Recipe:
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head = config.count("head_dim", width // heads)
    if head % 2 or head > 2**16:
        raise ModelFileError(f"{config.label} means heads of {head} columns, which cannot be")
    keys = {
        "block_count": config.count("num_hidden_layers"),
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": width,
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.count("num_key_value_heads", heads),
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
    }
    if architecture != "gemma3":
        config.require("hidden_act", "silu", "swish")
    made = Recipe(architecture, keys, bool(config.get("tie_word_embeddings")), head)
    # transformers 5 moved the base and the scaling into `rope_parameters`.
    rope = rope or config.inner("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    shared = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    _add_rope(made, rope.over(**{name: config.get(name) for name in shared}))
    return made


def _add_rope(made: Recipe, rope: Settings) -> None:
    if made.architecture != "phi3":
        rope.require("partial_rotary_factor", 1)
    base = rope.number("rope_theta", 1e4)
    columns = int(made.head * min(1, rope.number("partial_rotary_factor", 1)))
    context = made.keys["context_length"]
    original = rope.count("original_max_position_embeddings", context)
    made.keys |= {"rope.freq_base": base, "rope.dimension_count": columns}
    name = "rope_type" if rope.get("rope_type") else "type"
    kind = rope.get(name, "default")
    if kind in ("linear", "yarn"):
        made.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    if kind == "yarn":
        for unsupported in ("attention_factor", "mscale", "mscale_all_dim"):
            rope.require(unsupported)
        rope.require("truncate", True)
        stretched = min(int(original * rope.number("factor")), 2**31 - 1)
        made.keys |= {
            "context_length": max(context, stretched),
            "rope.scaling.original_context_length": original,
            "rope.scaling.yarn_beta_fast": rope.number("beta_fast", 32),
            "rope.scaling.yarn_beta_slow": rope.number("beta_slow", 1),
        }
    elif kind == "llama3" and made.architecture == "llama":
        # Pairs that turn seldom in the original context slow down fully, and fast ones not at all.
        turns = original / (2 * math.pi) * base ** (-np.arange(0, columns, 2) / columns)
        low, high = rope.number("low_freq_factor", 1), rope.number("high_freq_factor", 4)
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        divisors = 1 / (kept + (1 - kept) / rope.number("factor"))
        made.computed["rope_freqs.weight"] = divisors.astype(np.float32)
    elif kind in ("longrope", "su") and made.architecture == "phi3":
        stretch = max(1, rope.number("factor", context / original))
        gain = math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
        made.keys["rope.scaling.attn_factor"] = rope.number("attention_factor", gain)
        for length in ("long", "short"):
            key = f"{length}_factor"
            if not isinstance(factors := rope.get(key), list) or len(factors) != columns // 2:
                raise rope.refuse(key)
            checked = [Settings(rope.label, {key: factor}).number(key) for factor in factors]
            made.computed[f"rope_factors_{length}.weight"] = np.array(checked, np.float32)
    elif kind not in ("default", "linear"):
        raise rope.refuse(name)
    if made.architecture == "phi3":
        made.keys["rope.scaling.original_context_length"] = original


def _llama(config: Settings) -> Recipe:
    made = _base("llama", config)
    # GGUF's llama has no window, so the context ends where Mistral's would begin to matter.
    context = made.keys["context_length"]
    made.keys["context_length"] = min(context, config.count("sliding_window", context))

    def interleave(rows: Rows) -> Rows:
        """The checkpoint pairs the two halves of a head for RoPE; GGUF pairs neighbours."""
        columns = rows.shape[1] if len(rows) > 1 else 1
        return rows.reshape(-1, 2, made.head // 2, columns).swapaxes(1, 2).reshape(rows.shape)

    names = ("attn_q.weight", "attn_k.weight", "attn_q.bias", "attn_k.bias")
    made.edits = dict.fromkeys(names, interleave)
    return made


def _qwen(architecture: str, config: Settings) -> Recipe:
    config.require("use_sliding_window", False)
    return _base(architecture, config.over(head_dim=128) if architecture == "qwen3" else config)


def _phi3(config: Settings) -> Recipe:
    made = _base("phi3", config.over(rms_norm_eps=1e-5))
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
    full, windowed = ropes.inner("full_attention"), ropes.inner("sliding_attention")
    windowed.require("rope_type", "default")
    made = _base("gemma3", config, full if full.values else None)
    layers = made.keys["block_count"]

    period = config.count("sliding_window_pattern", 6)
    if kinds := config.get("layer_types"):
        if not isinstance(kinds, list) or len(kinds) != layers:
            raise config.refuse("layer_types")
        period = [*kinds, "full_attention"].index("full_attention") + 1
        if any((kind == "full_attention") != (n % period == 0) for n, kind in enumerate(kinds, 1)):
            raise config.refuse("layer_types")
    near_base = windowed.number("rope_theta", config.number("rope_local_base_freq", 1e4))
    made.keys |= {
        "attention.sliding_window": config.count("sliding_window", 4096),
        "attention.sliding_window_pattern": period,
        "rope.freq_base_swa": near_base,
    }
    if config.get("final_logit_softcapping"):
        made.keys["final_logit_softcapping"] = config.number("final_logit_softcapping")

    # GGUF has no key for the scale of scores, so any but the assumed one goes into Q's gain.
    width, heads = made.keys["embedding_length"], made.keys["attention.head_count"]
    assumed = width / heads if layers == 62 else made.head
    gain = math.sqrt(assumed / config.number("query_pre_attn_scalar", 256))
    made.edits = {"attn_q_norm.weight": lambda w: (w + 1) * gain, "norm.weight": lambda w: w + 1}
    return made


FAMILIES: dict[str, Callable[[Settings], Recipe]] = {
    "llama": _llama,
    "mistral": _llama,
    "qwen2": lambda config: _qwen("qwen2", config),
    "qwen3": lambda config: _qwen("qwen3", config),
    "phi3": _phi3,
    "gemma3_text": _gemma3,
    "gemma3": lambda config: _gemma3(config.inner("text_config")),
}
