"""Results as text and as a chart."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from cuca.cli.output import print_table, printable, size

Result = dict[str, Any]


def label(result: Result) -> str:
    swept = " ".join(f"{name}={value}" for name, value in result["sweep"].items())
    settings = result["settings"]
    return swept or f"{Path(settings['source']).name} on {result['placement'][0]['device']}"


def show(result: Result, first: bool) -> None:
    print("\n" * (not first) + printable(label(result)))
    for card in result["devices"]:
        peak = f", peak {size(card['peak_bytes'])}" if card["peak_bytes"] is not None else ""
        print(f"  {card['device']}: {card['name']} ({card['driver']}){peak}")
    host = result["host"]
    print(f"  host memory: peak {size(host['peak_bytes'])}, private {size(host['private_bytes'])}")
    print(f"  loaded in {result['load_s']:.2f} s, first token at {result['first_token_s']:.2f} s\n")
    print_table(
        ["TEST", "TOKENS/S", "STDEV", "MIN", "MAX", "TFLOP/S", "GB/S", "OF LIMIT"],
        [
            [row["name"]]
            + [
                "-" if rate is None else f"{rate:.1f}"
                for rate in (row["tokens_per_s"], row["stdev"], *_range(row))
            ]
            + _usage(row)
            for row in result["tests"]
        ],
    )
    for row in result["tests"]:
        if "profile" in row:
            print(f"\nOne step of {row['name']}")
            _show_profile(row["profile"], result["devices"][0]["bandwidth"])


def _usage(row: Result) -> list[str]:
    rate, work, limit = row["tokens_per_s"], row["work"], row["limit_tokens_per_s"]
    share = f"{rate / limit:.0%}" if limit else "-"
    return [f"{rate * work['flops'] / 1e12:.2f}", f"{rate * work['bytes'] / 1e9:.1f}", share]


def _show_profile(kernels: list[Result], bandwidth: int | None) -> None:
    total: Result = {
        key: sum(row[key] for row in kernels) for key in ("launches", "seconds", "bytes")
    }

    def cells(row: Result) -> list[object]:
        seconds, rate = row["seconds"], row["bytes"] / row["seconds"]
        return [
            *(row["name"], row["launches"], f"{seconds * 1e6:.1f}"),
            *(f"{seconds / total['seconds']:.1%}", size(row["bytes"]), f"{rate / 1e9:.1f}"),
            f"{rate / bandwidth:.0%}" if bandwidth else "-",
        ]

    print_table(
        ["KERNEL", "LAUNCHES", "MICROSECONDS", "OF STEP", "READ", "GB/S", "OF BANDWIDTH"],
        map(cells, [*kernels, {"name": "total", **total}]),
    )


def draw(results: list[Result], path: Path) -> None:
    """A panel for each test, since their scales differ, and in it a bar for each setting."""
    from matplotlib.figure import Figure

    names = [row["name"] for row in results[0]["tests"]]
    height = 0.4 + len(names) * (0.8 + 0.35 * len(results))
    figure = Figure(figsize=(8, height), layout="constrained")
    panels = figure.subplots(len(names), squeeze=False)[:, 0]
    for index, (name, panel) in enumerate(zip(names, panels, strict=True)):
        for at, result in enumerate(results):
            row = result["tests"][index]
            median, (low, high) = row["tokens_per_s"], _range(row)
            bars = panel.barh(at, median, xerr=[[median - low], [high - median]], capsize=3)
            panel.bar_label(bars, [f"{median:,.1f}"], padding=4)
        panel.set_yticks(range(len(results)), [label(r).replace("$", r"\$") for r in results])
        panel.invert_yaxis()
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_title(name, loc="left")
    panels[-1].set_xlabel("tokens/s: the median, with the slowest and the fastest run")
    figure.savefig(path, dpi=150)


def _range(row: Result) -> tuple[float, float]:
    return min(row["samples"]), max(row["samples"])
