"""What all trained drafters share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cuca.graph import Builder, Source, Value
from cuca.graph.ops import Input, emit


@dataclass(frozen=True)
class Drafter:
    builder: Builder
    outputs: Mapping[str, Value]  # `logits`, any `hidden` for the next guess, and any K/V writers
    feeds: Mapping[str, Value]  # what the model outputs for it: `hidden`, then any keys and values
    # Whether a token's K/V lies at the position before it, so that the first token has none.
    shifted: bool = False
    # For one that guesses a block at once: its mask token, and the most tokens in a block.
    block: tuple[int, int] | None = None


def fed(m: Builder, name: str, like: Value) -> Value:
    """The drafter's input for the model's output of that name."""
    return emit(name, Input(), like.width, len(m.layers))


@dataclass(frozen=True)
class Borrowing:
    """A drafter's file, together with some of the model's tensors."""

    file: Source
    model: Source
    names: Mapping[str, str]  # the model's, by the names that they have here
    overrides: Mapping[str, Any] | None = None  # of the file's metadata

    def metadata(self) -> Mapping[str, Any]:
        return {**self.file.metadata(), **(self.overrides or {})}

    def tensors(self) -> Mapping[str, tuple[str, Sequence[int]]]:
        theirs = self.model.tensors()
        return {**self.file.tensors(), **{name: theirs[it] for name, it in self.names.items()}}

    def floats(self, name: str, *codebook: bytes) -> bytes:
        owner, name = self.raw(name)
        return owner.floats(name, *codebook)

    def raw(self, name: str) -> tuple[Source, str]:
        return (self.model, self.names[name]) if name in self.names else (self.file, name)
