"""How much memory each device has to give."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cuca.config import LocalModelConfig
from cuca.device import LocalDevice
from cuca.errors import ConfigError, DeviceError
from cuca.sources import cache_dir

HEADROOM = 768 * 2**20
"""Left free on a GPU: for the driver's own allocations, compiled kernels and a desktop."""


@dataclass(frozen=True)
class Budget:
    """Sizes are in bytes, and `None` where the driver does not say."""

    device: LocalDevice
    card: str  # the same for one card that is listed twice
    most: int | None  # more than this does not fit
    free: int | None  # what optional pools are sized by
    shares_host_memory: bool = False
    software: bool = False

    @property
    def largest_buffer(self) -> int:
        """What no optional pool grows past: drivers limit the size of one buffer."""
        return 2**27 if self.software else 2**30


def find_card(native: Any, device: LocalDevice) -> dict[str, Any]:
    """The driver's facts about a usable device."""
    if device.required_feature not in (None, *native.FEATURES):
        raise ConfigError(
            f"`{device}` is in another wheel than the main device: list GPUs of one backend"
        )
    survey = native.devices(device.backend)
    name = survey["default"] if str(device) == device.backend else str(device)
    cards: dict[str, dict[str, Any]] = {card["device"]: card for card in survey["devices"]}
    card = cards.get(name)
    if card and not card["problem"]:
        return card
    seen = f"there is no such device (found: {', '.join(cards) or 'none'}); see `cuca devices`"
    problem = card["problem"] if card else survey["problem"] or seen
    raise DeviceError(f"device `{device}` cannot be used: {problem}")


def gpu_budget(native: Any, device: LocalDevice, memory_limit: int | None) -> Budget:
    card = find_card(native, device)
    free = card["total_memory"] if card["free_memory"] is None else card["free_memory"]
    usable = None if free is None else max(free - HEADROOM, free // 2)
    if memory_limit and memory_limit > 2**30:  # a smaller one cannot be meant to cover the driver
        memory_limit -= min(HEADROOM, (memory_limit - 2**30) // 8)
    most = min((size for size in (usable, memory_limit) if size is not None), default=None)
    return Budget(device, card["id"], most, most, card["shared_memory"], card["kind"] == "software")


def host_budget(native: Any) -> Budget:
    """The system can page out other programs and the mapped file, so all of its memory counts."""
    card = find_card(native, LocalDevice.cpu())
    return Budget(LocalDevice.cpu(), "host", card["total_memory"], card["free_memory"])


def _as_text(folder: os.PathLike[str]) -> str | None:
    """JSON cannot name a folder whose name is not Unicode. Kernels are then not kept."""
    try:
        return os.fspath(folder).encode().decode()
    except UnicodeEncodeError:
        return None


def target(device: LocalDevice, config: LocalModelConfig, host_nodes: Sequence[int] = ()) -> str:
    """The JSON that opens a backend on `device`. A GPU leaves `host_nodes` to the CPU."""
    hosts_a_part = device != config.devices[0] and device.required_feature is None
    return json.dumps(
        {
            "device": str(device),
            "kernels": "tuned" if hosts_a_part else config.kernels,
            "threads": config.threads,
            "cache_dir": _as_text(cache_dir(config)),
            "host_nodes": host_nodes,
        }
    )
