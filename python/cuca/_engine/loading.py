"""Loading, on a thread of its own, and the closing of engines that nobody closed."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Literal

from cuca import _lower, sources
from cuca._engine.core import Core
from cuca._engine.waiting import SLICE_S
from cuca._lower import Prepared
from cuca._lower.spec import LoadSpec
from cuca._runtime import native_for
from cuca._runtime.hardware import best_device, find_card
from cuca.config import LocalModelConfig, Progress
from cuca.errors import ClosedError, ConfigError
from cuca.graph import Bundle, Source
from cuca.models.drafters import ASSISTANT
from cuca.placement import Placement
from cuca.tokenizer import Tokenizer
from cuca.verify import selfcheck

if TYPE_CHECKING:
    from cuca._native import Engine, Gguf

log = logging.getLogger("cuca")

News = Progress | Core | BaseException
_EXIT_PATIENCE_S = 10
_PADDING = 1024  # how many of their last tokens the vocabularies of one family may differ in

# Those whose threads may be running. At exit, a driver must not be torn down under one.
_engines: set[Engine] = set()
_loads: set[Load] = set()  # past their download, and so perhaps checking a device


@atexit.register
def _close_engines() -> None:
    deadline = time.monotonic() + _EXIT_PATIENCE_S
    for load in list(_loads):
        load.cancel()
        load.thread.join(max(0.0, deadline - time.monotonic()))
    engines = list(_engines)
    for engine in engines:
        engine.close()
    for engine in engines:
        engine.join(max(0.0, deadline - time.monotonic()))


def plan_for(config: LocalModelConfig) -> Placement:
    config = _settled(config)
    header, drafter = sources.header(config), _drafter_source(config)
    follower = _follower(config, sources.header(drafter) if drafter else None)
    return _lower.plan(Bundle(header, _adapters(native_for(), config), follower), config)


def _drafter_source(config: LocalModelConfig) -> LocalModelConfig | None:
    """What finds the drafter's file, where it has one."""
    if config.drafter is None or config.drafter in ("lookup", "in-trunk"):
        return None
    return LocalModelConfig(config.drafter, cache_dir=config.cache_dir, hf_token=config.hf_token)


def _follower(config: LocalModelConfig, file: Source | None) -> Source | Literal["in-trunk"] | None:
    if file and file.metadata().get("general.architecture") == ASSISTANT:
        return file
    return "in-trunk" if config.drafter == "in-trunk" else None


def _adapters(native: ModuleType, config: LocalModelConfig) -> dict[str, Gguf]:
    files = config.adapters.items()
    return {name: native.Gguf(os.path.expanduser(path), adapter=True) for name, path in files}


def _settled(config: LocalModelConfig) -> LocalModelConfig:
    if config.device != "auto":
        return config
    device = best_device()
    if device.required_feature is None:  # without a GPU, these two hold by themselves
        layers = None if config.gpu_layers == "fit" else config.gpu_layers
        return replace(config, device=device, gpu_layers=layers, memory_limit=None)
    return replace(config, device=device)


