"""What drafters gain with trained weights, on prose, code and copying.

    python tests/benchmarks/drafting_gain.py [MODEL] [--drafters lookup SMALLER] [--device cuda]

All are loaded side by side, and take each request in turn. A figure is the median of the rounds'
ratios to the rate with no drafter. Decoding is greedy unless `--temperature` is given.
"""

import argparse
import statistics
from contextlib import ExitStack

import cuca

PASSAGE = (
    "The harbour office opens at six, when the first boats come in. Each skipper hands over a "
    "sheet with the weight of the catch, the grounds where it was taken and the hours at sea. A "
    "clerk enters these in a ledger, and pins a copy to the board by the door, so that buyers can "
    "see what will be on sale before the bell rings. In winter the office also keeps a list of "
    "boats that are overdue, and telephones the coastguard about any that are two hours late."
)
TASKS = {
    "prose": "Write a story about a lighthouse keeper who finds a map.",
    "code": "Write a Python class for a binary search tree, with insert, search and delete.",
    "copying": f"Repeat this text word for word, and add nothing:\n\n{PASSAGE}",
}


def measure(args):
    fields = {"device": args.device, "threads": args.threads, "context_length": 1024}
    fields |= {"max_sequences": 1, "batch_tokens": 256}
    options = {"max_tokens": args.tokens, "temperature": args.temperature}
    with ExitStack() as stack:
        models = {
            drafter: stack.enter_context(cuca.load(args.source, drafter=drafter, **fields))
            for drafter in (None, *args.drafters)
        }
        for task, text in TASKS.items():
            replies = {drafter: [] for drafter in models}
            for seed in range(args.rounds):
                for drafter, model in models.items():
                    replies[drafter].append(model.chat(text, seed=seed, **options))
            rates = {
                drafter: [(len(it.tokens) - 1) / it.timings.decode_s for it in own]
                for drafter, own in replies.items()
            }
            print(f"{task}: {statistics.median(rates[None]):,.1f} tokens/s with no drafter")
            for drafter in args.drafters:
                ratios = [a / b for a, b in zip(rates[drafter], rates[None], strict=True)]
                tokens, drafted, accepted = (
                    sum(getattr(reply.usage, f"{name}_tokens") for reply in replies[drafter])
                    for name in ("completion", "drafted", "accepted")
                )
                print(
                    f"  {drafter}: {statistics.median(ratios):.2f}x "
                    f"({min(ratios):.2f} to {max(ratios):.2f}); "
                    f"{tokens} tokens, {drafted} drafted, {accepted} accepted",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    small = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("--drafters", nargs="+", default=["lookup", small])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--temperature", type=float, default=0)
    for flag, default in {"tokens": 192, "rounds": 3, "threads": None}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    measure(parser.parse_args())
