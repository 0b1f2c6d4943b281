"""The limits on a request, and a property: whatever field is inflated, the server copes.

Each field gets one seeded inflation. With CUCA_INFLATIONS=all it gets every kind at every size.
"""

import json
import os
import random
import re
import socket
import sys
from pathlib import Path

import pytest

from cuca import _limits as limits
from cuca.protocols import ApiError
from cuca.protocols.service import SERVER_ROUTES as ROUTES
from cuca.protocols.wire import checked_size
from serving import (
    CHAT,
    CITY,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    RESPONSES,
    command,
    serving,
    write_model,
)

SHORT = {"messages": HELLO, "max_tokens": 1}
MOST_MIB, MOST_PROCESSOR_S, MOST_BYTES = 400, 20, 16 << 20


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("server"), infill=True)


@pytest.fixture(scope="module")
def server(path):
    with serving(path, context_length=65536) as running:
        yield running


def over(limit):
    return range(limit.most + 1)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


WIDE_CALL = {"name": "f", "arguments": f'{{"a": [{"1," * 60_000}1]}}'}
PAST_A_LIMIT = {
    "MESSAGES": (CHAT, lambda: {"messages": [1 for _ in over(limits.MESSAGES)]}),
    "TOOLS": (CHAT, lambda: {"tools": [{"type": "namespace", "tools": [{"type": "x"}] * 999}] * 2}),
    "VALUES": (CHAT, lambda: {"messages": [{"role": "assistant", "tool_calls": [WIDE_CALL] * 9}]}),
    "PROPERTIES": (CHAT, lambda: {"json_schema": {"required": list(map(str, range(2000)))}}),
    "STOPS": (CHAT, lambda: {"stop": list(map(str, over(limits.STOPS)))}),
    "BIASES": (CHAT, lambda: {"logit_bias": dict.fromkeys(over(limits.BIASES), 1)}),
    "NAME": (CHAT, lambda: {"user": "x" * 2000}),
    "DEPTH": (CHAT, lambda: {"metadata": nested(100)}),
    "BODY_OBJECTS": (CHAT, lambda: {"metadata": [[]] * limits.BODY_OBJECTS.most}),
    "BODY_VALUES": (CHAT, lambda: {"metadata": [0] * limits.BODY_VALUES.most}),
    "IGNORED": (CHAT, lambda: {f"field{i}": 1 for i in over(limits.IGNORED)}),
    "INPUTS": ("/v1/embeddings", lambda: {"input": ["a" for _ in over(limits.INPUTS)]}),
    "TEXT": ("/v1/rerank", lambda: {"query": "a" * 10_000, "documents": ["b"] * 2000}),
    "CHOICES": (COMPLETIONS, lambda: {"prompt": ["a"] * 20, "n": 20}),
    "CHOICE_TOKENS": (COMPLETIONS, lambda: {"prompt": [5] * 40_000, "n": 128}),
    "CHOICE_GRAMMARS": (CHAT, lambda: {"grammar": 'start: "a"' + " " * 20_000, "n": 128}),
    "CHOICE_STOPS": (CHAT, lambda: {"stop": ["a"] * 100, "n": 100}),
    "CHOICE_BIASES": (CHAT, lambda: {"logit_bias": dict.fromkeys(range(3000), 1), "n": 100}),
    "LOGPROBS": (CHAT, lambda: {"n_probs": 20, "n": 99, "max_tokens": 999, "ignore_eos": True}),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_request_past_a_limit_is_told_which(server, name):
    (route, fields), limit = PAST_A_LIMIT[name], getattr(limits, name)
    status, body, _ = server.post(route, (SHORT if route == CHAT else {}) | fields())
    assert status == 400 and f"limit of {limit.most:,} {limit.unit}" in body["error"]["message"]


def test_a_reply_that_reaches_the_limit_on_log_probabilities_is_not_cut_silently(
    server, monkeypatch
):
    monkeypatch.setattr(limits, "LOGPROBS", limits.LOGPROBS._replace(most=20))
    body = {"messages": HELLO, "n_probs": 1}
    assert server.post(CHAT, body | {"regex": "a{5}"}).status == 200
    assert server.post(CHAT, body | {"regex": "a{15}"}).status == 400


def test_punctuation_in_strings_does_not_count():
    text = '\\"[{,' * 600_000 + "\\"
    assert checked_size(json.dumps({"a": [text, text[:9]]}).encode()) < 12 * len(text)
    with pytest.raises(ApiError, match="nesting"):
        checked_size(json.dumps({"a": [text[:9] + "\\", nested(200)]}).encode())


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text(encoding="utf-8")
    stated = set(re.findall(r"\d[\d,]*\d", page.partition("## Requests")[2]))
    each = [limit for limit in vars(limits).values() if isinstance(limit, limits.Limit)]
    assert [limit for limit in each if f"{limit.most:,}" not in stated] == []


# The property

SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "pattern": "a", "maxLength": 3, "description": "A"},
        "b": {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/c"}]}, "minItems": 1},
    },
    "required": ["a"],
    "$defs": {"c": {"enum": ["x"]}},
}
FUNCTION = {"name": "f", "description": "F", "parameters": CITY}
PART = {"type": "text", "text": "Hi"}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
GENERATING = [
    {"stream": True, "temperature": 1, "top_k": 2, "top_p": 1, "min_p": 0, "seed": 1},
    {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "ignore_eos": True},
    {"logit_bias": {"5": 1}, "regex": "a", "cache_salt": "s", "cache_prompt": True},
    {"grammar": 'start: "a"', "repeat_last_n": -1, "samplers": ["top_k"]},
    {
        **{"dry_multiplier": 1, "dry_base": 2, "dry_allowed_length": 1, "dry_penalty_last_n": 9},
        **{"dry_sequence_breakers": ["a"], "top_n_sigma": 1, "typical_p": 0.5},
        **{"xtc_probability": 1, "xtc_threshold": 0, "dynatemp_range": 1, "dynatemp_exponent": 1},
    },
    {"json_schema": {"enum": [1]}, "model": "m", "unknown": ["a"]},
]
OPENAI = [*GENERATING, {"user": "u", "safety_identifier": "s"}]
CHOICES = [
    *OPENAI,
    {"n": 2, "stop": ["a"], "n_probs": 1, "stream_options": {"include_usage": True}},
]
TEMPLATE_ARGS = {"chat_template_kwargs": {"a": ["b"]}}
CONVERSATION = [
    {"system": [PART], "thinking": {"type": "enabled", "budget_tokens": 5}, **TEMPLATE_ARGS},
    {
        "tools": [{"name": "f", "input_schema": CITY, "input_examples": [{"city": "Oslo"}]}],
        "tool_choice": {"type": "tool", "name": "f"},
        "messages": [
            {"role": "user", "content": [PART]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": [PART]}],
            },
        ],
    },
    {"output_config": {"effort": "low"}, "output_format": {"type": "json_schema", "schema": CITY}},
]
RERANK = [
    {"query": "a", "documents": [{"text": "b"}]},
    {"top_n": 1, "return_documents": True, "truncate": True, "model": "m"},
]
LOADING = {"model": "m", "keep_alive": "1h", "options": {"num_ctx": 9, "num_predict": 1}}
OLLAMA = [
    LOADING,
    {"stream": False, "format": CITY, "think": True, "logprobs": True, "top_logprobs": 1},
    {"truncate": True, "shift": True, "user": "u", "cache_salt": "s", "cache_prompt": True},
    {"options": {"stop": ["a"], "seed": 1, "num_predict": 1}},
]
# For each route, a least body, and then groups of fields that go together.
BODIES = {
    CHAT: [
        SHORT,
        *CHOICES,
        {"max_completion_tokens": 1, "logprobs": True, "top_logprobs": 1, **TEMPLATE_ARGS},
        {"reasoning_effort": "low", "thinking_budget": 4, "continue_final_message": False},
        {"reasoning": {"effort": "low"}, "thinking": {"type": "enabled"}, "enable_thinking": True},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {
            "tools": [{"type": "function", "function": {**FUNCTION, "parameters": SCHEMA}}],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "messages": [
                {"role": "user", "content": [PART], "name": "n"},
                {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [CALL]},
                {"role": "tool", "tool_call_id": "c", "content": "ok"},
            ],
        },
    ],
    COMPLETIONS: [
        {"prompt": "a", "max_tokens": 1},
        *CHOICES,
        {"prompt": [[5]], "echo": True, "response_format": {"type": "json_object"}},
        {"prompt": ["a"], "logprobs": 1, "echo": True},
        {"suffix": "a", "grammar": 'root ::= "a"'},
    ],
    "/infill": [
        {"input_prefix": "a", "input_suffix": "a", "n_predict": 1},
        *GENERATING,
        {"prompt": "a", "input_extra": [{"filename": "a", "text": "a"}], "stop": ["a"]},
        {"n_indent": 1, "t_max_predict_ms": 1, "response_fields": ["content"]},
    ],
    RESPONSES: [
        {"input": "a", "max_output_tokens": 1},
        *OPENAI,
        {"instructions": "a", "reasoning": {"effort": "low"}, "include": ["a"], "top_logprobs": 1},
        {"text": {"format": {"type": "json_schema", "schema": CITY}}, **TEMPLATE_ARGS},
        {
            "tools": [
                {"type": "namespace", "name": "n", "description": "N", "tools": [FUNCTION]},
                {"type": "custom", "name": "c", "format": {"type": "grammar", "definition": "a"}},
            ],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "c"}]},
            "parallel_tool_calls": True,
            "input": [
                {"role": "user", "content": [PART]},
                {"type": "reasoning", "content": [{"text": "Hm"}]},
                {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "c", "output": [PART]},
                {"type": "additional_tools", "tools": [{"name": "g"}]},
            ],
        },
    ],
    MESSAGES: [
        SHORT,
        *GENERATING,
        *CONVERSATION,
        {"stop_sequences": ["a"], "metadata": {"user_id": "u"}},
    ],
    f"{MESSAGES}/count_tokens": [{"messages": HELLO, "model": "m"}, *CONVERSATION],
    "/v1/embeddings": [
        {"input": ["a"], "encoding_format": "float", "dimensions": 2, "model": "m"},
        {"input": "a", "prompt_name": "", "truncate": True},
    ],
    "/v1/rerank": RERANK,
    "/v2/rerank": RERANK,
    "/api/chat": [
        {"messages": HELLO, "options": {"num_predict": 1}},
        *OLLAMA,
        {
            "tools": [{"type": "function", "function": FUNCTION}],
            "messages": [
                {"role": "user", "content": "a"},
                {
                    "role": "assistant",
                    "thinking": "Hm",
                    "tool_calls": [{"function": {"name": "f"}}],
                },
                {"role": "tool", "tool_name": "f", "content": "ok"},
            ],
        },
    ],
    "/api/generate": [
        {"prompt": "a", "options": {"num_predict": 1}},
        *OLLAMA,
        {"system": "a", "context": [5], "raw": False, "suffix": "", "images": []},
    ],
    "/api/embed": [
        {"input": ["a"], "truncate": True, "dimensions": 2, "prompt_name": None},
        LOADING,
    ],
    "/api/embeddings": [{"prompt": "a"}, LOADING],
    "/tokenize": [
        {"content": "a", "model": "m"},
        {"add_special": True, "parse_special": False, "with_pieces": True},
    ],
    "/detokenize": [{"tokens": [5], "model": "m"}],
}


