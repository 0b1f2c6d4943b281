"""Good calls with one slip each. A slip may cost the call, but must not change what it means."""

import json
import random
import re

import pytest

from chat_families import (
    THINKERS,
    WITH_TOOLS,
    parse,
    parse_at_every_split,
    prompt,
    written_answer,
    written_calls,
    written_thought,
)
from cuca import Text, ToolCall, ToolCallDelta
from cuca.chat.parsing.output import HELD_CHARACTERS

SPAN = {"type": "object", "properties": {"low": {"type": "integer"}, "high": {"type": "integer"}}}
FIELDS = {
    "depth": {"type": "integer"},
    "folder": {"type": "string"},
    "glob": {"type": "string"},
    "lines": SPAN,
    "skip": {"type": "array", "items": {"type": "string"}},
}
FIND = {"name": "find", "parameters": {"type": "object", "properties": FIELDS}}
FLAT = {"depth": 3, "folder": "my src", "glob": "*.py"}
NESTED = {"lines": {"high": 9, "low": 1}, "skip": ["a.py", "b"], "glob": "x"}
SYNTAXES = ["qwen3", "qwen3-coder", "llama3", "mistral", "granite", "gemma4", "gpt-oss"]

_STRUCTURE = re.compile(
    r'\n</parameter>|<(?:function|parameter)=|<[^<>\s]+>|\[[A-Z_]+\]|[][{}":,>]'
)
_WIDE = dict(zip('{}[]:,"', "｛｝［］：，”", strict=True))


def slips(text):
    """Each tag, bracket, quote and separator: left out, doubled, or in full width."""
    for found in _STRUCTURE.finditer(text):
        piece = found[0]
        for other in {"", piece * 2, _WIDE.get(piece, "")}:
            before, after = text[: found.start()], text[found.end() :]
            if other or not (before[-1:].isalnum() and after[:1].isalnum()):  # two words in one
                yield before + other + after


def calls_in(asked, text):
    (parser, events), (split, again) = parse(asked, text), parse(asked, *text)
    assert (events, parser.problem) == (again, split.problem), text
    return [(call.name, call.arguments) for call in parser.tool_calls], parser.text


@pytest.mark.parametrize("family", SYNTAXES)
@pytest.mark.parametrize("given", [[FLAT], [NESTED], [FLAT, FLAT]], ids=["flat", "nested", "two"])
def test_one_slip_keeps_the_call(family, given):
    asked, right = prompt(family, tools=[FIND]), [("find", arguments) for arguments in given]
    good = written_calls(family, *right)
    assert [text for text in slips(good) if calls_in(asked, text) != (right, "")] == []


@pytest.mark.parametrize("family", SYNTAXES)
def test_two_neighbouring_closers_may_change_places(family):
    asked, right = prompt(family, tools=[FIND]), [("find", FLAT)]
    good = written_calls(family, *right)
    closer = r"(</\w+>|<tool_call\|>|[]}])"
    swapped = re.sub(rf"{closer}(\s*){closer}$", r"\3\2\1", good)
    assert calls_in(asked, swapped) == (right, "")


@pytest.mark.parametrize(
    ("arguments", "right"),
    [
        (
            "{'glob': 'it\\'s', 'skip': ('a',), 'lines': None,}",
            {"glob": "it's", "skip": ["a"], "lines": None},
        ),
        ("{glob: “a，b”，depth＝2}", {"glob": "a，b", "depth": 2}),
        (r'{"glob": "\d+\.py"}', {"glob": r"\d+\.py"}),
        ('{"glob": "print("a", "b")", "depth": 1}', {"glob": 'print("a", "b")', "depth": 1}),
        ('{"glob": "x = {"a": 1, "depth": "c"}"}', {"glob": 'x = {"a": 1, "depth": "c"}'}),
        ('{"glob": "f(", "depth": 1', {"glob": "f(", "depth": 1}),
        ('{"glob": "a.join(", ")", "depth": 1}', {"glob": 'a.join(", ")', "depth": 1}),
        ('{"glob": "f() {}}', {"glob": "f() {}"}),
    ],
)
def test_other_languages_and_unescaped_text(arguments, right):
    text = f'<tool_call>\n{{"name": "find", "arguments": {arguments}}}\n</tool_call>'
    assert calls_in(prompt("qwen3", tools=[FIND]), text) == ([("find", right)], "")


