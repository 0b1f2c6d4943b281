"""Tensor parallelism: the GPUs' graphs against the whole one, and what each of them holds."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import cuca
from backends import KERNELS, runner
from cuca import ConfigError, DeviceError, _lower, _native
from cuca.config import LocalModelConfig
from cuca.graph.ops import Cache, Experts
from cuca.models import trace
from cuca.verify import synthetic
from cuca.verify.compare import CONVERSATION
from cuca.verify.interpreter import Interpreter
from cuca.verify.shapes import SHAPES
from cuca.verify.steps import limits_for, steps
from test_placement import GIB, header, machine, plan
from tiny_models import ids, tiny

# Between them, they have every kind of layer.
FAMILIES = ["llama", "olmo2", "gemma4moe", "gemma3n", "gpt-oss", "qwen3next", "lfm3", "deepseek2"]
FAMILIES += ["granitehybrid", "nemotron_h", "laguna", "qwen4exp", "inkling2_loop", "llama4"]


def by_row(shares, **fields):
    devices = [f"cuda:{number}" for number in range(len(shares))]
    return {"device": devices, "split_mode": "row", "tensor_split": shares, **fields}


def graphs(source, shares, **fields):
    config, native = LocalModelConfig(**by_row(shares, **fields)), machine(*[80 * GIB] * 8)
    return [
        graph for _, graph, _ in _lower.planner_for(native, source, config).plan().layout.partitions
    ]


class Together:
    """Interprets a split's graphs: those with no sums in turn, then the others side by side."""

    def __init__(self, source, graphs):
        self._terms, self._barrier = [], threading.Barrier(sum(it.has_sums for it in graphs))
        self._earlier = [Interpreter(source, it) for it in graphs if not it.has_sums]
        self._parts = [Interpreter(source, it, self._total) for it in graphs if it.has_sums]

    def _total(self, term):
        self._terms.append(term)
        self._barrier.wait(60)
        total = np.sum(self._terms[-len(self._parts) :], axis=0)
        self._barrier.wait(60)
        return total

    def run(self, spans, live=()):
        for partition in self._earlier:
            live = partition.run(spans, live)
        with ThreadPoolExecutor(len(self._parts)) as pool:
            for other in self._parts[:-1]:
                pool.submit(other.run, spans)
            return self._parts[-1].run(spans, live)


def assert_equal_to_the_whole(source, parts, inputs=lambda spans: ()):
    for graph in parts:
        graph.to_native(_native, source)
    whole = trace(source).graph
    together, reference = Together(source, parts), Interpreter(source, whole)
    for spans in steps([[(0, 20, 0)], [(0, 2, 2), (1, 3, 1)]], whole, range(512)):
        found, expected = (it.run(spans, inputs(spans))[0] for it in (together, reference))
        np.testing.assert_allclose(found, expected, atol=2e-3)  # K/V is rounded to f16


@pytest.mark.parametrize("name", FAMILIES)
def test_two_halves_equal_the_whole(name):
    source = synthetic.in_memory(SHAPES[f"tiny-{name}"])
    assert_equal_to_the_whole(source, graphs(source, [1, 1]))


@pytest.mark.parametrize(
    ("name", "kind", "shares", "fields"),
    [
        ("phi3", "F32", [1, 2, 0, 1], {}),
        ("gemma4", "F32", [1, 1, 1], {}),
        ("gemma4moe", "F32", [0, 1, 2], {}),
        ("qwen35moe", "Q4_K_M", [1, 1, 1], {}),
        ("qwen35", "F32", [1, 1, 1], {}),
        ("gpt-oss", "Q4_0", [3, 1], {}),
        ("deepseek2", "F32", [1] * 8, {}),
        ("nemotron_h_moe", "F32", [1, 1, 1], {}),
        ("qwen2moe", "NVFP4", [1, 2], {"gpu_layers": 1}),
        ("llama", "F32", [1, 1], {"gpu_layers": 2, "kernels": "burn"}),
    ],
    ids=str,
)
def test_uneven_parts_equal_the_whole(name, kind, shares, fields):
    source = synthetic.in_memory(replace(SHAPES[f"tiny-{name}"], type=kind))
    assert_equal_to_the_whole(source, graphs(source, shares, **fields))


