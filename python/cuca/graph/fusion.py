"""The fixed rules that fold a traced graph into few, coarse nodes. None changes the mathematics."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from cuca.graph.ops import (
    NO_EPILOGUE,
    Attention,
    Constant,
    Epilogue,
    Experts,
    Factor,
    Gate,
    Input,
    Map,
    Matmul,
    Node,
    Norm,
    Normalize,
    Pick,
    Route,
    Value,
    Weight,
)
from cuca.graph.program import Graph

_ROW_ALIGNMENT = 4  # of every weight of a product but its last


def fuse(graph: Graph) -> None:
    for rule in (
        _absorb_routes,
        _absorb_norms,
        _join_gates,
        _absorb_factor_activations,
        _regroup_sums,
        _absorb_maps,
        _merge_products,
    ):
        rule(graph)
        _drop_dead(graph)


def pick_rows(graph: Graph, whole: int = 0) -> None:
    """Leaves only the output rows to every node that writes no state and feeds none.

    The last `whole` outputs keep all their rows too.
    """
    end = len(graph.outputs) - whole
    on_all_rows = {node for node in graph.inputs if not node.output_rows}.union(graph.outputs[end:])
    for node in reversed(graph.nodes):
        if node.op.needs_every_token or node in on_all_rows:
            on_all_rows.add(node)
            on_all_rows.update(value.node for value in node.uses(Value))
    late = [node for node in graph.nodes if node not in on_all_rows]
    wanted: dict[Node, list[Value]] = defaultdict(list)
    for value in (*Graph(late, []).uses(Value), *(node.value for node in graph.outputs[:end])):
        if value.node in on_all_rows:
            wanted[value.node].append(value)

    picks: dict[Node, tuple[Node, int]] = {}  # with the first column that it holds
    nodes: list[Node] = []

    def pick(value: Value) -> Value:
        source = value.node
        if source not in wanted:
            return value
        if source not in picks:
            start = min(view.start for view in wanted[source])
            width = max(view.start + view.width for view in wanted[source]) - start
            op = Pick(Value(source, start, width))
            nodes.append(
                Node(
                    f"{source.name}.pick",
                    op,
                    width,
                    nodes[-1].layer if nodes else -1,
                    output_rows=True,
                )
            )
            picks[source] = nodes[-1], start
        node, start = picks[source]
        return Value(node, value.start - start, value.width)

    # The nodes on output rows come last, so a step with no output rows just stops early.
    nodes += [node for node in graph.nodes if node in on_all_rows]
    for node in late:
        node.rewrite(Value, pick)
        node.output_rows = True
        nodes.append(node)
    graph.outputs[:end] = [pick(node.value).node for node in graph.outputs[:end]]
    graph.nodes = nodes


def _drop_dead(graph: Graph) -> None:
    live = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node in live:
            live.update(value.node for value in node.uses(Value))
    graph.nodes = [node for node in graph.nodes if node in live]


def _absorb_routes(graph: Graph) -> None:
    """Experts take a plain softmax, or sigmoids with a bias, in their first product's kernel."""
    for node in graph.nodes:
        op = node.op
        if not (isinstance(op, Experts) and op.routed and op.logits.is_whole):
            continue
        route, epilogue = op.logits.node.op, op.logits.node.epilogue
        if isinstance(route, Route) and epilogue == NO_EPILOGUE:
            logits, renormalise = route.logits, route.renormalise
            if route == Route(logits, op.used, "softmax", renormalise):
                node.op = replace(op, logits=logits, renormalise=renormalise, routed=False)
            elif route.bias and route == Route(logits, op.used, "sigmoid", renormalise, route.bias):
                node.op = replace(
                    op,
                    logits=logits,
                    renormalise=renormalise,
                    routed=False,
                    selection_bias=route.bias,
                )


def _before_norm(x: Value, group: int) -> tuple[Value, Norm | None]:
    """The operand and the norm that give `x`, where it is a norm of that group size."""
    op = x.node.op
    if (
        isinstance(op, Normalize)
        and op.norm.group == group
        and (op.norm.gain is None or op.norm.gain.size == group)
        and x.is_whole
        and x.node.epilogue == NO_EPILOGUE
    ):
        return op.x, op.norm
    return x, None


