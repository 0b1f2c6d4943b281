"""Loading, on a thread of its own, and the closing of engines that nobody closed."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from cuca import _lower, sources
from cuca._engine import drafters, projectors
from cuca._engine.core import Core
from cuca._engine.projectors import Choice, Planned
from cuca._engine.vision import Encoder, Starter, Vision
from cuca._engine.waiting import SLICE_S
from cuca._lower import Prepared
from cuca._lower.spec import LoadSpec
from cuca._lower.stages import for_stages, stage_budget
from cuca._runtime import native_for
from cuca._runtime.hardware import best_device, card_file
from cuca.config import LocalModelConfig, Progress
from cuca.errors import ClosedError, ModelFileError, OutOfMemoryError
from cuca.graph import Bundle, Source
from cuca.graph.builder import architecture_of
from cuca.models.drafters import ASSISTANT
from cuca.placement import Placement
from cuca.placement.budget import Budget, Freed
from cuca.placement.stages import StagePlanner, check_stage_count
from cuca.sources.files import Watch
from cuca.sources.projectors import is_auto
from cuca.tokenizer import Tokenizer
from cuca.verify import selfcheck

if TYPE_CHECKING:
    from cuca._native import Engine, Gguf

log = logging.getLogger("cuca")

T = TypeVar("T")
News = Progress | Core | BaseException
_EXIT_PATIENCE_S = 10

# Those whose threads may be running. At exit, a driver must not be torn down under one.
_engines: set[Engine] = set()
_loads: set[_Task[Any]] = set()  # past their download, and so perhaps checking a device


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


def plan_for(config: LocalModelConfig, freed: Freed | None = None) -> Placement:
    config = settled(config)
    located = sources.Located(config)
    header, source = located.header(), drafters.source(config)
    drafter = sources.header(source) if source else None
    bundle = Bundle(
        header, open_adapters(native_for(), config), drafters.mtp(config, header, drafter)
    )
    if isinstance(choice := projectors.choose(config, located, header), Choice):
        bundle.projector = choice.projector
    main = _lower.plan(bundle, config, freed)
    if bundle.projector and is_auto(config) and not main.fits:  # as a load does
        bundle.projector = None
        main = text if (text := _lower.plan(bundle, config, freed)).fits else main
    if drafter and not bundle.mtp:
        draft = _lower.plan(drafter, drafters.draft_config(config, main), freed)
        return drafters.together(main, draft)
    return main


def stage_planner(
    config: LocalModelConfig, stages: int, budgets: Callable[[], Sequence[Budget]] | None = None
) -> StagePlanner:
    """From the file's header. Without `budgets`, each stage has a machine like this one."""
    config = for_stages(config)
    bundle = Bundle(sources.header(config), open_adapters(native_for(), config))
    check_stage_count(model := _lower.trace_for(bundle, config), stages)
    if budgets:
        return StagePlanner(model, config, budgets(), native_for())
    config = settled(config)
    native = native_for(config.devices[0], config)
    return StagePlanner(model, config, [stage_budget(native, config, 1)] * stages, native)


def open_adapters(native: ModuleType, config: LocalModelConfig) -> dict[str, Gguf]:
    files = config.adapters.items()
    return {name: native.Gguf(os.path.expanduser(path), adapter=True) for name, path in files}


def settled(config: LocalModelConfig) -> LocalModelConfig:
    if config.device != "auto":
        return config
    device = best_device()
    if device.required_feature is None:  # these two were meant for a GPU
        layers = None if config.gpu_layers == "fit" else config.gpu_layers
        return replace(config, device=device, gpu_layers=layers, memory_limit=None)
    return replace(config, device=device)


class _Task(Generic[T]):
    """A load's thread. `post` is told of progress, then of the result or the error."""

    def __init__(self, work: Callable[[], T], post: Callable[[Any], object]) -> None:
        self._post = post
        self._cancelled = threading.Event()
        self._started: list[Engine] = []
        self.thread = threading.Thread(None, self._run, "cuca-load", [work], daemon=True)

    def cancel(self) -> None:
        self._cancelled.set()
        for engine in self._started:
            engine.close()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._tell(work())
        except BaseException as error:
            self.cancel()
            self._tell(error)
        finally:
            _loads.discard(self)

    def _tell(self, news: Progress | T | BaseException) -> None:
        try:
            self._post(news)
        except RuntimeError:  # the caller's event loop is closed
            self.cancel()

    def _check(self) -> None:
        if self._cancelled.is_set():
            raise ClosedError("the load was cancelled")

    def _watch(self) -> Watch:
        return Watch(self._tell, self._cancelled.is_set)

    def _start(self, native: ModuleType, spec: LoadSpec) -> Engine:
        self._check()
        _engines.difference_update([engine for engine in list(_engines) if engine.join(0)])
        engine: Engine = native.Engine(spec)
        self._started.append(engine)
        _engines.add(engine)
        return engine

    def _await(self, engine: Engine) -> None:
        loaded = False
        while not loaded:
            self._check()
            progress, loaded = engine.loading(SLICE_S)
            for figures in progress:
                self._tell(Progress(*figures))

    def _open_projector(self, planned: Planned) -> Encoder:
        path = planned.choice.path or planned.choice.offer.fetch(self._watch())
        _loads.add(self)
        projector, spec = planned.lowered(path)
        self._await(engine := self._start(planned.native, spec))
        return Encoder(projector, engine)


