"""Runs a template, on real conversations and on made-up ones that show what it does."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from cuca.chat.interrupt import uninterrupted
from cuca.chat.messages import Message
from cuca.chat.template import Template
from cuca.chat.tool_lists import with_tools_listed
from cuca.errors import TemplateError

ANSWER, THINKING = "cuca_answer", "cuca_thinking"
QUESTION = {"role": "user", "content": "cuca_question"}


def tool(name: str, kinds: Mapping[str, str]) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": "A"} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": "A", "parameters": parameters}
    return {"type": "function", "function": function}


def calling(*calls: tuple[str, Any]) -> Message:
    """An assistant's message, from names and arguments."""
    listed = [
        {"id": f"cucacall{i}", "type": "function", "function": {"name": name, "arguments": given}}
        for i, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


class Probe:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        """`variables` are those that every run gets."""
        self.source, self._variables = source, variables

    def run(self, messages: list[Message], tools: Any, variables: Mapping[str, Any]) -> str:
        for change in self._changes:
            messages = list(map(change, messages))
        if tools:
            messages = with_tools_listed(self.source, messages, tools)
        return self._render(messages, tools, variables)

    def __call__(self, messages: list[Message], tools: Any = None, **variables: Any) -> str:
        """What the template makes of a made-up conversation, or "" if it refuses it."""
        with uninterrupted():
            try:
                return self.run(messages, tools, variables)
            except TemplateError:
                return ""

    @cached_property
    def plain(self) -> str:
        """The prompt for one question. If it is empty, no other probe can tell anything."""
        return self([QUESTION])

    def check(self, variables: Mapping[str, Any]) -> None:
        """Refuses a template that is missing or broken, or that never shows the user's text."""
        self._template  # noqa: B018
        wanted = QUESTION["content"]
        if wanted not in self.plain.lower() and wanted not in self.run([QUESTION], None, variables):
            hint = "; give a template's text, not its name or path" * ("{" not in self.source)
            raise TemplateError(f"the chat template never shows the user's text{hint}")

    def _render(self, messages: list[Message], tools: Any, variables: Mapping[str, Any]) -> str:
        defaults = {"documents": None, "add_generation_prompt": True}
        given = {"messages": messages, "tools": self._no_tools if tools is None else tools}
        return self._template.render({**defaults, **variables, **self._variables, **given})

    def _shows(self, text: str, messages: list[Message]) -> bool:
        with uninterrupted():
            try:
                return text in self._render(messages, [tool("f", {"a": "string"})], {})
            except TemplateError:
                return False

    @cached_property
    def _template(self) -> Template:
        if not self.source:
            raise TemplateError(
                "the model has no chat template: give one as `chat_template`, or use `complete`"
            )
        return Template(self.source)

    @cached_property
    def _no_tools(self) -> list[Any] | None:
        """A template that is made for tools alone may loop over them unasked."""
        if "tools" in self.source:
            with uninterrupted(), suppress(TemplateError):
                given = {"messages": [QUESTION], "tools": None, **self._variables}
                self._template.render(given)
                return None
            return []
        return None

    @cached_property
    def _changes(self) -> list[Callable[[Message], Message]]:
        """To the form of each message: those without which the template fails or shows nothing."""
        changes: list[Callable[[Message], Message]] = []
        answer = {"role": "assistant", "content": ANSWER}
        result = {"role": "tool", "tool_call_id": "cucacall0", "content": "A"}
        trials: list[tuple[Callable[[Message], Message], str, list[Message]]] = [
            (_with_parts, QUESTION["content"], [QUESTION]),
            (_with_thinking, ANSWER, [QUESTION, answer, QUESTION]),
            (_with_argument_text, ANSWER, [QUESTION, calling(("f", {"a": ANSWER})), result]),
        ]
        for change, word, messages in trials:
            for earlier in changes:
                messages = list(map(earlier, messages))
            if not self._shows(word, messages) and self._shows(word, list(map(change, messages))):
                changes.append(change)
        return changes


def _with_thinking(message: Message) -> Message:
    return {"reasoning_content": "", **message} if message["role"] == "assistant" else message


def _with_parts(message: Message) -> Message:
    """Some templates of vision models take content only as a list."""
    content = message["content"]
    if not isinstance(content, str):
        return message
    return {**message, "content": [{"type": "text", "text": content}]}


def _with_argument_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": text}})
    return {**message, "tool_calls": calls} if calls else message
