"""A model's file together with those that are loaded beside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from cuca.graph.adapters import Adapters
from cuca.graph.program import ImageEncoder, Source

OF_DRAFTER = "drafter."
"""Begins the name of a drafter's tensor that the model's own graph uses."""


class Bundle:
    """It serves as the model's own file, and also finds the weights that the others add."""

    def __init__(
        self,
        model: Source,
        adapters: Mapping[str, Source] | None = None,
        mtp: Source | Literal["mtp"] | None = None,
        projector: ImageEncoder | None = None,
    ) -> None:
        """`mtp` is a drafter that reads the model's hidden states.

        Without a `projector`, the model's graph takes only text.
        """
        self.mtp, self.projector = mtp, projector
        self.model, self.adapters = model, Adapters(model, adapters or {})

    def metadata(self) -> Mapping[str, Any]:
        return self.model.metadata()

    def tensors(self) -> Mapping[str, tuple[str, Sequence[int]]]:
        return self.model.tensors()

    def floats(self, name: str, *codebook: bytes) -> bytes:
        stack = self.adapters.stack(name)
        if stack is None:
            return self.model.floats(name, *codebook)
        return stack.astype(np.float32).tobytes()

    def raw(self, name: str) -> bytes | tuple[Source, str]:
        """For `_native.Graph`: a tensor's bytes, or where it is to be found."""
        if self.mtp and not isinstance(self.mtp, str) and name.startswith(OF_DRAFTER):
            return self.mtp, name.removeprefix(OF_DRAFTER)
        stack = self.adapters.stack(name)
        return (self.model, name) if stack is None else stack.tobytes()
