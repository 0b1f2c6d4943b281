"""The GPU's cache of the host's experts: plans, its numbers, and what repeats."""

import os
from dataclasses import replace

import numpy as np
import pytest

import cuca
from backends import DEVICE
from cuca import ConfigError, LocalModelConfig, Sampling
from cuca._lower.spec import Target
from cuca._runtime import native_for
from cuca.graph import Graph
from cuca.server.metrics import Metrics
from cuca.verify import synthetic
from cuca.verify.interpreter import Interpreter
from cuca.verify.operations import CASES, Kit
from cuca.verify.shapes import SHAPES
from cuca.verify.steps import Runner, limits_for, row_errors
from test_placement import GIB, machine, plan, refusal

SMALL_CARD = {"gpu_layers": "fit", "memory_limit": "12GiB", "context_length": 32768}


def on_a_small_card(native=None, **fields):
    return plan("qwen3-30b-a3b", native or machine(80 * GIB), **{**SMALL_CARD, **fields})


def test_fit_trades_some_layers_experts_for_a_cache_of_a_sixth():
    cached, plain = on_a_small_card(), on_a_small_card(expert_cache=0)
    assert cached.fits and plain.fits and plain.expert_cache_bytes == 0
    assert plain.cpu_expert_layers < cached.cpu_expert_layers < 48
    assert 0.14 < cached.expert_cache_bytes / cached.parts[1].weights_bytes < 0.2
    assert (cached.kv_tokens, cached.batch_tokens) == (plain.kv_tokens, plain.batch_tokens)
    assert 11.1 * GIB < cached.parts[0].total_bytes <= 11.25 * GIB


def test_a_size_is_honoured_up_to_all_the_experts():
    found = on_a_small_card(expert_cache="2GiB")
    assert found.fits and found.expert_cache_bytes == 2 * GIB
    assert not on_a_small_card(expert_cache="11GiB", gpu_layers=None, cpu_experts=True).fits
    for size in ("auto", "70GiB"):
        whole = plan("qwen3-30b-a3b", machine(80 * GIB), cpu_experts=True, expert_cache=size)
        assert whole.expert_cache_bytes == pytest.approx(whole.parts[1].weights_bytes, 1e-4)
        assert whole.batch_tokens == 8192


def test_no_cache_is_chosen_where_it_cannot_help():
    assert on_a_small_card(memory_limit=None).expert_cache_bytes == 0
    assert on_a_small_card(machine(80 * GIB, shared=True)).expert_cache_bytes == 0
    assert on_a_small_card(kernels="burn").expert_cache_bytes == 0
    assert on_a_small_card(sampling=Sampling(seed=1)) == on_a_small_card(expert_cache=0)


def test_a_model_larger_than_ram_fits_with_the_gpu_or_is_refused():
    plain = on_a_small_card(expert_cache=0)
    needed = plain.parts[1].total_bytes
    tight = on_a_small_card(machine(80 * GIB, host=needed))
    assert tight.fits and tight.cpu_expert_layers == plain.cpu_expert_layers
    error = refusal("qwen3-30b-a3b", machine(80 * GIB, host=needed // 2), **SMALL_CARD)
    assert "`cpu`" in str(error) and error.available == needed // 2


@pytest.mark.parametrize(
    "fields",
    [
        {"expert_cache": "1GiB"},
        {"expert_cache": "1GiB", "device": "cuda"},
        {"expert_cache": "1GiB", "device": "cuda", "cpu_experts": True, "kernels": "burn"},
        {"expert_cache": -1},
        {"expert_cache": "all"},
    ],
    ids=str,
)
def test_a_cache_that_cannot_be_had_raises(fields):
    with pytest.raises(ConfigError, match="expert_cache"):
        LocalModelConfig(**fields)


def test_metrics_give_the_hit_rate():
    text = Metrics().text({"expert_hits": 3, "expert_misses": 1}).decode()
    assert "cuca_expert_cache_hit_rate 0.75" in text and "cache_misses_total 1.0" in text
    assert b"hit_rate" not in Metrics().text({"expert_hits": 0, "expert_misses": 0})


def between_neighbours(name):
    """An experts case, with a node on either side. Also the bytes of all its experts."""
    kit = Kit()
    before = kit.input(8) * 2.0
    graph = Graph.of((experts := CASES[name].build(kit)) * 3.0, before)
    index = graph.nodes.index(experts.node)
    return kit, graph, index, graph.footprint(native_for(DEVICE), [index]).cacheable


def cached(kit, graph, schedule, hosted, size):
    target = Target(str(DEVICE), cache_dir=os.environ.get("CUCA_CACHE_DIR"), host_nodes=hosted)
    target = replace(target, expert_cache=size)
    return Runner(native_for(DEVICE), target, kit.source, graph, limits_for(schedule))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("experts")])
