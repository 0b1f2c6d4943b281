"""LongRoPE: a sequence's length alone chooses its factors, whatever was computed before."""

import asyncio

import numpy as np
import pytest

import checkpoints
import cuca
from backends import DEVICE
from checkpoints import CROSSING, PROMPT

GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 3}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    source = checkpoints.write_checkpoint(folder / "m", "phi3")
    return {"source": source, "quantize": "f16", "cache_dir": folder, "device": DEVICE}


def follows_whole_passes(model, prompt, reply):
    """Whether each token has the log-probabilities of one pass over all that is before it."""
    for index, step in enumerate(reply.logprobs):
        (row,) = model.logits([*prompt, *reply.tokens[:index]], last=1)
        row -= np.logaddexp.reduce(row)
        if any(abs(row[token] - value) > 0.02 for token, value in step.items()):
            return False
    return len(reply.logprobs) > 0


def test_prompts_on_both_sides_of_the_original_context_match_transformers(config):
    with cuca.load(**config, batch_tokens=16) as model:
        found = np.vstack([model.logits(PROMPT[:length], last=1) for length in CROSSING])
    assert checkpoints.matches(found, "phi3-crossing")


@pytest.mark.parametrize("drafter", [None, "lookup"])
def test_a_reply_that_crosses_is_right_whatever_is_cached(config, drafter):
    with cuca.load(**config, drafter=drafter) as model:
        for prompt in (PROMPT[:26], PROMPT[:40], PROMPT[:26], PROMPT[:32], PROMPT[:4] * 7):
            reply = model.complete(prompt, max_tokens=12, **GREEDY)
            assert follows_whole_passes(model, prompt, reply)


def test_short_and_long_sequences_share_a_batch(config):
    prompts = [PROMPT[:length] for length in (5, 28, 31, 33, 48)]

    async def ask():
        async with await cuca.LocalModel.load(**config) as model:
            calls = [model.complete(prompt, max_tokens=8, **GREEDY) for prompt in prompts]
            return await asyncio.gather(*calls)

    replies = asyncio.run(ask())
    with cuca.load(**config) as model:
        assert all(map(follows_whole_passes, [model] * len(prompts), prompts, replies))
