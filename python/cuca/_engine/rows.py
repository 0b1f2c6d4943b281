"""Calls that give the model's own output: logits, embeddings and ranking scores."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cuca import _checks as check
from cuca._engine.options import adapter_number
from cuca._engine.waiting import Steps
from cuca.errors import BusyError, ConfigError, ContextLengthError

if TYPE_CHECKING:
    from cuca._engine.core import Core
    from cuca._native import Ticket

Floats: TypeAlias = NDArray[np.float32]
_LOGITS, _POOLED = 0, 1  # the graph's outputs


def logits(core: Core, given: Any, last: int | None, adapter: str | None) -> Steps[Floats]:
    tokens = core.tokens(given)
    count = len(tokens) if last is None else check.whole("last", last, 1, max(1, len(tokens)))
    ticket = core.engine.read(tokens, count, _LOGITS, adapter_number(adapter, core.config.adapters))
    return (yield from _read(core, ticket, count, _LOGITS))


def embed(
    core: Core, texts: str | Iterable[str], normalize: bool, adapter: str | None
) -> Steps[Floats]:
    core.engine.check_open()
    if core.pooling in (None, "rank"):
        kind = "ranks texts: use `rerank`" if core.pooling else "has no pooling_type"
        raise ConfigError(f"`{core.name}` is not an embedding model: its file {kind}")
    check.flag("normalize", normalize)
    listed = [texts] if isinstance(texts, str) else _texts("texts", texts)
    prompts = yield lambda: [_framed(core, core.tokenizer.encode(text)) for text in listed]
    rows = yield from _pooled(core, prompts, adapter)
    if normalize:
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-30))
    return rows[0] if isinstance(texts, str) else rows


def rerank(core: Core, query: str, documents: Iterable[str], adapter: str | None) -> Steps[Floats]:
    core.engine.check_open()
    if core.pooling != "rank":
        raise ConfigError(f"`{core.name}` is not a reranker: its file has no ranking head")
    pair = partial(_pair, core, check.text("query", query))
    listed = _texts("documents", documents)
    rows = yield from _pooled(
        core, (yield lambda: [pair(document) for document in listed]), adapter
    )
    if rows.shape[1] > 1:  # classes, of which the first is "relevant"
        rows = np.exp(rows - np.logaddexp.reduce(rows, axis=1, keepdims=True))
    return rows[:, 0].copy()


def _texts(name: str, given: object) -> list[str]:
    if isinstance(given, (str, bytes)) or not isinstance(given, Iterable):
        check.refuse(name, "a list of strings", given)
    return [check.text(f"{name}[{index}]", text) for index, text in enumerate(given)]


def _framed(core: Core, tokens: list[int]) -> list[int]:
    tokenizer = core.tokenizer
    end = [tokenizer.eos_id] if tokenizer.add_eos and tokenizer.eos_id is not None else []
    return tokenizer.with_bos(tokens) + end


def _pair(core: Core, query: str, document: str) -> list[int]:
    tokenizer, template = core.tokenizer, core.rerank_template
    if not isinstance(template, str):
        asked = _framed(core, tokenizer.encode(query))
        return asked + _framed(core, tokenizer.encode(document))[tokenizer.add_bos :]
    given = {"{query}": query, "{document}": document}
    pieces = re.split(r"(\{query\}|\{document\})", template)
    parts = [(given.get(piece, piece), piece not in given) for piece in pieces]
    return tokenizer.with_bos(tokenizer.encode_parts(parts))


def _pooled(core: Core, prompts: list[list[int]], adapter: str | None) -> Steps[Floats]:
    """A row for each prompt. All are checked before any is run."""
    number = adapter_number(adapter, core.config.adapters)
    for index, tokens in enumerate(prompts):
        if not tokens:
            raise ConfigError(f"text {index} is empty, and this model adds no token of its own")
        if len(tokens) > core.context_length:
            raise ContextLengthError(len(tokens), core.context_length)
    rows = np.empty((len(prompts), core.engine.width(_POOLED)), np.float32)
    submitted: deque[tuple[Ticket, int]] = deque()
    try:
        for index in range(len(prompts)):
            while len(submitted) < core.in_flight and index + len(submitted) < len(prompts):
                tokens = prompts[index + len(submitted)][: 1 if core.pooling == "first" else None]
                count = len(tokens) if core.pooling == "mean" else 1
                try:
                    submitted.append((core.engine.read(tokens, count, _POOLED, number), count))
                except BusyError:
                    if not submitted:
                        raise
                    break
            rows[index] = (yield from _read(core, *submitted.popleft(), _POOLED)).mean(axis=0)
    finally:
        for ticket, _ in submitted:
            ticket.cancel()
    return rows


def _read(core: Core, ticket: Ticket, count: int, output: int) -> Steps[Floats]:
    try:
        rows, filled = np.empty((count, core.engine.width(output)), np.float32), 0
        while True:
            yield [ticket]
            update = ticket.take()
            if update["error"] is not None:
                raise update["error"]
            part = np.frombuffer(update["rows"], np.float32)
            rows.reshape(-1)[filled : filled + part.size] = part
            filled += part.size
            if update["finish"]:
                return rows
    finally:
        ticket.cancel()
