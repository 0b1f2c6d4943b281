"""Tools' schemas as pydantic, zod and MCP servers write them, in each kind of syntax."""

import itertools

import pytest

from chat_families import admits, parse, prompt, wander, written_calls
from cuca import ConfigError

jsonschema = pytest.importorskip("jsonschema")
pytestmark = pytest.mark.parametrize("family", ["qwen3", "qwen3-coder", "gemma4", "llama3"])

DIGIT = {"type": "integer", "minimum": 1, "maximum": 4}
SHORT = {"type": "string", "maxLength": 3}
NODE = {
    "type": "object",
    "properties": {
        "n": DIGIT,
        "next": {"anyOf": [{"$ref": "#/definitions/A%20b"}, {"type": "null"}]},
    },
    "required": ["n"],
}


def of(value, **more):
    return {"type": "object", "properties": {"v": value}, "required": ["v"], **more}


def pet(kind):
    return {"properties": {"kind": {"const": kind}, kind: DIGIT}, "required": ["kind", kind]}


def asked(family, schema, strict=True, markers=True):
    tools = [{"name": "f", "parameters": schema, "strict": strict}]
    return prompt(family, markers=markers, tools=tools, tool_choice="f")


STRICT = {
    "root": {"$ref": "#/definitions/A%20b", "definitions": {"A b": NODE}},
    "sibling": {"properties": {"a": DIGIT, "b": {"$ref": "#/properties/a"}}, "required": ["b"]},
    "both": {"allOf": [of(DIGIT), of({"minimum": 3}), {"properties": {"w": {"type": "boolean"}}}]},
    "either": {"anyOf": [pet("cat"), pet("dog")]},
    "tagged": of({"oneOf": [pet("cat"), pet("dog")]}),
    "digits": of({"anyOf": [{"type": "string", "pattern": r"^\d\d$"}, DIGIT]}),
    "text_or_list": of({"anyOf": [SHORT, {"type": "array", "items": DIGIT, "maxItems": 2}]}),
    "mixed": of({"enum": ["1", 2, None, "true"]}),
    "titled": of({"oneOf": [{"const": value, "title": "A"} for value in ("a", 1, "b", 2)]}),
    "pair": of({"type": "array", "prefixItems": [DIGIT, SHORT], "items": False}),
    "map": of(
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": DIGIT}
    ),
    "branches": of({"type": "string", "pattern": "^a|b$", "maxLength": 3}),
    "date": of({"type": "string", "format": "date"}),
    "uuid": of({"type": "string", "format": "uuid"}),
}


@pytest.mark.parametrize("name", STRICT)
def test_whatever_a_strict_call_may_be_is_valid(family, name):
    schema, made = STRICT[name], 0
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    for markers, seed in itertools.product((True, False), range(4)):
        request = asked(family, schema, markers=markers)
        if text := wander(request, markers, seed):
            parser, _ = parse(request, text)
            (call,) = parser.tool_calls
            validator.validate(call.arguments)
            made += 1
    assert made


@pytest.mark.parametrize(
    ("pattern", "fits", "misfits"),
    [
        ("b", ["b", "abc"], ["a"]),
        ("^a|b$", ["ax", "xb"], ["xa", "bx"]),
        ("(^a$)|(^b$)", ["a", "b"], ["ab"]),
        (r"^\d\w$", ["1a"], ["٣a", "1é"]),
        (r"^[\w-.]\<.$", ["-<x"], ["a<\r", "!<x"]),
    ],
)
def test_a_pattern_means_what_it_does_in_json_schema(family, pattern, fits, misfits):
    request = asked(family, of({"type": "string", "pattern": pattern}))
    calls = (written_calls(family, ("f", {"v": text})) for text in fits + misfits)
    assert [admits(request, True, call) for call in calls] == [t in fits for t in fits + misfits]


@pytest.mark.parametrize("strict", [True, False])
def test_arguments_come_in_any_order_but_once(family, strict):
    request = asked(family, {"properties": dict.fromkeys("abc", DIGIT), "required": ["b"]}, strict)

    def admitted(keys):
        text = written_calls(family, ("f", {f"K{i}": 1 for i in range(len(keys))}))
        for i, key in enumerate(keys):
            text = text.replace(f"K{i}", key)
        return admits(request, True, text)

    assert all(map(admitted, ["b", "cb", "bca", "cab"]))
    assert not any(map(admitted, ["", "ac", "bb", "aba", "bd"]))


def test_an_object_of_many_members(family):
    keys = [f"k{i:03}" for i in range(150)]
    request = asked(family, {"properties": dict.fromkeys(keys, DIGIT), "required": keys[:70]})
    for given, right in ((keys[:70], True), (keys, True), (keys[1:], False), (keys[:69], False)):
        assert admits(request, True, written_calls(family, ("f", dict.fromkeys(given, 1)))) == right


@pytest.mark.parametrize(
    ("value", "given"),
    [
        ({"type": "array", "uniqueItems": True}, [1]),
        ({"type": "string", "pattern": "^(?!x)"}, "a"),
        ({"not": {"type": "null"}}, 1),
        ({"oneOf": [DIGIT, {"type": "number"}]}, 0.5),
        ({"$ref": "https://example.com/a"}, 1),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, {}),
    ],
)
def test_only_a_strict_tool_fails_for_what_a_grammar_lacks(family, value, given):
    with pytest.raises(ConfigError, match=r"strict tool `f`.*cannot be enforced"):
        asked(family, of(value))
    assert admits(asked(family, of(value), False), True, written_calls(family, ("f", {"v": given})))


def test_a_value_is_typed_through_references_and_unions(family):
    schema = {
        "allOf": [{"$ref": "#base"}, {"properties": {"code": {"type": ["string", "null"]}}}],
        "$defs": {"Base": {"$anchor": "base", **of({"oneOf": [{"items": DIGIT}, {"enum": [7]}]})}},
    }
    request = prompt(family, tools=[{"name": "f", "parameters": schema}])
    for given in ({"code": "12", "v": [1]}, {"code": None, "v": 7}):
        parser, _ = parse(request, written_calls(family, ("f", given)))
        assert [call.arguments for call in parser.tool_calls] == [given]


def test_a_quoted_opener_stays_text_under_a_grammar(family):
    request = prompt(family, tools=[{"name": "f"}], parallel_tool_calls=False)
    text = f"It opens with `{request.shape.syntax.frame.opener}` and a name."
    assert admits(request, True, text) and parse(request, text)[0].text == text
