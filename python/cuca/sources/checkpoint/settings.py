"""A checkpoint's `config.json`, whose values are checked as they are read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cuca.errors import ModelFileError

_LAYERS = 2**10


@dataclass(frozen=True)
class Settings:
    """An object of `config.json`. `null` counts as absent."""

    label: str
    values: dict[str, Any]

    def get(self, name: str, default: Any = None) -> Any:
        return default if self.values.get(name) is None else self.values[name]

    def refuse(self, name: str) -> ModelFileError:
        if self.get(name) is None:
            return ModelFileError(f"{self.label} lacks `{name}`")
        return ModelFileError(f"{self.label}: `{name}` = {self.get(name)!r:.80} is not supported")

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or not least <= value < 2**31:
            raise self.refuse(name)
        return value

    def counts(self, name: str, length: int) -> list[int]:
        """A list of that length, or an empty one where it is absent."""
        values = self.get(name, [])
        if not isinstance(values, list) or len(values) not in (0, length):
            raise self.refuse(name)
        return [self.replace(**{name: value}).count(name, least=0) for value in values]

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise self.refuse(name)
        return float(value)

    def require(self, name: str, *allowed: object) -> None:
        if self.get(name) not in (None, *allowed):
            raise self.refuse(name)

    def inner(self, name: str) -> Settings:
        if not isinstance(values := self.get(name, {}), dict):
            raise self.refuse(name)
        return Settings(self.label, values)

    def over(self, **defaults: Any) -> Settings:
        return self.replace(**{name: self.get(name, value) for name, value in defaults.items()})

    def replace(self, **values: Any) -> Settings:
        return Settings(self.label, self.values | values)

    def layers(self) -> range:
        if (count := self.count("num_hidden_layers")) > _LAYERS:
            raise ModelFileError(f"{self.label} has {count} layers; the limit is {_LAYERS}")
        return range(count)

    def layer_types(self, *known: str) -> list[str]:
        """The kind of each layer, or nothing where the config lists none."""
        kinds = self.get("layer_types", [])
        whole = isinstance(kinds, list) and len(kinds) in (0, len(self.layers()))
        if not whole or any(kind not in known for kind in kinds):
            raise self.refuse("layer_types")
        return list(kinds)
