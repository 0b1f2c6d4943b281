"""Batching, the prefix cache, cancellation and drafting leave every result as it would be alone."""

import asyncio
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import cuca
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES
from tiny_models import KINDS, custom, eventually, ids, load, script, tiny

SEEDED = {"seed": 7, "ignore_eos": True, "logprobs": 1}
ENDLESS = {"ignore_eos": True}


def result(reply):
    return reply.tokens, reply.logprobs


def awaited(test, family="llama", **fields):
    async def main():
        async with await cuca.LocalModel.load(tiny(family), threads=1, **fields) as model:
            return await test(model)

    return asyncio.run(main())


@pytest.mark.parametrize("family", [*KINDS, "lfm3", "qwen3next", "laguna"])
def test_a_seeded_reply_is_the_same_cold_and_cached(family):
    with load(family) as model:
        replies = [model.complete(ids(150), max_tokens=12, **SEEDED) for _ in range(3)]
    assert result(replies[0]) == result(replies[1]) == result(replies[2])
    assert (replies[0].usage.cached_tokens, replies[2].usage.cached_tokens) == (0, 149)


@pytest.mark.parametrize("family", [*KINDS, "gemma4"])
def test_earlier_turns_are_not_read_again(family):
    history, covered = [], 0
    with load(family) as model:
        for turn in range(3):
            history.append({"role": "user", "content": f"w{turn} " * 30})
            reply = model.chat(history, max_tokens=10, **SEEDED)
            with load(family) as cold:
                assert result(cold.chat(history, max_tokens=10, **SEEDED)) == result(reply)
            assert reply.usage.cached_tokens >= covered
            covered = reply.usage.prompt_tokens
            history.append(reply.message)


@pytest.mark.parametrize("family", [*KINDS, "lfm3", "qwen3next", "laguna"])
def test_threads_and_tasks_in_a_small_pool_each_get_their_solo_result(family):
    prompts = [ids(40) + ids(10 * index, index) for index in range(8)]
    options = {"max_tokens": 100, **SEEDED}
    tight = {"context_length": 256, "kv_tokens": 320, "batch_tokens": 48}
    with load(family, max_sequences=1) as model:
        alone = [result(model.complete(prompt, **options)) for prompt in prompts]
    with load(family, **tight) as model, ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda p: result(model.complete(p, **options)), prompts)) == alone
        assert model.stats() == cuca.Stats(0, 0, 0, 320, 0, 0)

    async def tasks(model):
        return await asyncio.gather(*(model.complete(prompt, **options) for prompt in prompts))

    assert list(map(result, awaited(tasks, family, **tight))) == alone


def test_one_model_serves_several_event_loops():
    model = asyncio.run(cuca.LocalModel.load(tiny(), threads=1))

    def ask(_):
        return result(asyncio.run(model.complete([1, 2], max_tokens=20, **SEEDED)))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, range(4))) == [ask(0)] * 4
    asyncio.run(model.close())


def test_cancelling_stops_within_a_long_prompt():
    async def test(model):
        wanted = result(await model.complete(ids(20, 1), max_tokens=5, **SEEDED))
        task = asyncio.ensure_future(model.complete(ids(4000)))
        while not model.stats().kv_tokens_used:
            await asyncio.sleep(0)
        task.cancel()
        assert result(await model.complete(ids(20, 1), max_tokens=5, **SEEDED)) == wanted
        assert model.stats().active == 0
        # What the cancelled request computed stayed in the cache, which shows how far it came.
        assert (await model.complete(ids(2000), max_tokens=1)).usage.cached_tokens < 1900

    awaited(test, batch_tokens=8)


def test_leaving_or_dropping_a_stream_frees_its_place():
    with load() as model:
        with model.complete_stream([1], **ENDLESS) as stream:
            seen = "".join(event.text for event in itertools.islice(stream, 3))
            assert (model.stats().active, stream.reply.finish_reason) == (1, None)
        assert (model.stats().active, stream.reply.finish_reason) == (0, "cancelled")
        assert stream.reply.text.startswith(seen) and list(stream) == []
        next(model.complete_stream([1], **ENDLESS))
        eventually(lambda: model.stats().active == 0)


def test_a_slow_reader_holds_up_only_itself():
    options = {"max_tokens": 600, **SEEDED}
    with load(max_sequences=1) as model, model.complete_stream([1], **options) as slow:
        whole = model.complete([1], **options)
        assert model.stats().active == 1
        assert "".join(event.text for event in slow) == whole.text


