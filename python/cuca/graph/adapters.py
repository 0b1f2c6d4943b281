"""LoRA adapters, as plain operations: `y + ((x · Aᵀ) * mask) · Bᵀ`.

The A matrices of all adapters are stacked and their B matrices lie side by side, so two products
serve any mix of them. A row of the mask holds its adapter's scale in that adapter's columns, and
zeros in the others.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuca.errors import ModelFileError
from cuca.graph.ops import Embed, Input, Matmul, Value, Weight, emit
from cuca.graph.program import Source, floats

_A, _B = ".lora_a", ".lora_b"
_CHUNK = 32  # ranks are padded to whole runs of the columns that kernels take at once
_TABLE = "token_embd.weight"  # its A has a row for each token, and is looked up in


@dataclass(frozen=True)
class _Share:
    """What one adapter has of a stack."""

    adapter: str
    rank: int
    scale: float


class Adapters:
    """Made from headers alone. Only `stack` reads weights."""

    def __init__(self, model: Source, files: Mapping[str, Source]) -> None:
        self._files, self._tables = files, {name: file.tensors() for name, file in files.items()}
        self._model = model.tensors()
        architecture = model.metadata().get("general.architecture")
        shares: dict[str, list[_Share]] = defaultdict(list)
        for name, file in files.items():
            alpha = _alpha(name, file.metadata(), architecture)
            for tensor, rank in _ranks(name, self._tables[name]):
                shares[tensor].append(_Share(name, rank, alpha / rank if alpha else 1.0))
        self._shares = {tensor: tuple(own) for tensor, own in shares.items()}
        layouts = list(dict.fromkeys(self._shares.values()))
        widths = [_width(layout) for layout in layouts]
        self._mask = emit("adapters", Input(), sum(widths))
        self._masks = dict(zip(layouts, self._mask.split(widths), strict=True))
        self._reduced: dict[tuple[str, Value | None], Value] = {}

    def masks(self) -> list[list[float]]:
        """The mask's row for no adapter, then for each. Empty where there are none."""
        rows = {name: [0.0] * self._mask.width for name in (None, *self._files)}
        for layout, mask in self._masks.items():
            for share, columns in _columns(layout, mask.start):
                rows[share.adapter][columns] = [share.scale] * share.rank
        return list(rows.values()) if self._files else []

    def added(self, y: Value, weight: Weight, x: Value | None, shape: Sequence[int] = ()) -> Value:
        """`y` is `x · weightᵀ`, or without an `x` the rows that were looked up in `weight`.

        `shape` is that of the weight's tensor, where the model holds it inside a fused one.
        """
        tensor, layer = weight.tensor, y.node.layer
        if tensor not in self._shares or tensor.endswith(_TABLE) != (x is None):
            return y  # a tied head is not adapted with its table
        name, width = tensor.removesuffix(".weight"), _width(self._shares[tensor])
        if (tensor, x) not in self._reduced:  # the parts of a fused tensor share it
            self._check_shapes(tensor, shape or self._model[tensor][1])
            rows, cols = (width, weight.cols) if x else (weight.rows, width)
            a = Weight(tensor + _A, self._format(tensor + _A), rows, cols)
            reduced = emit(name + _A, Matmul(x, (a,)) if x else Embed(a), width, layer)
            self._reduced[tensor, x] = reduced * self._masks[self._shares[tensor]]
        b = Weight(tensor + _B, self._format(tensor + _B), y.width, width)
        if x:
            b = replace(weight, tensor=b.tensor, format=b.format, cols=width, scales=None)
        return y + emit(name + _B, Matmul(self._reduced[tensor, x], (b,)), y.width, layer)

    def refuse_unapplied(self, ignored: Iterable[str]) -> None:
        """`ignored` are the prefixes of the tensors that the family leaves out."""
        applied = {tensor for tensor, _ in self._reduced}
        for tensor, (share, *_) in self._shares.items():
            if tensor in applied or tensor.startswith(tuple(ignored)):
                continue
            if tensor not in self._model:
                raise _foreign(share.adapter, f"this one has no tensor `{tensor}`")
            raise ModelFileError(
                f"the adapter `{share.adapter}` changes `{tensor}`, but only plain matrices and "
                "embeddings can be adapted: merge it into the model"
            )

    def stack(self, name: str) -> NDArray[Any] | None:
        """All adapters' A or B for a tensor, in its weight's format; `None` for another name."""
        tensor, suffix = name[: -len(_A)], name[-len(_A) :]
        if suffix not in (_A, _B) or tensor not in self._shares:
            return None
        by_rows, parts = suffix == _A and not tensor.endswith(_TABLE), []
        for share in self._shares[tensor]:
            format_name, shape = self._tables[share.adapter][name]
            part = floats(self._files[share.adapter], name, format_name).reshape(shape)
            if not np.isfinite(part).all():  # times a mask of 0, it would spoil every request
                raise ModelFileError(
                    f"the adapter `{share.adapter}` has a NaN or an infinity in `{name}`"
                )
            parts.append(part.T if by_rows else part)
        joined = np.hstack(parts)
        joined = np.pad(joined, ((0, 0), (0, -joined.shape[1] % _CHUNK)))
        kind = np.float16 if self._format(name) == "F16" else np.float32
        return np.ascontiguousarray(joined.T if by_rows else joined, kind)

    def _format(self, name: str) -> str:
        """One that holds every adapter's values exactly."""
        shares = self._shares[name[: -len(_A)]]
        return "F16" if all(self._tables[s.adapter][name][0] == "F16" for s in shares) else "F32"

    def _check_shapes(self, tensor: str, shape: Sequence[int]) -> None:
        rows, cols = math.prod(shape[:-1]), shape[-1]
        for share in self._shares[tensor]:
            rank, table = share.rank, self._tables[share.adapter]
            wanted = [(rank, cols), (rows, rank)]
            if tensor.endswith(_TABLE):
                wanted = [(rows, rank), (cols, rank)]
            found = [(1, *table[tensor + suffix][1])[-2:] for suffix in (_A, _B)]
            if found != wanted or any(len(table[tensor + s][1]) > 2 for s in (_A, _B)):
                sizes = f"{found[0]} and {found[1]}, not {wanted[0]} and {wanted[1]}"
                raise _foreign(share.adapter, f"its matrices for `{tensor}` are {sizes}")


