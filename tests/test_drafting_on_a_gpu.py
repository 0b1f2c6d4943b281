"""A GPU drafts behind checks that the host has not read, where a CPU waits for each.

Drafter and model draw with the same noise, so even seeded weights guess right about every other
time. A round that went on from a wrong position, token, hidden state or key changes the counts.
"""

import asyncio
from dataclasses import replace

import pytest

import cuca
import feature_drafters
import mtp_drafters
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES
from tiny_models import ids

LENGTH = 24
# A grammar ends each reply, since drafts near `max_tokens` are cut short for a guess or two more.
VARIANTS = [
    {"grammar": f"start: <[3-511]>{{{LENGTH}}}"},
    {"grammar": f"start: (<[3-400]> <[100-511]>){{{LENGTH // 2}}}", "typical_p": 0.99},
    {"grammar": f"start: <[3-511]>{{{LENGTH}}}", "presence_penalty": 2.0},
]


def files(kind, folder):
    """A model's file, and its `drafter`."""
    if kind in ("mtp-recurrent", "assistant"):
        return mtp_drafters.write("gemma4" if kind == "assistant" else "qwen35", folder)
    if kind == "mtp":
        shape = SHAPES["tiny-qwen35"]
        shape = replace(shape, keys={**shape.keys, "full_attention_interval": 1})
        return mtp_drafters.with_mtp_block(shape, folder / "model.gguf"), "mtp"
    model, path = feature_drafters.write_model(folder / "model.gguf")[0], folder / "drafter.gguf"
    if kind in feature_drafters.CASES:
        feature_drafters.write(feature_drafters.CASES[kind], path)
    else:
        synthetic.write(SHAPES[f"tiny-{kind}"], path, 1)
    return model, str(path)


async def replies(source, **fields):
    fields |= {"context_length": 512, "batch_tokens": 32, "max_sequences": 4, "threads": 1}
    options = {"temperature": 2.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    async with await cuca.LocalModel.load(source, **fields) as model:
        calls = (
            model.complete(ids(5, n), seed=n, **options, **it) for n, it in enumerate(VARIANTS)
        )
        return await asyncio.gather(*calls)


@pytest.mark.parametrize(
    "kind",
    ["dflash-windowed", "eagle3-normed", "mtp", "mtp-recurrent", "assistant", "llama", "qwen35"],
)
def test_rounds_on_a_gpu_draft_what_the_cpus_do(gpu_device, kind, tmp_path):
    source, drafter = files(kind, tmp_path)
    drafts = {"drafter": drafter, "draft_tokens": 3, "adaptive_drafts": False}
    plain, waiting, ahead = (
        asyncio.run(replies(source, **fields))
        for fields in ({}, drafts, {**drafts, "device": gpu_device})
    )
    assert [it.tokens for it in ahead] == [it.tokens for it in plain]
    counts = [
        [(it.usage.drafted_tokens, it.usage.accepted_tokens) for it in own]
        for own in (ahead, waiting)
    ]
    # A recurrent model on the CPU skips drafts while it has accepted tokens to compute again.
    assert counts[0] == counts[1] or kind == "mtp-recurrent"
    drafted, accepted = map(sum, zip(*counts[0], strict=True))
    assert LENGTH * 3 / 4 < accepted < drafted * 3 / 4
