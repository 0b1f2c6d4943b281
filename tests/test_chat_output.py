"""Scripted output: every parser, at every split of its input."""

import datetime
import json
import random

import numpy as np
import pydantic
import pytest

from chat_families import (
    ONE_CALL,
    THINKERS,
    WEATHER,
    WITH_TOOLS,
    parse,
    parse_at_every_split,
    prompt,
    rendered,
    written_answer,
    written_calls,
    written_thought,
)
from cuca import Text, Thinking, ToolCall, ToolCallDelta


def store(text: str, count: int, ratio: float, on: bool, items: list[dict], note: int | None):
    """Keeps things."""


EVERY_KIND = {
    "count": -3,
    "items": [{"a": [1, "x,y]"], "b": {}}, {}],
    "note": None,
    "on": True,
    "ratio": 0.5,
    "text": ' 12 "é"\\\n😀 </tool_call> <',
}


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_two_calls_come_whole_with_their_own_indexes(family):
    calls = [("weather", {"city": "}A"}), ("weather", {"city": "42", "days": 2})]
    asked = prompt(family, tools=[WEATHER])
    parser, events = parse_at_every_split(asked, written_calls(family, *calls))
    assert [event[:2] for event in events] == [
        [kind, index] for index in (0, 1) for kind in (ToolCallDelta, ToolCall)
    ]
    assert [(call.name, call.arguments) for call in parser.tool_calls] == calls
    assert [json.loads(event[3]) for event in events[::2]] == [call[1] for call in calls]
    assert len({call.id for call in parser.tool_calls}) == 2
    assert (parser.text, parser.problem) == ("", None)


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_arguments_keep_their_types(family):
    text = written_calls(family, ("store", EVERY_KIND))
    parser, _ = parse_at_every_split(prompt(family, tools=[store]), text)
    assert [call.arguments for call in parser.tool_calls] == [EVERY_KIND]


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_tool_loop_of_two_rounds(family):
    options = {"tools": [WEATHER], "thinking": family in THINKERS or None}
    history = [{"role": "user", "content": "Compare them."}]
    for cities in (["Oslo"] if family in ONE_CALL else ["Oslo", "Bern"], ["Lima"]):
        asked = prompt(family, history, **options)
        thought = written_thought(family, "I must look.") if options["thinking"] else ""
        said = "" if family in ONE_CALL else "One moment.\n"
        calls = written_calls(family, *(("weather", {"city": city}) for city in cities))
        parser, _ = parse_at_every_split(asked, thought + said + calls)
        assert parser.text == said.strip()
        assert parser.thinking == ("I must look." if thought else "")
        history.append(parser.message)
        history += [call.result({"sky": call.arguments["city"] * 2}) for call in parser.tool_calls]
    text = rendered(family, history, **options)
    for city in ("Oslo", "Lima"):
        assert text.index(city) < text.index(city * 2)  # the call, then its result
    assert not text.rstrip().endswith("<turn|>")
    thought = written_thought(family, "Done.") if options["thinking"] else ""
    parser, _ = parse(prompt(family, history, **options), thought + written_answer(family, "Same."))
    history += [parser.message, {"role": "user", "content": "Thanks."}]
    assert "Same." in rendered(family, history, **options)


@pytest.mark.parametrize("family", THINKERS)
def test_thinking_is_set_apart(family):
    asked = prompt(family, thinking=True)
    answer = "<response>It is\n\n<b>4</response>" if family == "granite" else "It is\n\n<b>4"
    text = written_thought(family, "Add </ them.\n") + written_answer(family, answer)
    _, events = parse_at_every_split(asked, text)
    assert events == [[Thinking, "Add </ them."], [Text, "It is\n\n<b>4"]]
    parser, _ = parse_at_every_split(asked, text[: text.index("them")], cut=True)
    assert (parser.thinking, parser.text, parser.in_thought) == ("Add </", "", True)


