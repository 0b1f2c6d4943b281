"""Times other tiles and kernels on one card, and keeps those that are faster and right."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from cuca._runtime import VERSION, native_for
from cuca._runtime.hardware import card_file
from cuca._runtime.tuning import CardFile, Tuning
from cuca.config import LocalModelConfig
from cuca.device import LocalDevice
from cuca.errors import ConfigError, KernelError
from cuca.verify import selfcheck, workloads
from cuca.verify.compare import Comparison
from cuca.verify.operations import CASES
from cuca.verify.workloads import Workload

RECORD_FORMAT = 1
_GAIN = 1.03  # less is within the noise of a timing

_GEMM = ("tokens", "rows", "plane_tokens", "plane_rows", "depth", "stages", "ahead")
_GEMMS = [
    dict(zip(_GEMM, sizes, strict=True))
    for sizes in [
        (128, 128, 64, 64, 1, 1, 2),
        (64, 128, 32, 64, 1, 1, 2),
        (64, 64, 32, 32, 1, 2, 1),
    ]
]
_INT8 = [{"tokens": t, "planes": p} for t, p in [(128, 8), (128, 4), (64, 8), (64, 4), (32, 2)]]
# Tiles to try beside those that a list has.
MORE_TILES: dict[str, list[dict[str, int]]] = {
    "gemm": _GEMMS,
    "gemm_small_card": _GEMMS,
    "int8_mma": _INT8,
    "int8_lanes": [{"tokens": 64, "planes": 4}, {"tokens": 64, "planes": 2}],
}
# The lists that each level runs, for products, prefill attention and decoding attention.
_LISTS = {
    "wgmma": (["wgmma"], ["flash_wgmma"], ["decode_mma"]),
    "mma": (["mma_pipelined", "int8_mma"], ["flash_mma"], ["decode_mma"]),
    "portable": (["gemm", "gemm_small_card"], ["flash"], []),
    "lanes": (["int8_lanes"], [], []),
}


@dataclass(frozen=True)
class Job:
    name: str
    workload: Workload
    cases: list[str]  # those that check its kernels' numbers
    lists: list[str]


@dataclass(frozen=True)
class Trial:
    job: str
    tiles: dict[str, Any]  # empty for the table as it was
    seconds: float | None
    outcome: str  # start, kept, slower, wrong or refused


def tune(config: LocalModelConfig, on_trial: Callable[[int, int], object]) -> dict[str, Any]:
    """Starts afresh from the card's profile. `on_trial` gets the trials done, and all."""
    device = config.devices[0]
    if device == LocalDevice.cpu():
        raise ConfigError("only a GPU has tiles to tune: name one with --device")
    native = native_for(device, config)
    file, trials = card_file(native, device, config), []
    file.keep(Tuning())
    selfcheck.check(native, device, config, {"format-Q4_K", "attention-128"})
    jobs = _jobs(file)
    count = sum(1 + len(list(_candidates(file.tiles, job))) for job in jobs)
    best, table = replace(file.tuning, passed=[]), file.tiles
    for job in jobs:
        fastest = job.workload.seconds(Comparison(native, config, best))
        trials.append(Trial(job.name, {}, fastest, "start"))
        on_trial(len(trials), count)
        for tiles, alone in _candidates(table, job):
            other = replace(best, tiles=best.tiles | tiles)
            forced = Comparison(native, config, replace(best, tiles=best.tiles | alone))
            seconds, outcome = _try(job, Comparison(native, config, other), forced, fastest)
            if seconds and outcome == "kept":
                best, fastest = other, seconds
            trials.append(Trial(job.name, tiles, seconds, outcome))
            on_trial(len(trials), count)
    file.keep(best)
    facts = {name: file.card[name] for name in ("device", "kind", "driver", "profile")}
    return {
        **{"format": RECORD_FORMAT, "version": VERSION, "card": file.card["name"], **facts},
        **{"level": file.level, "rate": best.rate, "setback": best.setback, "tiles": best.tiles},
        "trials": [vars(trial) for trial in trials],
    }


def _jobs(file: CardFile) -> list[Job]:
    """Sized for the card: a slow one has short steps, and must stay far from its watchdog."""
    rate, (products, prefill, decode) = file.tuning.rate, _LISTS[file.level or "lanes"]
    tokens, heads = (2048 if rate > 2e13 else 256, 32) if rate else (64, 4)
    product = workloads.product(tokens, 448 * heads, 128 * heads)
    jobs = [
        Job("products", product, ["matmul-silu", "format-Q6_K", "experts-Q4_K"], products),
        Job("prefill", workloads.attention(heads, tokens, 3, tokens), ["attention-128"], prefill),
        Job("decoding", workloads.attention(heads, tokens, 4, 1), ["attention-128"], decode),
    ]
    return [job for job in jobs if job.lists]


def _candidates(table: dict[str, Any], job: Job) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """A list with another tile first; and with that tile alone, so that every shape takes it."""
    for name in job.lists:
        tiles = table[name]
        narrow = [tile for tile in tiles if tile.get("head", 128) < 128 or tile.get("light")]
        timed = [tile for tile in tiles if tile not in narrow]
        for tile in timed[1:] + [tile for tile in MORE_TILES.get(name, []) if tile not in timed]:
            first = tile | {"head": 128} if "head" in tile else tile
            # Smaller steps go on to the later tiles, and a list of products must have one for any.
            rest = timed or MORE_TILES[name][-1:]
            yield {name: [*narrow, first, *rest]}, {name: [first]}
        if name.startswith("int8") and tiles:
            yield {name: []}, {name: []}


def _try(job: Job, timed: Comparison, forced: Comparison, best: float) -> tuple[float | None, str]:
    try:
        seconds = job.workload.seconds(timed)
        if seconds * _GAIN > best:
            return seconds, "slower"
        checks = forced.operations({name: CASES[name] for name in job.cases}, selfcheck.DEEP_STEPS)
    except KernelError:
        return None, "refused"
    return seconds, "kept" if all(check.passed for check in checks) else "wrong"
