"""Loads models when they are asked for, and unloads them when idle or in the way."""

from __future__ import annotations

import asyncio
import gc
import math
import os
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from cuca import CucaError, LocalModel, LocalModelConfig, ModelFileError, OutOfMemoryError
from cuca.protocols import ApiError, ModelService
from cuca.protocols.errors import log
from cuca.protocols.served import cancel
from cuca.protocols.service import COUNTERS
from cuca.server.catalog import Entry
from cuca.server.sizing import Sizer, is_open
from cuca.sources import OnProgress


@dataclass(eq=False)
class Slot:
    """One stay of a model in memory, from its first request to its unloading."""

    entry: Entry
    least_context: int
    keep_s: float
    service: ModelService | None = None
    error: Exception | None = None  # of the load
    held: Counter[str] = field(default_factory=Counter)  # bytes by card
    users: list[float] = field(default_factory=list)  # when each open request came, in order
    last_used: float = 0.0
    longest: int = 0  # context that another load could give it
    draining: bool = False  # a load needs its memory, so new requests wait
    leaving: bool = False  # it goes once it has no users

    @property
    def idle_left_s(self) -> float:
        if self.users:
            return self.keep_s
        return 0 if self.leaving else self.last_used + self.keep_s - time.monotonic()

    def serves(self, entry: Entry) -> bool:
        """A checkpoint's own load converts it, and it is then listed as that file."""
        if self.entry == entry:
            return True
        own, loaded = self.entry.stored, self.service and self.service.model.config.source
        was_converted = own and own.path != loaded
        return bool(was_converted) and loaded == entry.config.source

    @property
    def gone(self) -> bool:
        """Whether it is being unloaded, or is about to be."""
        return not self.users and self.idle_left_s <= 0


