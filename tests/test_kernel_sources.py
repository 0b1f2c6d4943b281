"""Every tuned kernel goes through CubeCL's generators for cards that this machine need not have.

The device `source:CARD` has that card's properties and limits, runs nothing, and writes each
kernel's source to a folder. No maker's compiler sees it.
"""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from cuca import DeviceError, _runtime
from cuca._lower.spec import Target
from cuca._runtime.tuning import Tuning
from cuca.graph import Graph, ops
from cuca.verify import workloads
from cuca.verify.operations import CASES, Kit
from cuca.verify.operations.products import chain
from cuca.verify.steps import Draw, Runner, limits_for

# The extension of a card's sources, and what each of them has.
CARDS = {
    "metal": ("metal", "[[kernel]]"),
    "gfx1030": ("hip", "__global__"),
    "gfx942": ("hip", "__global__"),
    "sm_89": ("cu", "__global__"),
    "sm_90": ("cu", "__global__"),
}
CUDA_ONLY = {"MmaPipelined", "MmaSmallBatch", "Wgmma", "FlashMma", "FlashWgmma", "DecodeMma"}
CUDA_ONLY |= {"DeltaMma", "PrepareSteps"}
LANES_ONLY, SMALL_BATCH = {"FlashLanes", "GemmInt8"}, {"Dp4aSmallBatch", "RoundRows"}
UNUSED = {
    "metal": CUDA_ONLY | LANES_ONLY | SMALL_BATCH,
    "gfx1030": CUDA_ONLY | {"CountSubmission", "Flash"},
    "gfx942": CUDA_ONLY | LANES_ONLY | {"CountSubmission"},
    "sm_89": {"CountSubmission", "Dp4aSmallBatch", "FlashLanes", "Gemm", "Wgmma", "FlashWgmma"},
    "sm_90": LANES_ONLY
    | SMALL_BATCH
    | {"CountSubmission", "Gemm", "MmaPipelined", "FlashMma", "SumAndPrepare"},
}
BETWEEN_GPUS = {"AddSlots"}  # a mock device has no peers
NEVER_RECORDED = {
    "AcceptGuesses",
    "Mask",
    "Adjust",
    "BlockMax",
    "Choose",
    "FollowChain",
    "Report",
    "Repack",
    "CarryRows",
    "CopyCached",
    "CopyTokens",
    "CopyWithin",
    "CountKept",
    "ReplayOuter",
    "ReplayShift",
}
DRAW = Draw(filters=[{"typical_p": 0.9}], adjustments=[(0, 1.0, 1.0)], logprobs=1)


def kernel_names():
    """As CubeCL names the kernels that are declared in the Rust source."""
    files = (Path(__file__).parents[1] / "rust/gpu/src").rglob("*.rs")
    text = "".join(file.read_text() for file in files)
    names = re.findall(r"#\[cube\(launch.*?\bfn (\w+)", text, re.DOTALL)
    return {"".join(word.capitalize() for word in name.split("_")) for name in names}


@pytest.fixture(scope="module")
def native():
    installed = [
        name for name in ("vulkan", "cuda", "metal", "rocm") if _runtime.is_installed(name)
    ]
    return _runtime.module_with(installed[0]) if installed else pytest.skip("needs a GPU wheel")


@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_has_source(native, card, tmp_path, monkeypatch):
    monkeypatch.setenv("CUCA_STREAM_TOKENS", "1")
    # Hopper splits only a product that is larger than those cases.
    long = workloads.product(128, 256, 8192)
    split = {
        "long-product": long,
        "long-chain": replace(long, build=lambda kit: chain(kit, 256, 8192)),
    }
    for name, case in {**CASES, **split}.items():
        if card not in ("metal", "gfx1030") and name.startswith("format") and name != "format-Q4_K":
            continue  # They are here for 64 lanes, and for the kernels in PTX.
        kit = Kit()
        graph, limits = Graph.of(case.build(kit)), limits_for(case.schedule)
        host_nodes = [0] * name.startswith("format")
        if name == "experts-huge":  # between two nodes, so that it goes through a cache
            graph, host_nodes = Graph.of(kit.input(8) * 2.0, case.build(kit) * 2.0), [1]
        where = {"cache_dir": str(tmp_path), "host_nodes": host_nodes, "expert_cache": 2**16}
        target = Target(f"source:{card}", **where)
        with Runner(native, target, kit.source, graph, limits, kit.on_host) as device:
            for spans, inputs in kit.steps(graph, case.schedule[:5]):
                device.forward(spans, inputs)
                if graph.outputs[0].output_rows:
                    device.sample([DRAW] * sum(span.output_rows for span in spans))
                    with suppress(DeviceError):  # Metal notices that nothing ran.
                        device.collect()
            device.copy_page(0, 1)
    assert not {file.name: file.read_text()[:400] for file in tmp_path.glob("*.error")}
    extension, mark = CARDS[card]
    sources = list(tmp_path.glob(f"*.{extension}"))
    assert all(mark in file.read_text() for file in sources)
    names = {file: file.name.split("-")[0] for file in sources}
    assert set(names.values()) == kernel_names() - UNUSED[card] - BETWEEN_GPUS
    assert card[:3] != "gfx" or any("amdgcn_sdot4" in file.read_text() for file in sources)
    waiting = {file for file in sources if "griddepcontrol.wait" in file.read_text()}
    assert waiting == {f for f in sources if card == "sm_90" and names[f] not in NEVER_RECORDED}


def test_work_that_metal_left_undone_raises(native, tmp_path):
    kit = Kit()
    graph, schedule = Graph.of(CASES["map-silu"].build(kit)), [[(0, 3, 1)]]
    target = Target("source:metal", cache_dir=str(tmp_path))
    with Runner(native, target, kit.source, graph, limits_for(schedule)) as device:
        device.forward(*next(kit.steps(graph, schedule)))
        with pytest.raises(DeviceError, match="aborted"):
            device.read()


def test_no_submission_is_planned_to_last_long_on_a_slow_gpu(native, tmp_path):
    """A hundredth of an H100's rate on Vulkan, and products with a third of an 8B model's work."""
    rate, tokens, size, products = 2.2e12, 4096, 4096, 128
    kit, schedule = Kit(), [[(0, tokens, 1)]]
    x, weight = kit.input(size), kit.weight("Q4_0", size, size)
    for _ in range(products):
        x = ops.emit("product", ops.Matmul(x, (weight,)), size)
    graph, log = Graph.of(x), tmp_path / "submissions"
    target = Target("source:metal", cache_dir=str(tmp_path), tuning=Tuning(rate=rate))
    with Runner(native, target, kit.source, graph, limits_for(schedule)) as device:
        step = next(kit.steps(graph, schedule))
        device.forward(*step)  # Its first submission also counts what the load recorded.
        before = len(log.read_text().split())
        device.forward(*step)
    # A product is two launches, and a receipt is one.
    counts = [int(launches) // 2 for launches in log.read_text().split()[before:]]
    assert sum(counts) == products
    assert max(counts) * 2 * tokens * size * size / rate < 0.5
