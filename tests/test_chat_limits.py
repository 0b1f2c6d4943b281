"""A request past a limit is refused in few words, and any other costs no more than its size."""

import pytest

from chat_families import WITH_TOOLS, parse, prompt, rendered, written_calls
from cuca import ConfigError
from cuca import _limits as limits
from cuca.chat.interrupt import Interrupted, interruptible

HI = {"role": "user", "content": "Hi"}
PART = {"type": "text", "text": ""}


def wide(count):
    return {"properties": {f"p{i}": {"type": "string"} for i in range(count)}}


@pytest.mark.parametrize(
    ("limit", "request_of"),
    [
        (limits.MESSAGES, lambda n: {"messages": [1] * n}),
        (limits.PARTS, lambda n: {"messages": [{**HI, "content": [PART] * n}]}),
        (limits.TEXT, lambda n: {"messages": "a" * n}),
        (limits.TOKEN_NAMES, lambda n: {"messages": "<s>" * n}),
        (limits.VALUES, lambda n: {"template_args": {"a": [0] * n}}),
        (limits.NAME, lambda n: {"messages": [{**HI, "name": "a" * n}]}),
        (limits.TOOLS, lambda n: {"tools": [{}] * n}),
        (limits.NAME, lambda n: {"tools": [{"name": "a" * n}]}),
        (limits.PROPERTIES, lambda n: {"tools": [{"name": "f", "parameters": wide(n)}]}),
        (limits.PROPERTIES, lambda n: {"schema": {"items": wide(n)}}),
        (limits.SCHEMA_VALUES, lambda n: {"schema": {"enum": [0] * n}}),
        (limits.SCHEMA_TEXT, lambda n: {"tools": [{"name": "f", "description": "a" * n}]}),
        (limits.GRAMMAR, lambda n: {"regex": "a" * n}),
    ],
)
def test_each_limit_is_named(limit, request_of):
    with pytest.raises(ConfigError, match=f"{limit.most:,} {limit.unit}") as raised:
        prompt("qwen3", **request_of(limit.most + 1))
    assert len(str(raised.value)) < 200


def test_tools_past_what_a_grammar_can_hold_are_left_free_unless_strict(monkeypatch):
    monkeypatch.setattr("cuca.chat.grammar.values._MAX_RULES", 20)
    tools = [{"name": f"f{i}", "parameters": wide(20)} for i in range(3)]
    grammar = prompt("qwen3", tools=tools, tool_choice="required").grammar
    assert grammar.count("p19") == 1 and "f2" in grammar
    with pytest.raises(ConfigError, match="limit of 20 rules"):
        prompt("qwen3", tools=[{**tool, "strict": True} for tool in tools], tool_choice="required")


def checkpoints(family, messages="Hi", **options):
    """How often the work offers to stop, which grows as the work does."""
    count = []
    with interruptible(lambda: count.append(0)):
        prompt(family, messages, **options)
    return len(count)


def test_gemmas_search_for_the_last_turn_is_not_quadratic():
    turns = [HI, {"role": "assistant", "content": "A"}]
    assert checkpoints("gemma4", turns * 1000) < 12 * checkpoints("gemma4", turns * 100)


@pytest.mark.parametrize("family", ["qwen3", "gemma4"])
@pytest.mark.parametrize("link", ["properties", "anyOf", "allOf"])
def test_references_that_double_at_each_level_are_not_followed_for_ever(family, link):
    def level(number):
        below = {"$ref": f"#/$defs/d{number + 1}"}
        return {link: {"a": below, "b": below} if link == "properties" else [below, below]}

    definitions = {f"d{i}": level(i) for i in range(60)} | {"d60": {"type": "string"}}
    schema = {"properties": {"deep": {"$ref": "#/$defs/d0"}}, "$defs": definitions}
    options = {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "required"}
    assert checkpoints(family, **options) < 200_000
    assert "deep" in rendered(family, **options)


@pytest.mark.parametrize(
    "request_", [{"messages": [HI] * 999}, {"tools": [{"name": "f"}], "tool_choice": "f"}]
)
def test_the_work_can_be_stopped(request_):
    def stop():
        raise Interrupted

    with interruptible(stop), pytest.raises(Interrupted):
        prompt("qwen3", **request_)


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_call_that_is_nested_without_end_is_a_problem_or_text(family):
    asked = prompt(family, tools=[{"name": "f"}])
    parser, _ = parse(asked, written_calls(family, ("f", {"a": 7})).replace("7", "[" * 5000))
    assert parser.problem or parser.tool_calls[0].arguments == {"a": "[" * 5000}
