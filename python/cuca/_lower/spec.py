"""What Python hands to Rust to load a model. `rust/python/src/spec.rs` reads it field by field."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cuca._runtime.tuning import Tuning
from cuca.placement.limits import Limits

if TYPE_CHECKING:
    from cuca._native import Gguf, Graph, Relay, Tokenizer


@dataclass(frozen=True)
class Target:
    """Where a graph runs."""

    device: str  # as str(LocalDevice)
    kernels: str = "tuned"
    threads: int | None = None  # for the CPU; by default, its physical cores
    cache_dir: str | None = None  # a GPU's compiled kernels are kept under it
    host_nodes: Sequence[int] = ()  # those that a GPU leaves to the CPU
    tuning: Tuning = field(default_factory=Tuning)  # a GPU's, which its self-check may yet change
    expert_cache: int = 0  # bytes of a GPU's memory, for the experts of its `host_nodes`
    pinned: int = 0  # the most bytes of those nodes' weights that it may pin where they lie


@dataclass(frozen=True)
class Partition:
    """The part of a model that one device holds."""

    graph: Graph
    target: Target


@dataclass(frozen=True)
class ModelSpec:
    # One's outputs are the next one's inputs. Those of a split by row come last, and run as one.
    partitions: Sequence[Partition]
    limits: Limits
    vocabulary: int  # how many token ids it takes
    relay: Relay | None = None  # to the stages that run its one partition, in place of the target
    pipelined: bool = False  # each partition is a stage, on a thread of its own


@dataclass(frozen=True)
class TrainedDrafter:
    """One that reads the model's hidden states. `cuca.models.drafters.Drafter` has the last two."""

    partition: Partition
    limits: Limits
    shifted: bool
    block: tuple[int, int] | None


@dataclass(frozen=True, kw_only=True)
class LoadSpec:
    model: ModelSpec
    adapter_masks: Sequence[Sequence[float]]  # a token's input under no adapter, then under each
    tokenizer: Tokenizer
    files: Sequence[Gguf]  # the engine ends as soon as one of them changes
    max_queue: int | None
    draft_tokens: int  # 0 is no speculative decoding
    adaptive_drafts: bool
    # Drafts come from one of these two, or else from n-gram lookup.
    draft_model: ModelSpec | None
    mtp: TrainedDrafter | None
