"""Each sampler against its definition, worked out here with sorts and sums."""

from collections import Counter

import numpy as np
import pytest

import cuca
from cuca import _native
from cuca._engine.sampling import default_sampling, for_engine
from cuca.verify.steps import Draw, to_json
from tiny_models import custom, ids, load

GREEDY = {"temperature": 0, "ignore_eos": True}
LOGITS = np.array([1.0, 3.0, 2.6, 2.0, 0.2, -1.0, 1.5, 2.3, -3.0, 0.7], np.float32)


@pytest.fixture(scope="module")
def model():
    with load() as model:
        yield model


def softmax(logits):
    return np.exp(logits - np.logaddexp.reduce(logits))


def first(order, logits, share):
    """Keeps tokens in `order` until they hold `share`."""
    kept = order[: np.searchsorted(np.cumsum(softmax(logits)[order]), share) + 1]
    return np.where(np.isin(np.arange(len(logits)), kept), logits, -np.inf)


def surprise(logits):
    return -np.log(np.maximum(softmax(logits), 1e-300))


def entropy(logits):
    return softmax(logits) @ surprise(logits)


def top_p(logits, share):
    return first(np.argsort(-logits), logits, share)


def typical(logits, share):
    return first(np.argsort(np.abs(surprise(logits) - entropy(logits))), logits, share)


def xtc(logits, threshold):
    return np.where(logits > logits[softmax(logits) >= threshold].min(), -np.inf, logits)


def top(logits, count):
    return np.where(logits >= np.sort(logits)[-count], logits, -np.inf)


X = LOGITS.astype(float)
XTC = {"xtc_probability": 1, "xtc_threshold": 0.12}
DISTRIBUTIONS = [
    ({"top_p": 0.7, "temperature": 2}, softmax(top_p(X / 2, 0.7))),
    ({"top_n_sigma": 0.8, "temperature": 3}, softmax(np.where(3 - 0.8 * X.std() <= X, X / 3, -99))),
    ({"typical_p": 0.4, "temperature": 2}, softmax(typical(X, 0.4) / 2)),
    ({"typical_p": 0.7, "top_k": 6, "top_p": 0.6}, softmax(top_p(typical(top(X, 6), 0.7), 0.6))),
    (XTC | {"min_p": 0.1}, softmax(xtc(np.where(3 + np.log(0.1) <= X, X, -99), 0.12))),
    (XTC | {"xtc_probability": 0.3}, 0.3 * softmax(xtc(X, 0.12)) + 0.7 * softmax(X)),
    (XTC | {"temperature": 0}, softmax(top(xtc(X, 0.12), 1))),
    (
        {"dynatemp_range": 0.9, "dynatemp_exponent": 8, "top_k": 7},
        softmax(top(X, 7) / (0.1 + 1.8 * (entropy(top(X, 7)) / np.log(7)) ** 8)),
    ),
    (
        {"samplers": ["top_p", "temperature"], "top_p": 0.7, "temperature": 2, "top_k": 1},
        softmax(top_p(X, 0.7) / 2),
    ),
]


@pytest.mark.parametrize(("fields", "wanted"), DISTRIBUTIONS)
def test_draws_have_the_distribution_that_the_fields_define(fields, wanted):
    sampling = default_sampling(cuca.Sampling(**{"top_k": 0, "top_p": 1, **fields}), {})
    filters, count = for_engine(vars(sampling))["filters"], 3000
    draws = [Draw(filters=filters, key=(2654435761 * n % 2**32, n)) for n in range(count)]
    drawn = _native.sample_on_host(LOGITS.tobytes() * count, len(LOGITS), to_json(draws))
    found = np.bincount([token for token, _ in drawn], minlength=len(LOGITS))
    possible = wanted > 1e-9
    assert not found[~possible].any()
    deviations = (found - count * wanted)[possible] ** 2 / (count * wanted[possible])
    assert deviations.sum() < 27.9  # p=0.001, for nine degrees of freedom


