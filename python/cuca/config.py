"""What to load and how to sample. Both values are checked when they are made."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

from cuca import _checks as check
from cuca import _limits as limits
from cuca.device import LocalDevice
from cuca.errors import ConfigError

_MOST = 2**31 - 1
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
# What `Sampling.samplers` can name, in llama.cpp's order.
PENALTY_SAMPLERS = ("penalties", "dry")
SAMPLERS = (
    *PENALTY_SAMPLERS,
    *("top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc", "temperature"),
)


class Progress(NamedTuple):
    """`download`, `convert` and `upload` count bytes; `compile` kernels; the others texts."""

    stage: str
    done: int
    total: int


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. `None` leaves a field to the config, the file, then the default."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    repeat_last_n: int | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Sequence[str] | None = None
    top_n_sigma: float | None = None
    typical_p: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    samplers: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                object.__setattr__(self, name, _SAMPLING_CHECKS[name](name, value))

    def over(self, defaults: Sampling) -> Sampling:
        """These values, with those of `defaults` where they are `None`."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return replace(defaults, **given) if given else defaults


def _positive(name: str, value: object) -> float:
    if (number := check.real(name, value)) < 1e-30:
        check.refuse(name, "above 0", value)
    return number


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        check.refuse(name, "a mapping from token ids to numbers", value)
    limits.BIASES.check(f"`{name}`", len(value))
    biases = {}
    for token, bias in value.items():
        if isinstance(token, str) and re.fullmatch(r"[0-9]{1,10}", token):  # a JSON object's key
            token = int(token)
        token = check.whole(f"a token id in {name}", token, 0, _MOST)
        biases[token] = -math.inf if bias == -math.inf else check.real(f"{name}[{token}]", bias)
    return biases


def _breakers(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, (list, tuple)) or "" in value:
        check.refuse(name, "a list of strings, none of them empty", value)
    limits.BREAKERS.check(f"`{name}`", len(value))
    texts = tuple(check.text(f"an item of {name}", text) for text in value)
    limits.BREAKER_LENGTH.check(f"an item of `{name}`", max(map(len, texts), default=0))
    return texts


def _samplers(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, (list, tuple)) or not 1 <= len(value) <= len(SAMPLERS):
        check.refuse(name, f"a list of 1 to {len(SAMPLERS)} names", value)
    names = tuple(check.choice(f"an item of {name}", each, SAMPLERS) for each in value)
    if len(set(names)) < len(names):
        check.refuse(name, "a list with each name at most once", value)
    return names


_SAMPLING_CHECKS: dict[str, Callable[[str, object], object]] = {
    "temperature": lambda name, value: check.real(name, value, 0),
    "top_k": lambda name, value: check.whole(name, value, 0, _MOST),
    "top_p": lambda name, value: check.real(name, value, 0, 1),
    "min_p": lambda name, value: check.real(name, value, 0, 1),
    "seed": lambda name, value: check.whole(name, value, -(2**63), 2**64 - 1),
    "repetition_penalty": _positive,
    "presence_penalty": check.real,
    "frequency_penalty": check.real,
    "logit_bias": _biases,
    "repeat_last_n": lambda name, value: check.whole(name, value, -1, _MOST),
    "dry_multiplier": lambda name, value: check.real(name, value, 0),
    "dry_base": lambda name, value: check.real(name, value, 0),
    "dry_allowed_length": lambda name, value: check.whole(name, value, 0, limits.DRY_LENGTH.most),
    "dry_penalty_last_n": lambda name, value: check.whole(name, value, -1, _MOST),
    "dry_sequence_breakers": _breakers,
    "top_n_sigma": lambda name, value: check.real(name, value, -1),
    "typical_p": lambda name, value: check.real(name, value, 0, 1),
    "xtc_probability": lambda name, value: check.real(name, value, 0, 1),
    "xtc_threshold": lambda name, value: check.real(name, value, 0, 1),
    "dynatemp_range": lambda name, value: check.real(name, value, 0),
    "dynatemp_exponent": lambda name, value: check.real(name, value, 0),
    "samplers": _samplers,
}


