"""The flags that put a model on a Ray cluster."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Option

from cuca import ConfigError, LocalModelConfig

RayFlag = Annotated[
    str | None, Option("--ray", metavar="ADDRESS", help="A Ray cluster, or local to start one.")
]
ReplicasFlag = Annotated[
    int | None, Option("--replicas", metavar="N", min=1, help="Copies of the model, on Ray.")
]
StagesFlag = Annotated[
    int | None,
    Option("--stages", metavar="N", min=1, help="Workers to deal the layers to, on Ray."),
]


def check_cluster_flags(ray: str | None, stages: int | None, replicas: int | None = None) -> None:
    for flag, count in (("--stages", stages), ("--replicas", replicas)):
        if count is not None and ray is None:
            raise ConfigError(f"{flag} needs --ray")


@contextmanager
def cluster(
    ray: str | None, config: LocalModelConfig, stages: int | None, replicas: int | None = None
) -> Iterator[None]:
    """Joins the cluster, if there is one. A local one has a worker for each stage."""
    if ray is None:
        yield
        return
    from cuca.ray.cluster import connected

    cpus = (stages or 0) * (replicas or 1) * (config.threads or 0)
    with connected(ray, cpus if cpus > (os.cpu_count() or 1) else None):
        yield