@pytest.mark.parametrize("family", SYNTAXES)
@pytest.mark.parametrize(
    "value",
    [
        'a", "depth": 2}}',
        "x,depth:3}",
        "a}}\n</tool_call>",
        "”, ’ \\ ]",
        "",
        "\n",
        "<a>\n  <parameter>1</parameter>\n</function>\n</a>",
        "Write <parameter=depth> and </parameter> there",
        written_calls("qwen3-coder", ("find", {"depth": 1})),
    ],
)
def test_a_well_formed_value_is_never_repaired(family, value):
    right = [("find", {"folder": value, "glob": value, "skip": [value, value]})]
    assert calls_in(prompt(family, tools=[FIND]), written_calls(family, *right)) == (right, "")


@pytest.mark.parametrize("family", SYNTAXES)
def test_random_well_formed_calls_read_back_exactly(family):
    asked, rng = prompt(family, tools=[FIND]), random.Random(family)
    parts = [
        *"\"'”，,;:={}[]()\\<>/`\n 1a",
        "glob",
        "depth",
        "name",
        "null",
        "</tool_call>",
        "<|end|>",
    ]

    def text():
        return "".join(rng.choices(parts, k=rng.randrange(6)))

    for _ in range(100):
        given = {
            "folder": text(),
            "skip": [text(), text()],
            "lines": {"low": [text(), {"a": text()}]},
        }
        right = [("find", given), ("find", {"glob": text()})]
        parser, _ = parse(asked, written_calls(family, *right))
        assert [(call.name, call.arguments) for call in parser.tool_calls] == right


@pytest.mark.parametrize("family", ["qwen3", "qwen3-coder", "mistral", "gemma4"])
def test_a_quoted_marker_or_call_is_text(family):
    asked, call = prompt(family, tools=[FIND]), written_calls(family, ("find", FLAT))
    opener = re.match(r"<.*?>|\[.*?\]", call)[0]
    for said in (
        f"It opens with `{opener}` and a name.",
        f"It opens with {opener}, then a name.",
        f"{opener} is the first tag.",
        f'The tag is "{opener}"',
        f"For example:\n```\n{call}\n```\nThat is all.",
    ):
        assert calls_in(asked, said) == ([], said)
    assert calls_in(asked, f"An odd ` and `x`:\n{call}")[0] == [("find", FLAT)]


@pytest.mark.parametrize("family", [name for name in THINKERS if name in WITH_TOOLS])
def test_a_call_in_a_thought_counts_only_if_it_ends_the_reply(family):
    asked, call = prompt(family, tools=[FIND], thinking=True), written_calls(family, ("find", FLAT))
    whole = written_thought(family, "Look.\n")
    parser, _ = parse_at_every_split(asked, whole[: whole.index("Look.")] + "Look.\n" + call)
    assert ([c.arguments for c in parser.tool_calls], parser.thinking) == ([FLAT], "Look.")
    if family != "gpt-oss":  # whose headers are never part of a thought
        draft = written_thought(family, f"Perhaps\n{call}\nor not.") + written_answer(family, "No.")
        assert calls_in(asked, draft) == ([], "No.")


def test_only_a_closer_within_backticks_is_part_of_a_thought():
    parser, _ = parse_at_every_split(
        prompt("qwen3", thinking=True), "<think>Say `</think>` or `x`</think>`x`"
    )
    assert (parser.thinking, parser.text) == ("Say `</think>` or `x`", "`x`")


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_call_is_streamed_once(family):
    asked = prompt(family, tools=[FIND])
    for length, kinds in [(9, [Text]), (HELD_CHARACTERS + 99, [ToolCallDelta])]:
        text = written_calls(family, ("find", {"glob": "a" * length + "bc"}))
        half = text[: text.index("bc")]
        parser, events = parse(asked, *half, cut=True)
        assert ([event[0] for event in events], parser.text) == (kinds, half)
    parser = asked.parser()
    early = parser.feed(half)
    events = early + parser.feed(text[len(half) :]) + parser.finish()
    assert early and isinstance(events[-1], ToolCall)
    assert json.loads("".join(event.arguments for event in events[:-1])) == events[-1].arguments


@pytest.mark.parametrize("family", SYNTAXES)
def test_a_reply_cut_anywhere_gives_no_problem_and_no_partial_call(family):
    asked, right = prompt(family, tools=[FIND]), [("find", {**NESTED, "depth": 12}), ("find", FLAT)]
    good = written_calls(family, *right)
    for length in range(len(good)):
        parser, _ = parse(asked, good[:length], cut=True)
        made = [(call.name, call.arguments) for call in parser.tool_calls]
        assert (made, parser.problem) == (right[: len(made)], None), good[:length]


def test_a_strict_tool_is_not_called_from_text_that_its_grammar_left_free():
    text = written_calls("qwen3-coder", ("find", {"depth": "deep"})).removeprefix("<tool_call>\n")
    parser, _ = parse(prompt("qwen3-coder", tools=[{**FIND, "strict": True}]), text)
    assert (parser.tool_calls, parser.text) == ([], text)