@dataclass(frozen=True)
class LocalModelConfig:
    """A model and where to run it. docs/python.md describes each field.

    Once made, `device` is a `LocalDevice`, `"auto"` or a tuple of two or more GPUs, `memory_limit`
    and a sized `expert_cache` are in bytes, and `gpu_layers` is `None` for all of them.
    """

    source: str | os.PathLike[str] = "gemma4-e2b-q4_0"
    device: LocalDevice | str | Sequence[LocalDevice | str] = "cpu"
    context_length: int | Literal["fit"] | None = None
    sampling: Sampling = field(default_factory=Sampling)
    quantize: str | None = None
    gpu_layers: int | Literal["fit"] | None = None
    cpu_experts: bool = False
    tensor_split: Sequence[float] | None = None
    split_mode: str = "layer"
    memory_limit: int | str | None = None
    kv_type: str = "f16"
    kv_tokens: int | None = None
    batch_tokens: int | None = None
    max_sequences: int | None = None
    max_queue: int | None = None
    drafter: str | os.PathLike[str] | None = None
    draft_tokens: int = 5
    adapters: Mapping[str, str | os.PathLike[str]] = field(default_factory=dict, hash=False)
    kernels: str = "tuned"
    threads: int | None = None
    chat_template: str | None = None
    cache_dir: str | os.PathLike[str] | None = None
    hf_token: str | None = field(default=None, repr=False)
    on_progress: Callable[[Progress], object] | None = field(default=None, compare=False)
    projector: str | os.PathLike[str] | None = "auto"
    max_image_tokens: int | None = None
    adaptive_drafts: bool = True
    expert_cache: int | str = "auto"

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is not None or each.default is not None:
                object.__setattr__(self, each.name, _CONFIG_CHECKS[each.name](each.name, value))
        if self.device == LocalDevice.cpu():
            asked = {"gpu_layers": self.gpu_layers, "tensor_split": self.tensor_split}
            for name, value in asked.items():
                if value:
                    raise ConfigError(f"{name}={value!r} needs a GPU, but the device is `cpu`")
        if self.gpu_layers == -1:
            object.__setattr__(self, "gpu_layers", None)
        if self.expert_cache not in ("auto", 0):
            if self.device == LocalDevice.cpu() or self.kernels == "burn":
                raise ConfigError('expert_cache needs a GPU, with kernels="tuned"')
            if not self.cpu_experts and self.gpu_layers != "fit":
                raise ConfigError(
                    'expert_cache is for experts on the host: add cpu_experts or gpu_layers="fit"'
                )
        count = len(self.device) if isinstance(self.device, tuple) else 1
        if self.tensor_split is not None and len(self.tensor_split) != count:
            check.refuse("tensor_split", f"one share for each device ({count})", self.tensor_split)
        context, pool = self.context_length, self.kv_tokens
        if isinstance(context, int) and pool is not None and pool < context:
            check.refuse("kv_tokens", f"at least context_length ({context})", pool)

    @classmethod
    def of(cls, source: Source | None = None, /, **changes: Any) -> LocalModelConfig:
        """The config that `load(source, **changes)` stands for."""
        check.known("config field", changes, _CONFIG_CHECKS)
        if isinstance(source, LocalModelConfig):
            return replace(source, **changes) if changes else source
        return cls(**changes) if source is None else cls(source, **changes)

    @property
    def devices(self) -> tuple[LocalDevice, ...]:
        """The devices asked for, the main one first. Empty while `device` is `"auto"`."""
        listed = self.device if isinstance(self.device, tuple) else (self.device,)
        return tuple(device for device in listed if isinstance(device, LocalDevice))


Source = LocalModelConfig | str | os.PathLike[str]


def _path(name: str, value: object) -> object:
    path = os.fspath(value) if isinstance(value, (str, os.PathLike)) else None
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        check.refuse(name, "a name or a path", value)
    return value


def _device(name: str, value: object) -> object:
    def one(device: object) -> LocalDevice:
        if not isinstance(device, (LocalDevice, str)):
            check.refuse(name, 'a LocalDevice, its text, "auto" or a list of GPUs', value)
        return LocalDevice.parse(device) if isinstance(device, str) else device

    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if not isinstance(value, (list, tuple)) or not value:
        return one(value)
    devices = tuple(map(one, value))
    if len(devices) > 1 and LocalDevice.cpu() in devices:
        raise ConfigError("a list of devices holds GPUs only; gpu_layers leaves layers to the CPU")
    return devices if len(devices) > 1 else devices[0]


def _shares(name: str, value: object) -> tuple[float, ...]:
    if isinstance(value, (list, tuple)):
        shares = tuple(check.real(f"a share in {name}", share, 0) for share in value)
        if any(shares):
            return shares
    check.refuse(name, "a list of shares that are not all 0", value)


def _size(name: str, value: object, least: int = 1, also: str = "") -> int:
    pattern = r"\s*([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?)b?|b?)\s*"
    if isinstance(value, str) and (match := re.fullmatch(pattern, value.lower())):
        value = int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""])
    return check.whole(name, value, least, also=f' (bytes){also}, or text such as "10GiB"')


def _adapters(name: str, value: object) -> dict[str, object]:
    if value is not None and not isinstance(value, Mapping):
        check.refuse(name, "a mapping from names to LoRA files", value)
    pairs = (value or {}).items()
    return {check.text("an adapter's name", key): _path(name, path) for key, path in pairs}


def _sampling(name: str, value: object) -> Sampling:
    if value is not None and not isinstance(value, Sampling):
        check.refuse(name, "a cuca.Sampling", value)
    return value or Sampling()


def _token(name: str, value: object) -> str:
    if not isinstance(value, str):  # the value itself stays out of the message
        raise ConfigError(f"{name} must be text, not {type(value).__name__}")
    return value


def _count(least: int, most: int = _MOST, fit: bool = False) -> Callable[[str, object], object]:
    also = ', or "fit"' * fit
    return lambda name, n: n if fit and n == "fit" else check.whole(name, n, least, most, also)


def _one_of(*choices: str) -> Callable[[str, object], object]:
    return lambda name, value: check.choice(name, value, choices)


_CONFIG_CHECKS: dict[str, Callable[[str, object], object]] = {
    "source": _path,
    "device": _device,
    "context_length": _count(1, fit=True),
    "sampling": _sampling,
    "quantize": _one_of("f16", "q8_0", "q4_0"),
    "gpu_layers": _count(-1, fit=True),
    "cpu_experts": check.flag,
    "expert_cache": lambda name, size: size if size == "auto" else _size(name, size, 0, ', "auto"'),
    "tensor_split": _shares,
    "split_mode": _one_of("layer", "row", "none"),
    "memory_limit": _size,
    "kv_type": _one_of("f16", "q8_0"),
    "kv_tokens": _count(1),
    "batch_tokens": _count(1),
    "max_sequences": _count(1, 4096),
    "max_queue": _count(0),
    "drafter": _path,
    "draft_tokens": _count(1, 16),
    "adaptive_drafts": check.flag,
    "adapters": _adapters,
    "projector": lambda name, value: None if value is None else _path(name, value),
    "max_image_tokens": _count(1),
    "kernels": _one_of("tuned", "burn"),
    "threads": _count(1, 1024),
    "chat_template": check.text,
    "cache_dir": _path,
    "hf_token": _token,
    "on_progress": lambda name, f: f if callable(f) else check.refuse(name, "a function", f),
}
