"""Qwen3-Coder and Qwen 3.5: `<function=name><parameter=key>value</parameter></function>`."""

from __future__ import annotations

import json
from typing import Any

from cuca.chat.lark import Lark, either, quoted
from cuca.chat.output import Output
from cuca.chat.reader import MalformedError, Reader, Step
from cuca.chat.schema import Schema, load_json, rewritten
from cuca.chat.syntax.base import Syntax
from cuca.chat.syntax.values import is_string, members, raw_strings, variants
from cuca.chat.tools import Tool

_END = "\n</parameter>"
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the templates write them
_KINDS: dict[type, tuple[str, ...]] = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number", "integer"),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


def _typed(text: str, choices: list[Schema]) -> Any:
    """A value carries no type of its own here, so its schema decides."""
    try:
        word = text.strip()
        value = _PYTHON_WORDS[word] if word in _PYTHON_WORDS else load_json(text)
    except ValueError as error:
        if any(map(is_string, choices)):
            return text
        raise MalformedError(f"{text!r} is not of its parameter's type") from error
    kinds = _KINDS.get(type(value), ())
    fits = any(c["const"] == value if "const" in c else c["type"] in kinds for c in choices)
    return value if fits or not any(map(is_string, choices)) else text


def _part_of(variant: Schema, root: Schema) -> Schema:
    """`variant` as a schema of its own, whose references still lead into `root`."""

    def moved(node: Schema) -> Schema:
        if isinstance(node.get("$ref"), str):
            node["$ref"] = node["$ref"].replace("#", "#/$defs/root", 1)
        return node

    if "$ref" not in json.dumps(variant):
        return variant
    return dict(rewritten({**variant, "$defs": {"root": root}}, moved))


class QwenXml(Syntax):
    signs = ("<function=", "<parameter=")
    opener, separator, closer = "<tool_call>", "\n", "\n</tool_call>"

    def call(self, lark: Lark, tool: Tool) -> str:
        root = tool.parameters
        parts = [quoted(f"\n<function={tool.name}>")]
        for key, schema, required in members(root):
            choices = variants(schema, root)
            strings = [choice for choice in choices if is_string(choice)]
            # Text that is free can also spell any other value.
            free = any(not {"const", "pattern", "maxLength"} & choice.keys() for choice in strings)
            others = [] if free else [choice for choice in choices if not is_string(choice)]
            values = [f"{lark.json(_part_of(choice, root))} {quoted(_END)}" for choice in others]
            if strings:
                values.append(lark.text_through(_END, raw_strings(lark, strings)))
            head = quoted(f"\n<parameter={key}>\n")
            parts.append(f"({head} {either(values)}){'' if required else '?'}")
        return " ".join([*parts, quoted("\n</function>")])

    def read_calls(self, reader: Reader, output: Output) -> Step[None]:
        yield from reader.expect("<function=")
        name, _ = yield from reader.through(">")
        root = output.begin_call(name).parameters
        output.arguments("{")
        comma = ""
        while (yield from reader.expect("<parameter=", "</function>")) != "</function>":
            key, _ = yield from reader.through(">")
            output.arguments(f"{comma}{quoted(key)}: ")
            schema = root.get("properties", {}).get(key)
            yield from self._read_value(reader, output, variants(schema, root))
            comma = ", "
        output.arguments("}")
        output.end_call()
        yield from self.read_closer(reader)

    @staticmethod
    def _read_value(reader: Reader, output: Output, choices: list[Schema]) -> Step[None]:
        # A value that begins on the tag's line ends without a line break too.
        end = _END if (yield from reader.accept("\n")) else _END.lstrip()
        if (yield from reader.accept(_END.lstrip())):
            output.arguments(json.dumps(_typed("", choices)))
        elif all(map(is_string, choices)):
            output.arguments('"')
            if not (yield from reader.until((end,), lambda s: output.arguments(quoted(s)[1:-1]))):
                raise MalformedError("expected `</parameter>`")
            output.arguments('"')
        else:
            text, _ = yield from reader.through(end)
            output.arguments(json.dumps(_typed(text, choices), ensure_ascii=False))
