"""Which projector a load takes. With "auto", a model that cannot have one still loads for text."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from cuca import _lower, sources
from cuca._lower.spec import LoadSpec
from cuca._runtime import native_for
from cuca.config import LocalModelConfig
from cuca.device import LocalDevice
from cuca.errors import DownloadError, ModelFileError
from cuca.graph import Source
from cuca.graph.builder import architecture_of
from cuca.models.projectors import Projector, projector_for, takes_images
from cuca.placement import Placement
from cuca.sources.projectors import Found, Offer, is_auto
from cuca.tokenizer import Tokenizer
from cuca.verify import selfcheck

log = logging.getLogger("cuca")

_CURE = "name its mmproj file as `projector` (--mmproj)"
_NONE_FOUND = f"no projector came with it; {_CURE}"
_WITHIN = f"the projector inside its file, where Ollama puts it, is not read; {_CURE}"


@dataclass(frozen=True)
class Choice:
    offer: Offer
    projector: Projector  # traced from the header
    path: Path | None = None  # once it is on this machine


@dataclass(frozen=True)
class Planned:
    """A projector that has its memory in a model's `placement`, and can be loaded at any time."""

    native: ModuleType
    config: LocalModelConfig
    choice: Choice
    tokenizer: Tokenizer
    placement: Placement

    def lowered(self, path: Path) -> tuple[Projector, LoadSpec]:
        native, config, outline = self.native, self.config, self.choice.projector
        file = native.Gguf(path, projector=True)
        projector = type(outline)(file, config.max_image_tokens)
        if projector.source.tensors() != outline.source.tensors():
            raise ModelFileError(f"{path} has changed since the model was loaded: load it again")
        device = config.devices[0] if self.placement.gpu_layers else LocalDevice.cpu()
        if device.required_feature and config.kernels == "tuned":
            selfcheck.ensure(native, device, config, [projector.graph])
        return projector, LoadSpec(
            model=_lower.prepare_projector(native, projector, config, device),
            adapter_masks=[],
            tokenizer=self.tokenizer.native,
            files=[file],
            max_queue=None,
            draft_tokens=0,
            adaptive_drafts=False,
            draft_model=None,
            mtp=None,
        )


def choose(
    config: LocalModelConfig,
    located: sources.Located,
    model: Source,
    tokenizer: Callable[[], Tokenizer] | None = None,
) -> Choice | str:
    """The first that fits the model, or else why there is none.

    A load gives its `tokenizer`. The projector is then fetched, unless "auto" would download it.
    """
    auto, problems = is_auto(config), []
    if config.projector is None:
        return "it was loaded with projector=None"
    if auto and not takes_images(model):
        return f"no projector for a `{architecture_of(model.metadata())}` is known"
    for offer in located.projectors():
        try:
            projector = projector_for(model, offer.header(), config.max_image_tokens)
            if tokenizer and projector.placeholder not in tokenizer().markers:
                raise ModelFileError(
                    f"it is for another model: this has no {projector.placeholder}"
                )
            fetched = tokenizer and not (auto and offer.remote)
            return Choice(offer, projector, offer.fetch(located.watch) if fetched else None)
        except (ModelFileError, DownloadError) as error:
            problems.append(type(error)(f"the projector `{offer.name}` cannot be used: {error}"))
    if not auto:
        raise problems[0] if problems else ModelFileError(f"`{config.projector}` has no projector")
    if problems:
        log.info("%s", problems[0])
        return str(problems[0])
    return _WITHIN if any(name.startswith("v.") for name in model.tensors()) else _NONE_FOUND


def fetch(
    config: LocalModelConfig, located: sources.Located, model: Path
) -> str | os.PathLike[str] | None:
    """Downloads or converts it now. Gives the `projector` for a config whose source is `model`."""
    try:
        file = native_for().Gguf(model)
    except ModelFileError:
        if config.projector is not None and not is_auto(config):
            raise
        return config.projector  # its load will say what is wrong
    try:
        choice = choose(config, located, file)
        if not isinstance(choice, Choice):
            return config.projector
        path = choice.offer.fetch(located.watch).absolute()
    except (ModelFileError, DownloadError) as error:
        if config.projector is not None and not is_auto(config):
            raise
        log.warning("`%s` is left without a projector: %s", os.fspath(config.source), error)
        return config.projector
    return Found(path) if is_auto(config) else path