def _absorb_norms(graph: Graph) -> None:
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Matmul | Experts) and op.norm is None:
            x, norm = _before_norm(op.x, op.x.width)
            node.op = replace(op, x=x, norm=norm)
        elif isinstance(op, Attention):
            size, write = op.cache.head_size, op.write
            if write and write.k_norm is None and write.v_norm is None:
                k, k_norm = _before_norm(write.k, size)
                v, v_norm = _before_norm(write.v, op.cache.value_size)
                write = replace(write, k=k, v=v, k_norm=k_norm, v_norm=v_norm)
            q, q_norm = (op.q, op.q_norm) if op.q_norm else _before_norm(op.q, size)
            node.op = replace(op, q=q, q_norm=q_norm, write=write)


def _is_private(x: Value, readers: Counter[Node]) -> bool:
    """Whether `x` is a whole result that nothing else reads."""
    return x.is_whole and readers[x.node] == 1 and not isinstance(x.node.op, Input)


def _plain_product(node: Node) -> Matmul | None:
    op = node.op
    return (
        op if isinstance(op, Matmul) and op.gate is None and node.epilogue == NO_EPILOGUE else None
    )


def _before_activation(x: Value, readers: Counter[Node]) -> Factor:
    op, epilogue = x.node.op, x.node.epilogue
    if (
        isinstance(op, Map)
        and epilogue == Epilogue(epilogue.activation)
        and _is_private(x, readers)
    ):
        return Factor(op.x, epilogue.activation)
    return Factor(x)


def _joined_biases(products: Sequence[Matmul]) -> Constant | None:
    if not any(product.bias for product in products):
        return None
    parts = [(p.bias, sum(weight.rows for weight in p.weights)) for p in products]
    return Constant(
        sum(rows for _, rows in parts),
        lambda: np.concatenate([bias.values() if bias else np.zeros(n) for bias, n in parts]),
    )


def _join_gates(graph: Graph) -> None:
    """`silu(x·G) * (x·U)` becomes one product, and so does the same with GELU."""
    readers = graph.readers()
    for node in graph.nodes:
        factor = node.epilogue.factor
        if not (
            isinstance(node.op, Map)
            and factor
            and node.epilogue == Epilogue(factor=Factor(factor.x))
        ):
            continue
        for activated, other in ((node.op.x, factor.x), (factor.x, node.op.x)):
            gated = _before_activation(activated, readers)
            gate, up = _plain_product(gated.x.node), _plain_product(other.node)
            if (
                gate
                and up
                and gated.activation in ("silu", "gelu")
                and (gate.x, gate.norm, gated.x.width) == (up.x, up.norm, other.width)
                and len(gate.weights) == len(up.weights) == 1
                and node.width % _ROW_ALIGNMENT == 0
                and _is_private(gated.x, readers)
                and _is_private(other, readers)
            ):
                weights, bias = gate.weights + up.weights, _joined_biases((gate, up))
                join: Gate = "silu" if gated.activation == "silu" else "gelu"
                node.op, node.epilogue = Matmul(gate.x, weights, gate.norm, bias, join), NO_EPILOGUE
                break


def _absorb_factor_activations(graph: Graph) -> None:
    """Leaves a factor's producer without an epilogue, so that it can merge with its siblings."""
    readers = graph.readers()
    for node in graph.nodes:
        if node.epilogue.factor and node.epilogue.factor.activation is None:
            node.epilogue = replace(
                node.epilogue, factor=_before_activation(node.epilogue.factor.x, readers)
            )


def _terms(node: Node) -> tuple[Value, Value] | None:
    residual = node.epilogue.residual
    if isinstance(node.op, Map) and residual and node.epilogue == Epilogue(residual=residual):
        return node.op.x, residual
    return None


def _regroup_sums(graph: Graph) -> None:
    """`x + (a + b)` becomes `b + (a + x)`, where each sum can be the epilogue of its first term."""
    readers = graph.readers()
    for node in graph.nodes:
        if not (outer := _terms(node)):
            continue
        x, inner = sorted(outer, key=lambda value: value.node.serial)
        if _is_private(inner, readers) and (terms := _terms(inner.node)):
            a, b = sorted(terms, key=lambda value: value.node.serial)
            if x.node.serial < a.node.serial:
                inner.node.op, inner.node.epilogue = Map(a), Epilogue(residual=x)
                node.op, node.epilogue = Map(b), Epilogue(residual=inner)


