"""Converts a Hugging Face checkpoint to GGUF, a few rows at a time and without torch."""

from cuca.sources.checkpoint.conversion import Conversion, ProjectorConversion
from cuca.sources.checkpoint.families import recipe
from cuca.sources.checkpoint.reader import is_checkpoint, needed_files, processor_files
from cuca.sources.checkpoint.towers import has_tower

__all__ = [
    "Conversion",
    "ProjectorConversion",
    "has_tower",
    "is_checkpoint",
    "needed_files",
    "processor_files",
    "recipe",
]
