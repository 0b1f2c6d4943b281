"""The graph's mathematics in float64 NumPy: slow, plain, and the judge of every backend."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from operator import xor
from typing import Any

import numpy as np

from cuca.graph import Graph, Source, ops
from cuca.graph.program import floats
from cuca.placement.limits import PAGE
from cuca.verify.steps import Span
from cuca.verify.tensors import Array


def _sigmoid(x: Array) -> Any:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _activate(x: Array, activation: ops.Activation | None) -> Any:
    match activation:
        case "silu":
            return x * _sigmoid(x)
        case "gelu":
            return 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
        case "exact_gelu":
            return 0.5 * x * np.vectorize(math.erfc, otypes=[float])(-x / 2**0.5)
        case "sigmoid":
            return _sigmoid(x)
        case "softplus":
            return np.logaddexp(x, 0)
        case "squared_relu":
            return np.maximum(x, 0) ** 2
        case {"softcap": cap}:
            return cap * np.tanh(x / cap)
    return x


def _join(gate: Array, up: Array, kind: ops.Gate) -> Any:
    if isinstance(kind, str):
        return _activate(gate, kind) * up
    if caps := kind.get("capped_silu"):
        capped = _activate(gate, {"softcap": caps["gate"]}) * _activate(up, {"softcap": caps["up"]})
        return capped * _sigmoid(gate)
    alpha, limit = (kind["clamped_silu"][name] for name in ("alpha", "limit"))
    gate = np.minimum(gate, limit)
    return gate * _sigmoid(alpha * gate) * (np.clip(up, -limit, limit) + 1)


def _values(constant: ops.Constant | None, otherwise: float) -> Any:
    return constant.values().astype(np.float64) if constant else otherwise


def _norm(x: Array, norm: ops.Norm | None) -> Any:
    if norm is None:
        return x
    groups = x.reshape(-1, norm.group)
    size = np.sqrt(np.mean(groups**2, axis=1, keepdims=True) + norm.epsilon)
    gain = np.atleast_1d(_values(norm.gain, 1.0))
    return ((groups / size).reshape(-1, len(gain)) * gain).reshape(x.shape)


def _rotate(x: Array, places: Sequence[tuple[Span, int]], rope: ops.Rope | None) -> Array:
    """`x` is [rows, heads, head size], and `places` has each row's span and position."""
    if rope is None:
        return x
    long, longer = (
        np.array([span.long_rope for span, _ in places])[:, None, None],
        rope.long or rope,
    )
    frequencies = np.where(long, longer.frequencies.values(), rope.frequencies.values())
    magnitudes = np.where(long, longer.magnitude, rope.magnitude)
    rotary = [span.rotary[at - span.position] if span.rotary else [at] * 3 for span, at in places]
    axes = rope.axes.values().astype(int) if rope.axes else [0]
    angles = (np.array(rotary) + rope.lead).astype(np.float32)[:, None, axes] * frequencies
    pair = np.arange(rope.frequencies.size)
    first, second = (
        (2 * pair, 2 * pair + 1) if rope.pairs == "adjacent" else (pair, pair + len(pair))
    )
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles.astype(np.float64))
    x = x.copy()
    x[..., first], x[..., second] = magnitudes * turned.real, magnitudes * turned.imag
    return x


def _stored(heads: Array, quantized: bool) -> Any:
    """What a cache gives back of [..., head size]."""
    size = heads.shape[-1]
    if not quantized:
        return heads.astype(np.float16)
    peaks = np.maximum.reduceat(np.abs(heads), range(0, size, 32), axis=-1)
    peaks = peaks.repeat(32, axis=-1)[..., :size]
    return np.round(heads * 127 / np.maximum(peaks, 1e-30)) * (peaks / 127).astype(np.float16)


def _softmax(scores: Array) -> Any:
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _ranks(keys: Array) -> Any:
    """Along the last axis: 0 for the largest, the lower index winning a tie."""
    return np.argsort(np.argsort(-keys, axis=-1, kind="stable"), axis=-1)


