"""Joining or starting a cluster, and what a copy of the model asks of it."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

from cuca import ConfigError, CucaError, DeviceError, GpuAdapter, LocalDevice, LocalModelConfig

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name: loopback only, on any system
}
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def local_cluster(**options: Any) -> Iterator[None]:
    """A cluster of this machine alone, on loopback, with no dashboard and no usage reports.

    `options` go to `ray.init`.
    """
    with mock.patch.dict(os.environ, _PRIVATE):
        import ray
        from ray._private import node, ray_constants

        # With the dashboard off, Ray still starts its process, which asks the cloud providers'
        # metadata addresses where it runs even when usage reports are off. No setting stops that.
        no_dashboard = mock.patch.object(node.Node, "start_api_server")
        with mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False), no_dashboard:
            ray.init("local", include_dashboard=False, **_QUIET | options)
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def connected(address: str, cpus: int | None = None) -> Iterator[None]:
    """`cpus` is how many a local cluster counts, if not the machine's."""
    if address == "local":
        with local_cluster(num_cpus=cpus):
            yield
        return
    import ray

    try:
        ray.init(address, **_QUIET)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise CucaError(f"cannot join the Ray cluster at `{address}`: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@dataclass(frozen=True)
class Share:
    """One replica's or stage's part of the cluster."""

    config: LocalModelConfig
    cpus: int
    gpus: int

    @classmethod
    def of(cls, config: LocalModelConfig | str, replicas: int, spare_cpus: int = 0) -> Share:
        """`spare_cpus` are left for the cluster's other tasks."""
        import ray

        if isinstance(replicas, bool) or not isinstance(replicas, int) or replicas < 1:
            raise ConfigError(f"`replicas` must be at least 1, not {replicas!r}")
        if not ray.is_initialized():
            raise ConfigError("call `ray.init()` first, or use `cuca.ray.local_cluster()`")
        if not isinstance(config, LocalModelConfig):
            config = LocalModelConfig(source=config)
        adapters = {name: _anchored(path) for name, path in config.adapters.items()}
        config = replace(
            config, source=_anchored(config.source), adapters=adapters, on_progress=None
        )
        nodes = _nodes()
        has_gpus = any(node.get("GPU") for node in nodes)
        if gpus := (int(has_gpus) if config.device == "auto" else _gpus_of(config)):
            return cls(config, 0, gpus)
        if config.threads is None:  # the most with which all the replicas find a place
            sizes = [int(node.get("CPU", 0)) for node in nodes]
            fitting = (
                n for n in range(max(sizes), 0, -1) if _places(sizes, n, spare_cpus) >= replicas
            )
            if (threads := next(fitting, None)) is None:
                return cls(replace(config, threads=1), 0, 0)  # they share the cores
            config = replace(config, threads=threads)
        return cls(config, config.threads or 1, 0)

    def room(self) -> int | None:
        """How many such replicas the cluster's present nodes hold, if there is a limit."""
        kind, needed = ("GPU", self.gpus) if self.gpus else ("CPU", self.cpus)
        nodes = _nodes()
        return sum(int(node.get(kind, 0) // needed) for node in nodes) if needed else None

    def config_here(self) -> LocalModelConfig:
        """In a replica. CUDA and ROCm see only the GPUs that Ray gave it, but Vulkan sees all."""
        import ray

        config = self.config
        if config.device == "auto" and not self.gpus:
            return replace(config, device="cpu")
        if config.device == LocalDevice.vulkan():
            given = str(ray.get_gpu_ids()[0])
            if not given.isdecimal():
                raise DeviceError(f"Ray gave the GPU `{given}`, which has no number in Vulkan")
            return replace(config, device=LocalDevice.vulkan(GpuAdapter.discrete(int(given))))
        return config


def _anchored(source: str | os.PathLike[str]) -> str:
    """A replica has another working folder."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else path


def living_nodes() -> dict[str, Any]:
    """By their ids."""
    import ray

    listing: Any = ray.nodes
    return {node["NodeID"]: node for node in listing() if node["Alive"]}


def _nodes() -> list[dict[str, float]]:
    """The resources of each."""
    return [node["Resources"] for node in living_nodes().values()]


def _places(sizes: list[int], threads: int, spare: int) -> int:
    return min(sum(size // threads for size in sizes), (sum(sizes) - spare) // threads)


def _gpus_of(config: LocalModelConfig) -> int:
    devices = config.device if isinstance(config.device, tuple) else (config.device,)
    names = [str(device) for device in devices]
    if names in (["cpu"], ["vulkan:software"]):
        return 0
    backend = names[0].partition(":")[0]
    from_zero = [f"{backend}:{number}" for number in range(len(names))]
    if names != [backend] and (
        backend not in ("cuda", "rocm") or sorted(names) != sorted(from_zero)
    ):
        raise ConfigError(
            f"Ray chooses each replica's GPU, so the device cannot be {','.join(names)}: "
            "name only the backend, or for several GPUs a replica, cuda:0,cuda:1 and so on"
        )
    return len(names)
