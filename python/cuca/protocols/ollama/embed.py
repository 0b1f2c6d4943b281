"""Ollama's /api/embed, and the older /api/embeddings."""

from __future__ import annotations

import numpy as np
from pydantic import Field

from cuca import _limits as limits
from cuca.protocols.bodies import Items
from cuca.protocols.ollama.base import OllamaRequest
from cuca.protocols.served import Served
from cuca.protocols.vectors import job_settings, shortened, usage_of
from cuca.protocols.wire import Json, Lazy


class _Embedding(OllamaRequest):
    def read(self, served: Served) -> None:
        super().read(served)
        for name in self.options.model_fields_set - {"num_ctx"}:
            served.exchange.ignore(f"options.{name}")


class Embed(_Embedding):
    """With no input it only loads the model."""

    lengths = {"input": limits.INPUTS}  # noqa: RUF012

    input: str | Items[str] = ""
    truncate: bool = True  # the API's own default
    dimensions: int = Field(0, ge=0)
    prompt_name: str | None = None

    async def answer(self, served: Served) -> Json:
        texts = self.input if isinstance(self.input, list) else [self.input] * bool(self.input)
        vectors = await served.model.embed(
            texts, prompt_name=self.prompt_name, truncate=self.truncate, **job_settings(served)
        )
        return {
            "model": self.name(served),
            "embeddings": Lazy(np.ndarray.tolist, shortened(vectors, self.dimensions or None)),
            "prompt_eval_count": (await usage_of(served, texts))["prompt_tokens"],
            **self.durations(served),
        }


class Embeddings(_Embedding):
    """Its one vector is not normalised."""

    prompt: str = ""

    async def answer(self, served: Served) -> Json:
        if not self.prompt:
            return {"embedding": []}
        vector = await served.model.embed(self.prompt, normalize=False, **job_settings(served))
        await usage_of(served, [self.prompt])
        return {"embedding": vector.tolist()}
