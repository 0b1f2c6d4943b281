"""What this machine has: devices, backends, and the best device among them."""

from __future__ import annotations

import glob
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from cuca._paths import cache_dir
from cuca._runtime.loader import is_installed, module_with, prepare_compiler
from cuca._runtime.tuning import CardFile
from cuca.config import LocalModelConfig
from cuca.device import GPU_BACKENDS, LocalDevice
from cuca.errors import ConfigError, DeviceError

_log = logging.getLogger("cuca")
_BACKENDS = ("cpu", *GPU_BACKENDS)
# Files that betray a GPU even where no backend is installed to ask.
_SIGNS = {
    "cuda": ("/dev/nvidia[0-9]*", os.path.expandvars("%SystemRoot%/System32/nvcuda.dll")),
    "rocm": ("/dev/kfd",),
    "vulkan": ("/dev/dri/renderD*", os.path.expandvars("%SystemRoot%/System32/vulkan-1.dll")),
}


@dataclass(frozen=True)
class DeviceInfo:
    device: LocalDevice
    name: str
    kind: str  # cpu, discrete, integrated or software
    id: str  # the same for one card under two backends
    driver: str  # for the CPU, its SIMD level
    total_memory: int | None  # in bytes, as is free_memory
    free_memory: int | None
    shared_memory: bool  # whether that memory is the host's
    bandwidth: int | None = None  # of that memory, in bytes a second; only CUDA tells
    problem: str | None = None  # why it cannot be used
    matrix_rate: int | None = None  # in FLOP a second, at the highest clock; only CUDA tells
    profile: str | None = None  # a GPU's class, such as geforce or rdna3
    level: str | None = None  # of the kernels that it runs
    setback: str | None = None  # the failure that made faster kernels give way to those


@dataclass(frozen=True)
class BackendInfo:
    name: str
    installed: bool
    problem: str | None  # why it cannot be used


def devices(backend: str | None = None) -> list[DeviceInfo]:
    """The CPU, then every device that an installed backend sees; or those of one backend."""
    if backend not in (None, *_BACKENDS):
        raise ConfigError(f"backend must be one of {_BACKENDS}, not {backend!r}")
    return [
        info for name in ([backend] if backend else _BACKENDS) for info in _list_devices(name)[1]
    ]


def backends() -> list[BackendInfo]:
    """Every backend, installed or not."""
    return [_list_devices(name)[0] for name in _BACKENDS]


def best_device(backends: Sequence[str] = GPU_BACKENDS) -> LocalDevice:
    """The best usable GPU of those backends, or else the CPU. This is what "auto" calls.

    Discrete comes before integrated, then the order of `backends` counts, then free memory.
    """
    if isinstance(backends, str) or not set(backends) <= set(GPU_BACKENDS):
        raise ConfigError(f"backends must be a list among {GPU_BACKENDS}, not {backends!r}")
    listings = [_list_devices(name) for name in backends]
    gpus = [info for _, found in listings for info in found if info.kind != "software"]
    best = min(
        (gpu for gpu in gpus if gpu.problem is None),
        key=lambda gpu: (
            gpu.kind != "discrete",
            backends.index(gpu.device.backend),
            -(gpu.free_memory or 0),
        ),
        default=None,
    )
    for gpu in gpus:
        if gpu.problem:
            _log.warning("passed over `%s` (%s): %s", gpu.device, gpu.name, gpu.problem)
    for backend, found in listings:
        if not found and (backend.installed or best is None) and _seems_present(backend.name):
            _log.warning("passed over a GPU that %s may run: %s", backend.name, backend.problem)
    if best is None:
        _log.info("chose `cpu`: no GPU is usable through %s", ", ".join(backends) or "no backend")
        return LocalDevice.cpu()
    _log.info(
        "chose `%s` (%s, %s): first by kind, then by backend (%s), then by free memory",
        *(best.device, best.name, best.kind, ", ".join(backends)),
    )
    return best.device


def find_card(native: Any, device: LocalDevice) -> dict[str, Any]:
    """The driver's facts about a usable device."""
    if device.required_feature not in (None, *native.FEATURES):
        raise ConfigError(
            f"`{device}` is in another wheel than the main device: list GPUs of one backend"
        )
    listing = native.devices(device.backend)
    name = listing["default"] if str(device) == device.backend else str(device)
    cards: dict[str, dict[str, Any]] = {card["device"]: card for card in listing["devices"]}
    card = cards.get(name)
    if card and not card["problem"]:
        return card
    seen = f"there is no such device (found: {', '.join(cards) or 'none'}); see `cuca devices`"
    problem = card["problem"] if card else listing["problem"] or seen
    raise DeviceError(f"device `{device}` cannot be used: {problem}")


def card_file(native: Any, device: LocalDevice, config: LocalModelConfig) -> CardFile:
    return CardFile(native.BUILD, find_card(native, device), cache_dir(config))


def _list_devices(backend: str) -> tuple[BackendInfo, list[DeviceInfo]]:
    installed = backend == "cpu" or is_installed(backend)
    try:
        native = module_with(backend)
        listing = native.devices(backend)
    except DeviceError as error:
        return BackendInfo(backend, installed, str(error)), []
    found = []
    for card in listing["devices"]:
        facts = {field.name: card.get(field.name) for field in fields(DeviceInfo)}
        facts["device"] = LocalDevice.parse(card["device"])
        if facts["level"]:
            file = CardFile(native.BUILD, card, cache_dir(LocalModelConfig()))
            facts |= {"level": file.level, "setback": file.tuning.setback}
        try:
            prepare_compiler(listing, card)
        except DeviceError as error:
            facts["problem"] = str(error)
        found.append(DeviceInfo(**facts))
    hopeless = found and all(info.problem for info in found)
    problem = listing["problem"] or (found[0].problem if hopeless else None)
    return BackendInfo(backend, installed, problem), found


def _seems_present(backend: str) -> bool:
    if backend == "metal":
        return sys.platform == "darwin"
    return any(map(glob.glob, _SIGNS[backend]))
