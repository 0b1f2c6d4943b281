"""What calls give back."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from cuca.chat import Message, ToolCall, schema
from cuca.errors import OutputError

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class Usage:
    """`cached_tokens` are among the prompt's, and `reasoning_tokens` among the completion's."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    drafted_tokens: int = 0  # guessed by a drafter
    accepted_tokens: int = 0  # of those


@dataclass(frozen=True)
class Timings:
    """Seconds until the request started, from then to its first token, and from then to its end."""

    queue_s: float = 0.0
    prompt_s: float = 0.0
    decode_s: float = 0.0


@dataclass(frozen=True)
class Stats:
    """`kv_tokens_used` counts the pages of running requests; the prefix cache has the rest."""

    active: int
    queued: int
    kv_tokens_used: int
    kv_tokens: int
    drafted: int
    accepted: int
    expert_hits: int = 0  # uses of the host's experts that a GPU's cache of them served
    expert_misses: int = 0


@dataclass(frozen=True, slots=True)
class TextToken:
    """A token, as far as it is seen in a reply's text."""

    index: int
    """In the reply's `tokens`."""
    offset: int
    """Of its first character in the text."""
    bytes: bytes
    """Without what the text leaves out, such as the start of a stop string."""
    id: int
    logprobs: dict[int, float]


@dataclass(frozen=True)
class Reply:
    text: str = ""
    tokens: list[int] = field(default_factory=list, repr=False)
    """The ids generated, with the one that ended the reply."""
    thinking: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    message: Message = field(default_factory=dict, repr=False, compare=False)
    """The reply as a message, to append to the history."""
    finish_reason: FinishReason | None = None
    """`None` only on a stream that is still open."""
    usage: Usage = Usage()
    timings: Timings = field(default=Timings(), compare=False)
    logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    schema: Any = field(default=None, repr=False, compare=False)
    """What `parsed` is checked against."""
    stop: str | None = field(default=None, repr=False)
    """The stop string that ended the reply."""
    text_tokens: list[TextToken] | None = field(default=None, repr=False)
    """With `logprobs`, the tokens that make `text`."""

    @cached_property
    def parsed(self) -> Any:
        """The text as JSON, or as an instance of the request's pydantic class."""
        if self.finish_reason not in ("stop", "tool_calls"):
            why = self.finish_reason or "still open"
            raise OutputError(f"the output was cut before its end ({why})", self)
        if self.tool_calls and not self.text:
            raise OutputError("the reply is a tool call, not an answer", self)
        try:
            return schema.load(self.schema, self.text)
        except ValueError as error:
            raise OutputError(f"the output is not valid: {error}", self) from error

    def __str__(self) -> str:
        return self.text
