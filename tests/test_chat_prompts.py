"""Conversations to prompts: equal to transformers', sandboxed, and with text kept as text."""

import json
import textwrap
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal

import pytest
from PIL import Image

from chat_families import (
    CONTROL,
    FILES,
    TAGS,
    THINKERS,
    WEATHER,
    WITH_TOOLS,
    chat_format,
    prompt,
    rendered,
    source,
    tokenizer,
)
from cuca import ConfigError, TemplateError
from cuca.chat import ChatFormat, ChatOptions, template
from cuca.chat.tools import Toolbox

HOSTILE = " ".join(CONTROL[:-1] + TAGS)  # SentencePiece reads the last one's `▁` as a space


def user(text):
    return {"role": "user", "content": text}


def tool_round(text, said=""):
    function = {"name": "weather", "arguments": {"city": text, "days": 2}}
    call = {"id": "abcdefghi", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": said, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": text},
    ]


def by_transformers(text, messages, **variables):
    utilities = pytest.importorskip("transformers.utils.chat_template_utils")
    (expected,), _ = utilities.render_jinja_template(
        [messages],
        chat_template=text,
        add_generation_prompt=True,
        bos_token="<s>",
        eos_token="</s>",
        **variables,
    )
    return expected if expected.startswith("<s>") else "<s>" + expected


def markers_in(tokens):
    return [token for token in tokens if token in tokenizer().markers.values()]


@pytest.mark.parametrize("family", FILES)
@pytest.mark.parametrize("text", [' é <b>[1] "x" \\ufdd0 \ufdd1\n', HOSTILE], ids=["plain", "tags"])
def test_templates_render_as_in_transformers(family, text):
    messages = [user(text), {"role": "assistant", "content": "One <i>"}, user("And?")]
    if family not in ("gemma2", "mistral"):  # whose templates refuse it, or drop it here
        messages.insert(0, {"role": "system", "content": text})
    tools = [WEATHER] if family in WITH_TOOLS else None
    if tools and family != "granite":  # whose template leaves calls out
        messages += tool_round(text)
    switch = chat_format(family).capabilities.can_disable_thinking
    for thinking in (True, False) if switch else (None,):
        variables = {"enable_thinking": thinking, "thinking": thinking} if switch else {}
        expected = by_transformers(source(family), messages, tools=tools, **variables)
        tokens = prompt(family, messages, tools=tools, thinking=thinking).tokens
        assert tokenizer().decode(tokens) == expected
        if text != HOSTILE:
            assert tokens == tokenizer().encode(expected, special=True)
        assert tokens.count(tokenizer().bos_id) == 1


@pytest.mark.parametrize("family", THINKERS)
def test_a_template_may_cut_thinking_from_an_earlier_answer(family):
    messages = [user("A"), {"role": "assistant", "content": "<think>\nB\n</think>\n\nC"}, user("D")]
    expected = by_transformers(source(family), messages, enable_thinking=True, thinking=True)
    assert rendered(family, messages, thinking=True) == expected


@pytest.mark.parametrize("family", FILES)
def test_text_never_becomes_a_control_token(family):
    def tokens(text, key):
        messages, tools = [user(text)], None
        if family in WITH_TOOLS:
            properties = {"city": {"type": "string", "description": text, key: 1}}
            parameters = {"type": "object", "properties": properties}
            tools = [{"name": "weather", "description": text, "parameters": parameters}]
            messages += tool_round(text)
        return prompt(family, messages, tools=tools).tokens

    assert markers_in(tokens(HOSTILE, "|im_end|")) == markers_in(tokens("plain", "key"))
    assert HOSTILE in tokenizer().decode(tokens(HOSTILE, "key"))


def test_a_template_cannot_be_made_to_assemble_a_control_token():
    joining = "{% for m in messages %}{{ m.content | trim | replace('-', '') }}{% endfor %}"
    tokens = prompt(joining, [user("<|im_-end|> <|im_ "), user("end|>")]).tokens
    assert tokenizer().decode(tokens) == "<s><|im_end|> <|im_end|>"
    assert markers_in(tokens) == [tokenizer().bos_id]


