"""`LocalModel` for asyncio, and `BlockingModel` for scripts. docs/python.md lists the options."""

from __future__ import annotations

import asyncio
import copy
import inspect
import queue
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn, TypeAlias

from cuca import _checks as check
from cuca._engine import rows, scoring
from cuca._engine.core import Core
from cuca._engine.loading import Load, News, plan_for
from cuca._engine.request import Many, Request
from cuca._engine.rows import Floats, OnProgress
from cuca._engine.waiting import SLICE_S, blocking
from cuca.chat import Capabilities, Messages
from cuca.config import LocalModelConfig, Progress, Sampling, Source
from cuca.device import LocalDevice
from cuca.errors import ConfigError, CucaError
from cuca.placement import Placement
from cuca.reply import Reply, Stats
from cuca.stream import BlockingResults, BlockingStream, Results, Stream
from cuca.tokenizer import Tokenizer

TextOrTokens: TypeAlias = str | Iterable[int]
Pairs: TypeAlias = Iterable[tuple[TextOrTokens, TextOrTokens | None]]
Client: TypeAlias = str | tuple[str, ...] | None


class _Model:
    """What needs no waiting. Any thread, task or event loop may use a model."""

    def __init__(self, core: Core) -> None:
        if not isinstance(core, Core):
            raise ConfigError("a model is made by `await LocalModel.load(...)` or `cuca.load(...)`")
        self._core = core

    @property
    def name(self) -> str:
        """The last part of the source, without `.gguf`."""
        return self._core.name

    @property
    def config(self) -> LocalModelConfig:
        return self._core.config

    @property
    def tokenizer(self) -> Tokenizer:
        return self._core.open_tokenizer

    @property
    def device(self) -> LocalDevice:
        """The main device."""
        return self._core.config.devices[0]

    @property
    def context_length(self) -> int:
        return self._core.context_length

    @property
    def sampling(self) -> Sampling:
        """The defaults for requests."""
        return self._core.sampling

    @property
    def placement(self) -> Placement:
        return self._core.placement

    @property
    def capabilities(self) -> Capabilities:
        embeds = self._core.pooling not in (None, "rank")
        infill = self._core.infill_markers is not None
        return replace(self._core.format.capabilities, embeddings=embeds, infill=infill)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """A copy of the file's keys, without the vocabulary's arrays."""
        return copy.deepcopy(self._core.metadata)

    @property
    def prompts(self) -> Mapping[str, str]:
        """What `embed` can put before each text, by `prompt_name`."""
        return dict(self._core.framing.prompts)

    def chat_tokens(self, messages: Messages, **options: Any) -> list[int]:
        """The ids that `chat` would feed the model."""
        return self._core.format.chat(messages, self._core.options(options).chat).tokens

    @property
    def closed(self) -> bool:
        """True after `close`, and after a fault that ended the engine."""
        try:
            self._core.engine.check_open()
        except CucaError:
            return True
        return False

    def stats(self) -> Stats:
        return Stats(**self._core.engine.stats())

    def _run(
        self, given: Any, options: Mapping[str, Any], chat: bool, stream: bool = False
    ) -> Request:
        return Request(self._core, given, self._core.options(options), chat, stream)

    def _many(self, conversations: Any, options: Mapping[str, Any], awaited: bool) -> Many:
        if awaited and isinstance(conversations, AsyncIterable):
            return Many(self._core, aiter(conversations), self._core.options(options))
        if isinstance(conversations, (str, Mapping)) or not isinstance(conversations, Iterable):
            check.refuse("conversations", "an iterable of conversations", conversations)
        return Many(self._core, iter(conversations), self._core.options(options))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} on {', '.join(map(str, self.config.devices))}>"

    def __reduce__(self) -> NoReturn:
        raise ConfigError("a model cannot be pickled or copied: pass its config, and load that")


