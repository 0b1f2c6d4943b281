"""The CPU's SIMD levels and threads, through the public interface. Kernel tests are in rust/cpu."""

import json
import os
import platform
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cuca
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

TOKENS = list(range(3, 23))
CHILD = """
import json, sys, cuca
with cuca.load(sys.argv[1], context_length=128, threads=2) as model:
    logits = model.logits(json.loads(sys.argv[2]), last=1)
print(json.dumps([cuca.devices("cpu")[0].driver, logits[0].tolist()]))
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shape = replace(SHAPES["tiny-llama"], type="Q4_K_M", layers=2)
    return synthetic.write(shape, tmp_path_factory.mktemp("cpu") / "model.gguf")


def logits(path, **fields):
    with cuca.load(path, context_length=128, **fields) as model:
        return model.logits(TOKENS, last=1)[0]


def assert_near(found, expected):
    """Levels order a norm's sum differently, which can tip an activation to the next 8-bit code."""
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def test_the_variable_forces_a_lower_level(path, monkeypatch):
    best = logits(path)
    monkeypatch.setenv("CUCA_CPU_LEVEL", "plain")
    assert cuca.devices("cpu")[0].driver == "plain"
    assert_near(logits(path), best)


def test_a_level_that_the_processor_lacks_is_refused(path, monkeypatch):
    monkeypatch.setenv("CUCA_CPU_LEVEL", "sse9")
    with pytest.raises(cuca.ConfigError, match=r"CUCA_CPU_LEVEL.*sse9.*plain"):
        logits(path)


def test_the_thread_count_does_not_change_a_bit(path):
    np.testing.assert_array_equal(logits(path, threads=1), logits(path, threads=5))


def test_a_quantized_cache_changes_the_logits_a_little(path):
    exact, rounded = logits(path), logits(path, kv_type="q8_0")
    assert not np.array_equal(rounded, exact)
    assert_near(rounded, exact)
    with cuca.load(path, context_length=128, kv_type="q8_0", batch_tokens=7) as model:
        np.testing.assert_array_equal(model.logits(TOKENS, last=1)[0], rounded)


def workers():
    """The scheduler's state letter for each thread of a CPU pool."""
    found = []
    for stat in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # the thread has ended
            name, state = stat.read_text().split("(", 1)[1].rsplit(") ", 1)
            found += [state[0]] if name.startswith("cuca-cpu-") else []
    return found


@linux_only
def test_default_threads_follow_affinity(path):
    allowed, before = os.sched_getaffinity(0), len(workers())
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with cuca.load(path, context_length=128) as model:
            model.logits(TOKENS, last=1)
            assert len(workers()) <= before
    finally:
        os.sched_setaffinity(0, allowed)


@linux_only
def test_an_idle_models_threads_sleep(path):
    with cuca.load(path, context_length=128, threads=3) as model:
        model.logits(TOKENS, last=1)
        deadline = time.monotonic() + 60
        while len(states := workers()) < 2 or set(states) != {"S"}:
            assert time.monotonic() < deadline, states
            time.sleep(0.01)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_a_processor_without_avx_runs_a_model(path, monkeypatch):
    monkeypatch.delenv("CUCA_CPU_LEVEL", raising=False)
    emulated = ["qemu-x86_64", "-cpu", "Nehalem", sys.executable]
    output = subprocess.check_output([*emulated, "-c", CHILD, path, json.dumps(TOKENS)])
    level, found = json.loads(output)
    assert level == "plain"
    assert_near(np.array(found), logits(path))
