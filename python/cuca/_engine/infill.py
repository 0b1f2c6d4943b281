"""Prompts that ask a code model for the text between a prefix and a suffix: fill in the middle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cuca.tokenizer import Tokenizer

# For each marker, the keys that may give its id, and the names that it has in vocabularies.
_KEYS = {
    "prefix": ("fim_pre", "prefix"),
    "suffix": ("fim_suf", "suffix"),
    "middle": ("fim_mid", "middle"),
    "repository": ("fim_rep",),
    "file": ("fim_sep",),
    "padding": ("fim_pad",),
}
_FORMS = ("<|fim_{}|>", "<fim_{}>", "<fim-{}>", "<|code_{}|>", "<|{}|>", "<|plamo:fim_{}|>")
_NAMES = {
    "prefix": (*(form.format("prefix") for form in _FORMS), "<｜fim▁begin｜>", "<PRE>"),
    "suffix": (*(form.format("suffix") for form in _FORMS), "<｜fim▁hole｜>", "<SUF>"),
    "middle": (*(form.format("middle") for form in _FORMS), "<｜fim▁end｜>", "<MID>"),
    "repository": ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>"),
    "file": ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|plamo:file_separator|>"),
    "padding": ("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
}


@dataclass(frozen=True)
class Markers:
    """The ids of a vocabulary's own tokens for filling in."""

    prefix: int
    suffix: int
    middle: int
    repository: int | None = None
    file: int | None = None
    padding: int | None = None

    @classmethod
    def of(cls, tokenizer: Tokenizer, metadata: Mapping[str, Any]) -> Markers | None:
        """None unless it has the first three."""
        found = {}
        for role, keys in _KEYS.items():
            ids = [metadata.get(f"tokenizer.ggml.{key}_token_id") for key in keys]
            ids += [_named(tokenizer, name) for name in _NAMES[role]]
            # Published files say "none" with an id out of range.
            if usable := [id for id in ids if type(id) is int and 0 <= id < len(tokenizer)]:
                found[role] = usable[0]
        return cls(**found) if found.keys() >= {"prefix", "suffix", "middle"} else None

    @property
    def ends(self) -> frozenset[int]:
        """In training, the middle is followed by the next file or example, which these begin."""
        return frozenset(id for id in vars(self).values() if id is not None)

    def prompt(
        self,
        tokenizer: Tokenizer,
        prefix: str | list[int],
        suffix: str,
        files: Sequence[tuple[str, str]],
    ) -> list[int]:
        """The texts stay text, even where they name a control token."""

        def plain(text: str) -> list[int]:
            return tokenizer.encode_continuation(text, special=False)

        tokens = []
        if files and self.repository is not None and self.file is not None:
            tokens += [self.repository, *plain("project\n")]
        for name, text in files:
            heading = [] if self.file is None else [self.file]
            tokens += heading + plain(f"{name}\n{text}" + "\n\n" * (self.file is None))
        if files and self.file is not None:
            tokens += [self.file, *plain("current\n")]
        before = tokenizer.encode_parts([(prefix, False)]) if isinstance(prefix, str) else prefix
        tokens += [self.prefix, *before, self.suffix, *plain(suffix), self.middle]
        return tokenizer.with_bos(tokens)


def _named(tokenizer: Tokenizer, name: str) -> int | None:
    ids = tokenizer.encode(name, special=True)
    return ids[0] if [tokenizer.token_bytes(id).strip() for id in ids] == [name.encode()] else None