class _ProjectorLoad(_Task[Encoder]):
    """For `projector="auto"`, at the first image."""

    def __init__(self, planned: Planned, result: Future[Encoder]) -> None:
        def post(news: Progress | Encoder | BaseException) -> None:
            if isinstance(news, BaseException):
                result.set_exception(news)
            elif isinstance(news, Encoder):
                result.set_result(news)

        log.info("loading the projector %s", planned.choice.offer.name)
        super().__init__(partial(self._open_projector, planned), post)
        self.thread.start()


class Load(_Task[Core]):
    """A model's. It runs while its block does."""

    def __init__(self, config: LocalModelConfig, post: Callable[[News], object]) -> None:
        super().__init__(partial(self._load_what_compiles, config), post)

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

    def _open(self, native: ModuleType, located: sources.Located) -> Gguf:
        path = located.resolve()
        self._check()
        file: Gguf = native.Gguf(path)
        return file

    def _load_what_compiles(self, config: LocalModelConfig) -> Core:
        config = settled(sources.with_modelfile(config))
        native = native_for(config.devices[0], config)
        # This also refuses a missing device before a long download.
        files = [card_file(native, device, config) for device in config.devices]
        return selfcheck.giving_way(files, lambda: self._load(native, config))

    def _load(self, native: ModuleType, config: LocalModelConfig) -> Core:
        adapters = open_adapters(native, config)
        file = self._open(native, located := sources.Located(config, self._watch()))
        drafter_file = None
        if drafter_source := drafters.source(config):
            drafter_file = self._open(native, sources.Located(drafter_source, self._watch()))
        open_tokenizer = cache(partial(Tokenizer, native, file))
        choice = projectors.choose(config, located, file, open_tokenizer)
        _loads.add(self)
        bundle = Bundle(file, adapters, drafters.mtp(config, file, drafter_file))
        prepared, choice = _prepare_seeing(native, bundle, config, choice)
        tokenizer = open_tokenizer()
        check_embeddings(tokenizer, prepared.model.vocabulary)
        drafter = None
        if drafter_file and architecture_of(drafter_file.metadata()) != ASSISTANT:
            drafters.check_vocabulary(native, tokenizer, Tokenizer(native, drafter_file), config)
        if drafter_file and not bundle.mtp:
            own = _prepare(native, drafter_file, drafters.draft_config(config, prepared.placement))
            drafter, placement = own.model, drafters.together(prepared.placement, own.placement)
            prepared = replace(prepared, placement=placement)

        vision: Vision | str
        if isinstance(choice, Choice):
            planned = Planned(native, config, choice, tokenizer, prepared.placement)
            encoder: Encoder | Starter = partial(_ProjectorLoad, planned)
            if not is_auto(config):
                encoder = self._open_projector(planned)
            vision = Vision(native, choice.projector, encoder, prepared, config.threads)
        else:
            vision = choice
        spec = LoadSpec(
            model=prepared.model,
            adapter_masks=bundle.adapters.masks(),
            tokenizer=tokenizer.native,
            files=[file, *adapters.values(), *filter(None, [drafter_file])],
            max_queue=config.max_queue,
            draft_tokens=config.draft_tokens if config.drafter else 0,
            adaptive_drafts=config.adaptive_drafts,
            draft_model=drafter,
            mtp=prepared.mtp,
        )
        engine = self._start(native, spec)
        core = Core(native, engine, config, file.metadata(), prepared, tokenizer, vision)
        # The CPU has no steps to report, but a caller's progress bar should still begin and end.
        host_only = not prepared.placement.gpu_layers
        size = sum(part.weights_bytes for part in prepared.placement.parts)
        if host_only:
            self._tell(Progress("upload", 0, size))
        self._await(engine)
        if host_only:
            self._tell(Progress("upload", size, size))
        log.info("loaded %s: %s", os.fspath(config.source), prepared.placement)
        return core


def check_embeddings(tokenizer: Tokenizer, rows: int) -> None:
    """Only markers may lie past the table: Gemma 3's text models have none for an image."""
    beyond = [token for token in range(rows, len(tokenizer)) if tokenizer.token_bytes(token)]
    if beyond and set(beyond) - set(tokenizer.markers.values()):
        raise ModelFileError(
            f"`tokenizer.ggml.tokens` has {len(tokenizer)} tokens, but the model embeds {rows}"
        )


def _prepare(native: ModuleType, source: Source, config: LocalModelConfig) -> Prepared:
    """Lowers the model, and has each GPU pass the self-check of the kernels that it will run."""
    prepared = _lower.prepare(native, source, config)
    gpus = dict.fromkeys(device for device, _ in prepared.graphs if device.required_feature)
    for gpu in gpus if config.kernels == "tuned" else ():
        graphs = [graph for device, graph in prepared.graphs if device == gpu]
        selfcheck.ensure(native, gpu, config, graphs)
    return prepared


def _prepare_seeing(
    native: ModuleType, bundle: Bundle, config: LocalModelConfig, choice: Choice | str
) -> tuple[Prepared, Choice | str]:
    """With room for the projector. One that nobody asked for gives way where there is none."""
    if isinstance(choice, Choice):
        bundle.projector = choice.projector
        try:
            return _prepare(native, bundle, config), choice
        except OutOfMemoryError as error:
            if not is_auto(config):
                raise
            bundle.projector, choice = None, f"with its projector, {error}"
    return _prepare(native, bundle, config), choice
