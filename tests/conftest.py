"""Fixtures that all tests share.

`CUCA_LOCAL_DEVICE` names the GPU to test. With `CUCA_REQUIRE_GPU=1`, a test that needs one fails
instead of skipping. `pytest -m gpu` selects those tests, and `--sample` thins them out.
"""

import os
import re

import pytest

from cuca import LocalDevice

NO_GPU = "SKIP: set CUCA_LOCAL_DEVICE to a GPU device"

# A software driver compiles for up to a minute a model. Of these tests, a sample keeps these cases.
SAMPLE = {
    "gpu_drafter_matches_cpu_drafter": "qwen35",
    "gpu_matches_cpu_batched_cached_and_drafted": "llama",
    "gpu_matches_cpu_on_every_architecture": "tiny-llama-Q4_K_M",
    "gpu_matches_cpu_on_other_weight_dtypes": "Q4_K|Q6_K",
    "gpu_matches_cpu_on_the_tiny_gemma4": "Q4_0",
    "gpu_matches_cpu_under_each_placement": "qwen35moe",
    "gpu_matches_cpu_with_mixed_adapters": "gpu_layers",
    "test_burn_is_exact": "Q4_K|IQ2_S|matmul-silu|map|norm|options|q8_0-64|conv|delta",
    "test_operation": r"\[(?!format|matmul-(gel|cla)|attention-(long|q8_0-[^6]))|F32|IQ2_S|Q3_K",
    "test_streamed_weights_give_what_resident_ones_do": "Q3_K|experts-options",
}


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="fewer cases of the slowest GPU tests")


@pytest.fixture(scope="session")
def gpu_device() -> LocalDevice:
    device = LocalDevice.parse(os.environ.get("CUCA_LOCAL_DEVICE") or "cpu")
    if device.required_feature is None:
        if os.environ.get("CUCA_REQUIRE_GPU") == "1":
            pytest.fail("CUCA_REQUIRE_GPU is set, but CUCA_LOCAL_DEVICE names no GPU")
        pytest.skip(NO_GPU)
    return device


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("--sample"):
        items[:] = [it for it in items if re.search(SAMPLE.get(it.originalname, ""), it.name)]
    for item in items:
        if "gpu_device" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.gpu)
