"""Names for devices. They are plain values, the same whichever backends are installed."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from cuca.errors import ConfigError

GPU_BACKENDS = ("cuda", "metal", "vulkan", "rocm")

_FORMS = (
    "cpu, cuda, cuda:N, rocm, rocm:N, vulkan, vulkan:N, vulkan:integrated:N, vulkan:software, "
    "metal, metal:N, metal:integrated:N"
)
_TEXT = re.compile(r"([a-z]+)(?::(integrated|software))?(?::([0-9]{1,9}))?", re.ASCII | re.I)


def _check_index(index: object) -> None:
    if type(index) is not int or not 0 <= index < 10**9:
        raise ConfigError(f"a device index is a whole number from 0, not {index!r}")


@dataclass(frozen=True)
class GpuAdapter:
    """Which of Vulkan's or Metal's adapters to use. `index` counts those of one kind."""

    kind: Literal["default", "discrete", "integrated", "software"] = "default"
    index: int | None = None

    def __post_init__(self) -> None:
        if self.kind in ("discrete", "integrated"):
            _check_index(self.index)
        elif self.kind not in ("default", "software") or self.index is not None:
            raise ConfigError(f"there is no adapter {self.kind!r} with index {self.index!r}")

    @classmethod
    def default(cls) -> GpuAdapter:
        """The first discrete GPU, or else the first integrated one; never a software one."""
        return cls()

    @classmethod
    def discrete(cls, index: int = 0) -> GpuAdapter:
        return cls("discrete", index)

    @classmethod
    def integrated(cls, index: int = 0) -> GpuAdapter:
        return cls("integrated", index)

    @classmethod
    def software(cls) -> GpuAdapter:
        """A Vulkan driver that runs on the CPU, such as Mesa's lavapipe. For tests."""
        return cls("software")


@dataclass(frozen=True, repr=False)
class LocalDevice:
    """Where a model runs. CUDA and ROCm devices have an `index`, Vulkan and Metal an `adapter`."""

    backend: str = "cpu"
    index: int | None = None
    adapter: GpuAdapter | None = None

    def __post_init__(self) -> None:
        if self.backend in ("cuda", "rocm") and self.adapter is None:
            _check_index(self.index)
        elif self.backend in ("vulkan", "metal") and self.index is None:
            if not isinstance(self.adapter, GpuAdapter):
                raise ConfigError(f"{self.backend} takes a GpuAdapter, not {self.adapter!r}")
            if self.backend == "metal" and self.adapter.kind == "software":
                raise ConfigError("Metal has no software adapter")
        elif (self.backend, self.index, self.adapter) != ("cpu", None, None):
            raise ConfigError(
                f"there is no device {self.backend!r} "
                f"with index {self.index!r} and adapter {self.adapter!r}"
            )

    @classmethod
    def cpu(cls) -> LocalDevice:
        return cls()

    @classmethod
    def cuda(cls, index: int = 0) -> LocalDevice:
        return cls("cuda", index)

    @classmethod
    def rocm(cls, index: int = 0) -> LocalDevice:
        return cls("rocm", index)

    @classmethod
    def vulkan(cls, adapter: GpuAdapter | None = None) -> LocalDevice:
        return cls("vulkan", adapter=GpuAdapter() if adapter is None else adapter)

    @classmethod
    def metal(cls, adapter: GpuAdapter | None = None) -> LocalDevice:
        return cls("metal", adapter=GpuAdapter() if adapter is None else adapter)

    @classmethod
    def parse(cls, text: str) -> LocalDevice:
        """Reads what `str` writes, ignoring surrounding space and ASCII case."""
        found = _TEXT.fullmatch(text.strip()) if isinstance(text, str) else None
        match [part and part.lower() for part in found.groups()] if found else None:
            case ["cpu", None, None]:
                return cls()
            case ["cuda" | "rocm" as backend, None, index]:
                return cls(backend, int(index or 0))
            case ["vulkan", "software", None]:
                return cls.vulkan(GpuAdapter.software())
            case ["vulkan" | "metal" as backend, None, None]:
                return cls(backend, adapter=GpuAdapter())
            case ["vulkan" | "metal" as backend, None, str(index)]:
                return cls(backend, adapter=GpuAdapter.discrete(int(index)))
            case ["vulkan" | "metal" as backend, "integrated", str(index)]:
                return cls(backend, adapter=GpuAdapter.integrated(int(index)))
        raise ConfigError(f"unknown local device `{text}` (the forms are {_FORMS})")

    @property
    def required_feature(self) -> str | None:
        """The cargo feature, and so the wheel `cuca-FEATURE`, that runs this device."""
        return None if self.backend == "cpu" else self.backend

    def __str__(self) -> str:
        kind, index = (self.adapter.kind, self.adapter.index) if self.adapter else ("", self.index)
        parts = (self.backend, kind if kind in ("integrated", "software") else None, index)
        return ":".join(str(part) for part in parts if part is not None)

    def __repr__(self) -> str:
        return f"LocalDevice.parse({str(self)!r})"
