"""The rate of `score` beside prefill's, and what each sampler and `logprobs` costs in decoding.

    python tests/benchmarks/sampling_rate.py MODEL [--device cuda]

Each figure is the median of some rounds, on fresh random prompts, after one round to warm up.
"""

import argparse
import asyncio
import random
import statistics
import time

from cuca import LocalModel

_ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "sold": {"type": "boolean"}},
    "required": ["name", "sold"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": _ITEM, "minItems": 100}  # too long for a reply to end
VARIANTS = {
    "the defaults": {},
    "logprobs=5": {"logprobs": 5},
    "top_k=0, top_p=0.9": {"top_k": 0, "top_p": 0.9},
    "top_k=1000": {"top_k": 1000},
    "typical_p=0.9": {"typical_p": 0.9},
    "top_n_sigma=1": {"top_n_sigma": 1},
    "XTC": {"xtc_probability": 1},
    "DRY": {"dry_multiplier": 0.8},
    "a JSON schema": {"schema": SCHEMA, "ignore_eos": False},
}


async def measure(args):
    fields = {"device": args.device, "threads": args.threads}
    context = max(args.prompt_tokens + 1, 2 * args.tokens + 8)
    async with await LocalModel.load(args.source, context_length=context, **fields) as model:

        async def seconds(call, count, length):
            times = []
            for _ in range(args.rounds + 1):
                prompts = [random.choices(range(3, 300), k=length) for _ in range(count)]
                began = time.perf_counter()
                await asyncio.gather(*map(call, prompts))
                times.append(time.perf_counter() - began)
            return statistics.median(times[1:])

        length = args.prompt_tokens
        read = await seconds(lambda ids: model.complete(ids, max_tokens=1), 1, length)
        scored = await seconds(model.score, 1, length)
        print(f"{length} tokens: prefill {length / read:,.0f}/s, score {length / scored:,.0f}/s")
        print(f"score / prefill: {read / scored:.2f}")

        for count in args.sequences:
            rates = []
            for name, options in VARIANTS.items():
                options = {"max_tokens": args.tokens, "ignore_eos": True, **options}
                taken = await seconds(lambda ids, o=options: model.complete(ids, **o), count, 4)
                rates.append(count * args.tokens / taken)
                print(f"x{count} {name}: {rates[-1]:,.0f} tokens/s, {rates[-1] / rates[0]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sequences", type=int, nargs="*", default=[1, 32])
    defaults = {"prompt-tokens": 4096, "tokens": 128, "rounds": 3, "threads": None}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    asyncio.run(measure(parser.parse_args()))