def test_requests_past_the_queue_are_refused_and_closing_ends_the_rest():
    async def test(model):
        tasks = [asyncio.ensure_future(model.complete([1], **ENDLESS)) for _ in range(3)]
        while model.stats().active < 2:
            await asyncio.sleep(0)
        assert model.stats().queued == 1
        with pytest.raises(cuca.BusyError, match="max_queue"):
            await model.complete([1])
        await model.close()
        for call in (*tasks, model.complete([1]), model.logits([1])):
            with pytest.raises(cuca.ClosedError):
                await call

    awaited(test, max_sequences=2, max_queue=1)


def test_chat_many_reads_lazily_and_reports_each_failure_in_place():
    read = []

    def conversations():
        for index in itertools.count():
            read.append(index)
            yield [{"role": "nobody", "content": ""}] if index == 2 else f"w{index}"

    with load(max_sequences=2, max_queue=0) as model:
        with model.chat_many(conversations(), max_tokens=4, **SEEDED) as results:
            found = dict(itertools.islice(results, 12))
        assert len(read) <= 12 + 4 and model.stats().active == 0
        assert isinstance(found.pop(2), cuca.ConfigError)
        for index, reply in found.items():
            assert result(reply) == result(model.chat(f"w{index}", max_tokens=4, **SEEDED))


def test_chat_many_takes_an_async_iterable():
    async def conversations():
        for index in range(20):
            yield f"w{index}"

    async def test(model):
        return [index async for index, _ in model.chat_many(conversations(), max_tokens=2)]

    assert sorted(awaited(test, max_sequences=3)) == list(range(20))


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("drafter", ["lookup", "itself", "another"])
def test_drafting_changes_no_token(family, drafter):
    source = {"itself": tiny(family), "another": tiny("qwen35", seed=1)}.get(drafter, drafter)
    few = dict.fromkeys(range(300, 303), 30)  # so that the text repeats
    requests = [
        {"temperature": 0, "logit_bias": few, **SEEDED},
        {"temperature": 0.7, **SEEDED},
        {"regex": "(ab|cd){40}", "seed": 1, "logprobs": 0},
    ]
    fields = {"drafter": source, "draft_tokens": 3, "adaptive_drafts": drafter == "another"}
    with load(family) as plain, load(family, **fields) as drafting:
        for options in requests:
            replies = [
                model.complete(ids(70), max_tokens=60, **options) for model in (plain, drafting)
            ]
            assert result(replies[0]) == result(replies[1])
        stats = drafting.stats()
    assert stats.drafted > stats.accepted >= (drafter != "another")
    assert drafter != "another" or stats.drafted < 180 * 3 / 4  # it switched itself off


def test_a_drafter_needs_the_same_vocabulary(tmp_path):
    with pytest.raises(cuca.ConfigError, match="vocabulary"):
        load(drafter=custom(tmp_path / "other.gguf", {}))


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize(
    "fields", [{}, {"gpu_layers": 2}, {"drafter": "lookup", "adaptive_drafts": False}], ids=str
)
def gpu_matches_cpu_batched_cached_and_drafted(gpu_device, family, fields):
    prompts = [ids(70) + ids(5 * index, index) for index in range(1, 4)]
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 4}
    options["logit_bias"] = {
        300: 1000
    }  # the same path on both devices, and one that lookup guesses

    async def test(model):
        await model.complete(prompts[0][:70], max_tokens=1)
        replies = (model.complete(prompt, **options) for prompt in prompts)
        return await asyncio.gather(*replies, model.score(prompts[0][:70], ids(40, 9)))

    small = {"context_length": 256, "batch_tokens": 32, "max_sequences": 4}
    *found, scores = awaited(test, family, device=gpu_device, **small, **fields)
    *wanted, wanted_scores = awaited(test, family, **small)
    assert np.median(np.abs(scores - wanted_scores)) < 0.1
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.usage.cached_tokens >= 70
        chosen = [[step[300] for step in reply.logprobs] for reply in (ours, theirs)]
        assert np.median(np.abs(np.subtract(*chosen))) < 0.1


@pytest.mark.parametrize("family", ["llama", "qwen35", "lfm2", "nemotron_h"])
def test_a_gpu_moves_a_step_back_behind_a_wrong_guess(gpu_device, family):
    """Each reply copies its prompt but for one token, so the next step is queued on trust."""
    texts = [ids(70, seed) for seed in range(3)]
    prompts = [text + text[:33] for text in texts]
    replies = [[*text[33 : 41 + 4 * n], 3, *text[55:62]] for n, text in enumerate(texts)]

    async def test(model):
        calls = (
            model.complete(prompt, max_tokens=len(reply), logprobs=0, **script(reply))
            for prompt, reply in zip(prompts, replies, strict=True)
        )
        return await asyncio.gather(*calls), await asyncio.gather(
            *map(model.score, prompts, replies)
        )

    small = {"context_length": 256, "batch_tokens": 32, "max_sequences": 4, "device": gpu_device}
    found, scores = awaited(test, family, drafter="lookup", adaptive_drafts=False, **small)
    for reply, tokens, wanted in zip(found, replies, scores, strict=True):
        assert reply.tokens == tokens and reply.usage.accepted_tokens >= 6
        own = [step[token] for step, token in zip(reply.logprobs, tokens, strict=True)]
        assert np.abs(own - wanted).max() < 0.2


