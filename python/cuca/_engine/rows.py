"""Calls that give the model's own output: logits, embeddings and ranking scores."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cuca import _checks as check
from cuca._engine.options import adapter_number, client_path
from cuca._engine.waiting import Steps
from cuca._engine.workers import Work
from cuca.chat.interrupt import checkpoint
from cuca.errors import BusyError, ConfigError, ContextLengthError

if TYPE_CHECKING:
    from cuca._engine.core import Core
    from cuca._native import Ticket

Floats: TypeAlias = NDArray[np.float32]
_Encode: TypeAlias = Callable[[str], list[int]]
_LOGITS, _POOLED = "logits", "pooled"  # the graph's outputs


def logits(core: Core, given: Any, last: int | None, adapter: str | None) -> Steps[Floats]:
    tokens = core.tokens(given)
    count = len(tokens) if last is None else check.whole("last", last, 1, max(1, len(tokens)))
    number = adapter_number(adapter, core.config.adapters)
    ticket = core.engine.read(tokens, count, _LOGITS, number, client_path(None))
    return (yield from _read(core, ticket, count, _LOGITS))


def embed(
    core: Core, texts: str | Iterable[str], normalize: bool, adapter: str | None, client: object
) -> Steps[Floats]:
    core.engine.check_open()
    if core.pooling in (None, "rank"):
        kind = "ranks texts: use `rerank`" if core.pooling else "has no pooling_type"
        raise ConfigError(f"`{core.name}` is not an embedding model: its file {kind}")
    check.flag("normalize", normalize)
    listed = [texts] if isinstance(texts, str) else _texts("texts", texts)
    rows = yield from _pooled(core, partial(_single, core), listed, adapter, client)
    if normalize:
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.float32(1e-30))
    return rows[0] if isinstance(texts, str) else rows


def rerank(
    core: Core, query: str, documents: Iterable[str], adapter: str | None, client: object
) -> Steps[Floats]:
    core.engine.check_open()
    if core.pooling != "rank":
        raise ConfigError(f"`{core.name}` is not a reranker: its file has no ranking head")
    pair = partial(_pair, core, check.text("query", query))
    listed = _texts("documents", documents)
    rows = yield from _pooled(core, pair, listed, adapter, client)
    if rows.shape[1] > 1:  # classes, of which the first is "relevant"
        rows = np.exp(rows - np.logaddexp.reduce(rows, axis=1, keepdims=True))
    return rows[:, 0].copy()


def _texts(name: str, given: object) -> list[str]:
    if isinstance(given, (str, bytes)) or not isinstance(given, Iterable):
        check.refuse(name, "a list of strings", given)
    return [check.text(f"{name}[{index}]", text) for index, text in enumerate(given)]


def _single(core: Core, text: str) -> list[int]:
    tokenizer = core.tokenizer
    end = [tokenizer.eos_id] if tokenizer.add_eos and tokenizer.eos_id is not None else []
    return tokenizer.with_bos(tokenizer.encode(text)) + end


def _pair(core: Core, query: str, document: str) -> list[int]:
    tokenizer, template = core.tokenizer, core.rerank_template
    if not isinstance(template, str):
        return _single(core, query) + _single(core, document)[tokenizer.add_bos :]
    given = {"{query}": query, "{document}": document}
    pieces = re.split(r"(\{query\}|\{document\})", template)
    parts = [(given.get(piece, piece), piece not in given) for piece in pieces]
    return tokenizer.with_bos(tokenizer.encode_parts(parts))


def _prompts(core: Core, encode: _Encode, texts: list[str]) -> list[NDArray[np.uint32]]:
    """As arrays, which take a tenth of the memory of lists."""
    prompts = []
    for index, text in enumerate(texts):
        checkpoint()
        tokens = encode(text)
        if not tokens:
            raise ConfigError(f"text {index} is empty, and this model adds no token of its own")
        if len(tokens) > core.context_length:
            raise ContextLengthError(len(tokens), core.context_length)
        prompts.append(np.array(tokens, np.uint32))
    return prompts


def _pooled(
    core: Core, encode: _Encode, texts: list[str], adapter: str | None, client: object
) -> Steps[Floats]:
    """A row for each text. All are checked before any is run."""
    number, path = adapter_number(adapter, core.config.adapters), client_path(client)
    prompts = yield Work(partial(_prompts, core, encode, texts), path)
    rows = np.empty((len(prompts), core.engine.width(_POOLED)), np.float32)
    submitted: deque[tuple[Ticket, int]] = deque()
    try:
        for index in range(len(prompts)):
            while len(submitted) < core.in_flight and index + len(submitted) < len(prompts):
                tokens = prompts[index + len(submitted)][: 1 if core.pooling == "first" else None]
                count = len(tokens) if core.pooling == "mean" else 1
                try:
                    ticket = core.engine.read(tokens.tolist(), count, _POOLED, number, path)
                except BusyError:
                    if not submitted:
                        raise
                    break
                submitted.append((ticket, count))
            rows[index] = (yield from _read(core, *submitted.popleft(), _POOLED)).mean(axis=0)
    finally:
        for ticket, _ in submitted:
            ticket.cancel()
    return rows


def _read(core: Core, ticket: Ticket, count: int, output: str) -> Steps[Floats]:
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
