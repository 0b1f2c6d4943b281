"""Families by name."""

from __future__ import annotations

from collections.abc import Callable

from cuca.errors import ModelFileError
from cuca.graph import Builder, Value

Family = Callable[[Builder], Value]

_FAMILIES: dict[str, Family] = {}


def family(*architectures: str) -> Callable[[Family], Family]:
    """Registers a function for the files whose `general.architecture` is one of these.

    It takes a `Builder` and gives the logits, or an encoder's last hidden rows. A later
    registration replaces an earlier one.
    """

    def register(function: Family) -> Family:
        _FAMILIES.update(dict.fromkeys(architectures, function))
        return function

    return register


def families() -> list[str]:
    """The architectures that can be loaded."""
    return sorted(_FAMILIES)


def family_of(architecture: str) -> Family:
    if architecture not in _FAMILIES:
        raise ModelFileError(
            f"unknown architecture `{architecture}`; supported: {', '.join(families())}. "
            "A family is a short Python function, which needs no rebuild: see "
            '"Adding a family" in docs/contributing/extending.md'
        )
    return _FAMILIES[architecture]