def paths(value, path=()):
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths(value[key], (*path, key))


def inflations(value, size):
    """JSON texts to put in the place of `value`, by name."""
    text = json.dumps(value)

    def joined(item, brackets):
        """Each `#` becomes the item's number."""
        count = min(size, MOST_BYTES // (len(item) + 9))
        items = (item.replace("#", str(i)) for i in range(count)) if "#" in item else [item] * count
        return brackets[0] + ",".join(items) + brackets[1]

    yield "wrong items", lambda: joined("null", "[]")
    if isinstance(value, str):
        yield "long", lambda: json.dumps(value + "a" * 10 * size)
        yield "repeated", lambda: json.dumps(f"{value}\n<s>" * min(size, MOST_BYTES // 30))
    elif isinstance(value, list) and value:
        item = json.dumps(value[-1])
        yield "repeated", lambda: joined(item, "[]")
        yield "varied", lambda: joined(re.sub(r'"([a-gx])"', r'"\1#"', item), "[]")
    elif isinstance(value, dict) and value:
        item = json.dumps(next(iter(value.values())))
        yield "wide", lambda: text[:-1] + joined(f'"#":{item}', ",}")
        opening, depth = text[:-1] + ',"anyOf":[', min(size // 25, 5000)
        yield "deep", lambda: opening * depth + text + "]}" * depth
    else:
        yield "large", lambda: str(size)
        yield "vast", lambda: "9" * (size // 25)


def with_text(body, path, text):
    body = place = json.loads(json.dumps(body))
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = "<inflated>"
    return json.dumps(body).replace('"<inflated>"', text).encode()


def cases(route):
    least, draw = BODIES[route][0], random.Random(route)
    for group in BODIES[route]:
        for path in paths(group):
            value = group
            for key in path:
                value = value[key]
            if os.environ.get("CUCA_INFLATIONS") == "all":
                sizes = (1000, 9000, 45_000, 1_500_000)
                kinds = [(size, *kind) for size in sizes for kind in inflations(value, size)]
            else:
                size = round(10 ** draw.uniform(2, 4.7))
                kinds = [(size, *draw.choice(list(inflations(value, size))))]
            for size, name, make in kinds:
                yield f"{path} {name} {size}", with_text(least | group, path, make())


@pytest.fixture(scope="module")
def capped(path):
    """The server, and a reading of its peak MiB since the last one, and its processor seconds."""
    import resource

    def read():
        folder = Path(f"/proc/{process.pid}")
        peak = int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1]) >> 10
        (folder / "clear_refs").write_text("5")  # forgets the peak
        ticks = (folder / "stat").read_text().rpartition(")")[2].split()[11:13]
        return peak, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    with command(path, "-c", 1024) as (server, process):
        os.set_blocking(process.stderr.fileno(), False)
        resource.prlimit(process.pid, resource.RLIMIT_AS, (4 << 30, 4 << 30))
        yield server, process, read


@pytest.mark.skipif(sys.platform != "linux", reason="its server reads /proc")
def test_headers_that_do_not_end_are_refused(capped):
    with socket.create_connection(("127.0.0.1", capped[0].port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nA: ".ljust(limits.HEAD.most + 1, b"a"))
        assert connection.recv(4096).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("route", ROUTES)
def test_the_bodies_hold_every_field(route):
    assert set(ROUTES[route].model_fields) <= {key for group in BODIES[route] for key in group}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("route", ROUTES)
def test_an_inflated_field_gets_a_4xx_or_an_answer(capped, route):
    server, process, read = capped
    for group in BODIES[route] if "rerank" not in route else ():  # this model cannot rank
        server.ok(route, BODIES[route][0] | group)
    slowest, most_mib, count = (0, ""), 0, 0
    for case, body in cases(route):
        if len(body) > MOST_BYTES:
            continue
        read()
        idle_mib, before = read()
        status, answer = server.ask(route, body)
        peak_mib, after = read()
        assert status == 200 or (400 <= status < 500 and len(str(answer)) < 2000), (case, answer)
        assert peak_mib - idle_mib < MOST_MIB and after - before < MOST_PROCESSOR_S, case
        assert b"Traceback" not in (process.stderr.buffer.read() or b""), case
        most_mib = max(most_mib, peak_mib - idle_mib)
        slowest, count = max(slowest, (after - before, case)), count + 1
    print(f"{count} bodies, at most {most_mib} MiB; the slowest: {slowest}")
