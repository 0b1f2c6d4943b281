"""A model's default `Sampling`, and a request's as the engine takes it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cuca import _checks as check
from cuca.config import PENALTY_SAMPLERS, SAMPLERS, Sampling
from cuca.errors import ConfigError

log = logging.getLogger(__name__)

_DEFAULTS = Sampling(
    temperature=1.0,
    top_k=64,
    top_p=0.95,
    min_p=0.0,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
    repeat_last_n=-1,
    dry_multiplier=0.0,
    dry_base=1.75,
    dry_allowed_length=2,
    dry_penalty_last_n=-1,
    dry_sequence_breakers=("\n", ":", '"', "*"),
    top_n_sigma=0.0,
    typical_p=1.0,
    xtc_probability=0.0,
    xtc_threshold=0.1,
    dynatemp_range=0.0,
    dynatemp_exponent=1.0,
)
_FILE_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
}
_NO_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
_TEMPERATURE_FIRST = (*PENALTY_SAMPLERS, "temperature", *SAMPLERS[len(PENALTY_SAMPLERS) : -1])
_ALL_TOKENS = 2**31 - 1


def default_sampling(configured: Sampling, metadata: Mapping[str, Any]) -> Sampling:
    sampling = _DEFAULTS
    for name, key in _FILE_KEYS.items():
        value: Any = metadata.get(f"general.sampling.{key}")
        if isinstance(value, float):
            value = float(f"{value:.7g}")  # what was meant, before it was stored as an f32
        try:
            sampling = Sampling(**{name: value}).over(sampling)
        except ConfigError as error:
            log.warning("passing over the file's general.sampling.%s: %s", key, error)
            sampling = replace(sampling, top_k=0) if (name, value) == ("top_k", -1) else sampling
    return configured.over(sampling)


def for_engine(fields: Mapping[str, Any]) -> dict[str, Any]:
    """From all the fields of a `Sampling`, to the `Sampling` of `rust/engine/src/request.rs`."""
    # These three come from llama.cpp, whose users have tuned them to its order.
    theirs = fields["typical_p"] < 1 or fields["xtc_probability"] or fields["dynatemp_range"]
    order = fields["samplers"] or (SAMPLERS if theirs else _TEMPERATURE_FIRST)
    penalties = {name: fields[name] for name in _NO_PENALTIES}
    acting = {
        "penalties": penalties != _NO_PENALTIES and fields["repeat_last_n"] != 0,
        "dry": fields["dry_multiplier"] > 0 and fields["dry_penalty_last_n"] != 0,
    }
    filters: list[dict[str, Any]] = []
    for name in order:
        if name not in acting:
            filters.append(_filter(name, fields))
        elif acting[name] and filters:
            raise ConfigError(f"in `samplers`, `{name}` must come before all that are no penalty")
    return {
        **(penalties if acting["penalties"] and "penalties" in order else _NO_PENALTIES),
        "repeat_last_n": None if fields["repeat_last_n"] < 0 else fields["repeat_last_n"],
        "dry": _dry(fields) if acting["dry"] and "dry" in order else None,
        "logit_bias": list((fields["logit_bias"] or {}).items()),
        "filters": filters,
    }


def _filter(name: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """A `Filter` of `rust/graph/src/filter.rs`."""
    if name == "xtc":
        return {name: {key: fields[f"xtc_{key}"] for key in ("probability", "threshold")}}
    if name == "temperature" and (spread := fields["dynatemp_range"]):
        low, high = max(0.0, fields[name] - spread), fields[name] + spread
        return {"dynatemp": {"low": low, "high": high, "exponent": fields["dynatemp_exponent"]}}
    return {name: fields[name]}


def _dry(fields: Mapping[str, Any]) -> dict[str, Any]:
    reach = fields["dry_penalty_last_n"]
    return {
        "multiplier": fields["dry_multiplier"],
        # Clients send 0 while DRY is off, so `Sampling` takes that.
        "base": check.real("dry_base", fields["dry_base"], 1),
        "allowed_length": fields["dry_allowed_length"],
        "last_n": _ALL_TOKENS if reach < 0 else reach,
        "breakers": list(fields["dry_sequence_breakers"]),
    }
