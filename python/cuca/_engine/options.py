"""A request's options, checked, with the model's defaults filled in."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from cuca import _checks as check
from cuca._engine.sampling import for_engine
from cuca._limits import FILES, NAME, STOP_LENGTH, STOPS, TEXT
from cuca.chat import ChatOptions
from cuca.config import Sampling
from cuca.errors import ConfigError

_SAMPLING = frozenset(each.name for each in fields(Sampling))
_CHAT = frozenset(each.name for each in fields(ChatOptions))
_SHARING = {"cache", "cache_scope", "client"}
_OTHERS = {"max_tokens", "stop", "ignore_eos", "logprobs", "adapter", "suffix", "files"}
_ALL = _SAMPLING | _CHAT | _SHARING | _OTHERS
_PLAIN = ChatOptions()
_ENDLESS = 2**31 - 1
CLIENT_LEVELS = 4


class Options:
    """The engine reads `sampling`, `max_tokens`, `logprobs`, `adapter`, `scope` and `client`."""

    def __init__(
        self, given: Mapping[str, Any], defaults: Sampling, adapters: Collection[str]
    ) -> None:
        check.known("option", given, _ALL)
        given = {name: value for name, value in given.items() if value is not None}
        sampling = dict(vars(defaults))
        if own := _SAMPLING.intersection(given):
            checked = vars(Sampling(**{name: given[name] for name in own}))
            sampling.update((name, checked[name]) for name in own)
        self._seed: int | None = sampling["seed"]
        self.sampling = {**for_engine(sampling), "seeded": self._seed is not None}

        self.chat = _PLAIN if _CHAT.isdisjoint(given) else ChatOptions.take(given)
        self.max_tokens = min(
            check.whole("max_tokens", given.get("max_tokens", _ENDLESS), 0), _ENDLESS
        )
        self.ignore_eos = check.flag("ignore_eos", given.get("ignore_eos", False))
        self.stop = _stops(given.get("stop", ()))
        self.suffix = check.text("suffix", given["suffix"]) if "suffix" in given else None
        self.files = _files(given.get("files", ()))
        if self.files and self.suffix is None:
            raise ConfigError("`files` are context for filling in the middle, and need a `suffix`")
        self.logprobs: int | None = None
        if "logprobs" in given:
            self.logprobs = check.whole("logprobs", given["logprobs"], 0, _ENDLESS)
        self.adapter = adapter_number(given.get("adapter"), adapters)
        scope = _name("cache_scope", given.get("cache_scope", ""))
        self.scope = scope if check.flag("cache", given.get("cache", True)) else None
        self.client = client_path(given.get("client", scope))

    def seed(self) -> int:
        """The one asked for, or else a new one at each call."""
        return int.from_bytes(os.urandom(8), "little") if self._seed is None else self._seed % 2**64


def adapter_number(name: object, adapters: Collection[str]) -> int:
    """As the engine counts them: 0 is none, and 1 the first of the config's."""
    names = [None, *adapters]
    if not (name is None or isinstance(name, str)) or name not in names:
        loaded = ", ".join(map(repr, adapters)) or "none"
        raise ConfigError(f"there is no adapter named {name!r}; the model's `adapters`: {loaded}")
    return names.index(name)


def client_path(value: object) -> tuple[str, ...]:
    """The names of a `client`, outermost first. No client is the one named ""."""
    names = [value or ""] if value is None or isinstance(value, str) else value
    if not isinstance(names, (list, tuple)) or not 1 <= len(names) <= CLIENT_LEVELS:
        check.refuse("client", f"a string, or a tuple of 1 to {CLIENT_LEVELS} strings", value)
    return tuple(_name("client", name) for name in names)


def _name(option: str, value: object) -> str:
    name = check.text(option, value)
    NAME.check(f"`{option}`", len(name))
    return name


def _stops(value: object) -> list[str]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, (list, tuple, set, frozenset)) or "" in stops:
        check.refuse("stop", "a string or a list of strings, none of them empty", value)
    STOPS.check("`stop`", len(stops))
    texts = [check.text("a stop string", stop) for stop in stops]
    STOP_LENGTH.check("a stop string", max(map(len, texts), default=0))
    return texts


def _files(value: object) -> list[tuple[str, str]]:
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    if not isinstance(pairs, (list, tuple)):
        check.refuse("files", "a mapping from names to texts, or a list of such pairs", value)
    FILES.check("`files`", len(pairs))
    for pair in pairs:
        if not isinstance(pair, (list, tuple)) or len(pair) != 2:
            check.refuse("an item of files", "a (name, text)", pair)
    files = [(_name("a file's name", name), check.text("a file", text)) for name, text in pairs]
    TEXT.check("`files`", sum(len(text) for _, text in files))
    return files
