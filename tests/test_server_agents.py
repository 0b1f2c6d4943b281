"""Bodies as agents and other servers' clients send them, and what comes back."""

import json
import logging
import re

import pytest

from serving import CHAT, CITY, COMPLETIONS, HELLO, MESSAGES, RESPONSES, serving, write_model

SMALL = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 1},
    RESPONSES: {"input": "Hello", "max_output_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
}
FUNCTION = {"type": "function", "name": "weather", "description": "Looks.", "parameters": CITY}
GROUP = {"type": "namespace", "name": "sky", "description": "Above.", "tools": [FUNCTION]}
PATCH = {"name": "patch", "description": "Edits."}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": CITY}
WITH_WEATHER = {
    CHAT: {"messages": HELLO, "tools": [FUNCTION]},
    RESPONSES: {"input": "Hello", "tools": [FUNCTION]},
    MESSAGES: {
        **SMALL[MESSAGES],
        "max_tokens": 400,
        "tools": [{"name": "f", "input_schema": CITY}],
    },
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="module")
def server(path):
    with serving(path, context_length=4096) as running:
        yield running


@pytest.fixture
def shown(server, monkeypatch):
    """Gives the messages and tools that a body puts before the chat template."""
    format_, seen = server.model._core.format, []
    render = format_.chat
    monkeypatch.setattr(format_, "chat", lambda *given: seen.append(given) or render(*given))

    def ask(route, **fields):
        server.ok(route, SMALL[route] | fields)
        messages, options = seen[-1]
        return messages, [tool.get("function", tool) for tool in options.tools or ()]

    return ask


def reciting(script):
    """The bias bans the line break with which the grammar's own calls go on."""
    return {"regex": re.escape(script), "logit_bias": {"13": -100}}


def calling(name, **arguments):
    return reciting(f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>")


# Fields


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", SMALL)
def test_an_unknown_field_is_accepted_and_named(server, route, stream):
    plain = SMALL[route] | {"model": "any", "stream": stream, "store": False, "mirostat": 0}
    assert server.post(route, plain)[::2] == (200, [])
    assert server.post(route, plain | {"wallpaper": 1})[::2] == (200, ["wallpaper"])


@pytest.mark.parametrize(
    ("route", "fields", "names"),
    [
        (RESPONSES, {"tools": [FUNCTION, {"type": "web_search"}]}, ["tools.web_search"]),
        (RESPONSES, {"text": {"verbosity": "low"}}, ["text.verbosity"]),
        (RESPONSES, {"reasoning": {"context": "all_turns"}}, ["reasoning.context"]),
        (RESPONSES, {"input": [{"type": "web_search_call"}, *HELLO]}, ["input.web_search_call"]),
        (MESSAGES, {"tools": [{"type": "web_search_1", "name": "w"}]}, ["tools.web_search_1"]),
        (MESSAGES, {"speed": "fast", "diagnostics": {}}, ["diagnostics", "speed"]),
        (
            CHAT,
            {"samplers": ["tfs_z", "top_k"], "mirostat_tau": 5},
            ["mirostat_tau", "samplers.tfs_z"],
        ),
        (CHAT, {"a\r\nb: é,\ud800": 1}, ["a%0D%0Ab%3A%20%C3%A9%2C%3F"]),
    ],
)
def test_what_has_no_effect_is_named(server, route, fields, names):
    assert server.post(route, SMALL[route] | fields)[::2] == (200, names)


def test_a_name_is_logged_once(server, caplog):
    with caplog.at_level(logging.WARNING, "cuca.server"):
        for route in (CHAT, CHAT, MESSAGES):
            server.ok(route, SMALL[route] | {"curtains": "red"})
    assert caplog.text.count("curtains") == 1


def test_thinking_is_named_on_a_model_that_has_none(path):
    asked = {
        CHAT: ({"reasoning_effort": "high"}, "reasoning_effort"),
        RESPONSES: ({"reasoning": {"effort": "low"}}, "reasoning.effort"),
        MESSAGES: ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, "thinking"),
    }
    with serving(path, chat_template="{% for m in messages %}{{ m.content }}{% endfor %}") as plain:
        for route, (fields, name) in asked.items():
            assert plain.post(route, SMALL[route] | fields)[::2] == (200, [name])


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (CHAT, {"temprature": 0}, "`temperature`"),
        (CHAT, {"topP": 0.5}, "`top_p`"),
        (CHAT, {"sotp": "a"}, "`stop`"),
        (CHAT, {"tools": [{"function": {"name": "f", "paramters": {}}}]}, "`tools.parameters`"),
        (CHAT, {"tools": [{"type": "fucntion", "name": "f"}]}, "`function`"),
        (RESPONSES, {"reasoning": {"efort": "low"}}, "`reasoning.effort`"),
        (RESPONSES, {"max_tokens": 5}, "`max_tokens` is not supported"),
        (MESSAGES, {"stop": ["a"]}, "`stop` is not supported"),
        (CHAT, {"tfs_z": 0.8}, "`tfs_z` is not supported"),
        (CHAT, {"samplers": ["top_q"]}, "`top_q`"),
        (CHAT, {"n_predict": 2}, "contradicts"),
        (CHAT, {"reasoning_effort": "high", "enable_thinking": False}, "contradicts"),
        (CHAT, {"tools": [FUNCTION], "tool_choice": {"type": "function", "name": "x"}}, "'x'"),
    ],
)
def test_what_would_change_the_answer_is_refused(server, route, fields, cause):
    status, body, _ = server.post(route, SMALL[route] | fields)
    assert status == 400 and cause in body["error"]["message"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 3}, {"repetition_penalty": 3}),
        ({"max_tokens": None, "n_predict": 3}, {"max_tokens": 3}),
        (
            {"typ_p": 0.1, "samplers": ["typ_p", "temperature"]},
            {"typical_p": 0.1, "top_k": 0, "top_p": 1},
        ),
        ({"grammar": 'root ::= "7"'}, {"regex": "7"}),
        ({"n_cmpl": 2}, {"n": 2}),
        ({"n_probs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ({"logit_bias": [[70, 90], [71, False]]}, {"logit_bias": {"70": 90}}),
        ({"json_schema": {"const": 7}}, {"regex": "7"}),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, {"regex": "7"}),
        ({"enable_thinking": True}, {"reasoning_effort": "high"}),
        ({"thinking": {"type": "enabled"}}, {"reasoning": {"effort": "high"}}),
        ({"reasoning_budget_tokens": 2}, {"thinking_budget": 2}),
    ],
)
def test_other_servers_names_are_honoured(server, theirs, ours):
    body = {"messages": HELLO, "max_tokens": 30, "temperature": 0}
    plain, one, other = (server.ok(CHAT, body | each)["choices"] for each in ({}, theirs, ours))
    assert one == other != plain


