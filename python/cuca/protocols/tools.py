"""OpenAI's kinds of tool, as the plain functions that a chat template can show."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from cuca import _limits as limits
from cuca.protocols.bodies import Body, misspelt
from cuca.protocols.errors import ApiError
from cuca.protocols.exchange import Exchange
from cuca.protocols.wire import Json

_RUN_BY_CLIENT = ("function", "custom", "namespace")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Function(Body):
    path, echoes = "tools.", ("type",)
    only = {"input_schema": ()}  # noqa: RUF012
    name: Any
    description: Any
    parameters: Any
    strict: Any


class _Custom(Body):
    path, echoes = "tools.", ("type",)
    name: Any
    description: Any
    format: Any


class Origin(NamedTuple):
    """A tool as the client knows it."""

    kind: str  # "function", "custom" or "tool_search"
    name: str
    namespace: str | None = None


def shown_name(name: str, namespace: str | None) -> str:
    """In the form that models know from MCP servers. `functions` is OpenAI's default namespace."""
    return name if namespace in (None, "", "functions") else f"{namespace.rstrip('_')}__{name}"


def custom_arguments(text: Any) -> Json:
    return {"input": text}


def custom_input(arguments: Json) -> str:
    """The text of a call to a custom tool, even if the model gave its one argument another name."""
    text = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get("input")
    return text if isinstance(text, str) else arguments_text(arguments)


def arguments_text(arguments: Json) -> str:
    return json.dumps(arguments, ensure_ascii=False)


class Tools:
    """Those of one request. Tools that the server would have to run are ignored."""

    def __init__(self, exchange: Exchange, tools: Iterable[Json] | None) -> None:
        self._exchange, self._count = exchange, 0
        self._functions: dict[str, Json] = {}  # by the name that the model is shown
        self._origins: dict[str, Origin] = {}
        for tool in tools or ():
            self.add(tool)

    def add(self, tool: Any, group: Json | None = None, again: bool = False) -> list[str]:
        """Gives the names that the model is shown. `group` is the namespace that holds `tool`.
        With `again`, it replaces a tool of its name."""
        self._count += 1
        limits.TOOLS.check("`tools`", self._count)
        kind = tool.get("type", "function") if isinstance(tool, dict) else None
        if not isinstance(kind, str):
            raise ApiError("a tool must be an object with a `type`", param="tools")
        if kind in ("function", "custom") and _inner(tool) is not tool:
            for key in tool.keys() - {"type", kind}:
                self._exchange.ignore(f"tools.{key}")
        if kind == "function":
            return [self._offer(kind, _Function.sift(_inner(tool), self._exchange), group, again)]
        if kind == "custom":
            return [self._offer(kind, self._custom(_inner(tool)), group, again)]
        if kind == "tool_search" and tool.get("execution") == "client":
            function = {key: tool.get(key) for key in ("description", "parameters")}
            return [self._offer(kind, {"name": kind, **function}, group, again)]
        if kind == "namespace":
            if group or not isinstance(tool.get("tools"), list):
                raise ApiError("a namespace holds a list of `tools`, and no other", param="tools")
            names: list[str] = []
            for member in tool["tools"]:  # the namespace is described once, with its first tool
                names += self.add(member, {"name": tool.get("name")} if names else tool, again)
            return names
        if meant := misspelt(kind[:64], _RUN_BY_CLIENT):
            raise ApiError(f"no tool has the type `{kind}`; did you mean `{meant}`?", param="tools")
        self._exchange.ignore(f"tools.{kind}")
        return []

    def _custom(self, tool: Json) -> Json:
        """A function of one string. Its grammar is shown to the model, but not enforced."""
        tool = _Custom.sift(tool, self._exchange)
        description, form = _text(tool, "description"), tool.get("format")
        if isinstance(form, dict) and form.get("type") == "grammar":
            grammar = _inner(form)
            description += f"\n\n`input` must match this {_text(grammar, 'syntax')} grammar:\n"
            description += _text(grammar, "definition")
            self._exchange.ignore("tools.format")
        return {"name": tool.get("name"), "description": description, "parameters": _FREE_TEXT}

    def _offer(self, kind: str, function: Json, group: Json | None, again: bool) -> str:
        origin = Origin(kind, _text(function, "name"), _text(group, "name") if group else None)
        name = function["name"] = shown_name(origin.name, origin.namespace)
        if group and (about := _text(group, "description")):
            own = _text(function, "description")
            function["description"] = f"{origin.namespace}: {about}\n\n{own}"
        if name in self._functions and not again:
            raise ApiError(f"two tools are named `{name}`", param="tools")
        self._functions[name], self._origins[name] = function, origin
        return name

    def options(self, choice: str | Json | None, parallel: bool | None) -> Json:
        """The library's options, for a request's `tool_choice` and `parallel_tool_calls`."""
        functions = self._functions
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = _inner(choice)
            if not isinstance(allowed.get("tools"), list):
                raise ApiError("`allowed_tools` needs a list of `tools`", param="tool_choice")
            limits.TOOLS.check("`allowed_tools`", len(allowed["tools"]))
            names = set(map(self._chosen, allowed["tools"]))
            functions = {name: each for name, each in functions.items() if name in names}
            choice = allowed.get("mode")
        elif isinstance(choice, dict):
            if (name := self._chosen(choice)) is None:
                message = f"`tool_choice` forces `{choice.get('type')}`, which cuca cannot run"
                raise ApiError(message, param="tool_choice")
            choice = {"name": name}
        tools = [{"type": "function", "function": each} for each in functions.values()]
        return {"tools": tools or None, "tool_choice": choice, "parallel_tool_calls": parallel}

    def _chosen(self, choice: Any) -> str | None:
        """The shown name of the tool that `choice` points to, or None if it is hosted."""
        if not isinstance(choice, dict) or choice.get("type", "function") not in _RUN_BY_CLIENT:
            return None
        choice = _inner(choice)
        origin = self.origin(shown_name(_text(choice, "name"), _text(choice, "namespace")))
        return shown_name(origin.name, origin.namespace)

    def origin(self, called: str) -> Origin:
        """The tool that the model means. It may leave a namespace out, or join it with a dot."""
        if called in self._origins:
            return self._origins[called]
        found = [o for o in self._origins.values() if called in (o.name, f"{o.namespace}.{o.name}")]
        return found[0] if len(found) == 1 else Origin("function", called)


def _inner(given: Json) -> Json:
    """Chat completions nest an object's fields under the name of its type; responses do not."""
    kind = given.get("type", "function")
    inner = given.get(kind)
    return inner if isinstance(inner, dict) else given


def _text(given: Json, key: str) -> str:
    text = given.get(key)
    if text is not None and not isinstance(text, str):
        raise ApiError(f"a tool's `{key}` must be a string", param="tools")
    if text and key in ("name", "namespace"):
        limits.NAME.check("a tool's name", len(text))
    return text or ""
