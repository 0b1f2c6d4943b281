"""The most that a backend is asked for, as `rust/graph/src/backend.rs` has it."""

from __future__ import annotations

from dataclasses import dataclass

from cuca.graph.program import ImageEncoder

PAGE = 64
"""Tokens in a K/V page."""
_GPU_PATCHES, _TILES = 8192, 16  # in a projector's step


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(frozen=True)
class Limits:
    context: int  # positions in a sequence
    tokens: int  # in a step, as are the next two
    output_rows: int
    sequences: int
    pages: int
    windowed_pages: int
    slots: int


def projector_limits(projector: ImageEncoder, on_gpu: bool) -> Limits:
    """A step holds the largest tile, or several smaller ones. A GPU needs more rows to be busy."""
    patches = projector.tile_patches
    tiles = max(1, min(projector.most_tiles, _GPU_PATCHES // patches)) if on_gpu else 1
    return Limits(patches, tiles * patches, tiles * projector.tile_tokens, _TILES, 0, 0, 0)
