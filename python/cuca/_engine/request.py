"""One request for text, from its submission to its reply; and many of them at once."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from cuca._engine.detokenize import Decoder, engine_stops, joined
from cuca._engine.options import CLIENT_LEVELS, Options
from cuca._engine.waiting import Steps
from cuca._engine.workers import Work
from cuca.chat import Event, Messages, Prompt
from cuca.errors import BusyError, ClosedError, ConfigError, CucaError, OutputError
from cuca.reply import FinishReason, Reply, TextToken, Timings, Usage

if TYPE_CHECKING:
    from cuca._engine.core import Core
    from cuca._native import Grammar, Media, Ticket, _Update

_END = object()
_DECODED_AT_ONCE = 64  # tokens, between which the event loop does other work


class Request:
    """It holds the model open. Dropping it cancels the request."""

    def __init__(self, core: Core, given: Any, options: Options, chat: bool, stream: bool) -> None:
        core.engine.check_open()
        self.core = core
        self._given, self._options, self._chat, self._stream = given, options, chat, stream
        self._prepared: tuple[Prompt, Grammar | None] | None = None
        self._media: list[tuple[int, Media]] = []  # the rows of the prompt's images
        self._encoding_s = 0.0  # the time that those took
        self._choice = 0
        self.ticket: Ticket | None = None
        self._decoder: Decoder | None = None
        self._update: _Update | None = None
        self._prompt_tokens = 0
        self._tokens: list[int] = []
        self._logprobs: list[dict[int, float]] = []
        self._text_tokens: list[TextToken] = []
        self._unread: deque[int] = deque()
        self._events: deque[Event] = deque()
        self._error: CucaError | None = None
        self._waiting = False
        self.finish_reason: FinishReason | None = None
        self.joins = False
        """Whether tokens that a busy engine hands over together may share an event."""

    def prepare(self) -> Steps[tuple[Prompt, Grammar | None]]:
        """Renders, tokenizes, compiles and encodes images, once. Slow work goes to a worker."""
        if self._prepared is None:
            given, options = self._given, self._options
            if isinstance(given, Iterator) and not self._chat:
                given = list(given)  # a worker may have to start over
            work = Work(partial(self.core.prompt, given, options, self._chat), options.client)
            brief = (not isinstance(given, str) or len(given) < 2000) and options.suffix is None
            quick = brief and not self._chat and not options.chat.constrains_answer
            prompt, grammar = work() if quick else (yield work)
            if prompt.images and self.core.vision:
                began = time.monotonic()
                self._media = yield from self.core.vision.media(prompt.images, options)
                self._encoding_s = time.monotonic() - began
            self._prepared = prompt, grammar
        return self._prepared

    def put_first(self, tokens: Sequence[int]) -> Prompt:
        """Makes the prepared prompt go on from `tokens`, which then hold the only BOS."""
        assert self._prepared is not None
        prompt, grammar = self._prepared
        start = self.core.tokenizer.with_bos([])
        own = prompt.tokens[len(start) :]
        prompt = replace(prompt, tokens=self.core.tokens(tokens) + own, checkpoints=())
        self._prepared = prompt, grammar
        return prompt

    def choice(self, number: int) -> Request:
        """Another request that shares what `prepare` made. Its seed is `number` higher."""
        other = Request(self.core, None, self._options, self._chat, self._stream)
        other._prepared, other._media, other._choice = self._prepared, self._media, number
        other._encoding_s = self._encoding_s
        return other

    def start(self) -> Steps[None]:
        if self.ticket is not None or self.finish_reason is not None:
            return
        core, options = self.core, self._options
        prompt, grammar = yield from self.prepare()
        if self.ticket is not None or self.finish_reason is not None:
            return
        ends = [] if options.ignore_eos else list(prompt.end_tokens)
        spell = _Speller(core, prompt, self._chat)
        decoder = Decoder(prompt, options.stop, spell, aligns=options.logprobs is not None)
        stops = engine_stops(options.stop, prompt, core.tokenizer, self._chat)
        self.ticket = core.engine.generate(
            prompt.tokens,
            options,
            (options.seed() + self._choice) % 2**64,
            ends,
            stops,
            grammar,
            self._stream or len(stops) < len(options.stop),
            prompt.checkpoints,
            self._media,
        )
        self._decoder, self._prompt_tokens = decoder, len(prompt.tokens)
        self._given, self._prepared, self._media = None, None, []

    def whole(self) -> Steps[Reply]:
        try:
            yield from self.start()
            while self.finish_reason is None:
                yield from self._wait()
                self._take()
                while len(self._unread) > _DECODED_AT_ONCE and self.finish_reason is None:
                    self._decode([self._unread.popleft() for _ in range(_DECODED_AT_ONCE)])
                    yield None
                self.catch_up()
        finally:
            if self.ticket is not None:  # a traceback may keep it alive
                self.ticket.cancel()
        return self.result()

    def next(self) -> Steps[Event | None]:
        """`None` at the end. Tokens are decoded on demand, so `reply` is never ahead."""
        yield from self.start()
        while not self._events and self.finish_reason is None:
            if not self._unread:
                yield from self._wait()
                self._take()
            if self.joins and self._update and self._update["gathered"]:
                count = min(len(self._unread), _DECODED_AT_ONCE)
                self._decode([self._unread.popleft() for _ in range(count)])
                self._events = joined(self._events)
            else:
                self._decode([self._unread.popleft()] if self._unread else [])
        if self._events:
            return self._events.popleft()
        error, self._error = self._error, None
        if error is not None:
            raise error
        return None

    def close(self) -> Steps[None]:
        """Cancels, and waits for the engine to have let go."""
        self.cancel()
        while self.ticket is not None and not self._waiting and not self.ticket.take()["finish"]:
            yield [self.ticket]

    def cancel(self) -> None:
        if self.finish_reason is None:
            self._end("cancelled")
        self._events.clear()

    def catch_up(self) -> None:
        self._take()
        tokens, self._unread = list(self._unread), deque()
        self._decode(tokens)
        self._align()  # now, and not all at once when the reply has ended
        self._events.clear()

    def result(self) -> Reply:
        if self._error is not None:
            raise self._error
        return self.reply

    @property
    def reply(self) -> Reply:
        decoder, update, count = self._decoder, self._update, len(self._tokens)
        if decoder is None:
            message = {"role": "assistant", "content": ""}
            return Reply(message=message, finish_reason=self.finish_reason)
        cached, parser, text = (
            update["cached_tokens"] if update else 0,
            decoder.parser,
            decoder.text,
        )
        drafts = update["drafts"] if update else (0, 0)
        queue_s, prompt_s, decode_s = update["timings"] if update else (0.0, 0.0, 0.0)
        return Reply(
            text,
            self._tokens.copy(),
            parser.thinking,
            parser.tool_calls,
            {**parser.message, "content": text},
            self.finish_reason,
            Usage(self._prompt_tokens, cached, count, decoder.reasoning_tokens, *drafts),
            Timings(queue_s, self._encoding_s + prompt_s, decode_s),
            None if self._options.logprobs is None else self._logprobs[:count],
            self._options.chat.schema,
            decoder.stop,
            None if self._options.logprobs is None else self.text_tokens(),
        )

    def text_tokens(self, start: int = 0) -> list[TextToken]:
        self._align()
        return self._text_tokens[start:]

    def _align(self) -> None:
        known = self._text_tokens
        found = self._decoder.text_tokens[len(known) :] if self._decoder else []
        known += [
            TextToken(i, at, data, self._tokens[i], self._logprobs[i]) for i, at, data in found
        ]

    def _wait(self) -> Steps[None]:
        assert self.ticket is not None
        if self._waiting:
            raise ConfigError("a stream has one reader, and another is waiting on this one")
        self._waiting = True
        try:
            yield [self.ticket]
        except BaseException:
            self.cancel()
            raise
        finally:
            self._waiting = False

    def _take(self) -> None:
        assert self.ticket is not None
        self._update = self.ticket.take()
        self._unread += self._update["tokens"]
        self._logprobs += map(dict, self._update["logprobs"])

    def _decode(self, tokens: list[int]) -> None:
        assert self._decoder is not None
        assert self._update is not None
        if self.finish_reason is not None:
            return
        count, events = self._decoder.feed(tokens)
        self._tokens += tokens[:count]
        self._events += events
        if self._decoder.stop:
            self._end("stop")
        elif self._update["finish"] and not self._unread:
            self._error = self._update["error"]
            self._end(self._update["finish"])

    def _end(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        if self.ticket is None or self._decoder is None:
            return
        self.ticket.cancel()
        self._events += self._decoder.finish(cut=reason != "stop")
        parser = self._decoder.parser
        if reason != "cancelled" and (reason == "stop" or self._decoder.stop):
            self.finish_reason = "tool_calls" if parser.tool_calls else "stop"
        if parser.problem and reason != "cancelled":
            self._error = OutputError(parser.problem, self.reply)


class _Speller:
    """The bytes of a reply's tokens, in order. End and control tokens have none."""

    def __init__(self, core: Core, prompt: Prompt, chat: bool) -> None:
        self._spell, self._tokenizer = core.native.spell, core.tokenizer.native
        self._shown, self._ends = list(prompt.marker_tokens), prompt.end_tokens
        continues = prompt.shape.options.continue_final_message
        # SentencePiece puts a space before a text's first word. A completion needs it.
        self._at_start = chat and prompt.grammar is None and not continues

    def __call__(self, tokens: list[int]) -> bytes:
        if not self._ends.isdisjoint(tokens):
            tokens = [token for token in tokens if token not in self._ends]
        spelled: bytes = self._spell(self._tokenizer, tokens, self._shown)
        if self._at_start and tokens:
            self._at_start = False
            if spelled.startswith(b" ") and self._tokenizer.decode(tokens[:1], True)[:1] != b" ":
                return spelled[1:]
        return spelled


