"""Cases for lookups, norms, formulas and the other operations that take each row alone."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cuca.graph import Value, ops
from cuca.graph.formula import PLACE, formula, numbers, parts, rotary
from cuca.graph.ops import Constant, Epilogue, Factor
from cuca.verify.operations.kit import (
    F32,
    MIXED,
    VOCABULARY,
    Case,
    Kit,
    case,
    emit,
    huge,
)


def _embed(kit: Kit, format_name: str, on_host: bool = False) -> Value:
    table = kit.weight(format_name, VOCABULARY, {"Q4_K": 512, "NVFP4": 320}.get(format_name, 96))
    kit.on_host += [table] * on_host
    return emit(ops.Embed(table), table.cols, Epilogue(scale=12.0))


def _given(kit: Kit, on_host: bool = False) -> Value:
    """As an image's rows come: in place of tokens, with further features that are added later."""
    x = emit(ops.Given(_embed(kit, "Q8_0", on_host), 3), 96)
    return emit(ops.Given(x[2:79], 99, added=True), 77, kit.epilogue(77))


def _gather(kit: Kit, width: int, count: int) -> Value:
    columns = Constant(count, lambda: np.arange(count) * 31 % width)
    return emit(ops.Gather(kit.input(width, 3), columns), count, kit.epilogue(count))


def _lookup(kit: Kit, rows: int, width: int, axis: int) -> Value:
    return emit(ops.Lookup(kit.constant(rows * width), width, axis), width, kit.epilogue(width))


def _pool(kit: Kit, width: int, mean: bool) -> Value:
    return emit(ops.Pool(kit.input(width, 3), mean), width, kit.epilogue(width, True))


def _merge(kit: Kit, part: int, rows: int, mean: bool) -> Value:
    width = part if mean else rows * part
    return emit(ops.Merge(kit.input(part, 3), rows, mean), width, kit.epilogue(width, True))


def _map(kit: Kit, activation: ops.Activation | None) -> Value:
    x = kit.input(77, 3, lambda x: np.where(x > 2, 60 * x, 3 * x) * np.sign(np.roll(x, 1)))
    return x.map(Epilogue(activation, Factor(kit.input(1, 5), activation)))


def _norm(kit: Kit, width: int, group: int, gain: bool = True, **given: Any) -> Value:
    op = ops.Normalize(kit.input(width, 4, **given), kit.norm(group, gain))
    return emit(op, width, kit.epilogue(width) if gain else ops.NO_EPILOGUE)


def _norm_by_column(kit: Kit, width: int, group: int) -> Value:
    return emit(ops.Normalize(kit.input(width, 4), replace(kit.norm(width), group=group)), width)


def _layer_norm(kit: Kit, width: int, group: int, learned: bool = True) -> Value:
    """The mean is so large that a variance from the sum of squares would be wrong in f32."""
    x, bias = kit.input(width, 3, lambda x: x + 100), kit.constant(group) if learned else None
    op = ops.LayerNorm(x, kit.norm(group, learned), bias)
    return emit(op, width, kit.epilogue(width) if learned else ops.NO_EPILOGUE)


def _formula(kit: Kit, groups: int, size: int, sums: bool) -> Value:
    """Every kind of term."""
    a, b = parts(kit.input(2 * groups * size, 3), size, groups)
    (gain,), (weight,) = parts(kit.constant(size), groups=0), numbers(kit.input(groups, 1), groups)
    angle = gain * rotary(1)
    first = a * angle.cos() - b.activate("gelu") * angle.sin() + (PLACE + 1).log() * weight
    second = (a * gain).exp() / (b * b + 1).sqrt().max(1.5) + (a * 4).floor()
    if sums:
        first, second = first.normed(1e-3), second - second.mean() * weight
    op, width = formula([first, second, first])
    return emit(op, width, kit.epilogue(width))


def _formula_of_numbers(kit: Kit) -> Value:
    (x,) = parts(kit.input(3 * 50, output_rows=True), groups=3)
    return emit(*formula([(x * x).sum(), PLACE]))


def _ngrams(kit: Kit) -> Value:
    """The separator comes by in every sequence, and some of the tokens are given embeddings."""
    table = kit.weight("Q8_0", 200, 96)
    heads = tuple(ops.NgramHead(2 + head // 2, 37 * head, 31 + 2 * head) for head in range(5))
    multipliers = (16304757896083889, 11435418644576253, 7275717464594479, 2**62 + 1)
    separator = np.random.default_rng(2).permutation(VOCABULARY).tolist()[60]
    op = ops.Ngrams(table, multipliers, heads, separator, 300)
    return emit(ops.Given(emit(op, 480, kit.epilogue(480)), added=True), 480)


CASES: dict[str, Case] = {
    "embed-F16": case(F32, _embed, "F16"),
    "embed-Q4_K": case(F32, _embed, "Q4_K"),
    "embed-NVFP4": case(F32, _embed, "NVFP4"),
    "embed-Q8_0-host": case(F32, _embed, "Q8_0", on_host=True),
    "given": case(F32, _given),
    "given-host": case(F32, _given, on_host=True),
    "map-silu": case(F32, _map, "silu"),
    "map-gelu": case(F32, _map, "gelu"),
    "map-exact_gelu": case(F32, _map, "exact_gelu"),
    "map-sigmoid": case(F32, _map, "sigmoid"),
    "map-softplus": case(F32, _map, "softplus"),
    "map-squared_relu": case(F32, _map, "squared_relu"),
    "gather": case(F32, _gather, 77, 9001),
    "map-softcap": case(F32, _map, {"softcap": 2.5}),
    "map-tail": Case(lambda kit: kit.input(577).map(kit.epilogue(577)), F32),
    "pick": Case(lambda kit: emit(ops.Pick(kit.input(90, 7)), 90, kit.epilogue(90, True)), F32),
    "lookup": case(F32, _lookup, 50, 133, 0),
    "lookup-types": case(F32, _lookup, 6, 64, 1),
    "pool": case(F32, _pool, 133, True),
    "pool-first": case(F32, _pool, 64, False),
    "merge": case(F32, _merge, 77, 4, False),
    "merge-mean": Case(partial(_merge, part=133, rows=3, mean=True), F32, ([(0, 150, 50)], *MIXED)),
    "norm-row": case(F32, _norm, 2880, 2880),
    "norm-groups": case(F32, _norm, 7 * 80, 80),
    "norm-narrow": case(F32, _norm, 12 * 28, 28),
    "norm-gain-by-column": case(F32, _norm_by_column, 90 * 96, 96),
    "norm-huge": case(F32, _norm, 576, 576, gain=False, shape=huge),
    "layer_norm": case(F32, _layer_norm, 1152, 1152),
    "layer_norm-groups": case(F32, _layer_norm, 5 * 70, 70, learned=False),
    "formula": case(F32, _formula, 3, 70, True),
    "formula-wide": case(F32, _formula, 1, 2304, True),
    "formula-no-sums": case(F32, _formula, 2, 333, False),
    "formula-numbers": Case(_formula_of_numbers, F32),
    "ngrams": Case(_ngrams, F32),
}
