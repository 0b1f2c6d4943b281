"""Bounds the memory that the bodies of open requests hold, for each client and for all."""

from __future__ import annotations

from collections import Counter

from cuca.protocols import ApiError, Exchange

CLIENT_BYTES = 256 << 20
_CLIENTS = 4  # that may each use all of theirs at once
_LEAST_BYTES = 64 << 10  # what any open request is taken to hold
# Small requests may go this far past a bound, so that large ones cannot lock them out.
_SMALL_BYTES, _SMALL_EXCESS = 1 << 20, 1.25


class Admission:
    """For one event loop."""

    def __init__(self, client_bytes: int) -> None:
        self._client_bytes = client_bytes
        self._held: Counter[tuple[str, str]] = Counter()
        self._total = 0

    def hold(self, exchange: Exchange, size: int) -> None:
        """Raises `exchange.size` to `size`, or raises a 429."""
        more = max(size, _LEAST_BYTES) - exchange.size
        if more <= 0:
            return
        bound = self._client_bytes * (_SMALL_EXCESS if size < _SMALL_BYTES else 1)
        if self._held[exchange.client] + more > bound or self._total + more > _CLIENTS * bound:
            message = f"open requests are over the limit of {self._client_bytes:,} bytes a client"
            raise ApiError(message, 429, "rate_limit_exceeded")
        self._held[exchange.client] += more
        self._total += more
        exchange.size += more

    def release(self, exchange: Exchange) -> None:
        self._total -= exchange.size
        self._held[exchange.client] -= exchange.size
        if not self._held[exchange.client]:
            del self._held[exchange.client]
