"""One operation a step, on $CUCA_LOCAL_DEVICE. The time includes handing over its input."""

import os

import pytest

from cuca import LocalModelConfig
from cuca._runtime import native_for
from cuca.graph import Graph, ops
from cuca.verify.compare import Comparison
from cuca.verify.operations import Kit

CONFIG = LocalModelConfig(device=os.environ.get("CUCA_LOCAL_DEVICE") or "cpu")
WIDTH, HEADS, KV_HEADS, HEAD = 2048, 16, 4, 128


def time_last_step(benchmark, kit, value, schedule):
    graph = Graph.of(value)
    *before, last = kit.steps(graph, schedule)
    comparison = Comparison(native_for(CONFIG.devices[0]), CONFIG)
    with comparison.open(kit.source, graph, schedule) as runner:
        for step in (*before, last):
            runner.run(*step)
        [rows] = benchmark(runner.run, *last)
    assert rows.shape == (schedule[-1][0][1], value.width) and rows.any()


@pytest.mark.parametrize("rows", [1, 8, 128])
@pytest.mark.parametrize("weights", ["F16", "Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"])
def test_matmul(benchmark, weights, rows):
    benchmark.group = f"matmul, {rows} rows"
    kit = Kit()
    product = ops.Matmul(kit.input(WIDTH), (kit.weight(weights, WIDTH, WIDTH),))
    time_last_step(benchmark, kit, ops.emit("matmul", product, WIDTH), [[(0, rows, 1)]])


@pytest.mark.parametrize("rows", [1, 128])
@pytest.mark.parametrize("depth", [128, 2048])
def test_attention(benchmark, depth, rows):
    benchmark.group = f"attention, {rows} rows"
    kit, widths = Kit(), [HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD]
    q, k, v = kit.input(sum(widths)).split(widths)
    op = ops.Attention(q, ops.Cache(KV_HEADS, HEAD, None), ops.CacheWrite(k, v), HEAD**-0.5)
    schedule = [*[[(0, 128, 1)]] * (depth // 128), [(0, rows, 1)]]
    time_last_step(benchmark, kit, ops.emit("attention", op, q.width), schedule)