def test_minus_one_is_no_limit_and_no_seed(server):
    body = {"prompt": [5] * 4060, "max_tokens": -1, "seed": -1, "ignore_eos": True}
    one, other = (server.ok(COMPLETIONS, body) for _ in "ab")
    assert one["usage"]["total_tokens"] >= 4096 and one["choices"] != other["choices"]


def test_json_object_constrains_and_adds_nothing_to_the_prompt(server, shown):
    wanted = {"type": "json_object"}
    answer = server.ok(CHAT, SMALL[CHAT] | {"response_format": wanted})
    assert answer["choices"][0]["message"]["content"] == "{"
    assert answer["usage"]["prompt_tokens"] == len(server.model.chat_tokens(HELLO))
    answer = server.ok(RESPONSES, SMALL[RESPONSES] | {"text": {"format": wanted}})
    assert answer["usage"]["input_tokens"] == len(server.model.chat_tokens(HELLO))


# Histories


@pytest.mark.parametrize("gap", ["", "\n"])
def test_the_billing_line_is_left_out(shown, gap):
    line = "x-anthropic-billing-header: cc_version=2.1.7.e51; cc_entrypoint=cli; cch=a5145;"
    blocks = [{"type": "text", "text": text} for text in (line, "Be brief.")]
    system = {"role": "system", "content": f"{line}{gap}Be brief."}
    for route, fields in [
        (MESSAGES, {"system": blocks}),
        (MESSAGES, {"system": system["content"]}),
        (CHAT, {"messages": [system, *HELLO]}),
        (RESPONSES, {"instructions": system["content"]}),
    ]:
        assert shown(route, **fields)[0] == [{"role": "system", "content": "Be brief."}, *HELLO]
    quoted = [{"role": "user", "content": line}]
    assert shown(MESSAGES, messages=quoted)[0] == quoted


def test_a_system_turn_that_expires_is_shown_until_the_next_user_message(shown):
    note = {"role": "system", "content": "Now."}
    history = [*HELLO, {**note, "clear_at": "next_user_message"}]
    assert shown(MESSAGES, messages=history)[0] == [*HELLO, note]
    later = [{"role": "assistant", "content": "Hi"}, *HELLO]
    assert shown(MESSAGES, messages=history + later)[0] == HELLO + later


# Tools


