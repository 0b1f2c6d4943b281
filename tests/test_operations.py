"""Each operation of the backend under test against the float64 interpreter.

`-k attention`, `-k format-Q4_K` and the like select cases. On a GPU each compiles its own kernels.
"""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from backends import DEVICE, runner
from cuca import ConfigError, _native
from cuca.graph import Graph, fusion, ops
from cuca.placement import Limits
from cuca.verify.interpreter import Interpreter
from cuca.verify.operations import CASES, INT8, Kit
from cuca.verify.operations.products import chain, matmul
from cuca.verify.steps import Draw, Span, limits_for, row_errors, to_json
from cuca.verify.tensors import FORMATS, block_of, kind_of

pytestmark = [pytest.mark.gpu] if DEVICE.required_feature else []

ROOMY = Limits(
    context=256, tokens=100, output_rows=40, sequences=40, pages=6, windowed_pages=6, slots=4
)


def build(name):
    kit = Kit()
    return kit, Graph.of(CASES[name].build(kit))


@pytest.mark.parametrize("name", CASES)
def test_operation(name):
    case, (kit, graph) = CASES[name], build(name)
    reference, failures = Interpreter(kit.source, graph), []
    with runner(kit.source, graph, limits_for(case.schedule), kit.on_host) as backend:
        for number, (spans, inputs) in enumerate(kit.steps(graph, case.schedule)):
            (found,), (expected,) = backend.run(spans, inputs), reference.run(spans, inputs)
            errors = row_errors(found, expected)
            if len(bad := np.flatnonzero(errors > case.tolerance)):
                row = errors.argmax()
                failures.append(
                    f"step {number}: {len(bad)} of {len(errors)} rows, such as {bad[:8]}; row "
                    f"{row} is off by {errors[row]:.2g}: {found[row:][:1, :4]} "
                    f"for {expected[row:][:1, :4]}"
                )
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("name", ["matmul-huge-Q4_K", "matmul-huge-F16", "experts-huge"])
def test_activations_past_f16s_range_hold_at_every_batch_size(name):
    kit, graph = build(name)
    schedule = [[(0, rows, 1)] for rows in (1, 63, 64, 512)]
    reference = Interpreter(kit.source, graph)
    with runner(kit.source, graph, limits_for(schedule)) as backend:
        for spans, inputs in kit.steps(graph, schedule):
            (found,), (expected,) = backend.run(spans, inputs), reference.run(spans, inputs)
            assert np.isfinite(found).all()
            assert row_errors(found, expected).max() <= CASES[name].tolerance


def test_the_tolerance_tells_a_quantized_cache_from_f16():
    results = []
    for name in ("attention-128", "attention-q8_0-128"):
        kit, graph = build(name)
        results += Interpreter(kit.source, graph).run(*next(kit.steps(graph, CASES[name].schedule)))
    assert np.median(row_errors(*results)) > 1.5 * CASES[name].tolerance


@pytest.mark.parametrize("name", ["attention-64", "attention-window", "attention-q8_0-80"])
def test_a_copied_page_continues_the_sequence(name):
    kit, graph = build(name)
    inputs = [np.random.default_rng(0).standard_normal((95, x.width)) for x in graph.inputs]

    def span(start, end, pages):
        return [Span([0] * (end - start), start, 1, pages, pages)], [x[start:end] for x in inputs]

    with runner(kit.source, graph, ROOMY) as backend:
        backend.run(*span(0, 90, [4, 1]))
        backend.copy_page(1, 3, windowed="window" in name)
        original = backend.run(*span(90, 95, [4, 1]))
        backend.run(*span(0, 60, [1]))  # the source page goes to another sequence
        np.testing.assert_array_equal(backend.run(*span(90, 95, [4, 3])), original)


@pytest.mark.parametrize(
    "name", [name for name in CASES if name.startswith(("format", "matmul", "experts"))]
)
def test_streamed_weights_give_what_resident_ones_do(gpu_device, monkeypatch, name):
    monkeypatch.setenv("CUCA_STREAM_TOKENS", "1")
    (kit, graph), schedule = build(name), CASES[name].schedule
    step, results = next(kit.steps(graph, schedule)), []
    for host_nodes in ([], [len(graph.nodes) - 1]):
        with runner(kit.source, graph, limits_for(schedule), host_nodes=host_nodes) as backend:
            results += backend.run(*step)
    np.testing.assert_array_equal(*results)


