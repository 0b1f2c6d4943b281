"""Steps for a backend, and the means to run them on one without the scheduler."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cuca._lower.spec import Target
from cuca.graph import Graph, Source
from cuca.graph.ops import Cache, Weight
from cuca.placement.limits import PAGE, Limits, pages_for

HISTORY = 7  # tokens in a span's `before`

Rows = NDArray[np.floating[Any]]
Choice = tuple[int | None, list[tuple[int, float]]]  # a token, and the log-probabilities asked for

# For each step and each of its spans: the sequence, its new tokens, and its output rows.
Schedule = Sequence[Sequence[tuple[int, int, int]]]


@dataclass
class Span:
    """As `rust/graph/src/step.rs` has it. The token `-1 - n` is what draw `n` last chose."""

    tokens: list[int]
    position: int = 0
    output_rows: int = 1
    pages: list[int] = field(default_factory=list)
    windowed_pages: list[int] = field(default_factory=list)
    slot_from: int | None = None
    slot_to: int = 0
    long_rope: bool = False
    rotary: list[list[int]] = field(default_factory=list)  # three positions for each token, or none
    both_ways: bool = False
    given: list[tuple[int, list[float]]] = field(default_factory=list)  # a token's index, its row
    before: list[int | None] = field(default_factory=list)  # `None` is a given embedding
    seeded: bool = False
    deferred: bool = False  # only on a GPU

    def positions(self, output_rows: bool) -> range:
        end = self.position + len(self.tokens)
        return range(end - self.output_rows if output_rows else self.position, end)


@dataclass
class Draw:
    """As `rust/graph/src/sampling.rs` has it."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: tuple[int, int] = (0, 0)
    adjustments: Sequence[tuple[int, float, float]] = ()  # token, penalty, bias
    allowed: Sequence[int] | None = None
    logprobs: int | None = None
    filters: Sequence[dict[str, Any]] = ()  # with any, they replace the first four fields
    given: int | None = None


def to_json(items: Sequence[Span] | Sequence[Draw]) -> str:
    return json.dumps([vars(item) for item in items], default=list)


class Machine(Protocol):
    """A backend, or the interpreter."""

    def run(self, spans: Sequence[Span], inputs: Sequence[Rows] = ()) -> list[Rows]:
        """Runs one step, and gives the graph's outputs."""


class Runner:
    """A graph on a device."""

    def __init__(
        self,
        native: Any,
        target: Target,
        source: Source,
        graph: Graph,
        limits: Limits,
        on_host: Sequence[Weight] = (),
    ) -> None:
        self._widths = [node.width for node in graph.outputs]
        self._native = native.Runner(graph.to_native(native, source, on_host), limits, target)

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self._native.close()

    def forward(self, spans: Sequence[Span], inputs: Sequence[Rows] = ()) -> None:
        self._native.forward(to_json(spans), [x.astype(np.float32).tobytes() for x in inputs])

    def read(self, output: int = 0) -> Rows:
        return np.frombuffer(self._native.read(output), np.float32).reshape(
            -1, self._widths[output]
        )

    def run(self, spans: Sequence[Span], inputs: Sequence[Rows] = ()) -> list[Rows]:
        self.forward(spans, inputs)
        return [self.read(output) for output in range(len(self._widths))]

    def sample(self, draws: Sequence[Draw]) -> None:
        self._native.sample(to_json(draws))

    def collect(self) -> list[Choice]:
        choices: list[Choice] = self._native.collect()
        return choices

    def keep(self, guesses: dict[int, list[int]]) -> None:
        """The guesses of the deferred spans to keep, by their first output row."""
        self._native.keep(list(guesses.items()))

    def expert_uses(self) -> tuple[int, int]:
        """The hits and the misses of a GPU's cache of experts."""
        uses: tuple[int, int] = self._native.expert_uses()
        return uses

    def seconds(self) -> float:
        """What the latest step's kernels take on a GPU. It spoils that step's state and outputs."""
        return float(sum(kernel["seconds"] for kernel in json.loads(self._native.profile())))

    def copy_page(self, source: int, to: int, windowed: bool = False) -> None:
        self._native.copy_page(windowed, source, to)


def limits_for(schedule: Schedule) -> Limits:
    """Room for `steps(schedule, ...)`."""
    lengths: dict[int, int] = {}
    for sequence, count, _ in (span for step in schedule for span in step):
        lengths[sequence] = lengths.get(sequence, 0) + count
    pages = sum(map(pages_for, lengths.values())) + 1
    return Limits(
        context=max(lengths.values()),
        tokens=max(sum(count for _, count, _ in step) for step in schedule),
        output_rows=max(sum(output_rows for _, _, output_rows in step) for step in schedule),
        sequences=max(map(len, schedule)),
        pages=pages,
        windowed_pages=pages,
        slots=2 * max(lengths) + 2,
    )


def steps(schedule: Schedule, graph: Graph, text: Sequence[int]) -> Iterator[list[Span]]:
    """The spans of each step, with shuffled pages and with slots that change every other step.

    Each sequence reads `text` round and round, from its own start. Pages behind every window are
    swapped for another, as the scheduler may.
    """
    random, limits = np.random.default_rng(0), limits_for(schedule)
    windows = [cache.window for cache in graph.uses(Cache)]
    widest = max(filter(None, windows), default=0)
    free = [random.permutation(limits.pages).tolist() for _ in range(2)]
    latest: dict[int, Span] = {}
    for number, step in enumerate(schedule):
        for sequence, count, output_rows in step:
            before = latest.get(sequence)
            start = before.positions(False).stop if before else 0
            tables = [[*before.pages], [*before.windowed_pages]] if before else [[], []]
            for table, pool, used in zip(tables, free, (None in windows, widest), strict=True):
                while used and len(table) < pages_for(start + count):
                    table.append(pool.pop())
            behind = max(0, start + 1 - widest) // PAGE if widest else 0
            tables[1][:behind] = [free[1][0]] * behind
            tokens = [text[(29 * sequence + at) % len(text)] for at in range(start, start + count)]
            slots = before.slot_to if before else None, 2 * sequence + number // 2 % 2
            latest[sequence] = Span(tokens, start, output_rows, tables[0], tables[1], *slots)
            if before:
                latest[sequence].before = [*before.before, *before.tokens][-HISTORY:]
        yield [latest[sequence] for sequence, _, _ in step]


def row_errors(found: Rows, expected: Rows) -> Rows:
    """`|found - expected| / |expected|` for each row; infinite where `found` is not finite."""
    if found.shape != expected.shape:
        return np.full(max(len(expected), 1), np.inf)
    expected = expected.astype(np.float64)
    sizes = np.linalg.norm(expected, axis=1)
    floor = 0.1 * sizes.mean() + 1e-30 if len(sizes) else 1.0  # a row may cancel to nearly nothing
    errors: Rows = np.linalg.norm(found - expected, axis=1) / np.maximum(sizes, floor)
    return np.where(np.isfinite(errors), errors, np.inf)
