"""How a checkpoint becomes GGUF, and the parts of that which families share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cuca.errors import ModelFileError
from cuca.models.rotary import longrope_magnitude
from cuca.sources.checkpoint.lazy import Lazy, Rows
from cuca.sources.checkpoint.settings import Settings

SLIDING, FULL, CONV = "sliding_attention", "full_attention", "conv"
LAYER = r"model\.layers\.([0-9]+)\."  # how the names of a layer's tensors start
RECURRENT = "attention.recurrent_layers"
Edit = Callable[[Lazy], Lazy]
# The families whose reference honours `partial_rotary_factor`.
_PARTIAL_ROPE = ("phi3", "qwen35", "qwen3next", "qwen4exp", "glm4moe", "minimax-m2", "laguna")


@dataclass
class Recipe:
    architecture: str
    keys: dict[str, Any]  # under `<architecture>.`
    tied: bool  # whether the embedding table is the head
    head: int  # columns
    computed: dict[str, Rows] = field(default_factory=dict)  # tensors that GGUF adds
    # The ends of the names of vectors of whole numbers, and the keys that they become.
    integers: dict[str, str] = field(default_factory=dict)
    # Joins or rearranges the checkpoint's tensors, before all else. It may raise a `ValueError`.
    arrange: Callable[[dict[str, Lazy]], dict[str, Lazy]] = lambda tensors: tensors
    # Patterns in the checkpoint's names. A tensor whose name becomes empty is left out.
    renames: dict[str, str] = field(default_factory=dict)
    # Whole patterns for the renamed tensors, without `.weight` or `.bias`, and their GGUF names.
    names: dict[str, str] = field(default_factory=dict)
    added_files: dict[str, str] = field(default_factory=dict)  # of one linear layer, with its name
    named_like: tuple[str, ...] = ()  # architectures, for names that the `gguf` package lacks
    # The parts that take the place of a layer's tensor, by their GGUF names.
    splits: dict[str, dict[str, Edit]] = field(default_factory=dict)
    # Changes to the tensors whose GGUF names end so. The first that matches applies, and a
    # `ValueError` from it says what is wrong with the tensor.
    edits: dict[str, Edit] = field(default_factory=dict)


def decoder(architecture: str, config: Settings, rope: Settings | None = None) -> Recipe:
    """The sizes and the RoPE that every family has."""
    config.require("is_causal", True)
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head = config.count("head_dim", width // heads)
    if head % 2 or head > 2**16:
        raise ModelFileError(f"{config.label} means heads of {head} columns, which cannot be")
    keys = {
        "block_count": len(config.layers()),
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": width,
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": config.count("num_key_value_heads", heads),
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
    }
    if not architecture.startswith("gemma3"):
        config.require("hidden_act", "silu", "swish")
        config.require("hidden_activation", "silu", "swish")
    made = Recipe(architecture, keys, bool(config.get("tie_word_embeddings")), head)
    rope = rope or rope_of(config)
    rope = rope.over(**{name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")})
    # The original context is the one setting that counts more outside them.
    name = "original_max_position_embeddings"
    _add_rope(made, rope, config.count(name, rope.count(name, made.keys["context_length"])))
    return made


def rope_of(config: Settings) -> Settings:
    """transformers 5 moved the base and the scaling into `rope_parameters`."""
    return config.inner("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def add_windows(made: Recipe, config: Settings, usual: Sequence[bool]) -> None:
    """`usual` tells the layers that have a window, unless `layer_types` does."""
    kinds = config.layer_types(SLIDING, FULL, CONV)
    if any(windowed := [kind == SLIDING for kind in kinds] or list(usual)):
        made.keys["attention.sliding_window"] = config.count("sliding_window", 4096)
        made.keys["attention.sliding_window_pattern"] = windowed


def add_experts(made: Recipe, config: Settings, renormalise: object) -> None:
    made.keys |= {
        "expert_count": config.count("num_experts", config.get("num_local_experts")),
        "expert_used_count": config.count("num_experts_per_tok"),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_weights_norm": bool(renormalise),
    }


def add_sigmoid_routing(made: Recipe, scale: float) -> None:
    made.keys |= {"expert_gating_func": 2, "expert_weights_scale": scale}


def pair_neighbours(made: Recipe) -> None:
    """The checkpoint pairs the two halves of a head for RoPE; GGUF's Llama pairs neighbours."""

    def interleave(rows: Rows) -> Rows:  # conversion reads whole heads
        columns = rows.shape[1] if len(rows) > 1 else 1
        return rows.reshape(-1, 2, made.head // 2, columns).swapaxes(1, 2).reshape(rows.shape)

    def edit(tensor: Lazy) -> Lazy:
        if tensor.shape[0] % made.head or len(tensor.shape) > 2:
            raise ValueError(f"is not made of heads of {made.head}")
        return tensor.map(interleave)

    made.edits |= {f"attn_{part}.{end}": edit for part in "qk" for end in ("weight", "bias")}


def plus_one(gain: Lazy) -> Lazy:
    """For norms that multiply by `1 + weight`."""
    return gain.map(lambda weight: weight + 1)


def taps(kernel: Lazy) -> Lazy:
    """A convolution by column: from [columns, 1, taps] to [columns, taps]."""
    return Lazy((kernel.height, kernel.shape[-1]), kernel.rows)


def _add_rope(made: Recipe, rope: Settings, original: int) -> None:
    is_phi = made.architecture == "phi3"
    if not made.architecture.startswith(_PARTIAL_ROPE):
        rope.require("partial_rotary_factor", 1)
    base = rope.number("rope_theta", 1e4)
    columns = int(made.head * min(1, rope.number("partial_rotary_factor", 1)))
    made.keys |= {"rope.freq_base": base, "rope.dimension_count": columns}
    name = "rope_type" if rope.get("rope_type") else "type"
    kind = rope.get(name, "default")
    if is_phi:
        made.keys["rope.scaling.original_context_length"] = original
    if is_phi and kind in ("longrope", "su", "yarn"):  # Phi has had three names for it
        _add_longrope(made, rope, original)
    elif kind == "linear":
        made.keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    elif kind == "yarn":
        _add_yarn(made, rope, original)
    elif kind == "llama3" and made.architecture in ("llama", "llama4"):
        # Pairs that turn seldom in the original context slow down fully, and fast ones not at all.
        turns = original / (2 * math.pi) * base ** (-np.arange(0, columns, 2) / columns)
        low, high = rope.number("low_freq_factor", 1), rope.number("high_freq_factor", 4)
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        divisors = 1 / (kept + (1 - kept) / rope.number("factor"))
        made.computed["rope_freqs.weight"] = divisors.astype(np.float32)
    elif kind not in ("default", "mrope"):
        raise rope.refuse(name)


def _add_yarn(made: Recipe, rope: Settings, original: int) -> None:
    context = made.keys["context_length"]
    factor = rope.number("factor", context / original)
    made.keys |= {
        "context_length": max(context, min(int(original * factor), 2**31 - 1)),
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
        "rope.scaling.yarn_beta_fast": rope.number("beta_fast", 32),
        "rope.scaling.yarn_beta_slow": rope.number("beta_slow", 1),
    }
    if not rope.values.get("truncate", True):
        made.keys["rope.scaling.yarn_truncate"] = False
    growth = 0.1 * math.log(max(factor, 1))
    magnitude = usual = 1 + growth
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        over, under = (1 + growth * rope.number(name) for name in ("mscale", "mscale_all_dim"))
        magnitude = over / under
    if (magnitude := rope.number("attention_factor", magnitude)) != usual:
        made.keys["rope.scaling.attn_factor"] = magnitude / usual


def _add_longrope(made: Recipe, rope: Settings, original: int) -> None:
    stretch = rope.number("factor", made.keys["context_length"] / original)
    gain = longrope_magnitude(stretch, original)
    made.keys["rope.scaling.attn_factor"] = rope.number("attention_factor", gain)
    for length in ("long", "short"):
        key = f"{length}_factor"
        factors = rope.get(key)
        if not isinstance(factors, list) or len(factors) != made.keys["rope.dimension_count"] // 2:
            raise rope.refuse(key)
        checked = [Settings(rope.label, {key: factor}).number(key) for factor in factors]
        made.computed[f"rope_factors_{length}.weight"] = np.array(checked, np.float32)
