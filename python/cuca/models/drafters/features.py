"""EAGLE-3 and DFlash, which read features: the inputs of several of the model's layers.

The model's own graph fuses those into one row a token, and the drafter is sent only that.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from cuca.errors import ConfigError, ModelFileError
from cuca.graph import Builder, Graph, Layer, Source, Value
from cuca.graph.bundle import OF_DRAFTER
from cuca.graph.formula import parts
from cuca.graph.ops import Activation, Cache, Constant, Gather, Given, Normalize, Rope
from cuca.models.blocks import attention, gated_ffn, window
from cuca.models.drafters.base import Borrowing, Drafter, fed
from cuca.models.rotary import rope

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu"}
_NEVER = -1e30  # the logit of a token that a drafter's smaller vocabulary lacks


def eagle3(model: Builder, logits: Value, file: Source) -> Drafter:
    """One Llama layer, which reads a token beside the hidden state before that token."""
    m, features = _open(model, logits, file)
    if len(m.layers) != 1:
        raise m.invalid("block_count", len(m.layers))
    if m.key("norm_before_fc", False):
        features = model.norm(_gain(m, features), features, epsilon=m.epsilon)
    fused, (layer,) = _fuse(model, m, features), m.layers
    x = fed(m, "hidden", fused)
    normed = layer.norm("attn_norm_2", x)
    both = layer.compute("both", *parts(layer.norm("attn_norm", m.embed())), *parts(normed))
    x = normed if m.key("norm_before_residual", False) else x
    x += attention(layer, both, rope(m, "adjacent"))
    x += gated_ffn(layer, layer.norm("ffn_norm", x))
    guesses = _over_vocabulary(m, _head(m, x), logits.width)
    return Drafter(m, {"logits": guesses, "hidden": x}, {"hidden": fused}, shifted=True)


def dflash(model: Builder, logits: Value, file: Source) -> Drafter:
    """Qwen 3 layers that fill in a block of mask tokens at once.

    The text before the block comes as given embeddings, from which every layer makes its K/V.
    """
    m, features = _open(model, logits, file)
    fused = _fuse(model, m, features)
    context = model.norm(_gain(m, fused), fused, epsilon=m.epsilon)
    size, mask = m.integer("block_size", 16), m.metadata.get("tokenizer.ggml.mask_token_id")
    if size < 2:
        raise m.invalid("block_size", size)
    if not isinstance(mask, int) or not 0 <= mask < logits.width:
        raise ModelFileError(f"the drafter's `tokenizer.ggml.mask_token_id` cannot be {mask!r}")
    x, rotation = m.embed() * (m.number("embedding_scale", 0.0) or 1.0), rope(m, "halves")
    for layer in m.layers:
        x = _dflash_layer(layer, x, rotation)
    guesses = _head(m, x) * (m.number("logit_scale", 0.0) or 1.0)
    guesses = guesses.softcap(m.number("final_logit_softcapping", 0.0))
    outputs = {"logits": _over_vocabulary(m, guesses, logits.width)}
    return Drafter(m, outputs, {"hidden": context}, block=(mask, size))


def _dflash_layer(layer: Layer, x: Value, rotation: Rope) -> Value:
    def after(norm: str, y: Value) -> Value:
        return layer.norm(norm, y) if layer.has(norm) else y

    if (curve := layer.key("hidden_activation", "silu")) not in _ACTIVATIONS:
        raise layer.invalid("hidden_activation", curve)
    mixed = attention(
        layer,
        layer.emit("context", Given(layer.norm("attn_norm", x)), x.width),
        rotation if layer.key("attention.rope_pattern", True) else None,
        qk_norm="head",
        window=window(layer),
        mask="causal" if layer.key("attention.causal", False) else "by_span",
    )
    x += after("post_attention_norm", mixed * (layer.number("attention.value_scale", 0.0) or 1.0))
    x += after("post_ffw_norm", gated_ffn(layer, layer.norm("ffn_norm", x), _ACTIVATIONS[curve]))
    scale = layer.optional_constant("layer_output_scale.weight", 1)
    return x * scale if scale else x


def _open(model: Builder, logits: Value, file: Source) -> tuple[Builder, Value]:
    """The drafter's file, and the features that it asks for, side by side."""
    m, graph = Builder(_with_table_and_head(file, model.source)), Graph.of(logits)
    if all(cache.window for cache in graph.uses(Cache)):  # the drafter's pages follow that one's
        raise ConfigError(f"`{m.architecture}` needs a model with a layer of full attention")
    table, wanted = m.weight("token_embd"), m.key("target_layers")
    if not (isinstance(wanted, list) and wanted and all(type(index) is int for index in wanted)):
        raise m.invalid("target_layers", wanted)
    if not all(0 <= index < len(model.layers) for index in wanted):
        raise _for_another(f"it reads the layers {wanted}, of {len(model.layers)}")
    if (table.rows, table.cols) != (logits.width, m.width):
        raise _for_another(
            f"it needs {logits.width} embeddings of {m.width}, not {table.rows} of {table.cols}"
        )
    inputs = {node.name: node.op.x for node in graph.nodes if isinstance(node.op, Normalize)}
    names = [f"blk.{index}.attn_norm" for index in wanted]
    if not all(name in inputs for name in names):
        raise ConfigError(f"`{m.architecture}` cannot read the layers of `{model.architecture}`")
    return m, model.compute("features", *(parts(inputs[name])[0] for name in names))


def _for_another(why: str) -> ModelFileError:
    return ModelFileError(f"the drafter is for another model: {why}")


def _with_table_and_head(file: Source, model: Source) -> Source:
    """The model's embedding table and head serve where the file has none."""
    own, table, head = file.tensors(), "token_embd.weight", "output.weight"
    names = {} if table in own else {table: table}
    if head not in own:
        names |= {name: name for name in model.tensors() if name.startswith("output.")}
        if table in own:
            names.setdefault(head, table)
    return Borrowing(file, model, names)


def _gain(m: Builder, x: Value) -> Constant:
    return m.constant("enc.output_norm.weight", x.width)


def _fuse(model: Builder, m: Builder, features: Value) -> Value:
    fc = m.projection("fc", m.width)
    if fc.weight.cols != features.width:
        raise _for_another(f"it reads features of {fc.weight.cols} columns, not {features.width}")
    weight = replace(fc.weight, tensor=OF_DRAFTER + fc.weight.tensor)
    return model.linear(replace(fc, weight=weight), features)


def _head(m: Builder, x: Value) -> Value:
    x = m.norm("output_norm", x)
    return m.linear("output", x) if m.has("d2t", "") else m.head(x)


def _over_vocabulary(m: Builder, guesses: Value, vocabulary: int) -> Value:
    """`d2t` has the model's id for each token of a smaller vocabulary."""
    if not m.has("d2t", ""):
        return guesses
    ids = m.constant("d2t", guesses.width)

    @cache
    def columns() -> np.ndarray:
        """For each of the model's tokens: its column among the guesses, or -1."""
        if not ((ids.values() >= 0) & (ids.values() < vocabulary)).all():
            raise _for_another(f"`d2t` has tokens outside the {vocabulary} of this one")
        found = np.full(vocabulary, -1)
        found[ids.values().astype(int)] = np.arange(ids.size)
        return found

    gather = Gather(guesses, Constant(vocabulary, lambda: np.maximum(columns(), 0)))
    lacking = Constant(vocabulary, lambda: (columns() < 0) * _NEVER)
    (spread,), (bias,) = parts(m.emit("d2t", gather, vocabulary)), parts(lacking)
    return m.compute("known", spread + bias)
