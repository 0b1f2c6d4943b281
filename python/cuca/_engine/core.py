"""A loaded model, behind both `LocalModel` and `BlockingModel`."""

from __future__ import annotations

import os
import weakref
from array import array
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from cuca import _checks as check
from cuca import _limits as limits
from cuca._engine.checkpoints import checkpoints
from cuca._engine.framing import Framing
from cuca._engine.grammars import GrammarCache
from cuca._engine.infill import Markers
from cuca._engine.options import Options
from cuca._engine.sampling import default_sampling
from cuca._engine.vision import Vision
from cuca._engine.waiting import SLICE_S, Steps, T, awaiting
from cuca._engine.workers import Workers
from cuca._lower import Prepared
from cuca.chat import ChatFormat, ChatOptions, Prompt
from cuca.chat.grammar.gbnf import in_lark
from cuca.chat.interrupt import checkpoint
from cuca.config import LocalModelConfig
from cuca.errors import ConfigError, ContextLengthError
from cuca.tokenizer import PromptBounds, Tokenizer

if TYPE_CHECKING:
    from cuca._native import Engine, Grammar

_COUNTED_TOKENS = 1 << 20  # `chat_tokens` gives this many even where the context is shorter


class Core:
    """Requests hold it too, so the engine closes once the model and all of them are dropped."""

    def __init__(
        self,
        native: ModuleType,
        engine: Engine,
        config: LocalModelConfig,
        metadata: Mapping[str, Any],
        prepared: Prepared,
        tokenizer: Tokenizer,
        vision: Vision | str,
    ) -> None:
        """In place of `vision`, a model without a projector gives the reason."""
        weakref.finalize(self, engine.close).atexit = False
        self.vision = None if isinstance(vision, str) else vision
        if self.vision:
            weakref.finalize(self, self.vision.close).atexit = False
        self.native, self.engine, self.config = native, engine, config
        self.name = Path(os.fspath(config.source)).name.removesuffix(".gguf")
        self.placement, self.pooling = prepared.placement, prepared.pooling
        self.encoder, self.metadata, self.tensors = prepared.encoder, metadata, prepared.tensors
        self.context_length, self.vocabulary = (
            prepared.model.limits.context,
            prepared.model.vocabulary,
        )
        self.open_tokenizer = tokenizer
        """The caller's. Requests use `tokenizer`, which is bounded and can be interrupted."""
        most = max(self.context_length, _COUNTED_TOKENS)
        self.tokenizer = tokenizer = tokenizer.within(
            PromptBounds(most, self.context_length, checkpoint)
        )
        self.sampling = default_sampling(config.sampling, metadata)
        sight = self.vision.projector if self.vision else f"`{self.name}` reads no images: {vision}"
        self.format = ChatFormat.of(tokenizer, metadata, config.chat_template, sight)
        self.framing = Framing(self.open_tokenizer, metadata, self.context_length)
        self.in_flight = 2 * prepared.model.limits.sequences
        """How many requests a job of many keeps submitted."""
        self._workers = Workers()
        self._grammars = GrammarCache(native, tokenizer, self.vocabulary)

    def check_decoder(self) -> None:
        if self.encoder:
            does, call = ("ranks", "rerank") if self.pooling == "rank" else ("embeds", "embed")
            raise ConfigError(f"`{self.name}` {does} texts, and writes none: use `{call}`")

    def options(self, given: Mapping[str, Any]) -> Options:
        self.check_decoder()
        return Options(given, self.sampling, self.config.adapters)

    def prompt(self, given: Any, options: Options, chat: bool) -> tuple[Prompt, Grammar | None]:
        self.engine.check_open()
        shaping = in_lark(options.chat, self.tokenizer)
        if options.suffix is not None:
            if chat:
                raise ConfigError("`suffix` is an option of a completion, not of chat")
            prompt = self._infill_prompt(given, options.suffix, options.files, shaping)
        elif chat:
            prompt = self.format.chat(given, shaping)
            if options.scope is not None and not self.engine.keeps_every_prefix():
                lengths = checkpoints(self.format, given, shaping, prompt)
                prompt = replace(prompt, checkpoints=lengths)
        else:
            prompt = self.format.completion(self.tokens(given), shaping)
        if prompt.grammar is not None and options.ignore_eos:
            raise ConfigError("ignore_eos cannot be used where a grammar decides the reply's end")
        costly = prompt.images or prompt.grammar is not None
        if costly and len(prompt.tokens) > self.context_length:  # the engine's refusal, but sooner
            raise ContextLengthError(len(prompt.tokens), self.context_length)
        if prompt.grammar is None:
            return prompt, None
        compiled = partial(self._grammars.compile, custom=options.chat.grammar is not None)
        try:
            grammar = compiled(check.text("the grammar", prompt.grammar), prompt.end_tokens)
        except ConfigError:
            for looser in prompt.looser_grammars():
                with suppress(ConfigError):
                    return prompt, compiled(looser, prompt.end_tokens)
            raise
        return prompt, grammar

    @cached_property
    def infill_markers(self) -> Markers | None:
        return None if self.encoder else Markers.of(self.open_tokenizer, self.metadata)

    def _infill_prompt(
        self, given: Any, suffix: str, files: list[tuple[str, str]], shaping: ChatOptions
    ) -> Prompt:
        if (markers := self.infill_markers) is None:
            raise ConfigError(
                f"`{self.name}` cannot fill in before a `suffix`: its vocabulary has no tokens "
                "for that, such as <|fim_prefix|>"
            )
        prefix = given if isinstance(given, str) else self.tokens(given)
        limits.TEXT.check("the prompt with its `suffix`", len(prefix) + len(suffix))
        tokens = markers.prompt(self.tokenizer, prefix, suffix, files)
        prompt = self.format.completion(tokens, shaping)
        return replace(prompt, end_tokens=prompt.end_tokens | markers.ends)

    def tokens(self, given: Any) -> list[int]:
        """Ids exactly as they are; text with its control tokens, and any BOS that is wanted."""
        if isinstance(given, str):
            limits.TEXT.check("the prompt", len(given))
            return self.tokenizer.with_bos(self.tokenizer.encode(given, special=True))
        if isinstance(given, (bytes, bytearray, Mapping, set)) or not hasattr(given, "__iter__"):
            check.refuse("the prompt", "text or a list of token ids", given)
        tokens = given.tolist() if hasattr(given, "tolist") else list(given)
        if not isinstance(tokens, list):
            check.refuse("the prompt", "text or a list of token ids", given)
        try:
            array(
                "I", tokens
            )  # the quickest check that all are whole numbers; the engine does more
        except (TypeError, OverflowError):
            for token in tokens:
                check.whole("a token id", token, 0, self.vocabulary - 1)
        return tokens

    async def perform(self, steps: Steps[T]) -> T:
        return await awaiting(steps, self.native, self._workers.run)

    def close(self) -> Steps[None]:
        engines: list[Engine | Vision] = [self.engine, *filter(None, [self.vision])]
        for engine in engines:
            engine.close()
        for engine in engines:
            while not engine.join(0) and not (yield partial(engine.join, SLICE_S)):
                pass
        self._grammars.clear()
        self._workers = Workers()  # dropping the old pool ends its threads