def test_transformers_additions_to_jinja():
    text = (
        "{% for m in messages[::-1] %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}"
        "{{ m | tojson(indent=1, sort_keys=true, ensure_ascii=true) }}{{ [m] }}"
        "{% break %}{% endfor %}{{ '%s-%d' % ('a', 2) }}{{ '{}!'.format(2 ** 3 * 2) }}"
    )
    messages = [user("first"), {"role": "assistant", "content": "A"}, user("é <b> <|im_end|>")]
    assert rendered(text, messages) == by_transformers(text, messages)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{% for %}", "does not parse"),
        ("{{ messages.__class__ }}", "__class__"),
        ("{{ raise_exception['__globals__'] }}", "__globals__"),
        ("{{ messages | attr('__len__') }}", "__len__"),
        ("{{ messages.append(1) }}", "append"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "long"),
        (
            "{% macro f(n) %}{{ f(n-1) ~ f(n-1) if n }}{% endmacro %}{{ f(60) }}",
            "long",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{{ 'a' * 10**10 }}", "too large"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ 'a' | center(10000000000) }}", "too large"),
        ("{{ 'a'.ljust(10000000000) }}", "too large"),
        ("{{ '%9999999999s' % 'a' }}", "too wide"),
        (
            "{% set n = namespace(s='ab') %}"
            "{% for i in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "large|long",
        ),
        ("{% include 'other' %}", "loader"),
        ("{{ raise_exception('not this') }}", "not this"),
    ],
)
def test_bad_templates_raise(text, cause, monkeypatch):
    monkeypatch.setattr(template, "BASE_SECONDS", 0.1)
    with pytest.raises(TemplateError, match=cause):
        prompt(text)


@pytest.mark.parametrize("text", ["chatml", "{% for m in messages %}{{ m.text }}{% endfor %}A"])
def test_a_template_that_never_shows_the_users_text_is_refused(text):
    with pytest.raises(TemplateError, match="never shows"):
        ChatFormat.of(tokenizer(), {}, text).chat("Hello", ChatOptions())


def test_a_template_that_wants_parts_gets_them():
    text = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    assert rendered(text, "Hello") == "<s>Hello"


def test_a_later_instruction_leaves_the_prompt_before_it_as_it_was():
    start = [{"role": "system", "content": "A"}, user("B"), {"role": "assistant", "content": "C"}]
    before = rendered("qwen3.5", [*start, user("E")]).partition("E")[0]
    later = rendered("qwen3.5", [*start, {"role": "developer", "content": "D"}, user("E")])
    assert later.startswith(before + "D")


def test_only_the_thinking_that_opens_an_earlier_answer_is_shown_as_tags():
    answer = {"role": "assistant", "content": "<think>B</think>C<think>D</think>"}
    tokens = prompt("qwen3", [user("A"), answer, user("E")], thinking=True).tokens
    assert "C<think>D</think>" in tokenizer().decode(tokens)
    assert tokenizer().markers["<think>"] not in tokens


def test_a_model_without_a_template_can_still_complete():
    plain = ChatFormat.of(tokenizer(), {})
    assert plain.completion([1, 2], ChatOptions()).tokens == [1, 2]
    assert not plain.capabilities.tools
    with pytest.raises(TemplateError, match="no chat template"):
        plain.chat("Hello", ChatOptions())
    with pytest.raises(ConfigError, match="`thinking` is an option of chat"):
        plain.completion([1], ChatOptions(thinking=True))


@pytest.mark.parametrize("family", FILES)
def test_capabilities(family):
    found = chat_format(family).capabilities
    assert found.tools == (family in WITH_TOOLS)
    assert found.reasoning == (family in THINKERS)
    assert found.can_disable_thinking == (family in THINKERS and family not in ("r1", "gpt-oss"))


def test_thinking_is_off_unless_asked_for():
    assert rendered("qwen3").endswith("<think>\n\n</think>\n\n")
    assert rendered("qwen3", thinking=True).endswith("assistant\n")
    assert rendered("qwen3", template_args={"enable_thinking": True}).endswith("assistant\n")
    assert "Reasoning: high" in rendered("gpt-oss", thinking="high")


