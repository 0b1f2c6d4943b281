"""One server for several models: names, settings, and who makes room."""

import asyncio
import base64
import contextlib
import gc
import io
import os
import shutil
from dataclasses import replace
from functools import partial

import pytest

import cuca
import seeing
from checkpoints import write_checkpoint
from cuca import ConfigError, LocalModelConfig, sources
from cuca.cli.flags import ModelFlags, RequestFlags
from cuca.cli.serve_settings import read_settings
from cuca.protocols import ApiError, Exchange
from cuca.server.catalog import Catalog, Entry, on_this_machine
from cuca.server.models import Models
from cuca.verify import synthetic
from encoders import write_encoder
from other_programs import empty_home, in_ollama, put
from serving import CHAT, COMPLETIONS, HELLO, SHAPE, TEMPLATE, command

GENERATE = "/api/generate"
FIELDS = {"threads": 1, "chat_template": TEMPLATE}
ONE = {"prompt": "a", "options": {"num_predict": 1}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate("abc"):
        synthetic.write(SHAPE, folder / f"{name}.gguf", seed)
    return folder


def three(folder, room=2.5, idle_s=300, **fields):
    """The models a, b and c, with memory for `room` of them."""
    config = LocalModelConfig(folder / "a.gguf", **FIELDS | {"context_length": 256} | fields)
    limit = int(room * cuca.plan(config).parts[0].total_bytes)
    configs = [replace(config, source=folder / f"{n}.gguf", memory_limit=limit) for n in "abc"]
    return Models(Catalog([Entry(each, idle_s=idle_s).fetched() for each in configs]), limit)


def run(models, scenario):
    async def main():
        try:
            await models.start()
            await asyncio.wait_for(scenario(models), 60)
        finally:
            await models.pool.close()

    gc.collect()
    gc.freeze()  # as the command does, or each load would search all that pytest has imported
    try:
        asyncio.run(main())
    finally:
        gc.unfreeze()


async def ask(models, name, route=GENERATE, **body):
    return await models.answer(route, {**ONE, "model": name, **body}, Exchange())


async def loaded(models):
    return sorted(card.name for card in await models.cards(loaded=True))


@contextlib.asynccontextmanager
async def answering(models, name):
    """A stream that has begun, and that nobody reads."""
    body = {"model": name, "prompt": "a", "options": {"num_predict": 40, "ignore_eos": True}}
    async with contextlib.aclosing(models.frames(GENERATE, body, Exchange())) as frames:
        await anext(frames), await anext(frames)
        yield frames


async def until(holds):
    while not holds():
        await asyncio.sleep(0.005)


def test_the_idle_model_used_longest_ago_makes_room(folder):
    async def scenario(models):
        assert [card.name for card in await models.cards()] == list("abc")
        assert await loaded(models) == []
        for name, then in zip("abacb", ["a", "ab", "ab", "ac", "bc"], strict=True):
            await ask(models, name)
            assert await loaded(models) == list(then)
        assert (await models.stats())["completion_tokens"] == 5

    run(three(folder), scenario)


def test_a_model_that_is_answering_stays_and_a_load_is_not_starved(folder):
    async def scenario(models):
        slots = models.pool.slots
        async with answering(models, "a") as first:
            await ask(models, "b")
            await ask(models, "c")
            assert await loaded(models) == ["a", "c"]
            async with answering(models, "c"):
                waiting = asyncio.create_task(ask(models, "b"))
                await until(lambda: slots["c"].draining)
                later = asyncio.create_task(ask(models, "c"))
                await asyncio.sleep(0.05)
                assert not waiting.done() and not later.done()
            assert (await waiting)["done"] and (await later)["done"]
            assert '"eval_count":40' in [frame async for frame in first][-1]

    run(three(folder), scenario)


def test_a_load_that_nobody_waits_for_any_more_unloads_nothing(folder):
    async def scenario(models):
        async with answering(models, "a"):
            waiting = asyncio.create_task(ask(models, "b"))
            await until(lambda: models.pool.slots["a"].draining)
            waiting.cancel()
            await ask(models, "a")
        assert list(models.pool.slots) == ["a"]

    run(three(folder, room=1.5), scenario)


def test_many_clients_each_get_their_own_models_answer(folder):
    asked = {"prompt": "Hello", "max_tokens": 8, "temperature": 0}
    expected = {}
    for name in "abc":
        with cuca.load(folder / f"{name}.gguf", context_length=256, threads=1) as model:
            expected[name] = model.complete("Hello", max_tokens=8, temperature=0).text
    assert len(set(expected.values())) == 3

    async def scenario(models):
        async def client(number):
            for name in ("abc" * 2)[number % 3 :][:3]:
                answer = await models.answer(COMPLETIONS, {**asked, "model": name}, Exchange())
                assert answer["choices"][0]["text"] == expected[name]
                assert sum(slot.service is not None for slot in models.pool.slots.values()) <= 2

        await asyncio.gather(*map(client, range(16)))

    run(three(folder), scenario)


def test_the_idle_timeout_and_keep_alive(folder):
    async def scenario(models):
        await ask(models, "a", keep_alive=-1)
        await ask(models, "b")
        await until(lambda: "b" not in models.pool.slots)
        assert (await models.card("a")).expires is None and await loaded(models) == ["a"]
        await ask(models, "c", keep_alive=0)
        assert await loaded(models) == ["a"]
        for name in "ab":
            assert (await ask(models, name, prompt="", keep_alive=0))["done_reason"] == "unload"
        assert await loaded(models) == []
        if os.path.exists("/proc/self/maps"):
            await until(lambda: not models.pool.slots)
            with open("/proc/self/maps") as maps:
                assert str(folder) not in maps.read()

    run(three(folder, idle_s=0.05), scenario)


def test_num_ctx_lengthens_only_a_context_that_the_operator_left_open(folder):
    async def scenario(lengths, models):
        for asked, length in zip((0, 2048, 40_000, 10**6), lengths, strict=True):
            await ask(models, "a", options={"num_predict": 1, "num_ctx": asked})
            assert (await models.card("a")).context_length == length

    run(three(folder, 9, context_length=None), partial(scenario, (32768, 32768, 40_000, 65536)))
    run(three(folder), partial(scenario, [256] * 4))


def test_a_model_that_fails_to_load_fails_only_its_own_requests(folder, tmp_path):
    models, bad = three(folder), put(tmp_path / "bad.gguf", b"GGUF")
    put(tmp_path / "half/model.safetensors", b"")
    first = models.catalog.entries[0]
    others = [{"source": bad}, {"context_length": 65536}, {"source": tmp_path / "half"}]
    names = ["bad", "vast", "half"]
    entries = [Entry(replace(first.config, **o), n) for o, n in zip(others, names, strict=True)]
    models.catalog = Catalog([first, *map(Entry.fetched, entries)])

    async def scenario(models):
        await ask(models, "a")
        assert len(await models.cards()) == 4
        for name in names:
            with pytest.raises(ApiError, match=f"`{name}` could not be loaded") as caught:
                await ask(models, name)
            assert caught.value.status == 500 and str(tmp_path) not in str(caught.value)
        assert await loaded(models) == ["a"]
        shutil.copy(folder / "b.gguf", bad)
        assert (await ask(models, "bad"))["done"]

    run(models, scenario)


def test_with_none_named_it_serves_what_is_on_the_machine(folder, tmp_path, monkeypatch):
    home, path = empty_home(monkeypatch, tmp_path), folder / "a.gguf"
    snapshots = home / "hub/models--me--Tiny-GGUF/snapshots/abc"
    for file in ("Tiny-Q8_0.gguf", "mmproj-F16.gguf", "Half-00001-of-00002.gguf"):
        put(snapshots / file, path.read_bytes())
    (checkpoint := home / "hub/models--me--raw/snapshots/abc").parent.mkdir(parents=True)
    write_checkpoint(checkpoint)
    common = Entry(LocalModelConfig(**FIELDS, context_length=256))
    monkeypatch.setattr("cuca.sources.hub.find", lambda *_: pytest.fail("the Hub was asked"))

    async def scenario(models):
        names = ["me/raw", "me/Tiny-GGUF:main:Tiny-Q8_0.gguf"]
        cards = await models.cards()
        assert [card.name for card in cards] == names
        assert all("tools" in card.description.capabilities for card in cards)
        for name in ("me/raw", "me/tiny-gguf:Q8_0", "Tiny-Q8_0:latest"):
            assert (await ask(models, name))["model"] == name
        assert [card.name for card in await models.cards()] == names
        converted = models.pool.slots["me/raw"]
        await ask(models, "me/raw")
        assert models.pool.slots["me/raw"] is converted
        for name in (str(path), "me/other", "qwen3-0.6b-q8_0", ["me/raw"]):
            with pytest.raises(ApiError, match=r"not found.*`me/raw`, `me/Tiny") as caught:
                await ask(models, name)
            assert caught.value.status == 404

        own = {"system": "Be brief.", "params": {"num_predict": 3}, "messages": HELLO}
        in_ollama(home, "registry.ollama.ai/library/new/latest", model=path, **own)
        answer = await ask(models, "new", options={"ignore_eos": True}, think=False)
        tokenizer = models.pool.slots["new:latest"].service.model.tokenizer
        assert "system: Be brief.user: Hellouser: a" in tokenizer.decode(answer["context"])
        assert answer["eval_count"] == 3

        in_ollama(home, "registry.ollama.ai/library/odd/latest", model=path, params={"top_p": 9})
        with pytest.raises(ApiError, match=r"`odd:latest` could not be loaded.*Modelfile, top_p"):
            await ask(models, "odd")

    run(Models(Catalog(partial(on_this_machine, common))), scenario)


def test_a_found_model_sees_with_ollamas_projector_or_its_checkpoints(tmp_path, monkeypatch):
    home = empty_home(monkeypatch, tmp_path)
    (snapshots := home / "hub/models--me--eyes/snapshots").mkdir(parents=True)
    checkpoint = LocalModelConfig(seeing.write_checkpoint(snapshots / "abc", "qwen3_5"))
    path = sources.convert(checkpoint, home / "m.gguf")
    (projector,) = home.glob("*mmproj*")
    in_ollama(home, "registry.ollama.ai/library/eyes/latest", model=path, projector=projector)
    seeing.drawing(1).save(file := io.BytesIO(), "PNG")
    parts = [seeing.shown(file.getvalue()), seeing.said("a")]
    with cuca.load(path, threads=1) as model:
        own = model.chat([{"role": "user", "content": parts}], temperature=0, max_tokens=4)

    async def scenario(models):
        images = [base64.b64encode(file.getvalue()).decode()]
        for name in ("eyes", "me/eyes"):
            assert "vision" in (await models.card(name)).description.capabilities
            answer = await ask(
                models, name, images=images, options={"temperature": 0, "num_predict": 4}
            )
            assert (answer["response"], answer["prompt_eval_count"]) == (
                own.text,
                own.usage.prompt_tokens,
            )

    common = Entry(LocalModelConfig(threads=1))
    run(Models(Catalog(partial(on_this_machine, common))), scenario)


def settings(file, text, more=(), name=None, encoding="utf-8", **flags):
    file.write_text(text, encoding, newline="\r\n")
    return read_settings(ModelFlags(**flags), RequestFlags(), more, file, name, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_models_table_wins_over_a_flag_and_a_flag_over_the_file(folder, encoding):
    text = """
        threads = 2
        kv_type = "q8_0"
        memory_limit = "1GiB"
        [models."é.1"]
        source = "a.gguf"
        threads = 4
        memory_limit = "2GiB"
        idle_timeout = "1h"
        temperature = 0.5
        [models."b.gguf"]
    """
    first, second = settings(folder / "s.toml", text, encoding=encoding, threads=3).named
    assert (first.name, first.config.source, first.config.threads) == ("é.1", folder / "a.gguf", 4)
    assert (first.idle_s, first.defaults) == (3600, {"temperature": 0.5})
    assert (second.config.threads, second.config.kv_type, second.idle_s) == (3, "q8_0", 300)
    assert first.config.memory_limit == second.config.memory_limit == 2**30


@pytest.mark.parametrize(
    ("text", "given", "named"),
    [
        ("[models.a", {}, r"s\.toml.*line 1|end of document"),
        ("[models.a]\ncontxt_length = 1", {}, "did you mean `context_length`"),
        ("[models.a]\ntemperature = -1", {}, "`a`: temperature"),
        ("[models.qwen3.5]\nthreads = 1", {}, "needs quotes"),
        ("[[models]]\nsource = 'a'", {}, "each model is a table"),
        ("source = 'a'", {}, "belongs in a model's table"),
        ("idle_timeout = 'long'", {}, "idle_timeout"),
        ("", {"source": "a", "more": ["b"], "name": "n"}, "--name"),
        ("", {"adapters": ["a=b"]}, "--adapters is for one model"),
        ("drafter = 'me/draft'", {}, "a drafter suits one model"),
        ("projector = 'me/eyes'", {}, "a projector suits one model"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, given, named):
    with pytest.raises(ConfigError, match=named):
        settings(tmp_path / "s.toml", text, **given)


def test_two_models_cannot_share_a_name(folder):
    entry = Entry(LocalModelConfig(folder / "a.gguf")).fetched()
    with pytest.raises(ConfigError, match="named `a`"):
        Catalog([entry, entry])


def test_the_command_serves_a_chat_model_and_an_encoder(folder, tmp_path):
    write_encoder(encoder := tmp_path / "encoder", "bert")
    table = f"[models.terse]\nsource = '{folder / 'b.gguf'}'\nmax_tokens = 2\naliases = ['gpt-4o']"
    file = put(tmp_path / "models.toml", table.encode())
    flags = [encoder, "--config", file, "-c", 4096, "--cache-dir", tmp_path / "cache"]
    with command(folder / "a.gguf", *flags) as (server, process):
        cards = server.ask("/v1/models")[1]["data"]
        assert [card["id"] for card in cards] == ["a", "encoder", "terse"]
        assert cards[1]["capabilities"] == ["embedding"] and not any(c["loaded"] for c in cards)
        answer = server.ok(CHAT, {"model": "gpt-4o", "messages": HELLO, "ignore_eos": True})
        assert (answer["model"], answer["usage"]["completion_tokens"]) == ("terse", 2)
        assert server.ok("/api/embed", {"model": "encoder", "input": "a"})["embeddings"]
        assert "embeds texts" in server.ask(GENERATE, {**ONE, "model": "encoder"})[1]["error"]
        assert server.ok("/api/show", {"model": "a"})["details"]["family"] == "llama"
        assert [m["name"] for m in server.ask("/api/ps")[1]["models"]] == ["terse", "encoder"]
        assert server.ask(CHAT, {"messages": HELLO})[0] == 400
        assert server.ask(CHAT, {"model": "b", "messages": HELLO, "stream": True})[0] == 404
        assert server.ask("/v1/models/b")[0] == 404 and server.ask("/health")[0] == 200
        process.terminate()
        assert process.wait(30) == 0 and "Traceback" not in process.stderr.read()
