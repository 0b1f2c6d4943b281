import json
import runpy
from pathlib import Path

import pytest

main = runpy.run_path(str(Path(__file__).parent.parent / ".ci/support_table.py"))["main"]
CHECKS = [{"kind": kind, "passed": True} for kind in ("operation", "sampler", "model")]
RECORD = {
    **{"format": 1, "version": "2.0", "passed": True, "checks": CHECKS, "kernels": "tuned"},
    **{"backend": "rocm", "kind": "discrete", "card": "A card", "driver": "7"},
    **{"weights": "stand-in", "model": None, "top1_agreement": 0.99, "logit_error": 0.01},
}


@pytest.fixture
def generate(tmp_path):
    (tmp_path / "docs/verified").mkdir(parents=True)
    (tmp_path / "Cargo.toml").write_text('version = "2.0"\n')
    readme = tmp_path / "README.md"
    readme.write_text("<!-- support table -->\n<!-- end of support table -->\n")

    def rocm_row(**changes):
        (tmp_path / "docs/verified/card.json").write_text(json.dumps(RECORD | changes))
        assert main(tmp_path, check=False) is None
        return readme.read_text().splitlines()[-2]

    return rocm_row


def test_a_row_tells_cards_from_software_and_real_weights_from_synthetic_ones(generate):
    assert "[verified]" in generate() and "synthetic: 1 tiny" in generate()
    assert "real: m-q8_0 |" in generate(weights="real", model="m-0123456789abcdef-q8_0.gguf")
    assert "[software]" in generate(kind="software")


@pytest.mark.parametrize("flaw", [{"passed": False}, {"version": "1.0"}, {"checks": CHECKS[:1]}])
def test_a_failed_old_or_partial_record_shows_nothing(generate, flaw):
    assert generate(**flaw).startswith("| ROCm | compile-checked |")


def test_a_claim_without_its_record_fails_the_check(generate, tmp_path):
    generate()
    assert main(tmp_path, check=True) is None
    (tmp_path / "docs/verified/card.json").unlink()
    assert "not what docs/verified shows" in main(tmp_path, check=True)


def test_kernels_that_only_compiled_have_a_status_of_their_own(generate, tmp_path):
    (tmp_path / "docs/compiled").mkdir()
    record = {"version": "2.0", "backend": "rocm", "card": "gfx1030", "compiler": "hipRTC"}
    for errors, status in [({}, "compiled"), ({"gemm": "no"}, "compile-checked")]:
        (tmp_path / "docs/compiled/card.json").write_text(json.dumps(record | {"errors": errors}))
        assert generate(passed=False).startswith(f"| ROCm | {status} |")
