"""Batch jobs, Ray Data and Ray Serve on one local cluster of two replicas, on loopback."""

import asyncio
import json
import os
import signal
import socket
from contextlib import ExitStack, closing, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import cuca
from cuca import sources
from cuca.batch import Job, Settings
from cuca.cli import main
from cuca.protocols import ApiError, Exchange, ModelService
from serving import HELLO, KEY, Server, answers, batch_file, eventually, read_results, write_model
from tiny_models import ids, tiny

ray = pytest.importorskip("ray")

from cuca.ray import build_app, embed, generate, load, local_cluster  # noqa: E402
from cuca.ray.cluster import Share  # noqa: E402
from cuca.ray.pool import Pool  # noqa: E402
from cuca.ray.replica import Replica  # noqa: E402
from cuca.ray.serve import Router, staged_service  # noqa: E402
from cuca.server.catalog import Entry  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
PATIENCE_S = 300  # only so that a fault cannot hang the suite
slow = pytest.mark.skipif(
    os.environ.get("CUCA_TEST_SLOW") != "1", reason="it starts many workers; set CUCA_TEST_SLOW=1"
)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("ray"))
    return cuca.LocalModelConfig(source=path, threads=1, context_length=256, max_sequences=4)


@pytest.fixture(scope="module")
def cluster():
    # The CPUs are only counted, so the tests do not depend on how many the machine has.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_memory_monitor_refresh_ms", "0")
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        with local_cluster(num_cpus=3, num_gpus=0, object_store_memory=100 << 20):
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            yield


def test_a_job_survives_a_killed_replica_and_equals_a_local_one(cluster, config, tmp_path):
    source, notes = tmp_path / "in.jsonl", []
    source.write_text(batch_file(80), encoding="utf-8")

    async def here(job):
        async with await cuca.LocalModel.load(config) as model:
            await job.run(ModelService(model).answer, 8, model.context_length)

    async def on_ray(job):
        async with Pool(config, {}, 2, notes.append, sources.identity(config)) as pool:
            actors = [member.actor for member in pool._members]
            pids = [await actor.__ray_call__.remote(lambda _: os.getpid()) for actor in actors]
            while not all(member.up for member in pool._members):
                await asyncio.sleep(0.05)

            def kill_one(tally):
                if tally.done == 10:
                    os.kill(pids[0], signal.SIGKILL)

            assert len(set(pids)) == 2
            await job.run(pool.answer, pool.capacity, await pool.context_length(), kill_one)

    for run in (here, on_ray):
        with closing(Job(source, tmp_path / run.__name__, Settings())) as job:
            asyncio.run(asyncio.wait_for(run(job), PATIENCE_S))
    results = read_results(tmp_path / "on_ray")
    assert len(results) == 80 and answers(results) == answers(read_results(tmp_path / "here"))
    assert set(notes) == {"warning: a replica died; its rows are done again"}


def stage_workers():
    """The processes of this cluster's stages."""
    actors = ray._private.state.actors().values()
    return [a["Pid"] for a in actors if (a["ActorClassName"], a["State"]) == ("Worker", "ALIVE")]


def test_stages_equal_one_process_and_come_back_after_a_death(cluster):
    config = cuca.LocalModelConfig(tiny("qwen35"), threads=1, batch_tokens=32)
    prompt, seeded = ids(100), {"seed": 1, "max_tokens": 12, "ignore_eos": True}
    with cuca.load(config) as model:
        expected = model.complete(prompt, **seeded).tokens
    with load(config, stages=2) as model:
        assert model.complete(prompt, **seeded).tokens == expected
        endless = model.complete_stream(prompt, ignore_eos=True)
        next(iter(endless))
        os.kill(stage_workers()[0], signal.SIGKILL)
        with pytest.raises(cuca.DeviceError, match=r"stage . of 2 \(on 127.0.0.1\)"):
            list(endless)
        reply = model.complete(prompt, **seeded)
        assert (reply.tokens, reply.usage.cached_tokens) == (expected, 0)
    eventually(lambda: not stage_workers())


