"""What a listing says of a model."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from cuca._engine.describe import Description
from cuca.placement import Placement
from cuca.protocols.errors import ApiError
from cuca.protocols.served import Preamble
from cuca.protocols.wire import Json


@dataclass(frozen=True)
class Card:
    name: str
    description: Description
    modified: float  # seconds since 1970, as is `expires`
    context_length: int | None  # until it is loaded, what it gets if memory allows
    placement: Placement | None = None  # while it is loaded
    expires: float | None = None  # when it will be unloaded, if ever
    defaults: Json = field(default_factory=dict)  # options and sampling
    preamble: Preamble = field(default_factory=Preamble)
    digest: str = ""  # Ollama's, for a model in its store

    def entry(self) -> Json:
        """For /v1/models, with the fields of both OpenAI's API and Anthropic's."""
        return {
            "id": self.name,
            "object": "model",
            "created": int(self.modified),
            "owned_by": "cuca",
            "type": "model",
            "display_name": self.name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.modified)),
            "max_model_len": self.context_length,
            "capabilities": self.description.capabilities,
            "loaded": self.placement is not None,
            "placement": self.placement and str(self.placement),
        }


def card_named(cards: Sequence[Card], name: object) -> Card:
    """Among those of one model and its adapters. Without adapters, any name will do."""
    if len(cards) == 1 or name is None:
        return cards[0]
    for card in cards:
        if card.name == name:
            return card
    raise unknown_model(name, (card.name for card in cards))


def unknown_model(name: object, known: Iterable[str]) -> ApiError:
    names = ", ".join(f"`{each}`" for each in known)
    choice = f"`model` must be one of {names}" if names else "there is none: see `cuca pull`"
    if not name:
        return ApiError(f"the request names no model; {choice}", param="model", whole=True)
    cause = f"model `{name!s:.100}` not found"  # Ollama's clients look for the last two words
    return ApiError(f"{cause}; {choice}", 404, "model_not_found", "model", whole=True)