def dry_penalties(text, breakers, allowed, last_n):
    """By trying each earlier place. A token is a byte."""
    text = text[-last_n:]
    free = len(text) - max((text.rfind(b) + len(b) for b in breakers if b in text), default=0)
    longest = Counter()
    for place in range(1, len(text)):
        lengths = range(1, min(place, free) + 1)
        length = max((n for n in lengths if text[place - n : place] == text[-n:]), default=0)
        if length >= allowed and bytes([text[place]]) not in breakers:
            longest[text[place]] = max(longest[text[place]], length)
    return {token: 0.8 * 1.5 ** (length - allowed) for token, length in longest.items()}


@pytest.mark.parametrize(
    ("breakers", "allowed", "last_n"), [([], 2, 999), (["c"], 1, 999), (["ab", "cca"], 1, 14)]
)
def test_dry_penalises_what_would_extend_a_repeat(tmp_path, breakers, allowed, last_n):
    def flatten(tensors):  # so that the penalties decide
        tensors["output_norm.weight"] *= 0.05

    options = {"dry_multiplier": 0.8, "dry_base": 1.5, "dry_allowed_length": allowed}
    options |= {"dry_penalty_last_n": last_n, "dry_sequence_breakers": breakers}
    prompt, bias = list(b"abcabcab"), dict.fromkeys(b"abc", 100.0)
    with cuca.load(custom(tmp_path / "bytes.gguf", {}, change=flatten), threads=1) as model:
        tokens = model.complete(prompt, max_tokens=50, logit_bias=bias, **options, **GREEDY).tokens
        assert tokens != model.complete(prompt, max_tokens=50, logit_bias=bias, **GREEDY).tokens
        rows = model.logits(prompt + tokens[:-1], last=50)
    for index, row in enumerate(rows):
        row[list(bias)] += 100
        text = bytes(prompt + tokens[:index])
        for token, loss in dry_penalties(
            text, [b.encode() for b in breakers], allowed, last_n
        ).items():
            row[token] -= loss
        assert row[tokens[index]] > row.max() - 1e-4


@pytest.mark.parametrize("reach", [0, 5, 40])
def test_penalties_see_only_their_window(model, reach):
    prompt, options = ids(20), {"repetition_penalty": 0.3, "frequency_penalty": 2.5}
    tokens = model.complete(prompt, max_tokens=40, repeat_last_n=reach, **options, **GREEDY).tokens
    for index, row in enumerate(model.logits(prompt + tokens[:-1], last=40)):
        seen = list(set((prompt + tokens[:index])[::-1][:reach]))
        row[seen] = np.where(row[seen] > 0, row[seen] / 0.3, row[seen] * 0.3)
        for token, count in Counter(tokens[:index][::-1][:reach]).items():
            row[token] -= 2.5 * count
        assert row.argmax() == tokens[index]


def test_a_seed_repeats_with_every_sampler_and_a_drafter(model):
    options = {"dry_multiplier": 0.8, "xtc_probability": 0.5, "xtc_threshold": 0.02, "top_k": 8}
    options |= {"typical_p": 0.9, "top_n_sigma": 2, "dynatemp_range": 0.5, "ignore_eos": True}
    prompt, options = ids(6) * 5, {**options, "max_tokens": 40}
    tokens = model.complete(prompt, seed=3, **options).tokens
    assert tokens != model.complete(prompt, seed=4, **options).tokens
    with load(drafter="lookup") as drafting:
        assert drafting.complete(prompt, seed=3, **options).tokens == tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"typical_p": 1.5},
        {"xtc_probability": -0.1},
        {"repeat_last_n": -2},
        {"dry_base": 0.5, "dry_multiplier": 1},
        {"dry_allowed_length": 10**6},
        {"dry_sequence_breakers": "\n"},
        {"dry_sequence_breakers": ["a"] * 200},
        {"dry_sequence_breakers": ["a" * 100]},
        {"samplers": ["top_k", "top_k"]},
        {"samplers": ["mirostat"]},
        {"samplers": ["top_k", "dry"], "dry_multiplier": 1},
    ],
)
def test_a_bad_setting_is_named(model, fields):
    with pytest.raises(cuca.ConfigError, match=next(iter(fields))):
        model.complete([5], max_tokens=1, **fields)
