"""Multi-token prediction (MTP): drafters that go on from the model's last hidden state."""

from __future__ import annotations

from dataclasses import replace

from cuca.errors import ConfigError, ModelFileError
from cuca.graph import Builder, Graph, Layer, Source, Value
from cuca.graph.ops import Attention, Cache, CacheWrite, Projection
from cuca.models.blocks import attention, feed_forward, kv_heads, window
from cuca.models.drafters.base import Borrowing, Drafter, fed
from cuca.models.gemma2 import gemma_ffn
from cuca.models.gemma4 import ropes
from cuca.models.rotary import head_size, heads, rope

ASSISTANT = "gemma4-assistant"
_WITH_MTP = ("qwen35", "qwen3next")  # how the names of those architectures begin
_MODEL_TABLE = "model_embd"  # the model's embeddings, among an assistant's tensors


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


def mtp_block(model: Builder) -> Drafter:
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
    hidden = layer.norm("nextn.hnorm", fed(m, "hidden", model.hidden))
    x = _of_both(layer, "nextn.eh_proj", layer.norm("nextn.enorm", x), hidden)
    rotation = rope(m, "halves")
    x += attention(layer, layer.norm("attn_norm", x), rotation, qk_norm="head", gated=True)
    x += feed_forward(layer, layer.norm("post_attention_norm", x))
    own_norm, own_head = (layer.has(f"nextn.shared_head_{part}") for part in ("norm", "head"))
    x = layer.norm("nextn.shared_head_norm", x) if own_norm else m.norm("output_norm", x)
    logits = layer.linear("nextn.shared_head_head", x) if own_head else m.head(x)
    return Drafter(m, {"logits": logits, "hidden": x}, {"hidden": model.hidden})


def assistant(model: Builder, logits: Value, file: Source) -> Drafter:
    """Gemma 4's: layers with queries alone, which read the last K/V of each kind in the model."""
    if model.architecture != "gemma4" or not model.hidden:
        raise ConfigError(f"a `{ASSISTANT}` drafts for `gemma4`, not for `{model.architecture}`")
    table, own_layers = f"{_MODEL_TABLE}.weight", {f"{ASSISTANT}.nextn_predict_layers": 0}
    m = Builder(Borrowing(file, model.source, {table: "token_embd.weight"}, own_layers))
    m.ignore("masked_embd_")  # a shortcut to the largest logits; all of them are computed
    m.key("attention.shared_kv_layers", 0)  # all are
    if m.weight("token_embd").rows != logits.width:
        raise ConfigError("the drafter has another vocabulary than the model")
    hidden = fed(m, "hidden", model.hidden)
    hidden.node.output_rows = True  # so the model's last layers still skip a prompt
    written = [n.op for n in Graph.of(logits).nodes if isinstance(n.op, Attention) and n.op.write]
    caches: dict[int | None, Cache] = {}
    writers: dict[str, Value] = {}
    feeds = {"hidden": model.hidden}
    for reach, op in {op.cache.window: op for op in written}.items():
        assert op.write
        assert isinstance(op.cache, Cache)
        shared = {f"keys.{len(caches)}": op.write.k, f"values.{len(caches)}": op.write.v}
        k, v = (fed(m, name, value) for name, value in shared.items())
        feeds |= shared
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
    return Drafter(m, {"logits": m.head(x), "hidden": following, **writers}, feeds)
