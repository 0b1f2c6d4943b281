"""From the texts of `embed` and `rerank` to the tokens that the model reads."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cuca import _checks as check
from cuca.chat.interrupt import checkpoint
from cuca.errors import ConfigError, ContextLengthError
from cuca.graph.builder import architecture_of
from cuca.graph.dialects import keys_of
from cuca.tokenizer import Tokenizer


class Framed(NamedTuple):
    length: int  # in tokens, with any that were cut
    tokens: array[int]  # no more than the context holds, if the text can be cut to that
    second: int | None = None  # where the tokens of the second type start


def _ids(ids: list[int] | bytes) -> array[int]:
    """Packed, since a Python object for each token would take longer than a GPU's work on it."""
    return array("I", ids)


class Framing:
    """Puts a model's prompts and special tokens round texts, and cuts them to its context."""

    def __init__(self, tokenizer: Tokenizer, metadata: Mapping[str, Any], context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._start = _ids(tokenizer.with_bos([]))
        end = tokenizer.eos_id
        self._end = _ids([end] if tokenizer.add_eos and end is not None else [])
        self._template = metadata.get("tokenizer.chat_template.rerank")
        architecture = architecture_of(metadata)
        keys = keys_of(metadata, architecture)
        self.prompts = {
            key.removeprefix("prompts."): str(text)
            for key, text in keys.items()
            if key.startswith("prompts.")
        }
        self._default_prompt, self._lowercase = keys.get("default_prompt"), keys.get("lowercase")
        # RoBERTa parts a pair with two end tokens, and gives both texts one type.
        is_roberta = architecture == "bert" and metadata["tokenizer.ggml.model"] != "bert"
        self._doubled = is_roberta and bool(metadata.get("tokenizer.ggml.add_sep_token", True))

    def prompt(self, name: object) -> str:
        """The text of the named prompt, or of the model's default one."""
        if name is None:
            return self.prompts.get(str(self._default_prompt), "")
        if check.text("prompt_name", name) not in self.prompts:
            known = ", ".join(self.prompts) or "none, so put any prefix into the texts"
            raise ConfigError(f"the model has no prompt {name!r:.80}; its files name {known}")
        return self.prompts[str(name)]

    def singles(self, prompt: str, texts: Sequence[str]) -> list[Framed]:
        added = len(self._start) + len(self._end)
        encoded = self._encode([prompt + text for text in texts], max(self._context - added, 0))
        return [Framed(count + added, self._start + ids + self._end) for count, ids in encoded]

    def pairs(self, query: str, documents: Sequence[str]) -> list[Framed]:
        """Where both do not fit, the longer is cut first, as transformers does."""
        if isinstance(self._template, str):
            return [self._filled(self._template, query, document) for document in documents]
        middle = self._end * (1 + self._doubled)
        added = len(self._start) + len(middle) + len(self._end)
        room = max(self._context - added, 0)
        (asked, question), *encoded = self._encode([query, *documents], room)
        framed = []
        for count, ids in encoded:
            kept = max(room - count, (room + (asked > count)) // 2)
            first = self._start + question[:kept] + middle
            tokens = first + ids[: room - min(kept, asked)] + self._end
            framed.append(
                Framed(asked + count + added, tokens, None if self._doubled else len(first))
            )
        return framed

    def verify(self, framed: Sequence[Framed], first: int, truncate: bool) -> None:
        """Raises for a text that cannot be run. `first` is the index of the first."""
        for index, (length, tokens, _) in enumerate(framed, first):
            if not tokens:
                raise ConfigError(f"text {index} is empty, and this model adds no token of its own")
            if (len(tokens) if truncate else length) > self._context:
                raise ContextLengthError(length, self._context, index)

    def _encode(self, texts: list[str], keep: int) -> list[tuple[int, array[int]]]:
        # As bytes, since a `str` would keep the UTF-8 that it was asked for.
        data = [(text.lower() if self._lowercase else text).encode() for text in texts]
        checkpoint()
        encoded = self._tokenizer.native.encode_many(data, keep, checkpoint)
        return [(count, _ids(ids)) for count, ids in encoded]

    def _filled(self, template: str, query: str, document: str) -> Framed:
        """Only the document is cut."""
        pieces = re.split(r"(\{query\}|\{document\})", template)

        def encode(characters: int) -> array[int]:
            checkpoint()
            given = {"{query}": query, "{document}": document[:characters]}
            parts = [(given.get(piece, piece), piece not in given) for piece in pieces]
            return _ids(self._tokenizer.with_bos(self._tokenizer.encode_parts(parts)))

        whole = encode(len(document))
        if len(whole) <= self._context:
            return Framed(len(whole), whole)
        most = 1
        while len(encode(most)) <= self._context:
            most *= 2
        fitting = bisect_left(range(1, most), True, key=lambda n: len(encode(n)) > self._context)
        return Framed(len(whole), encode(fitting))
