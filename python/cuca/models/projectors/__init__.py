"""Vision projectors: each turns an image into rows that take the place of tokens in a prompt."""

from __future__ import annotations

from cuca.errors import ModelFileError
from cuca.graph import Source
from cuca.graph.builder import architecture_of
from cuca.models.projectors.base import Projector
from cuca.models.projectors.gemma4 import Gemma4, Gemma4Unified
from cuca.models.projectors.pixtral import Pixtral
from cuca.models.projectors.qwen3vl import Qwen3Vl
from cuca.models.projectors.siglip import Gemma3, Idefics3

__all__ = ["PROJECTORS", "Projector", "projector_for", "takes_images"]

PROJECTORS: dict[str, type[Projector]] = {
    "idefics3": Idefics3,
    "qwen3vl_merger": Qwen3Vl,
    "gemma4v": Gemma4,
    "gemma4uv": Gemma4Unified,
    "gemma3": Gemma3,
    "pixtral": Pixtral,
}


def takes_images(model: Source) -> bool:
    """Whether any projector is for its family."""
    family = architecture_of(model.metadata())
    return any(family in projector.families for projector in PROJECTORS.values())


def projector_for(model: Source, file: Source, most_tokens: int | None = None) -> Projector:
    """The projector in `file`, traced. It raises unless it fits `model`. Headers are enough."""
    keys, family = file.metadata(), architecture_of(model.metadata())
    kind = keys.get("clip.vision.projector_type", keys.get("clip.projector_type"))
    if not isinstance(kind, str) or kind not in PROJECTORS:
        raise ModelFileError(f"its type is {kind!r:.80}; supported: {', '.join(PROJECTORS)}")
    if family not in PROJECTORS[kind].families:
        raise ModelFileError(f"it is for another model: a `{kind}` does not go with a `{family}`")
    projector = PROJECTORS[kind](file, most_tokens)
    if projector.token_width != (width := model.metadata().get(f"{family}.embedding_length")):
        raise ModelFileError(
            f"it is for another model: its rows have {projector.token_width} columns, "
            f"and this model's have {width}"
        )
    # Further columns are added in a model's first layers, where its family does that.
    later = projector.width // projector.token_width - 1
    wanted = later if family.startswith("qwen3vl") else 0
    if later != (wanted := model.metadata().get(f"{family}.n_deepstack_layers", wanted)):
        raise ModelFileError(f"it is for another model: it feeds {later} layers, and not {wanted}")
    return projector
