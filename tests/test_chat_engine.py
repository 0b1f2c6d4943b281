"""Each family's grammar and parser around the real engine, whose random weights say anything."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import gguf
import pydantic
import pytest

import cuca
from chat_families import THINKERS, WITH_TOOLS, source, tokenizer, vocabulary_keys
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES
from gguf_files import write_gguf


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A synthetic model whose vocabulary has every family's markers."""
    folder = tmp_path_factory.mktemp("families")
    small = {"width": 64, "ffn": 64, "heads": 2, "kv_heads": 1, "head": 32, "layers": 1}
    shape = replace(SHAPES["tiny-llama"], **small, vocab=len(tokenizer()), context=4096, type="F32")
    plain = gguf.GGUFReader(synthetic.write(shape, folder / "plain.gguf"))
    keys = {name: f.contents() for name, f in plain.fields.items() if name.startswith("llama.")}
    tensors = {tensor.name: tensor.data for tensor in plain.tensors}
    return write_gguf(folder / "marked.gguf", {**keys, **vocabulary_keys()}, tensors)


def load(path, family):
    return cuca.load(path, chat_template=source(family), threads=1)


def weather(city: Literal["Oslo", "Lima"], warm: bool):
    """Looks outside."""


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_tool_loop(path, family):
    thinks = {"thinking": True, "thinking_budget": 5} if family in THINKERS else {}
    with load(path, family) as model:
        history = [{"role": "user", "content": "Go"}]
        for seed in (1, 2):
            reply = model.chat(history, tools=[weather], tool_choice=weather, seed=seed, **thinks)
            (call,) = reply.tool_calls
            assert (reply.finish_reason, reply.text) == ("tool_calls", "")
            pydantic.validate_call(weather)(**call.arguments)
            history += [reply.message, call.result("snow")]
        reply = model.chat(history, tools=[weather], tool_choice="none", schema=Place, **thinks)
        assert isinstance(reply.parsed, Place)


@pytest.mark.parametrize(
    ("family", "opener"),
    [("qwen3", "<tool_call>"), ("gemma4", "<|tool_call>"), ("mistral", "[TOOL_CALLS]")],
)
def test_a_model_eager_to_call_is_held_to_one_call_or_none(path, family, opener):
    with load(path, family) as model:
        options = {"tools": [weather], "logit_bias": {model.tokenizer.markers[opener]: 50}}
        assert len(model.chat("Go", parallel_tool_calls=False, **options).tool_calls) == 1
        reply = model.chat("Go", tool_choice="none", max_tokens=5, **options)
        assert model.tokenizer.markers[opener] not in reply.tokens


@pytest.mark.parametrize("family", THINKERS)
@pytest.mark.parametrize("thinking", [True, None])
def test_a_schema_holds_with_thinking_on_and_off_streamed_and_whole(path, family, thinking):
    with load(path, family) as model:
        thinks = thinking or not model.capabilities.can_disable_thinking
        options = {"schema": Place, "thinking": thinking, "seed": 3}
        markers = model.tokenizer.markers
        # The model is made to begin a thought where it may, and to fill it with one letter.
        bias = {markers[name]: 20 for name in ("<think>", "<|channel>") if thinks}
        options["logit_bias"] = {**bias, ord("a"): 40}
        if thinks:
            options["thinking_budget"] = 7
        whole = model.chat("Where?", **options)
        with model.chat_stream("Where?", **options) as stream:
            events = list(stream)
    assert whole.parsed == stream.reply.parsed and isinstance(whole.parsed, Place)
    assert whole.thinking == ("a" * 7 if thinks else "")
    for kind, text in [(cuca.Text, whole.text), (cuca.Thinking, whole.thinking)]:
        assert "".join(event.text for event in events if isinstance(event, kind)) == text


@pytest.mark.parametrize(
    "options",
    [
        {"schema": {"type": "array", "uniqueItems": True}},
        {"schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"schema": {"not": {"type": "string"}}},
        {"regex": "(?=a)"},
        {"grammar": "start: missing"},
    ],
)
def test_what_cannot_be_enforced_raises(path, options):
    with load(path, "qwen3") as model, pytest.raises(cuca.ConfigError):
        model.chat("Go", **options)


def test_cut_and_malformed_output(path):
    with load(path, "qwen3") as model:
        cut = model.chat("Go", schema=Place, max_tokens=3)
        assert cut.finish_reason == "length"
        with pytest.raises(cuca.OutputError, match="cut"):
            _ = cut.parsed
        bias = {model.tokenizer.markers["<tool_call>"]: -100}
        with pytest.raises(cuca.OutputError, match="malformed") as raised:
            model.chat("Go", tools=[weather], regex="<tool_call>oops", logit_bias=bias)
        assert raised.value.reply.text == "<tool_call>oops"


@pytest.mark.parametrize(
    "value", [{"pattern": "("}, {"type": "integer", "minimum": 2, "maximum": 1}]
)
def test_a_tool_that_is_not_strict_gets_a_looser_grammar_where_its_own_fails(path, value):
    tool = {"name": "f", "parameters": {"properties": {"v": value}, "required": ["v"]}}
    with load(path, "qwen3") as model:
        assert '"v"' in model.chat("Go", tools=[tool], tool_choice="f", max_tokens=33).text
        with pytest.raises(cuca.ConfigError, match="cannot be enforced"):
            model.chat("Go", tools=[{**tool, "strict": True}], tool_choice="f")


def test_stop_strings_and_their_tokens_whole_and_streamed(path):
    options = {"regex": "aébcd", "stop": ["bc"], "logprobs": 0}
    with load(path, "qwen3") as model:
        whole = model.chat("Go", **options)
        with model.chat_stream("Go", **options) as stream:
            list(stream)
        with pytest.raises(cuca.ConfigError, match="256 stop strings"):
            model.chat("Go", stop=["a"] * 257)
    assert (whole.text, whole.stop) == (stream.reply.text, stream.reply.stop) == ("aé", "bc")
    for tokens in (whole.text_tokens, stream.text_tokens()):
        assert [(t.offset, t.bytes) for t in tokens] == [(0, b"a"), (1, b"\xc3"), (1, b"\xa9")]
        assert all(token.id in token.logprobs for token in tokens)


def test_formats_that_any_string_has_are_no_obstacle(path):
    class Upload(pydantic.BaseModel):
        where: Path
        data: bytes
        format: pydantic.SecretStr

    with load(path, "qwen3") as model:
        assert model.chat("Go", schema=Upload, max_tokens=8).text == '{"where"'


def test_a_long_chain_of_references_does_not_overflow_the_stack(path):
    links = 10_000
    definitions = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(links)}
    schema = {"$ref": "#/$defs/d0", "$defs": {**definitions, f"d{links}": {"const": 7}}}
    rules = "".join(f"r{i}:((r{i + 1}))\n" for i in range(links)) + f'r{links}: "7"'
    constraints = [
        {"schema": schema},
        {"grammar": "start: r0\n" + rules},
        {"grammar": "start: R0\n" + rules.upper()},
    ]
    with load(path, "qwen3") as model:
        for options in constraints:
            assert model.complete("Go", **options).text == "7"
        with pytest.raises(cuca.ConfigError, match="limit of 262,144 characters"):
            model.complete("Go", regex="a" * 2**21)
