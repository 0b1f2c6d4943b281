"""What passes between a server and a service, beside the two bodies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import quote

from cuca import _limits as limits
from cuca._engine.workers import Work, Workers
from cuca.protocols.errors import ApiError, log

T = TypeVar("T")

LARGE_BYTES = 1 << 20  # of a parsed body; a smaller one is read within a few milliseconds
_NAME_LENGTH = 64
_MOST_LOGGED = 1000  # names, which a client could invent without end
_workers = Workers()


def listed(names: set[str]) -> str:
    """Short enough for a header, which proxies limit to a few KiB."""
    text = ", ".join(sorted(names))
    return text if len(text) <= 2000 else text[:2000].rpartition(", ")[0] + ", ..."


class IgnoredLog:
    """Logs each name once."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def tell(self, route: str, ignored: set[str]) -> None:
        if (new := ignored - self._logged) and len(self._logged) < _MOST_LOGGED:
            self._logged |= new
            log.warning("ignored in a request to %s: %s", route, listed(new))


@dataclass
class Exchange:
    key: str = ""  # a digest of the API key that was sent, if the server has any
    address: str = ""  # of the peer
    size: int = 0  # of the body in memory, in bytes
    load_s: float = 0.0  # that it waited for its model
    ignored: set[str] = field(default_factory=set)
    """What had no effect. The service fills it, with names that are safe in a header or a log."""

    @property
    def client(self) -> tuple[str, str]:
        return self.key, self.address

    def ignore(self, name: str) -> None:
        self.ignored.add(quote(name[:_NAME_LENGTH], safe="", errors="replace")[:_NAME_LENGTH])
        if len(self.ignored) > limits.IGNORED.most:
            raise ApiError.of(limits.IGNORED.error("the body"))

    async def perform(self, work: Callable[[], T]) -> T:
        """Does work that grows with the body: off the event loop, if the body is large."""
        return work() if self.size < LARGE_BYTES else await self.offload(work)

    async def offload(self, work: Callable[[], T]) -> T:
        return await _workers.run(Work(work, self.client))
