"""Tiny model files with seeded weights, and ways to steer what they say."""

import functools
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import chat_families
import cuca
from cuca.verify import synthetic
from cuca.verify.shapes import SHAPES
from gguf_files import write_gguf

# One of each kind of state: full pages, windowed pages, recurrent slots.
KINDS = ["llama", "gemma3", "qwen35"]
_FOLDER = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


def tiny(family="llama", seed=0):
    return _written(family, seed)  # once, however it is called: a model may have the file open


@functools.cache
def _written(family, seed):
    shape = replace(SHAPES[f"tiny-{family}"], type="Q8_0")
    return synthetic.write(shape, Path(_FOLDER.name, f"{family}-{seed}.gguf"), seed)


def custom(path, keys, family="qwen3", change=lambda tensors: None):
    """A model whose tokens are the 256 bytes and the chat markers. `change` edits its tensors."""
    words = chat_families.vocabulary_keys()
    shape = replace(SHAPES[f"tiny-{family}"], layers=2, vocab=len(words["tokenizer.ggml.tokens"]))
    tensors = {
        name: synthetic.fill(name, size, role, kind, 0).view("float32").reshape(size).copy()
        for name, size, role, kind in synthetic.typed_tensors(shape)
    }
    change(tensors)
    return write_gguf(path, {**synthetic.metadata(shape), **words, **keys}, tensors, shape.arch)


def load(family="llama", **fields):
    return cuca.load(tiny(family), **{"threads": 1, **fields})


def ids(count, seed=0):
    return random.Random(seed).choices(range(3, 512), k=count)


def script(tokens):
    """The options that make a model write exactly `tokens`."""
    return {"grammar": "start: " + " ".join(f"<[{token}]>" for token in tokens)}


def accepted(model, tokens, draft):
    """How much of `draft` is guessed after `tokens`, the last of which the model has just said."""
    before = model.stats()
    reply = [tokens[-1], *draft, 3]
    said = model.complete(tokens[:-1], temperature=0, max_tokens=len(reply), **script(reply))
    assert said.tokens == reply
    return model.stats().accepted - before.accepted


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.002)
