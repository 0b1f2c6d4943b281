"""Run GGUF language models inside a Python process, on the CPU or any GPU."""

import logging

from cuca._runtime import VERSION
from cuca._runtime.hardware import BackendInfo, DeviceInfo, backends, best_device, devices
from cuca.chat import Capabilities, Text, Thinking, ToolCall, ToolCallDelta
from cuca.config import LocalModelConfig, Progress, Sampling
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
from cuca.model import BlockingModel, LocalModel, load, plan
from cuca.placement import Placement
from cuca.reply import Reply, Stats, TextToken, Timings, Usage
from cuca.stream import BlockingStream, Stream
from cuca.tokenizer import Tokenizer

__version__ = VERSION
__all__ = [
    "BackendInfo",
    "BlockingModel",
    "BlockingStream",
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
    "LocalModel",
    "LocalModelConfig",
    "ModelFileError",
    "OutOfMemoryError",
    "OutputError",
    "Placement",
    "Progress",
    "Reply",
    "Sampling",
    "Stats",
    "Stream",
    "TemplateError",
    "Text",
    "TextToken",
    "Thinking",
    "Timings",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "backends",
    "best_device",
    "devices",
    "load",
    "plan",
]

logging.getLogger("cuca").addHandler(logging.NullHandler())
