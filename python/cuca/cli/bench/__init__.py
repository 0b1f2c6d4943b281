"""`cuca bench`: the flags, and the settings and tests that they stand for."""

from __future__ import annotations

import dataclasses
import importlib.util
import itertools
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from typer import Option

import cuca
from cuca import ConfigError
from cuca.cli.bench import report
from cuca.cli.bench.measure import Test
from cuca.cli.bench.process import measure_apart
from cuca.cli.bench.roofline import Work
from cuca.cli.flags import Json, ModelFlags, SamplingFlags, files_read
from cuca.cli.output import print_json
from cuca.sources.cache import refuse_to_replace

_FORMAT = 1
_CHARTS = (".png", ".svg", ".pdf")
_PAGE = 64  # The engine keeps K/V in pages of at most this many tokens.


def command(
    flags: ModelFlags,
    sampling: SamplingFlags,
    prompt_tokens: Annotated[
        str, Option("--prompt-tokens", "-p", metavar="N,N", help="Prompt sizes; 0 for none.")
    ] = "512",
    decode_tokens: Annotated[
        str, Option("--decode-tokens", "-n", metavar="N,N", help="Reply sizes; 0 for none.")
    ] = "128",
    depth: Annotated[
        str, Option("--depth", "-d", metavar="N,N", help="Tokens in the context beforehand.")
    ] = "0",
    parallel: Annotated[
        str, Option("--parallel", metavar="N,N", help="Sequences that run together.")
    ] = "1",
    runs: Annotated[
        int, Option("--runs", "-r", min=1, metavar="N", help="Timed runs, after one to warm up.")
    ] = 5,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="FLAG=A,B", help="Values of a flag to try, as threads=1,2. Repeatable."),
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw a chart: .png, .svg or .pdf.")
    ] = None,
    profile: Annotated[
        bool, Option("--profile", help="Also time one step of each test, kernel by kernel.")
    ] = False,
    bandwidth: Annotated[
        float | None,
        Option(min=1, metavar="GB/S", help="The card's peak, if its driver gives none."),
    ] = None,
    tflops: Annotated[
        float | None,
        Option(min=0.01, metavar="TFLOP/S", help="Likewise, of its matrix units in f16."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure prompt and decoding speed, start-up and memory."""
    tests = [
        Test(kind, tokens, before, sequences)
        for kind, sizes in (("prompt", prompt_tokens), ("decode", decode_tokens))
        for tokens in _counts(f"{kind}-tokens", sizes, 0)
        for before in _counts("depth", depth, 0)
        for sequences in _counts("parallel", parallel, 1)
        if tokens
    ]
    if not tests:
        raise ConfigError("there is nothing to measure: --prompt-tokens and --decode-tokens are 0")
    if plot:
        _check_chart(plot)
        refuse_to_replace(plot, files_read(flags, sampling))
    settings = [
        (swept, _config(dataclasses.replace(flags, **swept), sampling.sampling(), tests))
        for swept in _sweeps(sweep or [])
    ]

    if profile and any(
        c.device == cuca.LocalDevice.cpu() or c.kernels != "tuned" for _, c in settings
    ):
        raise ConfigError("--profile needs a GPU and its tuned kernels")
    if profile and any(config.adapters or config.drafter for _, config in settings):
        raise ConfigError("--profile times the model alone: leave out --adapters and --drafter")

    results = []
    try:
        for swept, config in settings:
            results.append({"sweep": swept, **measure_apart(config, tests, runs, profile)})
            _add_limits(results[-1], bandwidth, tflops)
            if not as_json:
                report.show(results[-1], first=len(results) == 1)
    finally:  # A setting that fails does not lose those before it.
        if results and as_json:
            print_json({"format": _FORMAT, "version": cuca.__version__, "results": results})
        if results and plot:
            report.draw(results, plot)


def _add_limits(result: report.Result, bandwidth: float | None, tflops: float | None) -> None:
    """One device's limit says nothing of a model that is split, or that drafts."""
    card = result["devices"][0]
    if bandwidth:
        card["bandwidth"] = int(bandwidth * 1e9)
    if tflops:
        card["matrix_rate"] = int(tflops * 1e12)
    plain = len(result["devices"]) == 1 and not result["settings"]["drafter"]
    for row in result["tests"]:
        limit = Work(**row["work"]).limit(card["bandwidth"], card["matrix_rate"])
        row["limit_tokens_per_s"] = limit if plain else None


def _counts(flag: str, text: str, least: int) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 10 and int(part) >= least for part in parts):
        raise ConfigError(f"--{flag} takes whole numbers from {least}, such as 1,8; not `{text}`")
    return list(dict.fromkeys(map(int, parts)))


def _check_chart(path: Path) -> None:
    if path.suffix.lower() not in _CHARTS or not path.parent.is_dir():
        raise ConfigError(f"--plot takes a {', '.join(_CHARTS)} file in an existing folder")
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs the extra `plot`: run `pip install matplotlib`")


def _sweeps(texts: list[str]) -> list[dict[str, Any]]:
    """Every combination of the listed values, as changes to `ModelFlags`."""
    types = get_type_hints(ModelFlags)
    readers: dict[object, Any] = {
        str | None: str,
        int | None: int,
        bool | None: {"on": True, "off": False}.__getitem__,
    }
    axes = {}
    for text in texts:
        flag, _, values = text.partition("=")
        name = flag.strip("-").replace("-", "_")
        read = readers.get(types.get(name))
        if read is None or name == "hf_token" or name in axes or not values:
            raise ConfigError(f"--sweep takes a model flag, once, as threads=1,2; not `{text}`")
        try:
            axes[name] = [read(value) for value in values.split(",")]
        except (ValueError, KeyError):
            raise ConfigError(f"--sweep {flag} cannot take `{values}`") from None
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _config(flags: ModelFlags, sampling: cuca.Sampling, tests: list[Test]) -> cuca.LocalModelConfig:
    """Sizes the model for the tests. A test that had to queue would be timed under a false name."""
    needs = {
        "context_length": max(test.length for test in tests),
        "kv_tokens": max(test.sequences * (test.length // _PAGE + 2) * _PAGE for test in tests),
        "max_sequences": max(test.sequences for test in tests),
    }
    given = flags.fields()
    for name, need in needs.items():
        if isinstance(given.get(name), int) and given[name] < need:
            raise ConfigError(f"the tests need --{name.replace('_', '-')} {need} or more")
    defaults: dict[str, Any] = {"context_length": needs["context_length"], "sampling": sampling}
    if needs["max_sequences"] > 1:
        defaults["max_sequences"] = needs["max_sequences"]
        if (context := given.get("context_length", 0)) != "fit":
            defaults["kv_tokens"] = max(needs["kv_tokens"], context)
    return flags.config(**defaults)
