"""The keys of files from Ollama and from older converters, as llama.cpp's writes them today."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# From Ollama's name to llama.cpp's, both under `<architecture>.`.
_KEYS = {
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "rope.scale_linear": "rope.scaling.factor",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# The prefixes of what Ollama keeps in a model's own file: encoders, projectors and an MTP block.
OTHER_MODELS = ("a.", "v.", "mm.", "mtp.")
_SHARED = "attention.shared_kv_layers"
_EPSILON = "attention.layer_norm_rms_epsilon"


def keys_of(metadata: Mapping[str, Any], architecture: str) -> dict[str, Any]:
    """The keys under `<architecture>.`, without that prefix, and those that their writer meant."""
    prefix = f"{architecture}."
    own = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    renamed = {new: own[old] for old, new in _KEYS.items() if old in own}
    shared = own.get(_SHARED)
    if isinstance(shared, float) and shared.is_integer():  # as in Gemma 3n's first files
        own[_SHARED] = int(shared)
    if architecture == "glm4moelite":  # where these describe the cache, and not what is expanded
        own = {key: value for key, value in own.items() if not key.endswith("_length_mla")}
    return _left_out(architecture, own) | renamed | own


def _left_out(architecture: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    """What the published models' configs say, where a converter is known to have dropped it."""
    if architecture == "gemma3":
        marks = {"rope.global.freq_base", "rope.local.freq_base", "vision.block_count"}
        from_ollama = _EPSILON not in keys or not marks.isdisjoint(keys)
        # All but the small models, which have a shorter context, stretch their full layers 8 times.
        stretched = from_ollama and keys.get("context_length") == 131072
        return {_EPSILON: 1e-6, "rope.freq_base": 1e6, "rope.scaling.factor": 8 if stretched else 1}
    if architecture == "gpt-oss":
        yarn = keys.get("rope.scaling.factor"), keys.get("rope.scaling.original_context_length")
        if yarn == (32, 4096):
            return {"rope.scaling.type": "yarn", "rope.scaling.yarn_truncate": False}
    if architecture.startswith("nemotron_h") and "attention.layer_norm_epsilon" in keys:
        return {_EPSILON: keys["attention.layer_norm_epsilon"]}
    if architecture == "qwen2moe":
        width, used = keys.get("feed_forward_length"), keys.get("expert_used_count")
        if isinstance(width, int) and isinstance(used, int) and used:
            return {"expert_feed_forward_length": width // used}
    return {}
