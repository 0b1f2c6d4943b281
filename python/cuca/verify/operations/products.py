"""Cases for products, in every format."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from cuca.graph import Value, ops
from cuca.graph.ops import Epilogue, Projection
from cuca.verify.operations.kit import (
    BF16,
    CAPPED,
    CLAMPED,
    F16,
    INT8,
    VOCABULARY,
    Case,
    Kit,
    case,
    emit,
    huge,
)
from cuca.verify.tensors import FORMATS, block_of, kind_of


def _tied(kit: Kit) -> Value:
    table = kit.weight("Q6_K", VOCABULARY, 256)
    output_rows = emit(ops.Pick(emit(ops.Embed(table), 256)), 256)
    return emit(
        ops.Matmul(output_rows, (table,), kit.norm(256)), VOCABULARY, Epilogue({"softcap": 2.0})
    )


def _post_norm(kit: Kit, width: int) -> Value:
    """A norm that is added to the stream, which a product and a later node both read."""
    epilogue = Epilogue(scale=1.5, residual=kit.input(width, 4), total_scale=0.7)
    x = emit(ops.Normalize(kit.input(width, 8), kit.norm(width)), width, epilogue)
    product = emit(ops.Matmul(x, (kit.weight("Q4_0", width, width),), kit.norm(width)), width)
    return product.map(Epilogue(residual=x))


def matmul(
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
        return emit(op, width)
    op = replace(op, norm=kit.norm(cols), bias=kit.constant(rows))
    return emit(op, width, kit.epilogue(width, op.x.node.output_rows))


def chain(kit: Kit, rows: int, cols: int) -> Value:
    """The first product is long enough to be split, and the second one's launch sums it."""
    x = matmul(kit, [("Q4_K", rows)], cols, extras=True)
    product = ops.Matmul(x, (kit.weight("F16", rows, rows),), kit.norm(rows))
    return emit(product, rows, Epilogue(residual=x))


def _normed(kit: Kit, gain: bool) -> Value:
    """For a few rows, the first product writes the next input. Rows are 1e-5 to 1e11 in size."""

    def spread(rows: Any) -> Any:
        return rows * 10.0 ** (4 * np.arange(len(rows), dtype=np.float32)[:, None] % 17 - 5)

    x = matmul(kit, [("F16", 384)], 128, shape=spread)
    weights = (kit.weight("F16", 40, 384), kit.weight("BF16", 40, 384))
    return emit(ops.Matmul(x, weights[: 1 + gain], kit.norm(384, gain)), 40 * (1 + gain))


def _selection(kit: Kit) -> Value:
    first, second = Projection(kit.weight("Q4_K", 120, 256)).halves(3)
    return emit(ops.Matmul(kit.input(256), (second.weight, first.weight)), 120)


def _head_matmul(kit: Kit, name: str, heads: int, rows: int, cols: int, offset: int = 0) -> Value:
    """Heads have 8 columns that are left out. With an `offset` there is an epilogue too."""
    x, weight = kit.input(heads * (cols + 8), offset), kit.weight(name, heads * rows, cols)
    epilogue = kit.epilogue(weight.rows) if offset else Epilogue(scale=2.0)
    return emit(ops.HeadMatmul(x, weight, heads), weight.rows, epilogue)


def _format_case(name: str) -> Case:
    block = block_of(kind_of(name))[0]
    tolerance = {"F32": F16, "F16": F16, "BF16": BF16}.get(name, INT8)
    return case(tolerance, matmul, [(name, 75)], {256: 768, 128: 640, 64: 576}.get(block, 608))


CASES: dict[str, Case] = {
    "embed-tied": Case(_tied, INT8),
    "norm-before-product": case(INT8, _post_norm, 608),
    **{f"format-{name}": _format_case(name) for name in FORMATS},
    "matmul-mixed": case(INT8, matmul, [("Q4_K", 132), ("Q6_K", 36), ("F32", 5)], 512, extras=True),
    "matmul-silu": case(INT8, matmul, [("Q4_K", 164)] * 2, 256, "silu"),
    "matmul-scaled": case(INT8, matmul, [("NVFP4", 36)] * 2, 128, "silu", extras=True),
    "matmul-gelu": case(INT8, matmul, [("Q4_0", 100), ("Q8_0", 100)], 96, "gelu", extras=True),
    "matmul-clamped": case(F16, matmul, [("F16", 68)] * 2, 160, CLAMPED, offset=4),
    "matmul-capped": case(F16, matmul, [("F16", 68)] * 2, 160, CAPPED),
    "matmul-odd": case(F16, matmul, [("F32", 61)], 90, extras=True, offset=3),
    "matmul-deep": case(INT8, matmul, [("Q6_K", 40)], 14336),
    "matmul-chain": case(INT8, chain, 96, 4096),
    "matmul-normed": case(BF16, _normed, True),
    "matmul-normed-plain": case(F16, _normed, False),
    "matmul-picked": case(INT8, matmul, [("Q8_0", 4099)], 64, extras=True, output_rows=True),
    "matmul-selection": Case(_selection, INT8),
    "matmul-huge-Q4_K": case(INT8, matmul, [("Q4_K", 75)], 768, shape=huge),
    "matmul-huge-F16": case(F16, matmul, [("F16", 75)], 608, shape=huge),
    "head_matmul": case(INT8, _head_matmul, "Q8_0", 5, 36, 96),
    "head_matmul-odd": case(F16, _head_matmul, "F16", 3, 21, 22, offset=3),
}