class Load:
    """Runs while its block does. `post` is told of progress, then of the model or the error."""

    def __init__(self, config: LocalModelConfig, post: Callable[[News], object]) -> None:
        self._post = post
        self._cancelled = threading.Event()
        self._engine: Engine | None = None
        self.thread = threading.Thread(None, self._run, "cuca-load", [config], daemon=True)

    def __enter__(self) -> Load:
        self.thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self.cancel()

    @staticmethod
    def outcome(news: Core | BaseException) -> Core:
        if isinstance(news, BaseException):
            raise news
        return news

    def cancel(self) -> None:
        self._cancelled.set()
        if self._engine is not None:
            self._engine.close()

    def _run(self, config: LocalModelConfig) -> None:
        try:
            self._tell(self._load(_settled(config)))
        except BaseException as error:
            self.cancel()
            self._tell(error)
        finally:
            _loads.discard(self)

    def _tell(self, news: News) -> None:
        try:
            self._post(news)
        except RuntimeError:  # the caller's event loop is closed
            self.cancel()

    def _check(self) -> None:
        if self._cancelled.is_set():
            raise ClosedError("the load was cancelled")

    def _open(self, native: ModuleType, config: LocalModelConfig) -> Gguf:
        path = sources.resolve(config, self._tell, self._cancelled.is_set)
        self._check()
        file: Gguf = native.Gguf(path)
        return file

    def _load(self, config: LocalModelConfig) -> Core:
        native = native_for(config.devices[0])
        for device in config.devices:  # before a long download
            find_card(native, device)
        adapters = _adapters(native, config)
        file = self._open(native, config)
        drafter_source = _drafter_source(config)
        drafter_file = self._open(native, drafter_source) if drafter_source else None
        _loads.add(self)
        bundle = Bundle(file, adapters, _follower(config, drafter_file))
        prepared = _prepare(native, bundle, config)
        tokenizer = Tokenizer(native, file)
        drafter = None
        if drafter_file and not bundle.follower:
            _check_vocabulary(native, tokenizer, Tokenizer(native, drafter_file), config)
            own = _drafter_config(config, prepared.placement)
            drafter = _prepare(native, drafter_file, own).model
        self._check()

        _engines.difference_update([engine for engine in list(_engines) if engine.join(0)])
        spec = LoadSpec(
            model=prepared.model,
            adapter_masks=bundle.adapters.masks(),
            tokenizer=tokenizer.native,
            files=[file, *adapters.values(), *filter(None, [drafter_file])],
            max_queue=config.max_queue,
            draft_tokens=config.draft_tokens if config.drafter else 0,
            draft_model=drafter,
            mtp=prepared.mtp,
        )
        self._engine = engine = native.Engine(spec)
        _engines.add(engine)
        core, loaded = Core(native, engine, config, file.metadata(), prepared, tokenizer), False
        # The CPU has no steps to report, but a caller's progress bar should still begin and end.
        host_only = not prepared.placement.gpu_layers
        size = sum(part.weights_bytes for part in prepared.placement.parts)
        if host_only:
            self._tell(Progress("upload", 0, size))
        while not loaded:
            self._check()
            progress, loaded = engine.loading(SLICE_S)
            for figures in progress:
                self._tell(Progress(*figures))
        if host_only:
            self._tell(Progress("upload", size, size))
        log.info("loaded %s: %s", os.fspath(config.source), prepared.placement)
        return core


def _prepare(native: ModuleType, source: Source, config: LocalModelConfig) -> Prepared:
    """Lowers the model, and has each GPU pass the self-check of the kernels that it will run."""
    prepared = _lower.prepare(native, source, config)
    gpus = dict.fromkeys(device for device, _ in prepared.graphs if device.required_feature)
    for gpu in gpus if config.kernels == "tuned" else ():
        graphs = [graph for device, graph in prepared.graphs if device == gpu]
        selfcheck.ensure(native, gpu, config, graphs)
    return prepared


def _drafter_config(config: LocalModelConfig, main: Placement) -> LocalModelConfig:
    """A smaller model goes on the main device, in the memory that the model leaves there."""
    assert config.drafter is not None
    part = main.parts[0]
    device = config.devices[0] if main.gpu_layers else main.parts[-1].device
    left = None
    if device.required_feature and part.available_bytes is not None:
        left = max(1, part.available_bytes - part.total_bytes)
    return LocalModelConfig(
        config.drafter,
        device,
        context_length=main.context_length,
        kv_tokens=main.kv_tokens,
        memory_limit=left,
        kernels=config.kernels if device.required_feature else "tuned",
        **{name: getattr(config, name) for name in _DRAFTER_SHARES},
    )


def _check_vocabulary(
    native: ModuleType, ours: Tokenizer, theirs: Tokenizer, config: LocalModelConfig
) -> None:
    common = min(len(ours), len(theirs))
    ids = list(range(common - min(_PADDING, common // 16)))
    spellings = {native.spell(each.native, ids, []) for each in (ours, theirs)}
    if len(spellings) > 1 or abs(len(ours) - len(theirs)) > _PADDING:
        raise ConfigError(f"the drafter `{config.drafter}` has another vocabulary than the model")


_DRAFTER_SHARES = ("batch_tokens", "max_sequences", "threads", "cache_dir")
