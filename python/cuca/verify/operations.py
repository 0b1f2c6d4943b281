"""One small graph for each operation, option, epilogue and format, at awkward sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cuca.graph import Graph, Value, ops
from cuca.graph.formula import PLACE, formula, numbers, parts, rotary
from cuca.graph.ops import Constant, Epilogue, Factor, Node, Projection, Weight
from cuca.verify.steps import Rows, Schedule, Span, steps
from cuca.verify.tensors import FORMATS, InMemory, block_of, kind_of

VOCABULARY = 301

# Steps of 150, 1, 33, 3 and 8 rows, then one with no output rows, then one that depends on it.
MIXED: Schedule = (
    [(0, 150, 2)],
    [(0, 1, 1)],
    [(1, 30, 9), (0, 1, 1), (2, 2, 0)],
    [(2, 1, 1), (0, 1, 1), (1, 1, 1)],
    [(0, 5, 5), (1, 3, 1)],
    [(1, 61, 0), (0, 40, 0)],
    [(1, 1, 1)],
)
# Decoding and checking drafts at 1,200 positions, beside a sequence that has just begun.
LONG: Schedule = (
    *[[(0, 150, 1)]] * 8,
    [(0, 1, 1)],
    [(1, 1, 1), (0, 1, 1)],
    [(0, 4, 4), (1, 29, 1)],
    [(0, 6, 6)],
    [(1, 2, 2), (0, 3, 3)],
)
# Single tokens: a sequence's first, and then with its state moving to another slot, and staying.
ALONE: Schedule = ([(0, 1, 1)],) * 6
# Whole sequences, as an encoder reads them: alone, packed, few enough to be replayed, and long.
WHOLE: Schedule = (
    [(0, 150, 2)],
    [(1, 1, 1)],
    [(2, 30, 9), (3, 70, 1), (4, 1, 0), (5, 64, 0), (6, 5, 1)],
    [(7, 3, 3), (8, 1, 1), (9, 9, 9)],
    [(10, 1, 1), (11, 1, 1)],
    [(12, 600, 1)],
)

# The worst row's relative error, by what a backend may round the operands to.
F32, F16, BF16, INT8 = 1e-4, 4e-3, 1e-2, 2e-2

CLAMPED: ops.Gate = {"clamped_silu": {"alpha": 1.702, "limit": 1.5}}
CAPPED: ops.Gate = {"capped_silu": {"gate": 0.8, "up": 1.5}}


class Kit:
    """Makes a case's random operands, and then its steps."""

    def __init__(self) -> None:
        self.source = InMemory()
        self.on_host: list[Weight] = []
        self._random = np.random.default_rng(1)
        self._shapes: dict[Node, Callable[[Rows], Rows]] = {}

    def input(
        self,
        width: int,
        offset: int = 0,
        shape: Callable[[Rows], Rows] = np.asarray,
        output_rows: bool = False,
    ) -> Value:
        """Normal noise, through `shape`. With an offset, a view into a wider value."""
        node = Node("input", ops.Input(), width + 2 * offset, -1, output_rows=output_rows)
        self._shapes[node] = shape
        return node.value[offset : offset + width]

    def weight(self, format_name: str, rows: int, cols: int) -> Weight:
        """As in published files, NVFP4 has scales: here one for each third of the rows."""
        name = f"{format_name}.{len(self.source.table)}"
        self.source.add(name, (rows, cols), "matrix", kind_of(format_name))
        scales = self.constant(1 if rows % 3 else 3, 0.5, 2.0) if format_name == "NVFP4" else None
        return Weight(name, format_name, rows, cols, scales=scales)

    def constant(self, size: int, low: float = -0.5, high: float = 0.5) -> Constant:
        values = self._random.uniform(low, high, size)
        return Constant(size, lambda: values)

    def norm(self, group: int, gain: bool = True) -> ops.Norm:
        return ops.Norm(group, self.constant(group, 0.7, 1.3) if gain else None, 1e-3)

    def epilogue(self, width: int, output_rows: bool = False) -> Epilogue:
        factor = Factor(self.input(width, 4, output_rows=output_rows), "sigmoid")
        return Epilogue("gelu", factor, 1.7, self.input(width, 1, output_rows=output_rows), 0.6)

    def steps(self, graph: Graph, schedule: Schedule) -> Iterator[tuple[list[Span], list[Rows]]]:
        """Spans differ in all that they may: each step mixes them."""
        random = np.random.default_rng(2)
        givens = [node.op for node in graph.nodes if isinstance(node.op, ops.Given)]
        given_width = max((op.start + op.x.width for op in givens), default=0)
        all_steps = steps(schedule, graph, random.permutation(VOCABULARY).tolist())
        for step, spans in zip(schedule, all_steps, strict=True):
            for (sequence, count, _), span in zip(step, spans, strict=True):
                span.long_rope, span.both_ways = sequence % 2 == 1, count % 2 == 0
                places = span.positions(False)
                span.rotary = [[at // 2, at // 5 + 3, at % 5] for at in places if sequence]
                given = [at - span.position for at in places if given_width and at % 5 in (1, 2, 4)]
                span.given = [(r, random.standard_normal(given_width + 2).tolist()) for r in given]
            inputs = []
            for node in graph.inputs:
                rows = sum(len(span.positions(node.output_rows)) for span in spans)
                noise = random.standard_normal((rows, node.width), np.float32)
                inputs.append(self._shapes[node](noise).astype(np.float32))
            yield spans, inputs


@dataclass(frozen=True)
class Case:
    build: Callable[[Kit], Value]
    tolerance: float
    schedule: Schedule = MIXED


def _emit(op: ops.Op, width: int, epilogue: Epilogue = ops.NO_EPILOGUE) -> Value:
    return ops.emit(op.kind, op, width, epilogue=epilogue)


def _huge(x: Rows) -> Rows:
    """Past f16's range in every row but each third, which is tiny instead."""
    return x * np.where(np.arange(len(x)) % 3 == 2, 1e-3, 1e5)[:, None]


def _embed(kit: Kit, format_name: str, on_host: bool = False) -> Value:
    table = kit.weight(format_name, VOCABULARY, {"Q4_K": 512, "NVFP4": 320}.get(format_name, 96))
    kit.on_host += [table] * on_host
    return _emit(ops.Embed(table), table.cols, Epilogue(scale=12.0))


def _given(kit: Kit, on_host: bool = False) -> Value:
    """As an image's rows come: in place of tokens, with further features that are added later."""
    x = _emit(ops.Given(_embed(kit, "Q8_0", on_host), 3), 96)
    return _emit(ops.Given(x[2:79], 99, added=True), 77, kit.epilogue(77))


def _tied(kit: Kit) -> Value:
    table = kit.weight("Q6_K", VOCABULARY, 256)
    output_rows = _emit(ops.Pick(_emit(ops.Embed(table), 256)), 256)
    return _emit(
        ops.Matmul(output_rows, (table,), kit.norm(256)), VOCABULARY, Epilogue({"softcap": 2.0})
    )


def _post_norm(kit: Kit, width: int) -> Value:
    """A norm that is added to the stream, which a product and a later node both read."""
    epilogue = Epilogue(scale=1.5, residual=kit.input(width, 4), total_scale=0.7)
    x = _emit(ops.Normalize(kit.input(width, 8), kit.norm(width)), width, epilogue)
    product = _emit(ops.Matmul(x, (kit.weight("Q4_0", width, width),), kit.norm(width)), width)
    return product.map(Epilogue(residual=x))


def _gather(kit: Kit, width: int, count: int) -> Value:
    columns = Constant(count, lambda: np.arange(count) * 31 % width)
    return _emit(ops.Gather(kit.input(width, 3), columns), count, kit.epilogue(count))


def _lookup(kit: Kit, rows: int, width: int, axis: int) -> Value:
    return _emit(ops.Lookup(kit.constant(rows * width), width, axis), width, kit.epilogue(width))


def _pool(kit: Kit, width: int, mean: bool) -> Value:
    return _emit(ops.Pool(kit.input(width, 3), mean), width, kit.epilogue(width, True))


def _merge(kit: Kit, part: int, rows: int, mean: bool) -> Value:
    width = part if mean else rows * part
    return _emit(ops.Merge(kit.input(part, 3), rows, mean), width, kit.epilogue(width, True))


def _map(kit: Kit, activation: ops.Activation | None) -> Value:
    x = kit.input(77, 3, lambda x: np.where(x > 2, 60 * x, 3 * x) * np.sign(np.roll(x, 1)))
    return x.map(Epilogue(activation, Factor(kit.input(1, 5), activation)))


def _norm(kit: Kit, width: int, group: int, gain: bool = True, **given: Any) -> Value:
    op = ops.Normalize(kit.input(width, 4, **given), kit.norm(group, gain))
    return _emit(op, width, kit.epilogue(width) if gain else ops.NO_EPILOGUE)


def _norm_by_column(kit: Kit, width: int, group: int) -> Value:
    return _emit(ops.Normalize(kit.input(width, 4), replace(kit.norm(width), group=group)), width)


def _layer_norm(kit: Kit, width: int, group: int, learned: bool = True) -> Value:
    """The mean is so large that a variance from the sum of squares would be wrong in f32."""
    x, bias = kit.input(width, 3, lambda x: x + 100), kit.constant(group) if learned else None
    op = ops.LayerNorm(x, kit.norm(group, learned), bias)
    return _emit(op, width, kit.epilogue(width) if learned else ops.NO_EPILOGUE)


def _formula(kit: Kit, groups: int, size: int, sums: bool) -> Value:
    """Every kind of term."""
    a, b = parts(kit.input(2 * groups * size, 3), size, groups)
    (gain,), (weight,) = parts(kit.constant(size), groups=0), numbers(kit.input(groups, 1), groups)
    angle = gain * rotary(1)
    first = a * angle.cos() - b.activate("gelu") * angle.sin() + (PLACE + 1).log() * weight
    second = (a * gain).exp() / (b * b + 1).sqrt().max(1.5)
    if sums:
        first, second = first.normed(1e-3), second - second.mean() * weight
    op, width = formula([first, second, first])
    return _emit(op, width, kit.epilogue(width))


def _formula_of_numbers(kit: Kit) -> Value:
    (x,) = parts(kit.input(3 * 50, output_rows=True), groups=3)
    return _emit(*formula([(x * x).sum(), PLACE]))


def _ngrams(kit: Kit) -> Value:
    """The separator comes by in every sequence, and some of the tokens are given embeddings."""
    table = kit.weight("Q8_0", 200, 96)
    heads = tuple(ops.NgramHead(2 + head // 2, 37 * head, 31 + 2 * head) for head in range(5))
    multipliers = (16304757896083889, 11435418644576253, 7275717464594479, 2**62 + 1)
    separator = np.random.default_rng(2).permutation(VOCABULARY).tolist()[60]
    op = ops.Ngrams(table, multipliers, heads, separator, 300)
    return _emit(ops.Given(_emit(op, 480, kit.epilogue(480)), added=True), 480)


def _select(kit: Kit, heads: int, size: int, block: int, budget: int) -> Value:
    """Whole numbers, so that scores are exact, and often tie."""
    q, k = kit.input((heads + 1) * size, 3, np.round).split([heads * size, size])
    return _emit(ops.Select(q, k, block, budget, ops.BlockKeys.of(size, block)), budget)


def _sparse(kit: Kit, block: int, budget: int, *args: Any, **options: Any) -> Value:
    node = _attention(kit, *args, **options).node
    assert isinstance(node.op, ops.Attention)
    blocks = ops.Blocks(_select(kit, 2, 16, block, budget), block)
    return _emit(replace(node.op, blocks=blocks), node.width)


def _relative(kit: Kit, rank: int, extent: int, heads: int, *args: Any, **options: Any) -> Value:
    node = _attention(kit, heads, *args, **options).node
    assert isinstance(node.op, ops.Attention)
    x, baseline = kit.input(heads * (rank + 1), 3).split([heads * rank, heads])
    relative = ops.Relative(x, kit.constant(rank * extent), baseline)
    return _emit(replace(node.op, relative=relative, sinks=kit.constant(heads, 1, 3)), node.width)


def _matmul(
    kit: Kit,
    parts: list[tuple[str, int]],
    cols: int,
    gate: ops.Gate | None = None,
    extras: bool = False,
    **given: Any,
) -> Value:
    """`extras` are a norm, a bias and an epilogue."""
    weights = tuple(kit.weight(format_name, rows, cols) for format_name, rows in parts)
    rows = sum(weight.rows for weight in weights)
    op, width = (
        ops.Matmul(kit.input(cols, **given), weights, gate=gate),
        rows // 2 if gate else rows,
    )
    if not extras:
        return _emit(op, width)
    op = replace(op, norm=kit.norm(cols), bias=kit.constant(rows))
    return _emit(op, width, kit.epilogue(width, op.x.node.output_rows))


def _selection(kit: Kit) -> Value:
    first, second = Projection(kit.weight("Q4_K", 120, 256)).halves(3)
    return _emit(ops.Matmul(kit.input(256), (second.weight, first.weight)), 120)


def _head_matmul(kit: Kit, name: str, heads: int, rows: int, cols: int, offset: int = 0) -> Value:
    """Heads have 8 columns that are left out. With an `offset` there is an epilogue too."""
    x, weight = kit.input(heads * (cols + 8), offset), kit.weight(name, heads * rows, cols)
    epilogue = kit.epilogue(weight.rows) if offset else Epilogue(scale=2.0)
    return _emit(ops.HeadMatmul(x, weight, heads), weight.rows, epilogue)


def _latent(kit: Kit, heads: int, rank: int, turned: int, quantized: bool = False) -> Value:
    cache = ops.Cache(1, rank + turned, None, quantized, rank, latent=True)
    q, tails, k = (
        kit.input(heads * rank),
        kit.input(heads * (turned + 6), 1),
        kit.input(cache.head_size, 3),
    )
    frequencies = Constant(turned // 2, lambda: 1e4 ** -(np.arange(0, turned, 2) / turned))
    write, rope = (
        ops.CacheWrite(k, k[:rank], kit.norm(rank)),
        ops.Rope(frequencies, "adjacent", 1.2),
    )
    growth = ops.PositionScale(0.1, 50)
    op = ops.Attention(q, cache, write, k.width**-0.5, rope, position_scale=growth, q_tail=tails)
    return _emit(op, q.width)


def _attention(
    kit: Kit,
    heads: int,
    kv_heads: int,
    size: int,
    pairs: ops.Pairs | None = "halves",
    turned: int | None = None,
    window: int | None = None,
    extras: bool = False,
    shared: bool = False,
    quantized: bool = False,
    long: bool = False,
    axes: bool = False,
    before_gains: bool = False,
    mask: ops.Mask = "causal",
    cached: bool = True,
    value_size: int = 0,
) -> Value:
    """`extras` are all the options. If `shared`, a second node reads the cache for output rows."""
    cache = (ops.Cache if cached else ops.Uncached)(kv_heads, size, window, quantized, value_size)
    widths = [heads * size, kv_heads * size, kv_heads * cache.value_size]
    (q, k, v), width = kit.input(sum(widths), 4 * extras).split(widths), heads * cache.value_size
    count = (turned or size) // 2
    frequencies = Constant(count, lambda: 1e4 ** -(np.arange(count) / count))
    rope = pairs and ops.Rope(frequencies, pairs, 1.2 if extras else 1.0, int(extras))
    if rope and long:
        rope = replace(rope, long=ops.LongRope(frequencies * 0.3, 1.4, 64))
    if rope and before_gains:
        rope = replace(rope, before_gains=True)
    if rope and axes:
        rope = replace(rope, axes=Constant(count, lambda: np.arange(count) % 3))
    op = ops.Attention(q, cache, ops.CacheWrite(k, v), size**-0.5, rope, mask=mask)
    if extras:
        op = replace(
            op,
            write=ops.CacheWrite(
                k, v, kit.norm(size), kit.norm(cache.value_size, bool(value_size))
            ),
            q_norm=kit.norm(size),
            position_scale=ops.PositionScale(0.3, 50, int(mask == "chunked")),
            softcap=3.0,
            sinks=kit.constant(heads, 1.0, 4.0),
        )
    gate = Epilogue(factor=Factor(kit.input(width), "sigmoid")) if extras else ops.NO_EPILOGUE
    out = _emit(op, width, gate)
    if not shared:
        return out
    output_rows = _emit(ops.Pick(out), q.width, Epilogue(scale=4.0))
    return _emit(replace(op, q=output_rows, write=None), q.width)


def _route(kit: Kit, count: int, used: int, *options: Any, groups: Any = None) -> Value:
    """Without groups, logits tie. With them there is a bias, and rounding must decide no choice:
    so sigmoids lie on a grid, and the bias moves each expert and each group off it by its own step.
    """

    def on_grid(x: Rows) -> Rows:
        scores = np.clip(np.round(32 + 12 * x), 1, 63)
        return np.log(scores / (64 - scores))

    logits = kit.input(count, 3, on_grid if groups else lambda x: np.round(2 * x) / 2)
    op = ops.Route(logits, used, *options)
    if groups:
        group, member = np.divmod(np.arange(count), count // groups[0])
        steps = (2 * groups[0] * member + group) / (2 * count)
        bias = (np.round(kit.constant(count, -12, 6).values()) + steps) / 64
        op = replace(op, bias=Constant(count, lambda: bias), groups=ops.Groups(*groups))
    return _emit(op, count, Epilogue(scale=2.5))


def _routed(kit: Kit) -> Value:
    op = _experts(kit, ("Q4_K", "Q6_K"), (12, 3, 256, 256)).node.op
    assert isinstance(op, ops.Experts)
    shares = _route(kit, 12, 3, "sigmoid", groups=(3, 2))
    return _emit(replace(op, logits=shares, routed=True, scales=kit.constant(12, 1.0, 3.0)), 256)


def _ungated(kit: Kit, *args: Any) -> Value:
    """As in Nemotron 3, with sigmoids and a selection bias."""
    op = _experts(kit, *args).node.op
    assert isinstance(op, ops.Experts)
    bias, scales = kit.constant(op.logits.width), kit.constant(op.logits.width, 1.0, 3.0)
    return _emit(replace(op, gate=None, selection_bias=bias, scales=scales), op.x.width)


def _experts(
    kit: Kit,
    formats: tuple[str, str],
    sizes: tuple[int, int, int, int],
    join: ops.Gate = "silu",
    extras: bool = False,
    **given: Any,
) -> Value:
    """`extras` are a fused tensor, biases, scales, an epilogue, and no renormalising."""
    count, used, width, inner = sizes

    def projection(format_name: str, rows: int, cols: int) -> Projection:
        weight = kit.weight(format_name, count * rows, cols)
        return Projection(weight, kit.constant(count * rows) if extras else None)

    if extras:
        gate, up = projection(formats[0], 2 * inner, width).halves(count)
    else:
        gate, up = (projection(formats[0], inner, width) for _ in range(2))
    x = kit.input(width, **given)
    with_ties = kit.input(count, 1, lambda x: np.round(2 * x) / 2, x.node.output_rows)
    op = ops.Experts(x, with_ties, used, gate, up, projection(formats[1], width, inner), join)
    if not extras:
        return _emit(replace(op, norm=None if given else kit.norm(width)), width)
    op = replace(op, renormalise=False, scales=kit.constant(count, 1.0, 3.0))
    return _emit(op, width, Epilogue(scale=2.0, residual=kit.input(width) * 0.1))


def _conv(kit: Kit, width: int, taps: int, biased: bool = False) -> Value:
    state = ops.Recurrence((taps - 1) * width)
    op = ops.Conv(kit.input(width, 3), kit.constant(width * taps), taps, state)
    return _emit(replace(op, bias=kit.constant(width) if biased else None), width, Epilogue("silu"))


def _recurrent_block(kit: Kit) -> Value:
    """A convolution and a gated norm, which one token leaves to the products around them."""
    weights = (kit.weight("Q8_0", 200, 96), kit.weight("F16", 188, 96))
    gate, x, _ = _emit(ops.Matmul(kit.input(96), weights), 388).split([192, 192, 4])
    conv = ops.Conv(x, kit.constant(192 * 4), 4, ops.Recurrence(3 * 192), kit.constant(192))
    norm = ops.Normalize(_emit(conv, 192, Epilogue("silu")), kit.norm(64))
    normed = _emit(norm, 192, Epilogue(factor=Factor(gate, "silu"), scale=1.5))
    return _emit(ops.Matmul(normed, (kit.weight("Q8_0", 50, 192),)), 50)


def _shared_expert(kit: Kit) -> Value:
    """Its two products run beside another of the same input, and beside the routed experts."""
    op = _experts(kit, ("Q8_0", "Q8_0"), (6, 2, 96, 64)).node.op
    assert isinstance(op, ops.Experts)
    weights = tuple(kit.weight("Q8_0", 160, 96) for _ in range(2))
    inner = _emit(ops.Matmul(op.x, weights, op.norm, gate="silu"), 160)
    share = _emit(ops.Matmul(op.x, (kit.weight("F32", 1, 96),), op.norm), 1)
    down = ops.Matmul(inner, (kit.weight("Q8_0", 96, 160),))
    shared = _emit(down, 96, Epilogue(factor=Factor(share, "sigmoid")))
    return _emit(op, 96, Epilogue(residual=shared))


def _scan(kit: Kit, heads: int, head_size: int, groups: int, size: int) -> Value:
    width = heads * head_size
    xbc, step = kit.input(width + 2 * groups * size, 3), kit.input(heads, 1)
    bias, decay, skip = kit.constant(heads), kit.constant(heads, -2.0, -0.01), kit.constant(heads)
    op = ops.Scan(xbc, step, bias, decay, skip, groups, size, ops.Recurrence(width * size))
    return _emit(op, width, Epilogue(factor=Factor(kit.input(width, 2), "silu")))


def _delta(kit: Kit, key_heads: int, heads: int, size: int, epsilon: float) -> Value:
    width = (2 * key_heads + heads) * size
    qkv, beta, alpha = kit.input(width + 2 * heads).split([width, heads, heads])
    bias, decay = kit.constant(heads), kit.constant(heads, -0.4, -0.01)
    state = ops.Recurrence(heads * size * size)
    op = ops.Delta(qkv, beta, alpha, bias, decay, key_heads, size, epsilon, state)
    return _emit(op, heads * size, Epilogue(scale=3.0))


def _case(tolerance: float, build: Callable[..., Value], *args: Any, **options: Any) -> Case:
    return Case(lambda kit: build(kit, *args, **options), tolerance)


def _quantized_case(*args: Any, schedule: Schedule = MIXED, **options: Any) -> Case:
    """The judge rounds to the same codes, but for a rare near tie, which moves a row by about 1e-3.

    So f16's tolerance holds. A backend that does not round at all is off by twice that.
    """
    options["quantized"] = True
    return Case(lambda kit: _attention(kit, *args, **options), F16, schedule)


def _uncached_case(*args: Any, **given: Any) -> Case:
    options: dict[str, Any] = {"mask": "both_ways", "cached": False, **given}
    return Case(lambda kit: _attention(kit, *args, **options), F16, WHOLE)


def _format_case(name: str) -> Case:
    block = block_of(kind_of(name))[0]
    tolerance = {"F32": F16, "F16": F16, "BF16": BF16}.get(name, INT8)
    return _case(tolerance, _matmul, [(name, 75)], {256: 768, 128: 640, 64: 576}.get(block, 608))


CASES: dict[str, Case] = {
    "embed-F16": _case(F32, _embed, "F16"),
    "embed-Q4_K": _case(F32, _embed, "Q4_K"),
    "embed-NVFP4": _case(F32, _embed, "NVFP4"),
    "embed-Q8_0-host": _case(F32, _embed, "Q8_0", on_host=True),
    "embed-tied": Case(_tied, INT8),
    "given": _case(F32, _given),
    "given-host": _case(F32, _given, on_host=True),
    "map-silu": _case(F32, _map, "silu"),
    "map-gelu": _case(F32, _map, "gelu"),
    "map-exact_gelu": _case(F32, _map, "exact_gelu"),
    "map-sigmoid": _case(F32, _map, "sigmoid"),
    "map-softplus": _case(F32, _map, "softplus"),
    "map-squared_relu": _case(F32, _map, "squared_relu"),
    "gather": _case(F32, _gather, 77, 9001),
    "map-softcap": _case(F32, _map, {"softcap": 2.5}),
    "map-tail": Case(lambda kit: kit.input(577).map(kit.epilogue(577)), F32),
    "pick": Case(lambda kit: _emit(ops.Pick(kit.input(90, 7)), 90, kit.epilogue(90, True)), F32),
    "lookup": _case(F32, _lookup, 50, 133, 0),
    "lookup-types": _case(F32, _lookup, 6, 64, 1),
    "pool": _case(F32, _pool, 133, True),
    "pool-first": _case(F32, _pool, 64, False),
    "merge": _case(F32, _merge, 77, 4, False),
    "merge-mean": Case(partial(_merge, part=133, rows=3, mean=True), F32, ([(0, 150, 50)], *MIXED)),
    "norm-row": _case(F32, _norm, 2880, 2880),
    "norm-groups": _case(F32, _norm, 7 * 80, 80),
    "norm-gain-by-column": _case(F32, _norm_by_column, 90 * 96, 96),
    "norm-huge": _case(F32, _norm, 576, 576, gain=False, shape=_huge),
    "layer_norm": _case(F32, _layer_norm, 1152, 1152),
    "layer_norm-groups": _case(F32, _layer_norm, 5 * 70, 70, learned=False),
    "formula": _case(F32, _formula, 3, 70, True),
    "formula-wide": _case(F32, _formula, 1, 2304, True),
    "formula-no-sums": _case(F32, _formula, 2, 333, False),
    "formula-numbers": Case(_formula_of_numbers, F32),
    "ngrams": Case(_ngrams, F32),
    "select": _case(0.0, _select, 4, 128, 4, 8),
    "select-3": _case(0.0, _select, 1, 8, 3, 19),
    "select-long": Case(partial(_select, heads=3, size=16, block=1, budget=300), 0.0, LONG),
    "norm-before-product": _case(INT8, _post_norm, 608),
    **{f"format-{name}": _format_case(name) for name in FORMATS},
    "matmul-mixed": _case(
        INT8, _matmul, [("Q4_K", 132), ("Q6_K", 36), ("F32", 5)], 512, extras=True
    ),
    "matmul-silu": _case(INT8, _matmul, [("Q4_K", 164)] * 2, 256, "silu"),
    "matmul-scaled": _case(INT8, _matmul, [("NVFP4", 36)] * 2, 128, "silu", extras=True),
    "matmul-gelu": _case(INT8, _matmul, [("Q4_0", 100), ("Q8_0", 100)], 96, "gelu", extras=True),
    "matmul-clamped": _case(F16, _matmul, [("F16", 68)] * 2, 160, CLAMPED, offset=4),
    "matmul-capped": _case(F16, _matmul, [("F16", 68)] * 2, 160, CAPPED),
    "matmul-odd": _case(F16, _matmul, [("F32", 61)], 90, extras=True, offset=3),
    "matmul-deep": _case(INT8, _matmul, [("Q6_K", 40)], 14336),
    "matmul-picked": _case(INT8, _matmul, [("Q8_0", 4099)], 64, extras=True, output_rows=True),
    "matmul-selection": Case(_selection, INT8),
    "matmul-huge-Q4_K": _case(INT8, _matmul, [("Q4_K", 75)], 768, shape=_huge),
    "matmul-huge-F16": _case(F16, _matmul, [("F16", 75)], 608, shape=_huge),
    "head_matmul": _case(INT8, _head_matmul, "Q8_0", 5, 36, 96),
    "head_matmul-odd": _case(F16, _head_matmul, "F16", 3, 21, 22, offset=3),
    "attention-32-options": _case(F16, _attention, 6, 2, 32, window=70, extras=True),
    "attention-gains-last": _case(F16, _attention, 4, 2, 64, extras=True, before_gains=True),
    "attention-64": _case(F16, _attention, 9, 3, 64, "adjacent"),
    "attention-128": _case(F16, _attention, 8, 2, 128),
    "attention-80-plain": _case(F16, _attention, 3, 3, 80, None),
    "attention-96-partial": _case(F16, _attention, 7, 1, 96, turned=48),
    "attention-256-options": _case(F16, _attention, 4, 2, 256, turned=64, extras=True),
    "attention-window": _case(F16, _attention, 16, 1, 64, window=19, extras=True),
    "attention-512-shared": _case(F16, _attention, 8, 1, 512, shared=True),
    "attention-window-shared": _case(F16, _attention, 4, 2, 64, window=70, shared=True),
    "attention-longrope-32": _case(F16, _attention, 4, 2, 32, turned=24, long=True, shared=True),
    "attention-longrope-96": _case(F16, _attention, 3, 3, 96, long=True),
    "attention-mrope-32": _case(F16, _attention, 4, 2, 32, axes=True, long=True, extras=True),
    "attention-mrope-128": _case(F16, _attention, 4, 1, 128, "adjacent", 64, axes=True),
    "attention-spans-32": _case(F16, _attention, 4, 2, 32, window=19, mask="by_span", shared=True),
    "attention-spans-256": _case(F16, _attention, 4, 2, 256, mask="by_span"),
    "attention-spans-long": Case(
        partial(_attention, heads=4, kv_heads=2, size=64, mask="by_span"), F16, LONG
    ),
    "attention-uncached-32": _uncached_case(12, 12, 32, None),
    "attention-uncached-32-window": _uncached_case(3, 1, 32, window=17, extras=True),
    "attention-uncached-64-window": _uncached_case(4, 4, 64, window=65),
    "attention-uncached-72": _uncached_case(4, 4, 72, axes=True),
    "attention-uncached-causal": _uncached_case(4, 2, 128, mask="causal"),
    "attention-values-32-16": _case(F16, _attention, 6, 2, 32, value_size=16, extras=True),
    "attention-values-12-28": _case(F16, _attention, 4, 2, 12, value_size=28),
    "attention-values-192-128": _case(F16, _attention, 4, 4, 192, turned=64, value_size=128),
    "attention-latent-512": Case(partial(_latent, heads=5, rank=512, turned=64), F16, LONG),
    "attention-latent-32": _case(F16, _latent, 3, 16, 12),
    "attention-q8_0-latent": _case(F16, _latent, 4, 48, 32, quantized=True),
    "attention-chunked-32": _case(
        F16, _attention, 4, 2, 32, window=45, mask="chunked", extras=True
    ),
    "attention-chunked-128": _case(F16, _attention, 5, 1, 128, window=128, mask="chunked"),
    "attention-relative-32": _case(F16, _relative, 5, 23, 6, 2, 32, None),
    "attention-relative-128": _case(F16, _relative, 16, 70, 6, 1, 128, None, window=70),
    "attention-sparse-32": _case(F16, _sparse, 3, 7, 4, 2, 32, quantized=True),
    "attention-sparse-256": _case(F16, _sparse, 4, 39, 8, 1, 256, turned=64),
    "attention-long": Case(partial(_attention, heads=8, kv_heads=2, size=128), F16, LONG),
    "attention-long-window": Case(
        partial(_attention, heads=4, kv_heads=2, size=64, window=700), F16, LONG
    ),
    "attention-long-32-options": Case(
        partial(_attention, heads=3, kv_heads=1, size=32, window=700, extras=True), F16, LONG
    ),
    "attention-q8_0-64": _quantized_case(9, 3, 64, "adjacent"),
    "attention-q8_0-80": _quantized_case(6, 3, 80, None),
    "attention-q8_0-128": _quantized_case(8, 2, 128),
    "attention-q8_0-256-options": _quantized_case(4, 2, 256, turned=64, extras=True),
    "attention-q8_0-window-shared": _quantized_case(4, 2, 64, window=70, shared=True),
    "attention-q8_0-long": _quantized_case(8, 2, 128, schedule=LONG),
    "attention-q8_0-values": _quantized_case(4, 2, 96, value_size=64),
    "route-softmax": _case(F32, _route, 60, 7, "softmax", False),
    "route-sigmoid": _case(F32, _route, 5, 2, "sigmoid"),
    "route-groups": _case(F32, _route, 256, 8, "sigmoid", groups=(8, 4)),
    "route-groups-softmax": _case(F32, _route, 30, 6, "softmax", False, groups=(5, 2, 1)),
    "experts-routed": Case(_routed, 1.5 * INT8),
    "experts-Q4_K": _case(1.5 * INT8, _experts, ("Q4_K", "Q6_K"), (12, 4, 512, 256)),
    "experts-60": _case(1.5 * INT8, _experts, ("Q4_0", "Q8_0"), (60, 7, 96, 160), "gelu"),
    "experts-options": _case(
        1.5 * INT8, _experts, ("MXFP4", "MXFP4"), (5, 2, 160, 96), CLAMPED, True
    ),
    "experts-ungated": _case(2 * INT8, _ungated, ("NVFP4", "NVFP4"), (6, 2, 128, 192)),
    "experts-256-picked": _case(F16, _experts, ("F16", "F32"), (256, 8, 64, 32), output_rows=True),
    "experts-huge": _case(2 * INT8, _experts, ("Q4_0", "Q8_0"), (4, 2, 96, 160), shape=_huge),
    "shared-expert": Case(_shared_expert, 1.5 * INT8, ALONE),
    "recurrent-block": Case(_recurrent_block, 1.5 * INT8, ALONE),
    "conv-4": _case(F32, _conv, 333, 4),
    "conv-2": _case(F32, _conv, 300, 2, biased=True),
    "delta-128": _case(F16, _delta, 2, 4, 128, 1e-6),
    "delta-48": _case(F16, _delta, 1, 3, 48, 5.0),
    "scan": _case(F32, _scan, 4, 64, 2, 128),
    "scan-odd": _case(F32, _scan, 3, 21, 1, 20),
}
