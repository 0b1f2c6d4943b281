"""The log-probabilities of given text. The device reduces each row of logits to what is wanted."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from cuca import _checks as check
from cuca import _limits as limits
from cuca._engine.options import CLIENT_LEVELS, Options
from cuca._engine.rows import Floats
from cuca._engine.waiting import Steps
from cuca._engine.workers import Work
from cuca.chat.interrupt import checkpoint
from cuca.errors import BusyError, ConfigError, ContextLengthError

if TYPE_CHECKING:
    from cuca._engine.core import Core
    from cuca._native import Ticket

_OPTIONS = ("adapter", "cache", "cache_scope", "client")
_CHUNK = 64  # pairs that are tokenized at a time


@dataclass(frozen=True)
class Scored:
    scores: Floats
    alternatives: list[list[tuple[int, float]]]
    """With `logprobs` above 0, for each score: so many of the likeliest tokens, and its own."""


def score(core: Core, prompt: Any, continuation: Any, given: Mapping[str, Any]) -> Steps[Floats]:
    options = _options(core, given)
    asked = yield Work(partial(_tokens, core, prompt, continuation), options.client)
    (scored,) = yield from run(core, [asked], options)
    return scored.scores


def score_many(core: Core, pairs: Any, given: Mapping[str, Any]) -> Steps[list[Floats]]:
    options = _options(core, given)
    # The whole job takes its turns as one, so that it keeps no other request waiting.
    options.client = (*options.client, f"job {id(options)}")[:CLIENT_LEVELS]
    if isinstance(pairs, (str, bytes, Mapping)) or not isinstance(pairs, Iterable):
        check.refuse("pairs", "an iterable of (prompt, continuation)", pairs)
    listed = list(pairs)

    def chunk(first: int) -> list[tuple[Any, int]]:
        asked = []
        for index, pair in enumerate(listed[first : first + _CHUNK], first):
            checkpoint()
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                check.refuse(f"pairs[{index}]", "a (prompt, continuation)", pair)
            try:
                asked.append(_tokens(core, *pair))
            except ConfigError as error:
                raise ConfigError(f"pairs[{index}]: {error}") from None
            except ContextLengthError as error:
                raise ContextLengthError(error.prompt_tokens, core.context_length, index) from None
        return asked

    asked = []  # all of them first, since a late fault must not end hours of work
    for first in range(0, len(listed), _CHUNK):
        asked += yield Work(partial(chunk, first), options.client)
    return [scored.scores for scored in (yield from run(core, asked, options))]


def _options(core: Core, given: Mapping[str, Any]) -> Options:
    core.engine.check_open()
    check.known("option", given, _OPTIONS)
    return core.options(given)


def _tokens(core: Core, prompt: Any, continuation: Any) -> tuple[Any, int]:
    """All the ids, and how many of the last are scored."""
    if not (tokens := core.tokens(prompt)):
        raise ConfigError("the prompt is empty: it needs at least one token")
    context = len(tokens)
    if continuation is None:
        context = 1
    elif isinstance(continuation, str):
        limits.TEXT.check("the continuation", len(continuation))
        tokens += core.tokenizer.encode_continuation(continuation, special=True)
    elif isinstance(continuation, (list, tuple)) and str in map(type, continuation):
        raise ConfigError("a continuation is one text or token ids; `score_many` takes several")
    else:
        tokens += core.tokens(continuation)
    if len(tokens) > core.context_length:
        raise ContextLengthError(len(tokens), core.context_length)
    check.whole("a token id", max(tokens), 0, core.vocabulary - 1)
    return np.array(tokens, np.uint32), len(tokens) - context


def run(core: Core, asked: Sequence[tuple[Any, int]], options: Options) -> Steps[list[Scored]]:
    """Scores the last so many of each list of ids, with enough submitted to fill every step."""
    results: list[Scored] = []
    submitted: deque[Ticket | None] = deque()  # None where there is nothing to score
    try:
        while len(results) < len(asked):
            while len(submitted) < min(core.in_flight, len(asked) - len(results)):
                tokens, count = asked[len(results) + len(submitted)]
                ids = np.asarray(tokens).tolist()
                try:
                    submitted.append(core.engine.score(ids, count, options) if count else None)
                except BusyError:
                    if not any(submitted):
                        raise
                    break
            results.append((yield from _collected(submitted[0])))
            submitted.popleft()
    finally:
        for ticket in filter(None, submitted):
            ticket.cancel()
    return results


def _collected(ticket: Ticket | None) -> Steps[Scored]:
    scores, alternatives = bytearray(), []
    while ticket is not None:
        yield [ticket]
        update = ticket.take()
        if update["error"] is not None:
            raise update["error"]
        scores += update["rows"]
        alternatives += update["logprobs"]
        if update["finish"]:
            break
    return Scored(np.frombuffer(scores, np.float32), alternatives)