def test_no_tile_size_overflows(gpu_device):
    """A card's larger tiles serve only products that fill it."""
    rows, most = (72, 64) if "software" in str(gpu_device) else (8200, 4096)
    kit = Kit()
    x = kit.input(512, shape=lambda x: 1e5 * x)
    graph = Graph.of(ops.emit("product", ops.Matmul(x, (kit.weight("Q4_K", rows, 512),)), rows))
    sizes = (1, 2, 7, 13, 32, 63, 64, 128, 250, 512, 1000, 4096)
    schedule = [[(0, size, 1)] for size in sizes if size <= most]
    reference = Interpreter(kit.source, graph)
    with runner(kit.source, graph, limits_for(schedule)) as backend:
        for step in kit.steps(graph, schedule):
            assert row_errors(backend.run(*step)[0], reference.run(*step)[0]).max() < INT8


@pytest.mark.parametrize(
    "build",
    [
        lambda kit: matmul(kit, [("Q4_K", 1000), ("Q6_K", 1000)], 8192),
        lambda kit: matmul(kit, [("Q4_K", 1000)] * 2, 8192, "silu"),
        lambda kit: chain(kit, 2016, 8192),
    ],
    ids=["mixed", "gated", "summed by the next"],
)
def test_a_product_that_is_split_along_its_columns(gpu_device, build):
    if "software" in str(gpu_device):
        pytest.skip("its small cases are split already")
    kit = Kit()
    graph = Graph.of(build(kit))
    schedule = [[(0, size, 1)] for size in (13, 32, 50, 128, 250)]
    reference = Interpreter(kit.source, graph)
    with runner(kit.source, graph, limits_for(schedule)) as backend:
        for step in kit.steps(graph, schedule):
            assert row_errors(backend.run(*step)[0], reference.run(*step)[0]).max() < INT8


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "sizes",
    [{"latency": 10**6}, {"core_planes": [4, 4], "step": [0, 0], "latency": 0}],
    ids=["wgmma", "32 rows a team"],
)
def test_tiles_for_a_batch_read_rows_that_end_within_a_step(gpu_device, monkeypatch, name, sizes):
    """So small a product would go to the kernel for a few tokens, with 16 rows a team."""
    if gpu_device.backend != "cuda":
        pytest.skip("only CUDA has those tiles")
    tiles = json.loads((Path(__file__).parents[1] / "rust/gpu/src/device/tiles.json").read_text())
    tiles["mma_small_batch"] |= sizes
    tiles["wgmma_costs"]["sum"] = 10**5
    monkeypatch.setenv("CUCA_GPU_TILES", json.dumps(tiles))
    kit, cols = Kit(), 19 * max(64, block_of(kind_of(name))[0])
    graph, schedule = Graph.of(matmul(kit, [(name, 300)], cols)), [[(0, 16, 1)]]
    with runner(kit.source, graph, limits_for(schedule)) as backend:
        step = next(kit.steps(graph, schedule))
        (found,), (expected,) = backend.run(*step), Interpreter(kit.source, graph).run(*step)
    assert row_errors(found, expected).max() < CASES[f"format-{name}"].tolerance


