"""Log-probabilities of given text: `score`, `echo` on the server, and `cuca perplexity`."""

import json
from itertools import accumulate

import numpy as np
import pytest

import cuca
import lora
from cuca.cli import main
from cuca.cli.perplexity import windows_of
from cuca.verify.shapes import SHAPES
from serving import COMPLETIONS, serving, write_model
from tiny_models import KINDS, ids, load, tiny


def log_softmax(rows):
    rows = rows.astype(float)
    return rows - np.logaddexp.reduce(rows, axis=1, keepdims=True)


def from_logits(model, tokens):
    return log_softmax(model.logits(tokens))[np.arange(len(tokens) - 1), tokens[1:]]


@pytest.fixture(scope="module")
def model():
    with load(context_length=512) as model:
        yield model


@pytest.mark.parametrize("family", KINDS)
def test_scores_are_the_log_softmax_of_the_logits(family):
    prompt, endings = ids(150), [ids(count, seed=count) for count in (1, 3, 70)]
    with load(family, batch_tokens=64) as model:
        scores = model.score(prompt)
        assert scores.dtype == np.float32
        np.testing.assert_allclose(scores, from_logits(model, prompt), atol=1e-3)
        for _ in ("computed", "cached"):
            many = model.score_many((prompt, ending) for ending in endings)
            for ending, found in zip(endings, many, strict=True):
                wanted = from_logits(model, prompt + ending)[-len(ending) :]
                np.testing.assert_allclose(found, wanted, atol=1e-3)


def test_scoring_leaves_its_prompt_in_the_cache_of_its_scope(model):
    def cached(prompt, **options):
        return model.complete(prompt, max_tokens=1, **options).usage.cached_tokens

    model.score(ids(100, 1), [5, 6], cache_scope="a")
    model.score(ids(100, 2), cache=False)
    assert [cached(ids(100, 1)), cached(ids(100, 1), cache_scope="a")] == [0, 99]
    assert cached(ids(100, 2)) == 0


def test_a_text_continuation_gets_no_bos_and_no_space_of_its_own(model):
    tokenizer = model.tokenizer
    prompt = tokenizer.with_bos(tokenizer.encode("a b"))
    ending = tokenizer.encode_continuation("cd")
    assert b"".join(map(tokenizer.token_bytes, ending)) == b"cd"
    assert ending != tokenizer.encode("cd")
    np.testing.assert_array_equal(model.score("a b", "cd"), model.score(prompt, ending))
    np.testing.assert_array_equal(model.score("a b"), model.score(prompt))
    assert [len(model.score(*pair)) for pair in (([5],), ("a", ""), ("a", []))] == [0, 0, 0]
    assert model.score_many([]) == []


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda m: m.score([]), cuca.ConfigError, "empty"),
        (lambda m: m.score([5], [10**6]), cuca.ConfigError, "token id"),
        (lambda m: m.score("a", ["b", "c"]), cuca.ConfigError, "score_many"),
        (lambda m: m.score("a", temperature=0), cuca.ConfigError, "temperature"),
        (lambda m: m.score(ids(500), ids(13)), cuca.ContextLengthError, "513"),
        (lambda m: m.score_many(["ab"]), cuca.ConfigError, r"pairs\[0\]"),
        (lambda m: m.score_many([("a", "b"), (ids(600), "")]), cuca.ContextLengthError, "text 1"),
    ],
)
def test_bad_input_is_named(model, call, error, cause):
    with pytest.raises(error, match=cause):
        call(model)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(write_model(tmp_path_factory.mktemp("server"))) as running:
        yield running


