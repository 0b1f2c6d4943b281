"""Fill in the middle, in the library and on the server."""

import numpy as np
import pytest

import chat_families
import cuca
from cuca._engine.describe import describe
from cuca.batch.context import may_be_limited
from serving import COMPLETIONS, INFILL, serving
from tiny_models import custom, load

NAMES = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
PREFIX, SUFFIX, MIDDLE, REPOSITORY, FILE = range(1, 6)  # they take the places of unused bytes
BOS, GAP = 257, {"input_prefix": "a", "input_suffix": "b"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    keys = chat_families.vocabulary_keys()
    keys["tokenizer.ggml.tokens"][1:6], keys["tokenizer.ggml.token_type"][1:6] = NAMES, [3] * 5
    return custom(tmp_path_factory.mktemp("infill") / "coder.gguf", keys)


@pytest.fixture(scope="module")
def server(path):
    with serving(path) as running:
        yield running


def assert_prompt(model, tokens, prefix, **options):
    reply = model.complete(prefix, max_tokens=1, logprobs=0, **options)
    assert reply.usage.prompt_tokens == len(tokens)
    np.testing.assert_allclose(
        [*reply.logprobs[0].values()], model.score(tokens, reply.tokens), 1e-4
    )


def test_the_prompt_is_built_from_the_vocabularys_tokens(path):
    with cuca.load(path, threads=1) as model:
        assert model.capabilities.infill and "insert" in describe(model.config).capabilities
        assert_prompt(model, [BOS, PREFIX, *b"a", SUFFIX, *b"b", MIDDLE], "a", suffix="b")
        assert_prompt(model, [BOS, PREFIX, 70, SUFFIX, MIDDLE], [70], suffix="")
        name = NAMES[2]  # code that mentions a marker
        tokens = [BOS, PREFIX, *name.encode(), SUFFIX, *name.encode(), MIDDLE]
        assert_prompt(model, tokens, name, suffix=name)
        tokens = [BOS, REPOSITORY, *b"project\n", FILE, *b"x.py\ny", FILE, *b"current\n"]
        assert_prompt(model, [*tokens, PREFIX, SUFFIX, MIDDLE], "", suffix="", files={"x.py": "y"})
        reply = model.complete("a", suffix="b", logit_bias={PREFIX: 100})
        assert (reply.text, reply.finish_reason) == ("", "stop")
        with pytest.raises(cuca.ConfigError, match="not of chat"):
            model.chat("a", suffix="b")
        with pytest.raises(cuca.ConfigError, match="need a `suffix`"):
            model.complete("a", files={"x": "y"})


def test_a_file_may_name_the_tokens_by_id(tmp_path):
    roles = {"prefix": 1, "fim_suf": 2, "middle": 3, "fim_sep": 10**6}
    keys = {f"tokenizer.ggml.{role}_token_id": token for role, token in roles.items()}
    with cuca.load(custom(tmp_path / "old.gguf", keys), threads=1) as model:
        tokens = [BOS, *b"x\ny\n\n", 1, *b"a", 2, *b"b", 3]
        assert_prompt(model, tokens, "a", suffix="b", files=[("x", "y")])


def test_a_model_without_the_tokens_refuses():
    with load() as model, pytest.raises(cuca.ConfigError, match="cannot fill in"):
        assert not model.capabilities.infill
        model.complete("a", suffix="b")


def test_both_routes_answer_as_the_library(server):
    options = {"seed": 1, "logit_bias": dict.fromkeys(map(str, b"xyz"), 100), "top_k": 3}
    wanted = server.run(server.model.complete("ac", suffix="b", max_tokens=9, **options))
    body = {"prompt": "ac", "suffix": "b", "max_tokens": 9, **options}
    assert server.ok(COMPLETIONS, body)["choices"][0]["text"] == wanted.text
    body = {**GAP, "prompt": "c", "n_predict": 9, **options}
    whole, chunks = server.ok(INFILL, body), server.ok(INFILL, body | {"stream": True})
    assert whole["content"] == "".join(chunk["content"] for chunk in chunks) == wanted.text
    assert [chunk["stop"] for chunk in chunks] == [False] * 9 + [True]
    assert (whole["stop_type"], whole["tokens_predicted"]) == ("limit", 9)
    result = {"error": None, "response": {"body": whole}}  # as a batch job keeps it
    assert [may_be_limited(result, ceiling) for ceiling in (9, 10)] == [False, True]
    assert server.post(COMPLETIONS, {"prompt": "a", "suffix": "b", "echo": True}).status == 400


def test_an_editors_request(server):
    files = [{"filename": "x.py", "text": "import os\n" * 5, "time": 1}]
    body = {**GAP, "input_extra": files, "top_k": 40, "samplers": ["top_k", "top_p", "infill"]}
    body |= {"cache_prompt": True, "t_max_prompt_ms": 500, "t_max_predict_ms": 60_000}
    body |= {"response_fields": ["content", "timings/predicted_n", "tokens_cached"]}
    status, warmed, ignored = server.post(INFILL, body | {"n_predict": 0})
    assert (status, warmed["content"], warmed["timings/predicted_n"]) == (200, "", 0)
    assert ignored == ["input_extra.time", "samplers.infill", "t_max_prompt_ms"]

    body |= {"regex": "a\n  b\n\n   c\n d\ne"}
    answer = server.ok(INFILL, body | {"n_indent": 2})
    assert answer["content"] == "a\n  b\n\n   c\n " and answer["tokens_cached"] > 50
    assert server.ok(INFILL, body | {"t_max_predict_ms": 1e-6})["content"] == "a\n"


def test_ollamas_generate_takes_a_suffix(server):
    body = {"prompt": "a", "suffix": "b", "stream": False, "options": {"num_predict": 1}}
    tokens = [BOS, PREFIX, *b"a", SUFFIX, *b"b", MIDDLE]
    assert server.ok("/api/generate", body)["prompt_eval_count"] == len(tokens)
