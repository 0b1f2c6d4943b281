"""How much memory each device has to give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cuca._runtime.hardware import find_card
from cuca.device import LocalDevice

HEADROOM = 768 * 2**20
"""Left free on a GPU: for the driver's own allocations, compiled kernels and a desktop."""
ROOMY = 18 * 2**30
"""What a GPU must have to give before pools grow to fill it: more than a laptop's has."""
HOST_CARD = "host"
Freed = Mapping[str, int]
"""Bytes to count as free, by `Budget.card`: those of models that would be unloaded first."""


@dataclass(frozen=True)
class Budget:
    """Sizes are in bytes, and `None` where the driver does not say."""

    device: LocalDevice
    card: str  # the same for one card that is listed twice
    most: int | None  # more than this does not fit
    free: int | None  # what optional pools are sized by
    shares_host_memory: bool = False
    software: bool = False
    reserved: int = 0  # of shared memory, what the firmware set aside for the GPU
    roomy: bool = False  # a large card that others hardly use

    @property
    def pins_memory(self) -> bool:
        """Whether the host's weights reach it from pinned memory, while its kernels run."""
        return self.device.backend == "cuda"

    @property
    def largest_buffer(self) -> int:
        """What no optional pool grows past: drivers limit the size of one buffer."""
        return 2**27 if self.software else 2**30


def gpu_budget(
    native: Any, device: LocalDevice, memory_limit: int | None, freed: Freed | None = None
) -> Budget:
    card = find_card(native, device)
    free = card["total_memory"]
    if card["free_memory"] is not None:
        free = card["free_memory"] + (freed or {}).get(card["id"], 0)
    usable = None if free is None else max(free - HEADROOM, free // 2)
    if memory_limit and memory_limit > 2**30:  # a smaller one cannot be meant to cover the driver
        memory_limit -= min(HEADROOM, (memory_limit - 2**30) // 8)
    most = min((size for size in (usable, memory_limit) if size is not None), default=None)
    shared, software = card["shared_memory"], card["kind"] == "software"
    roomy = (
        not shared and (most or 0) >= ROOMY and 4 * (free or 0) >= 3 * (card["total_memory"] or 0)
    )
    reserved = card["reserved_memory"]
    return Budget(device, card["id"], most, most, shared, software, reserved, roomy)


def host_budget(native: Any, memory_limit: int | None = None, freed: Freed | None = None) -> Budget:
    """The system can page out other programs and the mapped file, so all of its memory counts."""
    card = find_card(native, LocalDevice.cpu())
    most, free = card["total_memory"], card["free_memory"]
    if free is not None:
        free = min(free + (freed or {}).get(HOST_CARD, 0), most or free)
    if memory_limit:
        most, free = (min(size or memory_limit, memory_limit) for size in (most, free))
    return Budget(LocalDevice.cpu(), HOST_CARD, most, free)
