"""The models that a server offers, by name. A request can reach no other file."""

from __future__ import annotations

import asyncio
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from cuca import ConfigError, LocalModelConfig, ModelFileError, sources
from cuca._engine import drafters, projectors
from cuca.protocols.served import Preamble
from cuca.protocols.service import name_of
from cuca.protocols.wire import Json
from cuca.sources import OnProgress, gguf_names
from cuca.sources.files import Watch
from cuca.sources.names import parse
from cuca.sources.ollama import Modelfile, short_name
from cuca.sources.projectors import Found

if TYPE_CHECKING:
    from cuca.sources.stored import Stored


@dataclass(frozen=True)
class Entry:
    """A model, and how it is served."""

    config: LocalModelConfig
    name: str = ""
    aliases: tuple[str, ...] = ()
    defaults: Json = field(default_factory=dict)  # options of the requests that do not set them
    preamble: Preamble = field(default_factory=Preamble)
    idle_s: float = math.inf  # until it is unloaded
    # What `fetched` and `on_this_machine` find out
    adapters: tuple[str, ...] = ()  # those that are offered as models
    least_context: int = 0
    digest: str = ""
    problem: str = ""  # why it cannot be loaded
    stored: Stored | None = None  # where it was found, and so may still have to be converted

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.adapters

    def fetched(self, progress: OnProgress = None) -> Entry:
        """With files in place of the config's names, so that no request leads to a download."""
        config, name = self.config, self.name or name_of(self.config)
        parse(config.source)  # raises for a wrong name
        try:
            located = sources.Located(config, Watch(progress))
            source = located.resolve().absolute()
            files = {"source": source, "projector": projectors.fetch(config, located, source)}
            if drafter := drafters.source(config):
                files["drafter"] = sources.resolve(drafter, progress).absolute()
        except ModelFileError as error:  # a checkpoint that does not convert
            return replace(self, name=name, problem=str(error))
        local = LocalModelConfig.of(config, **files, quantize=None)
        entry = replace(self, name=name, config=local, adapters=tuple(config.adapters))
        return entry._over(sources.modelfile_of(config.source))

    def _over(self, modelfile: Modelfile) -> Entry:
        """What the operator has not set comes from Ollama's settings for the model."""
        given = modelfile.parameters
        try:
            config = modelfile.under(self.config)
            if len(modelfile.adapters) > 1:
                raise ConfigError("it has several adapters, and cuca applies one")
        except ConfigError as error:
            return replace(self, problem=f"in Ollama's Modelfile, {error}")
        limit, context = given.get("num_predict"), given.get("num_ctx")
        own = {
            "stop": given.get("stop"),
            "max_tokens": limit if isinstance(limit, int) and limit > 0 else None,
        }
        if modelfile.projector and config.projector == "auto":
            config = replace(config, projector=Found(modelfile.projector))
        if modelfile.adapters:
            own["adapter"] = name = f"{self.name} adapter"
            config = replace(config, adapters={**config.adapters, name: modelfile.adapters[0]})
        return replace(
            self,
            config=config,
            defaults={name: value for name, value in own.items() if value} | self.defaults,
            preamble=Preamble(self.preamble.system or modelfile.system, modelfile.messages),
            least_context=context if isinstance(context, int) else 0,
            digest=modelfile.digest,
        )


def on_this_machine(common: Entry) -> Iterator[Entry]:
    """All that `cuca list` shows and that can run, each with the settings of `common`."""
    from cuca.sources import stored

    for name, model in stored.runnable(common.config):
        # A checkpoint is described from its folder until it is converted.
        quantize = common.config.quantize if model.kind == stored.CHECKPOINT else None
        config = replace(common.config, source=model.path, quantize=quantize)
        entry = replace(
            common, name=name, aliases=_aliases(name, model), config=config, stored=model
        )
        yield entry._over(model.modelfile or Modelfile())


def _aliases(name: str, model: Stored) -> tuple[str, ...]:
    """Shorter names, and the other sources that mean the same file."""
    if not model.file:
        return () if model.modelfile else (name.rpartition("/")[2],)
    file = gguf_names.stem(model.file.rpartition("/")[2])
    by_format = f"{model.repository}:{re.split(r'[-.]', file)[-1]}"
    return file, model.repository, by_format, f"{model.repository}:main:{model.file}"


class Catalog:
    """Names match as Ollama's do: in any case, and with or without `:latest`."""

    def __init__(self, entries: Iterable[Entry] | Callable[[], Iterable[Entry]]) -> None:
        """A function is called again at each `refresh`, on another thread."""
        self.entries: list[Entry] = []
        self._names: dict[str, tuple[Entry, str]] = {}
        self._scan = entries if callable(entries) else None
        self._scanning, self._scanned_at = asyncio.Lock(), -math.inf
        if not callable(entries):
            self._fill(list(entries))
            self._check_names()

    @property
    def sole(self) -> Entry | None:
        """The model, if the operator named only one."""
        return self.entries[0] if self._scan is None and len(self.entries) == 1 else None

    def find(self, name: object) -> tuple[Entry, str] | None:
        """The model, and the name that it or its adapter is listed by."""
        sole = self.sole
        if (sole and not sole.adapters) or (name in (None, "") and len(self.entries) == 1):
            return self.entries[0], self.entries[0].name
        if not isinstance(name, str):
            return None
        return self._names.get(name) or self._names.get(short_name(name[:2048]))

    async def refresh(self) -> None:
        """Callers that wait together share one scan."""
        if self._scan is None:
            return
        scan, asked_at = self._scan, time.monotonic()
        async with self._scanning:
            if self._scanned_at <= asked_at:
                self._scanned_at = time.monotonic()
                self._fill(await asyncio.to_thread(lambda: list(_numbered(scan()))))

    def _fill(self, entries: list[Entry]) -> None:
        """A looser spelling counts only where it can mean one model."""
        own = {name: (entry, name) for entry in entries for name in entry.names}
        aliases = [(alias, (entry, entry.name)) for entry in entries for alias in entry.aliases]
        self.entries = sorted(entries, key=lambda e: e.name.lower()) if self._scan else entries
        self._names = _unambiguous(aliases) | _unambiguous(own.items()) | own

    def _check_names(self) -> None:
        names = [name for entry in self.entries for name in (*entry.names, *entry.aliases)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ConfigError(f"two models or adapters are named `{twice[0]}`: see --config")


def _unambiguous(
    pairs: Iterable[tuple[str, tuple[Entry, str]]],
) -> dict[str, tuple[Entry, str]]:
    meanings: dict[str, dict[str, Entry]] = {}
    for spelling, (entry, name) in pairs:
        meanings.setdefault(short_name(spelling), {})[name] = entry
    return {
        spelling: (entry, name)
        for spelling, found in meanings.items()
        for name, entry in found.items()
        if len(found) == 1
    }


def _numbered(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Two checkpoints may both lie in a folder named `final`."""
    seen: set[str] = set()
    for entry in entries:
        name, number = entry.name, 1
        while name in seen:
            name = f"{entry.name}-{(number := number + 1)}"
        seen.add(name)
        yield replace(entry, name=name)
