"""What a family's function is traced with: the file's metadata and tensors, by their GGUF names."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cuca.errors import ModelFileError
from cuca.graph.adapters import Adapters
from cuca.graph.dialects import OTHER_MODELS, keys_of
from cuca.graph.formula import Term, formula
from cuca.graph.ops import (
    Constant,
    Embed,
    Given,
    LayerNorm,
    Matmul,
    Norm,
    Normalize,
    Op,
    Projection,
    Value,
    Weight,
    emit,
    find,
)
from cuca.graph.program import ImageEncoder, Source, floats


class Scope:
    """The model as a whole, or one layer. A tensor's name leaves out `blk.N.` and `.weight`."""

    model: Builder
    index: int
    prefix: str

    def key(self, name: str, default: Any = None) -> Any:
        """The metadata `<architecture>.<name>`. Without a default, it must be there."""
        model = self.model
        model.keys_read.add(name)
        value = model.keys.get(name, default)
        if value is None:
            raise ModelFileError(f"the file lacks the key `{model.architecture}.{name}`")
        return value

    def integer(self, name: str, default: int | None = None) -> int:
        """A count. It may be 0 only where that is the default."""
        value = self.key(name, default)
        if not isinstance(value, int) or not (default != 0) <= value < 2**31:
            raise self.invalid(name, value)
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.key(name, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.invalid(name, value)
        return float(value)

    def invalid(self, name: str, value: object) -> ModelFileError:
        return ModelFileError(f"the key `{self.model.architecture}.{name}` cannot be {value!r}")

    def confirm(self, name: str, size: int, what: str) -> None:
        """Raises if the file has the key `name`, and it is not the `size` that `what` shows."""
        if self.key(name, size) != size:
            raise self.disagrees(name, f"{what} shows {size}")

    def disagrees(self, name: str, fact: str) -> ModelFileError:
        key = f"{self.model.architecture}.{name}"
        return ModelFileError(f"the key `{key}` is {self.model.keys[name]!r:.80}, but {fact}")

    def has(self, name: str, suffix: str = ".weight") -> bool:
        return self.prefix + name + suffix in self.model.tensors

    def ignore(self, *prefixes: str) -> None:
        """Allows the tensors whose names start so to go unused."""
        self.model.ignored.update(self.prefix + prefix for prefix in prefixes)

    def tensor(self, name: str) -> tuple[str, str, tuple[int, ...]]:
        """The full name, format and shape of a tensor, named with its suffix."""
        name = self.prefix + name
        if name not in self.model.tensors:
            raise ModelFileError(f"the file lacks the tensor `{name}`")
        self.model.tensors_read.add(name)
        format_name, shape = self.model.tensors[name]
        return name, format_name, tuple(shape)

    def constant(self, name: str, size: int) -> Constant:
        """A small tensor, named with its suffix, as `size` floats."""
        name, format_name, shape = self.tensor(name)
        if math.prod(shape) != size:
            raise ModelFileError(f"tensor `{name}` has the shape {shape}, not {size} values")
        source = self.model.source
        return Constant(size, lambda: floats(source, name, format_name))

    def optional_constant(self, name: str, size: int) -> Constant | None:
        return self.constant(name, size) if self.has(name, "") else None

    def weight(self, name: str) -> Weight:
        """A matrix, or a stack of them, with the factor that the file has for each as `.scale`."""
        tensor, format_name, shape = self.tensor(f"{name}.weight")
        if not shape or 0 in shape:
            raise ModelFileError(f"tensor `{tensor}` is empty")
        scales = None
        if self.has(name, ".scale") and name != "ffn_gate_inp":  # a router's scales its input
            count = math.prod(self.tensor(f"{name}.scale")[2])
            scales = self.constant(f"{name}.scale", 1 if count == 1 else math.prod(shape[:-2]))
        weight = Weight(tensor, format_name, math.prod(shape[:-1]), shape[-1], scales=scales)
        return self.model.weights.setdefault(tensor, weight)

    def projection(self, name: str, rows: int | None = None) -> Projection:
        """A matrix, with its bias if the file has one."""
        weight = self.weight(name)
        if rows not in (None, weight.rows):
            raise ModelFileError(
                f"tensor `{weight.tensor}` has {weight.rows} rows, but the metadata means {rows}"
            )
        return Projection(weight, self.optional_constant(f"{name}.bias", weight.rows))

    def projections(self, fused: str, rows: Mapping[str, int]) -> list[Projection]:
        """The matrices that `rows` names, whether they lie apart or are stacked in `fused`."""
        if not self.has(fused):
            return [self.projection(name, count) for name, count in rows.items()]
        whole, start, parts = self.projection(fused, sum(rows.values())), 0, []
        for name, count in rows.items():
            part = whole.select(start, count)
            bias = part.bias or self.optional_constant(f"{name}.bias", count)
            parts.append(Projection(part.weight, bias))
            self.model.stacked[f"{self.prefix}{name}.weight"] = part.weight
            start += count
        return parts

    def linear(self, name: str | Projection, x: Value) -> Value:
        """`x · Wᵀ + bias`."""
        projection = self.projection(name) if isinstance(name, str) else name
        weight = projection.weight
        if weight.cols != x.width:
            raise ModelFileError(
                f"tensor `{weight.tensor}` has {weight.cols} columns, but its input has {x.width}"
            )
        product = Matmul(x, (weight,), bias=projection.bias)
        y = emit(weight.tensor.removesuffix(".weight"), product, weight.rows, self._layer(product))
        return self.model.adapted(y, weight, x)

    def norm(
        self, gain: str | Constant | None, x: Value, group: int | None = None, epsilon: float = 0.0
    ) -> Value:
        """The RMS norm of the whole row, or of each `group` columns."""
        op = Normalize(x, self.rms(gain, group or x.width, epsilon))
        return self.emit(gain if isinstance(gain, str) else "norm", op, x.width)

    def layer_norm(self, name: str, x: Value) -> Value:
        """LayerNorm, with its bias if the file has one."""
        norm = self.rms(name, x.width, self.number("attention.layer_norm_epsilon"))
        op = LayerNorm(x, norm, self.optional_constant(f"{name}.bias", x.width))
        return self.emit(name, op, x.width)

    def rms(self, gain: str | Constant | None, group: int, epsilon: float = 0.0) -> Norm:
        """A norm for an operation to apply. Its `epsilon` is by default the file's."""
        if isinstance(gain, str):
            gain = self.constant(f"{gain}.weight", group)
        return Norm(group, gain, epsilon or self.model.epsilon)

    def compute(self, name: str, *results: Term) -> Value:
        """Terms of `cuca.graph.formula` as one node: in each group, the results side by side."""
        return self.emit(name, *formula(results))

    def emit(self, name: str, op: Op, width: int) -> Value:
        """Adds any operation of `cuca.graph.ops`."""
        return emit(self.prefix + name, op, width, self._layer(op))

    def _layer(self, op: Op) -> int:
        return self.index


class Layer(Scope):
    def __init__(self, model: Builder, index: int) -> None:
        self.model, self.index, self.prefix = model, index, f"blk.{index}."

    def key(self, name: str, default: Any = None) -> Any:
        """Where the file has a list, this layer's entry."""
        value = super().key(name, default)
        if not isinstance(value, list | tuple):
            return value
        if not self.index < len(value) <= self.model.blocks:
            raise self.disagrees(name, f"the file has {self.model.blocks} blocks")
        return value[self.index]

    def is_last_of(self, period: int) -> bool:
        """Whether this is layer `period`, `2 * period` and so on, counting from 1."""
        return (self.index + 1) % period == 0


class Builder(Scope):
    """A model file, as a family's function sees it."""

    def __init__(self, source: Source, adapters: Adapters | None = None) -> None:
        self.model, self.index, self.prefix, self.adapters = self, -1, "", adapters
        self.source, self.metadata, self.tensors = source, source.metadata(), source.tensors()
        self.architecture = architecture_of(self.metadata)
        self.keys = keys_of(self.metadata, self.architecture)
        self.keys_read: set[str] = set()
        self.tensors_read: set[str] = set()
        self.weights: dict[str, Weight] = {}  # so that a tensor that is read twice is loaded once
        self.ignored = set(OTHER_MODELS)
        self.stacked: dict[str, Weight] = {}  # parts of fused tensors, by the names they have apart
        self.trained_context = self.integer("context_length")
        self.width = self.integer("embedding_length")
        self.hidden: Value | None = None  # the head's input
        self.projector: ImageEncoder | None = None  # where the model is loaded with one
        self.most_positions: int | None = None  # where they are learned, and so cannot be stretched

        self.blocks = blocks = self.integer("block_count")
        trunk = blocks - self.integer("nextn_predict_layers", 0)  # the rest only draft tokens
        if trunk < 1 or blocks > len(self.tensors):
            raise self.invalid("block_count", blocks)
        self.layers = [Layer(self, index) for index in range(trunk)]
        drafting = [Layer(self, index) for index in range(trunk, blocks)]
        self.ignore(*(layer.prefix for layer in drafting))
        if drafting and drafting[0].has("attn_norm") and not drafting[0].has("nextn.eh_proj"):
            raise self.disagrees("nextn_predict_layers", f"block {trunk} is no MTP block")

    @property
    def epsilon(self) -> float:
        return self.number("attention.layer_norm_rms_epsilon")

    def _layer(self, op: Op) -> int:
        """Work outside the layers comes before them all, or after them all."""
        early = all(value.node.layer < 0 for value in find(op, Value))
        return -1 if early else len(self.layers)

    def embed(self, name: str = "token_embd") -> Value:
        table = self.weight(name)
        if name == "token_embd":
            self.confirm("embedding_length", table.cols, f"`{table.tensor}`")
        return self.adapted(emit(name, Embed(table), table.cols, -1), table, None)

    def with_images(self, x: Value, part: int = 0) -> Value:
        """`x`, with an image's rows in place of its tokens'.

        A projector's rows may be several times as wide as `x`. A later `part` of them is added.
        """
        start = part * x.width
        if self.projector is None or start >= self.projector.width:
            return x
        return emit("image", Given(x, start, added=part > 0), x.width)

    def adapted(self, y: Value, weight: Weight, x: Value | None) -> Value:
        if not self.adapters:
            return y
        for name, part in self.stacked.items():  # adapters keep apart what a model's file fuses
            start = weight.start - part.start
            if part.tensor == weight.tensor and 0 <= start < part.rows:
                apart = replace(weight, tensor=name, start=start)
                y = self.adapters.added(y, apart, x, (part.rows, part.cols))
        return self.adapters.added(y, weight, x)

    def head(self, x: Value) -> Value:
        """The logits: by the `output` matrix, or by the embedding table where there is none."""
        self.hidden = x
        vocabulary = self.weight("token_embd").rows
        self.confirm("vocab_size", vocabulary, "`token_embd.weight`")
        if self.has("output"):
            return self.linear(self.projection("output", vocabulary), x)
        bias = self.optional_constant("output.bias", vocabulary)
        logits = self.linear(Projection(self.weight("token_embd"), bias), x)
        logits.node.name = "output"
        return logits

    def unused_tensors(self) -> list[str]:
        ignored = tuple(self.ignored)
        return [n for n in self.tensors if n not in self.tensors_read and not n.startswith(ignored)]


def architecture_of(metadata: Any) -> str:
    name = metadata.get("general.architecture")
    if not isinstance(name, str):
        raise ModelFileError("the file lacks the key `general.architecture`")
    return name
