# The types of the Rust extension, a section for each file of rust/python/src. stubtest checks it.

import builtins
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, final, type_check_only

from cuca.errors import CucaError

# lib.rs

VERSION: str
GRAPH_SCHEMA: int
BUILD: str  # differs between builds whose GPU kernels may; empty without a GPU feature
FEATURES: list[str]

# gguf.rs, tokenizer.rs

@final
class Gguf:
    """A mapped file or shard set. It must be a model, or else what the flag that is set names."""

    def __new__(
        cls, path: str | os.PathLike[str], *, adapter: bool = False, projector: bool = False
    ) -> Gguf: ...
    def metadata(self) -> dict[str, Any]:
        """All keys but the arrays under `tokenizer.ggml.`."""

    def tensors(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Each tensor's format and shape, columns last."""

    def floats(self, name: str, codebook: bytes | None = None) -> bytes:
        """A tensor as float32. The IQ1, IQ2 and IQ3 formats need their codebook, as int8."""

def read_header(
    name: str, start: bytes, size: int, projector: bool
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
    def encode(self, text: str, special: bool, bounds: object) -> list[int]: ...
    def encode_parts(self, parts: list[tuple[str, bool]], bounds: object) -> list[int]: ...
    def encode_many(
        self, texts: list[builtins.bytes], keep: int, hook: object
    ) -> list[tuple[int, builtins.bytes]]:
        """For each UTF-8 text, its number of tokens and the first `keep` of them, as uint32."""

    def decode(self, ids: list[int], special: bool) -> builtins.bytes: ...

# graph.rs, runner.rs

def formats() -> dict[str, tuple[int, int, int]]: ...  # weights and bytes a block, codebook length

@final
class Graph:
    def __new__(
        cls,
        source: object,
        description: dict[str, Any],
        constants: list[bytes],
        codebooks: dict[str, list[int]],
    ) -> Graph: ...

@final
class Runner:
    def __new__(cls, graph: Graph, limits: object, target: object) -> Runner: ...
    def forward(self, spans: str, inputs: list[bytes]) -> None: ...
    def read(self, output: int) -> bytes: ...
    def sample(self, draws: str) -> None: ...
    def collect(self) -> list[tuple[int | None, list[tuple[int, float]]]]: ...
    def keep(self, spans: list[tuple[int, list[int]]]) -> None: ...
    def expert_uses(self) -> tuple[int, int]: ...
    def profile(self) -> str: ...
    def copy_page(self, windowed: bool, source: int, to: int) -> None: ...
    def close(self) -> None: ...

def sample_on_host(
    logits: bytes, vocabulary: int, draws: str
) -> list[tuple[int | None, list[tuple[int, float]]]]: ...

# stages.rs

@final
class Relay:
    """Between an engine and the thread that carries its jobs to the stages."""

    def __new__(cls, stages: int) -> Relay: ...
    def order(self) -> dict[str, object]:
        """Waits. Its `kind` is "send" (with `job`, `inputs` and `ask`), "receive" or "close"."""

    def answer(self, answer: object) -> None:
        """To "receive": the last stage's result for the oldest job."""

    def fail(self, why: str) -> None:
        """To "receive", for all jobs: the engine forgets what the stages held."""

    def close(self) -> None: ...

def run_stage(
    runner: Runner, outputs: int, files: Sequence[Gguf], job: object, inputs: object, ask: object
) -> object:
    """With no `ask`, it gives the graph's `outputs` as the next stage's `inputs`."""

# footprint.rs

@type_check_only
class Sizes(TypedDict):
    weights: int
    state: int
    scratch: int

@final
class Footprint:
    def __new__(
        cls, description: dict[str, Any], constants: list[int], host_nodes: set[int]
    ) -> Footprint: ...
    def sizes(self, limits: dict[str, int]) -> tuple[Sizes, Sizes]:
        """In bytes: on the graph's device, and on the host for `host_nodes`."""

    def tables(self) -> dict[int, int]:
        """The bytes of each weight that is only looked up in, by its number."""

    def cacheable(self) -> int: ...
    def pinned(self) -> tuple[int, int]: ...
    def largest_page(self) -> int: ...

def pool_needs(
    limits: dict[str, int], window: int | None, recurrent: bool, draft_tokens: int
) -> dict[str, dict[Literal["least", "wanted"], int]]: ...

# engine.rs

@final
class Engine:
    """Starts a thread, which loads the model of a `cuca._lower.spec.LoadSpec`."""

    def __new__(cls, spec: object) -> Engine: ...
    def loading(self, timeout: float) -> tuple[list[tuple[str, int, int]], bool]:
        """Progress since the last call, and whether the load is done. Raises if it failed."""

    def generate(
        self,
        tokens: list[int],
        options: object,
        seed: int,
        ends: list[int],
        stop: list[str],
        grammar: Grammar | None,
        stream: bool,
        checkpoints: Sequence[int],
        media: Sequence[tuple[int, Media]],  # each with the position of its first row
    ) -> Ticket: ...
    def score(self, tokens: list[int], last: int, options: object) -> Ticket: ...
    def read(
        self,
        tokens: bytes,  # uint32
        last: int,
        output: str,
        adapter: int,
        client: Sequence[str],
        second: int | None = None,
    ) -> Ticket: ...
    def project(self, patches: Patches, rows: int, client: Sequence[str]) -> Ticket:
        """For a projector: the `rows` rows that it makes of one tile."""

    def keeps_every_prefix(self) -> bool:
        """Whether the prefix cache needs no checkpoints: the model has no window or recurrence."""

    def width(self, output: str) -> int: ...
    def check_open(self) -> None: ...
    def stats(self) -> dict[str, int]: ...
    def close(self) -> None: ...
    def join(self, timeout: float) -> bool:
        """Whether the thread has given its memory back within `timeout` seconds."""

@final
class Media:
    """`values` is float32 [rows, width]. `rotary` is uint32 [rows, 3], or empty as for text."""

    def __new__(cls, values: bytes, width: int, rotary: bytes, both_ways: bool) -> Media: ...

@final
class Patches:
    """Like `Media`, but for a projector to read."""

    def __new__(cls, values: bytes, width: int, rotary: bytes) -> Patches: ...

@type_check_only
class _Update(TypedDict):
    tokens: list[int]
    logprobs: list[list[tuple[int, float]]]
    rows: bytes
    gathered: bool  # whether the engine has so many streams that it lets their tokens collect
    cached_tokens: int
    drafts: tuple[int, int]  # The tokens that were drafted, and those accepted.
    timings: list[float]
    finish: Literal["stop", "length", "cancelled"] | None
    error: CucaError | None

@final
class Ticket:
    """Dropping it cancels its request."""

    def take(self) -> _Update: ...
    def wait(self, timeout: float) -> bool: ...
    def has_news(self) -> bool: ...
    def watch(self, bell: Bell, key: int) -> bool:
        """Has `bell` rung at the next news; or returns true, if there is news already."""

    def cancel(self) -> None: ...

@final
class Bell:
    def __new__(cls, socket: socket.socket) -> Bell: ...
    def take(self) -> list[int]: ...

@final
class Grammars:
    def __new__(cls, tokenizer: Tokenizer, width: int, ends: list[int]) -> Grammars: ...
    def compile(self, lark: str, hook: Callable[[], object]) -> Grammar: ...

@final
class Grammar: ...

def try_grammar(
    lark: str, width: int, markers: dict[int, bytes], ends: list[int], hook: Callable[[], object]
) -> None:
    """Compiles it over an outline of the vocabulary, and keeps neither the result nor an error."""

def spell(tokenizer: Tokenizer, tokens: list[int], shown: list[int]) -> bytes: ...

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
    reserved_memory: int  # What the firmware set aside of it, which the host does not count.
    profile: str | None  # A GPU's class, the highest level that it has, and its table of tiles.
    level: str | None
    tiles: dict[str, Any]
    bandwidth: int | None  # In bytes a second, on CUDA.
    matrix_rate: int | None  # In FLOP a second, on CUDA.
    compute_capability: list[int] | None  # [major, minor], on CUDA.
    problem: str | None  # Why this card cannot be used.

@type_check_only
class DeviceList(TypedDict):
    devices: list[Card]
    default: str | None  # The device that the backend's bare name stands for.
    cuda_version: list[int] | None  # The driver's [major, minor]. Asking does not load NVRTC.
    problem: str | None  # Why none of the devices can be used.

def devices(backend: str) -> DeviceList: ...
def set_nvrtc_command(command: list[str]) -> None: ...  # Only in a build with CUDA.
