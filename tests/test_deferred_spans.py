"""On a GPU, recurrent state takes in just the guesses that the draws accept."""

from dataclasses import replace

import numpy as np
import pytest

from backends import KERNELS, runner
from cuca import ConfigError
from cuca.graph import Graph, ops
from cuca.placement import Limits
from cuca.verify.interpreter import Interpreter
from cuca.verify.operations import CASES, Kit
from cuca.verify.operations.kit import emit
from cuca.verify.steps import Draw, Span, row_errors

pytestmark = pytest.mark.skipif(KERNELS != "tuned", reason="SKIP: only tuned kernels defer")

LIMITS = Limits(
    context=256, tokens=64, output_rows=40, sequences=4, pages=4, windowed_pages=4, slots=5
)
DRAWN, WRONG = 1, 2
DRAW = Draw()  # of logits that peak at `DRAWN`

# For each step and each of its spans: its two slots, its rows, and, if it is deferred, how many of
# those are kept.
STEPS = [
    [(None, 0, 5, None), (None, 1, 3, None), (None, 2, 1, None)],
    [(0, 0, 6, 6), (1, 3, 4, 1), (2, 2, 3, 2)],
    [(0, 0, 1, None), (3, 3, 2, 2), (2, 2, 5, 0)],
    [(3, 3, 17, 17)],  # longer than a run of the kernels for prompts
    [(1, 1, 20, None), (0, 4, 18, 12), (3, 3, 10, 3)],
    [(0, 0, 2, None), (4, 4, 1, None), (3, 3, 2, None), (2, 2, 1, None)],
]


def layers(name):
    """Logits to draw from, and then two layers, which share their buffers."""
    kit = Kit()
    outputs = [emit(ops.Pick(kit.input(4)), 4), CASES[name].build(kit), CASES[name].build(kit)]
    return kit, Graph.of(*outputs)


def span(slot_from, slot_to, rows, deferred=False):
    own = Span([0] * rows, output_rows=rows if deferred else 1, deferred=deferred)
    return replace(own, slot_from=slot_from, slot_to=slot_to)


@pytest.mark.parametrize(
    "name", ["conv-4", "conv-2", "delta-128", "delta-48", "delta-20", "scan", "scan-odd"]
)
def test_state_goes_on_from_the_accepted_guesses(gpu_device, name):
    (kit, graph), random = layers(name), np.random.default_rng(0)
    reference = Interpreter(kit.source, graph)
    with runner(kit.source, graph, LIMITS) as backend:
        for number, step in enumerate(STEPS):
            spans = [span(*own, kept is not None) for *own, kept in step]
            count = sum(len(own.tokens) for own in spans)
            inputs = [random.standard_normal((count, x.width), np.float32) for x in graph.inputs]
            inputs[0][:, DRAWN] = 100
            found, guesses, first, draw = backend.run(spans, inputs), {}, 0, 0
            for own, (slot_from, slot_to, rows, kept) in zip(spans, step, strict=True):
                given = [x[first : first + rows] for x in inputs]
                spare = slot_to if kept is None else LIMITS.slots
                wanted = reference.run([span(slot_from, spare, rows)], given)
                for ours, theirs in zip(found[1:], wanted[1:], strict=True):
                    errors = row_errors(ours[first : first + rows], theirs)
                    assert errors.max() <= CASES[name].tolerance, f"step {number}, slot {slot_to}"
                if kept:
                    reference.run([span(slot_from, slot_to, kept)], [x[:kept] for x in given])
                    guesses[draw] = [WRONG if at == kept else DRAWN for at in range(1, rows)]
                first, draw = first + rows, draw + own.output_rows
            backend.sample([DRAW] * draw)
            backend.keep(guesses)
            backend.collect()


def test_what_would_leave_the_journals_is_refused(gpu_device):
    kit, graph = layers("conv-2")

    def forward(*spans):
        count = sum(len(own.tokens) for own in spans)
        backend.forward(spans, [np.ones((count, x.width)) for x in graph.inputs])

    with runner(kit.source, graph, LIMITS) as backend:
        with pytest.raises(ConfigError, match="too many deferred rows"):
            forward(span(0, 0, 20, True), span(1, 1, 17, True))
        for bad in (span(None, 0, 3, True), span(0, 0, 1, True)):
            with pytest.raises(ConfigError, match="next token and its guesses"):
                forward(bad)
        refusals = [(4, 0, 0, "not deferred"), (4, 1, 3, "too many guesses"), (3, 1, 2, "no draws")]
        for draws, row, guesses, why in refusals:
            forward(span(None, 0, 2), span(1, 1, 3, True))
            backend.sample([DRAW] * draws)
            with pytest.raises(ConfigError, match=why):
                backend.keep({row: [DRAWN] * guesses})
            backend.collect()
