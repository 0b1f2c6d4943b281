"""Has a maker's own compiler build our kernels for a card that this machine lacks. Nothing runs.

    compile_for.py sm_89 > docs/compiled/sm_89.json     # NVRTC, from the cuda wheel's dependencies
    compile_for.py gfx1030                              # hipRTC, under $ROCM_PATH
    LD_PRELOAD=libamdgpu_noop_drm_shim.so compile_for.py navi31    # RADV, and spirv-val

The kernels are those of `cuca verify`'s operations, and of a product and attention at a real size.
It prints a record with the kernels that failed, and the most that each kind spills.
"""

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import cuca
from cuca import _runtime
from cuca._lower.spec import Target
from cuca._runtime import nvrtc
from cuca.graph import Graph
from cuca.verify import workloads
from cuca.verify.operations import CASES, Kit
from cuca.verify.steps import Draw, Runner, limits_for

WORK = {
    **CASES,
    "large-product": workloads.product(2048, 14336, 4096),
    "large-attention": workloads.attention(32, 1024, 1, 1024),
}


def launch(native, device, folder, only):
    """Launches every kernel of the work whose name matches. Gives the errors that this raised."""
    errors = {}
    for name, work in WORK.items():
        if not re.search(only, name):
            continue
        kit = Kit()
        graph = Graph.of(work.build(kit))
        limits, target = limits_for(work.schedule), Target(device, cache_dir=str(folder))
        try:
            with Runner(native, target, kit.source, graph, limits, kit.on_host) as runner:
                for spans, inputs in kit.steps(graph, work.schedule):
                    runner.run(spans, inputs)
                    if graph.outputs[0].output_rows:
                        rows = sum(span.output_rows for span in spans)
                        runner.sample([Draw(1.0, 40, 0.9)] * rows)
                        runner.collect()
        except cuca.CucaError as error:
            errors[name] = str(error)[:600]
    return errors


def runtime_compile(library, prefix, source, options):
    """NVRTC and hipRTC have the same calls. Gives whether it compiled, and the log."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    library[f"{prefix}CreateProgram"](
        ctypes.byref(program), source.read_bytes(), None, 0, None, None
    )
    words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
    status = library[f"{prefix}CompileProgram"](program, len(options), words)
    library[f"{prefix}GetProgramLogSize"](program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value + 1)
    library[f"{prefix}GetProgramLog"](program, log)
    library[f"{prefix}DestroyProgram"](ctypes.byref(program))
    return status == 0, log.value.decode()


def from_source(card, folder, only):
    """Each kernel's name, the bytes that it spills, and any error."""
    if card.startswith("sm_"):
        version = nvrtc.prepare((13, 0), (7, 5), cache=folder)
        compiler, prefix = "NVRTC {}.{}".format(*version), "nvrtc"
        library = ctypes.CDLL(f"libnvrtc.so.{version[0]}")
        include, spill = Path(os.environ["CUDA_PATH"], "include"), r"(\d+) bytes spill stores"
        arch = card + "a" * (int(card[3:]) >= 90)
        options = [f"-arch={arch}", f"-I{include}", f"-I{include}/cccl", "--ptxas-options=-v"]
    else:
        root = Path(os.environ["ROCM_PATH"])
        path, prefix = (root / "lib/libhiprtc.so").resolve(), "hiprtc"
        compiler, library = "hipRTC " + ".".join(path.name.split(".")[2:4]), ctypes.CDLL(path)
        options = [f"--offload-arch={card}", f"-I{root}/include", "--std=c++17", "-O3"]
        options, spill = [*options, "-Rpass-analysis=kernel-resource-usage"], r"/lane\]: (\d+)"
    backend = next(filter(_runtime.is_installed, cuca.device.GPU_BACKENDS))
    errors = launch(_runtime.module_with(backend), f"source:{card}", folder, only)
    errors |= {file.stem: file.read_text()[:600] for file in folder.glob("*.error")}
    spills = []
    for source in (*folder.glob("*.cu"), *folder.glob("*.hip")):
        compiled, log = runtime_compile(library, prefix, source, options)
        spills.append((source.name.split("-")[0], max(map(int, re.findall(spill, log)), default=0)))
        errors |= {} if compiled else {source.stem: log[:600]}
    return compiler, spills, errors


def under_radv(card, folder, only):
    """Mesa's shim makes its AMD driver see that chip. The driver prints each kernel's figures."""
    os.environ.update(AMDGPU_GPU_ID=card, MESA_SPIRV_DUMP_PATH=str(folder))
    os.environ.update(RADV_DEBUG="shaderstats,nocache")
    native, stderr = _runtime.module_with("vulkan"), os.dup(2)
    with open(folder / "log", "wb") as log:
        os.dup2(log.fileno(), 2)
        try:
            (found,) = (it for it in native.devices("vulkan")["devices"] if "RADV" in it["name"])
            errors = launch(native, found["device"], folder, only)
        finally:
            os.dup2(stderr, 2)
    spills = re.findall(r"Scratch size: (\d+)", (folder / "log").read_text())
    modules = {file.read_bytes(): file for file in sorted(folder.glob("*.spirv"))}
    names = []
    for code, file in modules.items():
        names.append(entry_point(code))
        command = ["spirv-val", "--target-env", "vulkan1.3", "--scalar-block-layout", file]
        checked = subprocess.run(command, capture_output=True, text=True)
        errors |= {f"{names[-1]}-{file.stem}": checked.stderr[:600]} if checked.returncode else {}
    return found["driver"], list(zip(names, map(int, spills), strict=False)), errors


def entry_point(code):
    words, at = memoryview(code).cast("I"), 5
    while words[at] & 0xFFFF != 15:  # OpEntryPoint
        at += words[at] >> 16
    return code[4 * (at + 3) :].split(b"\0")[0].decode()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("card")
    parser.add_argument("--only", default="", help="a regex for the names of the cases")
    parser.add_argument("--folder", type=Path, help="an empty folder that keeps the kernels")
    parser.add_argument("--radv", action="store_true", help="for a chip that is named gfx")
    args = parser.parse_args()
    backend = {"sm_": "cuda", "gfx": "vulkan" if args.radv else "rocm"}.get(args.card[:3], "vulkan")
    with tempfile.TemporaryDirectory() as scratch:
        build = under_radv if backend == "vulkan" else from_source
        compiler, spills, errors = build(args.card, args.folder or Path(scratch), args.only)
    record = {"format": 1, "version": cuca.__version__, "backend": backend, "card": args.card}
    record |= {"compiler": compiler, "only": args.only, "kernels": len(spills), "errors": errors}
    record["spilled_bytes"] = {name: size for name, size in sorted(spills) if size}
    with suppress(BrokenPipeError):
        print(json.dumps(record, indent=2))
    return bool(errors) or not spills


if __name__ == "__main__":
    sys.exit(main())
