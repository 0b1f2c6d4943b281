"""Multi-head latent attention, with the matrices that expand the latent absorbed into its ends.

Each head's key is `K · latent` and its value `V · latent`. So a query times `K` can meet the latent
itself, and `V` can wait until the latents are summed. All heads then share one small cache, of the
latent and of the columns that RoPE turns.
"""

from __future__ import annotations

from dataclasses import replace

from cuca.errors import ModelFileError
from cuca.graph import Layer, Value
from cuca.graph.ops import (
    Attention,
    Cache,
    CacheWrite,
    Constant,
    HeadMatmul,
    PositionScale,
    Projection,
    Rope,
    Weight,
)
from cuca.models.rotary import heads

_EPSILON = 1e-6  # of both inner norms, whatever the other norms have


def latent_attention(
    layer: Layer, x: Value, rope: Rope, gain: float = 1.0, growth: PositionScale | None = None
) -> Value:
    """From the low-rank projections to the output projection. `gain` multiplies the scores."""
    count, turned = heads(layer), 2 * rope.frequencies.size
    rank = layer.integer("attention.kv_lora_rank")
    key = layer.linear(layer.projection("attn_kv_a_mqa", rank + turned), x)
    if layer.has("attn_q_a"):
        reduced = layer.linear("attn_q_a", x)
        layer.confirm("attention.q_lora_rank", reduced.width, "`attn_q_a`")
        q = layer.linear("attn_q_b", layer.norm("attn_q_a_norm", reduced, epsilon=_EPSILON))
    else:
        q = layer.linear("attn_q", x)
    size = q.width // count
    if q.width % count or size <= turned:
        raise layer.disagrees("attention.head_count", f"the queries have {q.width} columns")
    to_latent, to_values = _expansions(layer, count, rank, size - turned)
    expanded = {"key_length": size, "value_length": to_values.rows // count}
    sizes = expanded | {"head_count_kv": count}
    if "attention.key_length_mla" in layer.model.keys:  # the usual keys then describe the cache
        sizes = {"key_length": rank + turned, "value_length": rank, "head_count_kv": 1}
        sizes |= {f"{name}_mla": value for name, value in expanded.items()}
    for name, value in sizes.items():
        layer.confirm(f"attention.{name}", value, "latent attention")
    op = Attention(
        layer.emit("attn_k_b", HeadMatmul(q, to_latent, count), count * rank),
        Cache(1, rank + turned, value_size=rank, latent=True),
        CacheWrite(key, key[:rank], layer.rms("attn_kv_a_norm", rank, _EPSILON)),
        gain * size**-0.5,
        rope,
        position_scale=growth,
        q_tail=q,
    )
    mixed = layer.emit("attention", op, count * rank)
    values = layer.emit("attn_v_b", HeadMatmul(mixed, to_values, count), to_values.rows)
    return layer.linear("attn_output", values)


def _expansions(layer: Layer, count: int, rank: int, unturned: int) -> tuple[Weight, Weight]:
    """`Kᵀ` as [heads, rank, unturned columns], and `V` as [heads, value size, rank]."""
    if layer.has("attn_k_b"):
        layer.ignore("attn_kv_b.")  # some files keep both forms
        keys, values = layer.weight("attn_k_b"), layer.weight("attn_v_b")
    else:
        keys, values = _split(layer, count, unturned)
    if (keys.rows, keys.cols, values.cols) != (count * rank, unturned, rank) or values.rows % count:
        raise ModelFileError(
            f"`{keys.tensor}` and `{values.tensor}` do not expand a latent of {rank} columns "
            f"to {count} heads of {unturned}"
        )
    return keys, values


def _split(layer: Layer, count: int, unturned: int) -> tuple[Weight, Weight]:
    """Files from before April 2025 have one matrix, with each head's `K` above its `V`."""
    both = layer.weight("attn_kv_b")
    each, rank = both.rows // count, both.cols
    if both.rows % count or each <= unturned:
        raise ModelFileError(f"tensor `{both.tensor}` does not hold {count} keys and values")
    all_values = layer.constant("attn_kv_b.weight", both.rows * rank).values
    # Blocks run along the rows, so only as floats does the transpose keep their values.
    transposed = Constant(
        count * rank * unturned,
        lambda: all_values().reshape(count, each, rank)[:, :unturned].swapaxes(1, 2),
    )
    keys = Weight(f"{both.tensor}.keys", "F32", count * rank, unturned, computed=transposed)
    size = each - unturned
    values = Projection(both).select(unturned, count * size, size, each).weight
    return replace(keys, scales=both.scales), values
