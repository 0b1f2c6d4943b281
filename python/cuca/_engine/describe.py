"""What a model is and can do, told without loading it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from cuca import _lower, sources
from cuca._engine import projectors
from cuca._engine.core import Core
from cuca._engine.infill import Markers
from cuca._runtime import native_for
from cuca.chat import Capabilities, ChatFormat
from cuca.config import LocalModelConfig
from cuca.errors import CucaError
from cuca.sources.files import Outline
from cuca.tokenizer import Tokenizer

Tensors = Mapping[str, tuple[str, Sequence[int]]]


@dataclass(frozen=True)
class Description:
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    tensors: Tensors = field(default_factory=dict, repr=False)  # formats and shapes
    template: str = ""
    capabilities: tuple[str, ...] = ()  # in Ollama's words, and `rerank`
    problem: str | None = None  # why it cannot be loaded

    @property
    def family(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def number(self, key: str) -> int:
        """One of the family's keys, or 0."""
        value = self.metadata.get(f"{self.family}.{key}")
        return value if isinstance(value, int) else 0

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for _, shape in self.tensors.values())

    @property
    def parameter_size(self) -> str:
        """Such as `7.6B`."""
        count = self.parameters
        unit, letter = (1e9, "B") if count >= 1e9 else (1e6, "M") if count >= 1e6 else (1e3, "K")
        return f"{count / unit:.1f}{letter}"

    @property
    def size(self) -> int:
        """Of the weights, in bytes. One in an unknown format counts as nothing."""
        formats = native_for().formats()
        return sum(
            math.prod(shape) // formats[format][0] * formats[format][1]
            for format, shape in self.tensors.values()
            if format in formats
        )

    @property
    def quantization(self) -> str:
        """The file's own name for its mix of formats, or else the format of most weights."""
        from gguf import LlamaFileType

        for kind in LlamaFileType:
            if kind == self.metadata.get("general.file_type"):
                return kind.name.removeprefix("MOSTLY_").removeprefix("ALL_")
        counts = Counter[str]()
        for format, shape in self.tensors.values():
            counts[format] += math.prod(shape)
        return max(counts, key=counts.__getitem__, default="")


def describe(config: LocalModelConfig) -> Description:
    """Reads only the header. Raises if there is none; what else is wrong is the `problem`."""
    header = (located := sources.Located(config)).header()
    metadata, tensors = header.metadata(), header.tensors()
    tokens = []
    if "tokenizer.ggml.model" not in metadata and "token_embd.weight" in tensors:
        words = sources.vocabulary(config, tensors["token_embd.weight"][1][0])
        tokens = words.get("tokenizer.ggml.tokens", [])
        metadata = metadata | {k: v for k, v in words.items() if not isinstance(v, (list, bytes))}
    template = _template(config, metadata)
    try:
        traced = _lower.trace_for(Outline.of(header), LocalModelConfig())
        if isinstance(header, Outline):
            tokenizer = cast(Tokenizer, _EndTokens(metadata, tokens))
        else:
            tokenizer = Tokenizer(native_for(), header)
        able = ChatFormat.of(tokenizer, metadata, config.chat_template).capabilities
        able = replace(able, images=not isinstance(projectors.choose(config, located, header), str))
        if not isinstance(header, Outline):
            able = replace(able, infill=Markers.of(tokenizer, metadata) is not None)
    except CucaError as error:
        return Description(metadata, tensors, template, problem=str(error))
    return Description(metadata, tensors, template, _words(able, traced.encoder, traced.pooling))


def describe_loaded(core: Core, able: Capabilities) -> Description:
    template = _template(core.config, core.metadata)
    words = _words(able, core.encoder, core.pooling)
    return Description(dict(core.metadata), core.tensors, template, words)


def _template(config: LocalModelConfig, metadata: Mapping[str, Any]) -> str:
    return config.chat_template or str(metadata.get("tokenizer.chat_template", ""))


def _words(able: Capabilities, encoder: bool, pooling: str | None) -> tuple[str, ...]:
    holds = {
        "completion": not encoder,
        "tools": able.tools and not encoder,
        "thinking": able.reasoning and not encoder,
        "vision": able.images,
        "insert": able.infill and not encoder,
        "embedding": pooling not in (None, "rank"),
        "rerank": pooling == "rank",
    }
    return tuple(word for word in holds if holds[word])


class _EndTokens:
    """All that `ChatFormat.capabilities` asks of a tokenizer, for a model that has no file yet."""

    def __init__(self, metadata: Mapping[str, Any], tokens: Sequence[str]) -> None:
        self._tokens = tokens
        self.bos_id, *ends = (
            metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos", "eot", "eom")
        )
        self.eos_id, self.end_ids = ends[0], frozenset(ends) - {None}

    def token_bytes(self, token: int) -> bytes:
        return self._tokens[token].encode() if 0 <= token < len(self._tokens) else b""