class Pool:
    """For one event loop. Models load one at a time, in the order that they were asked for."""

    def __init__(self, sizer: Sizer | None) -> None:
        """Without a sizer there is only one model, which has the memory to itself."""
        self.slots: dict[str, Slot] = {}
        self.past = Counter[str]()  # the `COUNTERS` of models that have been unloaded
        self.on_progress: OnProgress = None  # of a sole model's load
        self._sizer = sizer
        self._turn, self._changed = asyncio.Lock(), asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._contexts: dict[str, int] = {}  # what the next load of a model must reach
        self._failures: dict[str, str] = {}  # the last of each model, which is logged once
        self._closed = threading.Event()

    @asynccontextmanager
    async def using(
        self, entry: Entry, least_context: int = 0, keep_s: float | None = None
    ) -> AsyncIterator[ModelService]:
        """The model stays loaded while the block runs. A failed load raises its own error."""
        slot = await self._slot_for(entry, least_context if is_open(entry.config) else 0)
        slot.users.append(came := time.monotonic())
        slot.keep_s = slot.keep_s if keep_s is None else keep_s
        try:
            while slot.service is None:
                if slot.error is not None:
                    raise slot.error
                await self._changed.wait()
            yield slot.service
        finally:
            slot.users.remove(came)
            slot.last_used = time.monotonic()
            if not slot.users:
                self._notify()

    async def unload(self, entry: Entry) -> None:
        """Returns once it is gone; or at once, if it has requests to finish first."""
        if slot := self.slots.get(entry.name):
            slot.keep_s = 0
            self._notify()
            while self.slots.get(entry.name) is slot and not slot.users:
                await self._changed.wait()

    async def close(self) -> None:
        self._closed.set()
        await cancel(*self._tasks)

    def _notify(self) -> None:
        """Wakes all who wait for a slot to change."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def _slot_for(self, entry: Entry, context: int) -> Slot:
        name = entry.name
        while slot := self.slots.get(name):
            if model := slot.service and slot.service.model:
                reach = min(context, slot.longest)
                if reach > max(model.context_length, slot.least_context):
                    self._contexts[name] = max(context, self._contexts.get(name, 0))
                outdated = name in self._contexts or model.closed or not slot.serves(entry)
                if outdated and not slot.leaving:
                    slot.leaving = True
                    self._notify()
            if not (slot.draining or slot.leaving) and (model or context <= slot.least_context):
                return slot
            del model  # or this frame would keep its file mapped
            await self._changed.wait()
        context = max(context, entry.least_context, self._contexts.pop(name, 0))
        slot = self.slots[name] = Slot(entry, context, entry.idle_s)
        self._tasks.add(task := asyncio.create_task(self._stay(slot)))
        task.add_done_callback(self._tasks.discard)
        return slot

    async def _stay(self, slot: Slot) -> None:
        name = slot.entry.name
        try:
            await self._load(slot)
            self._notify()
            while slot.service and not slot.gone:
                await self._wait(math.inf if slot.users else slot.idle_left_s)
        except Exception as error:
            if self._failures.get(name) != str(error) and not self.on_progress:  # or it is raised
                trace = None if isinstance(error, CucaError) else error
                log.warning("`%s` could not be loaded: %s", name, error, exc_info=trace)
            self._failures[name], slot.error = str(error), error
        finally:
            slot.leaving = True
            try:
                await self._close(slot)
            finally:
                slot.error = slot.error or ApiError("the server is shutting down", 503)
                del self.slots[name]
                self._notify()

    async def _wait(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(min(seconds, 3600), self._notify)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()

    async def _close(self, slot: Slot) -> None:
        if slot.service is not None:
            await slot.service.model.close()
            self.past.update({name: slot.service.figures()[name] for name in COUNTERS})
            slot.service = None
            gc.collect()  # the tokenizer, which may lie in a cycle, keeps the file mapped

    async def _load(self, slot: Slot) -> None:
        """Leaves `slot.service` empty if all its clients leave while it waits for memory."""
        entry, config = slot.entry, slot.entry.config
        if entry.problem:
            raise ModelFileError(entry.problem)
        if entry.stored is not None:
            config = await asyncio.to_thread(entry.stored.ready, config, self._closed.is_set)
        async with self._turn:
            if self._sizer is None:
                model: LocalModel | None = await LocalModel.load(
                    config, on_progress=self.on_progress
                )
            else:
                model = await self._load_among_others(self._sizer, slot, config)
            if model is not None:
                slot.service = ModelService(
                    model, entry.name, entry.defaults, entry.preamble, unloads=True
                )
                slot.last_used = time.monotonic()

    async def _load_among_others(
        self, sizer: Sizer, slot: Slot, config: LocalModelConfig
    ) -> LocalModel | None:
        held = _held(self.slots.values())
        sized = await asyncio.to_thread(sizer.size, config, slot.least_context, held)
        needed, capacity = sized.taken_by(sized.placement), dict(sized.capacity)
        while True:
            # A model that cannot fit alone unloads nothing: its load raises, and says why.
            if sized.placement.fits and not await self._make_room(slot, needed, capacity):
                return None
            try:
                model = await LocalModel.load(sized.config)
            except OutOfMemoryError:
                # Drivers and other programs take memory too. Try again with one model fewer.
                held, card = _held(self.slots.values()), sized.budgets[0].card
                if not sized.placement.fits or not held[card]:
                    raise
                capacity[card] = held[card] + needed[card] - 1
            else:
                slot.held, slot.longest = sized.taken_by(model.placement), sized.longest
                return model

    async def _make_room(self, slot: Slot, needed: Counter[str], capacity: dict[str, int]) -> bool:
        """Waits until `needed` fits, or else until nobody wants it any more."""
        try:
            while slot.users:
                victims = _victims([s for s in self.slots.values() if s.held], needed, capacity)
                if not victims:
                    return True
                if busy := [victim for victim in victims if victim.users]:
                    for victim in busy:  # or steady requests could keep this load out for ever
                        victim.draining = True
                elif not all(victim.leaving for victim in victims):
                    for victim in victims:
                        victim.leaving = True
                    self._notify()
                await self._changed.wait()
            return False
        finally:
            for other in self.slots.values():
                other.draining = False
            self._notify()


def _held(slots: Iterable[Slot]) -> Counter[str]:
    return sum((slot.held for slot in slots), Counter())


def _victims(loaded: list[Slot], needed: Counter[str], capacity: dict[str, int]) -> list[Slot]:
    """Those that must go. A model that is alone on its devices always has room."""

    def fits(staying: list[Slot]) -> bool:
        held = _held(staying)
        return all(
            held[card] + needed[card] <= capacity.get(card, math.inf) for card in held & needed
        )

    def rank(slot: Slot) -> tuple[bool, bool, float]:
        """Idle ones by their last use; then busy ones, of which one with young requests will
        probably finish first."""
        if slot.users:
            return True, not (slot.draining or slot.leaving), -slot.users[0]
        return False, not slot.gone, slot.last_used

    staying: list[Slot] = []
    for slot in sorted(loaded, key=rank, reverse=True):
        if fits([*staying, slot]):
            staying.append(slot)
    return [slot for slot in loaded if slot not in staying]


def load_failure(entry: Entry, error: Exception) -> ApiError:
    """Without the server's folders, which are no business of a client's."""
    if isinstance(error, ApiError):
        return ApiError(str(error), error.status)
    cause = str(error) if isinstance(error, CucaError) else type(error).__name__
    for path in (entry.config.source, entry.config.drafter, *entry.config.adapters.values()):
        if path and (folder := os.path.dirname(path)):
            cause = cause.replace(folder + os.sep, "")
    return ApiError(f"`{entry.name}` could not be loaded: {cause}", 500, "model_not_loaded")
