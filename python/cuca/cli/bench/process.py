"""Measures one setting in a new process, so that its start-up and peak memory are its own."""

from __future__ import annotations

import asyncio
import dataclasses
import multiprocessing
import re
import signal
import sys
import time
from pathlib import Path
from typing import Any

import cuca
from cuca import _lower, sources
from cuca._runtime import native_for
from cuca._runtime.hardware import find_card
from cuca.cli.bench import roofline
from cuca.cli.bench.measure import Test, random_tokens, spread
from cuca.cli.output import progress_bars
from cuca.models import trace

_POLL_S = 0.25
_MEASURED = "measured"
_UNREPORTED = ("hf_token", "on_progress", "cache_dir")
_PEAKS = ("bandwidth", "matrix_rate")
_STATUS_KEYS = ("VmHWM", "RssAnon")


def measure_apart(
    config: cuca.LocalModelConfig, tests: list[Test], runs: int, profile: bool
) -> dict[str, Any]:
    """Meanwhile this process watches the GPUs' free memory, as their driver reports it."""
    if config.device == "auto":
        config = dataclasses.replace(config, device=cuca.best_device())
    gpus = {device.backend for device in config.devices} - {"cpu"}

    def free_memory() -> dict[str, int | None]:
        return {str(info.device): info.free_memory for name in gpus for info in cuca.devices(name)}

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_child, args=(theirs, config, tests, runs, profile), daemon=True)
    readings = [free_memory()]
    child.start()
    theirs.close()
    try:
        while not ours.poll(_POLL_S):
            readings.append(free_memory())
        answer = ours.recv()
        if answer == _MEASURED:
            readings.append(free_memory())
            ours.send("read")
            answer = ours.recv()
        child.join()
    except EOFError:
        child.join()
        raise cuca.CucaError(f"the measuring process died with status {child.exitcode}") from None
    finally:
        child.terminate()
    if isinstance(answer, Exception):
        raise answer
    result: dict[str, Any] = answer
    for card in result["devices"]:
        free = [n for reading in readings if (n := reading.get(card["device"])) is not None]
        card["peak_bytes"] = free[0] - min(free) if free else None
    return result


def _child(
    pipe: Any, config: cuca.LocalModelConfig, tests: list[Test], runs: int, profile: bool
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.

    async def work() -> None:
        start = time.perf_counter()
        with progress_bars() as on_progress:
            model = await cuca.LocalModel.load(config, on_progress=on_progress)
        async with model:
            load_s = time.perf_counter() - start
            await model.complete(random_tokens(model, 1), max_tokens=1, ignore_eos=True)
            start_up = {"load_s": load_s, "first_token_s": time.perf_counter() - start}
            rows = [await spread(model, test, runs) for test in tests]
            graph = _lower.trace_for(native_for().Gguf(sources.resolve(config)), config).graph
            for row, test in zip(rows, tests, strict=True):
                row["work"] = vars(roofline.work(graph, test))
            result = {**start_up, "tests": rows, "host": _host_memory()}
            result = {**_describe(model, config), **result}
            pipe.send(_MEASURED)
            pipe.recv()  # The model stays until the parent has read the GPU's memory.
        if profile:
            from cuca.cli.bench.profile import profile as kernels_of

            for row, kernels in zip(rows, kernels_of(config, tests), strict=True):
                row["profile"] = kernels
        pipe.send(result)

    try:
        try:
            asyncio.run(work())
        except cuca.ConfigError:
            _refuse_encoder(config)  # Only now, since a look at the file would warm the timed load.
            raise
    except (cuca.CucaError, OSError) as error:
        pipe.send(error)


def _refuse_encoder(config: cuca.LocalModelConfig) -> None:
    if (model := trace(native_for().Gguf(sources.resolve(config)))).encoder:
        timed = (
            "`cuca batch` on requests to /v1/rerank"
            if model.pooling == "rank"
            else "`cuca embed MODEL --file texts.txt -o rows.npy`"
        )
        raise cuca.ConfigError(
            f"`cuca bench` measures models that write text, and `{config.source}` is an encoder. "
            f"For its speed, time {timed}"
        )


def _describe(model: cuca.LocalModel, config: cuca.LocalModelConfig) -> dict[str, Any]:
    settings = {name: value for name, value in vars(config).items() if name not in _UNREPORTED}
    settings.update(sampling=vars(model.sampling), context_length=model.context_length)
    cards = [find_card(native_for(part.device), part.device) for part in model.placement.parts]
    # CUDA knows the peaks of a card that Vulkan runs, too.
    known = cuca.devices("cuda") if model.device.required_feature else []
    peaks = {info.id: {name: getattr(info, name) for name in _PEAKS} for info in known}
    return {
        "settings": settings,
        "devices": [
            {name: card[name] for name in ("device", "name", "driver")}
            | peaks.get(card["id"], dict.fromkeys(_PEAKS))
            for card in cards
        ],
        "placement": [vars(part) for part in model.placement.parts],
    }


def _host_memory() -> dict[str, int | None]:
    """The peak counts the mapped model file; private memory, at the end of the run, does not."""
    peak = private = None
    if sys.platform == "linux":
        status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
        peak, private = (int(status[k]) * 1024 if k in status else None for k in _STATUS_KEYS)
    elif sys.platform == "darwin":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"peak_bytes": peak, "private_bytes": private}
