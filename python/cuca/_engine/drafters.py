"""What a config's `drafter` stands for, and where a draft model goes."""

from __future__ import annotations

from dataclasses import replace
from types import ModuleType
from typing import Literal

from cuca.config import LocalModelConfig
from cuca.device import LocalDevice
from cuca.errors import ConfigError
from cuca.graph import Source
from cuca.models.drafters import FILES, has_mtp_block
from cuca.placement import Placement
from cuca.tokenizer import Tokenizer

_OWN_BLOCK = ("mtp", "in-trunk")  # two names for the MTP block in the model's own file
_SHARED_FIELDS = ("batch_tokens", "threads", "cache_dir")
_PADDING = 1024  # how many of their last tokens the vocabularies of one family may differ in


def source(config: LocalModelConfig) -> LocalModelConfig | None:
    """What finds the drafter's file, where it has one."""
    if config.drafter is None or config.drafter in ("auto", "lookup", *_OWN_BLOCK):
        return None
    return LocalModelConfig(config.drafter, cache_dir=config.cache_dir, hf_token=config.hf_token)


def mtp(
    config: LocalModelConfig, model: Source, file: Source | None
) -> Source | Literal["mtp"] | None:
    """The drafter, if it is one that reads the model's hidden states. `file` is its own."""
    if file and str(file.metadata().get("general.architecture")) in FILES:
        return file
    found = config.drafter == "auto" and has_mtp_block(model)
    return "mtp" if found or config.drafter in _OWN_BLOCK else None


def _home(main: Placement) -> int:
    """The part that a draft model joins: the main device's, or else the host's."""
    return 0 if main.gpu_layers else len(main.parts) - 1


def draft_config(config: LocalModelConfig, main: Placement) -> LocalModelConfig:
    """A draft model goes on the main device, in the memory that the model leaves there."""
    assert config.drafter is not None
    part = main.parts[_home(main)]
    device = config.devices[0] if main.gpu_layers else LocalDevice.cpu()
    left = None
    if device.required_feature and part.available_bytes is not None:
        left = max(1, part.available_bytes - part.total_bytes)
    return LocalModelConfig(
        config.drafter,
        device,
        context_length=main.context_length,
        kv_tokens=main.kv_tokens,
        max_sequences=main.max_sequences,
        memory_limit=left,
        kernels=config.kernels if device.required_feature else "tuned",
        **{name: getattr(config, name) for name in _SHARED_FIELDS},
    )


def together(main: Placement, draft: Placement) -> Placement:
    """`main`, with the memory of a draft model that was placed by `draft_config`."""
    parts = list(main.parts)
    # Its parts are its GPU's, if it has one, and then the host's.
    for index, own in zip((-1, _home(main)), reversed(draft.parts), strict=False):
        part = parts[index]
        parts[index] = replace(
            part,
            weights_bytes=part.weights_bytes + own.weights_bytes,
            kv_bytes=part.kv_bytes + own.kv_bytes,
            scratch_bytes=part.scratch_bytes + own.scratch_bytes,
        )
    longest = main.max_context if draft.fits else min(main.max_context, draft.max_context)
    return replace(main, parts=tuple(parts), fits=main.fits and draft.fits, max_context=longest)


def check_vocabulary(
    native: ModuleType, ours: Tokenizer, theirs: Tokenizer, config: LocalModelConfig
) -> None:
    common = min(len(ours), len(theirs))
    ids = list(range(common - min(_PADDING, common // 16)))
    spellings = {native.spell(each.native, ids, []) for each in (ours, theirs)}
    if len(spellings) > 1 or abs(len(ours) - len(theirs)) > _PADDING:
        raise ConfigError(f"the drafter `{config.drafter}` has another vocabulary than the model")
