"""What test_drivers.py does in other processes: `gpu_process.py JOB DEVICE CACHE`.

Each job's result is printed as JSON, and nothing else may be.
"""

import ctypes
import json
import mmap
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import cuca
from cuca._lower.spec import Target
from cuca._runtime import module_with, native_for
from cuca.graph import Graph, ops
from cuca.verify.compare import Comparison
from cuca.verify.interpreter import Interpreter
from cuca.verify.operations import CASES, Kit
from cuca.verify.steps import Runner, limits_for, row_errors

job, device, cache = sys.argv[1:]
backend = device.split(":")[0]
SCHEDULE = ([(0, 3, 1)],)


def load(kit, graph, kernels="burn", **limits):
    target = Target(device, kernels, cache_dir=cache)
    native = native_for(cuca.LocalDevice.parse(device))
    return Runner(native, target, kit.source, graph, replace(limits_for(SCHEDULE), **limits))


def run(case="map-silu", **limits):
    """Whether a small graph gives the right rows, or the error that it raised."""
    kit = Kit()
    graph = Graph.of(CASES[case].build(kit))
    step = next(kit.steps(graph, SCHEDULE))
    try:
        with load(kit, graph, **limits) as runner:
            found = runner.run(*step)[0]
    except cuca.CucaError as error:
        return f"{type(error).__name__}: {error}"
    return bool(row_errors(found, Interpreter(kit.source, graph).run(*step)[0]).max() < 1e-3)


def tuned(*names):
    config = cuca.LocalModelConfig(device=device, cache_dir=cache)
    comparison = Comparison(native_for(config.devices[0]), config)
    checks = comparison.operations(
        {name: CASES[name] for name in names}, [[(0, 40, 1)], [(0, 1, 1)]]
    )
    return [check.passed for check in checks]


def run_too_large():
    return [run("attention-128", pages=2**24), run()]


def run_after_fork():
    results = [run()]
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.write(writer, json.dumps(run()).encode())
        os._exit(0)
    os.close(writer)
    return [*results, json.loads(os.read(reader, 4096)), run()]


def list_devices():
    return module_with(backend).devices(backend)


def list_mock_devices():
    found, library = list_devices(), ctypes.CDLL("libcuda.so")
    return [found, *(ctypes.c_int.in_dll(library, name).value for name in ("retained", "pushed"))]


def taken():
    """Bytes in use by the driver's count. A software driver's are the process's own."""
    if device.endswith("software"):
        ctypes.CDLL(None).malloc_trim(0)
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    found = list_devices()
    card = next(card for card in found["devices"] if card["device"] in (device, found["default"]))
    return card["total_memory"] - card["free_memory"]


def rounds(kernels):
    """Memory in use with 64 MiB of weights loaded, and after closing, for ten rounds."""
    kit, figures = Kit(), []
    product = ops.Matmul(kit.input(2048, output_rows=True), (kit.weight("F32", 8192, 2048),))
    graph = Graph.of(ops.emit("product", product, 8192))
    for _ in range(10):
        with load(kit, graph, kernels) as runner:
            assert np.isfinite(runner.run(*next(kit.steps(graph, SCHEDULE)))[0]).all()
            loaded = taken()
        figures.append([loaded, taken()])
    return figures


name, *arguments = job.split(":")
print(json.dumps(globals()[name](*arguments)))
