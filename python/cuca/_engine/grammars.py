"""A model's compiled grammars."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

from cuca._engine.workers import charge
from cuca.tokenizer import Tokenizer

if TYPE_CHECKING:
    from cuca._native import Grammar, Grammars

# What is kept for reuse. A compiled grammar takes some hundred times the size of its text.
_KEPT = 32
_KEPT_CHARACTERS = 512 << 10


class GrammarCache:
    """Safe to share between threads. Compiling releases the GIL, and can be interrupted."""

    def __init__(self, native: ModuleType, tokenizer: Tokenizer, width: int) -> None:
        self._build = partial(native.Grammars, tokenizer.native, width)
        self._compilers: dict[frozenset[int], Grammars] = {}
        self._recent: OrderedDict[tuple[str, frozenset[int]], Grammar] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, lark: str, ends: frozenset[int]) -> Grammar:
        """Any of `ends` may follow a whole match."""
        with self._lock:
            if ends not in self._compilers:  # a vocabulary's trie is slow to build
                self._compilers[ends] = self._build(sorted(ends))
            compiler, grammar = self._compilers[ends], self._recent.get((lark, ends))
        grammar = grammar or compiler.compile(lark, _meter())
        with self._lock:
            recent = self._recent
            recent[lark, ends] = grammar
            recent.move_to_end((lark, ends))
            while len(recent) > 1 and (
                len(recent) > _KEPT or sum(len(text) for text, _ in recent) > _KEPT_CHARACTERS
            ):
                recent.popitem(last=False)
        return grammar

    def clear(self) -> None:
        with self._lock:
            self._compilers.clear()
            self._recent.clear()


def _meter() -> Callable[[], None]:
    """A grammar is compiled on a thread of its own, whose time the caller's job has to count."""
    last = time.monotonic()

    def hook() -> None:
        nonlocal last
        before, last = last, time.monotonic()
        charge(last - before)

    return hook
