"""The graph of operations that a model family is traced into."""

from cuca.graph.builder import Builder, Layer
from cuca.graph.bundle import Bundle
from cuca.graph.ops import Value
from cuca.graph.program import Graph, Source

__all__ = ["Builder", "Bundle", "Graph", "Layer", "Source", "Value"]
