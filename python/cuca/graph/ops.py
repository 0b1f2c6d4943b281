"""The operations and what they refer to. `rust/graph/src/op/` gives their mathematics."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, count
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from cuca.errors import ModelFileError

T = TypeVar("T")
Floats = NDArray[np.float32]
Activation = (
    Literal["silu", "gelu", "exact_gelu", "sigmoid", "softplus", "squared_relu"] | dict[str, float]
)
Gate = Literal["silu", "gelu"] | dict[str, dict[str, float]]
Pairs = Literal["adjacent", "halves"]
Mask = Literal["causal", "both_ways", "by_span", "chunked"]


@dataclass(frozen=True, eq=False)
class Constant:
    """A short f32 vector. It is computed at load, so a plan reads nothing but the header."""

    size: int
    compute: Callable[[], NDArray[Any]]

    def values(self) -> Floats:
        with np.errstate(all="ignore"):  # a damaged file's infinities raise later, without a print
            return np.ascontiguousarray(self.compute(), np.float32).reshape(self.size)

    def __mul__(self, factor: float) -> Constant:
        return Constant(self.size, lambda: self.values() * factor)


@dataclass(frozen=True)
class Weight:
    """`rows` rows of a tensor: from `start` on, the first `run` of every `stride`."""

    tensor: str
    format: str
    rows: int
    cols: int
    start: int = 0
    run: int = 1
    stride: int = 1
    # Factors on the tensor's values: one, or one for each expert.
    scales: Constant | None = field(default=None, compare=False)
    # The F32 values of a tensor that no file holds.
    computed: Constant | None = field(default=None, compare=False)
    # In a split by row: the first of its columns in the tensor, and how many the tensor has.
    band: tuple[int, int] | None = None

    def tensor_rows(self) -> NDArray[np.intp]:
        row = np.arange(self.rows)
        return self.start + row // self.run * self.stride + row % self.run


@dataclass(frozen=True, eq=False)
class _Heads:
    heads: int  # of keys and values
    head_size: int  # columns of a query and of a key
    window: int | None = None
    quantized: bool = False  # 8-bit codes with an f16 scale for every 32 columns of a head
    value_size: int = 0  # by default, the head size
    latent: bool = False  # only keys are stored, and a value is its key's leading columns

    def __post_init__(self) -> None:
        object.__setattr__(self, "value_size", self.value_size or self.head_size)


class Cache(_Heads):
    """Paged keys and values, which outlast a step."""


class Uncached(_Heads):
    """Keys and values that only their own node reads. Each span must be a whole sequence."""


class BlockKeys(Cache):
    """The pages of a `Select`. They hold no K/V, so they stay f16 whatever those are."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "quantized", False)

    @classmethod
    def of(cls, size: int, block: int) -> BlockKeys:
        """For a key of `size` columns every `block` positions. A page has room for 16s of them."""
        sixteens = -(-4 // block)
        return cls(1, -(-sixteens * size // 4), value_size=1)


@dataclass(frozen=True, eq=False)
class Recurrence:
    size: int  # floats in a slot


class Record:
    """An operation or a part of one, whose fields `find` and `rewrite` look into."""


class Op(Record):
    kind: ClassVar[str]

    @property
    def needs_every_token(self) -> bool:
        """Whether it cannot run on the output rows alone: it reads tokens, or writes state."""
        return any(find(self, Recurrence)) or any(find(self, CacheWrite))


@dataclass(frozen=True)
class Projection(Record):
    """A matrix and its bias."""

    weight: Weight
    bias: Constant | None = None

    def select(self, start: int, rows: int, run: int = 1, stride: int = 1) -> Projection:
        """`rows` rows: from `start` on, the first `run` of every `stride`."""
        whole, bias = self.weight, self.bias
        if whole.run != whole.stride:
            raise ValueError(f"the rows of `{whole.tensor}` are already interleaved")
        part = replace(whole, rows=rows, start=start, run=run, stride=stride)
        chosen = bias and Constant(rows, lambda: bias.values()[part.tensor_rows()])
        return Projection(replace(part, start=whole.start + start), chosen)

    def halves(self, groups: int = 1) -> tuple[Projection, Projection]:
        """The two projections that are fused in each of `groups` heads or experts."""
        rows = self.weight.rows
        if rows % (2 * groups):
            raise ModelFileError(f"tensor `{self.weight.tensor}` does not hold {groups} pairs")
        half = rows // (2 * groups)
        pattern = (half, 2 * half) if groups > 1 else (1, 1)
        return self.select(0, rows // 2, *pattern), self.select(half, rows // 2, *pattern)


@dataclass(frozen=True)
class Norm(Record):
    group: int
    gain: Constant | None  # for a group; in a `Normalize` it may be for every column
    epsilon: float


@dataclass(frozen=True)
class LongRope(Record):
    """What a sequence of more than `after` tokens turns by, at all its positions."""

    frequencies: Constant
    magnitude: float
    after: int


@dataclass(frozen=True)
class Rope(Record):
    frequencies: Constant
    pairs: Pairs
    magnitude: float = 1.0
    lead: int = 0  # added to the position
    long: LongRope | None = None
    axes: Constant | None = None  # for each pair, which of a row's three positions it takes
    before_gains: bool = False  # those of the attention's own norms then multiply the turned head


@dataclass(frozen=True)
class PositionScale(Record):
    beta: float
    period: int
    lead: int = 0  # added to the position


@dataclass(frozen=True)
class Relative(Record):
    """A bias on each score, by how far back its key is."""

    x: Value  # [heads, rank]
    table: Constant  # [rank, extent]: the last column is for the query's own position
    baseline: Value  # one column a head, which is taken off all its scores


@dataclass(frozen=True)
class Blocks(Record):
    """Sparse attention: a query sees these blocks, and what follows its last whole block."""

    chosen: Value
    size: int


@dataclass(frozen=True)
class CacheWrite(Record):
    k: Value
    v: Value
    k_norm: Norm | None = None
    v_norm: Norm | None = None


@dataclass(frozen=True)
class Factor(Record):
    x: Value
    activation: Activation | None = None


@dataclass(frozen=True)
class Epilogue(Record):
    """`out = (activation(y) * factor * scale + residual) * total_scale`."""

    activation: Activation | None = None
    factor: Factor | None = None
    scale: float = 1.0
    residual: Value | None = None
    total_scale: float | Constant = 1.0  # a constant of one value


NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class Input(Op):
    """Rows that the host supplies. It has no node in the native graph."""

    kind = "input"


@dataclass(frozen=True)
class Embed(Op):
    kind = "embed"
    needs_every_token = True
    table: Weight


@dataclass(frozen=True)
class Given(Op):
    """`x`, but where a step gives a row's embedding: its columns from `start` on."""

    kind = "given"
    needs_every_token = True
    x: Value
    start: int = 0
    added: bool = False  # to `x`, and not in its place


@dataclass(frozen=True)
class Lookup(Op):
    """The row of `table` at the token's position on `axis`, or else the last row."""

    kind = "lookup"
    needs_every_token = True
    table: Constant
    width: int
    axis: int  # in an encoder, 0 is the token's place and 1 its type


@dataclass(frozen=True)
class Map(Op):
    kind = "map"
    x: Value


@dataclass(frozen=True)
class Pick(Op):
    kind = "pick"
    x: Value


@dataclass(frozen=True)
class Pool(Op):
    """For each output row: the `mean` of its span's rows, or else the first of them."""

    kind = "pool"
    x: Value
    mean: bool


@dataclass(frozen=True)
class Merge(Op):
    """Each output row is `rows` neighbouring token rows: side by side, or else their `mean`."""

    kind = "merge"
    x: Value
    rows: int
    mean: bool = False


@dataclass(frozen=True)
class Gather(Op):
    kind = "gather"
    x: Value
    columns: Constant  # for each column of the result, the one of `x` that it copies


@dataclass(frozen=True)
class Normalize(Op):
    kind = "norm"
    x: Value
    norm: Norm


@dataclass(frozen=True)
class LayerNorm(Op):
    """The norm of `x` less its mean, plus a bias: for each group apart."""

    kind = "layer_norm"
    x: Value
    norm: Norm
    bias: Constant | None = None


@dataclass(frozen=True)
class Formula(Op):
    """Arithmetic within a row. `cuca.graph.formula` writes its terms."""

    kind = "formula"
    operands: tuple[Value, ...]
    constants: Constant | None
    groups: int
    size: int
    terms: list[Any]
    results: list[int]


@dataclass(frozen=True)
class NgramHead(Record):
    length: int  # of the tokens that it hashes
    start: int
    rows: int


@dataclass(frozen=True)
class Ngrams(Op):
    """For each head, a row of `table` by a hash of the last tokens. The table stays in the file."""

    kind = "ngrams"
    needs_every_token = True
    table: Weight
    multipliers: tuple[int, ...]
    heads: tuple[NgramHead, ...]
    separator: int
    given: int  # the token that stands for a given embedding


@dataclass(frozen=True)
class Select(Op):
    """The numbers of the `budget` earlier blocks whose keys best match a token's queries."""

    kind = "select"
    needs_every_token = True
    q: Value
    k: Value  # counts at a block's last position
    block: int
    budget: int
    cache: BlockKeys


@dataclass(frozen=True)
class Matmul(Op):
    kind = "matmul"
    x: Value
    weights: tuple[Weight, ...]
    norm: Norm | None = None
    bias: Constant | None = None
    gate: Gate | None = None


@dataclass(frozen=True)
class HeadMatmul(Op):
    """Each head's leading columns by a matrix of its own. `weight` stacks those along its rows."""

    kind = "head_matmul"
    x: Value
    weight: Weight
    heads: int


@dataclass(frozen=True)
class Attention(Op):
    kind = "attention"
    q: Value
    cache: Cache | Uncached
    write: CacheWrite | None
    scale: float
    rope: Rope | None = None
    q_norm: Norm | None = None
    position_scale: PositionScale | None = None
    softcap: float | None = None
    sinks: Constant | None = None
    mask: Mask = "causal"
    q_tail: Value | None = None  # with a latent cache: each head ends with its turned columns
    relative: Relative | None = None
    blocks: Blocks | None = None


@dataclass(frozen=True)
class Groups(Record):
    """Only the `used` best of `count` groups of experts count, each weighed by its `best` ones."""

    count: int
    used: int
    best: int = 2


@dataclass(frozen=True)
class Route(Op):
    """Each expert's share: 0 for all but the `used` that are chosen."""

    kind = "route"
    logits: Value
    used: int
    score: Literal["softmax", "sigmoid"] = "softmax"
    renormalise: bool = True
    bias: Constant | None = None  # sways the choice, but not the shares
    groups: Groups | None = None


@dataclass(frozen=True)
class Experts(Op):
    kind = "experts"
    x: Value
    logits: Value
    used: int
    gate: Projection | None  # without one, an expert is `down(max(up(x), 0)²)`
    up: Projection
    down: Projection
    join: Gate = "silu"
    renormalise: bool = True
    norm: Norm | None = None
    scales: Constant | None = None
    routed: bool = False  # `logits` are a `Route`'s shares; else the node takes their softmax
    selection_bias: Constant | None = None  # or with this their sigmoids, as a `Route` does


@dataclass(frozen=True)
class Conv(Op):
    kind = "conv"
    x: Value
    kernel: Constant
    taps: int
    state: Recurrence
    bias: Constant | None = None


@dataclass(frozen=True)
class Delta(Op):
    kind = "delta"
    qkv: Value
    beta: Value
    alpha: Value
    alpha_bias: Constant
    decay: Constant
    key_heads: int
    head_size: int
    epsilon: float
    state: Recurrence


@dataclass(frozen=True)
class Scan(Op):
    """Mamba-2's. `xbc` has the heads of x, then the groups of B, then those of C."""

    kind = "scan"
    xbc: Value
    step: Value
    step_bias: Constant
    decay: Constant
    skip: Constant
    groups: int
    state_size: int
    state: Recurrence


_serials = count()


@dataclass(eq=False, repr=False)
class Node:
    """An operation and the matrix [rows, width] that it gives."""

    name: str
    op: Op
    width: int
    layer: int  # -1 before the first layer, and the layer count after the last
    epilogue: Epilogue = NO_EPILOGUE
    output_rows: bool = False  # has only the rows whose output is wanted
    serial: int = field(default_factory=_serials.__next__)  # the order of tracing
    summed: bool = False  # in a split by row: the total of all GPUs' results takes its place

    def __repr__(self) -> str:
        return f"<{self.op.kind} {self.name}>"

    @property
    def value(self) -> Value:
        return Value(self, 0, self.width)

    def uses(self, kind: type[T]) -> Iterator[T]:
        """Its operands, weights, constants or states."""
        return find((self.op, self.epilogue), kind)

    def rewrite(self, kind: type[T], change: Callable[[T], T]) -> None:
        self.op, self.epilogue = rewrite((self.op, self.epilogue), kind, change)


@dataclass(frozen=True)
class Value:
    """Columns of a node's result, with a row for each token. `+`, `*` and slices work on it."""

    node: Node
    start: int
    width: int

    @property
    def is_whole(self) -> bool:
        return self.width == self.node.width

    def __getitem__(self, columns: slice) -> Value:
        start, stop = columns.start or 0, self.width if columns.stop is None else columns.stop
        if columns.step is not None or not 0 <= start < stop <= self.width:
            raise ModelFileError(f"`{self.node.name}` has no columns {start} to {stop}")
        return Value(self.node, self.start + start, stop - start)

    def split(self, widths: Sequence[int]) -> list[Value]:
        ends = accumulate(widths)
        return [self[end - width : end] for width, end in zip(widths, ends, strict=True)]

    def map(self, epilogue: Epilogue) -> Value:
        if epilogue == NO_EPILOGUE:
            return self
        latest = max(find((self, epilogue), Value), key=lambda value: value.node.serial)
        return emit(latest.node.name, Map(self), self.width, epilogue=epilogue)

    def __add__(self, other: Value) -> Value:
        self._check_width(other, self.width)
        return self.map(Epilogue(residual=other))

    def __mul__(self, other: Value | Constant | float) -> Value:
        """A value of one column, or a constant of one number, multiplies the whole row."""
        if isinstance(other, Value):
            self._check_width(other, self.width, 1)
            return self.map(Epilogue(factor=Factor(other)))
        return self.map(
            Epilogue(total_scale=other) if isinstance(other, Constant) else Epilogue(scale=other)
        )

    def gather(self, columns: NDArray[np.integer[Any]]) -> Value:
        """These columns, in this order. They may repeat."""
        op = Gather(self, Constant(columns.size, lambda: columns))
        return emit(self.node.name, op, columns.size)

    def activate(self, activation: Activation) -> Value:
        return self.map(Epilogue(activation))

    def softcap(self, cap: float) -> Value:
        """`cap * tanh(x / cap)`, or `x` where `cap` is 0."""
        return self.activate({"softcap": cap}) if cap else self

    def _check_width(self, other: Value, *widths: int) -> None:
        if other.width not in widths:
            raise ModelFileError(
                f"`{other.node.name}` gives {other.width} columns, "
                f"but `{self.node.name}` gives {self.width}"
            )


def emit(
    name: str, op: Op, width: int, layer: int | None = None, epilogue: Epilogue = NO_EPILOGUE
) -> Value:
    """A new node's value. By default it belongs to the latest layer among its operands'."""
    operands = [value.node for value in find((op, epilogue), Value)]
    if layer is None:
        layer = max((node.layer for node in operands), default=-1)
    output_rows = isinstance(op, Pick | Pool | Merge) or any(node.output_rows for node in operands)
    return Node(name, op, width, layer, epilogue, output_rows).value


def find(item: object, kind: type[T]) -> Iterator[T]:
    pending = [item]
    while pending:
        item = pending.pop()
        if isinstance(item, kind):
            yield item
        elif isinstance(item, Record):
            pending += vars(item).values()
        elif isinstance(item, tuple):
            pending += item


def rewrite(item: Any, kind: type[T], change: Callable[[T], T]) -> Any:
    if isinstance(item, kind):
        return change(item)
    if isinstance(item, Record):
        return type(item)(**{k: rewrite(v, kind, change) for k, v in vars(item).items()})
    if isinstance(item, tuple):
        return tuple(rewrite(part, kind, change) for part in item)
    return item
