"""How a body's fields are read: each is honoured, refused, or named as having no effect."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import cache, lru_cache
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

import pydantic

from cuca._limits import Limit
from cuca.protocols.errors import ApiError
from cuca.protocols.exchange import Exchange
from cuca.protocols.served import Served
from cuca.protocols.wire import Frames, Json

T = TypeVar("T")
Items: TypeAlias = Annotated[list[T], pydantic.Field(fail_fast=True)]
"""Every list of a body. A plain one would keep an error for each of a million wrong items."""

# Fields with no effect, at the value that asks for just that.
_ALREADY_SO = {"store": False, "truncation": "disabled", "service_tier": "auto"}
_LONGEST_FIELD = 64


class Body(pydantic.BaseModel):
    """Validate it with an `Exchange` as context. Clients add fields every month, so one that is
    not declared is accepted and named there, unless it is in `only` or looks misspelt."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, defer_build=True)
    path: ClassVar[str] = ""  # before the name of a field, in messages
    aliases: ClassVar[dict[str, str]] = {}  # other servers' names for declared fields
    lengths: ClassVar[dict[str, Limit]] = {}  # the most items in a field
    only: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Options that cuca lacks, each with the values that ask for nothing."""
    echoes: ClassVar[tuple[str, ...]] = ()  # parts of an earlier answer, which clients send back
    lookalikes: ClassVar[tuple[str, ...]] = ()  # real fields that only look misspelt

    @pydantic.model_validator(mode="before")
    @classmethod
    def _sifted(cls, given: Any, info: pydantic.ValidationInfo) -> Any:
        return cls.sift(given, info.context or Exchange()) if isinstance(given, dict) else given

    @classmethod
    def sift(cls, given: Json, exchange: Exchange) -> Json:
        """The declared fields of `given`, in its order, and by their own names."""
        names = _names(cls)
        kept: Json = {}
        for key, value in given.items():
            if value is None or key in cls.echoes:
                continue
            if (name := names.get(key)) is None:
                cls._pass_over(key, value, exchange)
                continue
            if name in cls.lengths and isinstance(value, (list, dict)):
                cls._check_length(name, len(value))
            if name in kept and kept[name] != value:
                raise ApiError(f"`{key}` contradicts another spelling of `{name}`", param=key)
            # JSON does not tell 4.0 from 4, and data frames export the first.
            kept[name] = int(value) if isinstance(value, float) and value.is_integer() else value
        return kept

    @classmethod
    def _check_length(cls, name: str, length: int) -> None:
        if length > (limit := cls.lengths[name]).most:
            raise ApiError(str(limit.error(f"`{cls.path}{name}`")), param=cls.path + name)

    @classmethod
    def _pass_over(cls, key: str, value: Any, exchange: Exchange) -> None:
        param = cls.path + key[:_LONGEST_FIELD]
        if key in cls.only:
            if value not in cls.only[key]:
                raise ApiError(f"`{param}` is not supported", 400, "unsupported_parameter", param)
        elif key not in cls.lookalikes and (meant := _meant(cls, key[:_LONGEST_FIELD])):
            message = f"`{param}` is not known; did you mean `{cls.path}{meant}`?"
            raise ApiError(message, 400, "unknown_parameter", param)
        elif _ALREADY_SO.get(key) != value:
            exchange.ignore(param)


@cache
def _names(body: type[Body]) -> dict[str, str]:
    """Each spelling of a declared field, with the one that pydantic expects."""
    own = [field.alias or name for name, field in body.model_fields.items()]
    return {name: name for name in own} | body.aliases


@lru_cache(1024)
def _meant(body: type[Body], key: str) -> str | None:
    return misspelt(key, _names(body))


def misspelt(given: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `given` differs from only by case, separators or a slip or two."""
    written, near = _letters(given), []
    for name in names:
        right = _letters(name)
        slips = min(len(right) // 4, 2)
        if abs(len(written) - len(right)) <= slips:
            changes = SequenceMatcher(None, written, right).get_opcodes()
            count = sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal")
            if count <= slips or (count == 2 and sorted(written) == sorted(right)):
                near.append((count, name))
    return min(near)[1] if near else None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


class Request(Body):
    """The body of a route."""

    only: ClassVar[dict[str, tuple[Any, ...]]] = {"stream": (False,)}
    lookalikes: ClassVar[tuple[str, ...]] = ("models", "speed")
    streams_unasked: ClassVar[bool] = False  # where the body has no `stream`

    model: Any = None  # the service reads it

    def read(self, served: Served) -> None:
        """Turns the body into what the model is asked. It may run on another thread."""

    async def answer(self, served: Served) -> Json:
        raise NotImplementedError

    def frames(self, served: Served) -> Frames:
        """The answer as events. None is yielded before the engine has accepted the request."""
        raise NotImplementedError
