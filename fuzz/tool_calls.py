"""Fuzzes the parsers of replies with atheris: python fuzz/tool_calls.py CORPUS [libFuzzer flags].

An input is three bytes (the family, the request's options, the size of the pieces) and the reply.
"""

import json
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["cuca.chat"]):
    from cuca.chat import ChatOptions, OutputParser, Text, Thinking, ToolCall, ToolCallDelta
    from cuca.chat.parsing import output
    from cuca.chat.shape import Shape
    from cuca.chat.syntax.frame import ID, INDEX, Frame, Notation, Parameters
    from cuca.chat.syntax.layouts import HARMONY, INKLING, MUSE, Syntax, Thought
    from cuca.chat.tools import Toolbox

output.HELD_CHARACTERS = 40  # so that short inputs are streamed too
ARGUMENTS = {"text": 'é\n}"', "count": -3, "items": [{"a": [1.5, None]}, "b"], "any": True}
CALLS = [{"name": "f", "arguments": ARGUMENTS}, {"name": "g", "arguments": {}}]
JSON, NAME, MIDDLE = json.dumps(ARGUMENTS), '{"name": "', '", "arguments": '
THINK = Thought("<think>", "</think>", "\n\n")


def each(start, middle, end, arguments=Notation()):  # noqa: B008
    return Frame(start, middle, end, end + start, arguments)


def tagged(before, link, after, other=None):
    return Parameters(before, link, after, other or link)


# One frame of each kind that templates give.
FRAMES = [
    each("<tool_call>\n" + NAME, MIDDLE, "}\n</tool_call>"),
    Frame("[TOOL_CALLS][" + NAME, MIDDLE, "}]", "}, " + NAME),
    Frame(NAME, '", "parameters": ', "}"),
    Frame('<|tools|>[{"', '": ', "}]<|/tools|>", '}, {"'),
    each("[TOOL_CALLS]", f"[CALL_ID]{ID}[ARGS]", ""),
    each("<|begin|>functions.", f":{INDEX}<|arguments|>", "<|done|>"),
    each("<|begin|>function<|name|>", "\n```json\n", "\n```<|done|>"),
    Frame("<|call|>[", "", "]<|done|>", ", ", Notation(python=True)),
    each(
        "<tool_call>\n<function=",
        ">",
        "\n</function>\n</tool_call>",
        tagged("\n<parameter=", ">\n", "\n</parameter>"),
    ),
    each("<tool_call>", "", "</tool_call>", tagged("<key>", "</key><value>", "</value>")),
    each(
        '<invoke name="',
        '">',
        "</invoke>",
        tagged('<arg name="', '" string="true">', "</arg>", '" string="false">'),
    ),
]
# Each syntax, with a reply that the search starts from.
FAMILIES = [
    *(
        (Syntax(frame, THINK), f"<think>a</think>\n\n`b`\n{frame.written(CALLS)}")
        for frame in FRAMES
    ),
    (
        Syntax(
            each("<|tool_call>call:", "", "<tool_call|>", Notation('<|"|>')),
            Thought("<|channel>thought\n", "<channel|>"),
        ),
        '<|channel>thought\na<channel|><|tool_call>call:f{text:<|"|>b<|"|>,"count":3,'
        'items:[{a:None},"b"]}<tool_call|>',
    ),
    (
        Syntax(FRAMES[1], Thought("<think>", "</think>", "", ("<say>", "</say>")), "<a>", "</a>"),
        f"<think>a</think><say>b</say>{FRAMES[1].written(CALLS)}",
    ),
    (
        HARMONY,
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.f<|message|>{JSON}<|call|><|channel|>final<|message|>b<|return|>",
    ),
    (
        MUSE,
        f" to=self<|message|>a<|eom|><|start|>assistant to=f<|message|>{MUSE.frame.written(CALLS)}",
    ),
    (
        INKLING,
        "<|content_text|>a<|end_message|><|message_model|>f<|content_invoke_tool_json|>"
        f"{INKLING.frame.written(CALLS[:1])}<|end_message|>",
    ),
]
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "items": {"type": "array"},
    "any": {"anyOf": [{"enum": ["a", 1]}, {"type": ["boolean", "array"]}]},
}
TOOLS = [{"name": "f", "parameters": {"properties": PROPERTIES}}, {"name": "g"}]
OPTIONS = [
    ChatOptions(tools=TOOLS),
    ChatOptions(tools=TOOLS, parallel_tool_calls=False),
    ChatOptions(tools=TOOLS, regex=".*"),
    ChatOptions(tools=TOOLS, lenient_calls=True),
    ChatOptions(),
]
SHAPES = [
    [
        Shape(syntax, options, Toolbox.of(options), True, False, inside)
        for inside in (False, True)
        for options in OPTIONS
    ]
    for syntax, _ in FAMILIES
]


def read(shape, pieces, cut):
    """All that a caller learns of a reply, after checking that its events add up to that."""
    parser = OutputParser(shape)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut)
    sent = parser.text.removesuffix(parser.unsent)
    for kind, whole in (Text, sent), (Thinking, parser.thinking):
        assert "".join(event.text for event in events if isinstance(event, kind)) == whole
    assert [event for event in events if isinstance(event, ToolCall)] == parser.tool_calls
    deltas = [event for event in events if isinstance(event, ToolCallDelta)]
    for index, call in enumerate(parser.tool_calls):
        streamed = "".join(delta.arguments for delta in deltas if delta.index == index)
        assert json.loads(streamed) == call.arguments  # as strictly as a client reads it
    for piece, start in parser.pieces:
        assert start is None or "".join(pieces).startswith(piece, start)
    assert not (shape.options.lenient_calls and parser.problem)
    json.dumps(parser.message, ensure_ascii=False, allow_nan=False).encode()
    calls = [(call.name, call.arguments) for call in parser.tool_calls]
    return parser.text, parser.thinking, calls, parser.problem, parser.unsent


def check(data):
    if len(data) < 3:
        return
    shapes = SHAPES[data[0] % len(SHAPES)]
    shape, cut, size = shapes[data[1] % len(shapes)], data[1] > 127, 1 + data[2] % 16
    text = data[3:].decode(errors="replace")
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    whole, streamed = read(shape, [text], cut), read(shape, pieces, cut)
    assert whole == streamed, (text, whole, streamed)


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    if not corpus.exists():
        corpus.mkdir(parents=True)
        for family, (_, reply) in enumerate(FAMILIES):
            (corpus / f"seed-{family}").write_bytes(bytes([family, 0, 6]) + reply.encode())
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
