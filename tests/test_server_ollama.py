"""Ollama's routes, through its own client and on the wire; and /tokenize and /detokenize."""

import json
import math

import pytest

from cuca import ConfigError
from cuca.protocols.ollama.base import seconds
from cuca.protocols.ollama.replies import ChatMessage, _history
from serving import HELLO, KEY, ONLY_CITY, serving, write_model

ollama = pytest.importorskip("ollama")

CHAT, GENERATE = "/api/chat", "/api/generate"
GREEDY = {"temperature": 0, "num_predict": 8, "ignore_eos": True}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": ONLY_CITY}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(write_model(tmp_path_factory.mktemp("ollama"))) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with ollama.Client(server.url, headers={"Authorization": f"Bearer {KEY}"}) as made:
        yield made


def test_a_chat_is_the_librarys_whole_or_streamed(server, client):
    own = server.run(server.model.chat(HELLO, temperature=0, max_tokens=8, ignore_eos=True))
    asked = {"messages": HELLO, "options": GREEDY, "think": False, "logprobs": True}
    whole = client.chat("any:latest", **asked)
    *parts, last = client.chat("any:latest", **asked, stream=True)
    assert whole.message.content == "".join(p.message.content for p in [*parts, last]) == own.text
    assert parts and not any(part.done for part in parts)
    assert [each for part in (*parts, last) for each in part.logprobs or ()] and whole.logprobs
    for end in (whole, last):
        assert (end.model, end.done, end.done_reason) == ("any:latest", True, "length")
        assert (end.prompt_eval_count, end.eval_count) == (own.usage.prompt_tokens, 8)
        assert end.total_duration > end.prompt_eval_duration + end.eval_duration > 2


def test_a_penalty_has_ollamas_window(server, client):
    prompt, own = "".join(map(chr, range(33, 127))) + "a" * 64, {}
    for window in (64, -1):
        options = {"temperature": 0, "max_tokens": 40, "ignore_eos": True, "repeat_last_n": window}
        own[window] = server.run(
            server.model.complete(prompt, repetition_penalty=9, **options)
        ).text
    options = GREEDY | {"num_predict": 40, "repeat_penalty": 9}
    assert client.generate("m", prompt, raw=True, options=options).response == own[64] != own[-1]


def test_it_streams_lines_unasked_and_thinks_unasked(server):
    lines = server.ok(CHAT, {"messages": HELLO, "options": {"num_predict": 6, "seed": 1}})
    assert any(line["message"].get("thinking") for line in lines) and lines[-1]["done"]


def test_a_format_is_enforced_but_not_shown(client):
    plain = client.chat("m", HELLO, think=False, options=GREEDY)
    typed = client.chat("m", HELLO, think=False, format=ONLY_CITY)
    assert json.loads(typed.message.content) == {"city": "Oslo"} and typed.done_reason == "stop"
    assert typed.prompt_eval_count == plain.prompt_eval_count
    begun = client.generate("m", "a", raw=True, format="json", options={"num_predict": 3})
    assert begun.response.lstrip().startswith("{")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_comes_whole_and_can_be_answered(server, client, stream, monkeypatch):
    from cuca.protocols.tools import Tools

    options = Tools.options  # Ollama has no `tool_choice`, and this model never calls by itself
    monkeypatch.setattr(Tools, "options", lambda self, *_: options(self, "required", False))
    answer = client.chat("m", HELLO, tools=[WEATHER], think=False, stream=stream)
    (message,) = [p.message for p in (answer if stream else [answer]) if p.message.tool_calls]
    (call,) = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Oslo"})
    result = {"role": "tool", "tool_name": "weather", "content": "Rain"}
    assert client.chat("m", [*HELLO, message, result], tools=[WEATHER], think=False).done


