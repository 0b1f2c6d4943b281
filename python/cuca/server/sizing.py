"""How large each of several models is made, and how much memory they share."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cuca import LocalModelConfig, _lower, sources
from cuca._engine.loading import plan_for
from cuca._runtime import native_for
from cuca.placement import Placement
from cuca.placement.budget import HOST_CARD, Budget, host_budget
from cuca.placement.planner import DEFAULT_CONTEXT, POOL_CONTEXTS
from cuca.sources.files import Outline

USUAL_CONTEXT = POOL_CONTEXTS * DEFAULT_CONTEXT
"""Where memory allows, the most that `Sizer` gives unasked."""


@dataclass(frozen=True)
class Sized:
    config: LocalModelConfig
    placement: Placement
    longest: int  # context that would fit
    budgets: Sequence[Budget]
    capacity: dict[str, int]  # for all models together, in bytes by card; absent where unknown

    def taken_by(self, placement: Placement) -> Counter[str]:
        """Bytes by card."""
        taken = Counter[str]()
        for budget, part in zip(self.budgets, placement.parts, strict=True):
            taken[budget.card] += part.total_bytes
            if budget.shares_host_memory:
                taken[HOST_CARD] += part.total_bytes
        return +taken


class Sizer:
    """A model is sized as if it were alone, so its context never depends on who else is asking."""

    def __init__(self, memory_limit: int | None) -> None:
        self._limit = memory_limit
        self._host_free: int | None = None

    def size(self, config: LocalModelConfig, least_context: int, held: Counter[str]) -> Sized:
        """`held` is what the loaded models take. This blocks."""
        usual = _plan(config := _suited(config), held)
        config, placement = _fixed(config, usual, least_context, held)
        native = native_for(config.devices[0])
        if not held:  # later, the system would count the models' mapped files as free
            self._host_free = host_budget(native).free
        budgets = _lower.budgets_for(native, replace(config, memory_limit=self._limit), held)
        capacity = {budget.card: budget.most for budget in budgets if budget.most}
        if self._host_free:
            capacity[HOST_CARD] = min(self._host_free, capacity.get(HOST_CARD, self._host_free))
        return Sized(config, placement, usual.max_context, budgets, capacity)


def is_open(config: LocalModelConfig) -> bool:
    """Whether the operator has left the context to the server."""
    return config.context_length is None and config.kv_tokens is None


def _plan(config: LocalModelConfig, held: Counter[str]) -> Placement:
    placement = plan_for(config, held)
    gc.collect()  # its trace would keep a mapping of the file, which counts as memory
    return placement


def _suited(config: LocalModelConfig) -> LocalModelConfig:
    """Flags are shared by all models, and an encoder would refuse those meant for the others."""
    model = _lower.trace_for(Outline.of(sources.header(config)), LocalModelConfig())
    if not model.encoder:
        return config
    context = config.context_length
    if isinstance(context, int):
        context = min(context, model.builder.trained_context)
    return replace(config, context_length=context, drafter=None, kv_type="f16")


def _fixed(
    config: LocalModelConfig,
    usual: Placement,
    least_context: int,
    held: Counter[str],
) -> tuple[LocalModelConfig, Placement]:
    """An open context is as long as the K/V pool, which costs no more memory."""
    if is_open(config) or config.context_length == "fit":
        wanted = max(usual.context_length, usual.kv_tokens * is_open(config), least_context)
        if context := min(wanted, usual.max_context):
            # Both are fixed, as the load will see less free memory than this plan did.
            pool = max(context, usual.kv_tokens) if usual.fits else context
            fixed = replace(config, context_length=context, kv_tokens=pool)
            if (placement := _plan(fixed, held)).fits:
                return fixed, placement
    return config, usual
