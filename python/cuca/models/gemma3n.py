"""Gemma 3n: Gemma 4's attention and layer embeddings, on one of several streams (AltUp). A layer
predicts them all, runs on the active one, and corrects the others by how far it was off."""

import math

from cuca.graph import Builder, Layer, Value
from cuca.graph.formula import Term, numbers, parts, total
from cuca.graph.ops import Cache
from cuca.models.blocks import gated_ffn
from cuca.models.blocks.ffn import gate_and_up
from cuca.models.blocks.streams import stream_count
from cuca.models.gemma4 import layer_embeddings, ropes, sharing_attention
from cuca.models.registry import family


@family("gemma3n")
def gemma3n(m: Builder) -> Value:
    x, (near, far) = m.embed() * m.width**0.5, ropes(m)
    count, active = stream_count(m, "altup.num_inputs", 4), m.integer("altup.active_idx", 0)
    if active >= count:
        raise m.invalid("altup.active_idx", active)
    embeddings = layer_embeddings(m, x, m.integer("embedding_length_per_layer_input"))
    caches: dict[int | None, Cache] = {}
    streams = m.compute("altup", *_projected(m, "altup_proj", [x] * count)).split([m.width] * count)
    for layer in m.layers:
        old = [parts(stream)[0] for stream in streams]
        weights = _routed(layer, "altup_predict_coef", streams[active], count * count)
        changes = (total(map(Term.__mul__, old, weights[row * count :])) for row in range(count))
        guesses = layer.compute("altup_predict", *map(Term.__add__, old, changes))
        x = guesses.split([m.width] * count)[active]
        y = layer.norm("attn_norm", x)
        low_rank = layer.norm(
            "laurel_post_norm", layer.linear("laurel_r", layer.linear("laurel_l", y))
        )
        mixed = sharing_attention(layer, y, near, far, caches, period=5)
        x = (layer.norm("post_attention_norm", mixed) + (low_rank + y) + x) * math.sqrt(0.5)
        x += layer.norm("post_ffw_norm", _ffn(layer, layer.norm("ffn_norm", x)))

        guessed, weights = parts(guesses, m.width), _routed(layer, "altup_correct_coef", x, count)
        miss = parts(x)[0] - guessed[active]
        new = [guess + miss * (weight + 1) for guess, weight in zip(guessed, weights, strict=True)]
        scale = layer.optional_constant("altup_correct_scale.weight", m.width)
        own = layer.compute("altup_scale", new[active] * (parts(scale)[0] if scale else 1))
        gated = layer.linear("inp_gate", own).activate("gelu") * embeddings[layer.index]
        (added,) = parts(layer.norm("post_norm", layer.linear("proj", gated)))
        new[1:] = [stream + added for stream in new[1:]]
        streams = layer.compute("altup_correct", *new).split([m.width] * count)
    x = m.compute("altup_mean", total(_projected(m, "altup_unembd_proj", streams)) / count)
    return m.head(m.norm("output_norm", x)).softcap(m.number("final_logit_softcapping", 30.0))


def _projected(m: Builder, name: str, streams: list[Value]) -> list[Term]:
    """The first stream, and the others' projections at its magnitude."""
    stack, (first,) = m.projection(name, (len(streams) - 1) * m.width), parts(streams[0])
    terms, wanted = [first], (first * first).mean()
    for number, stream in enumerate(streams[1:]):
        (x,) = parts(m.linear(stack.select(number * m.width, m.width), stream))
        terms.append(x * (wanted / (x * x).mean().max(1e-5)).sqrt())
    return terms


def _routed(layer: Layer, name: str, x: Value, rows: int) -> list[Term]:
    gain = layer.constant("altup_router_norm.weight", x.width) * (1 / x.width)
    modalities = layer.linear("altup_router", layer.norm(gain, x)).softcap(1.0)
    return numbers(layer.linear(layer.projection(name, rows), modalities))


def _ffn(layer: Layer, x: Value) -> Value:
    """In the first layers, a gate counts only by what it has over so many standard deviations."""
    cut = layer.key("activation_sparsity_scale", -math.inf)
    if cut == -math.inf:
        return gated_ffn(layer, x, "gelu")
    if not isinstance(cut, float) or not math.isfinite(cut):
        raise layer.invalid("activation_sparsity_scale", cut)
    gate, up = (parts(layer.linear(to, x))[0] for to in gate_and_up(layer))
    gate -= gate.mean()
    kept = (gate - cut * (gate * gate).mean().sqrt()).max(0.0)
    return layer.linear("ffn_down", layer.compute("ffn_sparse", kept.activate("gelu") * up))
