"""Replicas for a batch job. When one dies, Ray restarts it and its rows go to the others."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayActorError

from cuca import CucaError, LocalModelConfig
from cuca.protocols import ApiError, Exchange
from cuca.protocols.exchange import IgnoredLog
from cuca.protocols.served import cancel
from cuca.protocols.service import name_of, requests_at_once
from cuca.protocols.wire import Json
from cuca.ray.cluster import Share
from cuca.ray.replica import Replica
from cuca.ray.stages import Staging

_TRIES = 4  # of one row, in case it is the row that kills its replica
_MOST_DEATHS = 5  # of one replica, with no row answered in between


@dataclass
class _Member:
    actor: Any
    lost: asyncio.Event
    up: bool = False
    running: int = 0
    deaths: int = 0


class Pool:
    def __init__(
        self,
        config: LocalModelConfig,
        defaults: Json,
        replicas: int,
        note: Callable[[str], None],
        weights: str,
        stages: int | None = None,
    ) -> None:
        """`weights` is the `sources.identity` that each replica's model must have."""
        share, self._note, staging = Share.of(config, replicas), note, None
        if stages is not None:
            # A replica that loses a stage dies with it, so that its rows are done again.
            staging = Staging(stages, replicas, on_loss=partial(os._exit, 1))
            staging.shares(config)  # refuses a cluster that is too small
            share = Share(replace(share.config, threads=config.threads), 0, 0)
        if (room := share.room()) is not None and room < replicas:
            kind = "GPUs" if share.gpus else "CPUs"
            lack = f"the cluster has {kind} for {room} of {replicas} replicas"
            if not room:
                raise CucaError(lack)
            note(f"warning: {lack}; the others start if it grows")
        self._each = requests_at_once(config)
        self.capacity = self._each * replicas
        start = ray.remote(Replica).options(
            num_cpus=share.cpus, num_gpus=share.gpus, max_restarts=-1, scheduling_strategy="SPREAD"
        )
        each = share, name_of(config), defaults, weights, staging
        self._members = [_Member(start.remote(*each), asyncio.Event()) for _ in range(replicas)]
        self._log = IgnoredLog()  # a replica's own log does not reach the user
        self._changed = asyncio.Condition()
        self._given_up: list[CucaError] = []

    async def __aenter__(self) -> Pool:
        self._watchers = [asyncio.create_task(self._watch(member)) for member in self._members]
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(*self._watchers)
        for member in self._members:
            ray.kill(member.actor)

    async def _watch(self, member: _Member) -> None:
        """Offers a replica for rows whenever it has its model loaded."""
        error: CucaError | None = None
        while error is None and member.deaths < _MOST_DEATHS:
            try:
                # Retries carry the call over a restart.
                error = await member.actor.ready.options(max_task_retries=_MOST_DEATHS).remote()
            except RayActorError as death:
                error = CucaError(f"a replica died while loading: {death}")
            if error is None:
                member.lost.clear()
                member.up = True
                async with self._changed:
                    self._changed.notify_all()
                await member.lost.wait()
                member.deaths += 1
                self._note("warning: a replica died; its rows are done again")
        self._given_up.append(error or CucaError("a replica keeps dying"))
        if len(self._given_up) < len(self._members):
            self._note(f"warning: a replica is left out: {self._given_up[-1]}")
        async with self._changed:
            self._changed.notify_all()

    async def _least_busy(self) -> _Member:
        async with self._changed:
            while not (free := [m for m in self._members if m.up and m.running < self._each]):
                if len(self._given_up) == len(self._members):
                    raise self._given_up[0]
                await self._changed.wait()
        return min(free, key=lambda member: member.running)

    async def context_length(self) -> int:
        """That of the first replica to load."""
        while True:
            member = await self._least_busy()
            try:
                return int((await member.actor.stats.remote())["context_length"])
            except RayActorError:
                member.up = False
                member.lost.set()

    async def answer(self, route: str, body: Json) -> Json:
        for _ in range(_TRIES):
            member = await self._least_busy()
            member.running += 1
            try:
                outcome = await member.actor.answer.remote(route, body, Exchange())
            except RayActorError:
                member.up = False
                member.lost.set()
                continue
            finally:
                member.running -= 1
                async with self._changed:
                    self._changed.notify()
            member.deaths = 0
            if isinstance(outcome, ApiError):
                raise outcome
            answer: Json = outcome[0]
            self._log.tell(route, outcome[1])
            return answer
        raise ApiError(f"its replica died {_TRIES} times", 500)
