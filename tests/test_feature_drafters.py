"""EAGLE-3 and DFlash, against the float64 reference of `feature_drafters`."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import cuca
import feature_drafters
from cuca import _native
from cuca._lower.spec import Target
from cuca.graph import Bundle
from cuca.models import trace
from cuca.placement.limits import Limits
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES
from cuca.verify.steps import Runner, Span, row_errors
from feature_drafters import CASES, MASK, MODEL
from tiny_models import accepted, ids, tiny

DRAFTS = 5


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return feature_drafters.write_model(tmp_path_factory.mktemp("model") / "model.gguf")


@pytest.fixture
def drafter(name, model_file, tmp_path):
    """Its path, and what gives its reference logits after some tokens."""
    case, path = CASES[name], tmp_path / "drafter.gguf"
    own = feature_drafters.write(case, path)
    return str(path), lambda text: feature_drafters.reference(
        case, model_file[1], own, text, DRAFTS
    )


@pytest.mark.parametrize("name", CASES)
def test_logits_are_the_references(model_file, drafter, name):
    (path, reference), tokens = drafter, ids(70)
    bundle = Bundle(_native.Gguf(model_file[0]), mtp=_native.Gguf(path))
    traced, limits, cpu = trace(bundle), Limits(128, 128, 8, 1, 2, 2, 0), Target("cpu", threads=1)
    graph, source, expected = traced.mtp.graph, traced.mtp.drafter.builder.source, reference(tokens)
    pages = {"pages": [1, 0], "windowed_pages": [1, 0]}
    with Runner(_native, cpu, bundle, traced.graph, limits) as model:
        hidden = model.run([Span(tokens[:-1], **pages)])[-1]
    with Runner(_native, cpu, source, graph, limits) as own:
        if CASES[name].arch == "dflash":
            given, block = list(enumerate(hidden.tolist())), tokens + [MASK] * DRAFTS
            (found,) = own.run([Span(block, 0, DRAFTS, both_ways=True, given=given, **pages)])
        else:
            span, found = Span(tokens[1:], **pages), np.empty_like(expected)
            for number, guess in enumerate(expected.argmax(1).tolist()):
                found[number], hidden = own.run([span], [hidden])
                span = Span([guess], len(tokens) - 1 + number, **pages)
    known = np.isfinite(expected[0])
    assert row_errors(found[:, known], expected[:, known]).max() < 2e-3  # K/V is stored as f16
    assert (found[:, ~known] < -1e29).all()


def clear_draft(reference, length, start=()):
    """A text, and its draft, in which no near tie decides a guess."""
    for seed in itertools.count():
        logits = reference(tokens := [*start, *ids(length, 100 * length + seed)])
        if np.diff(np.sort(logits)[:, -2:]).min() > 0.05:
            return tokens, logits.argmax(1).tolist()


def check_drafts(source, drafter, **fields):
    path, reference = drafter
    fields |= {"drafter": path, "adaptive_drafts": False}
    with cuca.load(source, context_length=512, threads=1, **fields) as model:
        for length in (2, 30, 62, 65, 130):  # the third draft crosses into a new page
            tokens, draft = clear_draft(reference, length)
            assert accepted(model, tokens, draft) == DRAFTS
        assert accepted(model, tokens, [draft[0] ^ 1, *draft[1:]]) < DRAFTS
        # After a wrong guess, the next draft goes on from the token that took its place.
        text, second = clear_draft(reference, 1, [*tokens, *draft[:2]])
        assert text[-1] != draft[2]
        assert accepted(model, tokens, [*text[len(tokens) :], *second]) == 2 + DRAFTS


@pytest.mark.parametrize("batch_tokens", [None, 24])
@pytest.mark.parametrize("name", CASES)
def test_drafts_are_the_references(model_file, drafter, batch_tokens):
    check_drafts(model_file[0], drafter, batch_tokens=batch_tokens)


@pytest.mark.parametrize("name", ["eagle3", "dflash-windowed"])
def test_drafts_on_a_gpu_are_the_references(gpu_device, model_file, drafter):
    check_drafts(model_file[0], drafter, device=gpu_device, batch_tokens=32, max_sequences=1)


@pytest.mark.parametrize("name", ["eagle3", "dflash-windowed"])
@pytest.mark.parametrize("family", ["llama", "qwen35", "gemma3"])
def test_the_output_is_unchanged_and_the_plan_counts_the_drafter(name, family, tmp_path):
    feature_drafters.write(CASES[name], path := tmp_path / "drafter.gguf", SHAPES[f"tiny-{family}"])
    prompts = [ids(length, seed=length % 2) for length in (1, 30, 64, 65, 140, 141)]
    options = {"max_tokens": 70, "temperature": 4.0, "seed": 1, "ignore_eos": True}
    replies, parts = [], []
    for fields in ({}, {"drafter": str(path)}):
        config = cuca.LocalModelConfig(tiny(family), threads=1, context_length=512, **fields)
        with cuca.load(config) as model, ThreadPoolExecutor(3) as callers:
            replies.append([*callers.map(lambda it: model.complete(it, **options).tokens, prompts)])
            assert (model.stats().drafted > 0) == bool(fields)
            assert cuca.plan(config).parts[0].total_bytes == model.placement.parts[0].total_bytes
            parts += model.placement.parts
    assert replies[0] == replies[1]
    assert parts[1].weights_bytes > parts[0].weights_bytes and parts[1].kv_bytes > parts[0].kv_bytes


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_drafter_that_does_not_belong_raises(model_file, drafter, name, tmp_path):
    with pytest.raises(cuca.ModelFileError, match="cannot run alone"):
        cuca.load(drafter[0])
    with pytest.raises(cuca.ConfigError, match="cannot read the layers of `olmo2`"):
        cuca.load(tiny("olmo2"), drafter=drafter[0])
    windowed = replace(MODEL, keys={"attention.sliding_window": 32})
    with pytest.raises(cuca.ConfigError, match="full attention"):
        cuca.load(synthetic.write(windowed, tmp_path / "windowed.gguf"), drafter=drafter[0])
    for change in ({"model": replace(MODEL, width=512)}, {"taps": [1, 2, 4]}):
        feature_drafters.write(CASES[name], other := tmp_path / "other.gguf", **change)
        with pytest.raises(cuca.ModelFileError, match="for another model"):
            cuca.load(model_file[0], drafter=str(other))
    feature_drafters.write(CASES[name], other, replace(MODEL, vocab=4096))
    with pytest.raises(cuca.CucaError, match=r"another (model|vocabulary)"):
        cuca.load(model_file[0], drafter=str(other))
