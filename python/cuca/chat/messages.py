"""Checks OpenAI-style messages, and brings them to the one form that templates are given."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from cuca.errors import ConfigError

Message: TypeAlias = dict[str, Any]
Messages: TypeAlias = str | Sequence[Mapping[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MAX_DEPTH = 100  # well within what the recursive code that reads the copy can take
_MEDIA_KEYS = ("images", "image", "audio", "video")


def json_copy(value: Any, what: str) -> Any:
    """`value` as plain JSON data, so that a template can reach no other kind of object."""
    try:
        copy = json.loads(json.dumps(value, ensure_ascii=False, default=_mapping).encode())
    except UnicodeEncodeError:
        raise ConfigError(f"{what} holds a lone surrogate, which is not text") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{what} must be JSON data: {error}") from None
    level = [copy]
    for _ in range(_MAX_DEPTH):
        containers = (item for item in level if isinstance(item, (dict, list)))
        level = [
            x for item in containers for x in (item.values() if isinstance(item, dict) else item)
        ]
        if not level:
            return copy
    raise ConfigError(f"{what} is nested more than {_MAX_DEPTH} deep")


def _mapping(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump") and not isinstance(value, type):  # as the API clients return
        return value.model_dump(mode="json", exclude_none=True)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def normalized(messages: Messages) -> list[Message]:
    """A copy in which content is a string and a call's arguments are a dict."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise ConfigError("`messages` must be a string, or a list of at least one message")
    copies = json_copy(list(messages), "`messages`")
    history = [_message(message, f"messages[{i}]") for i, message in enumerate(copies)]
    names: dict[str, str] = {}
    for message in history:
        for call in message.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"]
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
    return history


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ConfigError(f"{where} must be a dict with a `role` and a `content`")
    message = {key: value for key, value in given.items() if value is not None}
    for key in _MEDIA_KEYS:
        if message.get(key):
            raise ConfigError(f"{where} has `{key}`, but cuca reads only text")
    for key in ("tool_call_id", "name", "reasoning_content"):
        if not isinstance(message.get(key, ""), str):
            raise ConfigError(f"{where}.{key} must be a string")
    if "function_call" in message:
        raise ConfigError(f"{where} has `function_call`; use `tool_calls`")
    if "content" not in message and message["role"] not in ("assistant", "tool"):
        raise ConfigError(f"{where} has no `content`")
    message["content"] = _content(message.get("content", ""), message["role"], where)
    for alias in ("reasoning", "thinking"):
        if isinstance(message.get(alias), str):
            message.setdefault("reasoning_content", message.pop(alias))
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant" or not isinstance(calls, list):
            raise ConfigError(f"{where}.tool_calls must be a list, in an assistant's message")
        message["tool_calls"] = [_call(call, where, i) for i, call in enumerate(calls)]
    return message


def _content(content: Any, role: str, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content):
        return "".join(_part(part, where) for part in content)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False)
    raise ConfigError(f"{where}.content must be a string, or a list of text parts")


def _part(part: dict[str, Any], where: str) -> str:
    key = _TEXT_PARTS.get(str(part["type"]))
    if key is None:
        raise ConfigError(f"{where} has a part of type `{part['type']}`, but cuca reads only text")
    text = part.get(key)
    if not isinstance(text, str):
        raise ConfigError(f"{where} has a part whose `{key}` is not a string")
    return text


def _call(call: Any, message: str, index: int) -> dict[str, Any]:
    where = f"{message}.tool_calls[{index}]"
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ConfigError(f"{where} must have a `function` with a `name`")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json_copy(json.loads(arguments), where)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ConfigError(f"the arguments of {where} are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ConfigError(f"the arguments of {where} must be an object")
    return {
        "id": str(call.get("id") or f"call{index:05}"),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def one_call_each(history: list[Message]) -> list[Message]:
    """Splits a turn of several calls into call, result, call, result."""
    split: list[Message] = []
    position = 0
    while position < len(history):
        message = history[position]
        position += 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            split.append(message)
            continue
        results = []
        while position < len(history) and history[position]["role"] == "tool":
            results.append(history[position])
            position += 1
        for call in calls:
            split.append({**message, "tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            answers = [r for r in results if r.get("tool_call_id", call["id"]) == call["id"]]
            if answers:
                results.remove(answers[0])
                split.append(answers[0])
        split += results
    return split
