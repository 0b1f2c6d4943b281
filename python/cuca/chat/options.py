"""The options of a request that shape its prompt, its grammar or how its output is read."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from cuca import _checks as check
from cuca import _limits as limits
from cuca.chat.messages import json_copy
from cuca.errors import ConfigError

# Tokens of thinking for each level, on a model that has no levels of its own.
LEVEL_BUDGETS = {"low": 1024, "medium": 4096, "high": None}

_TYPES: dict[str, tuple[type | tuple[type, ...], str]] = {
    "thinking_budget": (int, "an integer"),
    "tools": ((list, tuple), "a list"),
    "parallel_tool_calls": (bool, "a bool"),
    "lenient_calls": (bool, "a bool"),
    "regex": (str, "a string"),
    "grammar": (str, "a string"),
    "show_schema": (bool, "a bool"),
    "continue_final_message": (bool, "a bool"),
    "template_args": (Mapping, "a dict"),
}


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    thinking: bool | Literal["low", "medium", "high"] | None = None
    thinking_budget: int | None = None
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None
    tool_choice: str | Mapping[str, Any] | Callable[..., Any] | None = None
    parallel_tool_calls: bool | None = None
    lenient_calls: bool | None = None
    schema: Mapping[str, Any] | type | None = None
    regex: str | None = None
    grammar: str | None = None
    show_schema: bool | None = None
    continue_final_message: bool | None = None
    template_args: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, (kind, words) in _TYPES.items():
            value = getattr(self, name)
            if value is not None and not isinstance(value, kind):
                check.refuse(f"`{name}`", words, value)
        for name in ("regex", "grammar"):
            json_copy(getattr(self, name), f"`{name}`", text=limits.GRAMMAR)
        thinking, budget = self.thinking, self.thinking_budget
        if not isinstance(thinking, bool) and thinking not in (None, *LEVEL_BUDGETS):
            check.refuse("`thinking`", 'a bool, "low", "medium" or "high"', thinking)
        if budget is not None and (isinstance(budget, bool) or not 0 <= budget < 2**31):
            check.refuse("`thinking_budget`", "a number of tokens", budget)
        if budget and thinking is False:
            raise ConfigError("`thinking_budget` cannot be used with thinking=False")
        if sum(value is not None for value in (self.schema, self.regex, self.grammar)) > 1:
            raise ConfigError("give only one of `schema`, `regex` and `grammar`")

    @classmethod
    def take(cls, options: dict[str, Any]) -> ChatOptions:
        """Removes its own keys from a request's `options`, and leaves the rest."""
        return cls(**{f.name: options.pop(f.name) for f in fields(cls) if f.name in options})

    @property
    def constrains_answer(self) -> bool:
        return any(value is not None for value in (self.schema, self.regex, self.grammar))