class Many:
    """Keeps enough conversations submitted to fill every step, and reads no further ahead."""

    def __init__(
        self, core: Core, inputs: Iterator[Messages] | AsyncIterator[Messages], options: Options
    ) -> None:
        core.engine.check_open()
        self.core, self._inputs, self._options = core, inputs, options
        # The whole job takes its turns as one, so that it keeps no other request waiting.
        options.client = (*options.client, f"job {id(self)}")[:CLIENT_LEVELS]
        self._count, self._exhausted, self._cancelled = 0, False, False
        self._running: dict[int, Request] = {}
        self._next: tuple[int, Request] | None = None

    def start(self) -> Steps[None]:
        yield from ()

    def next(self) -> Steps[tuple[int, Reply | CucaError] | None]:
        """`None` at the end."""
        try:
            return (yield from self._advance())
        except BaseException:
            self.cancel()
            raise

    def _advance(self) -> Steps[tuple[int, Reply | CucaError] | None]:
        while True:
            if self._cancelled:
                return None
            if (result := self._finished()) is not None:
                return result
            if len(self._running) < self.core.in_flight and (yield from self._read()):
                assert self._next is not None
                (index, run), self._next = self._next, None
                try:
                    yield from run.start()
                    self._running[index] = run
                    continue
                except ClosedError:
                    raise
                except CucaError as error:
                    if not (isinstance(error, BusyError) and self._running):
                        return index, error
                    self._next = index, run
            if not self._running:
                return None
            yield [run.ticket for run in self._running.values() if run.ticket]

    def cancel(self) -> None:
        self._cancelled = True
        for run in self._running.values():
            run.cancel()

    def close(self) -> Steps[None]:
        self.cancel()
        for run in list(self._running.values()):
            yield from run.close()

    def _read(self) -> Steps[bool]:
        if self._next is None and not self._exhausted:
            inputs = self._inputs
            if isinstance(inputs, Iterator):
                given = next(inputs, _END)
            else:
                given = yield anext(inputs, _END)
            self._exhausted = given is _END
            if not self._exhausted:
                self._next = self._count, Request(self.core, given, self._options, True, False)
                self._count += 1
        return self._next is not None

    def _finished(self) -> tuple[int, Reply | CucaError] | None:
        for index, run in self._running.items():
            if run.ticket is not None and run.ticket.has_news():
                run.catch_up()
            if run.finish_reason is not None:
                del self._running[index]
                try:
                    return index, run.result()
                except ClosedError:
                    raise
                except CucaError as error:
                    return index, error
        return None
