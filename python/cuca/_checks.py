"""Checks of single settings. Each returns the plain value, or raises a `ConfigError`."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any, NoReturn

from cuca.errors import ConfigError


def refuse(name: str, wanted: str, value: object) -> NoReturn:
    shown = repr(value)
    raise ConfigError(f"{name} must be {wanted}, not {shown[:80]}{'...' * (len(shown) > 80)}")


def whole(name: str, value: object, least: int, most: int | None = None, also: str = "") -> int:
    if isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
    refuse(name, f"a whole number {bounds}{also}", value)


def real(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> float:
    """A number that stays finite as an f32."""
    number: Any = value
    numeric = isinstance(value, (float, int, numbers.Real)) and not isinstance(value, bool)
    if numeric and abs(number) < 1e38 and least <= number <= most:
        return float(number)
    bounds = f" from {least:g} to {most:g}" if most < math.inf else f" of at least {least:g}"
    refuse(name, "a finite number" + (bounds if least > -math.inf else ""), value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(name, "True or False", value)
    return value


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        refuse(name, "one of " + ", ".join(map(repr, choices)), value)
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, "text", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ConfigError(f"{name} holds a lone surrogate at index {error.start}") from None
    return value


def known(kind: str, names: Iterable[str], allowed: Collection[str]) -> None:
    for name in names:
        if name not in allowed:
            near = difflib.get_close_matches(name, allowed, 1)
            hint = f"did you mean `{near[0]}`?" if near else "use " + ", ".join(sorted(allowed))
            raise ConfigError(f"unknown {kind} `{name}`; {hint}")
