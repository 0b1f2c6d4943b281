"""Conversations to prompts, and generated text back to thinking, answers and tool calls."""

from cuca.chat.events import Event, Text, Thinking, ToolCall, ToolCallDelta
from cuca.chat.format import Capabilities, ChatFormat, Prompt
from cuca.chat.messages import Message, Messages
from cuca.chat.options import ChatOptions
from cuca.chat.parsing.parser import OutputParser

__all__ = [
    "Capabilities",
    "ChatFormat",
    "ChatOptions",
    "Event",
    "Message",
    "Messages",
    "OutputParser",
    "Prompt",
    "Text",
    "Thinking",
    "ToolCall",
    "ToolCallDelta",
]
