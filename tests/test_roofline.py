"""The work that `cuca bench` divides a card's peaks by."""

from dataclasses import replace

import pytest

from cuca.cli.bench import measure
from cuca.cli.bench.roofline import Work, work
from cuca.graph import Graph, ops
from cuca.verify.operations import CASES, Kit


def test_a_products_weights_are_read_once_a_step():
    graph = Graph.of(CASES["format-Q8_0"].build(Kit()))  # 75 rows of 608
    flops, size = 2 * 75 * 608, 75 * 608 * 34 / 32
    assert work(graph, measure.Test("decode", 5)) == Work(flops, size)
    assert work(graph, measure.Test("decode", 5, sequences=4)) == Work(flops, size / 4)
    assert work(graph, measure.Test("prompt", 10)) == Work(flops, size / 10)


def test_a_token_reads_only_its_own_experts():
    graph = Graph.of(CASES["experts-256-picked"].build(Kit()))  # 8 of 256; F16, F16 and F32
    found = work(graph, measure.Test("decode", 1))
    assert (found.flops, found.bytes) == pytest.approx((8 * 6 * 64 * 32, 8 * 8 * 64 * 32))


def test_attention_grows_with_depth_up_to_its_window():
    graph = Graph.of(CASES["attention-128"].build(Kit()))  # 8 heads, and 2 of K/V
    deep = measure.Test("decode", 1, depth=999)
    assert work(graph, deep) == Work(1000 * 8 * 4 * 128, 1000 * 2 * 4 * 128)
    assert work(graph, measure.Test("prompt", 3)) == Work(2 * 8 * 4 * 128, 2 * 4 * 128)
    graph.nodes[-1].rewrite(ops.Cache, lambda cache: replace(cache, window=100))
    assert work(graph, deep) == Work(100 * 8 * 4 * 128, 100 * 2 * 4 * 128)


def test_the_slower_of_memory_and_arithmetic_is_the_limit():
    assert Work(flops=100, bytes=10).limit(bandwidth=1000, matrix_rate=2000) == 20
    assert Work(flops=1, bytes=10).limit(bandwidth=1000, matrix_rate=2000) == 100
    assert Work(flops=1, bytes=10).limit(bandwidth=1000, matrix_rate=None) is None
