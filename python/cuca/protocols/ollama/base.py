"""What Ollama's routes share: `options`, `keep_alive`, and times."""

from __future__ import annotations

import math
import re
import time
from datetime import datetime, timezone
from typing import Any, ClassVar

from pydantic import Field

from cuca import _limits as limits
from cuca.errors import ConfigError
from cuca.protocols.bodies import Items, Request
from cuca.protocols.errors import ApiError
from cuca.protocols.generation import Generation
from cuca.protocols.served import Served
from cuca.protocols.wire import Json

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = rf"({_NUMBER})({'|'.join(_UNITS)})"
_FOREVER_S = 1e9  # or more


def seconds(name: str, duration: object) -> float:
    """A number of seconds, or Go's text such as `1h30m`. A negative one is forever."""
    if isinstance(duration, str) and len(duration) < 64:
        if re.fullmatch(rf"[-+]?{_NUMBER}", duration):
            duration = float(duration)
        elif re.fullmatch(rf"[-+]?(?:{_TERM})+", duration):
            total = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_TERM, duration))
            duration = -total if duration.startswith("-") else total
    if isinstance(duration, bool) or not isinstance(duration, (int, float)):
        raise ConfigError(f"{name} must be seconds or a duration such as 10m, not {duration!r:.80}")
    return float(duration) if 0 <= duration < _FOREVER_S else math.inf


def timestamp(when: float | None = None) -> str:
    moment = datetime.fromtimestamp(time.time() if when is None else when, timezone.utc)
    return moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def nanoseconds(duration_s: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(duration_s * 1e9))


class Options(Generation):
    path = "options."
    aliases: ClassVar = {**Generation.aliases, "max_tokens": "num_predict"}
    lengths: ClassVar = {**Generation.lengths, "stop": limits.STOPS}
    # How Ollama would load the model. That is the operator's to say, so they have no effect.
    lookalikes: ClassVar = ("num_gpu", "num_keep", "num_batch", "num_thread", "numa", "main_gpu")

    num_predict: int | None = None
    num_ctx: int = Field(0, ge=0)
    stop: str | Items[str] | None = None

    def users(self) -> set[str]:
        return set()


class OllamaRequest(Request):
    keep_alive: Any = None
    options: Options = Field(default_factory=lambda: Options.model_construct())

    @classmethod
    def keep_s(cls, body: Json) -> float | None:
        """How long the model is to stay after this request."""
        given = body.get("keep_alive")
        try:
            return None if given in (None, "") else seconds("`keep_alive`", given)
        except ConfigError as error:
            raise ApiError(str(error), param="keep_alive") from None

    @classmethod
    def least_context(cls, body: Json) -> int:
        options = body.get("options")
        asked = options.get("num_ctx") if isinstance(options, dict) else None
        return int(asked) if isinstance(asked, (int, float)) and 0 < asked < 2**31 else 0

    @classmethod
    def farewell(cls, body: Json) -> Json | None:
        """The answer, if the request asks only that its model be unloaded."""
        return None

    def read(self, served: Served) -> None:
        if self.keep_s({"keep_alive": self.keep_alive}) is not None and not served.unloads:
            served.exchange.ignore("keep_alive")
        if self.options.num_ctx not in (0, served.model.context_length):
            served.exchange.ignore("options.num_ctx")

    def name(self, served: Served) -> str:
        """As the request spelled it."""
        if not isinstance(self.model, str):
            return served.name
        limits.NAME.check("`model`", len(self.model))
        return self.model or served.name

    def durations(self, served: Served) -> Json:
        load_s = served.exchange.load_s
        total_s = load_s + time.monotonic() - served.began
        return {"total_duration": nanoseconds(total_s), "load_duration": nanoseconds(load_s)}
