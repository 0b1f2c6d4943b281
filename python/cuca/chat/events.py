"""What a stream yields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

ID_LENGTH = 9  # of a call's id, in letters and digits: the one form that every template takes


@dataclass(frozen=True, slots=True)
class Text:
    """A piece of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class Thinking:
    """A piece of the model's reasoning, which is not part of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of a call. Joined, the `arguments` of one `index` are the call's JSON text."""

    index: int
    id: str
    name: str
    arguments: str
    text: ClassVar[str] = ""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A finished call. cuca never runs it."""

    id: str
    name: str
    arguments: dict[str, Any]
    index: int = 0
    text: ClassVar[str] = ""

    def result(self, value: Any) -> dict[str, Any]:
        """The message that answers this call. A value that is not a string is sent as JSON."""
        content = value if isinstance(value, str) else _as_json(value)
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}


Event: TypeAlias = Text | Thinking | ToolCallDelta | ToolCall


def _as_json(value: Any) -> str:
    import json

    from pydantic_core import to_jsonable_python

    return json.dumps(to_jsonable_python(value, fallback=_plain), ensure_ascii=False)


def _plain(value: Any) -> Any:
    """NumPy values as lists and numbers; anything else that JSON lacks as its text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
