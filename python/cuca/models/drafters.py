"""Drafters trained on a model's hidden states. `rust/engine/src/speculate/mtp.rs` runs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cuca.errors import ConfigError, ModelFileError
from cuca.graph import Builder, Graph, Layer, Source, Value
from cuca.graph.ops import Attention, Cache, CacheWrite, Input, Projection, emit
from cuca.models.blocks import attention, feed_forward, kv_heads, window
from cuca.models.gemma2 import gemma_ffn
from cuca.models.gemma4 import ropes
from cuca.models.rotary import head_size, heads, rope

ASSISTANT = "gemma4-assistant"
_WITH_MTP = ("qwen35", "qwen3next")  # how the names of those architectures begin
_MODEL_TABLE = "model_embd"  # the model's embeddings, among an assistant's tensors


@dataclass(frozen=True)
class Mtp:
    """Its inputs, in the order of tracing, are `hidden` and then `shared`."""

    builder: Builder
    outputs: Mapping[str, Value]  # `logits`, `hidden` for the next guess, and any K/V writers
    hidden: Value
    shared: Sequence[Value] = ()  # the model's keys and values, where it has none of its own


def _input(m: Builder, name: str, like: Value) -> Value:
    return emit(name, Input(), like.width, len(m.layers))


def _of_both(layer: Builder | Layer, name: str, first: Value, second: Value) -> Value:
    """The product of two rows side by side: as half as wide a matrix, its rows alternate."""
    weight = layer.weight(name)
    if weight.cols != first.width + second.width:
        raise ModelFileError(
            f"the drafter is for another model: `{weight.tensor}` has {weight.cols} columns, "
            f"not {first.width + second.width}"
        )
    left, right = (
        Projection(replace(weight, cols=first.width, start=half, stride=2)) for half in (0, 1)
    )
    return layer.linear(left, first) + layer.linear(right, second)


def has_mtp_block(model: Source) -> bool:
    """Whether the file has one that `mtp_block` can run."""
    is_qwen = str(model.metadata().get("general.architecture")).startswith(_WITH_MTP)
    return is_qwen and sum(name.endswith("nextn.eh_proj.weight") for name in model.tensors()) == 1


def mtp_block(model: Builder) -> Mtp:
    """Qwen 3.5's multi-token prediction: one more attention layer, in the model's own file."""
    m = Builder(model.source)
    layer = Layer(m, len(m.layers))
    is_qwen = m.architecture.startswith(_WITH_MTP)
    if not (is_qwen and layer.has("nextn.eh_proj") and model.hidden):
        raise ConfigError(
            'drafter="mtp" needs a Qwen file with an MTP block, and this one has none'
        )
    if (blocks := m.integer("nextn_predict_layers")) != 1:
        raise ModelFileError(f"only one MTP block is supported, and the file has {blocks}")
    m.ignore("")  # the model's tensors
    own_table = layer.has("nextn.embed_tokens")
    x = m.embed(f"{layer.prefix}nextn.embed_tokens" if own_table else "token_embd")
    hidden = layer.norm("nextn.hnorm", _input(m, "hidden", model.hidden))
    x = _of_both(layer, "nextn.eh_proj", layer.norm("nextn.enorm", x), hidden)
    rotation = rope(m, "halves")
    x += attention(layer, layer.norm("attn_norm", x), rotation, qk_norm="head", gated=True)
    x += feed_forward(layer, layer.norm("post_attention_norm", x))
    own_norm, own_head = (layer.has(f"nextn.shared_head_{part}") for part in ("norm", "head"))
    x = layer.norm("nextn.shared_head_norm", x) if own_norm else m.norm("output_norm", x)
    logits = layer.linear("nextn.shared_head_head", x) if own_head else m.head(x)
    return Mtp(m, {"logits": logits, "hidden": x}, model.hidden)


class _Assistant:
    """An assistant's file, as that of a model with its own layers and the model's embeddings."""

    def __init__(self, file: Source, model: Source) -> None:
        self._file, self._model = file, model

    def metadata(self) -> Mapping[str, Any]:
        return {**self._file.metadata(), f"{ASSISTANT}.nextn_predict_layers": 0}

    def tensors(self) -> Mapping[str, tuple[str, Sequence[int]]]:
        table = self._model.tensors()["token_embd.weight"]
        return {**self._file.tensors(), f"{_MODEL_TABLE}.weight": table}

    def floats(self, name: str, *codebook: bytes) -> bytes:
        return self._file.floats(name, *codebook)

    def raw(self, name: str) -> tuple[Source, str]:
        is_table = name == f"{_MODEL_TABLE}.weight"
        return (self._model, "token_embd.weight") if is_table else (self._file, name)


def assistant(model: Builder, logits: Value, file: Source) -> Mtp:
    """Gemma 4's: layers with queries alone, which read the last K/V of each kind in the model."""
    if model.architecture != "gemma4" or not model.hidden:
        raise ConfigError(f"a `{ASSISTANT}` drafts for `gemma4`, not for `{model.architecture}`")
    m = Builder(_Assistant(file, model.source))
    m.ignore("masked_embd_")  # a shortcut to the largest logits; all of them are computed
    m.key("attention.shared_kv_layers", 0)  # all are
    if m.weight("token_embd").rows != logits.width:
        raise ConfigError("the drafter has another vocabulary than the model")
    hidden = _input(m, "hidden", model.hidden)
    hidden.node.output_rows = True  # so the model's last layers still skip a prompt
    written = [n.op for n in Graph.of(logits).nodes if isinstance(n.op, Attention) and n.op.write]
    caches: dict[int | None, Cache] = {}
    writers: dict[str, Value] = {}
    shared = []
    for reach, op in {op.cache.window: op for op in written}.items():
        assert op.write
        assert isinstance(op.cache, Cache)
        shared += [op.write.k, op.write.v]
        k = _input(m, f"keys.{len(caches)}", op.write.k)
        v = _input(m, f"values.{len(caches)}", op.write.v)
        # A guess is made from the position before its token, which has one key fewer in reach.
        caches[reach] = replace(op.cache, window=reach and max(reach - 1, 1))
        copy = Attention(k, caches[reach], CacheWrite(k, v), 1.0, op.rope)
        writers[f"copy.{len(writers)}"] = m.emit("copy", copy, k.width)

    x = _of_both(m, "nextn.pre_projection", m.embed(_MODEL_TABLE) * model.width**0.5, hidden)
    near, far = (replace(rotation, lead=1) for rotation in ropes(m))
    for layer in m.layers:
        reach = window(layer, period=6)
        size, cache = head_size(layer, "_swa" if reach else ""), caches.get(reach, Cache(0, 0))
        if (cache.heads, cache.head_size) != (kv_heads(layer), size):
            raise ModelFileError(
                f"the drafter is for another model: this one has no K/V for its layer {layer.index}"
            )
        to_q = layer.projection("attn_q", heads(layer) * size)
        q = layer.norm("attn_q_norm", layer.linear(to_q, layer.norm("attn_norm", x)), size)
        op = Attention(q, cache, None, 1.0, near if reach else far)
        mixed = layer.linear("attn_output", layer.emit("attention", op, q.width))
        x += layer.norm("post_attention_norm", mixed)
        x += gemma_ffn(layer, x)
        x *= layer.constant("layer_output_scale.weight", 1)
    x = m.norm("output_norm", x)
    following = m.linear(m.projection("nextn.post_projection", model.width), x)
    return Mtp(m, {"logits": m.head(x), "hidden": following, **writers}, model.hidden, shared)
