"""Each example, run as a user would, on the real SmolLM2-135M-Instruct."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cuca
import seeing
from encoders import write_encoder

EXAMPLES = Path(__file__).parents[1] / "examples"
EXPECTED = {
    "ask": r"(?s)Lima.*Sources: .*office\.txt",
    "chat": "(?s)Paris.*Rome",
    "extract": r"1 Order\(item='chairs?', quantity=12, city='Lima'\)",
    "scans": r"(?s)(?=.*a\.png Receipt\(shop=)(?=.*b\.jpg failed: .*damaged)",
    "tools": r"temperature\(\{'city': 'Lima'\}\) -> 19 degrees\n.*19",
    "search": "^[^\n]*photosynthesis",
}


@pytest.fixture(scope="module")
def downloaded():
    try:
        cuca.load("HuggingFaceTB/SmolLM2-135M-Instruct", context_length=64).close()
    except cuca.DownloadError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def arguments_of_ask(folder):
    """With tiny encoders, which spares a download: so few passages all reach the chat model."""
    (folder / "office.txt").write_text("Our office is in Lima.\n\nIt opens at nine.")
    encoders = [write_encoder(folder / case, case) for case in ("bert", "bert-rank")]
    return [folder, "Where is our office?", *encoders, "HuggingFaceTB/SmolLM2-135M-Instruct"]


def arguments_of_scans(folder):
    """With a tiny model, whose records are noise: SmolVLM takes seconds for each tile."""
    seeing.drawing(1).save(folder / "a.png")
    (folder / "b.jpg").write_bytes(b"not a photograph")
    return [folder, seeing.write_checkpoint(folder / "model", "gemma3")]


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example(downloaded, name, tmp_path):
    environment = {**os.environ, "CUCA_LOCAL_DEVICE": "cpu"}
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    command += arguments_of_ask(tmp_path) if name == "ask" else []
    if name == "scans":
        command += arguments_of_scans(tmp_path)
        environment["CUCA_CACHE_DIR"] = str(tmp_path / "cache")
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    assert re.search(EXPECTED[name], done.stdout), done.stdout
