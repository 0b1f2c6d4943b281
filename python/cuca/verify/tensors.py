"""Seeded random tensors in every format, and a model file that exists only in memory."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from math import prod
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

Array = NDArray[Any]


class NewerType(IntEnum):
    """What the `gguf` package has yet to name."""

    Q2_0 = 42


Kind = Type | NewerType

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
    "Q1_0": [(0, 1)],
    "Q2_0": [(0, 1)],
    "TQ1_0": [(52, 1)],
    "TQ2_0": [(64, 1)],
    "NVFP4": [],
    **{
        name: [(0, 1)]
        for name in ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
    },
}
FORMATS = ["F32", "F16", "BF16", *SCALES, "MXFP4"]


def kind_of(name: str) -> Kind:
    return NewerType[name] if name in NewerType.__members__ else Type[name]


def block_of(kind: Kind) -> tuple[int, int]:
    """The weights and the bytes of a block."""
    return (64, 18) if isinstance(kind, NewerType) else gguf.GGML_QUANT_SIZES[kind]


def byte_count(shape: tuple[int, ...], kind: Kind) -> int:
    weights, size = block_of(kind)
    return prod(shape) // weights * size


def dequantize(data: Array, kind: Kind) -> Array:
    """By the `gguf` package where it can, and either way independent of the engine's table."""
    if isinstance(kind, Type) and kind.name != "Q1_0":
        return gguf.dequantize(data, kind)
    blocks = data.reshape(-1, block_of(kind)[1])
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    codes = 2 * bits - 1 if kind.name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return np.reshape(codes * blocks[:, :2].copy().view("<f2"), (*data.shape[:-1], -1))


def random_bytes(rng: np.random.PCG64, count: int) -> Array:
    """Raw generator output, which unlike numpy's distributions is fixed across its versions."""
    return rng.random_raw(-(-count // 8)).view(np.uint8)[:count]


def uniform(rng: np.random.PCG64, count: int) -> Array:
    return random_bytes(rng, 2 * count).view(np.int16).astype(np.float32) / 32768


def random_blocks(rng: np.random.PCG64, kind: Kind, count: int, scale: float) -> Array:
    blocks = random_bytes(rng, count * block_of(kind)[1]).reshape(count, -1)
    if kind.name == "NVFP4":  # four 8-bit floats, whose bits are those of an f16 256 times smaller
        groups = (scale * (1 + 0.5 * uniform(rng, 4 * count)) / 256).astype("<f2").view("<u2")
        blocks[:, :4] = ((groups + 64) >> 7).reshape(-1, 4)
        return blocks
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
def unit_spread(kind: Kind) -> float:
    return round(float(dequantize(random_blocks(np.random.PCG64(0), kind, 512, 1), kind).std()), 2)


def fill(name: str, shape: tuple[int, ...], role: str, kind: Kind, seed: int) -> Array:
    """The tensor's bytes, one row a line."""
    rng, count = np.random.PCG64([seed, zlib.crc32(name.encode())]), prod(shape)
    spread = shape[-1] ** -0.5
    if kind.name in SCALES:
        blocks = count // block_of(kind)[0]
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
    return gguf.quantize(values, Type(kind)).view(np.uint8)


@dataclass
class InMemory:
    """Serves wherever a `_native.Gguf` does for tracing and running a graph."""

    keys: dict[str, Any] = field(default_factory=dict)
    table: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)
    data: dict[str, Array] = field(default_factory=dict)

    def add(self, name: str, shape: tuple[int, ...], role: str, kind: Kind, seed: int = 0) -> None:
        self.table[name] = kind.name, shape
        self.data[name] = fill(name, shape, role, kind, seed)

    def metadata(self) -> dict[str, Any]:
        return self.keys

    def tensors(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        return self.table

    def raw(self, name: str) -> bytes:
        return self.data[name].tobytes()

    def floats(self, name: str, codebook: bytes | None = None) -> bytes:
        return dequantize(self.data[name], kind_of(self.table[name][0])).tobytes()
