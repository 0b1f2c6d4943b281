"""Gives a template each tool in a form of which it shows every parameter.

Many templates print a schema as JSON, and get it as it came. Others walk through it, and fail on
references and unions or pass over them. Those get it resolved, or with the JSON in its description.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from cuca.chat.interrupt import checkpoint
from cuca.chat.probe import QUESTION, Probe, tool
from cuca.chat.schema import Schema, rewritten
from cuca.chat.tools import Tool
from cuca.chat.variants import Resolver
from cuca.errors import ConfigError

_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "enum", "name")
_REMEMBERED = 4096  # tools


class Declarer:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._chosen: dict[bytes, int] = {}  # the index in `_FORMS`, by a definition's digest

    def declared(self, given: Tool) -> dict[str, Any]:
        checkpoint()
        key = hashlib.sha256(json.dumps(given.definition).encode()).digest()
        if (index := self._chosen.get(key)) is None:
            works = (i for i, form in enumerate(_FORMS[:-1]) if self._shows(given, form, i == 0))
            index = next(works, len(_FORMS) - 1)
            if len(self._chosen) >= _REMEMBERED:
                self._chosen.clear()
            self._chosen[key] = index
        return _FORMS[index](given)

    def disguised(self, definition: dict[str, Any], mark: str) -> dict[str, Any]:
        """With the guard's invisible mark on each name that the template takes for a keyword."""

        def disguise(node: Schema) -> Schema:
            if named := node.get("properties"):
                node["properties"] = {k + mark * (k in hidden): v for k, v in named.items()}
            return node

        hidden = self._hidden_names
        return _changed(definition, disguise) if hidden else definition

    @cached_property
    def _hidden_names(self) -> frozenset[str]:
        def shown(name: str) -> bool:
            made = tool("f", {name: "string"})
            made["function"]["parameters"]["properties"][name]["description"] = "cuca_text"
            return "cuca_text" in self._probe([QUESTION], [made])

        return frozenset(name for name in _KEYWORDS if not shown(name) and shown("a"))

    def _shows(self, given: Tool, form: Callable[[Tool], dict[str, Any]], as_given: bool) -> bool:
        """Renders the tool with a unique word for each name and choice, and looks for those."""
        words: list[str] = []

        def word() -> str:
            words.append(f"cuca_{len(words)}_")
            return words[-1]

        def traced(node: Schema) -> Schema:
            if named := node.get("properties"):
                node["properties"] = {word(): value for value in named.values()}
            if node.get("enum"):
                node["enum"] = [*node["enum"], word()]
            if as_given and not {"$ref", "anyOf", "oneOf", "allOf", "const"}.isdisjoint(node):
                node["cuca"] = word()  # only a template that prints the JSON shows these well
            return node

        try:
            definition = form(given)
        except (ConfigError, RecursionError):
            return False
        text = self._probe([QUESTION], [definition])
        if not text or form is _described:
            return bool(text)
        text = self._probe([QUESTION], [_changed(definition, traced)])
        found = {f"cuca_{part.partition('_')[0]}_" for part in text.split("cuca_")}
        return found.issuperset(words)


def _changed(definition: dict[str, Any], change: Callable[[Schema], Schema]) -> dict[str, Any]:
    function = definition["function"]
    if "parameters" not in function:
        return definition
    changed = {**function, "parameters": rewritten(function["parameters"], change)}
    return {**definition, "function": changed}


def resolved(root: Schema, levels: int = 32) -> Schema:
    """A normalized schema with no references, and one `type` wherever that can say it all."""
    resolver = Resolver(root)

    def plain(schema: Any, within: tuple[str, ...]) -> Schema:
        variants = resolver.variants(schema)
        others = [variant for variant in variants if variant["type"] != "null"]
        if len(others) >= 5 and not any("enum" in v or "properties" in v for v in others):
            return {key: value for key, value in others[0].items() if key == "description"}
        shown = [expanded(variant, within) for variant in others or variants]
        if len(shown) > 1 and all("enum" in each for each in shown):
            shown = [{**shown[0], "enum": [value for each in shown for value in each["enum"]]}]
        one = shown[0] if len(shown) == 1 else _union(shown)
        return {**one, "nullable": True} if len(variants) > len(others) > 0 else one

    def expanded(variant: Schema, within: tuple[str, ...]) -> Schema:
        """`within` holds the objects around it, so that a recursive one is shown once."""
        shown = {key: variant[key] for key in _SHOWN if key in variant}
        resolver.spend(len(json.dumps(shown)) // 4)
        if "default" in shown and "enum" in shown and not isinstance(shown["default"], str):
            del shown["default"]  # gpt-oss's template adds it to a string
        own = json.dumps([variant.get("properties"), variant.get("items")])
        resolver.spend(len(own) // 16)
        if own in within or len(within) >= levels:
            return shown
        within = (*within, own)
        if variant["type"] == "object":
            named = variant.get("properties", {}).items()
            shown["properties"] = {k: plain(v, within) for k, v in named if v is not False}
            shown["required"] = variant.get("required", [])
        elif variant["type"] == "array" and ("items" in variant or variant.get("prefixItems")):
            items = variant.get("prefixItems") or [variant["items"]]
            shown["items"] = plain({"anyOf": items}, within)
        return shown

    return plain(root, ())


_SHOWN = ("type", "description", "enum", "default", "format", "pattern", "minimum", "maximum")


def _union(choices: list[Schema]) -> Schema:
    described = {k: v for choice in choices[:1] for k, v in choice.items() if k == "description"}
    if all(choice.keys() <= {"type", "description", "default"} for choice in choices):
        return {"type": list(dict.fromkeys(choice["type"] for choice in choices)), **described}
    return {"oneOf": choices, **described}


def _with(given: Tool, parameters: Schema, described: bool = False) -> dict[str, Any]:
    function = given.definition["function"]
    description = function.get("description", "")
    if described:
        schema = json.dumps(function.get("parameters", {}), ensure_ascii=False)
        description = f"{description} The JSON Schema of its parameters: {schema}".lstrip()
    parameters = {"properties": {}, "required": [], **parameters, "type": "object"}
    changed = {**function, "description": description, "parameters": parameters}
    return {**given.definition, "function": changed}


def _described(given: Tool) -> dict[str, Any]:
    """With only the top level's names and types in the schema, and all of it in words."""
    top = resolved(given.parameters, levels=1)
    named = {
        key: {
            "type": value["type"] if isinstance(value.get("type"), str) else "any",
            "description": value.get("description", ""),
        }
        for each in top.get("oneOf", [top])
        for key, value in each.get("properties", {}).items()
    }
    return _with(given, {"properties": named, "required": top.get("required", [])}, True)


_FORMS: tuple[Callable[[Tool], dict[str, Any]], ...] = (
    lambda given: given.definition,
    lambda given: _with(given, resolved(given.parameters)),
    _described,
    lambda given: _with(given, {}, described=True),
)
