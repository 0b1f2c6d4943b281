"""Inkling 2: attention over depth in place of a residual stream, a bias by distance in place of
RoPE, and short convolutions. The looped models run their middle layers several times."""

import numpy as np

from cuca.graph import Builder, Layer, Value
from cuca.graph.formula import PLACE, Term, parts
from cuca.graph.ops import Attention, Cache, CacheWrite, Constant, Relative
from cuca.models.blocks import experts, kv_heads, qkv, window
from cuca.models.blocks.streams import recall
from cuca.models.blocks.taps import smoothed, steered
from cuca.models.registry import family
from cuca.models.rotary import head_size, heads

_EPSILON = 1e-6  # of the norm before attention over depth
_MOST_RUNS = 1024  # of a layer, in all

# The sum of the present block of layers so far, and the normed sums of the earlier blocks.
State = tuple[Value, list[Term]]


@family("inkling2", "inkling2_loop")
def inkling2(m: Builder) -> Value:
    start, end = m.integer("loop.start", 0), m.integer("loop.end", 0)
    passes, core = m.integer("loop.count", 1), m.layers[start:end]
    if not start <= end <= len(m.layers) or (passes > 1 and not 0 < start < end):
        raise m.invalid("loop.end", end)
    if passes * len(core) > _MOST_RUNS:
        raise m.invalid("loop.count", passes)
    entry = _run(m.layers[:start], (m.norm("token_embd_norm", m.embed()), []))
    x, blocks = _run(core, entry)
    for _ in range(1, passes):  # each starts afresh, and hears from the pass before
        x, blocks = _run(core, entry, [*blocks[len(entry[1]) + 1 :], _closed(core[-1], x)])
    for layer in core if passes == 1 else ():
        layer.ignore("loop_")
    x, blocks = _run(m.layers[end:], (x, blocks))
    m.hidden = m.norm("output_norm", recall(m, "output_res_query", 1, _depths(x, blocks))[0])
    m.confirm("vocab_size", m.weight("token_embd").rows, "`token_embd.weight`")
    head = m.projection("output")  # which may have rows past the last token's
    if (tokens := m.integer("vocab_size_unpadded", head.weight.rows)) > head.weight.rows:
        raise m.disagrees("vocab_size_unpadded", f"`output.weight` has {head.weight.rows} rows")
    logits = m.linear(head.select(0, tokens), m.hidden)
    return logits.softcap(m.number("final_logit_softcapping", 0.0))


def _run(layers: list[Layer], state: State, last_pass: list[Term] | None = None) -> State:
    x, blocks = state
    for layer in layers:
        taps, reach = layer.integer("shortconv.l_cache"), window(layer)
        inputs = [x]
        if layer.index:
            inputs = recall(layer, "attn_res_query", 1 if reach else 3, _depths(x, blocks))
        inputs *= 3 // len(inputs)
        messages = recall(layer, "loop_msg_query", 4, last_pass) if last_pass else []
        for part, message in enumerate(messages[:3]):
            inputs[part] = _told(layer, "qkv"[part], inputs[part], message)
        mixed = smoothed(layer, "attn_post_conv", _attention(layer, inputs, reach, taps), taps)
        if layer.index % layer.integer("attn_res.block_size"):
            x += mixed
        else:
            x, blocks = mixed, [*blocks, _closed(layer, x)]
        (fed,) = recall(layer, "ffn_res_query", 1, _depths(x, blocks))
        fed = _told(layer, "ffn", fed, messages[3]) if messages else fed
        gate, up = (layer.number(f"activation.situ_{cap}") for cap in ("beta", "linear_beta"))
        join = {"capped_silu": {"gate": gate, "up": up}}
        fed = experts(layer, layer.norm("ffn_norm", fed), join, score="sigmoid")
        x += smoothed(layer, "ffn_post_conv", fed, taps)
    return x, blocks


def _closed(layer: Layer, x: Value) -> Term:
    return parts(layer.norm(None, x, epsilon=_EPSILON))[0]


def _depths(x: Value, blocks: list[Term]) -> list[Term]:
    return [*blocks, parts(x)[0].normed(_EPSILON)]


def _told(layer: Layer, part: str, x: Value, message: Value) -> Value:
    """`x`, with a gated share of a message from the pass before."""
    name, sides = f"loop_{part}_ctrl", parts(x) + parts(message)
    both = layer.compute(f"{name}_norm", *(side.normed(layer.model.epsilon) for side in sides))
    low = layer.linear(f"{name}_down", both)
    forget, gain = (
        parts(layer.linear(f"{name}_{gate}", low))[0].activate({"softcap": 1.0})
        for gate in ("forget", "gain")
    )
    return layer.compute(name, (1 - forget) * sides[0] + gain * sides[1])


def _clipped(x: Term, length: float) -> Term:
    return x * (length / ((x * x).sum().sqrt() + 1e-6).max(length))


def _attention(layer: Layer, inputs: list[Value], reach: int | None, taps: int) -> Value:
    size, count, shared = head_size(layer, "_swa" if reach else ""), heads(layer), kv_heads(layer)
    norms = ["attn_norm"] * 3 if reach else [f"attn_{part}_inp_norm" for part in "qkv"]
    x, *sources = map(layer.norm, norms, inputs)
    # One product serves all three, unless a later pass needs the same weights apart.
    if reach and not layer.has("loop_msg_query"):
        sources = [x, x]
    to_q, *to_kv = qkv(layer, count * size, shared * size)

    def convolved(part: int) -> Value:
        name, own = f"attn_{'kv'[part]}_conv", layer.linear(to_kv[part], sources[part])
        if reach:
            return smoothed(layer, name, own, taps)
        changes = layer.linear(layer.projection(f"{name}_proj", shared * taps), sources[part])
        return layer.compute(name, steered(layer, name, own, taps, changes, shared))

    def query(name: str, own: Value, length: float) -> Value:
        (gain,) = parts(layer.constant(f"{name}.weight", own.width), groups=count)
        y = _clipped(parts(own, groups=count)[0] * gain, length)
        if not reach:  # far into a sequence, scores grow
            far = ((PLACE + 1) / layer.integer("attention.log_scale_floor")).max(1.0)
            y *= 1 + layer.number("attention.log_scale_alpha") * far.log()
        return layer.compute(name, y)

    limit, rank = layer.number("attention.qk_clip"), layer.integer("attention.relative_length")
    table = layer.constant(
        "attn_rel_bias.weight", rank * (reach or layer.integer("attention.relative_extent"))
    )
    near = layer.linear(layer.projection("attn_rel", count * rank), x)
    relative = Relative(
        query("attn_rel_clip", near, layer.number("attention.relative_clip")),
        Constant(table.size, lambda: table.values().reshape(-1, rank)[::-1].T),
        layer.linear(layer.projection("attn_sink_proj", count), x),
    )
    k = layer.compute("attn_k_clip", _clipped(parts(convolved(0), groups=shared)[0], limit))
    write = CacheWrite(k, convolved(1), v_norm=layer.rms(None, size))
    q, gate = query("attn_q_clip", layer.linear(to_q, x), limit), layer.linear("attn_gate", x)
    cache, sinks = Cache(shared, size, reach), Constant(count, lambda: np.zeros(count))
    op = Attention(q, cache, write, size**-0.5, sinks=sinks, relative=relative)
    return layer.linear(
        "attn_output", layer.emit("attention", op, q.width) * gate.activate("sigmoid")
    )
