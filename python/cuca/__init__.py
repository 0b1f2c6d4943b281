"""Run GGUF language models inside a Python process, on the CPU or any GPU."""

import logging

from cuca._runtime import VERSION
from cuca.chat import Capabilities, Text, Thinking, ToolCall, ToolCallDelta
from cuca.device import GpuAdapter, LocalDevice
from cuca.errors import (
    BusyError,
    ClosedError,
    ConfigError,
    ContextLengthError,
    CucaError,
    DeviceError,
    DownloadError,
    ModelFileError,
    OutOfMemoryError,
    OutputError,
    TemplateError,
)
from cuca.tokenizer import Tokenizer

__version__ = VERSION
__all__ = [
    "BusyError",
    "Capabilities",
    "ClosedError",
    "ConfigError",
    "ContextLengthError",
    "CucaError",
    "DeviceError",
    "DownloadError",
    "GpuAdapter",
    "LocalDevice",
    "ModelFileError",
    "OutOfMemoryError",
    "OutputError",
    "TemplateError",
    "Text",
    "Thinking",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
]

logging.getLogger("cuca").addHandler(logging.NullHandler())
