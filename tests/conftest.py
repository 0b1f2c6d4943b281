"""Fixtures that all tests share.

`CUCA_LOCAL_DEVICE` names the GPU to test. With `CUCA_REQUIRE_GPU=1`, a test that needs one fails
instead of skipping. `pytest -m gpu` selects those tests.
"""

import os

import pytest

from cuca import LocalDevice

NO_GPU = "SKIP: set CUCA_LOCAL_DEVICE to a GPU device"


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
    for item in items:
        if "gpu_device" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.gpu)
