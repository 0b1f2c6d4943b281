"""Draws speed.svg from the table of rates in speed.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

TESTS = ["tg128", "tg128@8k", "pp512", "pp4096"]
PAGE = Path(__file__).with_name("speed.md")


def multiples(backend: str) -> dict[str, list[float]]:
    rows = re.findall(rf"^\| (\S+) \| {backend} \|(.*\(.*)$", PAGE.read_text("utf-8"), re.M)
    return {model: [float(x) for x in re.findall(r"\(([\d.]+)x\)", row)] for model, row in rows}


def main() -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "cuca"}
    figure, panels = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    for panel, backend in zip(panels, ["CUDA", "Vulkan"], strict=True):
        rows = multiples(backend)
        for number, test in enumerate(TESTS):
            places = [row + 0.2 * (number - 1.5) for row in range(len(rows))]
            bars = panel.bar(places, [row[number] for row in rows.values()], 0.2, label=test)
            panel.bar_label(bars, fmt="%.1f", fontsize=7)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_xticks(range(len(rows)), list(rows), fontsize=8)
        panel.set_title(f"{backend} on an H100")
    panels[0].set_ylabel("times llama.cpp's rate")
    panels[0].legend(fontsize=8)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