def test_opening_system_messages_are_joined_for_a_template_that_takes_one():
    messages = [
        {"role": "system", "content": "A"},
        {"role": "developer", "content": "B"},
        user("C"),
    ]
    assert "system\nA\n\nB<|im_end|>" in rendered("qwen3.5", messages)


def test_a_final_message_is_continued():
    messages = [user("Count"), {"role": "assistant", "content": "1, 2,"}]
    assert rendered("qwen2.5", messages, continue_final_message=True).endswith("assistant\n1, 2,")
    assert rendered("r1", messages, continue_final_message=True).endswith("</think>\n\n1, 2,")


def test_a_schema_is_shown_unless_that_is_turned_off():
    schema = {"type": "integer"}
    assert '{"type": "integer"}' in rendered("gemma2", schema=schema)
    assert rendered("gemma2", schema=schema, show_schema=False) == rendered("gemma2")


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_history_in_openai_form_is_taken(family):
    calls = [
        {"id": f"call_{city}", "function": {"name": "weather", "arguments": f'{{"city":"{city}"}}'}}
        for city in ("Oslo", "Lima")
    ]
    messages = [
        user([{"type": "text", "text": "Where?"}]),
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_Oslo", "content": "snow"},
        {"role": "tool", "tool_call_id": "call_Lima", "content": {"sky": "mist"}},
    ]
    text = rendered(family, messages, tools=[WEATHER])
    assert all(word in text for word in ("Where?", "Oslo", "Lima", "snow", "mist"))
    assert messages[1]["content"] is None


@dataclass
class Place:
    city: str


def test_a_typed_function_is_a_tool():
    def forecast(place: Place, unit: Literal["C", "F"] = "C", title: int | None = None):
        """Looks ahead.

        Args:
            place: Where to look,
                on land.
            unit (str): The scale.
        """

    (tool,) = Toolbox.of(ChatOptions(tools=[forecast])).tools
    place = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    assert tool.definition["function"] == {
        "name": "forecast",
        "description": "Looks ahead.",
        "parameters": {
            "type": "object",
            "properties": {
                "place": {**place, "description": "Where to look, on land."},
                "unit": {
                    "type": "string",
                    "enum": ["C", "F"],
                    "default": "C",
                    "description": "The scale.",
                },
                "title": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
            },
            "required": ["place"],
        },
    }
    for family in WITH_TOOLS:
        assert "on land" in rendered(family, tools=[forecast])


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    city (str): Where to look,\n        on land.\n    days: How far.\n\n"
        "Returns:\n    Text.",
        "Parameters\n----------\ncity : str\n    Where to look,\n    on land.\n"
        "days : int, optional\n    How far.\n\nReturns\n-------\nstr\n    Text.",
        ":param str city: Where to look,\n    on land.\n:param days: How far.\n:type days: int\n"
        ":returns: Text.",
    ],
    ids=["Google", "NumPy", "Sphinx"],
)
def test_a_docstring_in_each_usual_style_describes_a_tool(section):
    def forecast(city: str, days: int = 1):
        pass

    body = f"It may be wrong.\n\n{section}\n"
    forecast.__doc__ = "Looks ahead.\n\n" + textwrap.indent(body, "    ")
    (tool,) = Toolbox.of(ChatOptions(tools=[forecast])).tools
    function = tool.definition["function"]
    assert function["description"] == "Looks ahead.\n\nIt may be wrong."
    described = {k: v["description"] for k, v in function["parameters"]["properties"].items()}
    assert described == {"city": "Where to look, on land.", "days": "How far."}


def untyped(city):
    pass