def test_guesses_that_stay_on_a_gpu_meet_masks_and_penalties(gpu_device):
    """The model drafts for itself, so only what its drafts know nothing of makes one wrong."""
    options = {"max_tokens": 14, "temperature": 0}
    variants = [{"ignore_eos": True}, {"regex": "( w1[0-9])+"}, {"presence_penalty": 1000.0}]

    async def test(model):
        calls = (model.complete(ids(9, n), **options, **own) for n, own in enumerate(variants))
        return await asyncio.gather(*calls)

    small = {"context_length": 256, "batch_tokens": 32, "max_sequences": 4, "device": gpu_device}
    drafts = {"drafter": str(tiny("llama")), "draft_tokens": 3, "adaptive_drafts": False}
    free, masked, penalised = awaited(test, "llama", **small, **drafts)
    assert free.usage.accepted_tokens >= 7
    assert re.fullmatch("( w1[0-9])*( w?1?)?", masked.text) and masked.usage.drafted_tokens
    assert len(set(penalised.tokens)) == len(penalised.tokens)


@pytest.mark.parametrize("family", [*KINDS, "qwen3moe", "gemma4"])
@pytest.mark.parametrize("drafter", [None, "lookup"])
def test_a_crowd_on_a_gpu_gets_what_it_does_on_the_cpu(gpu_device, family, drafter, tmp_path):
    """Its steps are padded to the captured ones, with and without prompts beside the replies."""
    # With every expert in use, no near tie between two of them can part the devices.
    shape = replace(SHAPES[f"tiny-{family}"], type="Q8_0")
    keys = {**shape.keys, "expert_used_count": shape.experts} if shape.experts else shape.keys
    source = synthetic.write(replace(shape, keys=keys), tmp_path / "model.gguf")
    count = 40 if str(gpu_device).endswith("software") else 200
    options = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "logit_bias": {300: 1000}}

    async def caller(model, first):
        prompts = [ids(3 + (7 * first + turn) % 40, 2 * first + turn) for turn in range(2)]
        return [await model.complete(p, max_tokens=6 + first % 9, **options) for p in prompts]

    async def logprobs(**fields):
        async with await cuca.LocalModel.load(source, threads=1, **fields) as model:
            replies = await asyncio.gather(*(caller(model, first) for first in range(count)))
        return [[step[300] for step in reply.logprobs] for pair in replies for reply in pair]

    fields = {"context_length": 128, "kv_tokens": 64 * count, "max_sequences": count}
    drafts = {"drafter": drafter, "adaptive_drafts": False, "batch_tokens": 3 * count}
    found = asyncio.run(logprobs(device=gpu_device, **fields, **drafts))
    for ours, theirs in zip(found, asyncio.run(logprobs(**fields)), strict=True):
        assert np.median(np.abs(np.subtract(ours, theirs))) < 0.15


class LoopAsOnWindows(asyncio.SelectorEventLoop):
    def add_reader(self, *arguments):
        raise NotImplementedError


def test_calls_outlive_the_cancelling_of_all_other_tasks_on_windows_loop():
    async def cancel_the_others():
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0)

    async def main():
        loop, own = asyncio.get_running_loop(), asyncio.current_task()
        async with await cuca.LocalModel.load(tiny("llama"), threads=1) as model:
            first = await model.complete(ids(40), max_tokens=100, **SEEDED)
            await cancel_the_others()
            later = await model.complete(ids(40), max_tokens=100, **SEEDED)

            def cancel_again():
                for task in asyncio.all_tasks(loop) - {own}:
                    task.cancel()
                loop.call_later(0.001, cancel_again)

            cancel_again()
            meanwhile = await model.complete(ids(40), max_tokens=100, **SEEDED)
            assert result(first) == result(later) == result(meanwhile)

    loop = LoopAsOnWindows()
    try:
        task = loop.create_task(main())
        loop.call_later(60, task.cancel)  # only so that a fault cannot hang the suite
        loop.run_until_complete(task)
        loop.run_until_complete(cancel_the_others())
    finally:
        loop.close()