def _route(op: ops.Route, logits: Array) -> Any:
    scores = _softmax(logits) if op.score == "softmax" else _sigmoid(logits)
    keys = scores + _values(op.bias, 0.0) if op.bias or op.groups else logits
    if groups := op.groups:
        grouped = keys.reshape(len(keys), groups.count, -1)
        worth = np.sort(grouped, axis=2)[..., -groups.best :].sum(axis=2)
        kept = _ranks(worth) < groups.used
        keys = np.where(kept[..., None], grouped, -np.inf).reshape(keys.shape)
    shares = scores * (_ranks(keys) < op.used)
    return shares / shares.sum(axis=1, keepdims=True) if op.renormalise else shares


def _formula(op: ops.Formula, operands: Sequence[Array], places: Sequence[tuple[Span, int]]) -> Any:
    """A term is [rows, groups, columns], where any axis may have a length of 1."""
    terms: list[Any] = []
    for term in op.terms:
        match term:
            case {"read": {"operand": operand, "start": start, "stride": stride, "wide": wide}}:
                x = _values(op.constants, 0.0)[None] if operand is None else operands[operand]
                firsts = start + stride * np.arange(op.groups)[:, None]
                terms.append(x[:, firsts + np.arange(op.size if wide else 1)])
            case {"number": number}:
                terms.append(np.full((1, 1, 1), number))
            case "place":
                terms.append(np.array([at for _, at in places], float)[:, None, None])
            case {"rotary": axis}:
                own = [s.rotary[at - s.position][axis] if s.rotary else at for s, at in places]
                terms.append(np.array(own, float)[:, None, None])
            case {"unary": [function, x]}:
                terms.append(getattr(np, function)(terms[x]))
            case {"activate": [activation, x]}:
                terms.append(_activate(terms[x], activation))
            case {"binary": [function, left, right]}:
                function = "maximum" if function == "max" else function
                terms.append(getattr(np, function)(terms[left], terms[right]))
            case {"sum": x}:
                terms.append(terms[x].sum(axis=2, keepdims=True))
    results = [terms[result] + np.zeros((len(places), op.groups, 1)) for result in op.results]
    return np.concatenate(results, axis=2).reshape(len(places), -1)


def _ngram_rows(op: ops.Ngrams, span: Span) -> list[list[int]]:
    """For each token, each head's row of the table."""
    given = dict(span.given)
    own = [None if at in given else token for at, token in enumerate(span.tokens)]
    ids, rows = [op.given if token is None else token for token in (*span.before, *own)], []
    for at in range(len(span.before), len(ids)):
        back = [*reversed(ids[max(0, at - len(op.multipliers)) : at]), op.separator]
        window = [ids[at], *back[: back.index(op.separator)], *[op.separator] * len(op.multipliers)]
        products = [token * by % 2**64 for token, by in zip(window, op.multipliers, strict=False)]
        rows.append([h.start + reduce(xor, products[: h.length]) % h.rows for h in op.heads])
    return rows