def test_results_find_their_calls_by_name_and_images_become_parts():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "fgf"]
    given = [{"role": "Assistant", "tool_calls": calls}]
    given += [{"role": "tool", "tool_name": name} for name in "gff"]
    given += [{"role": "user", "content": "What?", "images": ["AAAA"]}]
    asking, *results, question = _history([ChatMessage.model_validate(each) for each in given])
    ids = [call["id"] for call in asking["tool_calls"]]
    assert [result["tool_call_id"] for result in results] == [ids[1], ids[0], ids[2]]
    assert [part["type"] for part in question["content"]] == ["image_url", "text"]


def test_a_last_message_of_the_assistants_is_continued(server, client):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    count = client.chat("m", messages, options=GREEDY).prompt_eval_count
    assert count == len(server.model.chat_tokens(messages, continue_final_message=True))
    count = client.chat("m", messages, tools=[WEATHER], options=GREEDY).prompt_eval_count
    assert count == len(server.model.chat_tokens(messages, tools=[WEATHER], thinking=True))


def test_what_clients_leave_blank_is_unset(server):
    tool = {"type": "", "function": {"name": "now", "parameters": {"type": "", "properties": None}}}
    body = {"messages": HELLO, "stream": False, "options": GREEDY | {"stop": [""]}}
    plain, armed = server.ok(CHAT, body), server.ok(CHAT, body | {"tools": [tool]})
    assert armed["prompt_eval_count"] > plain["prompt_eval_count"]


def test_generate_goes_on_from_its_context(server, client):
    asked, model = {"options": GREEDY, "think": False}, server.model
    first = client.generate("m", "Hello", system="Be brief.", **asked)
    prompt = model.chat_tokens([{"role": "system", "content": "Be brief."}, *HELLO])
    assert first.context[:-8] == prompt
    second = client.generate("m", "Hello", context=first.context, **asked)
    tokens = first.context + model.chat_tokens(HELLO)[len(model.tokenizer.with_bos([])) :]
    own = server.run(model.complete(tokens, temperature=0, max_tokens=8, ignore_eos=True))
    assert second.context == tokens + own.tokens
    raw = client.generate("m", "Hello", raw=True, options=GREEDY)
    own = server.run(model.complete("Hello", temperature=0, max_tokens=8, ignore_eos=True))
    assert (raw.response, raw.context) == (own.text, None)
    assert client.generate("m").done_reason == client.chat("m").done_reason == "load"


def test_embeddings_are_the_librarys(server, client):
    own = server.run(server.model.embed(["a", "b"]))
    assert client.embed("m", ["a", "b"]).embeddings == own.tolist()
    assert len(client.embed("m", "a", dimensions=3).embeddings[0]) == 3
    assert client.embed("m").embeddings == []
    plain = server.run(server.model.embed("a", normalize=False))
    assert client.embeddings("m", "a").embedding == plain.tolist()
    assert client.embed("m", "a " * 2000).prompt_eval_count == server.model.context_length
    with pytest.raises(ollama.ResponseError, match="context length"):
        client.embed("m", "a " * 2000, truncate=False)


