"""A list of nodes, and its translation for the native engine."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from cuca.errors import ModelFileError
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
    Value,
    Weight,
    emit,
)

T = TypeVar("T")


class Source(Protocol):
    """A model's header and data: a `_native.Gguf`, or tensors in memory."""

    def metadata(self) -> Mapping[str, Any]: ...

    def tensors(self) -> Mapping[str, tuple[str, Sequence[int]]]: ...

    def floats(self, name: str) -> bytes: ...


@dataclass
class Graph:
    """Nodes in running order: a whole model, or the run of it that one device holds."""

    nodes: list[Node]
    outputs: list[Node]

    @classmethod
    def of(cls, *outputs: Value) -> Graph:
        """All that `outputs` depend on."""
        wholes = [v.node if v.is_whole else _copy(v) for v in outputs]
        found, pending = set(wholes), list(wholes)
        while pending:
            new = {value.node for value in pending.pop().uses(Value)} - found
            found |= new
            pending += new
        nodes = [node for node in found if not isinstance(node.op, Input)]
        return cls(sorted(nodes, key=lambda node: node.serial), wholes)

    @property
    def inputs(self) -> list[Node]:
        """What it reads or hands on but does not compute, in the order of tracing."""
        read = {value.node for value in self.uses(Value)}
        return sorted(read.union(self.outputs).difference(self.nodes), key=lambda node: node.serial)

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
        encoder = _Encoder([*self.inputs, *self.nodes])
        nodes = [encoder.node(node) for node in self.nodes]
        codebooks = {weight.format: _codebook(weight.format) for weight in encoder.weights}
        description = {
            "values": [
                {"rows": "outputs" if node.output_rows else "tokens", "width": node.width}
                for node in encoder.values
            ],
            "weights": [_describe(weight, weight in on_host) for weight in encoder.weights],
            "codebooks": {
                name: book.tolist() for name, book in codebooks.items() if book is not None
            },
            "caches": [{k: v for k, v in asdict(cache).items() if v} for cache in encoder.caches],
            "recurrences": [state.size for state in encoder.recurrences],
            "nodes": nodes,
            "inputs": list(range(len(encoder.values) - len(nodes))),
            "outputs": [encoder.values[node] for node in self.outputs],
        }
        try:
            text = json.dumps(description, allow_nan=False)
        except ValueError:
            raise ModelFileError("one of the model's scales is not a finite number") from None
        return native.Graph(source, text, list(encoder.constants))


def _copy(value: Value) -> Node:
    return emit(value.node.name, Map(value), value.width).node


def _describe(weight: Weight, on_host: bool) -> dict[str, Any]:
    contiguous = weight.run == weight.stride
    run, stride = (weight.rows, weight.rows) if contiguous else (weight.run, weight.stride)
    return {
        "tensor": weight.tensor,
        "format": weight.format,
        "rows": weight.rows,
        "cols": weight.cols,
        "selection": {"start": weight.start, "run": run, "stride": stride},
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
    """Turns objects into indexes. Equal weights and equal constants get one index."""

    def __init__(self, values: Iterable[Node]) -> None:
        self.values = {node: index for index, node in enumerate(values)}
        self.weights: dict[Weight, int] = {}
        self.constants: dict[bytes, int] = {}
        self.caches: dict[Cache, int] = {}
        self.recurrences: dict[Recurrence, int] = {}

    def node(self, node: Node) -> dict[str, Any]:
        op, epilogue = self.encode(node.op), self.encode(node.epilogue)
        return {"name": node.name, "op": op, "epilogue": epilogue, "out": self.values[node]}

    def encode(self, item: object) -> Any:
        match item:
            case Value():
                return {"value": self.values[item.node], "start": item.start, "width": item.width}
            case Weight():
                return _number(self.weights, item)
            case Constant():
                return _number(self.constants, item.values().tobytes())
            case Cache():
                return _number(self.caches, item)
            case Recurrence():
                return _number(self.recurrences, item)
            case Record():
                fields = dict(vars(item))
                if isinstance(item, Op):
                    fields["kind"] = item.kind
                elif isinstance(item, Epilogue) and isinstance(item.total_scale, Constant):
                    fields["total_scale"] = item.total_scale.values().item()
                return {name: self.encode(part) for name, part in fields.items()}
            case tuple():
                return [self.encode(part) for part in item]
        return item
