"""OpenAI's /v1/embeddings, and /v1/rerank as Cohere and Jina have it."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from pydantic import Field

from cuca.protocols.common import Body, Json, Request, Served, new_id
from cuca.protocols.completions import OPENAI_HINTS
from cuca.protocols.errors import ApiError

MAX_INPUTS = 2048


def _usage(served: Served, texts: Iterable[str]) -> Json:
    count = sum(len(served.model.tokenizer.encode(text)) for text in texts)
    served.totals["prompt_tokens"] += count
    return {"prompt_tokens": count, "total_tokens": count}


class Embeddings(Request):
    hints = OPENAI_HINTS

    input: str | list[str] | list[int] | list[list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)

    async def answer(self, served: Served) -> Json:
        single = isinstance(self.input, str) or any(isinstance(x, int) for x in self.input[:1])
        inputs: Any = [self.input] if single else self.input
        if not 0 < len(inputs) <= MAX_INPUTS or not all(inputs):
            raise ApiError(f"`input` must be 1 to {MAX_INPUTS} texts, none empty", param="input")
        texts = [x if isinstance(x, str) else served.model.tokenizer.decode(x) for x in inputs]
        vectors = await served.model.embed(texts, adapter=served.defaults.get("adapter"))
        if self.dimensions is not None and self.dimensions != vectors.shape[1]:
            if self.dimensions > vectors.shape[1]:
                raise ApiError(f"the model has {vectors.shape[1]} dimensions", param="dimensions")
            vectors = vectors[:, : self.dimensions]
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(vectors)
        ]
        return {
            "object": "list",
            "data": data,
            "model": served.name,
            "usage": _usage(served, texts),
        }

    def _encoded(self, vector: Any) -> Any:
        if self.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()


class Document(Body):
    text: str


class Rerank(Request):
    hints = OPENAI_HINTS

    query: str
    documents: list[str | Document] = Field(min_length=1, max_length=MAX_INPUTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False

    async def answer(self, served: Served) -> Json:
        texts = [given if isinstance(given, str) else given.text for given in self.documents]
        scores = await served.model.rerank(
            self.query, texts, adapter=served.defaults.get("adapter")
        )
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index in np.argsort(-scores, kind="stable")[: self.top_n].tolist()
        ]
        usage = _usage(served, (self.query + text for text in texts))
        return {"id": new_id("rerank-"), "model": served.name, "results": results, "usage": usage}
