"""Cases for attention, and for the choice of its blocks."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cuca.graph import Value, ops
from cuca.graph.ops import Constant, Epilogue, Factor
from cuca.verify.operations.kit import (
    F16,
    LONG,
    MIXED,
    WHOLE,
    Case,
    Kit,
    case,
    emit,
)
from cuca.verify.steps import Schedule

# A few rows that start a sequence, or cross the end of a page or of a tile of keys.
CHECKS: Schedule = (
    [(0, 61, 1)],
    [(0, 6, 6)],
    [(1, 7, 7)],
    [(1, 7, 7), (0, 1, 1)],
    [(0, 2, 2), (1, 4, 4), (2, 2, 2)],
)


def _select(kit: Kit, heads: int, size: int, block: int, budget: int) -> Value:
    """Whole numbers, so that scores are exact, and often tie."""
    q, k = kit.input((heads + 1) * size, 3, np.round).split([heads * size, size])
    return emit(ops.Select(q, k, block, budget, ops.BlockKeys.of(size, block)), budget)


def _sparse(kit: Kit, block: int, budget: int, *args: Any, **options: Any) -> Value:
    node = attention(kit, *args, **options).node
    assert isinstance(node.op, ops.Attention)
    blocks = ops.Blocks(_select(kit, 2, 16, block, budget), block)
    return emit(replace(node.op, blocks=blocks), node.width)


def _relative(kit: Kit, rank: int, extent: int, heads: int, *args: Any, **options: Any) -> Value:
    node = attention(kit, heads, *args, **options).node
    assert isinstance(node.op, ops.Attention)
    x, baseline = kit.input(heads * (rank + 1), 3).split([heads * rank, heads])
    relative = ops.Relative(x, kit.constant(rank * extent), baseline)
    return emit(replace(node.op, relative=relative, sinks=kit.constant(heads, 1, 3)), node.width)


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
    return emit(op, q.width)


def attention(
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
    out = emit(op, width, gate)
    if not shared:
        return out
    output_rows = emit(ops.Pick(out), q.width, Epilogue(scale=4.0))
    return emit(replace(op, q=output_rows, write=None), q.width)


def _projected(kit: Kit) -> Value:
    """In a step of a few rows, attention writes its result as the product reads it."""
    x = attention(kit, 4, 2, 64, extras=True)
    return emit(ops.Matmul(x, (kit.weight("F16", 72, x.width),)), 72)


def _quantized_case(*args: Any, schedule: Schedule = MIXED, **options: Any) -> Case:
    """The judge rounds to the same codes, but for a rare near tie, which moves a row by about 1e-3.

    So f16's tolerance holds. A backend that does not round at all is off by twice that.
    """
    options["quantized"] = True
    return Case(lambda kit: attention(kit, *args, **options), F16, schedule)


def _uncached_case(*args: Any, **given: Any) -> Case:
    options: dict[str, Any] = {"mask": "both_ways", "cached": False, **given}
    return Case(lambda kit: attention(kit, *args, **options), F16, WHOLE)


CASES: dict[str, Case] = {
    "select": case(0.0, _select, 4, 128, 4, 8),
    "select-3": case(0.0, _select, 1, 8, 3, 19),
    "select-long": Case(partial(_select, heads=3, size=16, block=1, budget=300), 0.0, LONG),
    "attention-32-options": case(F16, attention, 6, 2, 32, window=70, extras=True),
    "attention-gains-last": case(F16, attention, 4, 2, 64, extras=True, before_gains=True),
    "attention-projected": Case(_projected, F16, (*MIXED, *[[(0, 8, 8), (1, 7, 7)]] * 2, *LONG)),
    "attention-checks": Case(
        partial(attention, heads=8, kv_heads=2, size=64, window=50, extras=True), F16, CHECKS
    ),
    "attention-64": case(F16, attention, 9, 3, 64, "adjacent"),
    "attention-128": case(F16, attention, 8, 2, 128),
    "attention-80-plain": case(F16, attention, 3, 3, 80, None),
    "attention-96-partial": case(F16, attention, 7, 1, 96, turned=48),
    "attention-256-options": case(F16, attention, 4, 2, 256, turned=64, extras=True),
    "attention-window": case(F16, attention, 16, 1, 64, window=19, extras=True),
    "attention-512-shared": case(F16, attention, 8, 1, 512, shared=True),
    "attention-window-shared": case(F16, attention, 4, 2, 64, window=70, shared=True),
    "attention-longrope-32": case(F16, attention, 4, 2, 32, turned=24, long=True, shared=True),
    "attention-longrope-96": case(F16, attention, 3, 3, 96, long=True),
    "attention-mrope-32": case(F16, attention, 4, 2, 32, axes=True, long=True, extras=True),
    "attention-mrope-128": case(F16, attention, 4, 1, 128, "adjacent", 64, axes=True),
    "attention-spans-32": case(F16, attention, 4, 2, 32, window=19, mask="by_span", shared=True),
    "attention-spans-256": case(F16, attention, 4, 2, 256, mask="by_span"),
    "attention-spans-long": Case(
        partial(attention, heads=4, kv_heads=2, size=64, mask="by_span"), F16, LONG
    ),
    "attention-uncached-32": _uncached_case(12, 12, 32, None),
    "attention-uncached-32-window": _uncached_case(3, 1, 32, window=17, extras=True),
    "attention-uncached-64-window": _uncached_case(4, 4, 64, window=65),
    "attention-uncached-72": _uncached_case(4, 4, 72, axes=True),
    "attention-uncached-causal": _uncached_case(4, 2, 128, mask="causal"),
    "attention-values-32-16": case(F16, attention, 6, 2, 32, value_size=16, extras=True),
    "attention-values-12-28": case(F16, attention, 4, 2, 12, value_size=28),
    "attention-values-192-128": case(F16, attention, 4, 4, 192, turned=64, value_size=128),
    "attention-latent-512": Case(partial(_latent, heads=5, rank=512, turned=64), F16, LONG),
    "attention-latent-32": case(F16, _latent, 3, 16, 12),
    "attention-q8_0-latent": case(F16, _latent, 4, 48, 32, quantized=True),
    "attention-chunked-32": case(F16, attention, 4, 2, 32, window=45, mask="chunked", extras=True),
    "attention-chunked-128": case(F16, attention, 5, 1, 128, window=128, mask="chunked"),
    "attention-relative-32": case(F16, _relative, 5, 23, 6, 2, 32, None),
    "attention-relative-128": case(F16, _relative, 16, 70, 6, 1, 128, None, window=70),
    "attention-sparse-32": case(F16, _sparse, 3, 7, 4, 2, 32, quantized=True),
    "attention-sparse-256": case(F16, _sparse, 4, 39, 8, 1, 256, turned=64),
    "attention-long": Case(partial(attention, heads=8, kv_heads=2, size=128), F16, LONG),
    "attention-long-window": Case(
        partial(attention, heads=4, kv_heads=2, size=64, window=700), F16, LONG
    ),
    "attention-long-32-options": Case(
        partial(attention, heads=3, kv_heads=1, size=32, window=700, extras=True), F16, LONG
    ),
    "attention-q8_0-64": _quantized_case(9, 3, 64, "adjacent"),
    "attention-q8_0-80": _quantized_case(6, 3, 80, None),
    "attention-q8_0-128": _quantized_case(8, 2, 128),
    "attention-q8_0-256-options": _quantized_case(4, 2, 256, turned=64, extras=True),
    "attention-q8_0-window-shared": _quantized_case(4, 2, 64, window=70, shared=True),
    "attention-q8_0-long": _quantized_case(8, 2, 128, schedule=LONG),
    "attention-q8_0-values": _quantized_case(4, 2, 96, value_size=64),
}
