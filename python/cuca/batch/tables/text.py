"""The lines of a text file."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path

from cuca import ConfigError
from cuca.batch.rows import UNREADABLE, open_text


def read_lines(path: Path, encoding: str | None) -> Generator[str, None, None]:
    """Each ends in `\\n`, whatever the file has. Marks of joined files and DOS's ^Z are dropped."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if UNREADABLE in line:
                raise ConfigError(
                    f"line {number} of {path} is not {file.encoding} text: save the file as "
                    "UTF-8, or name its encoding, as with --encoding cp1252"
                )
            yield line.lstrip("\ufeff").rstrip("\x1a")
