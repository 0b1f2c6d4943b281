"""Converts a Hugging Face checkpoint to GGUF, a few rows at a time and without torch."""

from cuca.sources.checkpoint.conversion import Conversion
from cuca.sources.checkpoint.families import recipe
from cuca.sources.checkpoint.reader import is_checkpoint, needed_files

__all__ = ["Conversion", "is_checkpoint", "needed_files", "recipe"]
