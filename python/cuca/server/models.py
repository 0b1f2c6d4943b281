"""A service of several models, of which a request's `model` chooses one."""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace

from cuca import CucaError
from cuca import _limits as limits
from cuca._engine.describe import Description, describe
from cuca.protocols import ApiError, Exchange, ModelService
from cuca.protocols.cards import Card, unknown_model
from cuca.protocols.errors import log
from cuca.protocols.ollama.base import OllamaRequest
from cuca.protocols.service import COUNTERS, GAUGES, SERVER_ROUTES
from cuca.protocols.wire import Frames, Json, json_line
from cuca.server.catalog import Catalog, Entry
from cuca.server.pool import Pool, load_failure
from cuca.server.sizing import USUAL_CONTEXT, Sizer
from cuca.sources import OnProgress


class Models:
    def __init__(self, catalog: Catalog, memory_limit: int | None = None) -> None:
        """`memory_limit` is for all models together, on each device."""
        self.catalog = catalog
        self.pool = Pool(None if catalog.sole else Sizer(memory_limit))
        self._describing = asyncio.Lock()
        self._descriptions: dict[str, tuple[object, Description]] = {}  # with their files' stamps

    async def start(self, on_progress: OnProgress = None) -> int | None:
        """A sole model is loaded at once, and its context is given. Its failure is raised."""
        await self.catalog.refresh()
        if (entry := self.catalog.sole) is None:
            return None
        self.pool.on_progress = on_progress
        async with self.pool.using(entry) as service:
            self.pool.on_progress = None
            return service.model.context_length

    async def answer(self, route: str, body: Json, exchange: Exchange) -> Json:
        if farewell := await self._unload_if_asked(route, body):
            return farewell
        async with self._serving(route, body, exchange) as (service, name):
            return await service.answer(route, body, exchange, name)

    async def frames(self, route: str, body: Json, exchange: Exchange) -> Frames:
        if farewell := await self._unload_if_asked(route, body):
            yield ""
            yield json_line(farewell)
            return
        async with (
            self._serving(route, body, exchange) as (service, name),
            aclosing(service.frames(route, body, exchange, name)) as frames,
        ):
            async for frame in frames:
                yield frame

    async def _find(self, name: object) -> tuple[Entry, str]:
        found = self.catalog.find(name)
        if found is None or found[0].name not in self.pool.slots:  # it may be new, or replaced
            await self.catalog.refresh()
            found = self.catalog.find(name)
        if found is None:
            raise unknown_model(name, (n for entry in self.catalog.entries for n in entry.names))
        return found

    async def _unload_if_asked(self, route: str, body: Json) -> Json | None:
        kind = SERVER_ROUTES[route]
        if not issubclass(kind, OllamaRequest) or not (farewell := kind.farewell(body)):
            return None
        entry, name = await self._find(body.get("model"))
        await self.pool.unload(entry)
        return {"model": str(body.get("model") or name)[: limits.NAME.most], **farewell}

    @asynccontextmanager
    async def _serving(
        self, route: str, body: Json, exchange: Exchange
    ) -> AsyncIterator[tuple[ModelService, str]]:
        began, kind = time.monotonic(), SERVER_ROUTES[route]
        entry, name = await self._find(body.get("model"))
        context, keep_s = 0, None
        if issubclass(kind, OllamaRequest):
            context, keep_s = kind.least_context(body), kind.keep_s(body)
        async with AsyncExitStack() as stack:
            try:
                service = await stack.enter_async_context(self.pool.using(entry, context, keep_s))
            except Exception as error:
                raise load_failure(entry, error) from None
            exchange.load_s = time.monotonic() - began
            yield service, name

    async def stats(self) -> dict[str, int]:
        total = Counter(self.pool.past)
        for slot in self.pool.slots.values():
            if slot.service is not None:
                if self.catalog.sole and slot.service.model.closed and not slot.leaving:
                    raise ApiError("the model is closed", 503)
                total.update(slot.service.figures())
        return {name: total[name] for name in (*GAUGES, *COUNTERS)}

    async def cards(self, loaded: bool = False) -> list[Card]:
        if loaded:
            cards = [await self._card(slot.entry) for slot in list(self.pool.slots.values())]
            return [card for card in cards if card.placement]
        await self.catalog.refresh()
        cards = []
        for entry in self.catalog.entries:
            card = await self._card(entry)
            cards += [replace(card, name=name) for name in entry.names]
        return cards

    async def card(self, name: object) -> Card:
        entry, name = await self._find(name)
        return replace(await self._card(entry), name=name)

    async def _card(self, entry: Entry) -> Card:
        modified, description = await self._described(entry)
        context = entry.config.context_length
        if not isinstance(context, int):
            usual = math.inf if context == "fit" else max(USUAL_CONTEXT, entry.least_context)
            context = int(
                min(description.number("context_length"), entry.config.kv_tokens or usual)
            )
        elif "completion" not in description.capabilities:
            context = min(context, description.number("context_length"))
        sampling = {k: v for k, v in vars(entry.config.sampling).items() if v is not None}
        card = Card(entry.name, description, modified, context or None, digest=entry.digest)
        card = replace(card, defaults=sampling | entry.defaults, preamble=entry.preamble)
        slot = self.pool.slots.get(entry.name)
        if slot is None or slot.service is None or slot.gone:
            return card
        model, left_s = slot.service.model, slot.idle_left_s
        expires = time.time() + left_s if math.isfinite(left_s) else None
        return replace(
            card, context_length=model.context_length, placement=model.placement, expires=expires
        )

    async def _described(self, entry: Entry) -> tuple[float, Description]:
        """With the time of its file. Each file is read once, for as long as it is untouched."""
        modified = 0.0
        with suppress(OSError):
            modified = os.stat(entry.config.source).st_mtime
        stamp = entry.config.source, modified
        if self._descriptions.get(entry.name, (None,))[0] != stamp:
            async with self._describing:
                if self._descriptions.get(entry.name, (None,))[0] != stamp:
                    self._descriptions[entry.name] = stamp, await asyncio.to_thread(_read, entry)
        return modified, self._descriptions[entry.name][1]


def _read(entry: Entry) -> Description:
    """A model whose file is damaged is listed too, with no capabilities."""
    try:
        return Description(problem=entry.problem) if entry.problem else describe(entry.config)
    except Exception as error:  # whatever it is, it must not spoil the list of the others
        if not isinstance(error, (CucaError, OSError)):
            log.warning("`%s` could not be read", entry.name, exc_info=error)
        return Description(problem=str(error))
