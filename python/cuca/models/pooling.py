"""From a model's last hidden rows to a text's embedding or score."""

from __future__ import annotations

from typing import Literal

from cuca.errors import ModelFileError
from cuca.graph import Builder, Value
from cuca.graph.ops import Activation, Pick, Pool

Pooling = Literal["mean", "first", "last", "rank"]

POOLINGS: dict[int, Pooling | None] = {0: None, 1: "mean", 2: "first", 3: "last", 4: "rank"}
# By transformers' names, which files keep.
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "exact_gelu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "silu": "silu",
    "swish": "silu",
    "tanh": {"softcap": 1.0},
}


def activation(m: Builder, key: str, default: str) -> Activation:
    name = m.key(key, default)
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise m.invalid(key, name)
    return ACTIVATIONS[name]


def pooling_of(m: Builder, key: str = "pooling_type") -> Pooling | None:
    if (code := m.integer(key, 0)) not in POOLINGS:
        raise m.invalid(key, code)
    return POOLINGS[code]


def pool_encoder(m: Builder, x: Value) -> tuple[Value, Pooling]:
    """One row for each text. A file with a classifier ranks, and a silent one takes the mean."""
    if m.key("attention.causal", False):
        raise m.disagrees("attention.causal", f"`{m.architecture}` attends both ways")
    pooling, classified = pooling_of(m), pooling_of(m, "classifier.pooling_type")
    if m.has("cls") or m.has("cls.output"):
        return _scores(m, _pool(m, x, classified or "first")), "rank"
    if pooling == "rank":
        raise m.disagrees("pooling_type", "the file has no ranking head")
    x = _pool(m, x, pooling or "mean")
    for name in filter(m.has, ("dense_2", "dense_3")):
        x = m.linear(name, x)
        if f"{name}.activation" in m.keys:
            x = x.activate(activation(m, f"{name}.activation", "tanh"))
    return x, pooling or "mean"


def _pool(m: Builder, x: Value, pooling: Pooling) -> Value:
    op = Pick(x) if pooling == "last" else Pool(x, mean=pooling == "mean")
    return m.emit("pool", op, x.width)


def _scores(m: Builder, x: Value) -> Value:
    """The logit of a text's relevance, or those of its irrelevance and its relevance."""
    if m.has("cls"):
        x = m.linear("cls", x)
        usual = "gelu" if m.has("cls.norm") else "tanh"
        x = x.activate(activation(m, "classifier.activation", usual))
    if m.has("cls.norm"):
        x = m.layer_norm("cls.norm", x)
    if m.has("cls.output"):
        x = m.linear("cls.output", x)
    if x.width > 2:
        raise ModelFileError(f"the model tells {x.width} classes apart; a reranker has 1 or 2")
    return x
