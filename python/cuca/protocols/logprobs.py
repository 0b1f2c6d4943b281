"""Log-probabilities in OpenAI's two shapes. They cover the text that the caller sees."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from functools import partial

from cuca import Reply, TextToken, Tokenizer
from cuca._engine.scoring import Scored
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


def _row(tokenizer: Tokenizer, top: int, token: TextToken) -> dict[str, float] | None:
    if not token.logprobs:
        return None
    row: dict[str, float] = {}
    for data, logprob in _likeliest(tokenizer, top, token):
        row.setdefault(_text(data), logprob)  # two tokens may be spelled alike
    return {**row, _text(token.bytes): _logprob(token)}


def columns(tokenizer: Tokenizer, top: int, tokens: Sequence[TextToken]) -> Json:
    """For completions. An offset counts the characters of the choice's text."""
    return {
        "tokens": [_text(token.bytes) for token in tokens],
        "token_logprobs": [_logprob(token) if token.logprobs else None for token in tokens],
        "top_logprobs": Lazy(partial(_row, tokenizer, top), tokens),
        "text_offset": [token.offset for token in tokens],
    }


def echoed(tokenizer: Tokenizer, text: str, ids: list[int], scored: Scored) -> list[TextToken]:
    """A prompt's tokens within its `text`. The first has no log-probabilities."""
    data, tokens = text.encode() + b"\0", []  # the end, for counting characters
    at = offset = 0  # in bytes, and in characters
    for index, id in enumerate(ids):
        own = tokenizer.token_bytes(id) if id < len(tokenizer) else b""
        if not data.startswith(own, at):  # the tokenizer has added a BOS, or a space
            added = index == 0 and id == tokenizer.bos_id
            own = b"" if added else own.removeprefix(b" ")
        row: dict[int, float] = {}
        if index > 0 and scored.alternatives:
            row = dict(scored.alternatives[index - 1])
        elif index > 0:
            row = {id: float(scored.scores[index - 1])}
        tokens.append(TextToken(index, min(offset, len(text)), own, id, row))
        if own:
            # A character counts once its last byte has come.
            offset += sum(byte & 0xC0 != 0x80 for byte in data[at + 1 : at + len(own) + 1])
            at += len(own)
    return tokens


def unseen_end(reply: Reply) -> list[TextToken]:
    """The reply's tokens after the last that is seen in its text, such as the end token."""
    rows, first = reply.logprobs or [], reply.text_tokens[-1].index + 1 if reply.text_tokens else 0
    end = len(reply.text)
    return [TextToken(i, end, b"", reply.tokens[i], rows[i]) for i in range(first, len(rows))]
