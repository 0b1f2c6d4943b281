"""Rewrites a node so that it computes only some of its columns, from only what those depend on.

A rule may keep more columns than are wanted, such as whole heads. An operation with no rule keeps
all of them: that is never wrong, and only saves nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import lcm

import numpy as np
from numpy.typing import NDArray

from cuca.graph import ops
from cuca.graph.ops import Constant, Epilogue, Node, Op, Recurrence, Value, Weight

Indexes = NDArray[np.intp]
Narrowed = tuple[Indexes, Op]  # the columns that it keeps, in rising order

_ROW_ALIGNMENT = 4  # of every weight of a product but its last


@dataclass(frozen=True, eq=False)
class Taken(Value):
    """An operand that is any of its node's columns, in any order."""

    columns: Indexes


def columns_of(x: Value) -> Indexes:
    """Of its node."""
    return x.columns if isinstance(x, Taken) else np.arange(x.start, x.start + x.width)


def take(x: Value, columns: Indexes) -> Value:
    return Taken(x.node, 0, len(columns), x.start + columns)


def _spread(groups: Indexes, size: int) -> Indexes:
    """The members of these groups."""
    return (groups[:, None] * size + np.arange(size)).ravel()


def _groups_of(x: Value, groups: Indexes, count: int) -> Value:
    """Some of its `count` equal parts."""
    return take(x, _spread(groups, x.width // count))


def _hull(wanted: Indexes, unit: int, size: int) -> Indexes:
    """One run of whole units, of which the last may be cut short by `size`."""
    return np.arange(wanted[0] // unit * unit, min(size, (wanted[-1] // unit + 1) * unit))


def entries(constant: Constant, chosen: Indexes, size: int = 1) -> Constant:
    """Some of its runs of `size` values."""
    return Constant(len(chosen) * size, lambda: constant.values().reshape(-1, size)[chosen])


def _row_unit(weight: Weight) -> int:
    return lcm(_ROW_ALIGNMENT, 1 if weight.run == weight.stride else weight.run)


def _rows(weight: Weight, run: Indexes) -> Weight:
    """Consecutive rows. In a weight that is interleaved, they start one of its runs."""
    first = int(run[0])
    skipped = first if weight.run == weight.stride else first // weight.run * weight.stride
    return replace(weight, rows=len(run), start=weight.start + skipped)


def narrow(node: Node, wanted: Indexes, kv_heads: set[int]) -> tuple[Indexes, Op, Epilogue]:
    """Attention keeps `kv_heads`, which other readers of its cache need, and adds its own."""
    op, epilogue = node.op, node.epilogue
    if isinstance(op, ops.Attention):
        kept, op = _attention(op, node.width, wanted, kv_heads)
    elif len(wanted) < node.width:
        kept, op = _narrowed(op, node.width, wanted)
    else:
        kept = wanted
    if (factor := epilogue.factor) and factor.x.width == node.width:
        epilogue = replace(epilogue, factor=replace(factor, x=take(factor.x, kept)))
    if epilogue.residual:
        epilogue = replace(epilogue, residual=take(epilogue.residual, kept))
    return kept, op, epilogue


def _narrowed(op: Op, width: int, wanted: Indexes) -> Narrowed:
    match op:
        case ops.Map() | ops.Pick():
            return wanted, replace(op, x=take(op.x, wanted))
        case ops.Gather():
            sources, places = np.unique(op.columns.values()[wanted], return_inverse=True)
            columns = Constant(len(wanted), lambda: places)
            return wanted, ops.Gather(take(op.x, sources.astype(np.intp)), columns)
        case ops.Normalize():
            norm = op.norm
            kept = _spread(np.unique(wanted // norm.group), norm.group)
            if norm.gain and norm.gain.size == width:
                norm = replace(norm, gain=entries(norm.gain, kept))
            return kept, ops.Normalize(take(op.x, kept), norm)
        case ops.Matmul():
            return _gated(op, width, wanted) if op.gate else _product(op, wanted)
        case ops.HeadMatmul():
            size = width // op.heads
            kept = _hull(wanted, lcm(size, _row_unit(op.weight)), width)
            heads = kept[::size] // size
            x = _groups_of(op.x, heads, op.heads)
            return kept, ops.HeadMatmul(x, _rows(op.weight, kept), len(heads))
        case ops.Conv():
            kernel, bias = entries(op.kernel, wanted, op.taps), op.bias and entries(op.bias, wanted)
            state = Recurrence((op.taps - 1) * len(wanted))
            return wanted, ops.Conv(take(op.x, wanted), kernel, op.taps, state, bias)
        case ops.Delta():
            return _delta(op, wanted)
        case ops.Scan():
            return _scan(op, width, wanted)
        case ops.Formula():
            return _formula(op, width, wanted)
    return np.arange(width), op


def _product(op: ops.Matmul, wanted: Indexes) -> Narrowed:
    weights, runs, first = [], [], 0
    for weight in op.weights:
        own, unit = wanted[(first <= wanted) & (wanted < first + weight.rows)], _row_unit(weight)
        rows = _spread(np.unique((own - first) // unit), unit)
        rows = rows[rows < weight.rows]
        for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1) if len(rows) else ():
            weights.append(_rows(weight, run))
            runs.append(first + run)
        first += weight.rows
    kept = np.concatenate(runs)
    return kept, replace(op, weights=tuple(weights), bias=op.bias and entries(op.bias, kept))


def _gated(op: ops.Matmul, width: int, wanted: Indexes) -> Narrowed:
    kept = _hull(wanted, lcm(*map(_row_unit, op.weights)), width)
    bias = op.bias and entries(op.bias, np.concatenate([kept, width + kept]))
    return kept, replace(op, weights=tuple(_rows(it, kept) for it in op.weights), bias=bias)


def _sharing(heads: Indexes, groups: Indexes, size: int) -> Indexes:
    """Heads must share their groups evenly: any heads of one group, or all those of several."""
    return _spread(groups, size) if len(groups) > 1 else heads


def _attention(op: ops.Attention, width: int, wanted: Indexes, kv_heads: set[int]) -> Narrowed:
    """Its cache stays the whole one, for the caller to replace."""
    cache = op.cache
    count = width // cache.value_size
    heads, group = np.unique(wanted // cache.value_size), count // cache.heads
    kv_heads.update((heads // group).tolist())
    shared = np.array(sorted(kv_heads))
    heads = _sharing(heads, shared, group)
    if write := op.write:
        k, v = (_groups_of(x, shared, cache.heads) for x in (write.k, write.v))
        write = replace(write, k=k, v=v)
    if bias := op.relative:
        x, baseline = (_groups_of(it, heads, count) for it in (bias.x, bias.baseline))
        bias = replace(bias, x=x, baseline=baseline)
    return _spread(heads, cache.value_size), replace(
        op,
        q=_groups_of(op.q, heads, count),
        q_tail=op.q_tail and _groups_of(op.q_tail, heads, count),
        sinks=op.sinks and entries(op.sinks, heads),
        write=write,
        relative=bias,
    )


def _delta(op: ops.Delta, wanted: Indexes) -> Narrowed:
    size, count = op.head_size, op.key_heads
    heads = np.unique(wanted // size)
    keys = heads % count
    if np.array_equal(keys, np.tile(keys[:count], len(keys) // count)):
        keys = keys[:count]  # they still take them in turn
    qkv = _spread(np.concatenate([keys, count + keys, 2 * count + heads]), size)
    return _spread(heads, size), replace(
        op,
        qkv=take(op.qkv, qkv),
        beta=take(op.beta, heads),
        alpha=take(op.alpha, heads),
        alpha_bias=entries(op.alpha_bias, heads),
        decay=entries(op.decay, heads),
        key_heads=len(keys),
        state=Recurrence(len(heads) * size * size),
    )


def _scan(op: ops.Scan, width: int, wanted: Indexes) -> Narrowed:
    size, group = width // op.step.width, op.step.width // op.groups
    heads = np.unique(wanted // size)
    groups = np.unique(heads // group)
    heads = _sharing(heads, groups, group)
    kept = _spread(heads, size)
    b_and_c = width + _spread(np.concatenate([groups, op.groups + groups]), op.state_size)
    return kept, replace(
        op,
        xbc=take(op.xbc, np.concatenate([kept, b_and_c])),
        step=take(op.step, heads),
        step_bias=entries(op.step_bias, heads),
        decay=entries(op.decay, heads),
        skip=entries(op.skip, heads),
        groups=len(groups),
        state=Recurrence(len(kept) * op.state_size),
    )


def _formula(op: ops.Formula, width: int, wanted: Indexes) -> Narrowed:
    """A run of its groups."""
    size = width // op.groups
    kept = _hull(wanted, size, width)
    groups = kept[::size] // size
    reads = [term["read"] for term in op.terms if isinstance(term, dict) and "read" in term]
    operands = list(op.operands)
    for number, x in enumerate(op.operands):
        strides = {read["stride"] for read in reads if read["operand"] == number}
        if strides == {x.width // op.groups}:
            operands[number] = _groups_of(x, groups, op.groups)

    def moved(term: object) -> object:
        """A read of what is kept whole starts at the first group."""
        read = term.get("read") if isinstance(term, dict) else None
        if not read or (
            read["operand"] is not None and isinstance(operands[read["operand"]], Taken)
        ):
            return term
        return {"read": read | {"start": read["start"] + int(groups[0]) * read["stride"]}}

    terms = [moved(term) for term in op.terms]
    return kept, replace(op, operands=tuple(operands), groups=len(groups), terms=terms)
