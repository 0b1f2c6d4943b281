"""Loads a model whose engine is in this process, and whose layers are on a cluster's workers."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from cuca import BlockingModel, LocalModel, LocalModelConfig, Placement, Progress, sources
from cuca._engine.core import Core
from cuca._engine.loading import Load, News, check_embeddings, log, open_adapters, stage_planner
from cuca._lower import stages as lowering
from cuca._lower import trace_for
from cuca._lower.spec import LoadSpec
from cuca._runtime import native_for
from cuca.config import Source
from cuca.graph import Bundle
from cuca.model import loaded_by
from cuca.placement.stages import StagePlanner, check_stage_count
from cuca.ray.stages import Stages, Staging
from cuca.tokenizer import Tokenizer


def load(source: Source | None = None, *, stages: int, **fields: Any) -> BlockingModel:
    """As `cuca.load`, with the layers dealt to so many workers of the cluster that is joined."""
    return BlockingModel(_core(LocalModelConfig.of(source, **fields), Staging(stages)))


def load_awaitable(config: LocalModelConfig, staging: Staging) -> LocalModel:
    """The load itself blocks."""
    return LocalModel(_core(config, staging))


def plan(source: Source | None = None, *, stages: int, **fields: Any) -> Placement:
    """Where `load` would put the model. Workers are started, to tell their memory, and ended."""
    config, staging = LocalModelConfig.of(source, **fields), Staging(stages)
    shares = staging.shares(config)

    def budgets() -> Any:
        with closing(Stages(staging, shares, lambda: None)) as workers:
            return workers.budgets()

    planner = stage_planner(config, stages, budgets)
    return planner.placement(planner.plan())


def _core(config: LocalModelConfig, staging: Staging) -> Core:
    return loaded_by(partial(_StagedLoad, staging), config)


class _StagedLoad(Load):
    def __init__(
        self, staging: Staging, config: LocalModelConfig, post: Callable[[News], object]
    ) -> None:
        self._staging = staging
        super().__init__(config, post)

    def _load_what_compiles(self, config: LocalModelConfig) -> Core:
        native, shares = native_for(), self._staging.shares(config)
        config = lowering.for_stages(sources.with_modelfile(config))
        adapters = open_adapters(native, config)
        file = self._open(native, sources.Located(config, self._watch()))
        model = trace_for(bundle := Bundle(file, adapters), config)
        check_stage_count(model, len(shares))
        workers = Stages(self._staging, shares, self._check)
        try:
            identity = sources.identity(config, self._tell)
            check_embeddings(tokenizer := Tokenizer(native, file), model.vocabulary)
            budgets, relay = workers.budgets(), native.Relay(len(shares))
            planner = StagePlanner(model, config, budgets, native)
            prepared, cut = lowering.prepare(native, bundle, planner, relay)
            size = sum(part.weights_bytes for part in prepared.placement.parts)
            self._tell(Progress("upload", 0, size))
            workers.load(identity, cut)
            self._tell(Progress("upload", size, size))
            spec = LoadSpec(
                model=prepared.model,
                adapter_masks=bundle.adapters.masks(),
                tokenizer=tokenizer.native,
                files=[file, *adapters.values()],
                max_queue=config.max_queue,
                draft_tokens=config.draft_tokens if config.drafter else 0,
                adaptive_drafts=config.adaptive_drafts,
                draft_model=None,
                mtp=None,
            )
            engine = self._start(native, spec)
        except BaseException:
            workers.close()
            raise
        orders = relay, engine.check_open
        threading.Thread(None, workers.carry, "cuca-stages", orders, daemon=True).start()
        self._await(engine)
        log.info("loaded %s: %s", os.fspath(config.source), prepared.placement)
        config, blind = replace(config, device=budgets[0].device), "it is loaded in stages"
        return Core(native, engine, config, file.metadata(), prepared, tokenizer, blind)
