"""The recipe of Gemma 3n's text model."""

from __future__ import annotations

import math
import re
from statistics import NormalDist

from cuca.sources.checkpoint.lazy import Lazy
from cuca.sources.checkpoint.recipe import FULL, SLIDING, Recipe, add_windows, decoder
from cuca.sources.checkpoint.settings import Settings

_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}
_PROJECTION = re.compile(r"(model\.altup_\w*projections)\.([0-9]{1,6})\.weight")
_OTHER_SENSES = ("model.audio_tower.", "model.embed_audio.", "model.embed_vision.")


def gemma3n(config: Settings) -> Recipe:
    config, layers = config.over(**_DEFAULTS), config.layers()
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("use_bidirectional_attention", False)
    listed = isinstance(config.get("intermediate_size"), list)
    widths = config.counts("intermediate_size", len(layers)) if listed else []
    full, windowed = (config.inner("rope_parameters").inner(kind) for kind in (FULL, SLIDING))
    windowed.require("rope_type", "default")
    first = config.replace(intermediate_size=widths[0]) if widths else config
    made = decoder("gemma3n", first, full if full.values else None)
    add_windows(made, config, [(layer + 1) % 5 != 0 for layer in layers])
    near_base = windowed.number("rope_theta", config.number("rope_local_base_freq", 1e4))
    made.keys |= {
        "feed_forward_length": widths or made.keys["feed_forward_length"],
        "rope.freq_base_swa": near_base,
        "final_logit_softcapping": config.number("final_logit_softcapping", 30),
        "attention.shared_kv_layers": config.count("num_kv_shared_layers", 15, least=0),
        "embedding_length_per_layer_input": config.count("hidden_size_per_layer_input", 256),
        "altup.num_inputs": config.count("altup_num_inputs", 4),
        "altup.active_idx": config.count("altup_active_idx", 0, least=0),
        "activation_sparsity_scale": _cuts(config),
    }
    if config.values.get("final_logit_softcapping", True) is None:
        made.keys["final_logit_softcapping"] = 0.0
    scale = r"\g<0>.weight" if config.get("altup_correct_scale", True) else ""
    made.renames, made.arrange = {r".*\.correct_output_scale$": scale}, _arranged
    return made


def _cuts(config: Settings) -> list[float]:
    """For each layer, the standard deviations below which its share of the gates lies."""
    layers, name = config.layers(), "activation_sparsity_pattern"
    shares = config.get(name, [0.95 * (layer < 10 < len(layers)) for layer in layers])
    whole = isinstance(shares, list) and len(shares) == len(layers)
    if not whole or not all(type(share) in (int, float) and 0 <= share < 1 for share in shares):
        raise config.refuse(name)
    return [NormalDist().inv_cdf(share) if share else -math.inf for share in shares]


def _arranged(stored: dict[str, Lazy]) -> dict[str, Lazy]:
    named = ((name.replace("language_model.", ""), tensor) for name, tensor in stored.items())
    tensors = {name: tensor for name, tensor in named if not name.startswith(_OTHER_SENSES)}
    found = sorted(filter(None, map(_PROJECTION.fullmatch, tensors)), key=lambda it: int(it[2]))
    for stack in {match[1] for match in found}:
        matrices = [tensors.pop(match[0]) for match in found if match[1] == stack]
        tensors[f"{stack}.weight"] = Lazy.join(matrices)
    table, own = (tensors.get(f"model.embed_tokens{end}.weight") for end in ("", "_per_layer"))
    if table and own and table.height > own.height:  # the tokens of images and sound take row 0
        first = Lazy(
            (table.height - own.height, own.shape[-1]), lambda _, n: own.rows(0, 1).repeat(n, 0)
        )
        tensors["model.embed_tokens_per_layer.weight"] = Lazy.join([own, first])
    return tensors
