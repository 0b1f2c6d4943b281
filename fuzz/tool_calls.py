"""Fuzzes the parsers of replies with atheris: python fuzz/tool_calls.py CORPUS [libFuzzer flags].

An input is three bytes (the family, the request's options, the size of the pieces) and the reply.
"""

import json
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["cuca.chat"]):
    from cuca.chat import ChatOptions, OutputParser, Text, Thinking, ToolCall, ToolCallDelta
    from cuca.chat.shape import Shape
    from cuca.chat.syntax import syntax_of, thought_of
    from cuca.chat.tools import Toolbox

ARGUMENTS = '{"text": "é\\n}", "count": -3, "items": [{"a": [1.5, null]}], "any": true}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
# What tells each family's template, and a reply that the search starts from.
FAMILIES = {
    "<tool_call> think>": f"<think>a</think>\n\nb<tool_call>\n{CALL}\n</tool_call>",
    "<function= <parameter= think>": (
        "<think>a</think><tool_call>\n<function=f>\n<parameter=text>\nb\n</parameter>\n"
        '<parameter=any>\n[1, "a"]\n</parameter><parameter=count>3</parameter>\n'
        "</function>\n</tool_call>"
    ),
    "<|tool_call>call: <|channel>thought": (
        '<|channel>thought\na<channel|><|tool_call>call:f{text:<|"|>b<|"|>,"count":3,'
        'items:[{a:None},"b"]}<tool_call|>'
    ),
    "<|channel|>analysis <|message|>": (
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.f<|message|>{ARGUMENTS}<|call|><|channel|>final<|message|>b<|return|>"
    ),
    "[TOOL_CALLS] [THINK]": f"[THINK]a[/THINK][TOOL_CALLS][{CALL}, {CALL}]",
    "[TOOL_CALLS] [ARGS]": f"a[TOOL_CALLS]f[CALL_ID]b[ARGS]{ARGUMENTS}",
    "<|tool|> <|/tool|>": f"<|tool_call|>[{CALL}]<|/tool_call|>",
    "<|tool_call|> <response></response>": (
        f"<think>a</think><response>b</response><|tool_call|>[{CALL}]"
    ),
    "<|start_header_id|> ipython": (
        f'{CALL}; <|python_tag|>{{"type": "function", "name": "g", "parameters": "{{}}"}}'
    ),
}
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
    ChatOptions(),
]
SHAPES = [
    [
        Shape(
            syntax_of(signs), options, Toolbox.of(options), thought_of(signs), True, False, inside
        )
        for inside in (False, True)
        for options in OPTIONS
    ]
    for signs in FAMILIES
]


def read(shape, pieces, cut):
    """All that a caller learns of a reply, after checking that its events add up to that."""
    parser = OutputParser(shape)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut)
    for kind, whole in (Text, parser.text), (Thinking, parser.thinking):
        assert "".join(event.text for event in events if isinstance(event, kind)) == whole
    assert [event for event in events if isinstance(event, ToolCall)] == parser.tool_calls
    deltas = [event for event in events if isinstance(event, ToolCallDelta)]
    for index, call in enumerate(parser.tool_calls):
        streamed = "".join(delta.arguments for delta in deltas if delta.index == index)
        assert json.loads(streamed) == call.arguments  # as strictly as a client reads it
    json.dumps(parser.message, ensure_ascii=False, allow_nan=False).encode()
    calls = [(call.name, call.arguments) for call in parser.tool_calls]
    return parser.text, parser.thinking, calls, parser.problem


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
        for family, reply in enumerate(FAMILIES.values()):
            (corpus / f"seed-{family}").write_bytes(bytes([family, 0, 6]) + reply.encode())
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