@pytest.mark.parametrize("family", WITH_TOOLS)
@pytest.mark.parametrize("text", [' {"name": "Ada", "age": 3} <tool \n', "a </think> [TOOL_"])
def test_plain_text_is_untouched(family, text):
    parser, _ = parse_at_every_split(prompt(family, tools=[WEATHER]), written_answer(family, text))
    assert (parser.text, parser.tool_calls, parser.problem) == (text, [], None)


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_malformed_call_is_reported_with_its_text(family):
    asked = prompt(family, tools=[WEATHER])
    good = written_calls(family, ("weather", {"city": "Oslo", "days": 7}))
    half = good[: good.index("slo")]
    broken = [] if "<parameter=" in good else [good.replace("7", "7x")]  # there it is a string
    for text in (*broken, good.replace("weather", "whether"), half):
        parser, _ = parse_at_every_split(asked, text)
        assert text in parser.problem
        assert (parser.text, parser.tool_calls) == (text, [])
    parser, _ = parse_at_every_split(asked, half, cut=True)
    assert (parser.text, parser.problem) == (half, None)


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_damaged_output_reads_the_same_however_it_is_cut(family):
    asked, rng = prompt(family, tools=[store]), random.Random(family)
    good = written_calls(family, ("store", EVERY_KIND), ("store", {"text": ""}))
    for _ in range(60):
        at, other = rng.randrange(len(good)), rng.randrange(len(good))
        text = good[:at] + good[other : other + rng.randrange(9)] + good[at + rng.randrange(9) :]
        (whole, expected), (split, events) = parse(asked, text), parse(asked, *text)
        assert (events, split.problem) == (expected, whole.problem), text


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", '<tool_call>{"arguments": {"city": "A"}, "n": 1, "name": "weather"}'),
        ("qwen3", r'<tool_call>{"name": "weather", "arguments": "{\"city\": \"A\"}"}</tool_call>'),
        (
            "llama3",
            '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "A"}}',
        ),
        ("mistral", '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "A"}, "id": "x"}]'),
        ("qwen3", '<tool_call>{"name": "weather", "input": {"city": "A"}}</tool_call>'),
        ("qwen3", '<tool_call>\n```json\n{"name": "weather", "city": "A"}\n```\n</tool_call>'),
        ("qwen3", "<tool_call>weather(city='A')</tool_call>"),
        ("qwen3.5", '<tool_call>{"name": "weather", "arguments": {"city": "A"}}</tool_call>'),
        ("qwen3.5", '<function=weather>\n<parameter name="city">A</city>\n</function>'),
        ("qwen3.5", "<tool_call><function=weather><parameter=city>A</parameter></function>"),
        ("gpt-oss", ' to=functions.weather<|channel|>commentary json<|message|>{"city": "A"}'),
        ("{{ messages }}{{ tools }}[TOOL_CALLS][ARGS]", '[TOOL_CALLS]weather[ARGS]{"city": "A"}'),
        (
            "<|tool|>{{ messages[0].tools }}<|/tool|>{{ messages[-1].content }}",
            '<|tool_call|>[{"name": "weather", "arguments": {"city": "A"}}]<|/tool_call|>',
        ),
    ],
)
def test_other_spellings_of_a_call(family, text):
    parser, _ = parse_at_every_split(prompt(family, tools=[WEATHER]), text)
    assert ([call.arguments for call in parser.tool_calls], parser.text) == ([{"city": "A"}], "")


@pytest.mark.parametrize(
    "arguments",
    ['"arguments": {"city": "A\nB"}', r'"arguments": "{\"city\": \"A\nB\"}"'],
)
def test_a_raw_line_break_in_a_string_streams_as_valid_json(arguments):
    """Found by fuzz/tool_calls.py."""
    for members in (f'"name": "weather", {arguments}', f'{arguments}, "name": "weather"'):
        text = f"<tool_call>{{{members}}}</tool_call>"
        _, (delta, call) = parse_at_every_split(prompt("qwen3", tools=[WEATHER]), text)
        assert json.loads(delta[3]) == call[3] == {"city": "A\nB"}


class Note(pydantic.BaseModel):
    text: str


def test_a_marker_inside_a_constrained_answer_is_text():
    asked = prompt("qwen3", schema=Note, tools=[WEATHER], thinking=True)
    parser, _ = parse_at_every_split(asked, '<think>A</think>\n\n{"text": "<tool_call>"}')
    assert Note.model_validate_json(parser.text) == Note(text="<tool_call>")


def test_a_result_is_sent_as_json():
    value = [Note(text="é"), datetime.date(2020, 1, 2), np.arange(2)]
    message = ToolCall("id", "weather", {}).result(value)
    assert message["content"] == '[{"text": "é"}, "2020-01-02", [0, 1]]'
    assert (message["role"], message["tool_call_id"]) == ("tool", "id")


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_lenient_calls_are_never_a_problem(family):
    asked = prompt(family, tools=[WEATHER], lenient_calls=True)
    unknown = written_calls(family, ("search", {"q": "rubble"}))
    parser, _ = parse_at_every_split(asked, unknown)
    assert [(call.name, call.arguments) for call in parser.tool_calls] == [
        ("search", {"q": "rubble"})
    ]
    half = unknown[: unknown.index("ble")]
    parser, _ = parse_at_every_split(asked, half)
    assert (parser.text, parser.tool_calls, parser.problem) == (half, [], None)
