"""A model's compiled grammars."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

from cuca._engine import grammar_trial as trial
from cuca._engine.workers import charge
from cuca._runtime import native_for
from cuca.errors import BusyError, ConfigError
from cuca.tokenizer import Tokenizer

if TYPE_CHECKING:
    from cuca._native import Grammar, Grammars

# What is kept for reuse. A compiled grammar takes some hundred times the size of its text.
_KEPT = 32
_KEPT_CHARACTERS = 512 << 10
_SHORT = 16 << 10  # characters, up to which a cost in the square of the length is harmless


class GrammarCache:
    """Safe to share between threads. Compiling releases the GIL, and can be interrupted."""

    def __init__(self, native: ModuleType, tokenizer: Tokenizer, width: int) -> None:
        self._tokenizer, self._width = tokenizer, width
        self._build = partial(native.Grammars, tokenizer.native, width)
        self._compilers: dict[frozenset[int], Grammars] = {}
        self._recent: OrderedDict[tuple[str, frozenset[int]], Grammar] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, lark: str, ends: frozenset[int], custom: bool) -> Grammar:
        """Any of `ends` may follow a whole match. A `custom` one is the caller's own Lark."""
        with self._lock:
            if ends not in self._compilers:  # a vocabulary's trie is slow to build
                self._compilers[ends] = self._build(sorted(ends))
            compiler, grammar = self._compilers[ends], self._recent.get((lark, ends))
        if grammar is None:
            # Terminals made of terminals, and intersections of patterns, can cost exponentially.
            if custom or len(lark) > _SHORT or " & " in lark or '"pattern' in lark:
                self._try(lark, ends)
            grammar = compiler.compile(lark, _meter())
        with self._lock:
            recent = self._recent
            recent[lark, ends] = grammar
            recent.move_to_end((lark, ends))
            while len(recent) > 1 and (
                len(recent) > _KEPT or sum(len(text) for text, _ in recent) > _KEPT_CHARACTERS
            ):
                recent.popitem(last=False)
        return grammar

    def _try(self, lark: str, ends: frozenset[int]) -> None:
        markers = {token: name.encode() for name, token in self._tokenizer.markers.items()}
        extension, arguments = (
            str(native_for().__file__),
            (lark, self._width, markers, sorted(ends)),
        )
        try:
            affordable = trial.is_affordable(extension, arguments, _meter())
        except OSError as error:
            raise BusyError(f"no process can be started to try the grammar: {error}") from error
        if not affordable:
            raise ConfigError(
                "the constraint on the output cannot be enforced: compiling it is over the limit "
                f"of {trial.MOST_SECONDS} s or {trial.MOST_MIB} MiB"
            )

    def clear(self) -> None:
        with self._lock:
            self._compilers.clear()
            self._recent.clear()


def _meter() -> Callable[[], None]:
    """Another thread or process compiles a grammar, whose time the caller's job has to count."""
    last = time.monotonic()

    def hook() -> None:
        nonlocal last
        before, last = last, time.monotonic()
        charge(last - before)

    return hook
