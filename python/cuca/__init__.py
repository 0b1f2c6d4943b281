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
from cuca.hardware import BackendInfo, DeviceInfo, backends, best_device, devices
from cuca.placement import Placement, plan
from cuca.tokenizer import Tokenizer

__version__ = VERSION
__all__ = [
    "BackendInfo",
    "BusyError",
    "Capabilities",
    "ClosedError",
    "ConfigError",
    "ContextLengthError",
    "CucaError",
    "DeviceError",
    "DeviceInfo",
    "DownloadError",
    "GpuAdapter",
    "LocalDevice",
    "ModelFileError",
    "OutOfMemoryError",
    "OutputError",
    "Placement",
    "TemplateError",
    "Text",
    "Thinking",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "backends",
    "best_device",
    "devices",
    "plan",
]

logging.getLogger("cuca").addHandler(logging.NullHandler())
