"""A list of nodes, and its translation for the native engine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from cuca.graph.ops import (
    Cache,
    Constant,
    Epilogue,
    Floats,
    Input,
    Map,
    Node,
    Op,
    Record,
    Recurrence,
    Uncached,
    Value,
    Weight,
    emit,
)

T = TypeVar("T")
Sizes = Mapping[str, int]  # weights, state and scratch


class Source(Protocol):
    """A model's header and data: a `_native.Gguf`, or tensors in memory."""

    def metadata(self) -> Mapping[str, Any]: ...

    def tensors(self) -> Mapping[str, tuple[str, Sequence[int]]]: ...

    def floats(self, name: str) -> bytes: ...


class ImageEncoder(Protocol):
    """What tracing and planning need of a vision projector. A step reads whole tiles."""

    graph: Graph
    width: int  # of a row of its result
    tile_tokens: int  # the most rows that it makes of a tile
    most_tiles: int  # of an image

    @property
    def tile_patches(self) -> int:
        """The most rows that it reads for a tile."""


@dataclass
class Graph:
    """Nodes in running order: a whole model, or the partition of it that one device holds."""

    nodes: list[Node]
    outputs: list[Node]
    names: Sequence[str] = ()  # of the first outputs; the others, and inputs, go by their nodes'

    @classmethod
    def of(cls, *outputs: Value, names: Sequence[str] = ()) -> Graph:
        """All that `outputs` depend on."""
        wholes = [v.node if v.is_whole else _copy(v) for v in outputs]
        found, pending = set(wholes), list(wholes)
        while pending:
            new = {value.node for value in pending.pop().uses(Value)} - found
            found |= new
            pending += new
        nodes = [node for node in found if not isinstance(node.op, Input)]
        return cls(sorted(nodes, key=lambda node: node.serial), wholes, names)

    @property
    def inputs(self) -> list[Node]:
        """What it reads or hands on but does not compute, in the order of tracing."""
        read = {value.node for value in self.uses(Value)}
        return sorted(read.union(self.outputs).difference(self.nodes), key=lambda node: node.serial)

    @property
    def has_sums(self) -> bool:
        """Whether it is one GPU's part of a split by row."""
        return any(node.summed for node in self.nodes)

    def uses(self, kind: type[T]) -> list[T]:
        """Its distinct operands, weights, constants or states."""
        return list(dict.fromkeys(item for node in self.nodes for item in node.uses(kind)))

    def readers(self) -> Counter[Node]:
        """How often each result is read, by a node or by the host."""
        reads = Counter(value.node for node in self.nodes for value in node.uses(Value))
        reads.update(self.outputs)
        return reads

    def to_native(self, native: Any, source: Source, on_host: Collection[Weight] = ()) -> Any:
        """The checked `_native.Graph`. `on_host` are the tables that a GPU leaves in the file."""
        encoder = _Encoder(self, read=True)
        description = encoder.description(on_host)
        books = {weight.format: _codebook(weight.format) for weight in encoder.weights}
        codebooks = {name: book.tolist() for name, book in books.items() if book is not None}
        computed = {weight.tensor: weight.computed for weight in encoder.weights if weight.computed}
        return native.Graph(
            _WithComputed(source, computed), description, list(encoder.constants), codebooks
        )

    def footprint(self, native: Any, host_nodes: Collection[int] = ()) -> Footprint:
        """Its sizes, from shapes alone. A GPU leaves the nodes at `host_nodes` to the CPU."""
        encoder = _Encoder(self, read=False)
        description = encoder.description()
        lengths = [constant.size for constant in encoder.constants]
        counted = native.Footprint(description, lengths, set(host_nodes))
        weights = list(encoder.weights)
        tables = {weights[number]: size for number, size in counted.tables().items()}
        hosted = sorted(host_nodes), counted.cacheable(), counted.pinned()
        return Footprint(counted.sizes, tables, counted.largest_page(), *hosted)


@dataclass(frozen=True)
class Footprint:
    """A graph's memory in bytes, as `rust/graph/src/footprint.rs` counts it."""

    sizes: Callable[[dict[str, int]], tuple[Sizes, Sizes]]  # by limits: on its device, on the host
    tables: dict[Weight, int]  # those that are only looked up in, and so can stay in the file
    largest_page: int  # of any cache's keys, or of its values
    host_nodes: list[int]
    cacheable: int  # the experts of those that a cache on the GPU can hold
    pinned: tuple[int, int]  # more scratch where weights come from pinned memory: its, the host's


