"""Times a model through the public interface, on fresh random prompts so that no cache helps."""

from __future__ import annotations

import asyncio
import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

import cuca


@dataclass(frozen=True)
class Test:
    kind: str  # prompt or decode
    tokens: int  # that each sequence is timed for
    depth: int = 0  # tokens that each has in its context by then
    sequences: int = 1

    @property
    def name(self) -> str:
        """As llama-bench has it: pp512, tg128@8192, and x4 for four sequences."""
        name = f"{'pp' if self.kind == 'prompt' else 'tg'}{self.tokens}"
        return name + f"@{self.depth}" * (self.depth > 0) + f"x{self.sequences}" * self.parallel

    @property
    def parallel(self) -> bool:
        return self.sequences > 1

    @property
    def length(self) -> int:
        """The context that it needs, with a token to start from and one to end on."""
        return self.depth + self.tokens + 2


def random_tokens(model: cuca.LocalModel, count: int) -> list[int]:
    return random.choices(range(model.tokenizer.vocab_size), k=count)


async def rate(model: cuca.LocalModel, test: Test) -> float:
    """Tokens a second in one run, over all sequences."""

    async def complete(prompts: list[list[int]], count: int) -> list[cuca.Reply]:
        requests = (model.complete(p, max_tokens=count, ignore_eos=True) for p in prompts)
        return await asyncio.gather(*requests)

    contexts = [random_tokens(model, test.depth) for _ in range(test.sequences)]
    if test.depth and (test.kind == "prompt" or test.parallel):
        await complete(contexts, 1)  # The prefix cache now holds them.
    if test.kind == "prompt":
        prompts = [context + random_tokens(model, test.tokens) for context in contexts]
        start = time.perf_counter()
        replies = await complete(prompts, 1)
        seconds = time.perf_counter() - start
        return sum(r.usage.prompt_tokens - r.usage.cached_tokens for r in replies) / seconds
    # A reply's first token comes from its prompt: the clock runs from the earliest of those.
    replies = await complete([c or random_tokens(model, 1) for c in contexts], test.tokens + 1)
    starts = [reply.timings.queue_s + reply.timings.prompt_s for reply in replies]
    end = max(at + reply.timings.decode_s for at, reply in zip(starts, replies, strict=True))
    return sum(reply.usage.completion_tokens - 1 for reply in replies) / (end - min(starts))


async def spread(model: cuca.LocalModel, test: Test, runs: int) -> dict[str, Any]:
    await rate(model, test)
    samples = [await rate(model, test) for _ in range(runs)]
    return {
        "name": test.name,
        **vars(test),
        "tokens_per_s": statistics.median(samples),
        "stdev": statistics.stdev(samples) if runs > 1 else None,
        "samples": samples,
    }