def _width(layout: tuple[_Share, ...]) -> int:
    return -(-sum(share.rank for share in layout) // _CHUNK) * _CHUNK


def _columns(layout: tuple[_Share, ...], start: int) -> Iterator[tuple[_Share, slice]]:
    for share in layout:
        yield share, slice(start, start + share.rank)
        start += share.rank


def _foreign(adapter: str, why: str) -> ModelFileError:
    return ModelFileError(f"the adapter `{adapter}` is for another model: {why}")


def _alpha(adapter: str, keys: Mapping[str, Any], architecture: object) -> float:
    """Checks the metadata. An alpha of 0 means no scaling."""
    if (theirs := keys.get("general.architecture")) != architecture:
        raise _foreign(adapter, f"its architecture is `{theirs}`, not `{architecture}`")
    if (kind := keys.get("adapter.type")) != "lora":
        raise ModelFileError(f"the adapter `{adapter}` has the type {kind!r}, not 'lora'")
    if keys.get("adapter.alora.invocation_tokens"):
        raise ModelFileError(f"the adapter `{adapter}` is an activated LoRA, which is unsupported")
    alpha = keys.get("adapter.lora.alpha", 0.0)
    if not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
        raise ModelFileError(f"the adapter `{adapter}` has the alpha {alpha!r}")
    return float(alpha)


def _ranks(adapter: str, table: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """The model's tensors that it changes."""
    if not table:
        raise ModelFileError(f"the adapter `{adapter}` has no tensors")
    for name, (_, shape) in table.items():
        tensor, suffix = name[: -len(_A)], name[-len(_A) :]
        if suffix not in (_A, _B):
            raise ModelFileError(
                f"the adapter `{adapter}` replaces `{name}` whole, but only low-rank pairs can be "
                "applied: merge it into the model"
            )
        if not (tensor + _A in table and tensor + _B in table and shape and all(shape)):
            raise ModelFileError(f"the adapter `{adapter}` has only half a pair for `{tensor}`")
        if suffix == _B:
            yield tensor, shape[-1]
