"""How much state the scheduler wants, for the plan to count.

It runs with less, down to `least`, by making requests wait and by caching less.
"""

from __future__ import annotations

from typing import NamedTuple

PAGE = 64
"""Tokens in a K/V page."""

SNAPSHOTS = 8
"""Recurrent slots, and windows' worth of pages, that are there for the prefix cache."""


class Need(NamedTuple):
    least: int
    wanted: int


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def windowed_pages(window: int, context: int, pages: int, tokens: int, sequences: int) -> Need:
    """For the widest `window` of any cache. The others are fields of the limits."""
    least = min(pages_for(context), pages_for(window + tokens) + 1)
    wanted = (sequences + SNAPSHOTS) * (pages_for(window) + 2) + pages_for(tokens)
    return Need(least, max(least, min(wanted, pages)))


def slots(sequences: int) -> Need:
    """A running request holds one slot, and another while its draft is checked."""
    return Need(1, sequences + SNAPSHOTS)


def output_rows(sequences: int, draft_tokens: int) -> Need:
    """`draft_tokens` is 0 without a drafter. Drafts are cut to the rows that a step has left."""
    return Need(1, max(sequences, 1 + draft_tokens) + 3 * draft_tokens)