@dataclass(frozen=True)
class _WithComputed:
    """Where `_native.Graph` finds each tensor."""

    source: Source
    computed: Mapping[str, Constant]

    def raw(self, name: str) -> bytes | tuple[Source, str]:
        own = self.computed.get(name)
        return own.values().tobytes() if own else (self.source, name)


def _copy(value: Value) -> Node:
    return emit(value.node.name, Map(value), value.width).node


def _shape(heads: Cache | Uncached) -> dict[str, Any]:
    return vars(heads) | {"window": heads.window or None}


def _describe(weight: Weight, on_host: bool, read: bool) -> dict[str, Any]:
    contiguous = weight.run == weight.stride
    run, stride = (weight.rows, weight.rows) if contiguous else (weight.run, weight.stride)
    band = {"band": {"start": weight.band[0], "whole": weight.band[1]}} if weight.band else {}
    return band | {
        "tensor": weight.tensor,
        "format": weight.format,
        "rows": weight.rows,
        "cols": weight.cols,
        "selection": {"start": weight.start, "run": run, "stride": stride},
        "scales": (weight.scales.values().tolist() if read else [1.0]) if weight.scales else [],
        "on_host": on_host,
    }


@cache
def _codebook(format_name: str) -> NDArray[np.int8] | None:
    if not format_name.startswith(("IQ1", "IQ2", "IQ3")):
        return None
    import gguf.quants  # slow to import, and only these formats need it

    kind = getattr(gguf.quants, format_name)
    kind.init_grid()
    return np.asarray(kind.grid, np.int8).ravel()


def floats(source: Source, name: str, format_name: str) -> Floats:
    """A whole tensor, flat."""
    codebook = _codebook(format_name)
    extra = () if codebook is None else (codebook.tobytes(),)
    return np.frombuffer(source.floats(name, *extra), np.float32)


def _number(table: dict[T, int], key: T) -> int:
    return table.setdefault(key, len(table))


class _Encoder:
    """Turns objects into indexes. Equal weights get one index, and so do equal constants."""

    def __init__(self, graph: Graph, read: bool) -> None:
        """Unless it may `read` the file's tensors, it computes no constant."""
        self._graph, self._inputs, self._read = graph, graph.inputs, read
        self.values = {node: index for index, node in enumerate([*self._inputs, *graph.nodes])}
        self.weights: dict[Weight, int] = {}
        self.constants: dict[Any, int] = {}  # by their bytes, or else each as it is
        self.caches: dict[Cache, int] = {}
        self.recurrences: dict[Recurrence, int] = {}

    def description(self, on_host: Collection[Weight] = ()) -> dict[str, Any]:
        """As `rust/python/src/graph.rs` reads it."""
        nodes = [self.node(node) for node in self._graph.nodes]
        return {
            "values": [
                {"rows": "outputs" if node.output_rows else "tokens", "width": node.width}
                for node in self.values
            ],
            "weights": [_describe(each, each in on_host, self._read) for each in self.weights],
            "caches": [_shape(cache) for cache in self.caches],
            "recurrences": [state.size for state in self.recurrences],
            "nodes": nodes,
            "inputs": self.ports(self._inputs),
            "outputs": self.ports(self._graph.outputs, self._graph.names),
        }

    def ports(self, nodes: Sequence[Node], names: Sequence[str] = ()) -> list[dict[str, Any]]:
        """A name that comes again gets the port's number, alike on both sides of a partition."""
        ports: dict[str, int] = {}
        for number, node in enumerate(nodes):
            name = names[number] if number < len(names) else node.name
            ports[f"{name}#{number}" if name in ports else name] = self.values[node]
        return [{"name": name, "value": value} for name, value in ports.items()]

    def node(self, node: Node) -> dict[str, Any]:
        op, epilogue = self.encode(node.op), self.encode(node.epilogue)
        own = {"name": node.name, "op": op, "epilogue": epilogue, "out": self.values[node]}
        return own | {"summed": True} if node.summed else own

    def encode(self, item: object) -> Any:
        match item:
            case Value():
                return {"value": self.values[item.node], "start": item.start, "width": item.width}
            case Weight():
                return _number(self.weights, item)
            case Constant():
                return _number(self.constants, item.values().tobytes() if self._read else item)
            case Cache():
                return _number(self.caches, item)
            case Uncached():
                return _shape(item)
            case Recurrence():
                return _number(self.recurrences, item)
            case Record():
                fields = dict(vars(item))
                if isinstance(item, Op):
                    fields["kind"] = item.kind
                elif isinstance(item, Epilogue) and isinstance(item.total_scale, Constant):
                    fields["total_scale"] = item.total_scale.values().item() if self._read else 1.0
                return {name: self.encode(part) for name, part in fields.items()}
            case tuple():
                return [self.encode(part) for part in item]
        return item
