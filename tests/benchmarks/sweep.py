"""Times a model under other entries of rust/gpu/src/device/tiles.json.

    sweep.py model.gguf --device cuda --test prompt,4096,28672 \\
        '{"flash_wgmma": [{"planes": 8, "keys": 64}]}'

Each candidate replaces the lists that it names, and the table as it is runs first. `error` is how
far a candidate's log-probabilities lie from the table's, after a prompt of 1,500 tokens.
"""

import argparse
import asyncio
import json
import os

import numpy as np

import cuca
from cuca.cli.bench.measure import Test, spread


async def measure(config, tests, tiles, runs):
    """Each test's tokens a second, and the likeliest tokens' log-probabilities in two steps."""
    os.environ["CUCA_GPU_TILES"] = json.dumps(tiles)
    async with await cuca.LocalModel.load(config) as model:
        prompt = [7919 * at % model.tokenizer.vocab_size for at in range(1500)]
        reply = await model.complete(
            prompt, max_tokens=2, temperature=0, ignore_eos=True, logprobs=5
        )
        rates = {test.name: (await spread(model, test, runs))["tokens_per_s"] for test in tests}
    return rates, np.array([sorted(step.values()) for step in reply.logprobs])


def sweep(config, tests, candidates, runs=3):
    first = None
    for tiles in [{}, *candidates]:
        rates, logprobs = asyncio.run(measure(config, tests, tiles, runs))
        first = logprobs if first is None else first
        figures = ", ".join(f"{name} {rate:,.0f}" for name, rate in rates.items())
        print(f"{json.dumps(tiles)}\n  {figures}, error {np.abs(logprobs - first).max():.0e}")


def main():
    def test(text):
        kind, *sizes = text.split(",")
        return Test(kind, *map(int, sizes))

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("candidates", nargs="+", type=json.loads)
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--test", action="append", type=test, required=True, help="prompt|decode,TOKENS[,DEPTH]"
    )
    args = parser.parse_args()
    context = max(2048, *(test.length for test in args.test))
    config = cuca.LocalModelConfig(source=args.model, device=args.device, context_length=context)
    sweep(config, args.test, args.candidates)


if __name__ == "__main__":
    main()
