"""How much GPU memory a plan gives to caches of the host's experts."""

from __future__ import annotations

from collections.abc import Sequence

SPARE = 64 * 2**20
"""Of what is left, kept back since the cache's buffers are rounded up and its kernels take room."""
LEAST_SHARE = 1 / 32
"""A cache of less of the experts catches too few uses to pay for looking them up."""


def layers_to_move(fewest: int) -> int:
    """Of the layers with experts, given that no fewer fit.

    With a fifth more on the host, their memory holds a sixth of the host's experts. A larger
    cache catches few more uses, and each further layer costs a step a wait for the CPU.
    """
    return -(-6 * fewest // 5)


def share_out(size: int, cacheable: Sequence[int]) -> list[int]:
    """`size` bytes over partitions with so many bytes of experts, each in proportion."""
    total = sum(cacheable)
    return [own and min(own, size * own // total) for own in cacheable]


def of_what_is_left(left: int, cacheable: Sequence[int]) -> list[int]:
    """As `share_out`, or nothing if that would be too little."""
    size = max(left - SPARE, 0)
    return share_out(size * (size >= LEAST_SHARE * sum(cacheable)), cacheable)
