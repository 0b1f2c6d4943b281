"""The only importer of native code.

`cuca._native` has the CPU engine, and any GPU features that it was built with. Each backend wheel
holds another build of the same crate, as `cuca_BACKEND._native`. Their objects do not mix.
"""

from __future__ import annotations

import importlib
import importlib.util
from types import ModuleType

from cuca.device import LocalDevice
from cuca.errors import CucaError, DeviceError

# Both are tested against the Rust side. The schema counts changes to the graph's JSON.
VERSION = "0.1.0"
GRAPH_SCHEMA = 1


def native_for(device: LocalDevice | None = None) -> ModuleType:
    """The native module that runs `device`, by default the CPU."""
    feature = device.required_feature if device else None
    base = _checked("cuca", CucaError)
    if feature is None or feature in base.FEATURES:
        return base
    if not is_installed(feature):
        raise DeviceError(
            f"device `{device}` needs the `{feature}` feature, which is not installed: "
            f"in a clone of cuca, run `pip install . ./rust/wheels/{feature}`"
        )
    return _checked(f"cuca_{feature}", DeviceError)


def is_installed(feature: str) -> bool:
    return (
        feature in native_for().FEATURES or importlib.util.find_spec(f"cuca_{feature}") is not None
    )


def _checked(package: str, error: type[CucaError]) -> ModuleType:
    wheel = package.replace("_", "-")
    try:
        module = importlib.import_module(f"{package}._native")
    except ImportError as cause:
        raise error(f"the engine of {wheel} does not load ({cause}): reinstall it") from cause
    if (module.VERSION, module.GRAPH_SCHEMA) != (VERSION, GRAPH_SCHEMA):
        raise error(
            f"the engine of {wheel} is version {module.VERSION} (graph schema "
            f"{module.GRAPH_SCHEMA}), but cuca is {VERSION} (graph schema {GRAPH_SCHEMA}): "
            "install both from the same release"
        )
    return module