def test_too_few_workers_for_the_stages_are_refused(cluster):
    with pytest.raises(cuca.ConfigError, match=r"stages=4 needs 4 workers .* room for 3"):
        load(tiny(), stages=4, threads=1)
    with pytest.raises(cuca.ConfigError, match=r"a GPU each.* room for 0"):
        load(tiny(), stages=2, device="cuda")


def test_a_stage_of_another_version_is_refused(cluster, monkeypatch):
    monkeypatch.setattr("cuca.ray.stages.version", lambda: "0.0.1")
    with pytest.raises(cuca.ConfigError, match=r"stage 1 of 1 .* but this is 0\.0\.1"):
        load(tiny(), stages=1, threads=1)


@slow
def test_a_stage_that_dies_while_idle_costs_no_served_request(cluster):
    entry = Entry(cuca.LocalModelConfig(tiny(), threads=1), "tiny")
    body = {"prompt": [3, 4, 5], "max_tokens": 4, "seed": 1}
    with staged_service(entry, 2, 1, None) as (router, _):
        first = asyncio.run(router.answer("/v1/completions", body, Exchange()))
        os.kill(stage_workers()[-1], signal.SIGKILL)
        again = asyncio.run(router.answer("/v1/completions", body, Exchange()))
        assert again["choices"] == first["choices"]
        assert asyncio.run(router.stats())["completion_tokens"] == 8


@slow
def test_a_job_on_stages_loses_no_row_to_a_killed_one(cluster, tmp_path):
    config, source = cuca.LocalModelConfig(tiny(), threads=1, max_sequences=4), tmp_path / "in"
    source.write_text(batch_file(40), encoding="utf-8")

    async def here(job):
        async with await cuca.LocalModel.load(config) as model:
            await job.run(ModelService(model).answer, 8, model.context_length)

    def kill_one(tally):
        if tally.done == 10:
            os.kill(stage_workers()[0], signal.SIGKILL)

    async def on_ray(job):
        async with Pool(config, {}, 1, print, sources.identity(config), stages=2) as pool:
            await job.run(pool.answer, pool.capacity, await pool.context_length(), kill_one)

    for run in (here, on_ray):
        with closing(Job(source, tmp_path / run.__name__, Settings())) as job:
            asyncio.run(asyncio.wait_for(run(job), PATIENCE_S))
    results = read_results(tmp_path / "on_ray")
    assert len(results) == 40 and answers(results) == answers(read_results(tmp_path / "here"))


def test_a_table_on_ray_equals_a_local_one(cluster, config, tmp_path, monkeypatch):
    monkeypatch.setattr("cuca.ray.cluster.connected", lambda *_: nullcontext())  # it is joined
    (tmp_path / "in.csv").write_text("id,text\n007,One\n008,\n009,Three\n")
    command = ["batch", str(config.source), str(tmp_path / "in.csv"), "--prompt", "{text}"]
    command += ["--embed", "--device", "cpu", "-t", "1", "-c", "64"]
    for name, flags in (("here.csv", []), ("ray.csv", ["--ray", "local"])):
        with pytest.raises(SystemExit, match="0"):
            main([*command, "-o", str(tmp_path / name), *flags])
    assert (tmp_path / "ray.csv").read_text() == (tmp_path / "here.csv").read_text()
    assert (tmp_path / "ray.csv").read_text().count('"[') == 2


def test_a_replica_with_other_weights_than_the_jobs_answers_nothing(config):
    replica = Replica(SimpleNamespace(config_here=lambda: config), None, {}, "other weights")
    assert "another model on this machine" in str(asyncio.run(replica.ready()))


def test_data_stages(cluster, config):
    texts = ["One", "x" * 300, "Three"]
    rows = ray.data.from_items([{"prompt": text} for text in texts], override_num_blocks=1)
    stages = embed(
        generate(rows, config, temperature=0, max_tokens=3).rename_columns({"error": "why"}),
        config,
        column="prompt",
    )
    one, long, three = stages.take_all()
    assert "256" in long["why"] and "256" in long["error"] and long["text"] is None
    with cuca.load(config) as model:
        for row in (one, three):
            assert row["text"] == model.chat(row["prompt"], temperature=0, max_tokens=3).text
            np.testing.assert_array_equal(row["embedding"], model.embed(row["prompt"]))


