"""Drafters that read the model's hidden states. A wrong one would only be slow, so to see its
guesses a grammar makes the model say what llama.cpp's drafter guessed: all must be accepted."""

import json
from dataclasses import replace

import pytest

import cuca
import mtp_drafters
from cuca.verify.shapes import SHAPES
from tiny_models import accepted, ids, tiny

RECORD = json.loads(mtp_drafters.RECORD.read_text())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp_drafters")
    return {family: mtp_drafters.write(family, folder) for family in mtp_drafters.FAMILIES}


def check_drafts(family, source, drafter, **fields):
    fields |= {"drafter": drafter, "adaptive_drafts": False}
    with cuca.load(source, context_length=512, threads=1, **fields) as model:
        for case in RECORD[family]:
            tokens, draft = [1, *model.tokenizer.encode(case["text"])], case["draft"]
            assert accepted(model, tokens, draft) == len(draft)
        assert accepted(model, tokens, [draft[0] ^ 1, *draft[1:]]) < len(draft)


@pytest.mark.parametrize("batch_tokens", [None, 24])
@pytest.mark.parametrize("family", mtp_drafters.FAMILIES)
def test_drafts_are_those_of_llama_cpp(files, family, batch_tokens):
    check_drafts(family, *files[family], batch_tokens=batch_tokens)


@pytest.mark.parametrize("family", ["qwen35", "gemma4"])
def gpu_drafter_matches_cpu_drafter(gpu_device, files, family):
    check_drafts(family, *files[family], device=gpu_device, batch_tokens=32, max_sequences=1)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("family", ["qwen35", "gemma4"])
def test_the_output_is_unchanged(files, family, kv_type):
    (source, drafter), replies = files[family], []
    prompts = [ids(length, seed=length % 2) for length in (1, 30, 64, 65, 140, 141)]
    for fields in ({}, {"drafter": drafter}, {"drafter": drafter, "adaptive_drafts": False}):
        with cuca.load(source, threads=1, kv_type=kv_type, **fields) as model:
            options = {"max_tokens": 70, "temperature": 4.0, "seed": 1, "ignore_eos": True}
            replies.append([model.complete(prompt, **options).tokens for prompt in prompts])
            assert (model.stats().drafted > 0) == bool(fields)
    assert replies[0] == replies[1] == replies[2]


@pytest.mark.parametrize("family", ["qwen35", "gemma4", "a draft model"])
def test_the_plan_counts_the_drafter(files, family):
    source, drafter = files.get(family, (tiny(), tiny(seed=1)))
    config = cuca.LocalModelConfig(source, context_length=512, kv_tokens=512)
    (alone,), (both,) = (cuca.plan(replace(config, drafter=d)).parts for d in (None, drafter))
    assert both.weights_bytes > alone.weights_bytes and both.kv_bytes > alone.kv_bytes
    with cuca.load(replace(config, drafter=drafter)) as model:
        assert model.placement.parts == (both,)


def test_a_drafter_that_does_not_belong_raises(files, tmp_path):
    for source, name in ((tiny("qwen35"), "mtp"), (tiny("llama"), "in-trunk")):
        with pytest.raises(cuca.ConfigError, match="MTP block"):
            cuca.load(source, drafter=name)
    model, assistant = files["gemma4"]
    with pytest.raises(cuca.ConfigError, match="not for `llama`"):
        cuca.load(tiny("llama"), drafter=assistant)
    with pytest.raises(cuca.ModelFileError, match="cannot run alone"):
        cuca.load(assistant)
    for change in ({"width": 512}, {"head": 64}):
        other = mtp_drafters.assistant(replace(SHAPES["tiny-gemma4"], **change), tmp_path / "other")
        with pytest.raises(cuca.ModelFileError, match="for another model"):
            cuca.load(model, drafter=str(other))


@pytest.mark.parametrize("has_block", [True, False])
def test_auto_drafts_with_what_the_file_has_and_a_reply_counts_its_own(files, has_block):
    source = files["qwen35"][0] if has_block else tiny("llama")
    fields = {"threads": 1, "context_length": 256}
    named = cuca.plan(source, drafter="mtp" if has_block else "lookup", **fields)
    assert cuca.plan(source, drafter="auto", **fields) == named
    with cuca.load(source, drafter="auto", **fields) as model:
        options = {"max_tokens": 40, "temperature": 0, "ignore_eos": True, "logit_bias": {7: 100}}
        usage, stats = model.complete([7] * 20, **options).usage, model.stats()
    assert (usage.drafted_tokens, usage.accepted_tokens) == (stats.drafted, stats.accepted)
    assert usage.drafted_tokens > 0
