#!/usr/bin/env python3
"""Compare cuca with transformers on a real model, SmolLM2-135M-Instruct.

    real_model.py                                  # download, convert to f16, run on the CPU
    real_model.py --device cuda --source q8.gguf --quantized

smollm2.json records greedy f32 replies, each cut before its first near tie. In f16 every reply must
match. Quantized, nine in ten of the recorded tokens must be the model's first choice.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import sys
from pathlib import Path

import cuca


async def check(args: argparse.Namespace) -> bool:
    cases = json.loads(args.record.read_text())
    config = cuca.LocalModelConfig(
        source=args.source, device=args.device, quantize=None if args.quantized else "f16"
    )
    prompts = replies = agreed = total = 0
    async with await cuca.LocalModel.load(config) as model:
        for case in cases:
            prompt, expected = case["prompt_ids"], case["reply_ids"]
            prompts += list(model.chat_tokens(case["messages"])) == prompt
            reply = await model.chat(case["messages"], max_tokens=len(expected), temperature=0)
            replies += reply.text == case["reply"]
            choices = (await model.logits(prompt + expected[:-1]))[len(prompt) - 1 :].argmax(axis=1)
            agreed += int((choices == expected).sum())
            total += len(expected)
            print(repr(reply.text))
    print(
        f"{args.device}: {prompts} prompts and {replies} replies of {len(cases)} match; "
        f"{agreed} of {total} tokens agree"
    )
    return (
        prompts == len(cases)
        and agreed >= 0.9 * total
        and (replies > 0 if args.quantized else replies == len(cases))
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--source", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantized", action="store_true")
    parser.add_argument("--record", type=Path, default=Path(__file__).with_name("smollm2.json"))
    return 0 if asyncio.run(check(parser.parse_args())) else 1


if __name__ == "__main__":
    sys.exit(main())
