"""Callers of one model: whose prefixes they may reuse, and whose turn it is."""

import itertools

import pytest

import cuca
from cuca.chat.interrupt import Interrupted, interruptible
from tiny_models import KINDS, custom, eventually, ids, load

BRIEF = {"max_tokens": 2, "seed": 1, "ignore_eos": True, "logprobs": 1}


@pytest.mark.parametrize("family", KINDS)
def test_a_prefix_is_reused_only_within_its_scope(family):
    with load(family) as model:

        def cached(length, **options):
            return model.complete(ids(length), **BRIEF, **options).usage.cached_tokens

        assert [cached(100, cache=False), cached(100), cached(100, cache_scope="a")] == [0, 0, 0]
        assert [cached(101, cache_scope="b"), cached(101, cache=False)] == [0, 0]
        assert [cached(101, cache_scope="a"), cached(101)] == [100, 100]


@pytest.mark.parametrize(
    "options",
    [
        {"cache": "no"},
        {"cache_scope": 1},
        {"cache_scope": "x" * 2000},
        {"client": ()},
        {"client": tuple("abcde")},
        {"client": ("a", 1)},
    ],
)
def test_a_bad_scope_or_client_is_named(options):
    with load() as model, pytest.raises(cuca.ConfigError, match=next(iter(options))):
        model.complete([1], **options)


@pytest.mark.parametrize("other", ["b", ("a", "2")])
def test_a_flood_takes_neither_every_sequence_nor_the_whole_queue(other):
    endless = {"ignore_eos": True, "client": ("a", "1")}
    with load(max_sequences=2, max_queue=1, context_length=1 << 16) as model:
        flood = [model._run([1], endless, chat=False) for _ in range(4)]
        for request in flood[:3]:
            list(request.start())
        with pytest.raises(cuca.BusyError):
            list(flood[3].start())
        assert len(model.complete([2], **BRIEF, client=other).tokens) == 2
        assert not any(request.ticket.has_news() for request in flood[:3])


def test_a_job_of_many_leaves_room_for_a_single_request():
    with load(max_sequences=2, context_length=1 << 16) as model:
        job = model._many(itertools.repeat("Hi"), {"ignore_eos": True}, awaited=False)
        steps, made = job.next(), None
        while callable(wanted := steps.send(made)):
            made = wanted()
        eventually(lambda: model.stats().active == 2)
        assert len(model.chat("Hi", **BRIEF).tokens) == 2
        assert not any(ticket.has_news() for ticket in wanted)


# As Qwen 3.5's does, it shows the assistant's thinking only since the user last spoke.
FORGETFUL = """{% set ns = namespace(asked=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and loop.index0 > ns.asked %}(thought){% endif %}
{{- m.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
"""


@pytest.mark.parametrize("first_round", [0, 9], ids=["followed", "joined_late"])
@pytest.mark.parametrize("family", KINDS)
def test_the_opening_outlasts_a_tool_loop_that_the_template_rewrites(tmp_path, family, first_round):
    path = custom(tmp_path / "m.gguf", {}, family)
    history = [{"role": "user", "content": "Be brief. " * 30}]
    with cuca.load(path, chat_template=FORGETFUL, threads=1, max_sequences=1) as model:
        opening = len(model.chat_tokens(history))
        for number in range(10):
            history += [{"role": "assistant", "content": "Hm"}, {"role": "tool", "content": "ok"}]
            if number >= first_round:
                model.chat(history, **BRIEF)
        history += [{"role": "assistant", "content": "Done"}, {"role": "user", "content": "More"}]
        warm, cold = (model.chat(history, **BRIEF, cache=cache) for cache in (True, False))
    assert warm.usage.cached_tokens >= opening
    assert warm.logprobs == cold.logprobs


@pytest.mark.parametrize("tried", [False, True])
def test_compiling_a_grammar_stops_at_a_checkpoint(tried, monkeypatch):
    def leave():
        raise Interrupted

    monkeypatch.setattr("cuca._engine.grammars._SHORT", 1 << 30)
    chain = "".join(f'r{number}: r{number + 1} "a"?\n' for number in range(11_000))
    with load() as model:
        grammars, ends = model._core._grammars, model.tokenizer.end_ids
        with pytest.raises(Interrupted), interruptible(leave):
            grammars.compile(f'start: r0\n{chain}r11000: "b"', ends, custom=tried)
        assert model.complete([1], regex="ab").text == "ab"


def test_an_object_with_the_most_optional_keys_compiles():
    schema = {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(1024)}}
    with load() as model:
        assert model.complete([1], schema=schema, max_tokens=1).text.startswith("{")


def test_a_grammar_that_is_too_costly_to_compile_is_refused():
    quadratic = f"start: <s> /{'(a?)' * 60_000}/"
    with load() as model, pytest.raises(cuca.ConfigError, match="limit of 3 s or 256 MiB"):
        model.complete([1], max_tokens=1, grammar=quadratic)