class Interpreter:
    """Keeps K/V pages and recurrent slots between steps, as a backend does."""

    def __init__(
        self, source: Source, graph: Graph, total: Callable[[Array], Array] | None = None
    ) -> None:
        """In a split by row, `total` gives the sum of a term and those of the other parts."""
        self._total = total
        self._source, self._graph, self._inputs = source, graph, graph.inputs
        self._matrices: dict[ops.Weight, Array] = {}
        # [PAGE, heads, a key's columns and then a value's]
        self._pages: dict[tuple[ops.Cache, int], Array] = {}
        self._slots: dict[tuple[ops.Recurrence, int], Array] = {}
        self._results: dict[ops.Node, Array] = {}
        self._spans: Sequence[Span] = ()

    def run(self, spans: Sequence[Span], inputs: Sequence[Array] = ()) -> list[Array]:
        self._spans = spans
        self._results = {n: x.astype(np.float64) for n, x in zip(self._inputs, inputs, strict=True)}
        for node in self._graph.nodes:
            if node.output_rows and not any(span.output_rows for span in spans):
                self._results[node] = np.zeros((0, node.width))
            else:
                self._results[node] = self._epilogue(self._op(node), node.epilogue)
            if node.summed:
                assert self._total, "a part of a split by row cannot run alone"
                self._results[node] = self._total(self._results[node])
        return [self._results[node] for node in self._graph.outputs]

    def _read(self, value: ops.Value) -> Array:
        return self._results[value.node][:, value.start : value.start + value.width]

    def _by_span(self, x: Array, output_rows: bool = False) -> list[tuple[Span, Array]]:
        ends = np.cumsum([len(span.positions(output_rows)) for span in self._spans])
        return list(zip(self._spans, np.split(x, ends[:-1]), strict=True))

    def _given(self) -> dict[int, Array]:
        """The step's given embeddings, by their rows."""
        firsts = np.cumsum([0] + [len(span.tokens) for span in self._spans[:-1]])
        spans = zip(firsts, self._spans, strict=True)
        return {first + at: np.array(row) for first, span in spans for at, row in span.given}

    def _matrix(self, weight: ops.Weight) -> Array:
        if weight not in self._matrices:
            own, scales = weight.computed, np.reshape(_values(weight.scales, 1.0), (-1, 1))
            tensor = own.values() if own else floats(self._source, weight.tensor, weight.format)
            tensor = tensor.reshape(len(scales), -1) * scales
            first, whole = weight.band or (0, weight.cols)
            rows = tensor.reshape(-1, whole)[weight.tensor_rows(), first : first + weight.cols]
            self._matrices[weight] = rows.astype(np.float64)
        return self._matrices[weight]

    def _epilogue(self, y: Array, epilogue: ops.Epilogue) -> Any:
        y = _activate(y, epilogue.activation) * epilogue.scale
        if epilogue.factor:
            y = y * _activate(self._read(epilogue.factor.x), epilogue.factor.activation)
        if epilogue.residual:
            y = y + self._read(epilogue.residual)
        total = epilogue.total_scale
        return y * (total.values() if isinstance(total, ops.Constant) else total)

    def _op(self, node: ops.Node) -> Any:
        match op := node.op:
            case ops.Embed():
                ids = [token for span in self._spans for token in span.tokens]
                given = self._given()
                return self._matrix(op.table)[[0 if r in given else t for r, t in enumerate(ids)]]
            case ops.Given():
                x = self._read(op.x).copy()
                for row, embedding in self._given().items():
                    x[row] = op.added * x[row] + embedding[op.start : op.start + node.width]
                return x
            case ops.Map():
                return self._read(op.x)
            case ops.Pick():
                parts = self._by_span(self._read(op.x))
                return np.concatenate([x[len(x) - span.output_rows :] for span, x in parts])
            case ops.Lookup():
                table = op.table.values().astype(np.float64).reshape(-1, op.width)
                places = [
                    span.rotary[row][op.axis] if span.rotary else at
                    for span in self._spans
                    for row, at in enumerate(span.positions(False))
                ]
                return table[np.minimum(places, len(table) - 1)]
            case ops.Pool():
                parts = self._by_span(self._read(op.x))
                pooled = [x.mean(axis=0) if op.mean else x[0] for _, x in parts]
                return np.repeat(pooled, [span.output_rows for span in self._spans], axis=0)
            case ops.Merge():
                taken = [
                    x[np.arange(span.output_rows * op.rows).clip(max=len(x) - 1)]
                    for span, x in self._by_span(self._read(op.x))
                ]
                merged = np.concatenate(taken).reshape(-1, op.rows, op.x.width)
                return merged.mean(axis=1) if op.mean else merged.reshape(-1, node.width)
            case ops.Gather():
                return self._read(op.x)[:, op.columns.values().astype(np.intp)]
            case ops.Normalize():
                return _norm(self._read(op.x), op.norm)
            case ops.LayerNorm():
                groups = self._read(op.x).reshape(-1, op.norm.group)
                centred = groups - groups.mean(axis=1, keepdims=True)
                return (_norm(centred, op.norm) + _values(op.bias, 0.0)).reshape(-1, node.width)
            case ops.Formula():
                own = [(s, at) for s in self._spans for at in s.positions(node.output_rows)]
                return _formula(op, [self._read(x) for x in op.operands], own)
            case ops.Ngrams():
                rows = [row for span in self._spans for row in _ngram_rows(op, span)]
                return self._matrix(op.table)[np.array(rows)].reshape(len(rows), -1)
            case ops.Select():
                return self._select(op)
            case ops.Matmul():
                x = _norm(self._read(op.x), op.norm)
                y = np.hstack([x @ self._matrix(w).T for w in op.weights]) + _values(op.bias, 0.0)
                return _join(y[:, : node.width], y[:, node.width :], op.gate) if op.gate else y
            case ops.HeadMatmul():
                x, cols = self._read(op.x), op.weight.cols
                heads = x.reshape(len(x), op.heads, -1)[..., :cols]
                matrices = self._matrix(op.weight).reshape(op.heads, -1, cols)
                return np.einsum("thc,hrc->thr", heads, matrices).reshape(len(x), -1)
            case ops.Attention():
                return self._attention(op, node.output_rows)
            case ops.Route():
                return _route(op, self._read(op.logits))
            case ops.Experts():
                return self._experts(op)
            case ops.Conv():
                return self._conv(op)
            case ops.Delta():
                return self._delta(op)
            case ops.Scan():
                return self._scan(op, node.width)
        raise NotImplementedError(op.kind)

    def _page(self, cache: ops.Cache, span: Span, position: int) -> Array:
        table = span.windowed_pages if cache.window else span.pages
        key = cache, table[position // PAGE]
        if key not in self._pages:
            self._pages[key] = np.zeros((PAGE, cache.heads, cache.head_size + cache.value_size))
        return self._pages[key]

    def _select(self, op: ops.Select) -> Array:
        """Here a page holds a key for every position."""
        q, k, out = self._read(op.q), self._read(op.k).astype(np.float16), []
        for span, rows in self._by_span(np.arange(len(k))):
            blank = np.zeros((PAGE, op.k.width))
            pages = [self._pages.setdefault((op.cache, page), blank.copy()) for page in span.pages]
            for row, at in zip(rows, span.positions(False), strict=True):
                pages[at // PAGE][at % PAGE] = k[row]
                keys = np.concatenate(pages)[op.block - 1 : at + 1 : op.block]
                scores = np.maximum(q[row].reshape(-1, op.k.width) @ keys.T, 0).sum(axis=0)
                best = np.flatnonzero(_ranks(scores) < op.budget)
                out.append(best if len(keys) > op.budget else np.arange(op.budget))
        return np.array(out, float)

    def _attention(self, op: ops.Attention, output_rows: bool) -> Array:
        cache = op.cache
        places = [(span, at) for span in self._spans for at in span.positions(output_rows)]
        positions = np.array([position for _, position in places])

        def heads(value: ops.Value, norm: ops.Norm | None, size: int) -> Any:
            return _norm(self._read(value), norm).reshape(len(positions), -1, size)

        def turned(value: ops.Value, norm: ops.Norm | None) -> Any:
            gain = None
            if norm and op.rope and op.rope.before_gains:
                norm, gain = replace(norm, gain=None), norm.gain
            x = _rotate(heads(value, norm, cache.head_size), places, op.rope)
            return x * _values(gain, 1.0)

        def latent(leading: ops.Value, norm: ops.Norm | None, tails: ops.Value) -> Any:
            x = heads(leading, norm, cache.value_size)
            ends = self._read(tails).reshape(*x.shape[:2], -1)
            ends = _rotate(ends[..., cache.value_size - cache.head_size :], places, op.rope)
            return np.concatenate([x, ends], axis=2)

        q = latent(op.q, None, op.q_tail) if op.q_tail else turned(op.q, op.q_norm)
        if growth := op.position_scale:
            q = (
                q
                * (1 + growth.beta * np.log1p((positions + growth.lead) // growth.period))[
                    :, None, None
                ]
            )
        new: Array = np.zeros(len(positions))
        if (write := op.write) and cache.latent:
            k = _stored(latent(write.v, write.k_norm, write.k), cache.quantized)
            new = np.concatenate([k, k[..., : cache.value_size]], axis=2)
        elif write:
            k = turned(write.k, write.k_norm)
            v = heads(write.v, write.v_norm, cache.value_size)
            new = np.concatenate([_stored(x, cache.quantized) for x in (k, v)], axis=2)
        out = []
        for span, rows in self._by_span(np.arange(len(q)), output_rows):
            stored = new[rows]
            if isinstance(cache, ops.Cache):
                for position, row in zip(positions[rows], stored if write else (), strict=False):
                    self._page(cache, span, position)[position % PAGE] = row
                end = span.positions(False).stop
                pages = [self._page(cache, span, at) for at in range(0, end, PAGE)]
                stored = np.concatenate(pages)[:end]
            out += [self._attend(op, span, q[rows], stored, rows)] if len(rows) else []
        return np.concatenate(out)

    def _attend(self, op: ops.Attention, span: Span, q: Array, stored: Array, rows: Array) -> Any:
        """`stored` has the K/V of every position up to the span's end, and `rows` are its rows."""
        cache, end = op.cache, len(stored)
        stored = stored.astype(np.float64).repeat(q.shape[1] // cache.heads, axis=1)
        k, v = np.split(stored.transpose(1, 0, 2), [cache.head_size], axis=2)
        scores = op.scale * q.transpose(1, 0, 2) @ k.transpose(0, 2, 1)
        own, keys = np.arange(end - len(q), end)[:, None], np.arange(end)
        ago, window = own - keys, cache.window or end
        if relative := op.relative:
            x = self._read(relative.x)[rows].reshape(*q.shape[:2], -1).transpose(1, 0, 2)
            by_distance = x @ relative.table.values().reshape(x.shape[2], -1)[:, ::-1]
            near = (ago >= 0) & (ago < by_distance.shape[2])
            scores += near * np.take_along_axis(by_distance, (near * ago)[None], axis=2)
            scores -= self._read(relative.baseline)[rows].T[..., None]
        if op.softcap:
            scores = _activate(scores, {"softcap": op.softcap})
        ahead = {"both_ways": window - 1, "by_span": end * span.both_ways}.get(op.mask, 0)
        behind = own % window + 1 if op.mask == "chunked" else window
        scores[:, (ago < -ahead) | (ago >= behind)] = -np.inf
        if blocks := op.blocks:
            chosen, whole = self._read(blocks.chosen)[rows], (own + 1) // blocks.size
            listed = (keys[:, None] // blocks.size == chosen[:, None]).any(axis=2)
            seen = listed | (keys >= whole * blocks.size) | (whole <= blocks.chosen.width)
            scores[:, ~seen] = -np.inf
        sinks = np.zeros_like(scores[..., :1]) + np.reshape(_values(op.sinks, -np.inf), (-1, 1, 1))
        shares = _softmax(np.concatenate([scores, sinks], axis=2))[..., :-1]
        return (shares @ v).transpose(1, 0, 2).reshape(len(q), -1)

    def _experts(self, op: ops.Experts) -> Array:
        x, logits = _norm(self._read(op.x), op.norm), self._read(op.logits)
        count = logits.shape[1]
        fused = ops.Route(op.logits, op.used, "softmax", op.renormalise)
        if op.selection_bias:
            fused = replace(fused, score="sigmoid", bias=op.selection_bias)
        shares = logits if op.routed else _route(fused, logits)
        chosen = _ranks(shares) < op.used
        shares = shares * _values(op.scales, 1.0)

        def project(projection: ops.Projection, expert: int, x: Array) -> Any:
            bias = np.zeros(projection.weight.rows) + _values(projection.bias, 0.0)
            matrix = self._matrix(projection.weight).reshape(count, -1, x.shape[1])[expert]
            return x @ matrix.T + bias.reshape(count, -1)[expert]

        out = np.zeros((len(x), op.down.weight.rows // count))
        for expert in range(count):
            rows = chosen[:, expert]
            up = project(op.up, expert, x[rows])
            if op.gate:
                inner = _join(project(op.gate, expert, x[rows]), up, op.join)
            else:
                inner = _activate(up, "squared_relu")
            out[rows] += shares[rows, expert, None] * project(op.down, expert, inner)
        return out

    def _state(self, state: ops.Recurrence, span: Span) -> Array:
        return (
            np.zeros(state.size) if span.slot_from is None else self._slots[state, span.slot_from]
        )

    def _conv(self, op: ops.Conv) -> Any:
        kernel, out = op.kernel.values().reshape(-1, op.taps), []
        for span, x in self._by_span(self._read(op.x)):
            rows = np.concatenate([self._state(op.state, span).reshape(op.taps - 1, -1), x])
            out.append(sum(kernel[:, tap] * rows[tap : tap + len(x)] for tap in range(op.taps)))
            self._slots[op.state, span.slot_to] = rows[len(x) :]
        return np.concatenate(out) + _values(op.bias, 0.0)

    def _scan(self, op: ops.Scan, width: int) -> Array:
        xbc, count = self._read(op.xbc), op.step.width
        x = xbc[:, :width].reshape(len(xbc), count, -1)
        groups = xbc[:, width:].reshape(len(xbc), 2, op.groups, op.state_size)
        b, c = groups.repeat(count // op.groups, axis=2).swapaxes(0, 1)
        step = np.logaddexp(0, self._read(op.step) + op.step_bias.values())
        kept, out = np.exp(op.decay.values() * step), x * op.skip.values()[:, None]
        for span, rows in self._by_span(np.arange(len(x))):
            state = self._state(op.state, span).reshape(count, -1, op.state_size)
            for t in rows:
                added = np.einsum("h,hp,hn->hpn", step[t], x[t], b[t])
                state = state * kept[t, :, None, None] + added
                out[t] += np.einsum("hpn,hn->hp", state, c[t])
            self._slots[op.state, span.slot_to] = state
        return np.reshape(out, (len(x), -1))

    def _delta(self, op: ops.Delta) -> Array:
        count, size = op.beta.width, op.head_size
        heads = self._read(op.qkv).reshape(-1, 2 * op.key_heads + count, size)
        units = heads / np.sqrt(np.sum(heads**2, axis=2, keepdims=True) + op.epsilon)
        key_head = np.arange(count) % op.key_heads
        q, k, v = (
            units[:, key_head] / size**0.5,
            units[:, op.key_heads + key_head],
            heads[:, -count:],
        )
        kept = np.exp(
            op.decay.values() * np.logaddexp(0, self._read(op.alpha) + op.alpha_bias.values())
        )
        rate, out = _sigmoid(self._read(op.beta)), np.zeros_like(v)
        for span, rows in self._by_span(np.arange(len(v))):
            state = self._state(op.state, span).reshape(count, size, size)
            for t in rows:
                state = state * kept[t, :, None, None]
                change = (v[t] - np.einsum("hk,hkv->hv", k[t], state)) * rate[t, :, None]
                state = state + k[t, :, :, None] * change[:, None, :]
                out[t] = np.einsum("hk,hkv->hv", q[t], state)
            self._slots[op.state, span.slot_to] = state
        return out.reshape(len(v), -1)
