"""One step of a test, kernel by kernel. It drives the backend directly, without the scheduler."""

from __future__ import annotations

import json
from typing import Any

import cuca
from cuca import _lower, placement, sources
from cuca._runtime import native_for
from cuca.cli.bench.measure import Test
from cuca.placement.limits import pages_for
from cuca.verify.steps import Span, to_json


def profile(config: cuca.LocalModelConfig, tests: list[Test]) -> list[list[dict[str, Any]]]:
    """For each test, rows of `name`, `launches`, `seconds` and `bytes`, the slowest first."""
    native = native_for(config.devices[0], config)
    model = _lower.prepare(native, native.Gguf(sources.resolve(config)), config).model
    if len(model.partitions) != 1:
        raise cuca.ConfigError("--profile needs the whole model on one GPU")
    whole, limits = model.partitions[0], model.limits
    runner = native.Runner(whole.graph, limits, whole.target)
    try:
        profiles = []
        for test in tests:
            spans = _first_step(test, limits, model.vocabulary)
            runner.forward(to_json(spans), [])
            rows = json.loads(runner.profile())
            profiles.append(sorted(rows, key=lambda row: -row["seconds"]))
        return profiles
    finally:
        runner.close()


def _first_step(test: Test, limits: placement.Limits, vocabulary: int) -> list[Span]:
    """The context is not computed first: what its pages hold does not change the time."""
    count = max(1, min(test.tokens, limits.tokens // test.sequences) * (test.kind == "prompt"))
    pages = pages_for(test.depth + count)

    def table(sequence: int, pool: int) -> list[int]:
        return [(sequence * pages + page) % pool for page in range(pages)] if pool else []

    return [
        Span(
            tokens=[7919 * (sequence * count + at) % vocabulary for at in range(count)],
            position=test.depth,
            pages=table(sequence, limits.pages),
            windowed_pages=table(sequence, limits.windowed_pages),
            slot_from=sequence if test.depth and limits.slots else None,
            slot_to=sequence if limits.slots else 0,
        )
        for sequence in range(test.sequences)
    ]
