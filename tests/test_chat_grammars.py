"""Grammars, run by llguidance: what they admit, what they refuse, and that the parser agrees."""

from typing import Annotated, Literal

import pydantic
import pytest

from chat_families import (
    ONE_CALL,
    THINKERS,
    WEATHER,
    WITH_TOOLS,
    admits,
    parse,
    prompt,
    wander,
    written_answer,
    written_calls,
    written_thought,
)

pytestmark = pytest.mark.parametrize("markers", [True, False], ids=["tokens", "bytes"])

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


class Tree(pydantic.BaseModel):
    kind: Literal["oak", "elm"]
    twigs: Annotated[list["Tree"], pydantic.Field(max_length=2)] = []


def plant(
    tree: Tree,
    code: Annotated[str, pydantic.Field(pattern="^[a-c]{2}$")],
    depth: Annotated[int, pydantic.Field(ge=1, le=9)] | None = None,
    wet: bool = False,
):
    """Plants it."""


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_tool_choice(family, markers):
    oslo, oak = (
        ("weather", {"city": "}Oslo\n<", "days": 2}),
        ("plant", {"tree": {"kind": "oak"}, "code": "ab"}),
    )
    one, other, two = (written_calls(family, *c) for c in ([oslo], [oak], [oslo, oak]))
    text, several = written_answer(family, "No <need> {"), family not in ONE_CALL
    wrong = [
        written_calls(family, call)
        for call in [("weather", {"days": 2}), ("weather", {"city": "A", "days": "x"}), ("f", {})]
    ]

    def admitted(**options):
        asked = prompt(family, markers=markers, tools=[WEATHER, plant], **options)
        assert not any(admits(asked, markers, call) for call in wrong)
        return [admits(asked, markers, reply) for reply in (text, one, other, two)]

    assert prompt(family, markers=markers, tools=[WEATHER]).grammar is None
    assert admitted(tool_choice="required") == [False, True, True, several]
    assert admitted(tool_choice="none") == [True, False, False, False]
    assert admitted(tool_choice=plant) == [False, False, True, False]
    assert admitted(tool_choice=WEATHER) == [False, True, False, False]
    assert admitted(parallel_tool_calls=False) == [True, True, True, False]


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_whatever_a_required_call_may_be_is_valid(family, markers):
    asked = prompt(family, markers=markers, tools=[plant], tool_choice=plant)
    texts = [text for seed in range(12) if (text := wander(asked, markers, seed))]
    assert texts
    for text in texts:
        parser, _ = parse(asked, text)
        assert parser.problem is None
        (call,) = parser.tool_calls
        pydantic.validate_call(plant)(**call.arguments)


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_with_tools_a_reply_is_calls_or_a_valid_answer(family, markers):
    asked = prompt(family, markers=markers, tools=[WEATHER], schema=NUMBER)
    assert admits(asked, markers, written_calls(family, ("weather", {"city": "A"})))
    assert admits(asked, markers, written_answer(family, '{"n": 1}'))
    assert not admits(asked, markers, written_answer(family, "Hello"))
    named = prompt(family, markers=markers, tools=[WEATHER], schema={"required": ["name"]})
    assert admits(named, markers, written_calls(family, ("weather", {"city": "A"})))
    assert admits(named, markers, written_answer(family, '{"name": "wet", "age": 3}'))


@pytest.mark.parametrize("family", THINKERS)
@pytest.mark.parametrize(
    ("option", "answer"),
    [
        ({"schema": NUMBER}, '{"n": 1}'),
        ({"regex": " a/b\n\\d"}, " a/b\n1"),
        ({"grammar": 'start: "x"+ // comment'}, "xx"),
    ],
)
def test_a_constraint_leaves_thinking_free(family, markers, option, answer):
    asked = prompt(family, markers=markers, thinking=True, **option)
    thought = written_thought(family, "Any <text> {")
    text = thought + written_answer(family, answer)
    assert admits(asked, markers, text)
    assert not admits(asked, markers, thought + written_answer(family, "Hello"))
    parser, _ = parse(asked, text)
    assert (parser.thinking, parser.text) == ("Any <text> {", answer)
    if family not in ("r1", "gpt-oss"):
        off = prompt(family, markers=markers, **option)
        assert admits(off, markers, answer) and not admits(off, markers, text)


@pytest.mark.parametrize("family", THINKERS)
@pytest.mark.parametrize("budget", [0, 20])
def test_thinking_ends_at_its_budget(family, markers, budget):
    asked = prompt(family, markers=markers, thinking=True, thinking_budget=budget)
    answer = written_answer(family, "So.")
    assert admits(asked, markers, written_thought(family, "a" * budget) + answer)
    assert not admits(asked, markers, written_thought(family, "a" * (budget + 1)) + answer)


def test_white_space_is_bounded(markers):
    asked = prompt("gemma2", markers=markers, schema=NUMBER)
    assert admits(asked, markers, '{"n":1}')
    assert not admits(asked, markers, '{"n":  1}')


def test_granite_thinks_when_asked_even_where_its_template_does_not_ask(markers):
    asked = prompt("granite", markers=markers, thinking=True, tools=[WEATHER])
    assert admits(asked, markers, "<think>A</think>B") and not admits(asked, markers, "B")
