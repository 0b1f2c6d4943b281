"""The quick check that a card's tuned kernels pass before a model first relies on them."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from cuca._paths import cache_dir
from cuca._runtime.hardware import find_card
from cuca.config import LocalModelConfig
from cuca.device import LocalDevice
from cuca.errors import DeviceError
from cuca.graph import Graph
from cuca.graph.ops import Cache, Experts, Weight

# Products are checked by format. Each further case costs a first load seconds of compiling.
_UNCHECKED = {"embed", "map", "matmul", "pick"}
# Any other kind of operation has a case of its own name.
_CASE_OF_KIND = {
    "attention": "attention-128",
    "conv": "conv-4",
    "delta": "delta-128",
    "experts": "experts-Q4_K",
    "norm": "norm-groups",
    "route": "route-groups",
}
_STEPS = ([(0, 70, 1)], [(0, 1, 1)], [(0, 3, 3)])  # the kernels for a prompt, a token and a few
# CUDA has an attention kernel of its own for decoding past 512 tokens.
_DEEP_STEPS = (*_STEPS, *_STEPS[:1] * 7, *_STEPS[1:])

_passed: set[tuple[str, str]] = set()  # in this process, which serves where no cache is writable


def ensure(
    native: Any, device: LocalDevice, config: LocalModelConfig, partitions: Iterable[Graph]
) -> None:
    """Checks the operations and formats of `partitions` that this card has yet to pass."""
    wanted = {"sampler"}
    for partition in partitions:
        wanted |= _cases_of(node.op.kind for node in partition.nodes)
        wanted |= {f"format-{weight.format}" for weight in partition.uses(Weight)}
        wanted |= {"experts-ungated" for op in partition.uses(Experts) if op.selection_bias}
        wanted |= {"attention-latent-512" for cache in partition.uses(Cache) if cache.latent}
        wanted |= {"attention-q8_0-128" for cache in partition.uses(Cache) if cache.quantized}
    card = find_card(native, device)
    identity = json.dumps([device.backend, card["id"], card["name"], card["driver"], native.BUILD])
    key = hashlib.sha256(identity.encode()).hexdigest()[:24]
    folder = cache_dir(config) / "self-checks-1" / key  # an empty file for each check that passed
    names = [n for n in sorted(wanted) if (key, n) not in _passed and not _exists(folder / n)]
    if not names:
        return

    from cuca.verify.compare import Comparison  # slow to import, and seldom needed
    from cuca.verify.operations import CASES

    logging.getLogger("cuca").info(
        "checking the kernels of `%s`, once: %s", device, ", ".join(names)
    )
    alone = replace(config, device=device, tensor_split=None)
    comparison = Comparison(native, alone)
    cases = {name: CASES[name] for name in names if name in CASES}
    steps = _DEEP_STEPS if device.backend == "cuda" else _STEPS
    checks = comparison.operations(cases, steps) if cases else []
    checks += [comparison.sampler()] if "sampler" in names else []
    for check in checks:
        if not check.passed:
            raise DeviceError(
                f"the self-check failed on `{device}` ({card['name']}): the tuned kernel for "
                f'`{check.name}` is wrong at {check.difference}. Load with kernels="burn", '
                f"and please report what `cuca verify --device {device} --json` prints"
            )
        _passed.add((key, check.name))
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / check.name).touch()


def _cases_of(kinds: Iterable[str]) -> set[str]:
    return {_CASE_OF_KIND.get(kind, kind) for kind in kinds if kind not in _UNCHECKED}


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return False
