#!/usr/bin/env python3
"""Compare cuca's logits with llama.cpp's on the tiny synthetic models.

    parity.py                       # every case, on the CPU
    parity.py --device cuda gemma   # the cases whose name holds "gemma"
    parity.py --device cuda --long  # also 4,000 tokens against our CPU, and 32 sequences at once
    parity.py --device cuda:0,cuda:1 --config '{"split_mode": "row"}'

reference.npz holds llama.cpp's logits (revision 0c1e570, CPU, f32 K/V) for the same weights
stored as F32, so it carries no activation rounding. Its keys are "<shape>:<type>:<seed>".
The error of a row is |ours - reference| / |reference|. Dense F32 and F16 cases count their worst
row. The others count their median row, since 8-bit activations or a flipped routing choice can
throw a single row off. llama.cpp's own usual path lands at 2e-4 to 2e-3 and 1e-2 to 5e-2.

That judges the kernels that read prompts. The second figure judges those that decode: how far the
log-probabilities of a greedy run lie from those of the same tokens read as one prompt.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import synthetic

LENGTH = 300
ROWS = [0, 1, 2, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 200, 255, 256, 257, 299]
TOLERANCE = {"F32": 0.006, "F16": 0.008, "BF16": 0.03}
QUANTIZED_TOLERANCE = 0.08


def parse(case: str) -> tuple[synthetic.Shape, int]:
    name, kind, seed = case.split(":")
    return replace(synthetic.SHAPES[name], type=kind), int(seed)


def prompt(seed: int) -> list[int]:
    return [1, *(3 + np.random.PCG64(seed).random_raw(LENGTH - 1) % 509).tolist()]


def error(shape: synthetic.Shape, ours: np.ndarray, reference: np.ndarray) -> float:
    reference = reference.astype(np.float32)
    rows = np.linalg.norm(ours[ROWS] - reference, axis=1) / np.linalg.norm(reference, axis=1)
    strict = shape.type in ("F32", "F16") and not shape.experts
    return float(rows.max() if strict else np.median(rows))


async def drift(model: Any, tokens: list[int], steps: int = 24) -> float:
    """The median gap between decoding and reading a prompt, in spreads of the logits."""
    reply = await model.complete(
        tokens, max_tokens=steps, temperature=0, ignore_eos=True, logprobs=5
    )
    assert len(reply.tokens) == len(reply.logprobs) == steps, "the reply has the wrong length"
    rows = await model.logits(tokens + list(reply.tokens[:-1]), last=steps)
    rows = rows - np.logaddexp.reduce(rows.astype(np.float64), axis=1, keepdims=True)
    return float(
        np.median(
            [
                abs(row[token] - value) / row.std()
                for row, step in zip(rows, reply.logprobs, strict=False)
                for token, value in step.items()
            ]
        )
    )


async def run(path: Path, tokens: list[int], **fields: Any) -> tuple[np.ndarray, float]:
    import cuca

    config = cuca.LocalModelConfig(source=path, context_length=4096, **fields)
    async with await cuca.LocalModel.load(config) as model:
        return await model.logits(tokens), await drift(model, tokens[:250])


async def run_long(path: Path, **fields: Any) -> float:
    """The worst of: a long prompt against the CPU, decoding after it, and decoding in a batch."""
    import cuca

    tokens, rows = [token for seed in range(14) for token in prompt(seed)][:4000], []
    for options in ({}, fields):
        config = cuca.LocalModelConfig(source=path, context_length=4096, **options)
        async with await cuca.LocalModel.load(config) as model:
            rows.append(await model.logits(tokens, last=32))
            if options:
                drifts = [
                    await drift(model, tokens),
                    *await asyncio.gather(
                        *(drift(model, prompt(100 + i)[: 5 + 7 * i]) for i in range(32))
                    ),
                ]
    gaps = np.linalg.norm(rows[1] - rows[0], axis=1) / np.linalg.norm(rows[0], axis=1)
    return float(np.max([np.median(gaps), *drifts]))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--long", action="store_true")
    parser.add_argument("--config", type=json.loads, default={}, help="more config fields, as JSON")
    parser.add_argument("--reference", type=Path, default=Path(__file__).with_name("reference.npz"))
    args = parser.parse_args()
    device = args.device.split(",") if "," in args.device else args.device
    references = np.load(args.reference)
    cases = [c for c in references if not args.only or any(word in c for word in args.only)]
    passed = 0
    with tempfile.TemporaryDirectory() as folder:
        for number, case in enumerate(cases):
            shape, seed = parse(case)
            path = synthetic.write(shape, Path(folder, f"{number}.gguf"), seed)
            try:
                ours, steps = asyncio.run(run(path, prompt(seed), device=device, **args.config))
                if args.long:
                    further = asyncio.run(run_long(path, device=device, **args.config))
                    steps = float(np.max([steps, further]))
                found = error(shape, ours, references[case])
            except Exception as failure:
                print(f"FAIL {case}: {failure!r}")
                continue
            finally:
                path.unlink()
            tolerance = TOLERANCE.get(shape.type, QUANTIZED_TOLERANCE)
            holds = found <= tolerance and steps <= 1.5 * tolerance
            passed += holds
            print(f"{'ok  ' if holds else 'FAIL'} {case}: {found:.1e}, decoding {steps:.1e}")
    print(f"{passed} of {len(cases)} cases match on {args.device}")
    return 0 if cases and passed == len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
