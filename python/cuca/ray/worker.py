"""One stage of a model, in an actor. It reads only its own layers of the file."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import ray

import cuca
from cuca import ConfigError, CucaError, DeviceError, LocalModelConfig, sources
from cuca._engine.loading import open_adapters, settled
from cuca._lower import target
from cuca._lower.stages import Cut, stage_budget
from cuca._runtime import GRAPH_SCHEMA, native_for
from cuca._runtime.hardware import card_file
from cuca.graph import Bundle
from cuca.placement.budget import Budget
from cuca.ray.cluster import Share
from cuca.verify import selfcheck


def version() -> str:
    return f"{cuca.__version__} (schema {GRAPH_SCHEMA})"


@dataclass(frozen=True)
class Seat:
    """A worker's part of its machine."""

    share: Share
    sharers: int  # stages that use the same memory, with itself
    threads: int

    def opened(self) -> tuple[ModuleType, LocalModelConfig]:
        config = settled(replace(self.share.config_here(), threads=self.threads))
        return native_for(config.devices[0], config), config


class Worker:
    """It starts empty, also after a restart. Ray runs its calls in the order they were made."""

    def __init__(self) -> None:
        self._run: Callable[..., Any] | None = None

    def introduce(self) -> tuple[str, str]:
        """Its version and its node. This has no arguments, so that any version can answer."""
        return version(), ray.get_runtime_context().get_node_id()

    def budget(self, seat: Seat) -> Budget:
        return stage_budget(*seat.opened(), seat.sharers)

    def load(self, seat: Seat, identity: str, cut: Cut, stage: int) -> None:
        if self._run is not None:
            return
        native, config = seat.opened()
        file, adapters = native.Gguf(sources.resolve(config)), open_adapters(native, config)
        if sources.identity(config) != identity:
            name = os.fspath(config.source)
            raise ConfigError(f"`{name}`, or an adapter, is another file there than here")
        graph, lowered = cut.lowered(native, Bundle(file, adapters), config, stage)
        device = config.devices[0]

        def start() -> Any:
            if device.required_feature and config.kernels == "tuned":
                selfcheck.ensure(native, device, config, [graph])
            return native.Runner(lowered, cut.limits, target(device, config))

        runner = selfcheck.giving_way([card_file(native, device, config)], start)
        files = [file, *adapters.values()]
        self._run = partial(native.run_stage, runner, len(graph.outputs), files)

    def run(self, job: object, inputs: object, ask: object) -> object:
        """`inputs` are what the stage before gave. Only the last stage has an `ask`."""
        if self._run is None:
            raise DeviceError("it has restarted, or failed earlier")
        try:
            return self._run(job, inputs, ask)
        except CucaError:
            self._run = None  # its device's state is unknown
            raise
