"""JSON, JSON lines and server-sent events, in and out, at a bounded cost."""

from __future__ import annotations

import json
import secrets
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

from cuca import _limits as limits
from cuca.errors import ConfigError
from cuca.protocols.errors import ApiError

Json: TypeAlias = dict[str, Any]
Frames: TypeAlias = AsyncGenerator[str, None]

_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes
# About what Python takes for a short string or a small container, and for a number.
_OBJECT_BYTES, _VALUE_BYTES = 64, 32
_USUAL_BYTES = 1 << 20  # of a body; what is beyond is taken at its worst


def checked_size(data: bytes | bytearray) -> int:
    """About how many bytes the JSON text `data` takes once parsed. Raises past a limit."""
    try:
        strings, outside = limits.json_outline("the body", data, limits.BODY_OBJECTS)
        steps = outside.translate(_DEPTH_STEPS, b",")
        objects, values = strings + steps.count(1), len(outside) - len(steps) + 1
        limits.BODY_OBJECTS.check("the body", max(objects, steps.count(255)))
        limits.BODY_VALUES.check("the body", values)
        limits.DEPTH.check("the body", max(accumulate(memoryview(steps).cast("b")), default=0))
    except ConfigError as error:
        raise ApiError.of(error) from None
    # One emoji makes Python keep a string in 4 bytes a character, and rendering copies it.
    text = len(data) + 7 * max(0, len(data) - _USUAL_BYTES)
    return text + _OBJECT_BYTES * objects + _VALUE_BYTES * values


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is not a number")


_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode


def parse_body(data: bytes | bytearray | str) -> Json:
    try:
        body = _decode(data if isinstance(data, str) else data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ApiError(f"not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(body, dict):
        raise ApiError("expected a JSON object", code="invalid_json")
    return body


@dataclass(frozen=True)
class Lazy:
    """A JSON array whose items are made as it is written, since together they may be huge."""

    make: Callable[[Any], Any]
    sources: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, self.sources)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


to_json = json.JSONEncoder(separators=(",", ":"), default=list).encode
_PLACE = secrets.token_hex(16)  # stands for a `Lazy`; no client can know it


def json_pieces(value: Any) -> Iterator[str]:
    """`to_json(value)` in pieces, so that the event loop can do other work between them."""
    lazies: list[Lazy] = []

    def place(lazy: Lazy) -> str:
        lazies.append(lazy)
        return _PLACE

    first, *rest = json.dumps(value, separators=(",", ":"), default=place).split(f'"{_PLACE}"')
    yield first
    for lazy, after in zip(lazies, rest, strict=True):
        yield "["
        for index, item in enumerate(lazy):
            yield "," * (index > 0) + to_json(item)
        yield "]" + after


def json_line(value: Json) -> str:
    return to_json(value) + "\n"


def data_frame(value: Json) -> str:
    return f"data: {to_json(value)}\n\n"


def named_frame(kind: str, /, **fields: Any) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
