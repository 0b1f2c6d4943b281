"""Listing devices, opening a GPU, its kernel cache, and giving its memory back."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from cuca import _runtime

HERE = Path(__file__).parent
MIB = 2**20
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def needs(backend):
    return pytest.mark.skipif(not _runtime.is_installed(backend), reason=f"needs {backend}")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def process(cache):
    """Does a job of gpu_process.py, which must print nothing but its result."""

    def run(job, device, cwd=None, **environment):
        command = [sys.executable, "-Wignore", HERE / "gpu_process.py", job, str(device), cache]
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            cwd=cwd,
            env=os.environ | environment,
            timeout=300,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    return run


def test_the_cpu_has_a_name_a_simd_level_and_memory():
    (cpu,) = _runtime.native_for().devices("cpu")["devices"]
    assert (cpu["device"], cpu["kind"], cpu["problem"]) == ("cpu", "cpu", None)
    assert cpu["name"] and cpu["driver"]
    assert 0 < cpu["free_memory"] <= cpu["total_memory"]


@pytest.mark.parametrize("backend", ["cuda", "rocm", "metal", "vulkan"])
def test_a_backend_has_a_usable_device_or_says_why_not(backend):
    listing = _runtime.native_for().devices(backend)
    assert any(not card["problem"] for card in listing["devices"]) != bool(listing["problem"])


@pytest.fixture(scope="module")
def mock_cuda(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    source, library = HERE / "mock_cuda.c", folder / "libcuda.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@linux
@needs("cuda")
def test_cuda_cards_are_described_and_no_context_stays(process, mock_cuda):
    listing, retained, pushed = process("list_mock_devices", "cuda", **mock_cuda)
    new, old = listing["devices"]
    assert (listing["cuda_version"], listing["default"], listing["problem"]) == (
        [12, 8],
        "cuda:0",
        None,
    )
    assert (new["name"], new["compute_capability"], new["problem"]) == ("Mock 0", [8, 6], None)
    assert new["id"] == "a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0"
    assert [card["free_memory"] >> 30 for card in (new, old)] == [1, 2]
    assert "5.2" in old["problem"] and "6.1" in old["problem"]
    assert (retained, pushed) == (0, 0)


@linux
@needs("cuda")
@pytest.mark.parametrize(
    ("device", "environment", "words"),
    [
        ("cuda:0", {"MOCK_INIT": "100", "CUDA_VISIBLE_DEVICES": ""}, 'CUDA_VISIBLE_DEVICES is ""'),
        ("cuda:0", {"MOCK_INIT": "803"}, "nvidia-smi"),
        ("cuda:0", {"MOCK_VERSION": "11080"}, "runs CUDA 11.8"),
        ("cuda:1", {}, "compute capability is 5.2"),
        ("cuda:2", {}, "choose from `cuda:0` (Mock 0)"),
    ],
)
def test_an_unusable_cuda_device_raises_with_the_cause(
    process, mock_cuda, device, environment, words
):
    error = process("run", device, **mock_cuda, **environment)
    assert error.startswith(f"DeviceError: device `{device}` cannot be used") and words in error


@needs("vulkan")
def test_vulkan_without_a_driver_names_the_variable_that_hides_it(process, tmp_path):
    nowhere = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    error = process("run", "vulkan", **nowhere)
    assert error.startswith("DeviceError") and "VK_DRIVER_FILES" in error


def test_too_large_a_cache_is_out_of_memory_and_the_device_still_works(process, gpu_device):
    error, afterwards = process("run_too_large", gpu_device)
    assert error.startswith("OutOfMemoryError") and afterwards is True


@linux
def test_a_forked_child_is_told_to_spawn(process, gpu_device):
    before, child, after = process("run_after_fork", gpu_device)
    assert before is True and after is True
    assert child.startswith("DeviceError") and "spawn" in child


@linux
@pytest.mark.parametrize("kernels", ["tuned", "burn"])
def test_memory_goes_back_to_the_driver(process, gpu_device, kernels):
    loaded, closed = np.array(process(f"rounds:{kernels}", gpu_device)).T
    assert (loaded - closed).min() > 60 * MIB
    # A software driver's figure is the whole process's, which is 16 MiB higher in a few rounds.
    assert closed[5:].min() - closed[:5].min() < 8 * MIB


def test_kernels_are_right_with_wider_subgroups(process, gpu_device):
    """Mesa's software driver then has 16 lanes. Other drivers ignore the variable."""
    wider = {"LP_NATIVE_VECTOR_WIDTH": "512", "CUCA_GPU_LIKE": "xe2"}
    assert process("tuned:matmul-silu:attention-32-options", gpu_device, **wider) == [True] * 2


def cache_bytes(cache):
    return sum(file.stat().st_size for file in cache.glob("kernels/*/*"))


def test_kernels_are_cached_and_the_working_folder_is_left_alone(
    process, gpu_device, cache, tmp_path
):
    project = tmp_path / "project"
    project.mkdir()
    files = {
        "Cargo.toml": "",
        "cubecl.toml": '[compilation]\nlogger = {level = "full", stdout = true}',
    }
    for name, text in files.items():
        (project / name).write_text(text)
    assert process("run:pick", gpu_device, cwd=project) is True
    first = cache_bytes(cache)
    assert process("run:pick", gpu_device, cwd=project) is True
    again = cache_bytes(cache) - first
    assert process("run:norm-row", gpu_device, cwd=project) is True
    assert 4 * again < cache_bytes(cache) - first, "only new kernels are compiled and stored"
    assert sorted(os.listdir(project)) == sorted(files)


def stored_kernels(cache):
    return {file: file.read_bytes() for file in cache.glob("kernels/*/*")}


@pytest.mark.parametrize(
    "damage",
    [lambda code: code[: len(code) // 2], lambda code: code[:-30] + code[-30:][::-1]],
    ids=["cut", "changed"],
)
def test_a_damaged_cache_is_repaired(process, gpu_device, cache, damage):
    assert process("run", gpu_device) is True
    sound = stored_kernels(cache)
    for file, code in sound.items():
        file.write_bytes(damage(code))
    spoilt = set(stored_kernels(cache).values())
    assert process("run", gpu_device) is True
    repaired = set(stored_kernels(cache).values())
    assert len(repaired) == len(sound) > 0 and not repaired & spoilt


def test_a_cache_that_cannot_be_written_is_done_without(process, gpu_device, cache):
    cache.write_text("a file, so that no user can make a folder here")
    assert process("run", gpu_device) is True


def test_processes_share_a_new_cache(process, gpu_device, cache):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: process("run", gpu_device), range(3))) == [True] * 3
    (folder,) = cache.glob("kernels/*")
    assert folder.name.endswith(_runtime.native_for(gpu_device).BUILD)
    assert not list(folder.glob("*.*")), "no half-written file is left"
