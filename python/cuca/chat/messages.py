"""Checks OpenAI-style messages, and brings them to the one form that templates are given."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from cuca import _limits as limits
from cuca.errors import ConfigError

Message: TypeAlias = dict[str, Any]
Messages: TypeAlias = str | Sequence[Mapping[str, Any]]

ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_KEYS = ("images", "image", "audio", "video")


def json_copy(
    value: Any, what: str, values: limits.Limit = limits.VALUES, text: limits.Limit = limits.TEXT
) -> Any:
    """`value` as plain JSON data, so that a template can reach no other kind of object."""
    limits.check_data(what, value, values, text)

    def plain(item: Any) -> Any:
        made = _mapping(item)
        limits.check_data(what, made, values, text)
        return made

    try:
        return json.loads(json.dumps(value, ensure_ascii=False, default=plain).encode())
    except UnicodeEncodeError:
        raise ConfigError(f"{what} holds a lone surrogate, which is not text") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{what} must be JSON data: {error}") from None


def plain_data(value: Any) -> Any:
    """The fields of an object such as the API clients return. Anything else is left as it is."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        with suppress(TypeError, ValueError):
            return value.model_dump(mode="json", exclude_none=True)
    return value


def _mapping(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if (data := plain_data(value)) is not value:
        return data
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def normalized(messages: Messages) -> list[Message]:
    """A copy in which content is a string and a call's arguments are a dict."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise ConfigError("`messages` must be a string, or a list of at least one message")
    limits.MESSAGES.check("`messages`", len(messages))
    copies = json_copy(list(messages), "`messages`")
    lists = (m.get(key) for m in copies if isinstance(m, dict) for key in ("content", "tool_calls"))
    limits.PARTS.check("`messages`", sum(len(parts) for parts in lists if isinstance(parts, list)))
    _check_arguments(copies)
    history = [_message(message, f"messages[{i}]") for i, message in enumerate(copies)]
    limits.check_data("`messages`", history)  # arguments that came as text are data now
    names: dict[str, str] = {}
    waiting: deque[str] = deque()  # a result with no id answers the next call in order
    for message in history:
        if calls := message.get("tool_calls"):
            names.update((call["id"], call["function"]["name"]) for call in calls)
            waiting = deque(call["id"] for call in calls)
        elif message["role"] == "tool":
            if waiting:
                message.setdefault("tool_call_id", waiting.popleft())
            if message.get("tool_call_id") in names:
                message.setdefault("name", names[message["tool_call_id"]])
    return history


def _check_arguments(messages: list[Any]) -> None:
    """Counts the values in the calls' arguments that came as text, before those are parsed."""
    values = 0
    for message in messages:
        calls = message.get("tool_calls") if isinstance(message, dict) else None
        for call in calls if isinstance(calls, list) else ():
            function = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
                outline = limits.json_outline("`messages`", text.encode(), limits.VALUES)[1]
                values += len(outline.translate(None, b"]}"))
                limits.VALUES.check("`messages`", values)


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise ConfigError(f"{where} must be a dict with a `role` and a `content`")
    message = {key: value for key, value in given.items() if value is not None}
    for key in _MEDIA_KEYS:
        if message.get(key):
            raise ConfigError(
                f"{where} has `{key}`, but only text and images in `content` are read"
            )
    for key in ("tool_call_id", "name", "reasoning_content"):
        if not isinstance(message.get(key, ""), str):
            raise ConfigError(f"{where}.{key} must be a string")
    for key in ("role", "tool_call_id", "name"):
        limits.NAME.check(f"{where}.{key}", len(message.get(key, "")))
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
    raise ConfigError(f"{where}.content must be a string, or a list of parts")


def _part(part: dict[str, Any], where: str) -> str:
    key = _TEXT_PARTS.get(str(part["type"]))
    if key is None:
        raise ConfigError(
            f"{where} has a part of type `{part['type']!s:.80}`, but only text and images are read"
        )
    text = part.get(key)
    if not isinstance(text, str):
        raise ConfigError(f"{where} has a part whose `{key}` is not a string")
    return text


def _call(call: Any, message: str, index: int) -> dict[str, Any]:
    where = f"{message}.tool_calls[{index}]"
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ConfigError(f"{where} must have a `function` with a `name`")
    identifier = str(call.get("id") or f"call{index:05}")
    limits.NAME.check(f"the name or id of {where}", max(len(function["name"]), len(identifier)))
    arguments = given = function.get("arguments") or {}
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            arguments = json_copy(json.loads(given), where) or {}
        if not isinstance(arguments, dict):  # a call that was cut, which the model should see
            arguments = {"unparsed_arguments": given}
    if not isinstance(arguments, dict):
        raise ConfigError(f"the arguments of {where} must be an object")
    return {
        "id": identifier,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