def _chained(first: Epilogue, then: Epilogue) -> Epilogue | None:
    """One epilogue that does `first` and `then`, if there is one."""
    if first == NO_EPILOGUE:
        return then
    if then.activation:
        return None
    if first.residual is None and first.total_scale == 1 and not (first.factor and then.factor):
        factor, scale = first.factor or then.factor, first.scale * then.scale
        return Epilogue(first.activation, factor, scale, then.residual, then.total_scale)
    if first.total_scale == 1 and then.factor is None and then.residual is None:
        return replace(first, total_scale=then.total_scale * then.scale)
    return None


def _readings(x: Value, epilogue: Epilogue) -> Iterator[tuple[Value, Epilogue]]:
    """A map as it stands and, for a sum or a product, with its operands swapped."""
    yield x, epilogue
    if epilogue.residual and epilogue == Epilogue(residual=epilogue.residual):
        yield epilogue.residual, Epilogue(residual=x)
    elif (
        epilogue.factor
        and epilogue == Epilogue(factor=epilogue.factor)
        and epilogue.factor.x.width == x.width
    ):
        yield epilogue.factor.x, Epilogue(epilogue.factor.activation, Factor(x))


def _absorb_maps(graph: Graph) -> None:
    """A map takes over the operation that made its operand, and so becomes that one's epilogue."""
    readers = graph.readers()
    attentions = [(n.serial, n.op.cache) for n in graph.nodes if isinstance(n.op, Attention)]
    for node in graph.nodes:
        if not isinstance(node.op, Map):
            continue
        for x, epilogue in sorted(
            _readings(node.op.x, node.epilogue), key=lambda r: -r[0].node.serial
        ):
            producer, op = x.node, x.node.op
            chained = _chained(producer.epilogue, epilogue)
            overtaken = isinstance(op, Attention) and any(
                producer.serial < serial < node.serial and cache is op.cache
                for serial, cache in attentions
            )
            if (
                chained
                and _is_private(x, readers)
                and producer.layer == node.layer
                and not overtaken
            ):
                node.name, node.op, node.epilogue = producer.name, op, chained
                break


def _rejoined(weights: Sequence[Weight]) -> tuple[Weight, ...]:
    """Neighbouring rows of one tensor are one weight again."""
    joined = [weights[0]]
    for weight in weights[1:]:
        last = joined[-1]
        if last.run == last.stride and weight == replace(
            last, start=last.start + last.rows, rows=weight.rows
        ):
            joined[-1] = replace(last, rows=last.rows + weight.rows)
        else:
            joined.append(weight)
    return tuple(joined)


def _merge_products(graph: Graph) -> None:
    """A layer's products of one input become one node, whose columns their readers share out."""
    groups: dict[object, dict[Node, Matmul]] = defaultdict(dict)
    for node in graph.nodes:
        if (op := _plain_product(node)) and node not in graph.outputs:
            groups[op.x, op.norm, node.layer][node] = op
    moved: dict[Node, Value] = {}
    merged: dict[Node, Node] = {}  # takes the place of the group's first
    for group in groups.values():
        aligned = [node for node in group if node.width % _ROW_ALIGNMENT == 0]
        members = aligned + [node for node in group if node not in aligned][:1]
        if len(members) < 2:
            continue
        products, first = [group[n] for n in members], min(members, key=lambda n: n.serial)
        weights = _rejoined([weight for product in products for weight in product.weights])
        op = replace(products[0], weights=weights, bias=_joined_biases(products))
        names = dict.fromkeys(
            [first.name, *(n.name.rpartition(".")[2] for n in members if n.name != first.name)]
        )
        widths = [node.width for node in members]
        merged[first] = replace(first, name="+".join(names), op=op, width=sum(widths))
        moved.update(zip(members, merged[first].value.split(widths), strict=True))

    def follow(x: Value) -> Value:
        return moved[x.node][x.start : x.start + x.width] if x.node in moved else x

    graph.nodes = [merged.get(node, node) for node in graph.nodes]
    for node in graph.nodes:
        if any(value.node in moved for value in node.uses(Value)):
            node.rewrite(Value, follow)
