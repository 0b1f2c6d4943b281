"""Several clients on one server: their prefixes, their turns, and the shutdown."""

import contextlib
import json
import signal
import socket
import sys
import threading

import pytest

from cuca.chat.interrupt import checkpoint
from cuca.protocols import ApiError, Exchange
from cuca.server.admission import Admission
from serving import (
    CHAT,
    COMPLETIONS,
    HELLO,
    KEY,
    MESSAGES,
    RESPONSES,
    answer_on,
    command,
    eventually,
    serving,
    write_model,
)

ENDLESS = {"messages": HELLO, "max_tokens": 10**9, "ignore_eos": True}
SHORT = {"messages": HELLO, "max_tokens": 2, "ignore_eos": True}
needs_sigterm = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="module")
def server(path):
    fields = {"context_length": 65536, "max_sequences": 4}
    with serving(path, app_options={"api_key": [KEY, "other"]}, **fields) as running:
        yield running


# Prefixes


def reuses(server, route, text, key=KEY, **fields):
    messages = [{"role": "user", "content": text * 40}]
    body = {
        COMPLETIONS: {"prompt": text * 40, "max_tokens": 1},
        RESPONSES: {"input": messages, "max_output_tokens": 1},
    }.get(route, {"messages": messages, "max_tokens": 1})
    usage = server.ok(route, body | fields, Authorization=f"Bearer {key}")["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = details["cached_tokens"] if details else usage["cache_read_input_tokens"]
    assert cached == 0 or cached >= 40 * len(text) or not fields
    return cached >= 40 * len(text)


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_a_prefix_is_shared_only_within_a_key_a_user_and_a_salt(server, route):
    def user(name):
        return (
            {"metadata": {"user_id": route + name}} if route == MESSAGES else {"user": route + name}
        )

    callers = [{}, {"key": "other"}, user("a"), user("b"), {"key": "other", **user("a")}]
    callers += [{"cache_salt": route + "a"}, {"cache_salt": route + "a", **user("a")}]
    for expected in (False, True):
        assert [reuses(server, route, route, **each) for each in callers] == [expected] * 7


def test_one_person_keeps_their_prefix_across_sessions_and_routes(server):
    device, other = "ab" * 32, "cd" * 32
    for form in (
        lambda who, session: f"user_{who}_account__session_{session}",
        lambda who, session: json.dumps({"device_id": who, "a": "", "session_id": session}),
    ):
        users = [form(device, "1-a"), form(device, "2-b"), form(other, "2-b")]
        found = [reuses(server, MESSAGES, "pq", metadata={"user_id": user}) for user in users]
        assert found == [False, True, False]
    assert not reuses(server, CHAT, "rs", user="ann", prompt_cache_key="1")
    assert reuses(server, RESPONSES, "rs", safety_identifier="ann", prompt_cache_key="2")


def test_cache_prompt_false_neither_reads_nor_leaves_a_prefix(server):
    found = [reuses(server, CHAT, "tu", user="bo", cache_prompt=on) for on in (False, True, False)]
    assert found == [False] * 3 and reuses(server, CHAT, "tu", user="bo")


# Turns


def idle(server):
    stats = server.model.stats()
    return stats.active + stats.queued == 0


@pytest.mark.parametrize(("requests", "n", "key"), [(1, 16, KEY), (16, 1, "other")])
def test_many_choices_or_a_flood_leave_room(server, requests, n, key):
    with contextlib.ExitStack() as stack:
        for _ in range(requests):
            stack.enter_context(contextlib.closing(server.send(CHAT, ENDLESS | {"n": n})))
        eventually(lambda: server.model.stats().queued == 12)
        server.ok(CHAT, SHORT, Authorization=f"Bearer {key}")
        stats = server.model.stats()
        assert stats.active + stats.queued >= 16  # none had to end first
    eventually(lambda: idle(server))


def test_choices_share_one_rendering(server, monkeypatch):
    format_, calls = server.model._core.format, []
    render = format_.chat
    monkeypatch.setattr(format_, "chat", lambda *given: calls.append(1) or render(*given))
    assert len(server.ok(CHAT, SHORT | {"n": 5})["choices"]) == 5 and len(calls) == 1


@pytest.mark.parametrize("route", [CHAT, "/v1/messages/count_tokens"])
def test_slow_renderings_hold_up_nobody_and_stop_when_their_clients_leave(
    server, monkeypatch, route
):
    format_, rendering = server.model._core.format, set()
    render = format_.chat

    def endless_if_asked(messages, options):
        rendering.add(threading.get_ident())
        try:
            while messages != HELLO:
                checkpoint()
            return render(messages, options)
        finally:
            rendering.discard(threading.get_ident())

    monkeypatch.setattr(format_, "chat", endless_if_asked)
    with contextlib.ExitStack() as stack:
        for _ in range(5):
            slow = {"messages": [{"role": "user", "content": "slow"}]}
            stack.enter_context(contextlib.closing(server.send(route, slow)))
        eventually(lambda: len(rendering) >= 2)
        server.ok(route, SHORT)
    eventually(lambda: not rendering)


def test_a_clients_open_bodies_are_bounded():
    admission, mebibyte = Admission(8 << 20), 1 << 20
    large = Exchange("a")
    admission.hold(large, 8 * mebibyte)
    with pytest.raises(ApiError, match="limit") as refused:
        admission.hold(Exchange("a"), mebibyte)
    assert refused.value.status == 429
    admission.hold(Exchange("a"), 100)  # a small one still passes, and so do other clients
    admission.hold(Exchange("b"), 8 * mebibyte)
    admission.release(large)
    admission.hold(Exchange("a"), 7 * mebibyte)


# The command


@needs_sigterm
def test_sigterm_lets_a_request_finish_and_keys_come_from_a_file(path, tmp_path):
    (tmp_path / "keys").write_text("# team\r\none\r\n\r\ntwo\r\n", encoding="utf-8-sig")
    with command(path, "-c", 4096, "--api-key-file", tmp_path / "keys") as (server, process):
        keys = ("one", "two", "# team")
        statuses = [server.ask("/v1/models", Authorization=f"Bearer {key}")[0] for key in keys]
        assert statuses == [200, 200, 401]
        body = {**ENDLESS, "max_tokens": 3000, "stream": True}
        body["stream_options"] = {"include_usage": True}
        with contextlib.closing(server.send(CHAT, body)) as connection:
            response = connection.getresponse()
            process.send_signal(signal.SIGTERM)
            *_, usage, done, _ = response.read().decode().split("\n\n")
        assert json.loads(usage[6:])["usage"]["completion_tokens"] == 3000
        assert (done, process.wait(60), process.stderr.read()) == ("data: [DONE]", 0, "")


@needs_sigterm
def test_a_request_that_outlasts_the_drain_gets_its_apis_error(path):
    bodies = {CHAT: ENDLESS, MESSAGES: ENDLESS, RESPONSES: {"input": "a", "ignore_eos": True}}
    with command(path, "-c", 65536, "--drain-seconds", 0) as (server, process):
        unfinished = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {KEY}\r\n"
        unfinished.sendall(f"{head}Content-Length: 9\r\n\r\n{{".encode())
        wholes = [server.send(route, body) for route, body in bodies.items()]
        streams = [server.send(route, body | {"stream": True}) for route, body in bodies.items()]
        responses = [stream.getresponse() for stream in streams]
        process.send_signal(signal.SIGTERM)
        lasts = [json.loads(r.read().decode().rpartition("data: ")[2]) for r in responses]
        answers = list(map(answer_on, wholes))
        assert [answer.status for answer in answers] == [503] * 3
        for errors in (lasts, [answer.body for answer in answers]):
            kinds = [each["error"]["type"] for each in errors]
            assert kinds == ["server_error", "overloaded_error", "server_error"]
        with unfinished:
            assert unfinished.recv(4096).startswith(b"HTTP/1.1 503")
        assert (process.wait(60), process.stderr.read()) == (0, "")