@pytest.mark.parametrize(
    ("name", "gpus"), [("llama-8b", 8), ("qwen3-30b-a3b", 4), ("gpt-oss-20b", 2)]
)
def test_heads_and_weights_are_divided_with_two_sums_a_layer(name, gpus):
    shape, native = SHAPES[name], machine(*[80 * GIB] * gpus)
    for graph in graphs(header(name), [1] * gpus):
        assert sum(node.summed for node in graph.nodes) == 1 + 2 * shape.layers
        assert {cache.heads for cache in graph.uses(Cache)} == {shape.kv_heads // gpus}
    parts = plan(name, native, **by_row([1] * gpus)).parts
    whole = plan(name, native).parts[0].weights_bytes
    assert whole <= sum(part.weights_bytes for part in parts) <= 1.01 * whole
    others = [part.weights_bytes for part in parts[1:-1]]
    assert max(others) <= 1.05 * min(others) < whole / gpus * 1.05


def test_a_shared_expert_needs_no_sum_of_its_own():
    for graph in graphs(header("qwen35-35b-a3b"), [1, 1]):
        assert sum(node.summed for node in graph.nodes) == 1 + 2 * 40
        assert {n.op.down.weight.cols for n in graph.nodes if isinstance(n.op, Experts)} == {256}


def test_layers_that_share_kv_divide_its_heads_alike():
    source = synthetic.in_memory(replace(SHAPES["tiny-gemma4"], kv_heads=2))
    parts = graphs(source, [1, 1])
    assert {cache.heads for graph in parts for cache in graph.uses(Cache)} == {1}
    assert_equal_to_the_whole(source, parts)
    assert_equal_to_the_whole(source, graphs(source, [1, 1, 1]))


def test_what_a_split_by_row_cannot_do_is_refused():
    with pytest.raises(ConfigError, match="drop cpu_experts"):
        graphs(header("gpt-oss-20b"), [1, 1], cpu_experts=True)
    source = synthetic.in_memory(SHAPES["tiny-llama"])
    main = graphs(source, [1, 1])[-1]
    refused = pytest.raises(ConfigError, match="cannot run alone")
    with runner(source, main, limits_for(CONVERSATION)) as backend, refused:
        backend.run(next(iter(steps(CONVERSATION, main, range(512)))))


def replies(model):
    """Of sequences that read, decode and share a prefix side by side, and then copy a page."""
    options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    with ThreadPoolExecutor(3) as pool:
        prompts = [ids(40), ids(5, seed=1), ids(9, seed=2)]
        said = list(pool.map(lambda prompt: model.complete(prompt, **options), prompts))
    return [*said, model.complete([*ids(40), *said[0].tokens[:2], 7], **options)]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama", {"split_mode": "layer"}),
        ("llama", {"split_mode": "row"}),
        ("qwen35moe", {"split_mode": "layer", "tensor_split": [1, 1, 1]}),
        ("qwen35moe", {"split_mode": "row", "tensor_split": [1, 1, 1]}),
        ("gemma4", {"split_mode": "row", "drafter": "lookup"}),
        ("mixtral", {"split_mode": "row", "gpu_layers": 2}),
        ("mixtral", {"split_mode": "row", "kernels": "burn"}),
    ],
    ids=lambda it: it if isinstance(it, str) else "-".join(map(str, it.values())),
)
@pytest.mark.gpu
def test_gpus_of_a_split_say_what_the_cpu_says(gpu_device, tmp_path, name, fields):
    path = synthetic.write(SHAPES[f"tiny-{name}"], tmp_path / "model.gguf")
    devices = [gpu_device] * len(fields.get("tensor_split", "ab"))
    fields = {"device": devices, "kernels": KERNELS, **fields}
    small = {"context_length": 64, "batch_tokens": 16, "max_sequences": 3}
    with cuca.load(path, **fields, **small) as model, cuca.load(path, **small) as cpu:
        for found, expected in zip(replies(model), replies(cpu), strict=True):
            assert found.tokens == expected.tokens
            for ours, theirs in zip(found.logprobs, expected.logprobs, strict=True):
                assert ours == pytest.approx(theirs, abs=0.05)


@pytest.mark.gpu
def test_a_way_of_summing_that_cannot_be_had_is_refused(gpu_device, monkeypatch):
    fields = {"device": [gpu_device] * 2, "split_mode": "row", "context_length": 64}
    fields |= {"batch_tokens": 1, "max_sequences": 1}
    monkeypatch.setenv("CUCA_EXCHANGE", "pigeon")
    with pytest.raises(ConfigError, match="nccl, peer or host"):
        cuca.load(tiny(), **fields)
    monkeypatch.setenv("CUCA_EXCHANGE", "nccl")  # which takes no card twice
    with pytest.raises(DeviceError, match="by way of nccl"):
        cuca.load(tiny(), **fields)
