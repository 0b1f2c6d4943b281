"""One caller's view of a model: options, streams, replies and bad input."""

import asyncio
import math
import pickle
import re
from collections import Counter

import numpy as np
import pytest
from pydantic import BaseModel

import chat_families
import cuca
from cuca._engine.detokenize import Decoder
from tiny_models import custom, ids, load, script

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
    "{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
)
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def model():
    with load() as model:
        yield model


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    keys = {"tokenizer.chat_template": CHATML, "general.sampling.temp": 0.6}
    path = custom(tmp_path_factory.mktemp("model") / "bytes.gguf", keys)
    with cuca.load(path, threads=1, sampling=cuca.Sampling(top_k=20)) as model:
        yield model


def both(model, prompt, **options):
    """The reply, once it is shown to be the same whole and streamed."""
    whole = model.complete(prompt, **options)
    with model.complete_stream(prompt, **options) as stream:
        chunks = [event.text for event in stream]
    assert all(chunks) and "".join(chunks) == whole.text
    same = ("text", "tokens", "finish_reason", "logprobs")
    assert [getattr(stream.reply, name) for name in same] == [getattr(whole, name) for name in same]
    return whole


def test_greedy_tokens_and_logprobs_follow_the_logits(model):
    prompt = ids(70)
    reply = both(model, prompt, max_tokens=12, logprobs=3, **GREEDY)
    rows = model.logits(prompt + reply.tokens[:-1], last=12)
    assert rows.dtype == np.float32 and rows.argmax(axis=1).tolist() == reply.tokens
    for row, step in zip(rows, reply.logprobs, strict=True):
        assert list(step) == np.argsort(-row)[:3].tolist()
        wanted = row[list(step)] - np.logaddexp.reduce(row)
        np.testing.assert_allclose(list(step.values()), wanted, atol=1e-4)
    assert (reply.finish_reason, reply.usage) == ("length", cuca.Usage(70, 0, 12, 0))
    assert reply.timings.prompt_s > 0 and reply.timings.decode_s > 0
    assert pickle.loads(pickle.dumps(reply)) == reply
    np.testing.assert_array_equal(model.logits(np.array(prompt))[-1], rows[0])


def test_draws_follow_the_softmax_of_what_top_k_keeps(model):
    prompt = ids(5)
    row = model.logits(prompt, last=1)[0].astype(float)
    top = np.argsort(-row)[:4]
    wanted = 600 * np.exp(row[top] / 2 - np.logaddexp.reduce(row[top] / 2))
    options = {"max_tokens": 1, "temperature": 2, "top_k": 4, "top_p": 1}
    counts = Counter(model.complete(prompt, seed=seed, **options).tokens[0] for seed in range(600))
    assert set(counts) == set(top)
    assert sum((counts[t] - n) ** 2 / n for t, n in zip(top, wanted, strict=True)) < 16.3  # p=0.001


def test_penalties_and_biases_apply_as_defined(model):
    prompt = ids(60)
    options = {"repetition_penalty": 1.7, "presence_penalty": -2.0, "frequency_penalty": 0.6}
    banned = model.complete(prompt, max_tokens=1, **GREEDY).tokens[0]
    bias = {banned: -math.inf, 9: 3.0}
    tokens = model.complete(prompt, max_tokens=30, logit_bias=bias, **options, **GREEDY).tokens
    for index, row in enumerate(model.logits(prompt + tokens[:-1], last=30)):
        seen = list(set(prompt + tokens[:index]))
        row[seen] = np.where(row[seen] > 0, row[seen] / 1.7, row[seen] * 1.7)
        for token, count in Counter(tokens[:index]).items():
            row[token] -= 0.6 * count - 2.0
        row[list(bias)] += list(bias.values())
        assert row.argmax() == tokens[index]


