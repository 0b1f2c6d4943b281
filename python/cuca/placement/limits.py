"""The most that a backend is asked for, as `rust/graph/src/backend.rs` has it."""

from __future__ import annotations

from dataclasses import dataclass

PAGE = 64
"""Tokens in a K/V page."""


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
