"""Ollama's /api/tags, /api/ps and /api/show, none of which loads a model."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import ValidationError

from cuca.protocols.bodies import Request
from cuca.protocols.cards import Card
from cuca.protocols.errors import ApiError
from cuca.protocols.exchange import Exchange
from cuca.protocols.ollama.base import timestamp
from cuca.protocols.wire import Json, Lazy, to_json

SHOW = "/api/show"
API_VERSION = "0.13.4"
"""Clients refuse an Ollama older than the features that they need, so this is not cuca's own."""
_NEVER = "2318-01-01T00:00:00Z"  # Ollama too gives a far date
_PARAMETERS = {"repetition_penalty": "repeat_penalty", "max_tokens": "num_predict"}


class Show(Request):
    aliases = {"name": "model"}  # noqa: RUF012

    verbose: bool = False


async def show(find: Callable[[object], Awaitable[Card]], body: Json, exchange: Exchange) -> Json:
    try:  # Ollama's Go client sends every field, and leaves most empty
        request = Show.model_validate({k: v for k, v in body.items() if v}, context=exchange)
    except ValidationError as error:
        raise ApiError.of(error) from None
    if request.verbose:  # the vocabulary is never sent
        exchange.ignore("verbose")
    card = await find(request.model)
    if not card.description.metadata:
        raise ApiError(f"the file of `{card.name}` cannot be read; `cuca show` says why", 500)
    return _shown(card)


def tag(card: Card) -> Json:
    return {
        **_summary(card),
        "modified_at": timestamp(card.modified),
        "size": card.description.size,
        "capabilities": card.description.capabilities,
    }


def process(card: Card) -> Json:
    assert card.placement is not None
    parts = card.placement.parts
    return {
        **_summary(card),
        "size": sum(part.total_bytes for part in parts),
        "size_vram": sum(part.total_bytes for part in parts if part.device.required_feature),
        "expires_at": _NEVER if card.expires is None else timestamp(card.expires),
        "context_length": card.context_length,
    }


def _shown(card: Card) -> Json:
    model = card.description
    keys = {
        key: value
        for key, value in model.metadata.items()
        if not key.startswith("tokenizer.chat_template") and _is_plain(value)
    }
    settings = {_PARAMETERS.get(name, name): value for name, value in card.defaults.items()}
    lines = [
        f"{name:<30} {json.dumps(value, ensure_ascii=False)}"
        for name, values in {"num_ctx": card.context_length, **settings}.items()
        for value in (values if isinstance(values, list) else [values])
        if isinstance(value, (int, float, str))
    ]
    texts = {"system": card.preamble.system, "license": model.metadata.get("general.license")}
    return {
        "modelfile": "\n".join([f"FROM {card.name}", *(f"PARAMETER {line}" for line in lines)]),
        "parameters": "\n".join(lines),
        "template": model.template,
        **{name: text for name, text in texts.items() if isinstance(text, str) and text},
        "details": _details(card),
        "model_info": keys | {"general.parameter_count": model.parameters},
        "tensors": Lazy(_tensor, model.tensors.items()),
        "capabilities": model.capabilities,
        "modified_at": timestamp(card.modified),
    }


def _is_plain(value: Any) -> bool:
    """Whether JSON can hold it, and it is not as long as a vocabulary."""
    if isinstance(value, list):
        return len(value) <= 1024 and all(map(_is_plain, value))
    return isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value))


def _tensor(item: tuple[str, tuple[str, tuple[int, ...]]]) -> Json:
    name, (format, shape) = item
    return {"name": name, "type": format, "shape": shape[::-1]}


def _summary(card: Card) -> Json:
    """Outside Ollama's store the digest is an id, and no checksum: that would read the file."""
    identity = to_json([card.name, card.modified, card.description.size]).encode()
    digest = card.digest or hashlib.sha256(identity).hexdigest()
    return {"name": card.name, "model": card.name, "digest": digest, "details": _details(card)}


def _details(card: Card) -> Json:
    model = card.description
    return {
        "parent_model": "",
        "format": "gguf",
        "family": model.family,
        "families": [model.family],
        "parameter_size": model.parameter_size,
        "quantization_level": model.quantization,
    }