def test_cached_experts_give_the_same_as_slots_change_hands(gpu_device, monkeypatch, name):
    monkeypatch.setenv("CUCA_STREAM_TOKENS", "1")
    kit, graph, index, size = between_neighbours(name)
    schedule = [[(0, 1, 1)], [(0, 3, 3)], [(0, 1, 1), (1, 9, 2)]] * 8 + [[(1, 70, 70)]]
    reference = Interpreter(kit.source, graph)
    with cached(kit, graph, schedule, [index], size // 2) as backend:
        for number, (spans, inputs) in enumerate(kit.steps(graph, schedule)):
            # For half of the steps, the later experts are favoured.
            if number >= len(schedule) // 2 and name != "experts-routed":
                at = graph.inputs.index(graph.nodes[index].op.logits.node)
                inputs[at] += np.arange(inputs[at].shape[1]) > inputs[at].shape[1] // 2
            found, expected = backend.run(spans, inputs)[0], reference.run(spans, inputs)[0]
            assert row_errors(found, expected).max() <= CASES[name].tolerance, number
        assert min(backend.expert_uses()) > 0


def test_cached_experts_follow_use_but_never_serve_a_seeded_row(gpu_device):
    kit, graph, index, size = between_neighbours("experts-Q4_K")
    schedule = [[(0, 1, 1), (1, 1, 1)]]
    ((spans, inputs),) = kit.steps(graph, schedule)
    spans[0].seeded = True
    at = graph.inputs.index(graph.nodes[index].op.logits.node)
    inputs[at][:] = np.arange(inputs[at].shape[1]) / 4
    with cached(kit, graph, schedule, [index], size // 2) as backend:
        first = backend.run(spans, inputs)[0]
        assert backend.expert_uses() == (0, 8)  # it starts with the first six of twelve
        for _ in range(60):
            hits, last = backend.expert_uses()[0], backend.run(spans, inputs)[0]
        assert backend.expert_uses()[0] == hits + 4
    np.testing.assert_array_equal(last[0], first[0])
    assert 0 < row_errors(last[1:], first[1:])[0] < 0.02
    with pytest.raises(ConfigError, match="one expert takes"):
        cached(kit, graph, schedule, [index], 1000)


def test_a_seeded_reply_repeats_whatever_the_cache_holds(gpu_device, tmp_path):
    path = synthetic.write(replace(SHAPES["tiny-qwen3moe"], layers=2), tmp_path / "model.gguf")
    small = {"context_length": 64, "batch_tokens": 4, "max_sequences": 1, "cpu_experts": True}
    size = cuca.plan(path, device=gpu_device, expert_cache="1GiB", **small).expert_cache_bytes
    options = {"max_tokens": 12, "ignore_eos": True, "logprobs": 2, "cache": False}
    with cuca.load(path, device=gpu_device, expert_cache=size // 3, **small) as model:
        first = model.complete([1, 2, 3], seed=5, **options)
        assert model.stats().expert_hits == 0 < model.stats().expert_misses
        model.complete([9, 8, 7], **{**options, "max_tokens": 40})
        assert model.stats().expert_hits > 0
        assert model.complete([1, 2, 3], seed=5, **options).logprobs == first.logprobs
