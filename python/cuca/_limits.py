"""The most that one request may bring, in the library and on every route.

Each limit lies well above what real clients send, and is checked before the work that it bounds.
docs/limits.md has the same table.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from cuca.errors import ConfigError

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))


class Limit(NamedTuple):
    most: int
    unit: str  # what is counted, in the plural

    def check(self, name: str, count: int) -> None:
        """Raises if `name`, which has `count` of the unit, is past the limit."""
        if count > self.most:
            raise self.error(name)

    def error(self, name: str) -> ConfigError:
        return ConfigError(f"{name} is over the limit of {self.most:,} {self.unit}")


# A conversation
MESSAGES = Limit(10_000, "messages")
PARTS = Limit(50_000, "content parts and tool calls")  # of all messages together
TEXT = Limit(16 << 20, "characters")  # of a prompt, or of all the strings in one argument
VALUES = Limit(500_000, "JSON values")  # in one argument, such as `messages` or `template_args`
DEPTH = Limit(100, "levels of nesting")  # well within what recursive code can take
TOKEN_NAMES = Limit(200_000, "control tokens written as text")  # each is cut out of the prompt
IMAGES = Limit(128, "images")  # of all messages together
IMAGE_BYTES = Limit(64 << 20, "bytes")  # of an image's file
PIXELS = Limit(80_000_000, "pixels")  # of an image, by its header
SIDE = Limit(65_535, "pixels along a side")  # resizing takes memory for each row and column

# Tools, schemas and grammars
TOOLS = Limit(1024, "tools")
SCHEMA_VALUES = Limit(100_000, "JSON values")  # of `schema`, or of all tools together
SCHEMA_TEXT = Limit(2 << 20, "characters")  # likewise
PROPERTIES = Limit(1024, "properties in one object")
GRAMMAR = Limit(256 << 10, "characters")  # of `regex` or `grammar`

# Other options
STOPS = Limit(256, "stop strings")
STOP_LENGTH = Limit(1024, "characters")
BIASES = Limit(65_536, "tokens")
BREAKERS = Limit(128, "strings")  # in `dry_sequence_breakers`
BREAKER_LENGTH = Limit(64, "characters")
DRY_LENGTH = Limit(256, "tokens")  # `dry_allowed_length`
FILES = Limit(256, "files")  # beside a `suffix`
NAME = Limit(1024, "characters")  # of a tool, a role, an id, a user or a cache scope

COLUMNS = Limit(16_384, "columns")  # of a batch job's table, as of an Excel sheet

# The server's requests alone have these, and `DEPTH`.
HEAD = Limit(65_536, "bytes of URL and headers")
BODY_OBJECTS = Limit(500_000, "strings, keys, arrays and objects")
BODY_VALUES = Limit(2_000_000, "JSON values")  # numbers too, which cost less
IGNORED = Limit(128, "fields and tools that have no effect")
INPUTS = Limit(2048, "texts")  # to embed or to rank
TOKENS = Limit(1 << 20, "tokens")  # to tokenize or detokenize, or in Ollama's `context`
LISTED_NAMES = Limit(128, "names")  # in `samplers` or `response_fields`
CHOICES = Limit(128, "choices")  # `n` times the number of prompts
# What each choice needs a copy of, summed over a request's choices
CHOICE_TOKENS = Limit(1 << 22, "prompt tokens in all choices")
CHOICE_GRAMMARS = Limit(2 << 20, "characters of grammar in all choices")
CHOICE_STOPS = Limit(4096, "stop strings in all choices")
CHOICE_BIASES = Limit(1 << 18, "biases in all choices")
LOGPROBS = Limit(1 << 19, "log-probabilities in all choices")


def check_data(name: str, value: object, values: Limit = VALUES, text: Limit = TEXT) -> None:
    """Bounds the values, characters and depth of JSON-like data, and stops at the first excess.

    A list or dict that occurs twice counts twice, as it would once written out.
    """
    level: list[Any] = [value]
    count = characters = 0
    for _ in range(DEPTH.most + 1):
        count += len(level)
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, (list, tuple)):
                values.check(name, count + len(below) + len(item))
                below += item
            elif isinstance(item, (dict, Mapping)):  # dict first, since that test is quick
                values.check(name, count + len(below) + len(item))
                characters += sum(len(key) for key in item if isinstance(key, str))
                below += item.values()
        text.check(name, characters)
        if not (level := below):
            return
    raise DEPTH.error(name)


def json_outline(name: str, data: bytes | bytearray, strings: Limit) -> tuple[int, bytes]:
    """How many strings and keys a JSON text has, and its brackets and commas outside those.

    Parsing can take 30 times a text's size and cannot be interrupted, so limits go by this.
    """
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_PUNCTUATION)
    strings.check(name, count := marks.count(b'"') // 2)
    return count, b"".join(marks.split(b'"')[::2])
