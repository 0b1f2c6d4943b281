"""A model at work on one request: its choices, side by side, whole or streamed."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cuca import ContextLengthError, LocalModel, Reply, Stream
from cuca import _limits as limits
from cuca._engine import scoring
from cuca._engine.options import Options
from cuca._engine.request import Request
from cuca.chat import Event, Message
from cuca.protocols.errors import ApiError
from cuca.protocols.exchange import Exchange
from cuca.protocols.wire import Json, to_json

T = TypeVar("T")

ENDLESS = 2**31 - 1  # as `max_tokens`
_request_numbers = itertools.count()


@dataclass(frozen=True)
class Preamble:
    """What opens each conversation with a model."""

    system: str = ""  # unless the conversation has its own
    messages: tuple[Message, ...] = ()

    def before(self, history: list[Message]) -> list[Message]:
        if not history or not (self.system or self.messages):
            return history
        own = history[0].get("role") in ("system", "developer")
        system = [{"role": "system", "content": self.system}] * bool(self.system)
        return [*(history[:1] if own else system), *self.messages, *history[own:]]


@dataclass
class Served:
    model: LocalModel
    name: str
    defaults: Json  # options of a request that does not set them
    totals: Counter[str]  # of the service
    exchange: Exchange
    streams: bool
    preamble: Preamble = field(default_factory=Preamble)
    unloads: bool = False  # whether the server decides how long the model stays loaded
    began: float = field(default_factory=time.monotonic)
    earlier: Sequence[int] = ()  # tokens to put before the prompt
    prompt_tokens: Sequence[int] = ()  # of the last prompt, once it is prepared
    _prompts: list[Request] = field(default_factory=list)
    _options: Options = field(init=False)  # of them all
    _choices: int = 1  # of each prompt
    _cap: int | None = None  # tokens of a reply whose log-probabilities reach their limit

    def client(self, users: Iterable[str] = ()) -> tuple[str, ...]:
        """The `client` option. The engine shares its places fairly at each of these levels."""
        return (*self.exchange.client, min(users, default=""), str(next(_request_numbers)))

    def identity(self, users: set[str], salt: str | None) -> Json:
        """The options that say who asks. No field of a body can name another key's scope."""
        for name in (*users, salt or ""):
            limits.NAME.check("the user or `cache_salt`", len(name))
        parts = [self.defaults.get("cache_scope"), self.exchange.key, sorted(users), salt or None]
        scope = hashlib.sha256(to_json(parts).encode()).hexdigest()
        return {"cache_scope": scope, "client": self.client(users)}

    def ask(self, prompts: Sequence[Any], options: Json, chat: bool = True, n: int = 1) -> None:
        """Sets what `replies` or `events` will generate: `n` choices for each of the prompts."""
        options = self.defaults | options | ({"lenient_calls": True} if chat else {})
        if not (choices := len(prompts) * n):
            raise ApiError("the request has no prompt, and so no choices", param="prompt")
        limits.CHOICES.check("`n` times the prompts", choices)
        if isinstance(stops := options.get("stop"), list):
            limits.CHOICE_STOPS.check("the request", choices * len(stops))
        limits.CHOICE_BIASES.check("the request", choices * len(options.get("logit_bias", ())))
        if "logprobs" in options:
            self._cap_replies(options, choices)
        if chat:
            prompts = list(map(self.preamble.before, prompts))
        else:  # a completion's prompt is never added to
            options.pop("show_schema", None)
        core = self.model._core
        checked = self._options = core.options(options)
        self._prompts = [Request(core, prompt, checked, chat, self.streams) for prompt in prompts]
        self._choices = n

    def _cap_replies(self, options: Json, choices: int) -> None:
        """Most replies end long before `max_tokens`, so only one that reaches the cap fails."""
        cap = limits.LOGPROBS.most // (choices * (options["logprobs"] + 1))
        if cap < min(options.get("max_tokens", ENDLESS), self.model.context_length):
            if options.get("ignore_eos"):
                raise limits.LOGPROBS.error("the answer")
            options["max_tokens"] = self._cap = cap

    async def _prepared(self) -> list[Request]:
        """A request for each choice. Those of one prompt share its tokens and its grammar."""
        tokens, characters, requests = 0, 0, []
        for request in self._prompts:
            prompt, _ = await request.core.perform(request.prepare())
            if self.earlier:
                prompt = request.put_first(self.earlier)
            self.prompt_tokens = prompt.tokens
            tokens += self._choices * len(prompt.tokens)
            if len(prompt.tokens) <= self.model.context_length:  # or the engine says that instead
                limits.CHOICE_TOKENS.check("the request", tokens)
            characters += self._choices * len(prompt.grammar or "")
            limits.CHOICE_GRAMMARS.check("the request", characters)
            requests += [request, *map(request.choice, range(1, self._choices))]
        return requests

    async def scores(self) -> list[tuple[list[int], scoring.Scored]]:
        """Each prompt's tokens, and the log-probabilities of those after the first."""
        core, options = self.model._core, self._options
        requests = (await self._prepared())[:: self._choices]
        prompts = [(await core.perform(each.prepare()))[0].tokens for each in requests]
        if (longest := max(map(len, prompts))) > core.context_length:
            raise ContextLengthError(longest, core.context_length)
        count = sum(map(len, prompts)) * self._choices * ((options.logprobs or 0) + 1)
        limits.LOGPROBS.check("the echoed prompt", count)
        asked = [(tokens, max(len(tokens) - 1, 0)) for tokens in prompts]
        return list(
            zip(prompts, await core.perform(scoring.run(core, asked, options)), strict=True)
        )

    async def replies(self) -> list[Reply]:
        async def whole(request: Request) -> Reply:
            try:
                return self._finished(await request.core.perform(request.whole()))
            finally:
                self._count(request)

        return await together(map(whole, await self._prepared()))

    async def events(self) -> AsyncGenerator[tuple[int, Stream, Event | Reply], None]:
        """Runs streams side by side. Each gives (index, stream, event), and its `Reply` last."""
        async with AsyncExitStack() as stack:
            requests = await self._prepared()
            stack.callback(self._count, *requests)
            for request in requests:
                request.joins = self._options.logprobs is None
            streams = [await stack.enter_async_context(Stream(each)) for each in requests]
            if len(streams) == 1:  # spared a queue and a task
                async for event in streams[0]:
                    yield 0, streams[0], event
                yield 0, streams[0], self._finished(streams[0].reply)
                return
            queue: asyncio.Queue[tuple[int, Event | Reply | Exception]] = asyncio.Queue(64)
            tasks = [
                asyncio.create_task(self._forward(*each, queue)) for each in enumerate(streams)
            ]
            stack.push_async_callback(cancel, *tasks)
            running = len(streams)
            while running:
                index, item = await queue.get()
                if isinstance(item, Exception):
                    raise item
                running -= isinstance(item, Reply)
                yield index, streams[index], item

    async def _forward(self, index: int, stream: Stream, queue: asyncio.Queue[Any]) -> None:
        try:
            async for event in stream:
                await queue.put((index, event))
            await queue.put((index, self._finished(stream.reply)))
        except Exception as error:
            await queue.put((index, error))

    def _finished(self, reply: Reply) -> Reply:
        if reply.finish_reason == "cancelled":
            raise ApiError("the model was closed before the reply ended", 503)
        if reply.finish_reason == "length" and len(reply.tokens) == self._cap:
            raise limits.LOGPROBS.error("the answer")
        return reply

    def _count(self, *requests: Request) -> None:
        for request in requests:
            usage = request.reply.usage
            for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
                self.totals[name] += getattr(usage, name)


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    if unfinished := [task for task in tasks if task.cancel()]:
        await asyncio.gather(*unfinished, return_exceptions=True)
