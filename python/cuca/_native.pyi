# The types of the Rust extension, a section for each file of rust/python/src. stubtest checks it.

import builtins
import os
from typing import Any, Literal, TypedDict, final, type_check_only

# lib.rs

VERSION: str
GRAPH_SCHEMA: int
FEATURES: list[str]

# gguf.rs, tokenizer.rs

@final
class Gguf:
    """A mapped file or shard set. It must be a LoRA adapter with `adapter`, and else must not."""

    def __new__(cls, path: str | os.PathLike[str], *, adapter: bool = False) -> Gguf: ...
    def metadata(self) -> dict[str, Any]:
        """All keys but the arrays under `tokenizer.ggml.`."""

    def tensors(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Each tensor's format and shape, columns last."""

    def floats(self, name: str, codebook: bytes | None = None) -> bytes:
        """A tensor as float32. The IQ1, IQ2 and IQ3 formats need their codebook, as int8."""

def read_header(
    name: str, start: bytes, size: int
) -> tuple[dict[str, Any], dict[str, tuple[str, tuple[int, ...]]]] | None:
    """`metadata()` and `tensors()` of a file of `size` bytes, if its `start` holds them."""

@final
class Tokenizer:
    def __new__(cls, gguf: Gguf) -> Tokenizer: ...
    @property
    def size(self) -> int: ...
    @property
    def bos(self) -> int | None: ...
    @property
    def eos(self) -> int | None: ...
    @property
    def adds_bos(self) -> bool: ...
    @property
    def adds_eos(self) -> bool: ...
    @property
    def ends(self) -> list[int]: ...
    def bytes(self, id: int) -> builtins.bytes: ...
    def is_control(self, id: int) -> bool: ...
    def markers(self) -> list[int]: ...
    def encode(self, text: str, special: bool) -> list[int]: ...
    def encode_parts(self, parts: list[tuple[str, bool]]) -> list[int]: ...
    def decode(self, ids: list[int], special: bool) -> builtins.bytes: ...

# graph.rs, runner.rs

def formats() -> dict[str, tuple[int, int, int]]: ...  # weights and bytes a block, codebook length
@final
class Graph:
    def __new__(cls, source: object, json: str, constants: list[bytes]) -> Graph: ...

@final
class Runner:
    def __new__(cls, graph: Graph, limits: str, target: str) -> Runner: ...
    def forward(self, spans: str, inputs: list[bytes]) -> None: ...
    def read(self, output: int) -> bytes: ...
    def sample(self, draws: str) -> None: ...
    def collect(self) -> list[tuple[int | None, list[tuple[int, float]]]]: ...
    def copy_page(self, windowed: bool, source: int, to: int) -> None: ...
    def close(self) -> None: ...

def sample_on_host(
    logits: bytes, vocabulary: int, draws: str
) -> list[tuple[int | None, list[tuple[int, float]]]]: ...

# engine.rs

# devices.rs

@type_check_only
class Card(TypedDict):
    device: str  # As str(LocalDevice).
    name: str
    kind: Literal["cpu", "discrete", "integrated", "software"]
    id: str
    driver: str
    total_memory: int | None
    free_memory: int | None
    shared_memory: bool  # Whether that memory is the host's.
    compute_capability: list[int] | None  # [major, minor], on CUDA.
    problem: str | None  # Why this card cannot be used.

@type_check_only
class Survey(TypedDict):
    devices: list[Card]
    default: str | None  # The device that the backend's bare name stands for.
    cuda_version: list[int] | None  # The driver's [major, minor]. Asking does not load NVRTC.
    problem: str | None  # Why none of the devices can be used.

def devices(backend: str) -> Survey: ...
