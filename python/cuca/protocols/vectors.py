"""OpenAI's /v1/embeddings, and /v1/rerank and /v2/rerank as Cohere and Jina have it."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from cuca import _limits as limits
from cuca.chat.interrupt import checkpoint
from cuca.protocols.bodies import Body, Items, Request
from cuca.protocols.errors import ApiError
from cuca.protocols.served import Served
from cuca.protocols.wire import Json, Lazy, new_id

# Other servers' options that would put an instruction before the text.
_PROMPTS = dict.fromkeys(("input_type", "task", "instruction"), ("",))


async def usage_of(served: Served, texts: Iterable[str]) -> Json:
    def count(texts: list[str]) -> int:
        total = 0
        for text in texts:
            checkpoint()
            total += min(len(served.model.tokenizer.encode(text)), served.model.context_length)
        return total

    tokens = await served.exchange.offload(partial(count, list(texts)))
    served.totals["prompt_tokens"] += tokens
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def job_settings(served: Served) -> Json:
    return {"adapter": served.defaults.get("adapter"), "client": served.client()}


def shortened(vectors: Any, dimensions: int | None) -> Any:
    """The first columns of `vectors`, with each row of length 1 again."""
    if dimensions is None or dimensions == vectors.shape[1]:
        return vectors
    if dimensions > vectors.shape[1]:
        raise ApiError(f"the model has {vectors.shape[1]} dimensions", param="dimensions")
    vectors = vectors[:, :dimensions]
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


class Embeddings(Request):
    only: ClassVar = {**Request.only, **_PROMPTS, "normalize": (True,), "embd_normalize": (2,)}

    input: str | Items[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None
    truncate: bool = False

    @property
    def _texts(self) -> list[str]:
        texts = [self.input] if isinstance(self.input, str) else self.input
        if texts and isinstance(texts[0], (int, list)):
            raise ApiError(
                "`input` must be text: token ids are usually made with another model's tokenizer. "
                "With LangChain's OpenAIEmbeddings, set `check_embedding_ctx_length=False`",
                param="input",
            )
        limits.INPUTS.check("`input`", len(texts))
        if not texts or not all(text and isinstance(text, str) for text in texts):
            raise ApiError("`input` must be a text or a list of texts, none empty", param="input")
        return texts

    async def answer(self, served: Served) -> Json:
        texts = self._texts
        vectors = await served.model.embed(
            texts,
            prompt_name=self.prompt_name or None,
            truncate=self.truncate,
            **job_settings(served),
        )
        vectors = shortened(vectors, self.dimensions)
        data = Lazy(partial(self._entry, vectors), range(len(vectors)))
        usage = await usage_of(served, texts)
        return {"object": "list", "data": data, "model": served.name, "usage": usage}

    def _entry(self, vectors: Any, index: int) -> Json:
        if self.encoding_format == "float":
            embedding = vectors[index].tolist()
        else:
            embedding = base64.b64encode(vectors[index].astype("<f4").tobytes()).decode()
        return {"object": "embedding", "index": index, "embedding": embedding}


class Document(Body):
    path = "documents."
    only: ClassVar = {"image": ()}
    text: str


class Rerank(Request):
    only: ClassVar = {**Request.only, **_PROMPTS, "prompt_name": ("",)}
    aliases: ClassVar = {"top_k": "top_n"}
    lengths: ClassVar = {"documents": limits.INPUTS}

    query: str
    documents: Items[str | Document] = Field(min_length=1)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: bool = False

    async def answer(self, served: Served) -> Json:
        texts = [given if isinstance(given, str) else given.text for given in self.documents]
        characters = len(self.query) * len(texts) + sum(map(len, texts))
        limits.TEXT.check("`documents`, each with the `query`,", characters)
        scores = await served.model.rerank(
            self.query, texts, truncate=self.truncate, **job_settings(served)
        )
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index in np.argsort(-scores, kind="stable")[: self.top_n].tolist()
        ]
        usage = await usage_of(served, (self.query + text for text in texts))
        return {"id": new_id("rerank-"), "model": served.name, "results": results, "usage": usage}
