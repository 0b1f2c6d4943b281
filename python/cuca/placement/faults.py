"""Refuses what is known to hang a card, where no self-check could find that out safely."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cuca.errors import DeviceError
from cuca.graph import Builder

# Gemma 4 E2B's shapes hang in a prompt of 512 tokens, and the tiny stand-ins' do not. The cause is
# unknown, so every trained size is refused.
_NARROWEST_GEMMA4 = 1536


def refuse_known_hang(backend: str, card: Mapping[str, Any], model: Builder) -> None:
    """For the tuned kernels."""
    on_nvidia_vulkan = backend == "vulkan" and card["driver"].startswith("NVIDIA")
    if on_nvidia_vulkan and model.architecture == "gemma4" and model.width >= _NARROWEST_GEMMA4:
        raise DeviceError(
            f"the tuned kernels hang on Gemma 4's long prompts under NVIDIA's Vulkan driver, so "
            f'`{card["device"]}` is refused: use device="cuda", or kernels="burn"'
        )
