"""Where a model goes, and what it takes there."""

from __future__ import annotations

from dataclasses import dataclass, field

from cuca.device import LocalDevice


def in_units(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


@dataclass(frozen=True)
class Part:
    """What one device, or the host, holds."""

    device: LocalDevice
    layers: int
    weights_bytes: int
    kv_bytes: int  # K/V pages and recurrent state
    scratch_bytes: int
    available_bytes: int | None = field(default=None, compare=False)  # None where unknown

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.scratch_bytes

    def __str__(self) -> str:
        sizes = map(in_units, (self.weights_bytes, self.kv_bytes, self.scratch_bytes))
        return "{}: {} layers, {} of weights, {} of K/V, {} of scratch".format(
            self.device, self.layers, *sizes
        )


@dataclass(frozen=True)
class Placement:
    """`parts` has each GPU in the order given, or each stage, and then the host."""

    fits: bool
    gpu_layers: int
    max_context: int  # the longest that would fit with these layers; 0 where none would
    parts: tuple[Part, ...]
    context_length: int
    kv_tokens: int
    batch_tokens: int
    cpu_expert_layers: int  # GPU layers whose experts stay on the host
    projector_bytes: int = 0  # of the main device's weights and scratch, or else the host's
    max_sequences: int = 0
    link_bytes: tuple[int, ...] = ()  # that each stage hands to the next, for a token
    expert_cache_bytes: int = 0  # of the GPUs' weights, for the most used of the host's experts

    def __str__(self) -> str:
        parts = "; ".join(str(part) for part in self.parts if part.total_bytes)
        experts = f"; the experts of {self.cpu_expert_layers} layers stay on the host"
        if self.expert_cache_bytes:
            experts += f", with a cache of {in_units(self.expert_cache_bytes)}"
        return f"{parts}{experts * bool(self.cpu_expert_layers)}; context {self.context_length}"
