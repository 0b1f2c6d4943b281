"""What takes the place of one residual stream: several side by side, or a memory of earlier ones.

Streams are terms, so that what is added to them is worked out by the next formula that reads them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from cuca.graph import Builder, Layer, Value
from cuca.graph.builder import Scope
from cuca.graph.formula import Term, numbers, parts, total
from cuca.graph.ops import NgramHead, Ngrams
from cuca.models.blocks.taps import dilated

Streams = list[Term]
MOST_STREAMS = 16


def stream_count(m: Builder, key: str, default: int | None = None) -> int:
    if not 1 < (count := m.integer(key, default)) <= MOST_STREAMS:
        raise m.invalid(key, count)
    return count


def _normed(scope: Scope, name: str, streams: Streams, scale: float = 1.0) -> Streams:
    """Each stream has gains of its own."""
    width = streams[0].size
    gains = parts(scope.constant(f"{name}.weight", len(streams) * width) * scale, width)
    return [x.normed(scope.model.epsilon) * gain for x, gain in zip(streams, gains, strict=True)]


class HyperConnection:
    """A gated mean of the streams is a block's `input`. Each stream gets a share of its result."""

    def __init__(self, scope: Scope, name: str, streams: Streams) -> None:
        count, width = len(streams), streams[0].size
        # All that reads the normed streams divides by their count, so the gains do that.
        both = scope.compute(
            f"{name}_norm", *streams, *_normed(scope, f"{name}_norm", streams, 1 / count)
        )
        kept, normed = both.split([count * width] * 2)
        rows = {f"{name}_down": scope.integer("hyper_connection.low_rank")}
        rows |= {f"{name}_inject": count} if isinstance(scope, Layer) else {}
        down, *self._weights = (
            scope.linear(to, normed) for to in scope.projections(f"{name}_down_inject", rows)
        )
        gates = scope.linear(scope.projection(f"{name}_up", normed.width), down.activate("silu"))
        pairs = zip(parts(gates, width), parts(normed, width), strict=True)
        self.input = scope.compute(name, total(gate.activate("sigmoid") * x for gate, x in pairs))
        self._streams = parts(kept, width)

    def add(self, result: Value) -> Streams:
        (y,), weights = parts(result), numbers(self._weights[0])
        pairs = zip(self._streams, weights, strict=True)
        return [x + y * (2 * weight.activate("sigmoid")) for x, weight in pairs]


def with_ngrams(layer: Layer, streams: Streams) -> Streams:
    """Each stream takes in the last tokens' hashed embedding, as far as it matches its key."""
    width, length = streams[0].size, layer.integer("ple.ngram_size")
    embedding = _ngrams(layer, length)
    keys = layer.linear(layer.projection("ple_key", len(streams) * width), embedding)
    (value,) = parts(layer.linear(layer.projection("ple_value", width), embedding))
    taken, queries = [], _normed(layer, "ple_norm_query", streams)
    for key, query in zip(_normed(layer, "ple_norm_key", parts(keys, width)), queries, strict=True):
        match = (key * query).sum() / width**0.5
        size = match.max(0 - match)
        signed_root = match / size.max(1e-30) * size.max(1e-6).sqrt()
        taken.append(value * signed_root.activate("sigmoid"))
    sums = [x + own for x, own in zip(streams, taken, strict=True)]
    both = layer.compute("ple", *sums, *_normed(layer, "ple_norm_conv", taken))
    kept, normed = both.split([keys.width] * 2)
    recent = dilated(layer, "ple_conv1d", normed, layer.integer("ple.conv_kernel"), length)
    return parts(recent.activate("silu") + kept, width)


def _ngrams(layer: Layer, length: int) -> Value:
    m, each = layer.model, layer.integer("ple.heads_per_ngram")

    def listed(name: str, count: int) -> list[int]:
        values = m.key(f"ple.{name}")
        whole = isinstance(values, list | tuple) and len(values) == count
        if not whole or not all(type(value) is int and value >= 0 for value in values):
            raise m.disagrees(f"ple.{name}", f"{count} whole numbers are needed")
        return list(values)

    multipliers, count = listed("layer_multipliers", length), (length - 1) * each
    ranges = zip(listed("head_offsets", count), listed("head_vocab_sizes", count), strict=True)
    heads = tuple(NgramHead(2 + head // each, *rows) for head, rows in enumerate(ranges))
    m.key("ple.eos_token_id")  # which must be there, but may be 0
    separator, table = m.integer("ple.eos_token_id", 0), m.weight("per_layer_token_embd")
    given = m.integer("ple.image_token_id", 0) or separator
    op = Ngrams(table, tuple(multipliers), heads, separator, given)
    return layer.emit("ngrams", op, count * table.cols)


def recall(scope: Scope, name: str, count: int, earlier: Sequence[Term]) -> list[Value]:
    """Attention over depth: for each of `count` learned queries, a mean of the `earlier` rows."""
    width, means = earlier[0].size, []
    for query in parts(scope.constant(f"{name}.weight", count * width) * width**-0.5, width):
        scores = [(query * x).sum() for x in earlier]
        peak = reduce(Term.max, scores)
        masses = [(score - peak).exp() for score in scores]
        share = 1 / total(masses)
        means.append(total(x * (mass * share) for x, mass in zip(earlier, masses, strict=True)))
    return scope.compute(name, *means).split([width] * count)
