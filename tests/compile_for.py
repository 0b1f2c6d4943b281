"""Has a maker's own compiler build our kernels for a card that this machine lacks. Nothing runs.

    compile_for.py sm_89 > docs/compiled/sm_89.json   # NVRTC, as the cuda wheel installs it
    compile_for.py gfx1030                            # hipRTC, under $ROCM_PATH
    AMDGPU_GPU_ID=navi31 LD_PRELOAD=libamdgpu_noop_drm_shim.so compile_for.py radv   # and spirv-val

The kernels are those of `cuca verify`'s operations, and of a product and attention at a real size.
It prints a record with the kernels that failed, and the bytes that a unit spills at most: for each
kind of kernel, or under RADV, which does not name them, for each case.
"""

import argparse
import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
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
    """The compiler's name, the number of kernels, what each spills, and the errors."""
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
    return compiler, len(spills), spills, errors


def under_radv(card, folder, only):
    """Mesa's shim makes its AMD driver see that chip. The driver prints each kernel's figures."""
    os.environ.update(MESA_SPIRV_DUMP_PATH=str(folder), RADV_DEBUG="shaderstats")
    os.environ["MESA_SHADER_CACHE_DISABLE"] = (
        "true"  # a cached kernel would be neither built nor dumped
    )
    native, stderr, spills, errors = _runtime.module_with("vulkan"), os.dup(2), [], {}
    (found,) = (it for it in native.devices("vulkan")["devices"] if card.upper() in it["name"])
    for name in filter(re.compile(only).search, WORK):
        with tempfile.TemporaryFile("w+") as log:
            os.dup2(log.fileno(), 2)
            try:
                errors |= launch(native, found["device"], folder, f"^{re.escape(name)}$")
            finally:
                os.dup2(stderr, 2)
            log.seek(0)
            # It counts scratch memory by waves of 64.
            spills += [
                (name, int(size) // 64) for size in re.findall(r"Scratch size: (\d+)", log.read())
            ]
    modules = {file.read_bytes(): file for file in folder.glob("*.spirv")}
    for file in modules.values():
        command = ["spirv-val", "--target-env", "vulkan1.3", file]
        checked = subprocess.run(command, capture_output=True, text=True)
        errors |= {file.stem: checked.stderr[:600]} if checked.returncode else {}
    return found["driver"], len(modules), spills, errors


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("card")
    parser.add_argument("--only", default="", help="a regex for the names of the cases")
    parser.add_argument("--folder", type=Path, help="an empty folder that keeps the kernels")
    args = parser.parse_args()
    backend = {"sm_": "cuda", "gfx": "rocm"}.get(args.card[:3], "vulkan")
    card = os.environ["AMDGPU_GPU_ID"] if backend == "vulkan" else args.card
    with tempfile.TemporaryDirectory() as scratch:
        build = under_radv if backend == "vulkan" else from_source
        compiler, kernels, spills, errors = build(card, args.folder or Path(scratch), args.only)
    record = {"format": 1, "version": cuca.__version__, "backend": backend, "card": card}
    record |= {"compiler": compiler, "only": args.only, "kernels": kernels, "errors": errors}
    record["spilled_bytes"] = {name: size for name, size in sorted(spills) if size}
    print(json.dumps(record, indent=2))
    return bool(errors) or not kernels


if __name__ == "__main__":
    sys.exit(main())
