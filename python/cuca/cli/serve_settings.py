"""What `cuca serve` offers, from its flags and its TOML file."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from cuca import ConfigError, LocalModelConfig
from cuca import _checks as check
from cuca._engine import drafters
from cuca._engine.options import Options
from cuca._engine.sampling import default_sampling
from cuca._runtime.hardware import best_device
from cuca.cli.flags import ModelFlags, RequestFlags, decoded, parse_devices
from cuca.protocols.ollama.base import seconds
from cuca.protocols.served import Preamble
from cuca.server.catalog import Entry

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_QUEUE = 256
IDLE_S = 300.0  # with several models; a single one stays loaded

Table = dict[str, Any]
_FIELDS = {each.name for each in fields(LocalModelConfig)} - {"sampling", "on_progress"}
_OPTIONS = {each.name for each in fields(RequestFlags)}
_KEYS = _FIELDS | _OPTIONS | {"system", "idle_timeout", "aliases"}
_FOR_ONE_MODEL = ("source", "aliases", "adapters", "adapter")
_SOURCES = ("source", "drafter", "projector")  # a name, or a path


@dataclass(frozen=True)
class Settings:
    named: list[Entry]  # if there are none, every model on the machine is served
    common: Entry  # what each of those gets


def read_settings(
    flags: ModelFlags,
    request: RequestFlags,
    more: Sequence[str],
    file: Path | None,
    name: str | None,
    idle_timeout: str | None,
) -> Settings:
    """A model's own table wins over a flag, and a flag over the top of the file."""
    shared, tables = _read_file(file) if file else ({}, {})
    given = flags.fields() | request.options()
    if flags.device is None and flags.main_gpu is None and "device" in shared:
        del given["device"]
    if idle_timeout is not None:
        given["idle_timeout"] = seconds("--idle-timeout", idle_timeout)
    listed = [given.pop("source"), *more] if "source" in given else []
    models = [(name or "", {"source": source}) for source in dict.fromkeys(listed)]
    models += tables.items()
    sole = len(models) == 1
    if name and not (sole and listed):
        raise ConfigError("--name is for a single MODEL; with several, name them in --config")
    if not sole and (own := [key for key in _FOR_ONE_MODEL if key in given]):
        raise ConfigError(f"--{own[0]} is for one model; set it in that model's table in --config")
    usual = {"context_length": "fit"} if sole else {"idle_timeout": IDLE_S}
    shared = {"max_queue": MAX_QUEUE, **usual, **shared, **given}
    common = _entry("", {k: v for k, v in shared.items() if k not in _FOR_ONE_MODEL}, sole)
    for key, own_file in (
        ("drafter", drafters.source(common.config)),
        ("projector", common.config.projector not in (None, "auto")),
    ):
        if own_file and not sole:
            raise ConfigError(f"a {key} suits one model; set it in that model's table in --config")
    named = []
    for model, table in models:
        try:
            named.append(_entry(model, shared | table, sole, common.config.memory_limit))
        except ConfigError as error:
            raise ConfigError(f"{file}, `{model}`: {error}" if model in tables else error) from None
    return Settings(named, common)


def _entry(name: str, table: Table, sole: bool, shared_limit: Any = None) -> Entry:
    config = LocalModelConfig(**{key: table[key] for key in table.keys() & _FIELDS})
    if not sole and config.device == "auto":  # once, since their memory is counted by device
        device = best_device()
        fit_on_cpu = config.gpu_layers == "fit" and device.required_feature is None
        config = replace(
            config, device=device, gpu_layers=None if fit_on_cpu else config.gpu_layers
        )
    if shared_limit and isinstance(config.memory_limit, int):
        config = replace(config, memory_limit=min(shared_limit, config.memory_limit))
    options = {key: table[key] for key in table.keys() & _OPTIONS}
    Options(options, default_sampling(config.sampling, {}), config.adapters)  # raises if wrong
    aliases = table.get("aliases", [])
    if not isinstance(aliases, list):
        check.refuse("aliases", "a list of names", aliases)
    return Entry(
        config,
        name,
        tuple(check.text("an alias", alias) for alias in aliases),
        options,
        Preamble(check.text("system", table.get("system", ""))),
        seconds("idle_timeout", table.get("idle_timeout", math.inf)),
    )


def _read_file(file: Path) -> tuple[Table, dict[str, Table]]:
    """The settings at its top, and each model's."""
    file = file.expanduser()
    try:
        shared = tomllib.loads(decoded(file.read_bytes()))
        tables = shared.pop("models", {})
        if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
            raise ConfigError("each model is a table, headed `[models.NAME]`")
        if misplaced := shared.keys() & _FOR_ONE_MODEL:
            raise ConfigError(f"`{min(misplaced)}` belongs in a model's table, `[models.NAME]`")
        for name, table in tables.items():
            if dotted := [k for k, v in table.items() if isinstance(v, dict) and k not in _KEYS]:
                raise ConfigError(
                    f'a name with a dot needs quotes: `[models."{name}.{dotted[0]}"]`'
                )
            table.setdefault("source", name)
        for table in (shared, *tables.values()):
            check.known("setting", table, _KEYS)
            _settle(table, file.parent)
    except ValueError as error:
        raise ConfigError(f"{file}: {error}") from None
    return shared, tables


def _settle(table: Table, folder: Path) -> None:
    """Reads a device as the flag is read, and paths from the file's own folder."""

    def placed(value: Any) -> Any:
        path = folder / os.path.expanduser(value) if isinstance(value, str) and value else None
        return path if path and os.path.exists(path) else value

    if isinstance(table.get("device"), str):
        table["device"] = parse_devices(table["device"])
    table.update({key: placed(table[key]) for key in _SOURCES if key in table})
    if isinstance(table.get("adapters"), dict):
        table["adapters"] = {name: placed(path) for name, path in table["adapters"].items()}
    if isinstance(table.get("cache_dir"), str):
        table["cache_dir"] = folder / os.path.expanduser(table["cache_dir"])
    for key in ("chat_template", "grammar"):
        if isinstance(text := table.get(key), str) and text.startswith("@"):
            table[key] = decoded((folder / os.path.expanduser(text[1:])).read_bytes())
