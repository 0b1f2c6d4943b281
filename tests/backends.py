"""The backend under test: `CUCA_LOCAL_DEVICE`, with the kernels of `CUCA_KERNELS`."""

import os

from cuca import LocalDevice
from cuca._lower.spec import Target
from cuca._runtime import native_for
from cuca.verify.steps import Runner

DEVICE = LocalDevice.parse(os.environ.get("CUCA_LOCAL_DEVICE") or "cpu")
KERNELS = os.environ.get("CUCA_KERNELS") or "tuned"


def runner(source, graph, limits, on_host=(), device=DEVICE, host_nodes=()):
    kernels = KERNELS if device.required_feature else "tuned"
    target = Target(str(device), kernels, None, os.environ.get("CUCA_CACHE_DIR"), host_nodes)
    return Runner(native_for(device), target, source, graph, limits, on_host)
