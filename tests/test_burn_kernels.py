"""`kernels="burn"` against the float64 interpreter, at the accuracy of f32."""

from unittest import mock

import pytest

from cuca import ConfigError
from cuca._lower.spec import Target
from cuca._runtime import native_for
from cuca.graph import Graph, ops
from cuca.verify import interpreter
from cuca.verify.operations import CASES, Case, Kit
from cuca.verify.steps import Runner, limits_for, row_errors

# A key or a value may round to the next f16, where the interpreter's did not.
F32, ATTENTION = 2e-5, 2e-4


def several_slices(kit):
    weight = kit.weight("Q5_K", 4300, 2048)
    return ops.emit("product", ops.Matmul(kit.input(2048), (weight,)), 4300)


def several_blocks_of_queries(kit):
    q, k, v = kit.input(68 * 16).split([64 * 16, 32, 32])
    op = ops.Attention(q, ops.Cache(2, 16, 300), ops.CacheWrite(k, v), 0.25, None)
    return ops.emit("attention", op, q.width)


SLOW = ("long", "deep", "experts-Q4_K", "experts-60", "512", "128")
LACKING = (
    "select",
    "select-3",
    "attention-sparse-32",
    "attention-sparse-256",
    "attention-relative-32",
)
OWN_CASES = {
    **{
        name: case
        for name, case in CASES.items()
        if name not in LACKING and not any(word in name for word in SLOW)
    },
    "matmul-slices": Case(several_slices, F32, [[(0, 2, 1)]]),
    "attention-blocks": Case(several_blocks_of_queries, ATTENTION, [[(0, 380, 1)]]),
}


def expected_rows(kit, graph, steps, nudge):
    """The interpreter's result for each step, where it stores keys and values times `nudge`."""
    stored, reference = interpreter._stored, interpreter.Interpreter(kit.source, graph)
    with mock.patch.object(interpreter, "_stored", lambda x, cache: stored(x * nudge, cache)):
        return [reference.run(*step)[0] for step in steps]


@pytest.mark.parametrize("name", OWN_CASES)
def test_burn_is_exact(gpu_device, name):
    case, kit = OWN_CASES[name], Kit()
    graph = Graph.of(case.build(kit))
    steps, limits = list(kit.steps(graph, case.schedule[:3])), limits_for(case.schedule)
    # A block's scale that lies between two halves, as far as f32 can tell, may round to either.
    nudges = (1 - 3e-7, 1 + 3e-7) if name.startswith("attention-q8_0") else (1,)
    references = [expected_rows(kit, graph, steps, nudge) for nudge in nudges]
    target = Target(str(gpu_device), "burn")
    with Runner(native_for(gpu_device), target, kit.source, graph, limits) as backend:
        for step, *expected in zip(steps, *references, strict=True):
            found = backend.run(*step)[0]
            error = min(row_errors(found, rows).max() for rows in expected)
            assert error < (ATTENTION if "attention" in name else F32)


@pytest.mark.parametrize("name", ["attention-sparse-32", "attention-relative-32"])
def test_what_burn_lacks_is_refused_at_load(gpu_device, name):
    kit, target = Kit(), Target(str(gpu_device), "burn")
    graph, limits = Graph.of(CASES[name].build(kit)), limits_for(CASES[name].schedule)
    with pytest.raises(ConfigError, match='use kernels="tuned"'):
        Runner(native_for(gpu_device), target, kit.source, graph, limits)
