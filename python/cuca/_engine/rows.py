"""Calls that give the model's own output: logits, embeddings and ranking scores."""

from __future__ import annotations

import inspect
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cuca import _checks as check
from cuca._engine.framing import Framed
from cuca._engine.options import adapter_number, client_path
from cuca._engine.waiting import Steps, read_rows
from cuca._engine.workers import Work
from cuca.config import Progress
from cuca.errors import BusyError, ConfigError

if TYPE_CHECKING:
    from cuca._engine.core import Core
    from cuca._native import Ticket

Floats: TypeAlias = NDArray[np.float32]
OnProgress: TypeAlias = Callable[[Progress], object] | None
_Frame: TypeAlias = Callable[[list[str]], list[Framed]]
_LOGITS, _POOLED = "logits", "pooled"  # the graph's outputs
_CHUNK = 512  # texts that are tokenized at a time
_REPORT_EVERY = 32  # texts


def logits(core: Core, given: Any, last: int | None, adapter: str | None) -> Steps[Floats]:
    core.check_decoder()
    tokens = core.tokens(given)
    count = len(tokens) if last is None else check.whole("last", last, 1, max(1, len(tokens)))
    number = adapter_number(adapter, core.config.adapters)
    ticket = core.engine.read(
        array("I", tokens).tobytes(), count, _LOGITS, number, client_path(None)
    )
    return (yield from read_rows(core.engine, ticket, count, _LOGITS))


@dataclass(frozen=True)
class Job:
    """The options that `embed` and `rerank` share, as the caller gave them."""

    truncate: bool
    adapter: str | None
    client: object
    on_progress: OnProgress


def embed(
    core: Core, texts: str | Iterable[str], normalize: bool, prompt_name: str | None, job: Job
) -> Steps[Floats]:
    core.engine.check_open()
    if core.pooling in (None, "rank"):
        kind = "ranks texts: use `rerank`" if core.pooling else "has no pooling_type"
        raise ConfigError(f"`{core.name}` is not an embedding model: its file {kind}")
    check.flag("normalize", normalize)
    listed = _texts("texts", [texts] if isinstance(texts, str) else texts)
    frame = partial(core.framing.singles, core.framing.prompt(prompt_name))
    rows = yield from _pooled(core, "embed", frame, listed, job)
    if normalize:  # with no second array of their size
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        rows /= np.maximum(lengths, np.float32(1e-30))[:, None]
    return rows[0] if isinstance(texts, str) else rows


def rerank(core: Core, query: str, documents: Iterable[str], job: Job) -> Steps[Floats]:
    core.engine.check_open()
    if core.pooling != "rank":
        kind = "embeds texts: use `embed`" if core.pooling else "has no ranking head"
        raise ConfigError(f"`{core.name}` is not a reranker: its file {kind}")
    frame = partial(core.framing.pairs, check.text("query", query))
    rows = yield from _pooled(core, "rerank", frame, _texts("documents", documents), job)
    if rows.shape[1] > 1:  # classes
        rows = np.exp(rows - np.logaddexp.reduce(rows, axis=1, keepdims=True))
    return rows[:, -1 if core.encoder else 0].copy()  # the class "relevant"


def _texts(name: str, given: object) -> list[str]:
    if isinstance(given, (str, bytes)) or not isinstance(given, Iterable):
        check.refuse(name, "a list of strings", given)
    return [check.text(f"{name}[{index}]", text) for index, text in enumerate(given)]


def _pooled(core: Core, stage: str, frame: _Frame, texts: list[str], job: Job) -> Steps[Floats]:
    """A row for each text. A chunk of them is tokenized while the device runs those before it."""
    number, path = adapter_number(job.adapter, core.config.adapters), client_path(job.client)
    check.flag("truncate", job.truncate)
    report = job.on_progress
    if report is not None and (not callable(report) or inspect.iscoroutinefunction(report)):
        check.refuse("on_progress", "a plain function", report)

    def chunk(first: int) -> list[Framed]:
        framed = frame(texts[first : first + _CHUNK])
        core.framing.verify(framed, first, job.truncate)
        return framed

    if len(texts) > _CHUNK and not job.truncate:  # a late text must not end hours of work
        for first in range(0, len(texts), _CHUNK):
            yield Work(partial(chunk, first), path)
    rows = np.empty((len(texts), core.engine.width(_POOLED)), np.float32)
    ready: deque[Framed] = deque()
    submitted: deque[tuple[Ticket, int]] = deque()
    try:
        for done in range(len(texts)):
            if report and done % _REPORT_EVERY == 0:
                report(Progress(stage, done, len(texts)))
            while len(submitted) < core.in_flight and done + len(submitted) < len(texts):
                if not ready:
                    ready += yield Work(partial(chunk, done + len(submitted)), path)
                try:
                    submitted.append(_submit(core, ready[0], number, path))
                except BusyError:
                    if not submitted:
                        raise
                    break
                ready.popleft()
            read = yield from read_rows(core.engine, *submitted.popleft(), _POOLED)
            rows[done] = read[0] if len(read) == 1 else read.mean(axis=0)
    finally:
        for ticket, _ in submitted:
            ticket.cancel()
    if report:
        report(Progress(stage, len(texts), len(texts)))
    return rows


def _submit(core: Core, text: Framed, adapter: int, client: Sequence[str]) -> tuple[Ticket, int]:
    """With the number of rows that will come. Only an encoder pools on its device."""
    tokens, count, second = text.tokens, 1, None
    if core.encoder:
        second = len(tokens) if text.second is None else text.second
    else:
        tokens = tokens[: 1 if core.pooling == "first" else None]
        count = len(tokens) if core.pooling == "mean" else 1
    return core.engine.read(tokens.tobytes(), count, _POOLED, adapter, client, second), count
