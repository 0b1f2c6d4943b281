"""Writes the README's support table from the `cuca verify --json` records in docs/verified,
and those of tests/compile_for.py in docs/compiled.

With --check it writes nothing, and fails where the README says anything else.
"""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
BACKENDS = {"cpu": "CPU", "cuda": "CUDA", "vulkan": "Vulkan", "metal": "Metal", "rocm": "ROCm"}
HEADER = ["Backend", "Status", "Device", "Weights", "Top-1 agreement", "Logit error"]
TABLE = re.compile(r"(?<=<!-- support table -->\n).*?(?=<!-- end of support table -->)", re.S)


def counts(record, version):
    """A record counts if it is of this version and passed in full."""
    checks = record["checks"]
    needed = {"model"} if record["weights"] == "real" else {"operation", "sampler", "model"}
    return (
        (record["format"], record["version"], record["passed"]) == (1, version, True)
        and all(check["passed"] for check in checks)
        and needed <= {check["kind"] for check in checks}
    )


def row(record, name):
    models = sum(check["kind"] == "model" for check in record["checks"])
    real = record["weights"] == "real"
    model = re.sub(r"-[0-9a-f]{16}(?=-)|\.gguf$", "", record["model"] or "")  # a cache's digest
    return [
        BACKENDS[record["backend"]] + ', `kernels="burn"`' * (record["kernels"] == "burn"),
        f"[{'software' if record['kind'] == 'software' else 'verified'}](docs/verified/{name})",
        f"{record['card']} ({record['driver']})",
        f"real: {model}" if real else f"synthetic: {models} tiny models",
        f"{record['top1_agreement']:.1%}",
        f"{record['logit_error']:.1e}",
    ]


def compiled_rows(records, backend, version):
    """A row for each compiler, with the cards for which it built every kernel that it was given."""
    cards = {}
    for name, record in records.items():
        if (record["backend"], record["version"], record["errors"]) == (backend, version, {}):
            link = f"[{record['card']}](docs/compiled/{name})"
            cards.setdefault(record["compiler"], []).append(link)
    return [
        [BACKENDS[backend], "compiled", f"{', '.join(links)} ({compiler})", "", "", ""]
        for compiler, links in cards.items()
    ]


def table(records, compiled, version):
    rows = [HEADER, ["---"] * 4 + ["--:"] * 2]
    for backend, title in BACKENDS.items():
        shown = [
            row(record, name)
            for name, record in sorted(records.items())
            if record["backend"] == backend and counts(record, version)
        ]
        shown += compiled_rows(compiled, backend, version)
        rows += shown or [[title, "compile-checked", "", "", "", ""]]
    return "".join("| " + " | ".join(cells) + " |\n" for cells in rows)


def main(root, check):
    version = re.search(r'^version = "(.+)"', (root / "Cargo.toml").read_text(), re.M)[1]
    records, compiled = (
        {p.name: json.loads(p.read_bytes()) for p in sorted(root.glob(f"docs/{kind}/*.json"))}
        for kind in ("verified", "compiled")
    )
    readme = root / "README.md"
    old = readme.read_text(encoding="utf-8")
    new, found = TABLE.subn(lambda _: table(records, compiled, version), old)
    if found != 1:
        return "README.md lacks the support table's two markers"
    if check and new != old:
        return "the README's support table is not what docs/verified shows: run " + __file__
    if not check:
        readme.write_text(new, encoding="utf-8")
    return None


if __name__ == "__main__":
    sys.exit(main(ROOT, "--check" in sys.argv[1:]))
