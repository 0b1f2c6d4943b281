"""The workers of one model: starting them, carrying each step through them, and reviving them."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError

from cuca import ClosedError, ConfigError, CucaError, DeviceError, LocalModelConfig
from cuca import _checks as check
from cuca._engine.waiting import SLICE_S
from cuca._lower.stages import Cut, for_stages
from cuca.placement.budget import Budget
from cuca.ray.cluster import Share, living_nodes
from cuca.ray.worker import Seat, Worker, version

if TYPE_CHECKING:
    from cuca._native import Relay

log = logging.getLogger("cuca")

_PATIENCE_S = 60  # for Ray to start or restart a worker. Its load may then take any time.


@dataclass(frozen=True)
class Staging:
    """How a model is spread over a cluster."""

    stages: int
    replicas: int = 1  # copies like this one, for which the cluster must have room
    on_loss: Callable[[], object] | None = None  # told of a lost stage before any request is

    def shares(self, config: LocalModelConfig) -> list[Share]:
        """One for each stage. With "auto", stages that find no GPU run on CPUs, and come first."""
        stages = check.whole("stages", self.stages, 1)
        config, workers = for_stages(config), stages * self.replicas
        share = Share.of(config, workers)
        with_gpus = min(stages, (share.room() or 0) // self.replicas) if share.gpus else 0
        rest = share
        if with_gpus < stages and config.device == "auto":
            workers = (stages - with_gpus) * self.replicas
            rest = Share.of(replace(config, device="cpu"), workers)
        if not rest.gpus and config.threads is None:  # each learns its cores once it is placed
            rest = Share(replace(rest.config, threads=None), min(rest.cpus, 1), 0)
        if (room := rest.room()) is not None and room < workers:
            each = "a GPU" if rest.gpus else f"threads={rest.cpus}"
            raise ConfigError(
                f"stages={stages} needs {workers} workers with {each} each, "
                f"but the cluster has room for {room}"
            )
        return [rest] * (stages - with_gpus) + [share] * with_gpus


class Stages:
    """One thread at a time uses it: the load's, and then the one that runs `carry`."""

    def __init__(self, staging: Staging, shares: Sequence[Share], stop: Callable[[], object]):
        """`stop` is called during every wait, and ends it by raising."""
        self._staging, self._shares, self._stop = staging, shares, stop
        start = ray.remote(Worker).options
        self._actors: list[Any] = [
            start(
                num_cpus=share.cpus,
                num_gpus=share.gpus,
                max_restarts=-1,
                enable_task_events=False,  # or Ray would record every step
                scheduling_strategy="SPREAD",
            ).remote()
            for share in shares
        ]
        self._addresses = [""] * len(shares)
        self._seats: list[Seat] = []
        self._lost_at: float | None = None
        self._under_way: deque[list[Any]] = deque()  # for each job, each stage's result

    def budgets(self) -> list[Budget]:
        """Waits until Ray has placed all the workers."""
        self._seat(time.monotonic() + _PATIENCE_S)
        pairs = zip(self._actors, self._seats, strict=True)
        return self._results([actor.budget.remote(seat) for actor, seat in pairs])

    def load(self, identity: str, cut: Cut) -> None:
        self._model = identity, cut
        pairs = enumerate(zip(self._actors, self._seats, strict=True))
        self._results([actor.load.remote(seat, identity, cut, n) for n, (actor, seat) in pairs])

    def carry(self, relay: Relay, stop: Callable[[], object]) -> None:
        """Follows the engine's orders until it closes, and then ends the workers."""
        self._stop, fault = stop, None
        try:
            while (order := relay.order())["kind"] != "close":
                try:
                    if fault is None and order["kind"] == "send":
                        self._send(order["job"], order["inputs"], order["ask"])
                    elif fault is None:
                        relay.answer(self._receive())
                except ClosedError:
                    return
                except (CucaError, RayError) as error:
                    fault = str(error)
                if fault is not None and order["kind"] == "receive":
                    self._report(relay, fault)
                    fault = None
        finally:
            self.close()
            relay.close()

    def close(self) -> None:
        for actor in self._actors if ray.is_initialized() else ():
            with suppress(ValueError):  # it was of a cluster that has since been left
                ray.kill(actor)

    def _send(self, job: object, inputs: object, ask: object) -> None:
        """A stage's argument is the result of the one before, which Ray brings once it is there."""
        self._check()
        if self._lost_at is not None:
            self._revive(self._lost_at)
        results = []
        for actor in self._actors:
            inputs = actor.run.remote(job, inputs, ask if actor is self._actors[-1] else None)
            results.append(inputs)
        self._under_way.append(results)

    def _receive(self) -> object:
        results = self._under_way.popleft()
        try:
            return self._result(len(results) - 1, results[-1])
        except CucaError:
            self._results(results)  # the first to fail is the cause
            raise

    def _report(self, relay: Relay, fault: str) -> None:
        self._under_way.clear()
        if self._staging.on_loss:
            self._staging.on_loss()
        relay.fail(fault)
        if self._lost_at is None:
            log.warning("%s", fault)
            self._lost_at = time.monotonic()
            with suppress(CucaError, RayError):  # the next job tries again, and tells why not
                self._revive(self._lost_at)

    def _revive(self, lost_at: float) -> None:
        """A worker may come back on another machine, so it is checked as at the start."""
        while True:
            try:
                self._seat(max(lost_at + _PATIENCE_S, time.monotonic() + 1))
                break
            except DeviceError:
                if time.monotonic() > lost_at + _PATIENCE_S:
                    raise
                time.sleep(SLICE_S)
        self.load(*self._model)
        self._lost_at = None

    def _seat(self, deadline: float) -> None:
        """Finds where each worker is, and so what it has of that machine."""
        self._check()
        met = self._results([actor.introduce.remote() for actor in self._actors], deadline)
        nodes = living_nodes()
        cpus = {name: node["Resources"].get("CPU", 0) for name, node in nodes.items()}
        on_cpus = Counter(at for (_, at), it in zip(met, self._shares, strict=True) if not it.gpus)
        everywhere = on_cpus.total() * self._staging.replicas
        self._seats = []
        for stage, ((theirs, at), share) in enumerate(zip(met, self._shares, strict=True)):
            self._addresses[stage] = nodes[at]["NodeManagerAddress"] if at in nodes else ""
            if theirs != version():
                raise ConfigError(f"{self._name(stage)} has cuca {theirs}, but this is {version()}")
            own, sharers = cpus.get(at, 0), 1
            if not share.gpus:
                # Other replicas' stages are taken to be spread as the cores are.
                others = math.ceil(everywhere * own / max(sum(cpus.values()), 1))
                sharers = max(on_cpus[at], others if self._staging.replicas > 1 else 1)
            self._seats.append(
                Seat(share, sharers, share.config.threads or int(own // sharers) or 1)
            )

    def _name(self, stage: int) -> str:
        address = self._addresses[stage]
        return f"stage {stage + 1} of {len(self._actors)}" + f" (on {address})" * bool(address)

    def _check(self) -> None:
        """Before any call of Ray's, which would start a cluster of its own if there were none."""
        self._stop()
        if not ray.is_initialized():
            raise ClosedError("the Ray cluster has been left")

    def _results(self, results: Sequence[Any], deadline: float = math.inf) -> list[Any]:
        return [self._result(stage, result, deadline) for stage, result in enumerate(results)]

    def _result(self, stage: int, result: Any, deadline: float = math.inf) -> Any:
        """A worker's own error keeps its class, and loses Ray's traceback."""
        while time.monotonic() < deadline:
            self._check()
            try:
                return ray.get(result, timeout=SLICE_S)
            except GetTimeoutError:
                continue
            except RayError as error:
                cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, CucaError):
                cause.args = (f"{self._name(stage)}: {cause}",)
                raise cause
            # Ray ends with the reason, after several lines about the actor.
            why = str(cause).strip().rpartition("\n")[2]
            what = "was lost" if isinstance(cause, RayActorError) else "failed"
            raise DeviceError(f"{self._name(stage)} {what}: {why}")
        raise DeviceError(f"Ray found no room for {self._name(stage)} in {_PATIENCE_S} s")
