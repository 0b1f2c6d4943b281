"""Where a conversation's later prompts will part from this one.

Full attention can go on from any prefix. Recurrent state and sliding windows can only go on from
where the engine was told to keep them.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cuca.chat import ChatFormat, ChatOptions, Prompt
from cuca.errors import CucaError

_OPENING = 32  # tokens within which a template opens the assistant's turn
_NEXT_TURN = ({"role": "assistant", "content": "A"}, {"role": "user", "content": "B"})


def checkpoints(
    form: ChatFormat, messages: Any, options: ChatOptions, prompt: Prompt
) -> tuple[int, ...]:
    """Prefix lengths of `prompt`, which `form` made of `messages`. The most wanted is last."""
    found = (
        _images_end(prompt),
        _turn_end(prompt),
        _before_tool_loop(form, messages, options, prompt),
    )
    return tuple(length for length in found if length)


def _images_end(prompt: Prompt) -> int | None:
    """Another question about the same images goes on from the last of them."""
    return prompt.images[-1].runs[-1].stop if prompt.images else None


def _turn_end(prompt: Prompt) -> int | None:
    """Templates with thinking rewrite what follows the last message, so the next turn of the
    conversation goes on from there and not from the prompt's end."""
    tokens = prompt.tokens
    near_end = (
        range(len(tokens), max(0, len(tokens) - _OPENING), -1) if prompt.shape.thought else ()
    )
    return next((length for length in near_end if tokens[length - 1] in prompt.end_tokens), None)


def _before_tool_loop(
    form: ChatFormat, messages: Any, options: ChatOptions, prompt: Prompt
) -> int | None:
    """When the user next speaks, some templates rewrite every turn since the user last did. Only
    the template knows, so it is shown such a turn."""
    last = messages[-1] if isinstance(messages, (list, tuple)) else None
    if isinstance(last, Mapping) and last.get("role") == "tool":
        with suppress(CucaError):  # then that turn will be refused too
            later = form.chat([*messages, *_NEXT_TURN], options).tokens
            pairs = enumerate(zip(prompt.tokens, later, strict=False))
            return next((index for index, (ours, theirs) in pairs if ours != theirs), None)
    return None
