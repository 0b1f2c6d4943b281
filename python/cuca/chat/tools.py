"""The tools of a request, and what `tool_choice` lets the model do with them."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

from cuca import _checks as check
from cuca import _limits as limits
from cuca.chat.messages import json_copy
from cuca.chat.options import ChatOptions
from cuca.chat.references import inlined, normalized
from cuca.chat.schema import Schema, of_type, rewritten, within_limits
from cuca.chat.variants import Expected
from cuca.errors import ConfigError

_NAME = re.compile(r"\w[\w.:/-]*")
_KEYWORDS: dict[str, type | tuple[type, ...]] = {
    "type": (str, list),
    "properties": dict,
    "pattern": str,
    "required": (list, bool),  # older drafts mark the property itself
    **dict.fromkeys(("enum", "anyOf", "oneOf", "allOf", "prefixItems"), list),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), (int, float)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), (int, float)),
    **dict.fromkeys(("multipleOf", "minProperties", "maxProperties"), (int, float)),
}


@dataclass(frozen=True)
class Tool:
    definition: dict[str, Any]  # {"type": "function", "function": {...}}, as templates read it
    parameters: Schema  # normalized

    @property
    def name(self) -> str:
        return str(self.definition["function"]["name"])

    @property
    def strict(self) -> bool:
        return bool(self.definition["function"].get("strict"))

    @cached_property
    def expected(self) -> Expected:
        return Expected.of(self.parameters)


@dataclass(frozen=True)
class Toolbox:
    tools: tuple[Tool, ...] = ()
    allowed: tuple[Tool, ...] = ()  # those that this reply may call
    mode: Literal["none", "auto", "required"] = "none"
    several: bool = True  # calls in one reply

    @classmethod
    def of(cls, options: ChatOptions) -> Toolbox:
        tools: dict[str, Tool] = {}
        limits.TOOLS.check("`tools`", len(options.tools or ()))
        limits.check_data("`tools`", options.tools, limits.SCHEMA_VALUES, limits.SCHEMA_TEXT)
        for index, given in enumerate(options.tools or ()):
            tool = _tool(given, f"tools[{index}]")
            if tools.setdefault(tool.name, tool) is not tool:
                raise ConfigError(f"two tools are named `{tool.name}`")
        every, choice = tuple(tools.values()), options.tool_choice
        several = options.parallel_tool_calls is not False
        if choice == "none" or (not every and choice in (None, "auto")):
            return cls(every)
        if not every:
            raise ConfigError("`tool_choice` asks for a call, but there are no `tools`")
        if choice in (None, "auto", "required"):
            return cls(every, every, "required" if choice == "required" else "auto", several)
        name = _chosen_name(choice)
        if not isinstance(name, str) or name not in tools:
            check.refuse("`tool_choice`", '"auto", "none", "required" or one of the tools', choice)
        return cls(every, (tools[name],), "required", options.parallel_tool_calls is True)

    @property
    def strict(self) -> bool:
        return any(tool.strict for tool in self.allowed)

    @cached_property
    def by_name(self) -> dict[str, Tool]:
        """Those that are allowed."""
        return {tool.name: tool for tool in self.allowed}


def _chosen_name(choice: Any) -> Any:
    if isinstance(choice, Mapping):
        function = choice.get("function", choice)
        return function.get("name") if isinstance(function, Mapping) else None
    return getattr(choice, "__name__", choice)


def _tool(given: Any, where: str) -> Tool:
    definition = json_copy(_describe(given) if callable(given) else given, where)
    if not isinstance(definition, dict):
        raise ConfigError(f"{where} must be an OpenAI-style dict or a typed function")
    kind = definition.get("type", "function")
    if kind != "function":
        raise ConfigError(
            f"{where} has the type `{str(kind)[:80]}`, but only functions are supported"
        )
    if "function" not in definition:
        definition.pop("type", None)
        definition = {"type": "function", "function": definition}
    function = definition["function"]
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        check.refuse(f"the `name` of {where}", "of letters, digits and `_.:/-`", name)
    limits.NAME.check(f"the `name` of {where}", len(name))
    definition["function"] = function = {k: v for k, v in function.items() if v is not None}
    if not isinstance(function.get("description", ""), str):
        raise ConfigError(f"the description of the tool `{name}` must be a string")
    parameters = function.get("parameters", {})
    if (
        not isinstance(parameters, dict)
        or "object" not in str(parameters.get("type", "object")).lower()
    ):
        raise ConfigError(f"the parameters of the tool `{name}` must be the schema of an object")
    rewritten(parameters, partial(_well_formed, name))
    resolved = normalized(parameters or {"properties": {}})
    rewritten(resolved, partial(_well_formed, name))  # a reference may lead anywhere
    return Tool(definition, resolved)


def _well_formed(tool: str, node: Schema) -> Schema:
    """Checks the keywords that the families' own grammars and parsers read."""
    for key in node.keys() & _KEYWORDS.keys():
        value, kind = node[key], _KEYWORDS[key]
        listed = value if key in ("type", "required") and isinstance(value, list) else ()
        endless = isinstance(value, (int, float)) and not abs(value) <= sys.float_info.max
        typed = isinstance(value, kind) and all(isinstance(x, str) for x in listed)
        if value is not None and (endless or not typed):
            raise ConfigError(f"the schema of the tool `{tool}` has a bad `{key}`: {value!r:.80}")
    return within_limits(f"the schema of the tool `{tool}`", node)


def _describe(function: Callable[..., Any]) -> dict[str, Any]:
    """A definition from a function's signature and its docstring."""
    import docstring_parser

    name = getattr(function, "__name__", repr(function))
    try:
        declared = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise ConfigError(f"the tool `{name}` has no signature") from None
    for parameter in declared:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"the tool `{name}` must take `{parameter.name}` by keyword")
        if parameter.annotation is parameter.empty:
            raise ConfigError(f"the parameter `{parameter.name}` of the tool `{name}` has no type")
    parameters = rewritten(inlined(of_type(function)), _untitled)
    doc = docstring_parser.parse(function.__doc__ or "")
    for parameter_doc in doc.params:
        schema = parameters.get("properties", {}).get(parameter_doc.arg_name)
        if schema is not None and parameter_doc.description:
            schema["description"] = " ".join(parameter_doc.description.split())
    parameters.pop("additionalProperties", None)
    parameters.pop("description", None)
    return {
        "name": name,
        "description": (doc.description or "").strip(),
        "parameters": {"type": "object", **parameters},
    }


def _untitled(node: Schema) -> Schema:
    """Titles repeat the names, at a cost in tokens."""
    return {key: value for key, value in node.items() if key != "title"}
