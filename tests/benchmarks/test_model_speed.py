"""A whole model on $CUCA_LOCAL_DEVICE: $CUCA_BENCH_MODEL, or else a small synthetic model."""

import asyncio
import os
from dataclasses import replace

import pytest

import cuca
from cuca import _lower, sources
from cuca._runtime import native_for
from cuca.cli.bench.measure import random_tokens
from cuca.placement.limits import pages_for
from cuca.verify import synthetic
from cuca.verify.shapes import Shape
from cuca.verify.steps import Draw, Span, to_json

SMALL = Shape("llama", width=512, ffn=1536, layers=6, heads=8, vocab=8192, type="Q4_K_M")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    source = os.environ.get("CUCA_BENCH_MODEL")
    source = source or synthetic.write(SMALL, tmp_path_factory.mktemp("bench") / "small.gguf")
    device = os.environ.get("CUCA_LOCAL_DEVICE") or "cpu"
    return cuca.LocalModelConfig(source, device, context_length=1024, kv_tokens=4096)


@pytest.fixture(scope="module")
def model(config):
    model = asyncio.run(cuca.LocalModel.load(config))
    yield model
    asyncio.run(model.close())


def test_load(benchmark, config):
    def first_token():
        with cuca.load(config) as model:
            return model.complete([1], max_tokens=1, ignore_eos=True)

    assert len(benchmark(first_token).tokens) == 1


@pytest.mark.parametrize(
    ("prompt", "reply", "sequences"),
    [(512, 1, 1), (1, 128, 1), (1, 128, 8)],
    ids=["pp512", "tg128", "tg128x8"],
)
def test_requests(benchmark, model, prompt, reply, sequences):
    async def complete():
        prompts = [random_tokens(model, prompt) for _ in range(sequences)]
        requests = (model.complete(p, max_tokens=reply, ignore_eos=True) for p in prompts)
        return await asyncio.gather(*requests)

    replies = benchmark(lambda: asyncio.run(complete()))
    assert [len(each.tokens) for each in replies] == [reply] * sequences


@pytest.fixture(scope="module")
def backend(config):
    config = replace(config, context_length=8192, kv_tokens=8192)
    native = native_for(config.devices[0])
    model = _lower.prepare(native, native.Gguf(sources.resolve(config)), config).model
    (whole,) = model.partitions
    runner = native.Runner(whole.graph, model.limits, whole.target)
    yield runner, model.limits
    runner.close()


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("depth", [200, 2000, 8000])
def test_step(benchmark, backend, depth, tokens):
    """From the host to the drawn tokens. Six tokens are one, and five drafts to check."""
    (runner, limits), pages = backend, list(range(pages_for(depth + tokens)))
    windowed = [page % (limits.windowed_pages or 1) for page in pages]
    spans = to_json([Span(list(range(7, 7 + tokens)), depth, tokens, pages, windowed)])
    draws = to_json([Draw(1.0, 40, 0.95)] * tokens)

    def step():
        runner.forward(spans, [])
        runner.sample(draws)
        return runner.collect()

    assert len(benchmark(step)) == tokens
