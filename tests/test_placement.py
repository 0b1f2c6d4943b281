"""Plans on made-up cards, and split graphs against whole ones."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import cuca
from backends import KERNELS
from cuca import DeviceError, OutOfMemoryError, _lower, _native
from cuca.cli import main
from cuca.config import LocalModelConfig
from cuca.models import trace
from cuca.sources.files import Outline
from cuca.verify import synthetic
from cuca.verify.interpreter import Interpreter
from cuca.verify.shapes import SHAPES
from cuca.verify.steps import row_errors, steps

GIB = 2**30


def machine(*free, host=64 * GIB, shared=False, reserved=0):
    """The native module of a machine with CUDA cards that have so much free."""

    def card(device, size, shares=False):
        sizes = {"total_memory": size, "free_memory": size, "shared_memory": shares}
        sizes["reserved_memory"] = reserved * shares
        return {"device": device, "id": device, "kind": "discrete", "problem": None, **sizes}

    cards = {
        "cpu": [card("cpu", host)],
        "cuda": [card(f"cuda:{index}", size, shared) for index, size in enumerate(free)],
    }
    return SimpleNamespace(
        FEATURES=["cuda"],
        Footprint=_native.Footprint,
        pool_needs=_native.pool_needs,
        formats=_native.formats,
        devices=lambda backend: {"devices": cards[backend], "default": "cpu", "problem": None},
    )


def header(name):
    shape = SHAPES[name]
    table = {name: (kind.name, dims) for name, dims, _, kind in synthetic.typed_tensors(shape)}
    return Outline({"general.architecture": shape.arch, **synthetic.metadata(shape)}, table)


def plan(name, native, device="cuda", **fields):
    config = LocalModelConfig(device=device, **fields)
    planner = _lower.planner_for(native, header(name), config)
    return planner.placement(planner.plan())


def refusal(name, native, device="cuda", **fields):
    with pytest.raises(OutOfMemoryError) as caught:
        _lower.prepare(native, header(name), LocalModelConfig(device=device, **fields))
    return caught.value


def test_a_card_with_room_takes_everything_with_four_contexts():
    found = plan("llama-8b", machine(80 * GIB), max_sequences=16)
    gpu, host = found.parts
    assert (found.fits, found.gpu_layers, found.max_context) == (True, 32, 131072)
    assert (found.context_length, found.kv_tokens, found.batch_tokens) == (8192, 32768, 4096)
    assert gpu.kv_bytes == 32768 * 32 * 2 * 8 * 128 * 2
    table = 128256 * 4096 // 256 * 144
    assert gpu.weights_bytes == pytest.approx(
        synthetic.bytes_per_token(SHAPES["llama-8b"]) + table, 1e-4
    )
    assert (gpu.layers, host.layers, host.total_bytes) == (32, 0, 0)


def test_a_tight_card_leaves_the_table_in_the_file_and_keeps_pools_small():
    found = plan("llama-8b", machine(80 * GIB), memory_limit="7GiB")
    assert found.fits and found.parts[0].total_bytes <= 6.25 * GIB
    assert found.parts[1].weights_bytes == 128256 * 4096 // 256 * 144
    assert 8192 <= found.kv_tokens < 16384 and found.batch_tokens < 4096


def test_the_longest_context_fits_and_a_page_more_does_not():
    native = machine(8 * GIB)
    longest = plan("llama-8b", native).max_context
    assert plan("llama-8b", native, context_length=longest).fits
    assert not plan("llama-8b", native, context_length=longest + 64).fits
    fitted = plan("llama-8b", native, context_length="fit")
    assert fitted.fits and fitted.context_length == longest


def test_a_windowed_layers_memory_does_not_grow_with_the_context():
    native = machine(80 * GIB)
    short, long = (
        plan("gemma4-e2b", native, context_length=n, kv_tokens=n, max_sequences=32)
        .parts[0]
        .kv_bytes
        for n in (65536, 131072)
    )
    assert long - short == 65536 * 3 * 2 * 512 * 2  # three full layers have K/V of their own


def test_scratch_is_near_what_is_live_at_once():
    found, roomy = (plan("gemma4-e2b", machine(n * GIB), context_length=16384) for n in (8, 80))
    embeddings, stream = 4 * 4096 * 35 * 256, 4 * 4096 * 1536
    working = 2 * 4096 * 6144 + embeddings  # a product's input as f16, and a table's rows
    live = 3 * embeddings + stream  # as the layers' embeddings are normed
    assert found.batch_tokens == 4096
    assert live <= found.parts[0].scratch_bytes - working <= 1.25 * live
    # With memory to spare, `score` gets 1,024 rows of logits.
    assert GIB / 2 < roomy.parts[0].scratch_bytes - found.parts[0].scratch_bytes <= GIB


def test_fit_takes_as_many_layers_as_fit():
    native = machine(4 * GIB)
    found = plan("llama-8b", native, gpu_layers="fit", context_length="fit")
    assert found.fits and 0 < found.gpu_layers < 32 and found.context_length >= 8192
    assert not plan("llama-8b", native, gpu_layers=found.gpu_layers + 1).fits
    assert [part.layers for part in found.parts] == [found.gpu_layers, 32 - found.gpu_layers]


def test_fit_moves_experts_before_layers():
    fields = {"gpu_layers": "fit", "memory_limit": "12GiB", "context_length": 32768}
    found = plan("qwen3-30b-a3b", machine(80 * GIB), **fields)
    assert found.fits and found.gpu_layers == 48 and 0 < found.cpu_expert_layers < 48
    assert 10.75 * GIB < found.parts[0].total_bytes <= 11.25 * GIB  # the rest is the driver's


@pytest.mark.parametrize(
    ("asked", "given"), [(0, 0), (21, 0), (22, 22), (23, 23), (99, 35), (-1, 35)]
)
def test_layers_that_share_kv_stay_together(asked, given):
    assert plan("gemma4-e2b", machine(80 * GIB), gpu_layers=asked).gpu_layers == given


def test_a_refusal_gives_the_sizes_and_settings_that_then_fit():
    native = machine(12 * GIB)
    error = refusal("qwen3-30b-a3b", native)
    assert error.needed > 17 * GIB > 12 * GIB > error.available
    assert "cuda:0" in str(error) and "cpu_experts=True" in str(error)
    layers = int(str(error).split("gpu_layers=")[1].split(",")[0])
    assert plan("qwen3-30b-a3b", native, gpu_layers=layers).fits
    assert plan("qwen3-30b-a3b", native, cpu_experts=True).fits
    assert "context_length=" in str(refusal("llama-8b", native, context_length=131072))
    assert "`cpu`" in str(refusal("llama-8b", machine(host=4 * GIB), "cpu"))


def test_gpus_share_by_free_memory_or_as_told():
    native, both = machine(24 * GIB, 8.5 * GIB), ["cuda:0", "cuda:1"]

    def layers(**fields):
        return [part.layers for part in plan("llama-8b", native, both, **fields).parts]

    assert layers() == [24, 8, 0]
    assert layers(tensor_split=[1, 3], gpu_layers=16) == [4, 12, 16]
    assert layers(tensor_split=[0, 1]) == [0, 32, 0]
    assert layers(split_mode="none") == [32, 0]
    main_gpu, other, _ = plan("llama-8b", native, both, split_mode="row", tensor_split=[1, 1]).parts
    ends = 128256 * 4096 // 256 * (144 + 210)  # the table and the head
    assert (other.layers, other.kv_bytes) == (32, main_gpu.kv_bytes)
    assert other.weights_bytes == pytest.approx(main_gpu.weights_bytes - ends, 1e-3)


def test_memory_that_is_shared_counts_once():
    assert plan("llama-8b", machine(4.5 * GIB, 4.5 * GIB), ["cuda:0", "cuda:1"]).fits
    assert not plan("llama-8b", machine(4.5 * GIB), ["cuda:0", "cuda:0"]).fits
    assert plan("llama-8b", machine(5 * GIB, host=5 * GIB), gpu_layers=16).fits
    assert not plan("llama-8b", machine(5 * GIB, host=5 * GIB, shared=True), gpu_layers=16).fits
    set_aside = machine(5 * GIB, host=5 * GIB, shared=True, reserved=4 * GIB)
    assert plan("llama-8b", set_aside, gpu_layers=16).fits


@pytest.mark.parametrize("name", ["llama-1b", "gemma4-e2b"])
def test_a_quantized_cache_takes_34_bytes_for_64(name):
    f16, q8_0 = (
        plan(name, machine(80 * GIB), kv_type=kind).parts[0].kv_bytes for kind in ("f16", "q8_0")
    )
    assert 64 * q8_0 == 34 * f16 > 0


def test_what_cannot_be_honoured_raises():
    with pytest.raises(DeviceError, match=r"cuda:1.*found: cuda:0"):
        plan("llama-1b", machine(80 * GIB), "cuda:1")


SPLITS = {
    "one-layer": {"gpu_layers": 1},
    "all-but-one": {"gpu_layers": 5},
    "cpu-experts": {"cpu_experts": True},
    "by-layer": {"device": ["cuda:0", "cuda:1"]},
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "name",
    [
        "phi3",
        "gemma4",
        "gemma4moe",
        "qwen35moe",
        "gpt-oss",
        "nemotron_h_moe",
        "qwen4exp",
        "inkling2_loop",
    ],
)
def test_runs_in_a_chain_equal_the_whole_graph(name, split):
    source = synthetic.in_memory(SHAPES[f"tiny-{name}"])
    config = LocalModelConfig(**{"device": "cuda", **SPLITS[split]})
    layout = _lower.planner_for(machine(GIB, GIB), source, config).plan().layout
    whole = trace(source).graph
    for _, run, _ in layout.partitions:
        run.to_native(_native, source)
    chain, reference = (
        [Interpreter(source, r) for _, r, _ in layout.partitions],
        Interpreter(source, whole),
    )
    for spans in steps([[(0, 20, 0)], [(0, 2, 2), (1, 3, 1)]], whole, range(512)):
        live = []
        for run in chain:
            live = run.run(spans, live)
        np.testing.assert_allclose(live, reference.run(spans), atol=2e-3)  # K/V is rounded to f16


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *(("qwen35moe", {"gpu_layers": count}) for count in (1, 2, 3)),
        ("gemma4", {"gpu_layers": 5}),
        ("qwen35moe", {"cpu_experts": True}),
        ("deepseek2", {"gpu_layers": 1}),
        ("gemma4", {"split_mode": "layer"}),
        ("llama", {"split_mode": "row"}),
        ("gpt-oss", {"split_mode": "row", "tensor_split": [1, 3]}),
    ],
    ids=str,
)
def gpu_matches_cpu_under_each_placement(gpu_device, tmp_path, monkeypatch, name, fields):
    monkeypatch.setenv("CUCA_STREAM_TOKENS", "10")  # of the prompt's two chunks, the first
    path, tokens = synthetic.write(SHAPES[f"tiny-{name}"], tmp_path / "model.gguf"), [*range(1, 21)]
    fields = {**fields, "device": [gpu_device] * (1 + ("split_mode" in fields)), "kernels": KERNELS}
    small = {"context_length": 64, "batch_tokens": 16, "max_sequences": 1}
    with cuca.load(path, **fields, **small) as model, cuca.load(path, **small) as cpu:
        assert sum(part.scratch_bytes > 0 for part in model.placement.parts) == 2
        assert np.median(row_errors(model.logits(tokens), cpu.logits(tokens))) <= 0.006
        options = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
        assert model.complete(tokens, **options).tokens == cpu.complete(tokens, **options).tokens


def test_a_loaded_model_has_the_planned_placement(tmp_path):
    path = synthetic.write(SHAPES["tiny-gemma3"], tmp_path / "model.gguf")
    with cuca.load(path, context_length="fit") as model:
        assert model.placement == cuca.plan(path, context_length="fit")
        assert model.context_length == 4096


def test_the_plan_command(tmp_path, capsys):
    path = synthetic.write(SHAPES["tiny-qwen35"], tmp_path / "model.gguf")
    for flags in ([], ["--json"]):
        with pytest.raises(SystemExit, match="0"):
            main(["plan", str(path), "--device", "cpu", "-c", "1000", *flags])
    text, _, record = capsys.readouterr().out.partition("{")
    assert "A context of 1000 fits. The longest that fits is 4096." in text
    (part,) = json.loads("{" + record)["parts"]
    assert part["kv_bytes"] == cuca.plan(path, context_length=1000).parts[0].kv_bytes > 0


def test_sequences_and_the_pool_fill_only_a_large_free_card():
    def sizes(name, gigabytes, **fields):
        found = plan(name, machine(gigabytes * GIB), **fields)
        assert found.fits
        return found.max_sequences, found.kv_tokens

    assert sizes("llama-8b", 8)[0] == sizes("llama-8b", 16)[0] == 32
    assert sizes("llama-8b", 16)[1] <= 4 * 8192
    assert sizes("llama-8b", 24)[0] == 64
    sequences, tokens = sizes("llama-8b", 79)
    assert sequences == 256 and tokens >= 256 * 1024
    assert sizes("llama-8b", 79, max_sequences=8) == (8, 4 * 8192)
    assert sizes("llama-8b", 79, memory_limit="12GiB")[0] == 32
    assert sizes("llama-8b", 79, kv_tokens=16384) == (32, 16384)
    assert plan("llama-8b", machine(), "cpu").max_sequences == 32
