"""Seeded random tensors in every format, and a model file that exists only in memory."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

Array = NDArray[Any]

# Per block type: (byte offset, relative size) of each f16 scale; the sizes centre weights on 0.
SCALES: dict[str, list[tuple[int, float]]] = {
    "Q4_0": [(0, 1)],
    "Q5_0": [(0, 1)],
    "Q8_0": [(0, 1)],
    "IQ4_NL": [(0, 1)],
    "IQ4_XS": [(0, 1)],
    "Q4_1": [(0, 1), (2, -7.5)],
    "Q5_1": [(0, 1), (2, -15.5)],
    "Q2_K": [(80, 1), (82, 1.5)],
    "Q3_K": [(108, 1)],
    "Q6_K": [(208, 1)],
    "Q4_K": [(0, 1), (2, 7.5)],
    "Q5_K": [(0, 1), (2, 15.5)],
    **{
        name: [(0, 1)]
        for name in ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
    },
}
FORMATS = ["F32", "F16", "BF16", *SCALES, "MXFP4"]


def random_bytes(rng: np.random.PCG64, count: int) -> Array:
    """Raw generator output, which unlike numpy's distributions is fixed across its versions."""
    return rng.random_raw(-(-count // 8)).view(np.uint8)[:count]


def uniform(rng: np.random.PCG64, count: int) -> Array:
    return random_bytes(rng, 2 * count).view(np.int16).astype(np.float32) / 32768


def random_blocks(rng: np.random.PCG64, kind: Type, count: int, scale: float) -> Array:
    blocks = random_bytes(rng, count * gguf.GGML_QUANT_SIZES[kind][1]).reshape(count, -1)
    scales = scale * (1 + 0.25 * uniform(rng, count))
    if len(SCALES[kind.name]) == 1:
        scales *= np.where(uniform(rng, count) < 0, -1, 1)
    if kind == Type.IQ1_M:  # its f16 is spread over the top nibbles of the last four words
        nibbles = scales.astype("<f2").view("<u2")[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        return blocks
    for offset, size in SCALES[kind.name]:
        blocks[:, offset : offset + 2] = (scales * size).astype("<f2").view(np.uint8).reshape(-1, 2)
    return blocks


@cache
def unit_spread(kind: Type) -> float:
    return round(
        float(gguf.dequantize(random_blocks(np.random.PCG64(0), kind, 512, 1), kind).std()), 2
    )


def fill(name: str, shape: tuple[int, ...], role: str, kind: Type, seed: int) -> Array:
    """The tensor's bytes, one row a line."""
    rng, count = np.random.PCG64([seed, zlib.crc32(name.encode())]), prod(shape)
    spread = shape[-1] ** -0.5
    if kind.name in SCALES:
        blocks = count // gguf.GGML_QUANT_SIZES[kind][0]
        return random_blocks(rng, kind, blocks, spread / unit_spread(kind)).reshape(*shape[:-1], -1)
    u = uniform(rng, count)
    if role in ("matrix", "f32-matrix"):
        values = u * spread * 3**0.5
    else:
        gain = 1 + 0.3 * u
        values = {
            "gain": gain,
            "small-gain": gain * spread,
            "big-gain": gain / spread,
            "bias": 0.5 * u,
            "decay": -0.2 + 0.15 * u,
            "about-2": 2 + u,
            "rope-quarter": np.where(np.arange(count) < count // 4, 1, 1e30),
        }[role]
    values = values.astype(np.float32).reshape(shape)
    return gguf.quantize(values, kind).view(np.uint8)


@dataclass
class InMemory:
    """Serves wherever a `_native.Gguf` does for tracing and running a graph."""

    keys: dict[str, Any] = field(default_factory=dict)
    table: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)
    data: dict[str, Array] = field(default_factory=dict)

    def add(self, name: str, shape: tuple[int, ...], role: str, kind: Type, seed: int = 0) -> None:
        self.table[name] = kind.name, shape
        self.data[name] = fill(name, shape, role, kind, seed)

    def metadata(self) -> dict[str, Any]:
        return self.keys

    def tensors(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        return self.table

    def raw(self, name: str) -> bytes:
        return self.data[name].tobytes()

    def floats(self, name: str, codebook: bytes | None = None) -> bytes:
        """By the `gguf` package, and so independent of the engine's format table."""
        return gguf.dequantize(self.data[name], Type[self.table[name][0]]).tobytes()