def test_each_kind_of_tool_and_of_call_reaches_the_model(shown):
    form = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [SEARCH]},
        *HELLO,
        {"type": "tool_search_call", "call_id": "a", "arguments": {"city": "Oslo"}},
        {"type": "tool_search_output", "call_id": "a", "execution": "client", "tools": [GROUP]},
        {"type": "function_call", "call_id": "b", "namespace": "sky", "name": "weather"},
        {"type": "function_call_output", "call_id": "b", "output": "snow"},
        {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "done"},
    ]
    custom = {"type": "custom", **PATCH, "format": form}
    messages, tools = shown(RESPONSES, input=items, tools=[custom])
    assert [tool["name"] for tool in tools] == ["patch", "tool_search", "sky__weather"]
    assert 'start: "x"' in tools[0]["description"]
    assert tools[2]["description"] == "sky: Above.\n\nLooks."
    assert [message["tool_calls"][0]["function"] for message in messages[1::2]] == [
        {"name": "tool_search", "arguments": {"city": "Oslo"}},
        {"name": "sky__weather", "arguments": ""},
        {"name": "patch", "arguments": {"input": "x"}},
    ]
    assert [m["content"] for m in messages[2::2]] == ["Tools found: sky__weather", "snow", "done"]


def test_allowed_tools_leaves_out_the_others(shown):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", **PATCH}]}
    tools = shown(RESPONSES, tools=[FUNCTION, *choice["tools"]], tool_choice=choice)[1]
    assert [tool["name"] for tool in tools] == ["patch"]


IN_GROUP = {"type": "function_call", "name": "weather", "namespace": "sky", "arguments": "{}"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("said", "item"),
    [
        (calling("sky__weather"), IN_GROUP),
        (calling("sky.weather"), IN_GROUP),
        (calling("weather"), IN_GROUP),
        (calling("patch", input='a "b"'), {"type": "custom_tool_call", "input": 'a "b"'}),
        (calling("tool_search", q=1), {"type": "tool_search_call", "arguments": {"q": 1}}),
        (calling("other"), {"type": "function_call", "name": "other"}),
    ],
)
def test_a_call_comes_back_in_its_tools_own_form(server, said, item, stream):
    tools = [GROUP, {"type": "custom", **PATCH}, SEARCH]
    answer = server.ok(RESPONSES, {"input": "Hi", "tools": tools, "stream": stream, **said})
    (made,) = (answer[-1]["response"] if stream else answer)["output"]
    assert made == {**made, **item, "status": "completed"}
    assert not stream or answer[-2]["item"] == made


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_in_a_chat_completion(server, shown, stream):
    tools = [{"type": "custom", "custom": PATCH}]
    body = {"messages": HELLO, "tools": tools, "stream": stream, **calling("patch", input="x")}
    answer = server.ok(CHAT, body)
    messages = (
        [c["choices"][0]["delta"] for c in answer] if stream else [answer["choices"][0]["message"]]
    )
    (call,) = [call for message in messages for call in message.get("tool_calls", ())]
    assert (call["type"], call["custom"]) == ("custom", {"name": "patch", "input": "x"})
    history = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "k"},
    ]
    function = shown(CHAT, messages=history, tools=tools)[0][1]["tool_calls"][0]["function"]
    assert function == {"name": "patch", "arguments": {"input": "x"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", WITH_WEATHER)
def test_what_the_model_writes_is_never_an_error(server, route, stream):
    def answered(said):
        answer = server.ok(route, WITH_WEATHER[route] | said | {"stream": stream})
        assert not stream or not any("error" in event for event in answer)
        return json.dumps(answer)

    assert '"name": "elsewhere"' in answered(calling("elsewhere", a=1))
    rubble = answered(reciting("<tool_call>{]] 7 ::</tool_call>"))
    assert "7 ::" in rubble and not re.search('"(tool_use|function_call|tool_calls)"', rubble)


# Log-probabilities


@pytest.mark.parametrize("stream", [False, True])
def test_offsets_count_the_characters_of_the_text(server, stream):
    body = {"prompt": "a", "regex": "aé€bXYc", "stop": "XY", "logprobs": 1, "stream": stream}
    answer = server.ok(COMPLETIONS, body)
    choices = [chunk["choices"][0] for chunk in (answer if stream else [answer])]
    assert "".join(choice["text"] for choice in choices) == "aé€b"
    offsets = [offset for choice in choices for offset in choice["logprobs"]["text_offset"]]
    assert offsets == [0, 1, 1, 2, 2, 2, 3]  # this model's tokens are bytes


@pytest.mark.parametrize("stream", [False, True])
def test_log_probabilities_cover_the_answer_and_not_the_thinking(server, stream):
    body = {"regex": "aéXY", "top_logprobs": 2, "stream": stream, "seed": 1}
    chat = {"messages": HELLO, "logprobs": True, "thinking_budget": 4, "stop": "XY"}
    answer = server.ok(CHAT, body | chat)
    found = [chunk["choices"][0]["logprobs"] for chunk in (answer if stream else [answer])]
    entries = [entry for each in found if each for entry in each["content"]]
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == "aé".encode()
    answer = server.ok(RESPONSES, body | {"input": "a"})
    entries = (answer[-1]["response"] if stream else answer)["output"][0]["content"][0]["logprobs"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == "aéXY".encode()
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}
    assert not stream or entries == [
        entry for e in answer if e["type"].endswith("text.delta") for entry in e["logprobs"]
    ]