def test_the_openai_client_streams_from_serve(cluster, config):
    openai = pytest.importorskip("openai")
    from ray import serve

    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Server(free.getsockname()[1])
    serve.start(http_options={"host": "127.0.0.1", "port": server.port})
    try:
        serve.run(build_app(config, replicas=2, api_key=[KEY, "other"]))
        with openai.OpenAI(base_url=server.url + "/v1", api_key=KEY) as client:
            asked = {"model": "any", "messages": HELLO, "extra_body": {"regex": "Good day"}}
            chunks = client.chat.completions.create(**asked, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Good day"
            for topic in "abcd":  # a second turn finds the first one's tokens
                messages = [{"role": "user", "content": topic * 100}]
                for turn in (messages, [*messages, *HELLO]):
                    usage = client.chat.completions.create(
                        model="m", messages=turn, max_tokens=1
                    ).usage
                assert usage.prompt_tokens_details.cached_tokens >= 64
        asked = {"prompt": "x" * 100, "max_tokens": 1, "wallpaper": "blue"}
        assert server.post("/v1/completions", asked | {"stream": True}).ignored == ["wallpaper"]
        answers = [
            server.post("/v1/completions", asked, Authorization=f"Bearer {key}")
            for key in (KEY, "other")
        ]
        cached = [each.body["usage"]["prompt_tokens_details"]["cached_tokens"] for each in answers]
        assert cached[0] >= 64 and cached[1] == 0 and answers[0].ignored == ["wallpaper"]
        assert server.ask("/v1/models", Authorization=None)[0] == 401
        assert [model["name"] for model in server.ask("/api/tags")[1]["models"]] == ["tiny"]
        assert server.ok("/api/generate", {"prompt": "x", "options": {"num_predict": 1}})[-1][
            "done"
        ]
        assert server.ask("/v1/completions", {"prompt": "x" * 300, "stream": True})[0] == 400
        eventually(lambda: "cuca_requests_active 0.0" in server.ask("/metrics")[1])
    finally:
        serve.shutdown()


def test_a_replicas_share_of_the_cluster(cluster, config):
    def share(replicas=1, **fields):
        return Share.of(cuca.LocalModelConfig(source=config.source, **fields), replicas)

    assert [(s.cpus, s.config.threads) for s in map(share, (1, 2, 9))] == [(3, 3), (1, 1), (0, 1)]
    assert (share(device="cuda").gpus, share(device=["cuda:0", "cuda:1"]).gpus) == (1, 2)
    assert str(share(device="auto").config_here().device) == "cpu"
    with pytest.raises(cuca.ConfigError, match="Ray chooses"):
        share(device="cuda:1")
    with pytest.raises(cuca.CucaError, match="GPUs for 0 of 2"):
        Pool(share(device="cuda").config, {}, 2, print, "")


def test_the_router_spreads_prefixes_and_passes_over_a_full_replica(config):
    router = Router("tiny", [None] * 3, config)
    bodies = [{"messages": [{"role": "user", "content": json.dumps(n)}]} for n in range(30)]
    chosen = [router.choose(body) for body in bodies]
    assert set(chosen) == {0, 1, 2}
    assert [router.choose({"messages": [*b["messages"], *HELLO]}) for b in bodies] == chosen
    router._running[0] = config.max_sequences
    for body, before in zip(bodies, chosen, strict=True):
        assert router.choose(body) in ({before} if before else {1, 2})


def test_a_flood_fills_the_routers_queue_only_for_its_sender(config):
    router = Router("tiny", [None] * 2, config)
    with ExitStack() as running:
        with pytest.raises(ApiError, match="queue"):
            for _ in range(10_000):
                running.enter_context(router.admitted({}, Exchange("flood")))
        running.enter_context(router.admitted({}, Exchange("other")))
    assert router._running == [0, 0]