def test_each_launch_keeps_its_scalars_when_replays_have_pinned_the_whole_cache_of_them():
    """See `add_spare_scalars`. Each scale comes thrice, so repeats straddle the submissions."""
    kit = Kit()
    x = kit.input(8)
    for number in range(3 * 520):
        scale = (1 + number // 3 / 1024) ** (-1) ** (number // 3)
        x = ops.emit("scaled", ops.Map(x), 8, epilogue=ops.Epilogue(scale=scale))
    graph, schedule = Graph.of(x), [[(0, 5, 1)], [(0, 3, 1)]]
    reference = Interpreter(kit.source, graph)
    with runner(kit.source, graph, limits_for(schedule)) as backend:
        for step in kit.steps(graph, schedule):
            assert row_errors(backend.run(*step)[0], reference.run(*step)[0]).max() < 1e-4


@pytest.mark.parametrize("name", ["conv-4", "delta-48"])
def test_a_slot_that_is_only_read_stays_a_snapshot(name):
    kit, graph = build(name)
    rows = np.random.default_rng(0).standard_normal((12, graph.inputs[0].width))
    with runner(kit.source, graph, ROOMY) as backend:
        backend.run([Span([0] * 9, slot_to=2)], [rows[:9]])
        first, again = (
            backend.run([Span([0] * 3, 9, slot_from=2, slot_to=to)], [rows[9:]]) for to in (0, 2)
        )
        np.testing.assert_array_equal(first, again)
        moved_on = backend.run([Span([0] * 3, 9, slot_from=2, slot_to=1)], [rows[9:]])
        assert not np.allclose(moved_on, first)


def draws_for(logits):
    """One of each kind, then the usual one under many keys."""
    vocabulary, best = logits.shape[1], logits.argmax(axis=1).tolist()
    usual = Draw(1.0, 64, 0.95)
    draws = [
        Draw(),
        Draw(logprobs=5),
        Draw(adjustments=[(best[2], 50.0, 0.0), (7, 1.0, 1.5)], logprobs=0),
        Draw(adjustments=[(vocabulary - 1, 2.0, 60.0)]),
        Draw(allowed=[3, 64, vocabulary - 2], logprobs=2),
        Draw(allowed=[]),
        Draw(1.0, allowed=list(range(0, vocabulary, 3))),
        Draw(1.0),
        Draw(4.0),
        Draw(3.0, top_k=1),
        Draw(5.0, top_k=300),
        Draw(5.0, top_k=2 * vocabulary),
        Draw(2.0, top_p=0.5),
        Draw(2.0, top_p=0.0),
        Draw(3.0, min_p=0.2),
        Draw(2.0, 40, 0.9, 0.05, logprobs=20),
        Draw(9.0, top_p=0.9, logprobs=128),
        Draw(9.0, top_k=290, top_p=0.8, logprobs=200),
        Draw(given=vocabulary - 1, logprobs=0),
        Draw(given=best[19], logprobs=3),
    ]
    draws += [usual] * (len(logits) - len(draws))
    return [replace(draw, key=(977 * row + 1, 2**32 - 1 - row)) for row, draw in enumerate(draws)]


@pytest.mark.parametrize("vocabulary", [301, 50_257])
def test_sampler_draws_what_the_host_draws(vocabulary):
    kit = Kit()
    graph = Graph.of(kit.input(vocabulary, output_rows=True) * 2.0)
    logits = 3 * np.random.default_rng(0).standard_normal((33, vocabulary), np.float32)
    logits[0, [200, 17]] = 20.0  # a tie
    logits[30, 5], logits[31, 9] = np.nan, np.inf
    logits[1, [250, 3, 4]] = 20.0
    draws = draws_for(logits)
    draws[31] = Draw(given=3, logprobs=0)
    expected = _native.sample_on_host(logits.tobytes(), vocabulary, to_json(draws))
    assert [expected[row][0] for row in (0, 3, 5, 30, 31)] == [17, vocabulary - 1, None, None, None]
    with runner(kit.source, graph, ROOMY) as backend:
        for rows in (slice(0, 33), slice(1, 2), slice(14, 17), slice(17, 20), slice(18, 20)):
            backend.forward([Span([0])] * len(draws[rows]), [logits[rows] / 2])
            backend.sample(draws[rows])
            found = backend.collect()
            assert [token for token, _ in found] == [token for token, _ in expected[rows]]
            for (_, ours), (_, hosts) in zip(found, expected[rows], strict=True):
                assert [token for token, _ in ours] == [token for token, _ in hosts]
                assert dict(ours) == pytest.approx(dict(hosts), abs=1e-3)


XTC = {"xtc": {"probability": 1.0, "threshold": 0.02}}
DYNATEMP = {"dynatemp": {"low": 0.0, "high": 4.0, "exponent": 2.0}}
CHAINS = [
    [{"temperature": 5.0}, {"top_n_sigma": 1.5}],
    [{"typical_p": 0.3}, {"temperature": 0.0}],
    [{"top_k": 40}, {"typical_p": 0.8}, {"top_p": 0.9}, {"min_p": 0.05}, XTC, {"temperature": 2.0}],
    [{"temperature": 4.0}, {"typical_p": 0.5}, {"min_p": 0.5}],
    [{"top_p": 0.7}, {"temperature": 9.0}],
    [XTC, {"top_k": 3}],
    [{"top_k": 300}, DYNATEMP],
    [{"top_p": 0.0}, DYNATEMP],
    [{"temperature": 7.0}, {"top_p": 0.6}],  # no chain, but beyond the quick way's candidates
    [{"temperature": 0.0}],
]


@pytest.mark.parametrize("vocabulary", [301, 50_257])
def test_sampler_follows_chains_as_the_host_does(vocabulary):
    kit, random = Kit(), np.random.default_rng(1)
    graph = Graph.of(kit.input(vocabulary, output_rows=True) * 2.0)
    with runner(kit.source, graph, ROOMY) as backend:
        for round in range(int(os.environ.get("CUCA_SEEDS", 1))):
            logits = 3 * random.standard_normal((40, vocabulary), np.float32)
            logits[10:20] = logits[10:20].round() - 30  # many ties, all negative
            logits[39, 5], logits[29] = np.nan, 1.0
            draws = [Draw(filters=CHAINS[row % 10], key=(row, round)) for row in range(40)]
            for row in range(20, 29):
                draws[row].allowed = range(row, vocabulary, 7 if row % 2 else vocabulary)
                draws[row].adjustments = [(row + 7, 1.0, -1e30 if row % 3 else 5.0)]
            draws[30].allowed, draws[39].filters = [], CHAINS[0]
            backend.forward([Span([0])] * 40, [logits / 2])
            backend.sample(draws)
            expected = _native.sample_on_host(logits.tobytes(), vocabulary, to_json(draws))
            assert [row for row in range(40) if expected[row][0] is None] == [30, 39]
            assert backend.collect() == expected


@pytest.mark.parametrize("on_host", [False, True], ids=["table-on-device", "table-on-host"])
def test_sampler_feeds_a_step_that_is_queued_ahead(on_host):
    kit = Kit()
    table = kit.weight("F16", 301, 96)
    x = ops.emit("pick", ops.Pick(ops.emit("embed", ops.Embed(table), 96)), 96)
    graph = Graph.of(ops.emit("head", ops.Matmul(x, (kit.weight("F16", 301, 96),)), 301))
    with runner(kit.source, graph, ROOMY, [table] * on_host) as backend:
        backend.forward([Span([5]), Span([9]), Span([200])])
        backend.sample([Draw()] * 3)
        backend.forward([Span([-3], 1), Span([44], 1), Span([-1], 1)])
        (first, _), _, (third, _) = backend.collect()
        ahead = backend.read()
        assert first != third
        known = backend.run([Span([third], 1), Span([44], 1), Span([first], 1)])[0]
        np.testing.assert_array_equal(ahead, known)


@pytest.mark.parametrize(
    ("span", "complaint"),
    [
        (Span([0], 256, pages=[0] * 5), "past the context"),
        (Span([0], 64, pages=[0]), "too short"),
        (Span([0], pages=[6]), "no such page"),
        (Span([0] * 101, pages=[0, 1]), "too many tokens"),
        (Span([0], pages=[0]), "number of inputs"),
        (Span([0, 0], pages=[0], rotary=[[0, 0, 0]]), "rotary positions"),
        (Span([-1], pages=[0]), "never made"),
    ],
)
def test_a_bad_step_never_reaches_a_kernel(span, complaint):
    kit, graph = build("attention-64")
    with runner(kit.source, graph, ROOMY) as backend, pytest.raises(ConfigError, match=complaint):
        backend.forward([span])


@pytest.mark.parametrize(
    ("name", "span", "complaint"),
    [
        ("embed-F16", Span([301]), "outside the vocabulary"),
        ("embed-F16", Span([0], given=[(0, [1.0] * 96)]), "takes no given embeddings"),
        ("given", Span([0], given=[(0, [1.0] * 96)]), "96 columns, not 176"),
        ("attention-uncached-32", Span([0], 5), "no cache of what came before"),
    ],
)
def test_a_step_that_the_graph_cannot_honour_is_refused(name, span, complaint):
    kit, graph = build(name)
    with runner(kit.source, graph, ROOMY) as backend, pytest.raises(ConfigError, match=complaint):
        backend.forward([span])


def test_a_nan_among_a_routers_logits_reaches_every_share():
    kit, graph = build("route-groups")
    logits = np.zeros((2, graph.inputs[0].width))
    logits[1, 100] = np.nan
    with runner(kit.source, graph, ROOMY) as backend:
        (shares,) = backend.run([Span([0, 0])], [logits])
    assert np.count_nonzero(shares[0]) == 8
    assert np.isnan(shares[1]).all()


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({"renormalise": False}, ["experts"]),
        ({"score": "sigmoid"}, ["route", "experts"]),
        ({"groups": ops.Groups(3, 2)}, ["route", "experts"]),
    ],
)
def test_only_a_plain_softmax_is_fused_into_the_experts(options, kinds):
    kit, graph = build("experts-Q4_K")
    op = graph.nodes[0].op
    shares = ops.emit("route", ops.Route(op.logits, op.used, **options), op.logits.width)
    graph = Graph.of(ops.emit("experts", replace(op, logits=shares, routed=True), op.x.width))
    step = next(kit.steps(graph, [[(0, 9, 9)]]))
    expected = Interpreter(kit.source, graph).run(*step)
    fusion.fuse(graph)
    assert [node.op.kind for node in graph.nodes] == kinds
    np.testing.assert_allclose(Interpreter(kit.source, graph).run(*step), expected)


def test_a_footprint_counts_the_scratch_pages_of_attention_with_no_cache():
    limits = replace(ROOMY, tokens=128, sequences=3)
    own, hosted = build("attention-uncached-32")[1].footprint(_native).sizes(vars(limits))
    values, queries, pages = 128 * 4 * 384 * 4, 128 * 384 * 2, (2 + 3) * 64 * 2 * 384 * 2
    assert own == {"weights": 0, "state": 0, "scratch": values + queries + pages}
    assert not any(hosted.values())
