"""The recipes of BERT and its relatives."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cuca.models.pooling import ACTIVATIONS
from cuca.sources.checkpoint.recipe import FULL, SLIDING, Recipe, rope_of
from cuca.sources.checkpoint.settings import Settings

_LAYER = r"(?:encoder\.)?layers?\.([0-9]+)\."
_EMBEDDINGS = {
    r"embeddings\.(?:word|tok)_embeddings": "token_embd",
    r"embeddings\.position_embeddings": "position_embd",
    r"embeddings\.token_type_embeddings": "token_types",
    r"embeddings\.(?:LayerNorm|norm)|emb_ln": "token_embd_norm",
}
_CLASSIFIER = {
    r"(?:pooler|classifier|head)\.dense": "cls",
    r"head\.norm": "cls.norm",
    r"classifier(?:\.out_proj)?": "cls.output",
}
# What only pretraining uses.
_LEFT_OUT = {r"(?:pooler|cls|lm_head|head)(?:\..*)?|decoder": ""}


def _encoder(architecture: str, config: Settings, layer_names: dict[str, str]) -> Recipe:
    """`layer_names` are patterns for what follows a layer's number, with their GGUF names."""
    config.require("is_decoder", False)
    keys = {
        "block_count": len(config.layers()),
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": config.count("hidden_size"),
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": config.count("num_attention_heads"),
        "attention.layer_norm_epsilon": config.number("layer_norm_eps", 1e-12),
        "attention.causal": False,
    }
    ranks = "ForSequenceClassification" in str(config.get("architectures"))
    if ranks:
        keys["pooling_type"] = 4
    made = Recipe(architecture, keys, tied=True, head=1)
    made.renames = {r"^(bert|roberta|nomic_bert|model)\.": "", r"\.gamma$": ".weight"}
    made.renames[r"\.beta$"] = ".bias"
    made.names = {_LAYER + old: rf"blk.\1.{new}" for old, new in layer_names.items()}
    made.names |= _EMBEDDINGS | (_CLASSIFIER if ranks else {}) | _LEFT_OUT
    return made


def _activation(config: Settings, name: str) -> str:
    config.require(name, *ACTIVATIONS)
    return str(config.get(name, "gelu"))


def bert(config: Settings) -> Recipe:
    config.require("position_embedding_type", "absolute")
    names = {
        r"attention\.self\.query": "attn_q",
        r"attention\.self\.key": "attn_k",
        r"attention\.self\.value": "attn_v",
        r"attention\.output\.dense": "attn_output",
        r"attention\.output\.LayerNorm": "attn_output_norm",
        r"intermediate\.dense": "ffn_up",
        r"output\.dense": "ffn_down",
        r"output\.LayerNorm": "layer_output_norm",
    }
    made = _encoder("bert", config, names)
    made.keys["hidden_activation"] = _activation(config, "hidden_act")
    return made


def roberta(config: Settings) -> Recipe:
    """Its positions start after the padding token's id."""
    made, first = bert(config), config.count("pad_token_id", 1, least=0) + 1
    if made.keys["context_length"] <= first:
        raise config.refuse("pad_token_id")
    made.keys["context_length"] -= first
    made.edits["position_embd.weight"] = lambda table: table.take(np.arange(first, table.height))
    return made


def nomic_bert(config: Settings) -> Recipe:
    """Published configs have GPT-2's names for the sizes."""
    for name in "prenorm", "causal", "rotary_emb_interleaved", "use_rms_norm", "parallel_block":
        config.require(name, False)
    config.require("moe_every_n_layers", 0)
    config.require("rotary_emb_fraction", 1)
    config.require("rotary_emb_scale_base")
    config.require("activation_function", "swiglu")
    config.require("hidden_act", "silu")
    rope = rope_of(config)
    rope.require("rope_type", "default", "dynamic")  # which differ only past the trained length
    config = config.over(
        hidden_size=config.get("n_embd"),
        intermediate_size=config.get("n_inner"),
        num_attention_heads=config.get("n_head"),
        num_hidden_layers=config.get("n_layer"),
        layer_norm_eps=config.get("layer_norm_epsilon"),
        max_position_embeddings=config.get("max_trained_positions", 2048),
    )
    names = {
        r"attn\.Wqkv": "attn_qkv",
        r"attn\.out_proj": "attn_output",
        "norm1": "attn_output_norm",
        r"mlp\.fc11": "ffn_up",
        r"mlp\.fc12": "ffn_gate",
        r"mlp\.fc2": "ffn_down",
        "norm2": "layer_output_norm",
    }
    made = _encoder("nomic-bert", config, names)
    made.keys["rope.freq_base"] = rope.number("rope_theta", config.number("rotary_emb_base", 1e3))
    return made


def modern_bert(config: Settings) -> Recipe:
    names = {
        "attn_norm": "attn_norm",
        r"attn\.Wqkv": "attn_qkv",
        r"attn\.Wo": "attn_output",
        "mlp_norm": "ffn_norm",
        r"mlp\.Wi": "ffn_up",
        r"mlp\.Wo": "ffn_down",
    }
    epsilon = config.number("norm_eps", 1e-5)
    made = _encoder("modern-bert", config.replace(layer_norm_eps=epsilon), names)
    made.names["final_norm"] = "output_norm"

    def base(kind: str, name: str, default: float) -> float:
        rope = config.inner("rope_parameters").inner(kind)
        rope.require("rope_type", "default")
        return rope.number("rope_theta", config.number(name, default))

    config.require("classifier_pooling", "cls", "mean")
    windowed = [kind == SLIDING for kind in config.layer_types(SLIDING, FULL)]
    period = config.count("global_attn_every_n_layers", 3)
    made.keys |= {
        "rope.freq_base": base(FULL, "global_rope_theta", 16e4),
        "rope.freq_base_swa": base(SLIDING, "local_rope_theta", 1e4),
        "attention.sliding_window": config.count("local_attention", 128),
        "attention.sliding_window_pattern": windowed or period,
        "hidden_activation": _activation(config, "hidden_activation"),
        "classifier.activation": _activation(config, "classifier_activation"),
        "classifier.pooling_type": 1 if config.get("classifier_pooling") == "mean" else 2,
    }
    return made


ENCODERS: dict[str, Callable[[Settings], Recipe]] = {
    "bert": bert,
    "roberta": roberta,
    "xlm-roberta": roberta,
    "nomic_bert": nomic_bert,
    "modernbert": modern_bert,
}