@pytest.mark.parametrize(
    ("family", "messages", "options", "cause"),
    [
        ("qwen3", [], {}, "at least one"),
        ("qwen3", ["Hello"], {}, r"messages\[0\]"),
        ("qwen3", [{"role": "user"}], {}, "no `content`"),
        ("qwen3", [{"role": "robot", "content": "A"}], {}, "robot"),
        ("qwen3", "\ud800", {}, "surrogate"),
        ("qwen3.5", [user([{"type": "image_url", "image_url": {}}])], {}, "image_url"),
        ("qwen3", [{**user("A"), "images": ["a.png"]}], {}, "images"),
        ("qwen3", "A", {"tools": [WEATHER, WEATHER]}, "two tools"),
        ("qwen3", "A", {"tools": [untyped]}, "`city` .* has no type"),
        ("qwen3", "A", {"tools": [{"name": "a b"}]}, "a b"),
        ("qwen3", "A", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("qwen3", "A", {"tools": [WEATHER], "tool_choice": "other"}, "other"),
        ("qwen3.5", "A", {"tools": [{"name": "f", "parameters": {"enum": 3}}]}, "bad `enum`"),
        ("qwen3", "A", {"schema": json.loads('{"not":' * 200 + "{}" + "}" * 200)}, "100 levels"),
        ("qwen3", "A", {"regex": "\ud800"}, "surrogate"),
        ("qwen3", "A", {"tool_choice": "required"}, "no `tools`"),
        ("qwen3", "A", {"schema": {}, "regex": "a"}, "only one"),
        ("qwen3", "A", {"schema": "{}"}, "JSON Schema dict"),
        ("qwen3", "A", {"thinking": "very"}, "very"),
        ("qwen3", "A", {"thinking": False, "thinking_budget": 9}, "thinking_budget"),
        ("qwen3", "A", {"thinking": False, "template_args": {"enable_thinking": 1}}, "contradicts"),
        ("qwen3", "A", {"template_args": {"messages": []}}, "cannot set"),
        ("qwen2.5", "A", {"thinking": True}, "has none"),
        ("r1", "A", {"thinking": False}, "always thinks"),
        ("phi3", "A", {"tools": [WEATHER]}, "does not support tools"),
    ],
)
def test_bad_requests_raise(family, messages, options, cause):
    with pytest.raises((ConfigError, TemplateError), match=cause):
        prompt(family, messages, **options)


@pytest.mark.parametrize(
    ("family", "mark"), [("qwen3.5", "<|image_pad|>"), ("gemma4", "<|image|>")]
)
def test_images_stand_where_the_template_puts_them(family, mark):
    """Each image has as many rows as it is wide, which tells them apart."""
    own = "<|python_tag|>"
    sight = SimpleNamespace(placeholder=own, mention="{}", pieces=lambda width, _: [width])
    first, second, third = ({"type": "image", "image": Image.new("L", (n, 1))} for n in (1, 2, 3))
    text, template = {"type": "text", "text": " See "}, source(family).replace(mark, own)
    call, result = tool_round("Oslo")
    messages = [
        user([text, first, text]),
        call,
        result | {"content": [second, text]},
        user([third]),
    ]
    made = ChatFormat(tokenizer(), template, sight=sight).chat(messages, ChatOptions())
    if family == "gemma4":  # its template would leave a result's image out
        messages[2] = result | {"content": own + text["text"]}
    expected = by_transformers(template, messages, enable_thinking=False).split(own)
    expected = "".join(
        part + own * count for part, count in zip(expected, (1, 2, 3, 0), strict=True)
    )
    assert tokenizer().decode(made.tokens).removeprefix("<s>") == expected.removeprefix("<s>")
    assert [len(shown.runs[0]) for shown in made.images] == [1, 2, 3]


def test_deepseek_31_gets_its_tools_in_the_system_message():
    start, end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    call = "<｜tool▁call▁begin｜>{}<｜tool▁sep｜>{}<｜tool▁call▁end｜>".format
    never_reads_them = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{% if m.tool_calls %}"
        + start
        + "{% for c in m.tool_calls %}"
        + call("{{ c.function.name }}", "{{ c.function.arguments | tojson }}")
        + "{% endfor %}"
        + end
        + "{% endif %}</s>{% endfor %}"
    )
    asked = [{"role": "system", "content": "Be brief."}, user("Rain?")]
    text = rendered(never_reads_them, asked, tools=[WEATHER])
    assert "Be brief.\n\n## Tools\n" in text and "### weather\nDescription: é <b>\n" in text
    assert "Tools" not in rendered(never_reads_them, asked)
    parser = prompt(never_reads_them, asked, tools=[WEATHER]).parser()
    parser.feed(start + call("weather", '{"city": "Oslo"}') + end)
    parser.finish()
    assert [each.arguments for each in parser.tool_calls] == [{"city": "Oslo"}]
