"""Gemma 4: `call:name{key:<|"|>text<|"|>,count:3}`, JSON with bare keys and raw strings."""

from __future__ import annotations

import json
from typing import Any

from cuca.chat.lark import Lark, either, quoted
from cuca.chat.messages import Message
from cuca.chat.output import Output
from cuca.chat.reader import MalformedError, Reader, Step
from cuca.chat.schema import Schema, load_json
from cuca.chat.syntax.base import Syntax
from cuca.chat.syntax.values import is_string, members, raw_strings, refuse_unenforced, variants
from cuca.chat.tools import Tool

QUOTE = '<|"|>'
_MAX_DEPTH = 64


class _ValueRules:
    """One rule for each subschema, which lets a schema be recursive."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark, self._root = lark, root
        self._names: dict[str, str] = {}

    def of(self, schema: Any) -> str:
        lark, key = self._lark, json.dumps(schema)
        if key not in self._names:
            self._names[key] = lark.reserve()
            choices = variants(schema, self._root)
            bodies = [self._other(choice) for choice in choices if not is_string(choice)]
            if strings := [choice for choice in choices if is_string(choice)]:
                text = lark.text_through(QUOTE, raw_strings(lark, strings))
                bodies.append(f"{lark.literal(QUOTE)} {text}")
            lark.rule(either(bodies), name=self._names[key])
        return self._names[key]

    def _other(self, variant: Schema) -> str:
        if variant.get("type") == "array":
            return self._array(variant)
        if variant.get("type") == "object":
            return f'"{{" {self.members(variant)} "}}"'
        return self._lark.json(variant)

    def _array(self, schema: Schema) -> str:
        refuse_unenforced(schema)
        if "prefixItems" in schema:
            return '"[" ' + ' "," '.join(map(self.of, schema["prefixItems"])) + ' "]"'
        item = self.of(schema.get("items", {}))
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        times = f"{{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        more = "" if most == 1 else f'("," {item}){times}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def members(self, schema: Schema) -> str:
        named = sorted(members(schema), key=lambda member: member[0].lower())  # as it was trained
        other = schema.get("additionalProperties", "properties" not in schema)
        if not named and other is not False:
            pair = rf"/[\w.-]+:/ {self.of(other)}"
            return f'({pair} ("," {pair})*)?'
        first = later = '""'  # the members from here on, where none and where some came before
        for key, value, required in reversed(named):
            pair = f"{quoted(key + ':')} {self.of(value)} {later}"
            first = self._lark.rule(pair if required else f"{pair} | {first}")
            later = self._lark.rule(f'"," {pair}' if required else f'"," {pair} | {later}')
        return first


def _read_value(reader: Reader, output: Output, depth: int) -> Step[None]:
    if depth > _MAX_DEPTH:
        raise MalformedError("it is nested too deeply")
    yield from reader.space()
    if (yield from reader.accept(QUOTE)):
        output.arguments('"')
        if not (yield from reader.until((QUOTE,), lambda s: output.arguments(quoted(s)[1:-1]))):
            raise MalformedError("a string is not closed")
        output.arguments('"')
    elif (yield from reader.peek('"')):
        yield from reader.json(output.arguments)
    elif bracket := (yield from reader.accept("{", "[")):
        yield from _read_items(reader, output, bracket, depth)
    else:
        word, _ = yield from reader.through(",", "}", "]")
        reader.unread(reader.taken.pop())
        output.arguments("null" if word.strip() == "None" else json.dumps(load_json(word)))


def _read_items(reader: Reader, output: Output, bracket: str, depth: int) -> Step[None]:
    end = "}" if bracket == "{" else "]"
    output.arguments(bracket)
    yield from reader.space()
    done = yield from reader.accept(end)
    while not done:
        if bracket == "{":
            yield from reader.space()
            quote = yield from reader.accept(QUOTE, '"')
            key, _ = yield from reader.through(quote or ":")
            if quote:
                yield from reader.expect(":")
            output.arguments(f"{quoted(key if quote else key.strip())}: ")
        yield from _read_value(reader, output, depth + 1)
        if (yield from reader.expect(",", end)) == end:
            break
        output.arguments(", ")
    output.arguments(end)


class Gemma(Syntax):
    signs = ("<|tool_call>call:",)
    opener, closer = "<|tool_call>", "<tool_call|>"
    markers, end_markers = (QUOTE,), ("<|tool_response>",)

    def history(self, messages: list[Message]) -> list[Message]:
        # The template puts a calling message's text after its results and ends the turn there,
        # which leaves no place for the next reply. As thinking, the text stays before the call.
        for message in reversed(messages):
            if message["role"] == "user":
                break
            if "tool_calls" in message and message["content"]:
                parts = (message.get("reasoning_content"), message["content"])
                message.update(content="", reasoning_content="\n".join(filter(None, parts)))
        return messages

    def call(self, lark: Lark, tool: Tool) -> str:
        body = _ValueRules(lark, tool.parameters).members(tool.parameters)
        head = quoted("call:" + tool.name + "{")
        return f'{head} {body} "}}"'

    def read_calls(self, reader: Reader, output: Output) -> Step[None]:
        yield from reader.expect("call:")
        name, _ = yield from reader.through("{")
        output.begin_call(name.strip())
        yield from _read_items(reader, output, "{", 0)
        output.end_call()
        yield from self.read_closer(reader)
