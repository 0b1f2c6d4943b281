"""Gives each node a place, and cuts the graph into partitions where the place changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from cuca.graph import Graph
from cuca.graph.ops import Cache, Experts, Node
from cuca.models import Traced

HOST = -1
"""A place is this, or an index into the list of GPUs."""


@dataclass(frozen=True)
class Split:
    places: tuple[int, ...]  # of each layer
    host_experts: frozenset[int] = frozenset()  # the layers whose experts stay on the host

    @property
    def gpu_layers(self) -> int:
        return sum(place != HOST for place in self.places)

    def place(self, node: Node) -> int:
        """What comes before the layers goes with the first, and the head with the last."""
        if isinstance(node.op, Experts) and node.layer in self.host_experts:
            return HOST
        return self.places[min(max(node.layer, 0), len(self.places) - 1)]


def borrowed(places: Sequence[int]) -> list[int]:
    """The places, with each of the host's replaced by the GPU before it, or else by the first."""
    gpu = next((place for place in places if place != HOST), HOST)
    return [gpu := gpu if place == HOST else place for place in places]


def boundaries(model: Traced) -> list[int]:
    """The layers that a device can start with: none of them reads an earlier layer's K/V."""
    first: dict[Cache, int] = {}
    inside: set[int] = set()
    for node in model.graph.nodes:
        for cache in node.uses(Cache):
            inside.update(range(first.setdefault(cache, node.layer) + 1, node.layer + 1))
    return [layer for layer in range(model.layers + 1) if layer not in inside]


def layer_places(
    starts: Sequence[int], gpu_layers: int, shares: Sequence[float]
) -> tuple[int, ...]:
    """The last `gpu_layers` or fewer, dealt to the GPUs in order. `starts` are the boundaries."""
    layers = starts[-1]
    usable = [start for start in starts if start >= layers - gpu_layers]
    places = [HOST] * usable[0]
    for gpu, so_far in enumerate(accumulate(shares)):
        ideal = usable[0] + (layers - usable[0]) * so_far / sum(shares)
        end = min((abs(start - ideal), -start) for start in usable)[1]
        places += [gpu] * (-end - len(places))
    return tuple(places)


def cut(graph: Graph, places: Sequence[int]) -> list[tuple[int, Graph]]:
    """The partitions, given each node's place. One's outputs are the next one's inputs."""
    pairs = zip(places, graph.nodes, strict=True)
    groups = [(place, [n for _, n in group]) for place, group in groupby(pairs, lambda p: p[0])]
    partitions, wanted, names = [], graph.outputs, graph.names
    for place, nodes in reversed(groups):
        partitions.append((place, Graph(nodes, wanted, names)))
        wanted, names = partitions[-1][1].inputs, ()
    return partitions[::-1]
