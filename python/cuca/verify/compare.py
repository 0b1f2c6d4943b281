"""Runs one graph on a device and on its judge, and measures how far apart they come out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cuca._lower import target
from cuca._runtime.tuning import Tuning
from cuca.config import LocalModelConfig
from cuca.device import LocalDevice
from cuca.graph import Graph, Source
from cuca.graph.ops import NO_EPILOGUE, Experts, Input, Node, Uncached, Value, Weight
from cuca.verify.interpreter import Interpreter
from cuca.verify.operations import Case, Kit
from cuca.verify.steps import (
    Choice,
    Draw,
    Machine,
    Rows,
    Runner,
    Schedule,
    Span,
    limits_for,
    row_errors,
    steps,
    to_json,
)

Inputs = Iterable[tuple[list[Span], list[Rows]]]

# A prompt, single tokens, a second prompt beside them, and a batch.
CONVERSATION: Schedule = (
    [(0, 70, 24)],
    *[[(0, 1, 1)]] * 4,
    [(1, 21, 4), (0, 1, 1)],
    *[[(0, 1, 1), (1, 1, 1)]] * 3,
)
# An encoder's steps: a text alone, and several packed.
TEXTS: Schedule = ([(0, 60, 1)], [(1, 21, 1), (2, 1, 1), (3, 40, 1), (4, 7, 1)])


@dataclass(frozen=True)
class Check:
    """`error` is relative: the worst row's for an operation, and the median row's for logits."""

    name: str
    kind: str  # operation, sampler or model
    passed: bool
    error: float | None  # None where the device gave no finite result
    tolerance: float
    top1_agreement: float | None = None
    difference: str | None = None  # the first place that differs


class Comparison:
    """The config's device against the CPU engine; the CPU itself against the interpreter."""

    def __init__(self, native: Any, config: LocalModelConfig, tuning: Tuning | None = None) -> None:
        """`tuning` stands in for the card's own."""
        self.native, self.config, self.device = native, config, config.devices[0]
        self.tuning = tuning
        self.on_gpu = self.device != LocalDevice.cpu()

    def open(
        self, source: Source, graph: Graph, schedule: Schedule, on_host: Sequence[Weight] = ()
    ) -> Runner:
        """The graph on the device under test."""
        where = target(self.device, self.config)
        where = replace(where, tuning=self.tuning or where.tuning)
        return Runner(self.native, where, source, graph, limits_for(schedule), on_host)

    @contextmanager
    def _judge(self, source: Source, graph: Graph, schedule: Schedule) -> Iterator[Machine]:
        if not self.on_gpu:
            yield Interpreter(source, graph)
            return
        where = target(LocalDevice.cpu(), self.config)
        with Runner(self.native, where, source, graph, limits_for(schedule)) as runner:
            yield runner

    def _both(
        self,
        source: Source,
        graph: Graph,
        schedule: Schedule,
        inputs: Inputs,
        on_host: Sequence[Weight],
    ) -> list[list[tuple[Rows, Rows]]]:
        """For each output and each step, the device's rows and the judge's."""
        with (
            self.open(source, graph, schedule, on_host) as ours,
            self._judge(source, graph, schedule) as judge,
        ):
            results = [zip(ours.run(*step), judge.run(*step), strict=True) for step in inputs]
        return [list(output) for output in zip(*results, strict=True)]

    def operations(self, cases: dict[str, Case], schedule: Schedule) -> list[Check]:
        """All the cases, as one graph."""
        kit = Kit()
        graph = Graph.of(*(case.build(kit) for case in cases.values()))
        results = self._both(kit.source, graph, schedule, kit.steps(graph, schedule), kit.on_host)
        checks = []
        for (name, case), result in zip(cases.items(), results, strict=True):
            tolerance = case.tolerance * (1.5 if self.on_gpu else 1)  # both sides round
            errors = [row_errors(*pair) for pair in result]
            wrong = (
                f"row {rows.argmax()} of {len(rows)}, in step {step}"
                for step, rows in enumerate(errors)
                if rows.max(initial=0) > tolerance
            )
            place, worst = next(wrong, None), float(np.concatenate(errors).max())
            checks.append(
                Check(name, "operation", not place, _finite(worst), tolerance, None, place)
            )
        return checks

    def sampler(self, every_kernel: bool = False) -> Check:
        """`error` is the share of draws that differ from the host's on the same logits."""
        kinds = [
            Draw(),
            Draw(1.0, 64, 0.95),
            Draw(2.0, min_p=0.1),
            Draw(1.0, allowed=range(0, 3001, 7)),
        ]
        if every_kernel:
            chain = [{"top_n_sigma": 3.0}, {"typical_p": 0.8}, {"temperature": 2.0}]
            kinds += [
                Draw(4.0, top_p=0.9),
                Draw(filters=chain, logprobs=5),
                Draw(given=9, logprobs=0),
            ]
        draws = [replace(draw, key=(row, 7)) for row, draw in enumerate(kinds * 2)]
        kit, schedule = Kit(), [[(0, len(draws), len(draws))]]
        graph = Graph.of(kit.input(3001, output_rows=True) * 3.0)
        with self.open(kit.source, graph, schedule) as ours:
            (logits,) = ours.run(*next(kit.steps(graph, schedule)))
            ours.sample(draws)
            found = ours.collect()
        expected = self.native.sample_on_host(logits.tobytes(), logits.shape[1], to_json(draws))
        wrong = [row for row in range(len(draws)) if not _same_choice(found[row], expected[row])]
        place = f"the token of {draws[wrong[0]]}" if wrong else None
        return Check("sampler", "sampler", not wrong, len(wrong) / len(draws), 0.0, None, place)

    def model(
        self, name: str, source: Source, graph: Graph, text: Sequence[int], every_node: bool = False
    ) -> Check:
        """The logits. Where they differ, or with `every_node`, also each node on its own."""
        tolerance = _tolerance(graph.uses(Weight), 0.08)
        experts = [node.op for node in graph.nodes if isinstance(node.op, Experts)]
        if any(op.used < op.logits.width for op in experts):
            # Rounding sends some tokens to other experts. Nodes on their own are free of that.
            tolerance, every_node = 2 * tolerance, True
        tables = list(graph.footprint(self.native).tables)
        script = list(steps(_schedule(graph), graph, text))
        logits = self._both(source, graph, _schedule(graph), ((s, []) for s in script), tables)[0]
        error, place = _typical_error([row_errors(*pair) for pair in logits]), None
        if error > tolerance or every_node:
            node = self._first_wrong_node(source, graph, script, tables)
            place = (
                f"`{node.name}` ({node.op.kind})"
                if node
                else "the logits"
                if error > tolerance
                else None
            )
        found, expected = (
            np.concatenate(side).argmax(axis=1) for side in zip(*logits, strict=True)
        )
        agreement = float(np.mean(found == expected))
        return Check(name, "model", not place, _finite(error), tolerance, agreement, place)

    def _first_wrong_node(
        self, source: Source, graph: Graph, script: list[list[Span]], tables: Sequence[Weight]
    ) -> Node | None:
        """Every node gets the judge's operands, so no error is handed on from one to the next."""
        given = {node: replace(node, op=Input(), epilogue=NO_EPILOGUE) for node in graph.nodes}
        apart = [replace(node) for node in graph.nodes]
        for node in apart:
            node.rewrite(Value, lambda value: replace(value, node=given[value.node]))
        tested, judged = Graph(apart, apart), Graph(graph.nodes, graph.nodes)
        inputs, errors = tested.inputs, []
        with (
            self.open(source, tested, _schedule(graph), tables) as ours,
            self._judge(source, judged, _schedule(graph)) as judge,
        ):
            for spans in script:
                expected = dict(zip(given.values(), judge.run(spans), strict=True))
                found = ours.run(spans, [expected[node] for node in inputs])
                errors.append(list(map(row_errors, found, expected.values())))
        for node, by_step in zip(graph.nodes, zip(*errors, strict=True), strict=True):
            if _typical_error(by_step) > _tolerance(node.uses(Weight), 0.06):
                return node
        return None


def _tolerance(weights: Iterable[Weight], quantized: float) -> float:
    floats = {"F32": 0.01, "F16": 0.01, "BF16": 0.03}
    return max((floats.get(weight.format, quantized) for weight in weights), default=0.01)


def _finite(error: float) -> float | None:
    return error if np.isfinite(error) else None


def _schedule(graph: Graph) -> Schedule:
    return TEXTS if graph.uses(Uncached) else CONVERSATION


def _typical_error(by_step: Sequence[Rows]) -> float:
    """The median row's, in the prompt or in the steps after it, whichever is worse.

    A single row says little, since a near tie among experts may fall either way.
    """
    prompt, *later = by_step
    rest = np.concatenate(later)
    finite = np.isfinite(prompt).all() and np.isfinite(rest).all()
    return float(max(np.median(prompt), np.median(rest))) if finite else np.inf


def _same_choice(found: Choice, expected: Choice) -> bool:
    ours, theirs = dict(found[1]), dict(expected[1])
    same_tokens = (found[0], list(ours)) == (expected[0], list(theirs))
    return same_tokens and all(abs(ours[token] - theirs[token]) < 1e-3 for token in ours)
