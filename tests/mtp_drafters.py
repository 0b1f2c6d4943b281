"""Stand-ins for the two trained drafters, and the recording of llama.cpp's drafts from them.

    python tests/mtp_drafters.py PATH/TO/llama-speculative-simple    # rewrites mtp_drafters.json

The present record is from llama.cpp 0c1e570, on the CPU.
"""

import itertools
import json
import random
import re
import string
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES, gemma4

RECORD = Path(__file__).with_suffix(".json")
FAMILIES = ["qwen35", "qwen35moe", "gemma4", "gemma4moe"]
DRAFTS = 5
LENGTHS = [5, 30, 60, 130]  # the third draft crosses into a new page
MARGIN = 1.04  # of the likeliest token over the next, so that rounding does not choose


def written(shape, path, tensors):
    with mock.patch.object(synthetic, "tensors", lambda _: tensors):
        return synthetic.write(shape, path)


def with_mtp_block(shape, path):
    """With experts, the block has a head of its own too."""
    width, block = shape.width, f"blk.{shape.layers}."
    own = [
        *synthetic.layer_tensors(shape, 3),
        ("nextn.eh_proj.weight", (width, 2 * width), "matrix"),
    ]
    own += [(f"nextn.{n}.weight", (width,), "gain") for n in ("enorm", "hnorm", "shared_head_norm")]
    for name in ("embed_tokens", "shared_head_head") if shape.experts else ():
        own.append((f"nextn.{name}.weight", (shape.vocab, width), "matrix"))
    tensors = [*synthetic.tensors(shape), *((block + name, *rest) for name, *rest in own)]
    keys = {**shape.keys, "nextn_predict_layers": 1}
    return written(replace(shape, layers=shape.layers + 1, keys=keys), path, tensors)


def assistant(model, path):
    """Narrower than the model, with three windowed layers and a full one."""
    keys = gemma4(4, 4, 4, model.head, model.keys["attention.sliding_window"], 0, 0.0)
    kv_heads = model.keys.get("attention.head_count_kv", [model.kv_heads])
    keys["attention.head_count_kv"] = [kv_heads[0]] * 3 + [kv_heads[-1]]
    keys |= {"nextn_predict_layers": 4, "embedding_length_out": model.width}
    keys["feed_forward_length"] = 128
    del keys["final_logit_softcapping"]
    shape = replace(model, width=96, ffn=64, layers=4, experts=0, keys=keys)
    tensors = [
        *synthetic.tensors(shape),
        ("nextn.pre_projection.weight", (shape.width, 2 * model.width), "matrix"),
        ("nextn.post_projection.weight", (model.width, shape.width), "matrix"),
    ]
    return written(replace(shape, arch="gemma4-assistant"), path, tensors)


def write(family, folder):
    """A model's file, and the `drafter` to load it with."""
    shape, path = SHAPES[f"tiny-{family}"], Path(folder, f"{family}.gguf")
    if family.startswith("qwen35"):
        return with_mtp_block(shape, path), "mtp"
    return synthetic.write(shape, path), str(assistant(shape, path.with_suffix(".assistant.gguf")))


def llama_cpp_draft(program, model, drafter, text):
    """The first draft after `text`, if no near tie decided it."""
    command = [program, "-m", model, "-p", text, "-n", "1", "-t", "1", "-v", "-c", "512"]
    command += ["--spec-type", "draft-mtp", "--spec-draft-n-max", str(DRAFTS)]
    command += ["--spec-draft-p-min", "0"] + ([] if drafter == "mtp" else ["-md", drafter])
    log = subprocess.run(command, capture_output=True, check=True).stderr.decode(errors="replace")
    found = re.findall(r"draft candidate +[01], pos +\d+: +(\d+) \( *([\d.]+)\)", log)[: 2 * DRAFTS]
    assert len(found) == 2 * DRAFTS, log
    best, second = found[::2], found[1::2]
    clear = all(float(a[1]) > MARGIN * float(b[1]) for a, b in zip(best, second, strict=True))
    return [int(token) for token, _ in best] if clear else None


def texts(length):
    for seed in itertools.count():
        yield "".join(random.Random(f"{length} {seed}").choices(string.ascii_letters, k=length))


if __name__ == "__main__":
    record = {family: [] for family in FAMILIES}
    with tempfile.TemporaryDirectory() as folder:
        for family, cases in record.items():
            model, drafter = write(family, folder)
            for length in LENGTHS:
                drafts = (
                    (t, llama_cpp_draft(sys.argv[1], model, drafter, t)) for t in texts(length)
                )
                cases.append(
                    next({"text": text, "draft": draft} for text, draft in drafts if draft)
                )
    RECORD.write_text(json.dumps(record).replace('{"text"', '\n{"text"') + "\n")
