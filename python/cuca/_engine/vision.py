"""Turns a prompt's images into rows, on the projector's own engine, and keeps the latest ones."""

from __future__ import annotations

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from cuca._engine.options import Options
from cuca._engine.waiting import Steps, read_rows, shared_future
from cuca._engine.workers import Work
from cuca._lower import Prepared
from cuca.chat.images import Shown
from cuca.errors import ClosedError
from cuca.graph.ops import Attention
from cuca.models.projectors import Projector

if TYPE_CHECKING:
    from cuca._native import Engine, Media, Patches
    from cuca.chat.pictures import Picture

_AT_ONCE = 4  # images that are being encoded; each holds tens of megabytes meanwhile
_KEPT_BYTES = 256 << 20  # of rows; but a whole context's are always kept


@dataclass(frozen=True)
class Encoder:
    """A projector that is loaded."""

    projector: Projector
    engine: Engine


class Loading(Protocol):
    def cancel(self) -> None: ...


Starter = Callable[[Future[Encoder]], Loading]
"""Begins to load the projector. The future gets it, or the error."""


class Vision:
    """Any thread, task or event loop may use it."""

    def __init__(
        self,
        native: ModuleType,
        projector: Projector,
        encoder: Encoder | Starter,
        model: Prepared,
        threads: int | None,
    ) -> None:
        """`projector` need have no weights: it gives the sizes and markers of prompts."""
        self.projector, self._native, self._threads = projector, native, threads
        ops = (node.op for _, graph in model.graphs for node in graph.nodes)
        self._both_ways = any(isinstance(op, Attention) and op.mask == "by_span" for op in ops)
        self._lock = threading.Lock()
        self._encoder = encoder
        self._loading: tuple[Future[Encoder], Loading] | None = None
        self._closed = False
        # By scope and content, the oldest first: an image's runs of rows, and how many rows.
        self._kept: OrderedDict[Hashable, tuple[list[Media], int]] = OrderedDict()
        self._room = max(model.model.limits.context, _KEPT_BYTES // (4 * projector.width))  # rows
        self._encoding: dict[Hashable, Future[None]] = {}
        # Who is encoding or waits to, in order: for each client, and under `None` for all.
        self._lines: defaultdict[Hashable, list[Future[None]]] = defaultdict(list)

    def media(self, images: Sequence[Shown], options: Options) -> Steps[list[tuple[int, Media]]]:
        """Each run of rows, with its position in the prompt."""
        scope = object() if options.scope is None else options.scope
        placed: list[tuple[int, Media]] = []
        for shown in images:
            runs = yield from self._runs(shown, (scope, shown.picture.key), options)
            placed += zip((run.start for run in shown.runs), runs, strict=True)
        return placed

    def close(self) -> None:
        self._closed = True
        self._kept = OrderedDict()
        if self._loading:
            self._loading[1].cancel()
        if isinstance(self._encoder, Encoder):
            self._encoder.engine.close()

    def join(self, timeout: float) -> bool:
        return not isinstance(self._encoder, Encoder) or self._encoder.engine.join(timeout)

    def _runs(self, shown: Shown, key: Hashable, options: Options) -> Steps[list[Media]]:
        """An image that another request is encoding is waited for, and not encoded twice."""
        while True:
            with self._lock:
                kept = self._kept
                if key in kept:
                    kept.move_to_end(key)
                    return kept[key][0]
                if (other := self._encoding.get(key)) is None:
                    done = self._encoding[key] = shared_future()
                    break
            yield other
        # A client's flood waits in its own line, so that others find the common one short.
        lines = (options.client[:3], None)
        try:
            for line in lines:
                yield from self._turn(line, done)
            runs = yield from self._encoded(shown, options.client)
            if options.scope is not None:
                self._keep(key, runs, sum(map(len, shown.runs)))
            return runs
        finally:
            with self._lock:
                del self._encoding[key]
                for line in lines:
                    self._lines[line] = [other for other in self._lines[line] if other is not done]
                    if not self._lines[line]:
                        del self._lines[line]
            done.set_result(None)

    def _turn(self, line: Hashable, done: Future[None]) -> Steps[None]:
        with self._lock:
            self._lines[line].append(done)
        while True:
            with self._lock:
                ahead = self._lines[line].index(done) - _AT_ONCE
                if ahead < 0:
                    return
                other = self._lines[line][ahead]
            yield other

    def _keep(self, key: Hashable, runs: list[Media], rows: int) -> None:
        with self._lock:
            kept = self._kept
            kept[key] = runs, rows
            held = sum(count for _, count in kept.values())
            while held > self._room:
                held -= kept.popitem(last=False)[1][1]

    def _encoded(self, shown: Shown, client: tuple[str, ...]) -> Steps[list[Media]]:
        encoder = yield from self._loaded()
        engine = encoder.engine
        tiles = yield Work(partial(self._tiles, encoder.projector, shown.picture), client)
        tickets = [(engine.project(patches, count, client), count) for patches, count in tiles]
        del tiles
        parts = []
        try:
            for ticket, count in tickets:
                parts.append((yield from read_rows(engine, ticket, count, "pooled")))
        finally:
            for ticket, _ in tickets:
                ticket.cancel()
        runs: list[Media] = yield Work(partial(self._as_media, shown, parts), client)
        return runs

    def _tiles(self, projector: Projector, picture: Picture) -> list[tuple[Patches, int]]:
        from cuca._engine.tiles import tiles_of  # Pillow is slow to import

        return tiles_of(self._native, projector, picture, self._threads)

    def _as_media(self, shown: Shown, parts: list[Any]) -> list[Media]:
        rotary = self.projector.rotary(*shown.picture.size)
        positions = b"" if rotary is None else rotary.tobytes()
        runs = np.split(np.concatenate(parts), np.cumsum(list(map(len, shown.runs)))[:-1])
        make = self._native.Media
        return [make(run.tobytes(), run.shape[1], positions, self._both_ways) for run in runs]

    def _loaded(self) -> Steps[Encoder]:
        """A load that has failed is tried again at the next image."""
        with self._lock:
            encoder, loading = self._encoder, self._loading
            if not isinstance(encoder, Encoder) and (not loading or _has_failed(loading[0])):
                future = shared_future()
                loading = self._loading = future, encoder(future)
        if self._closed:
            self.close()  # that load too
            raise ClosedError("the model is closed")
        if not isinstance(encoder, Encoder):
            assert loading is not None
            yield loading[0]
            encoder = self._encoder = loading[0].result()
        return encoder


def _has_failed(load: Future[Encoder]) -> bool:
    return load.done() and load.exception() is not None
