"""Every tuned kernel goes through CubeCL's generators for cards that this machine need not have.

The device `source:CARD` has that card's properties and limits, runs nothing, and writes each
kernel's source to a folder. No maker's compiler sees it.
"""

import re
from pathlib import Path

import pytest

from cuca import _runtime
from cuca._lower.spec import Target
from cuca.graph import Graph
from cuca.verify.operations import CASES, Kit
from cuca.verify.steps import Draw, Runner, limits_for

# The extension of a card's sources, and what each of them has.
CARDS = {
    "metal": ("metal", "[[kernel]]"),
    "gfx1100": ("hip", "__global__"),
    "gfx942": ("hip", "__global__"),
    "sm_86": ("cu", "__global__"),
    "sm_90": ("cu", "__global__"),
}
CUDA_ONLY = {"MmaPipelined", "MmaSmallBatch", "Wgmma", "FlashMma", "FlashWgmma", "DecodeMma"}
UNUSED = {
    "sm_86": {"Dp4aSmallBatch", "RoundRows", "Gemm", "Wgmma", "FlashWgmma"},
    "sm_90": {"Dp4aSmallBatch", "RoundRows", "Gemm", "MmaPipelined", "FlashMma"},
}
NEVER_RECORDED = {"Mask", "Adjust", "BlockMax", "Choose", "Repack", "CopyWithin"}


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
    for name, case in CASES.items():
        if card not in ("metal", "gfx1100") and name.startswith("format") and name != "format-Q4_K":
            continue  # They are here for 64 lanes, and for the kernels in PTX.
        kit = Kit()
        graph, limits = Graph.of(case.build(kit)), limits_for(case.schedule)
        host_nodes = [0] * name.startswith("format")
        target = Target(f"source:{card}", cache_dir=str(tmp_path), host_nodes=host_nodes)
        with Runner(native, target, kit.source, graph, limits, kit.on_host) as device:
            for spans, inputs in kit.steps(graph, case.schedule[:5]):
                device.run(spans, inputs)
                if graph.outputs[0].output_rows:
                    device.sample([Draw(1.0, 40, 0.9)] * sum(span.output_rows for span in spans))
                    device.collect()
            device.copy_page(0, 1)
    assert not {file.name: file.read_text()[:400] for file in tmp_path.glob("*.error")}
    extension, mark = CARDS[card]
    sources = list(tmp_path.glob(f"*.{extension}"))
    assert all(mark in file.read_text() for file in sources)
    names = {file: file.name.split("-")[0] for file in sources}
    assert set(names.values()) == kernel_names() - UNUSED.get(card, CUDA_ONLY)
    waiting = {file for file in sources if "griddepcontrol.wait" in file.read_text()}
    assert waiting == {f for f in sources if card == "sm_90" and names[f] not in NEVER_RECORDED}
