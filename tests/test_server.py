"""The server's guards, limits and life cycle, on loopback."""

import asyncio
import contextlib
import json
import re
import socket

import numpy as np
import pytest

import cuca
from cuca.server import events
from cuca.server.access import Access
from serving import CHAT, CITY, HELLO, KEY, MESSAGES, RESPONSES, eventually, serving, write_model

SHORT = {"messages": HELLO, "max_tokens": 2, "temperature": 0}
ENDLESS = {"messages": HELLO, "max_tokens": 10**9, "ignore_eos": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="module")
def server(path):
    options = {"allowed_origins": ["http://app.test"], "allowed_hosts": ["llm.test"]}
    fields = {"context_length": 65536, "max_sequences": 1, "max_queue": 1}
    with serving(path, app_options={**options, "max_body_bytes": 200_000}, **fields) as running:
        yield running


def busy(server):
    stats = server.model.stats()
    return stats.active, stats.queued


CACHE = {"cache_control": {"type": "ephemeral"}}
AGENT_BODIES = {
    CHAT: {
        "model": "gpt-5",
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief.", **CACHE}]},
            *HELLO,
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": CITY}, **CACHE}],
        "max_completion_tokens": 10**12,
        "stream_options": {"include_usage": True},
        "stop": None,
        "store": False,
        "metadata": {"run": "1"},
        "prompt_cache_key": "abc",
        "user": "someone",
        "modalities": ["text"],
    },
    "/v1/responses": {
        "model": "gpt-5-codex",
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"},
        ],
        "tools": [{"type": "function", "name": "f", "strict": False, "parameters": CITY}],
        "parallel_tool_calls": False,
        "reasoning": {"effort": "minimal", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "abc",
    },
    "/v1/messages?beta=true": {
        "model": "claude-sonnet-4-5",
        "max_tokens": 10**6,
        "system": [{"type": "text", "text": "Be brief.", **CACHE}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", **CACHE}]}],
        "tools": [{"name": "f", "description": "F", "input_schema": CITY, **CACHE}],
        "metadata": {"user_id": "someone"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    },
}


@pytest.mark.parametrize("route", AGENT_BODIES)
def test_the_bodies_of_coding_agents_are_accepted(server, route):
    choice = {"type": "none"} if "messages" in route else "none"
    body = {**AGENT_BODIES[route], "stream": True, "regex": "é", "tool_choice": choice}
    status, text = server.ask(route, body)
    assert status == 200, text
    assert r"\u00e9" in text and '"error":{' not in text


IMAGE = {"type": "image", "source": {"type": "url", "url": "http://pictures.test/a.png"}}


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (CHAT, b"{", "not valid JSON"),
        (CHAT, b"\xff\xfe\xfd", "not valid JSON"),
        (CHAT, b"[" * 100_000, "levels of nesting"),
        (CHAT, b"[]", "JSON object"),
        (CHAT, b'{"temperature": NaN}', "NaN"),
        (CHAT, {}, "messages"),
        (CHAT, {**SHORT, "temperature": -1}, "temperature"),
        (CHAT, {**SHORT, "max_tokens": "many"}, "max_tokens"),
        (CHAT, {**SHORT, "stream": "yes"}, "stream"),
        (CHAT, {**SHORT, "mirostat": 2}, "`mirostat` is not supported"),
        (CHAT, {**SHORT, "modalities": ["audio"]}, "modalities"),
        (CHAT, {**SHORT, "chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {**SHORT, "logit_bias": {"99999": 1}}, "99999"),
        (CHAT, {**SHORT, "top_logprobs": 2}, "logprobs"),
        (CHAT, {**SHORT, "n": 10**6}, "`n`"),
        (CHAT, {**SHORT, "regex": "(", "stream": True}, "regex"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ("/v1/completions", {"prompt": [1, 10**6]}, "1000000"),
        ("/v1/completions", {"prompt": []}, "choices"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/responses", {"input": "a", "previous_response_id": "r"}, "previous_response_id"),
        ("/v1/responses", {"input": "a", "tool_choice": {"type": "web_search"}}, "web_search"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, "item_reference"),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": [72, 105]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [[72, 105]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": "a", "dimensions": 9999}, "64 dimensions"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "not a reranker"),
        ("/v1/messages", b"{", "not valid JSON"),
        ("/v1/messages", {"messages": HELLO}, "max_tokens"),
        ("/v1/messages", {**SHORT, "messages": [{"role": "user", "content": [IMAGE]}]}, "image"),
        ("/v1/messages/count_tokens", {"messages": HELLO, "stream": True}, "stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_get_400_in_their_apis_shape(server, route, body, cause):
    status, answer = server.ask(route, body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert cause in answer["error"]["message"]
    assert answer.get("type") == ("error" if "messages" in route else None)


def test_a_schema_cannot_name_a_file_or_a_url(server, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        own = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        for reference in ((tmp_path / "schema.json").as_uri(), own):
            wanted = {"type": "json_schema", "json_schema": {"schema": {"$ref": reference}}}
            assert server.ask(CHAT, {**SHORT, "response_format": wanted})[0] == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert server.ask(CHAT, {**SHORT, "model": str(tmp_path)})[1]["model"] == "tiny"


def test_the_key_guards_all_but_health(server):
    for route, body in [(CHAT, SHORT), ("/v1/models", None), ("/metrics", None)]:
        assert server.ask(route, body, Authorization=None)[0] == 401
        assert server.ask(route, body, Authorization="Bearer é")[0] == 401
        assert server.ask(route, body, Authorization=None, x_api_key=KEY)[0] == 200
    assert server.ask("/health", Authorization=None) == (200, {"status": "ok"})
    assert server.ask("/v1/other")[0] == 404 and server.ask(CHAT)[0] == 405


def test_pages_of_other_sites_are_refused(server):
    for origin in ("http://evil.test", "null", "http://127.0.0.1:1"):
        assert server.ask(CHAT, SHORT, Origin=origin)[0] == 403
    rebound = f"evil.test:{server.port}"
    assert server.ask(CHAT, SHORT, Host=rebound, Origin=f"http://{rebound}")[0] == 403
    assert server.ask("/v1/models", Host=rebound)[0] == 403
    for host in ("localhost:1", "[::1]:1", "LLM.test"):
        assert server.ask(CHAT, SHORT, Host=host)[0] == 200
    with contextlib.closing(server.send(CHAT, SHORT, Origin="http://app.test")) as connection:
        response = connection.getresponse()
        assert response.status == 200
        assert response.headers["access-control-allow-origin"] == "http://app.test"


def test_on_a_network_any_name_serves_only_with_a_key():
    headers = [(b"host", b"box.test"), (b"x-api-key", b"k")]
    scope = {"type": "http", "headers": headers, "server": ("192.0.2.1", 80)}
    Access.of("k", (), ()).check(scope, needs_key=True)
    with pytest.raises(Exception, match="allow-host"):
        Access().check(scope, needs_key=True)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused_before_its_end(server, chunked):
    size = "Transfer-Encoding: chunked" if chunked else "Content-Length: 1000000000"
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {KEY}\r\n{size}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(head.encode() + (b"30d41\r\n" + b" " * 200_001 if chunked else b""))
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_429(server, stream):
    body = {**ENDLESS, "stream": stream}
    with contextlib.closing(server.send(CHAT, ENDLESS)):  # an unread stream would give up its place
        eventually(lambda: busy(server) == (1, 0))
        with contextlib.closing(server.send("/v1/messages", body)):
            eventually(lambda: busy(server) == (1, 1))
            status, answer = server.ask(CHAT, body)
            assert (status, answer["error"]["type"]) == (429, "rate_limit_error")
        eventually(lambda: busy(server) == (1, 0))
    eventually(lambda: busy(server) == (0, 0))


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_client_stops_generating(server, stream):
    def generated():
        metrics = server.ask("/metrics")[1]
        return float(re.search(r"^cuca_completion_tokens_total (.*)", metrics, re.M)[1])

    before = generated()
    with contextlib.closing(server.send(CHAT, {**ENDLESS, "stream": stream})):
        eventually(lambda: busy(server) == (1, 0))
    eventually(lambda: busy(server) == (0, 0))
    assert generated() - before < 60_000  # it did not run into the context's end


def test_a_waiting_stream_gets_keep_alives(server, monkeypatch):
    monkeypatch.setattr(events, "FIRST_WAIT_S", 0.01)
    monkeypatch.setattr(events, "KEEP_ALIVE_S", 0.01)
    with contextlib.closing(server.send(CHAT, ENDLESS)) as blocker:
        eventually(lambda: busy(server) == (1, 0))
        with contextlib.closing(server.send(CHAT, {**SHORT, "stream": True})) as waiting:
            response = waiting.getresponse()
            assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
            blocker.close()
            assert response.read().endswith(b"data: [DONE]\n\n")


def test_many_streams_get_their_tokens_gathered_and_whole(path):
    asked = {"messages": HELLO, "max_tokens": 300, "ignore_eos": True}
    bodies = [{**asked, "seed": seed} for seed in range(40)]
    with serving(path, max_sequences=40) as crowded:
        streams = [crowded.send(CHAT, {**body, "stream": True}) for body in bodies]
        lines = [stream.getresponse().read().decode().split("\n\n") for stream in streams]
        for stream in streams:
            stream.close()
        whole = [crowded.ok(CHAT, body)["choices"][0]["message"]["content"] for body in bodies[::8]]
    chunks = [[json.loads(line[6:]) for line in own if line.startswith("data: {")] for own in lines]
    pieces = [[chunk["choices"][0]["delta"].get("content", "") for chunk in own] for own in chunks]
    assert ["".join(own) for own in pieces[::8]] == whole and all(whole)


def test_metrics_parse(server):
    from prometheus_client.parser import text_string_to_metric_families

    def read():
        families = text_string_to_metric_families(server.ask("/metrics")[1])
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    server.ask(CHAT, SHORT)
    before, _, after = read(), server.ask(CHAT, {**SHORT, "ignore_eos": True}), read()
    for key, more in [
        (("cuca_http_requests_total", CHAT, "200"), 1),
        (("cuca_completion_tokens_total",), 2),
    ]:
        assert after[key] == before[key] + more
    assert after["cuca_requests_active",] == 0


def test_rerank_sorts_by_score(server, monkeypatch):
    async def by_length(self, query, documents, **settings):
        return np.float32([len(document) for document in documents])

    monkeypatch.setattr(cuca.LocalModel, "rerank", by_length)
    body = {"query": "q", "documents": ["a", {"text": "ccc"}, "bb"], "top_n": 2}
    assert server.ask("/v1/rerank", {**body, "return_documents": True})[1]["results"] == [
        {"index": 1, "relevance_score": 3, "document": {"text": "ccc"}},
        {"index": 2, "relevance_score": 2, "document": {"text": "bb"}},
    ]


def test_a_fault_in_a_stream_is_its_last_event(path):
    with serving(path, context_length=65536) as server:
        endless = {"ignore_eos": True, "stream": True}
        bodies = {CHAT: ENDLESS, MESSAGES: ENDLESS, RESPONSES: {"input": "a"}}
        streams = [server.send(route, body | endless) for route, body in bodies.items()]
        responses = [stream.getresponse() for stream in streams]
        server.run(server.model.close())
        lasts = [response.read().decode().split("\n\n")[-2] for response in responses]
    starts = ('data: {"error"', "event: error", "event: response.failed")
    assert all(map(str.startswith, lasts, starts)), lasts


def test_it_mounts_in_fastapi(path):
    fastapi = pytest.importorskip("fastapi")

    def mounted(app):
        outer = fastapi.FastAPI()
        outer.mount("/llm", app)
        outer.middleware("http")(lambda request, call_next: call_next(request))
        return outer

    with serving(path, mounted, context_length=65536) as server:
        with contextlib.closing(server.send("/llm" + CHAT, ENDLESS)):
            eventually(lambda: busy(server) == (1, 0))
        eventually(lambda: busy(server) == (0, 0), 10)  # the middleware hides no client's leaving
        assert server.ask("/llm" + CHAT, SHORT)[1]["object"] == "chat.completion"
        assert server.ask("/llm/v1/messages", b"{")[1]["type"] == "error"
        server.run(asyncio.wait_for(server.model.close(), 60))
        assert server.ask("/llm/health")[0] == server.ask("/llm" + CHAT, SHORT)[0] == 503


def test_a_port_in_use_is_one_plain_line(path, capsys):
    from cuca.cli import main

    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="1"):
        main(["serve", str(path), "--port", str(taken.getsockname()[1])])
    assert capsys.readouterr().err.startswith("error: cannot listen on 127.0.0.1")
