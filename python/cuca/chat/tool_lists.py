"""For the templates that never read `tools`, but whose models expect them in a system message."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from cuca.chat.messages import Message

# The wording that DeepSeek-V3.1 was trained on, as its model card gives it.
_DEEPSEEK_OPENING = "## Tools\nYou have access to the following tools:"
_DEEPSEEK_CLOSING = """IMPORTANT: ALWAYS adhere to this exact format for tool use:
<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tool_call_name<｜tool▁sep｜>tool_call_arguments\
<｜tool▁call▁end｜>{additional_tool_calls}<｜tool▁calls▁end｜>

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, chain them directly without separators or spaces"""

_json = partial(json.dumps, ensure_ascii=False)


def with_tools_listed(source: str, messages: list[Message], tools: list[Any]) -> list[Message]:
    """`source` is the template. Any other gets the messages as they are."""
    if "<|tool|>" in source and "<|/tool|>" in source:  # Phi 4 mini
        system, rest = _system_first(messages)
        return [{**system, "tools": _json([each["function"] for each in tools])}, *rest]
    # V3 and R1 put a call's arguments in a code block, and name no way to list tools.
    if "<｜tool▁sep｜>" in source and "tools" not in source and "```json" not in source:
        system, rest = _system_first(messages)
        listed = (_for_deepseek(each["function"]) for each in tools)
        texts = system["content"], _DEEPSEEK_OPENING, *listed, _DEEPSEEK_CLOSING
        return [{**system, "content": "\n\n".join(texts)}, *rest]
    return messages


def _system_first(messages: list[Message]) -> tuple[Message, list[Message]]:
    if messages[0]["role"] == "system":
        return messages[0], messages[1:]
    return {"role": "system", "content": ""}, messages


def _for_deepseek(function: dict[str, Any]) -> str:
    description, parameters = function.get("description", ""), function.get("parameters", {})
    return f"### {function['name']}\nDescription: {description}\n\nParameters: {_json(parameters)}"
