"""Log-probabilities in OpenAI's two shapes. They cover the text that the caller sees."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from functools import partial

from cuca import TextToken, Tokenizer
from cuca.protocols.wire import Json, Lazy

_LEAST = -9999.0  # the API's stand-in for minus infinity


def _text(data: bytes) -> str:
    """A token may hold part of a character."""
    return data.decode(errors="backslashreplace")


def _likeliest(tokenizer: Tokenizer, top: int, token: TextToken) -> list[tuple[bytes, float]]:
    row = token.logprobs
    return [
        (
            token.bytes if other == token.id else tokenizer.token_bytes(other),
            max(row[other], _LEAST),
        )
        for other in heapq.nlargest(top, row, key=row.__getitem__)
    ]


def _logprob(token: TextToken) -> float:
    return max(token.logprobs[token.id], _LEAST)


def _pair(data: bytes, logprob: float) -> Json:
    return {"token": _text(data), "logprob": logprob, "bytes": list(data)}


def _entry(tokenizer: Tokenizer, top: int, token: TextToken) -> Json:
    others = [_pair(*other) for other in _likeliest(tokenizer, top, token)]
    return {**_pair(token.bytes, _logprob(token)), "top_logprobs": others}


def entries(tokenizer: Tokenizer, top: int, tokens: Sequence[TextToken]) -> Lazy:
    """For chat completions and responses."""
    return Lazy(partial(_entry, tokenizer, top), tokens)


def _row(tokenizer: Tokenizer, top: int, token: TextToken) -> dict[str, float]:
    row: dict[str, float] = {}
    for data, logprob in _likeliest(tokenizer, top, token):
        row.setdefault(_text(data), logprob)  # two tokens may be spelled alike
    return {**row, _text(token.bytes): _logprob(token)}


def columns(tokenizer: Tokenizer, top: int, tokens: Sequence[TextToken]) -> Json:
    """For completions. An offset counts the characters of the choice's text."""
    return {
        "tokens": [_text(token.bytes) for token in tokens],
        "token_logprobs": [_logprob(token) for token in tokens],
        "top_logprobs": Lazy(partial(_row, tokenizer, top), tokens),
        "text_offset": [token.offset for token in tokens],
    }