@pytest.mark.parametrize("top", [0, 2])
@pytest.mark.parametrize("prompt", ["é w1 😀", [1, 270, 271, 100]])
def test_echo_lists_the_prompt_and_then_the_reply(server, prompt, top):
    body = {"prompt": prompt, "echo": True, "logprobs": top, "max_tokens": 2, "n": 2}
    body["logit_bias"] = {"280": 100}
    answer = server.ok(COMPLETIONS, body)
    choice = answer["choices"][1]
    odds, scores = choice["logprobs"], server.run(server.model.score(prompt))
    assert len(odds["tokens"]) == answer["usage"]["prompt_tokens"] + 2
    assert odds["token_logprobs"][0] is odds["top_logprobs"][0] is None
    np.testing.assert_allclose(odds["token_logprobs"][1:-2], scores, atol=1e-5)
    assert all(max(top, 1) <= len(row) <= top + 1 for row in odds["top_logprobs"][1:])
    for token, offset in zip(odds["tokens"], odds["text_offset"], strict=True):
        assert "\\x" in token or choice["text"].startswith(token, offset)

    chunks = [chunk["choices"][0] for chunk in server.ok(COMPLETIONS, body | {"stream": True})]
    for name, column in odds.items():
        assert [x for c in chunks if c["index"] == 1 for x in c["logprobs"][name]] == column


def test_echo_lists_an_end_token_since_harnesses_drop_the_last_entry(server):
    body = {"prompt": [[1, 270, 271], [1]], "echo": True, "logprobs": 1}
    for options, more in (({"max_tokens": 0}, 0), ({"logit_bias": {"2": 100}}, 1)):
        choices = server.ok(COMPLETIONS, body | options)["choices"]
        assert [len(c["logprobs"]["token_logprobs"]) for c in choices] == [3 + more, 1 + more]


@pytest.mark.parametrize("stride", [None, 1, 3])
@pytest.mark.parametrize("bos", [False, True])
def test_windows_score_each_token_once(model, monkeypatch, stride, bos):
    monkeypatch.setattr(model.tokenizer, "add_bos", bos)
    text = "The quick brown fox"
    tokens = model.tokenizer.with_bos(model.tokenizer.encode(text))
    windows = list(windows_of(model.tokenizer, text, 6, stride))
    assert [token for window in windows for token in window.scored] == tokens[1:]
    starts = accumulate((len(window.scored) for window in windows), initial=1)
    for window, start in zip(windows, starts, strict=False):
        assert window.context[:bos] == tokens[:bos]
        assert window.context[bos:] == tokens[start - len(window.context) + bos : start]
    assert {len(window.context + window.scored) for window in windows[:-1]} == {6}


def test_perplexity_and_divergence_follow_the_logits(model, tmp_path, capfd):
    def figures(*flags):
        with pytest.raises(SystemExit) as ending:
            main(["perplexity", str(tiny()), str(file), "--json", "-t", "1", "-dev", "cpu", *flags])
        out, err = capfd.readouterr()
        return err if ending.value.code else json.loads(out)

    file, text = tmp_path / "text.txt", "One line.\nAnother <s> line.\n" * 3
    file.write_text(text, "utf-8-sig", newline="\r\n")
    tokens = model.tokenizer.with_bos(model.tokenizer.encode(text))
    plain = figures()
    assert (plain["tokens"], plain["windows"]) == (len(tokens) - 1, 1)
    assert plain["perplexity"] == pytest.approx(np.exp(-from_logits(model, tokens).mean()), 1e-4)

    with cuca.load(tiny(seed=1), threads=1) as other:
        ours, theirs = (log_softmax(each.logits(tokens)[:-1]) for each in (model, other))
    compared = figures("--reference", str(tiny(seed=1)))
    wanted = (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()
    assert compared["kl_divergence"] == pytest.approx(wanted, 1e-4)
    assert compared["perplexity"] == pytest.approx(plain["perplexity"], 1e-4)
    adapter = lora.write(tmp_path / "a.gguf", SHAPES["tiny-llama"])
    adapted = "--adapters", f"a={adapter}", "--adapter", "a"
    compared = figures(*adapted, "--reference", str(tiny()))
    assert compared["kl_divergence"] > 0.001
    assert compared["perplexity"] == pytest.approx(figures(*adapted)["perplexity"], 1e-4)
    assert compared["reference_perplexity"] == pytest.approx(plain["perplexity"], 1e-4)
    assert "different vocabularies" in figures("--reference", str(write_model(tmp_path)))
    assert "--stride" in figures("-c", "16", "--stride", "16")
    file.write_text("")
    assert "empty" in figures()