def test_only_a_seed_repeats_a_reply(model):
    def tokens(**options):
        return tuple(model.complete([5], max_tokens=24, ignore_eos=True, **options).tokens)

    assert tokens(seed=-1) == tokens(seed=-1) != tokens(seed=2)
    assert tokens() != tokens()
    assert tokens(min_p=1) == tokens(top_p=0) == tokens(top_k=1) == tokens(temperature=0)


def test_sampling_defaults_come_from_the_config_then_the_file(speller):
    sampling = speller.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 20, 0.95)
    assert repr(speller) == "<BlockingModel bytes on cpu>"


def test_a_prompt_has_one_bos(speller):
    assert speller.chat_tokens("Hi").count(speller.tokenizer.bos_id) == 1
    counts = [
        speller.complete(text, max_tokens=0).usage.prompt_tokens for text in ("a", "<s>a", "")
    ]
    assert counts == [2, 2, 1]


def test_a_character_split_over_tokens_streams_whole(speller):
    text = "\ufeffa\0é😀\r\n"
    assert both(speller, text, **script(text.encode())).text == text


def test_any_end_marker_ends_a_reply_unseen(speller):
    end = speller.tokenizer.markers["<|eot_id|>"]
    reply = speller.chat("Hi", logit_bias={end: 1000})
    assert (reply.text, reply.tokens, reply.finish_reason) == ("", [end], "stop")
    reply = speller.chat("Hi", logit_bias={end: 1000}, ignore_eos=True, max_tokens=3)
    assert (reply.text, reply.tokens, reply.finish_reason) == ("", [end] * 3, "length")


@pytest.mark.parametrize(
    ("written", "stop", "text", "count"),
    [
        ("ab?\ncd", "\n", "ab?", 4),
        ("a<EN<END>b", ["zz", "<END>"], "a<EN", 9),
        ("ab<EN", "<END>", "ab<EN", 5),
        ("abcde", ["bcde", "cd"], "ab", 4),
        ("aé😀b", "😀", "aé", 7),
    ],
)
def test_stop_strings_neither_leak_nor_lose_text(speller, written, stop, text, count):
    reply = both(speller, "x", stop=stop, **script(written.encode()))
    assert (reply.text, len(reply.tokens), reply.finish_reason) == (text, count, "stop")


def test_a_stop_string_inside_a_token_keeps_the_text_before_it(model):
    word = next(i for i in range(512) if model.tokenizer.token_bytes(i) == b" w12")
    reply = both(model, [1], stop="2", logit_bias={word: 1000})
    assert (reply.text, reply.tokens) == (" w1", [word])
    assert model.chat("Hi", logit_bias={word: 1000}, max_tokens=2).text == "w12 w12"


@pytest.mark.parametrize("size", [1, 1000])
def test_stop_strings_pass_over_thinking(size):
    tokenizer = chat_families.tokenizer()
    tokens = tokenizer.encode("<think>a. b</think>\n\nYes. No.", special=True)
    prompt = chat_families.prompt(CHATML, thinking=True)
    decoder = Decoder(prompt, ["."], lambda some: tokenizer.decode(some).encode())
    for start in range(0, len(tokens), size):
        decoder.feed(tokens[start : start + size])
    decoder.finish(cut=False)
    assert (decoder.parser.thinking, decoder.text, decoder.stop) == ("a. b", "Yes", ".")
    assert decoder.reasoning_tokens == 6


class Pet(BaseModel):
    tame: bool
    kind: tuple[bool, None]


@pytest.mark.parametrize("thinking", [{}, {"thinking": True, "thinking_budget": 6}])
def test_a_schema_holds_whole_and_streamed_with_and_without_thinking(speller, thinking):
    close = speller.tokenizer.markers["<think>"]
    options = {"schema": Pet, "seed": 1, "show_schema": False, **thinking}
    reply = speller.chat("Hi", logit_bias={close: 1000}, **options)
    with speller.chat_stream("Hi", logit_bias={close: 1000}, **options) as stream:
        answer = "".join(event.text for event in stream if isinstance(event, cuca.Text))
    assert isinstance(reply.parsed, Pet) and answer == reply.text == stream.reply.text
    assert (reply.usage.reasoning_tokens > 0) == bool(thinking)