def test_the_model_is_listed_and_shown(server, client):
    (listed,), (loaded,), shown = client.list().models, client.ps().models, client.show("tiny")
    assert listed.model == loaded.model == "tiny" and len(listed.digest) == 64
    assert (listed.details.family, listed.details.quantization_level) == ("llama", "F32")
    assert (loaded.context_length, loaded.size_vram) == (512, 0) and loaded.size > listed.size
    assert shown.capabilities == ["completion", "tools", "thinking", "embedding"]
    assert shown.modelinfo["llama.context_length"] == 65536 and "<think>" in shown.template
    assert server.ask("/api/show", {"model": "", "name": "tiny", "system": ""})[0] == 200
    assert server.ask("/api/version")[1]["version"].count(".") == 2


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        (CHAT, b"{", "JSON"),
        (CHAT, {"messages": HELLO, "options": {"temprature": 1}}, "options.temperature"),
        (CHAT, {"messages": HELLO, "options": {"tfs_z": 2}}, "options.tfs_z"),
        (CHAT, {"messages": HELLO, "format": "yaml"}, "format"),
        (CHAT, {"messages": HELLO, "think": "hard"}, "hard"),
        (CHAT, {"messages": HELLO, "keep_alive": "soon"}, "keep_alive"),
        (CHAT, {"messages": [{"role": "user", "content": "a " * 2000}]}, "context length"),
        (CHAT, {"messages": [{"role": "user", "images": ["/etc/passwd"]}]}, "image"),
        (GENERATE, {"prompt": "a", "template": "{{ .Prompt }}"}, "template"),
        (GENERATE, {"prompt": "a", "raw": True, "system": "b"}, "system"),
        (GENERATE, {"prompt": "a", "context": [-1]}, "token id"),
        (GENERATE, {"prompt": "a", "suffix": "b"}, "suffix"),
    ],
)
def test_a_bad_request_gets_ollamas_kind_of_error(server, route, body, named):
    status, answer = server.ask(route, body)
    assert status == 400 and list(answer) == ["error"] and named in answer["error"]


def test_what_has_no_effect_is_named(server):
    options = {"num_predict": 1, "num_gpu": 9, "num_ctx": 4096, "use_mmap": True}
    answer = server.post(CHAT, {"messages": HELLO, "options": options, "keep_alive": "1m"})
    assert answer.ignored == [
        "keep_alive",
        "options.num_ctx",
        "options.num_gpu",
        "options.use_mmap",
    ]


def test_the_key_and_the_origin_are_checked_and_nothing_is_pulled(server):
    routes = [(f"/api/{name}", None) for name in ("tags", "ps", "version")]
    routes += [(f"/api/{name}", {}) for name in ("chat", "generate", "embed", "show", "pull")]
    for route, body in [*routes, ("/tokenize", {}), ("/detokenize", {})]:
        assert server.ask(route, body, Authorization=None)[0] == 401
        assert server.ask(route, body, Origin="https://elsewhere.example")[0] == 403
    status, answer = server.ask("/api/pull", {"model": "llama3.2"})
    assert status == 403 and "cuca pull" in answer["error"]


def test_prefixes_are_shared_as_on_the_other_routes(server):
    def cached(**fields):
        body = {"prompt": "A secret. " * 20, "stream": False, "options": {"num_predict": 1}}
        return server.ok(GENERATE, body | fields)["prompt_eval_cached_count"]

    assert cached(user="a") == 0 < cached(user="a")
    assert cached(user="b") == cached(user="a", cache_salt="s") == 0
    assert cached(user="a", cache_prompt=False) == 0


def test_durations():
    texts = {
        "1h30m": 5400,
        "1.5s": 1.5,
        "300ms": 0.3,
        "0": 0,
        20: 20,
        -1: math.inf,
        "-1m": math.inf,
    }
    assert {text: seconds("it", text) for text in texts} == texts
    for wrong in ("", "m", "5 minutes", True, [1]):
        with pytest.raises(ConfigError):
            seconds("it", wrong)


def test_tokenize_and_detokenize(server):
    tokenizer, text = server.model.tokenizer, "Hi é<s>"
    tokens = server.ok("/tokenize", {"content": text})["tokens"]
    assert tokens == tokenizer.encode(text, special=True)
    asked = {"content": text, "add_special": True, "parse_special": False}
    assert server.ok("/tokenize", asked)["tokens"] == tokenizer.with_bos(tokenizer.encode(text))
    assert server.ok("/detokenize", {"tokens": tokens}) == {"content": tokenizer.decode(tokens)}
    pieces = server.ok("/tokenize", {"content": "é", "with_pieces": True})["tokens"]
    assert [each["piece"] for each in pieces[-2:]] == [[0xC3], [0xA9]]
    assert server.ask("/detokenize", {"tokens": [10**6]})[0] == 400
    assert "limit" in server.ask("/tokenize", {"content": "é " * 600_000})[1]["error"]["message"]
