"""Every error that cuca raises. All of them survive pickling with their attributes."""

from __future__ import annotations

from typing import Any


class CucaError(Exception):
    """The base of all errors. Raised as it is only for a fault in cuca itself."""


class ConfigError(CucaError, ValueError):
    """A setting, option or argument is invalid, or cannot be honoured."""


class ModelFileError(CucaError):
    """A model file is missing, damaged or of a kind that is not supported."""


class DownloadError(CucaError):
    """A model could not be fetched."""


class DeviceError(CucaError):
    """A device is missing, unusable or has failed."""


class KernelError(DeviceError):
    """A kernel did not compile, or is wrong. A load catches it, and tries slower kernels."""


class OutOfMemoryError(DeviceError):
    """Sizes are in bytes; `available` is `None` where the driver does not say."""

    def __init__(self, message: str, needed: int = 0, available: int | None = None) -> None:
        super().__init__(message)
        self.needed = needed
        self.available = available


class ContextLengthError(CucaError):
    """A prompt does not fit the context. cuca never cuts one unasked."""

    def __init__(self, prompt_tokens: int, context_length: int, index: int | None = None) -> None:
        super().__init__(prompt_tokens, context_length, index)
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length
        self.index = index  # among the texts of `embed`, `rerank` or `score_many`

    def __str__(self) -> str:
        sizes = f"has {self.prompt_tokens} tokens, but the context length is {self.context_length}"
        if self.index is None:
            return f"the prompt {sizes}"
        return f"text {self.index} {sizes}: split it, or to embed or rank it set `truncate`"


class TemplateError(CucaError):
    """A chat template is missing, does not parse, or refuses the conversation."""


class OutputError(CucaError):
    """The model's output is cut or malformed. `reply` is the `Reply` as far as it came."""

    def __init__(self, message: str, reply: Any = None) -> None:
        super().__init__(message)
        self.reply = reply


class BusyError(CucaError):
    """The queue of waiting requests is full."""


class ClosedError(CucaError):
    """The model has been closed."""