class LocalModel(_Model):
    """A model in this process. Make one with `await LocalModel.load(...)`."""

    @classmethod
    async def load(cls, source: Source | None = None, **fields: Any) -> LocalModel:
        """Loads a config, or a source with the config's `fields`. Cancelling the task ends it."""
        config = LocalModelConfig.of(source, **fields)
        inbox: asyncio.Queue[News] = asyncio.Queue()
        post = asyncio.get_running_loop().call_soon_threadsafe
        with Load(config, lambda news: post(inbox.put_nowait, news)) as loading:
            while isinstance(news := await inbox.get(), Progress):
                if config.on_progress and inspect.isawaitable(told := config.on_progress(news)):
                    await told
            return cls(loading.outcome(news))

    @staticmethod
    async def plan(source: Source | None = None, **fields: Any) -> Placement:
        """Where a load would put the model, from the file's header alone."""
        return await asyncio.to_thread(plan, source, **fields)

    async def chat(self, messages: Messages, **options: Any) -> Reply:
        """Answers a string, or a list of OpenAI-style messages."""
        return await self._core.perform(self._run(messages, options, chat=True).whole())

    async def complete(self, prompt: TextOrTokens, **options: Any) -> Reply:
        """Continues text, or token ids taken exactly as they are."""
        return await self._core.perform(self._run(prompt, options, chat=False).whole())

    def chat_stream(self, messages: Messages, **options: Any) -> Stream:
        return Stream(self._run(messages, options, chat=True, stream=True))

    def complete_stream(self, prompt: TextOrTokens, **options: Any) -> Stream:
        return Stream(self._run(prompt, options, chat=False, stream=True))

    def chat_many(
        self, conversations: Iterable[Messages] | AsyncIterable[Messages], **options: Any
    ) -> Results:
        """Yields `(index, Reply or CucaError)` as each finishes, reading its input lazily."""
        return Results(self._many(conversations, options, awaited=True))

    async def logits(
        self, tokens: TextOrTokens, last: int | None = None, *, adapter: str | None = None
    ) -> Floats:
        """A row for each token, or for the `last` so many."""
        return await self._core.perform(rows.logits(self._core, tokens, last, adapter))

    async def score(
        self, prompt: TextOrTokens, continuation: TextOrTokens | None = None, **options: Any
    ) -> Floats:
        """The log-probability of each token after the first, or of each of the continuation's."""
        return await self._core.perform(scoring.score(self._core, prompt, continuation, options))

    async def score_many(self, pairs: Pairs, **options: Any) -> list[Floats]:
        """`score(prompt, continuation)` for each pair, in order. They share steps and prefixes."""
        return await self._core.perform(scoring.score_many(self._core, pairs, options))

    async def embed(
        self,
        texts: str | Iterable[str],
        *,
        normalize: bool = True,
        prompt_name: str | None = None,
        truncate: bool = False,
        adapter: str | None = None,
        client: Client = None,
        on_progress: OnProgress = None,
    ) -> Floats:
        """A row for each text, by the file's pooling, of length 1 unless `normalize` is false."""
        job = rows.Job(truncate, adapter, client, on_progress)
        return await self._core.perform(rows.embed(self._core, texts, normalize, prompt_name, job))

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        adapter: str | None = None,
        client: Client = None,
        on_progress: OnProgress = None,
    ) -> Floats:
        """A score for each document, in their order. Higher is more relevant."""
        job = rows.Job(truncate, adapter, client, on_progress)
        return await self._core.perform(rows.rerank(self._core, query, documents, job))

    async def close(self) -> None:
        """Ends open requests with `ClosedError`, and returns once the memory is given back."""
        await self._core.perform(self._core.close())

    async def __aenter__(self) -> LocalModel:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class BlockingModel(_Model):
    """`LocalModel`'s methods without `await`. Make one with `cuca.load(...)`."""

    def chat(self, messages: Messages, **options: Any) -> Reply:
        return blocking(self._run(messages, options, chat=True).whole())

    def complete(self, prompt: TextOrTokens, **options: Any) -> Reply:
        return blocking(self._run(prompt, options, chat=False).whole())

    def chat_stream(self, messages: Messages, **options: Any) -> BlockingStream:
        return BlockingStream(self._run(messages, options, chat=True, stream=True))

    def complete_stream(self, prompt: TextOrTokens, **options: Any) -> BlockingStream:
        return BlockingStream(self._run(prompt, options, chat=False, stream=True))

    def chat_many(self, conversations: Iterable[Messages], **options: Any) -> BlockingResults:
        return BlockingResults(self._many(conversations, options, awaited=False))

    def logits(
        self, tokens: TextOrTokens, last: int | None = None, *, adapter: str | None = None
    ) -> Floats:
        return blocking(rows.logits(self._core, tokens, last, adapter))

    def score(
        self, prompt: TextOrTokens, continuation: TextOrTokens | None = None, **options: Any
    ) -> Floats:
        return blocking(scoring.score(self._core, prompt, continuation, options))

    def score_many(self, pairs: Pairs, **options: Any) -> list[Floats]:
        return blocking(scoring.score_many(self._core, pairs, options))

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        normalize: bool = True,
        prompt_name: str | None = None,
        truncate: bool = False,
        adapter: str | None = None,
        client: Client = None,
        on_progress: OnProgress = None,
    ) -> Floats:
        job = rows.Job(truncate, adapter, client, on_progress)
        return blocking(rows.embed(self._core, texts, normalize, prompt_name, job))

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        adapter: str | None = None,
        client: Client = None,
        on_progress: OnProgress = None,
    ) -> Floats:
        job = rows.Job(truncate, adapter, client, on_progress)
        return blocking(rows.rerank(self._core, query, documents, job))

    def close(self) -> None:
        blocking(self._core.close())

    def __enter__(self) -> BlockingModel:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._core.engine.close()
        if not isinstance(error, KeyboardInterrupt):
            self.close()


def load(source: Source | None = None, **fields: Any) -> BlockingModel:
    """Loads a config, or a source with the config's `fields`. Ctrl-C ends it."""
    return BlockingModel(loaded_by(Load, LocalModelConfig.of(source, **fields)))


def loaded_by(start: Callable[..., Load], config: LocalModelConfig) -> Core:
    """Blocks on a `Load` of some kind, and tells `on_progress` on this thread."""
    if inspect.iscoroutinefunction(config.on_progress):
        raise ConfigError("an async on_progress needs `await LocalModel.load(...)`")
    inbox: queue.SimpleQueue[News] = queue.SimpleQueue()
    with start(config, inbox.put) as loading:
        while True:
            news = None
            with suppress(queue.Empty):
                news = inbox.get(timeout=SLICE_S)
            if isinstance(news, Progress) and config.on_progress:
                config.on_progress(news)
            elif isinstance(news, (Core, BaseException)):
                return loading.outcome(news)


def plan(source: Source | None = None, **fields: Any) -> Placement:
    """Where a load would put the model, from the file's header alone."""
    return plan_for(LocalModelConfig.of(source, **fields))
