"""Fixtures that all tests share.

`CUCA_LOCAL_DEVICE` names the GPU to test. With `CUCA_REQUIRE_GPU=1`, a test that needs one fails
instead of skipping. `pytest -m gpu` selects those tests. On a software driver, those in `SLOW` run
only with `CUCA_TEST_SLOW=1`.
"""

import os
import re

import pytest

from cuca import LocalDevice

NO_GPU = "SKIP: set CUCA_LOCAL_DEVICE to a GPU device"
# Each compiles kernels of its own for seconds.
SLOW = re.compile(
    r"Q[12]_0|\[NVFP4|resident.*NVFP4|matmul-scaled|head_matmul-odd|experts-ungated"
    r"|deepseek2|nemotron_h|granitehybrid|projector_on_a_gpu"
    r"|qwen4exp|inkling2|llama4|gemma3n|matmul-capped|formula-wide|select-long"
    r"|gpus_of_a_split|way_of_summing"
    r"|attention-(chunked-32|relative-32|sparse)"
    r"|other_weight_dtypes|(every_architecture|tiny_gemma4)\[.*F32|on_a_gpu.*eagle3"
    r"|a_crowd_on_a_gpu|guesses_that_stay|rounds_on_a_gpu.*\[(?!mtp-recurrent)"
    r"|accepted_guesses\[(delta-128|delta-48|scan\])|behind_a_wrong_guess\[(?!llama)"
    r"|slots_change_hands\[(?!experts-Q4_K)|whatever_the_cache_holds"
)


@pytest.fixture(scope="session")
def gpu_device() -> LocalDevice:
    device = LocalDevice.parse(os.environ.get("CUCA_LOCAL_DEVICE") or "cpu")
    if device.required_feature is None:
        if os.environ.get("CUCA_REQUIRE_GPU") == "1":
            pytest.fail("CUCA_REQUIRE_GPU is set, but CUCA_LOCAL_DEVICE names no GPU")
        pytest.skip(NO_GPU)
    return device


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    software = os.environ.get("CUCA_LOCAL_DEVICE", "").endswith("software")
    for item in items:
        if "gpu_device" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.gpu)
        slow = item.get_closest_marker("gpu") and SLOW.search(item.name)
        if slow and software and os.environ.get("CUCA_TEST_SLOW") != "1":
            item.add_marker(
                pytest.mark.skip("SKIP: slow on a software driver; set CUCA_TEST_SLOW=1")
            )
