"""Stages with their workers in this process, which is quick. test_ray.py has them on Ray."""

import json
import os
from collections import deque
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest

import cuca
import lora
from cuca._lower import trace_for
from cuca._lower.stages import for_stages
from cuca._runtime import native_for
from cuca.cli import main
from cuca.placement.budget import Budget
from cuca.placement.split import boundaries
from cuca.placement.stages import StagePlanner, stage_places
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES
from tiny_models import ids, script, tiny

pytest.importorskip("ray")

import cuca.ray
from cuca.ray.cluster import Share
from cuca.ray.stages import Staging
from cuca.ray.worker import Seat, Worker

SMALL = {"threads": 1, "context_length": 256, "batch_tokens": 32}
FAMILIES = ["llama", "qwen3moe", "qwen35", "gemma4"]
if os.environ.get("CUCA_TEST_SLOW") == "1":
    FAMILIES = [name.removeprefix("tiny-") for name in SHAPES if name.startswith("tiny-")]


class Inline:
    """In place of `Stages`."""

    def __init__(self, staging, shares, stop):
        self.seated = [(Worker(), Seat(share, len(shares), 1)) for share in shares]

    def budgets(self):
        return [worker.budget(seat) for worker, seat in self.seated]

    def load(self, identity, cut):
        for stage, (worker, seat) in enumerate(self.seated):
            worker.load(seat, identity, cut, stage)

    def carry(self, relay, stop):
        answers = deque()
        try:
            while (order := relay.order())["kind"] != "close":
                if order["kind"] == "receive":
                    relay.answer(answers.popleft())
                    continue
                rows = order["inputs"]
                for worker, _ in self.seated[:-1]:
                    rows = worker.run(order["job"], rows, None)
                answers.append(self.seated[-1][0].run(order["job"], rows, order["ask"]))
        finally:
            relay.close()

    def close(self):
        pass


@pytest.fixture
def inline(monkeypatch):
    monkeypatch.setattr("cuca.ray.loading.Stages", Inline)
    monkeypatch.setattr(
        Staging, "shares", lambda self, config: [Share(for_stages(config), 0, 0)] * self.stages
    )


def all_results(model, **options):
    seeded = {"seed": 3, "max_tokens": 8, "ignore_eos": True, "logprobs": 2, **options}
    prompts = [ids(length, length) for length in (100, 5, 40, 1, 17)]
    with ExitStack() as running:
        streams = [running.enter_context(model.complete_stream(p, **seeded)) for p in prompts]
        replies = [(list(stream), stream.reply.logprobs)[1] for stream in streams]
    again = model.complete([*prompts[0], 7, 8], logit_bias={5: -np.inf}, typical_p=0.9, **seeded)
    return (
        replies,
        (again.logprobs, again.usage),
        model.complete([3], **script([9, 8, 7])).tokens,
        model.score(prompts[0]).tolist(),
        model.logits(prompts[2], 3).tolist(),
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_stages_give_the_results_of_one_process(inline, family):
    with cuca.load(tiny(family), **SMALL) as model:
        expected = all_results(model)
    most = len(boundaries(trace_for(native_for().Gguf(tiny(family)), model.config))) - 1
    if most == 1:
        pytest.skip("its layers all share K/V")
    for stages in range(2, min(most, 3) + 1):
        with cuca.ray.load(tiny(family), stages=stages, **SMALL) as model:
            assert all_results(model) == expected
            assert len(model.placement.link_bytes) == stages - 1


def test_adapters_and_drafts_pass_through_stages(inline, tmp_path):
    adapter = lora.write(tmp_path / "a.gguf", SHAPES["tiny-qwen35"])
    fields = {**SMALL, "adapters": {"a": adapter}, "drafter": "lookup"}
    with cuca.load(tiny("qwen35"), **fields) as model:
        expected = all_results(model, adapter="a")
    with cuca.ray.load(tiny("qwen35"), stages=2, **fields) as model:
        assert all_results(model, adapter="a") == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stages": 5}, "stages=5 is more than the model's 4 layers"),
        ({"drafter": "mtp"}, "a drafter"),
        ({"device": ["cuda:0", "cuda:1"]}, "several devices"),
        ({"memory_limit": "1MB"}, "more stages"),
    ],
)
def test_what_stages_cannot_do_is_refused(inline, fields, message):
    with pytest.raises(cuca.CucaError, match=message):
        cuca.ray.load(tiny(), **{"stages": 2, **fields})


def test_a_worker_with_another_file_is_refused(inline, monkeypatch):
    def shares(self, config):
        return [Share(config, 0, 0), Share(replace(config, source=tiny(seed=1)), 0, 0)]

    monkeypatch.setattr(Staging, "shares", shares)
    with pytest.raises(cuca.ConfigError, match=r"llama-1\.gguf.* another file"):
        cuca.ray.load(tiny(), stages=2)


def test_shares_follow_free_memory():
    assert stage_places(range(9), [3, 1]) == (0,) * 6 + (1,) * 2
    assert stage_places([0, 1, 2, 6], [100, 1, 1]) == (0, 1, 2, 2, 2, 2)
    native, config = native_for(), cuca.LocalModelConfig(tiny(), **SMALL)

    def placement(*budgets):
        stages = [Budget(cuca.LocalDevice.cpu(), "host", *sizes) for sizes in budgets]
        planner = StagePlanner(trace_for(native.Gguf(tiny()), config), config, stages, native)
        return planner.placement(planner.plan())

    roomy = 1 << 30
    unlike = placement((roomy, roomy), (3 * roomy, 3 * roomy))
    assert [part.layers for part in unlike.parts] == [1, 3, 0]
    # One that has room for less than its share hands a layer on.
    tight = placement((unlike.parts[0].weights_bytes * 2, roomy), (roomy, roomy))
    assert tight.fits and [part.layers for part in tight.parts] == [1, 3, 0]


def test_a_large_head_takes_the_place_of_layers(tmp_path):
    path = synthetic.write(replace(SHAPES["tiny-llama"], vocab=12288), tmp_path / "wide.gguf")
    native, config = native_for(), cuca.LocalModelConfig(path, **SMALL)
    stages = [Budget(cuca.LocalDevice.cpu(), "host", 1 << 30, 1 << 30)] * 2
    planner = StagePlanner(trace_for(native.Gguf(path), config), config, stages, native)
    assert [part.layers for part in planner.placement(planner.plan()).parts] == [3, 1, 0]


def test_the_plan_shows_each_stage_and_link(capsys):
    for flags in ([], ["--json"]):
        with pytest.raises(SystemExit, match="0"):
            main(["plan", str(tiny()), "--device", "cpu", "--stages", "2", *flags])
    table, brace, rest = capsys.readouterr().out.partition("{")
    plan = json.loads(brace + rest)
    assert plan["link_bytes"] == [4 * SHAPES["tiny-llama"].width] and " 1024" in table
    assert [part["layers"] for part in plan["parts"]] == [2, 2, 0]
