"""A model's tokenizer: text to ids and back, as llama.cpp has them."""

from __future__ import annotations

import copy
import logging
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from cuca._runtime import native_for
from cuca.errors import ConfigError

if TYPE_CHECKING:
    from cuca._native import Gguf
    from cuca._native import Tokenizer as NativeTokenizer

log = logging.getLogger(__name__)


class PromptBounds(NamedTuple):
    """What a model's own requests are encoded under."""

    most_tokens: int  # more raise `ContextLengthError`
    context_length: int  # for that error
    hook: Callable[[], object]  # called now and then in a long text; it may wait or raise


class Tokenizer:
    """Safe to share between threads. Encoding releases the GIL, and never adds BOS or EOS."""

    def __init__(self, native: ModuleType, gguf: Gguf) -> None:
        """For a file that the module `native` has opened. Users call `from_gguf`."""
        self.native: NativeTokenizer = native.Tokenizer(gguf)
        self._bounds: PromptBounds | None = None
        self.vocab_size: int = self.native.size
        self.bos_id: int | None = self.native.bos
        self.eos_id: int | None = self.native.eos
        #: Whether the model wants a prompt to start with BOS, and an embedded text to end with EOS.
        self.add_bos: bool = self.native.adds_bos
        self.add_eos: bool = self.native.adds_eos
        #: The ids that end a reply.
        self.end_ids: frozenset[int] = frozenset(self.native.ends)
        metadata = gguf.metadata()
        if metadata["tokenizer.ggml.model"] == "gpt2" and not metadata.get("tokenizer.ggml.pre"):
            log.warning("the file names no pre-tokenizer; replies may be worse than a new file's")

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str]) -> Tokenizer:
        """The tokenizer of a model file, or of one that holds only a vocabulary."""
        native = native_for()
        return cls(native, native.Gguf(os.path.expanduser(path)))

    def within(self, bounds: PromptBounds) -> Tokenizer:
        """The same tokenizer, but one that encodes under `bounds`."""
        bounded = copy.copy(self)
        bounded._bounds = bounds
        return bounded

    def encode(self, text: str, special: bool = False) -> list[int]:
        """With `special`, the names of control tokens in `text` become those tokens."""
        with _naming_bad_text():
            return self.native.encode(text, bool(special), self._bounds)

    def encode_parts(self, parts: Iterable[tuple[str, bool]]) -> list[int]:
        """Encode `(text, trusted)` parts as the one text that they make.

        The ids are those of `encode(whole, special=True)`, except that one of the `markers` is
        recognised only where all of it lies in trusted parts. Elsewhere it stays text.
        """
        parts = [(text, bool(trusted)) for text, trusted in parts]
        with _naming_bad_text():
            return self.native.encode_parts(parts, self._bounds)

    def encode_continuation(self, text: str, special: bool = False) -> list[int]:
        """For text that goes on from other text, so without the space that SentencePiece adds."""
        ids = self.encode_parts([(text, special)])
        if ids and self.decode(ids[:1]) != self.token_bytes(ids[0]).decode(errors="replace"):
            # It adds none after a line break, which is a token of its own.
            lead, both = self.encode("\n"), self.encode_parts([("\n" + text, special)])
            return both[len(lead) :] if both[: len(lead)] == lead else ids
        return ids

    def with_bos(self, ids: list[int]) -> list[int]:
        """`ids` as a prompt: with BOS put first where the model wants one and it is not there."""
        if self.add_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids

    def decode(self, ids: Iterable[int], special: bool = True) -> str:
        """The text of `ids`, with the names of control tokens unless `special` is false.

        Bytes that make no whole character become U+FFFD.
        """
        checked = [self._checked(token) for token in ids]
        return self.native.decode(checked, bool(special)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be part of a character."""
        return self.native.bytes(self._checked(token))

    def is_control(self, token: int) -> bool:
        return self.native.is_control(self._checked(token))

    @cached_property
    def markers(self) -> dict[str, int]:
        """The tokens that are structure, by name: control tokens, and tags such as `</think>`."""
        ids = self.native.markers()
        return {self.native.bytes(token).decode(errors="replace"): token for token in ids}

    @cached_property
    def control_names(self) -> tuple[str, ...]:
        """Of the tokens that add nothing to a reply's text."""
        return tuple(name for name, i in self.markers.items() if name and self.is_control(i))

    def __len__(self) -> int:
        return self.vocab_size

    def __repr__(self) -> str:
        return f"<Tokenizer of {self.vocab_size} tokens>"

    def _checked(self, token: int) -> int:
        try:
            index = operator.index(token)
        except TypeError:
            raise ConfigError(f"a token id must be an integer, not {token!r}") from None
        if not 0 <= index < self.vocab_size:
            raise ConfigError(f"token id {index} is outside the vocabulary of {self.vocab_size}")
        return index


@contextmanager
def _naming_bad_text() -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError as error:
        raise ConfigError(
            f"the text is not valid Unicode: it has the lone surrogate "
            f"U+{ord(error.object[error.start]):04X} at index {error.start}"
        ) from None
    except TypeError as error:
        raise ConfigError(f"only a str can be encoded: {error}") from None
