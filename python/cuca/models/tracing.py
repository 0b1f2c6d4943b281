"""The tracing of a file with its family."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from cuca.errors import ConfigError, ModelFileError
from cuca.graph import Builder, Bundle, Graph, Source, Value, fusion
from cuca.graph.builder import architecture_of
from cuca.graph.ops import Uncached
from cuca.models import drafters
from cuca.models.checks import check_file
from cuca.models.pooling import Pooling, pool_encoder, pooling_of
from cuca.models.registry import family_of


@dataclass(frozen=True)
class TracedDrafter:
    graph: Graph  # its inputs are named as the model's outputs
    drafter: drafters.Drafter


@dataclass(frozen=True)
class Traced:
    """The graph's first output is `logits`. With pooling, `pooled` has the rows to pool.

    An encoder has only `pooled`, with one finished row for each text.
    """

    graph: Graph
    builder: Builder
    vocabulary: int
    pooling: Pooling | None
    mtp: TracedDrafter | None = None
    encoder: bool = False

    @property
    def layers(self) -> int:
        return len(self.builder.layers)


def trace(source: Source, fused: bool = True) -> Traced:
    name = architecture_of(source.metadata())
    if name in drafters.FILES:
        raise ModelFileError(f"`{name}` cannot run alone: name the file as its model's drafter")
    describe = family_of(name)
    bundle = source if isinstance(source, Bundle) else Bundle(source)
    model = Builder(bundle.model, bundle.adapters)
    model.projector = bundle.projector
    outputs = {"logits": describe(model)}
    if model.hidden is None and Graph.of(outputs["logits"]).uses(Uncached):
        return _encoder(model, outputs["logits"], bundle, fused)
    pooling = pooling_of(model) if model.hidden else None
    if pooling and model.hidden:
        ranks = pooling == "rank"
        outputs["pooled"] = model.linear("cls.output", model.hidden) if ranks else model.hidden
        model.confirm("embedding_length_out", outputs["pooled"].width, "what is pooled")
    model.ignore("cls.output.")
    check_file(model)
    bundle.adapters.refuse_unapplied(model.ignored)
    vocabulary = outputs["logits"].width
    if bundle.mtp is None:
        return Traced(_lowered(outputs, fused), model, vocabulary, pooling)
    if isinstance(bundle.mtp, str):
        drafter = drafters.mtp_block(model)
    else:
        of_file = drafters.FILES[architecture_of(bundle.mtp.metadata())]
        drafter = of_file(model, outputs["logits"], bundle.mtp)
        check_file(drafter.builder)
    mtp = TracedDrafter(_lowered(drafter.outputs, fused), drafter)
    outputs |= drafter.feeds
    whole = len(drafter.feeds) - sum(node.output_rows for node in mtp.graph.inputs)
    return Traced(_lowered(outputs, fused, whole), model, vocabulary, pooling, mtp)


def _encoder(model: Builder, hidden: Value, bundle: Bundle, fused: bool) -> Traced:
    if bundle.mtp is not None:
        raise ConfigError(f"a `{model.architecture}` writes no text, so it takes no drafter")
    pooled, pooling = pool_encoder(model, hidden)
    model.confirm("embedding_length_out", pooled.width, "what is pooled")
    check_file(model)
    bundle.adapters.refuse_unapplied(model.ignored)
    graph = Graph.of(pooled, names=["pooled"])
    if fused:
        fusion.fuse(graph)
    return Traced(graph, model, model.weight("token_embd").rows, pooling, encoder=True)


def _lowered(outputs: Mapping[str, Value], fused: bool, whole: int = 0) -> Graph:
    graph = Graph.of(*outputs.values(), names=list(outputs))
    if fused:
        fusion.fuse(graph)
    fusion.pick_rows(graph, whole)
    return graph