def test_cut_output_says_so(speller):
    reply = speller.chat("Hi", schema=Pet, max_tokens=4, show_schema=False)
    assert reply.finish_reason == "length"
    with pytest.raises(cuca.OutputError, match="cut") as caught:
        _ = reply.parsed
    assert caught.value.reply is reply


def test_a_regex_holds(model):
    for seed in range(5):
        reply = model.complete([1], regex=r"[0-9]{3}-( w1|x)", seed=seed)
        assert re.fullmatch(r"[0-9]{3}-( w1|x)", reply.text) and reply.finish_reason == "stop"


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ([1, 512], {}, "512"),
        ([1, -3], {}, "-3"),
        ([1, 2**40], {}, str(2**40)),
        ([1.5], {}, "1.5"),
        ([], {}, "empty"),
        (b"ab", {}, "list of token ids"),
        (None, {}, "None"),
        ("a\ud800", {}, "surrogate"),
        ([1], {"max_token": 3}, "did you mean `max_tokens`"),
        ([1], {"max_tokens": -1}, "max_tokens"),
        ([1], {"stop": ""}, "stop"),
        ([1], {"stop": ["\udfff"]}, "surrogate"),
        ([1], {"logprobs": True}, "logprobs"),
        ([1], {"logit_bias": {600: 1}}, "600"),
        ([1], {"adapter": "pirate"}, "pirate"),
        ([1], {"thinking": True}, "thinking"),
        ([1], {"regex": "("}, "cannot be enforced"),
        ([1], {"grammar": "start: missing"}, "missing"),
        ([1], {"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ([1], {"regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_bad_input_is_named(model, prompt, options, named):
    with pytest.raises(cuca.ConfigError, match=re.escape(named)):
        model.complete(prompt, **options)
    assert model.stats().queued == 0


def test_a_prompt_is_never_cut():
    with load(context_length=64) as model:
        with pytest.raises(cuca.ContextLengthError, match=r"65.*64") as caught:
            model.complete(ids(65))
        assert (caught.value.prompt_tokens, caught.value.context_length) == (65, 64)
        for count in (60, 64):
            reply = model.complete(ids(count), max_tokens=1000, ignore_eos=True)
            assert (len(reply.tokens), reply.finish_reason) == (64 - count, "length")
        with pytest.raises(cuca.ConfigError, match="last"):
            model.logits(ids(5), last=6)


def test_a_nan_raises_and_the_model_goes_on(tmp_path):
    def spoil(tensors):
        tensors["token_embd.weight"][7] = np.nan

    with cuca.load(custom(tmp_path / "nan.gguf", {}, change=spoil), threads=1) as model:
        before = model.complete([1, 2, 3, 4, 5], max_tokens=5, **GREEDY).tokens
        for call in (model.complete, model.logits):
            with pytest.raises(cuca.CucaError, match="NaN"):
                call([1, 2, 3, 4, 5, 7, 8])
        assert model.complete([1, 2, 3, 4, 5], max_tokens=5, **GREEDY).tokens == before


def test_awaited_calls_give_what_blocking_ones_do(model):
    options = {"max_tokens": 9, "seed": 3}

    async def main():
        async with await cuca.LocalModel.load(model.config) as awaited:
            assert await cuca.LocalModel.plan(awaited.config) == awaited.placement
            async with awaited.chat_stream("w1 w2", **options) as stream:
                text = "".join([event.text async for event in stream])
            return text, await awaited.chat("w1 w2", **options), await awaited.logits([1, 2])

    text, reply, rows = asyncio.run(main())
    assert text == reply.text == model.chat("w1 w2", **options).text
    assert reply.message == {"role": "assistant", "content": text}
    np.testing.assert_array_equal(rows, model.logits([1, 2]))
