"""How a conversation's images get their places in its prompt.

While messages are checked and rearranged, an image is a random word in its message's text, which
no caller can know. The template then gets it as a part, if it knows of images, or else as that
word. Last, the word or the template's placeholder becomes the model's markers and the image's rows.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from cuca import _limits as limits
from cuca.chat.interrupt import checkpoint
from cuca.chat.messages import Message, Messages, plain_data
from cuca.chat.probe import QUESTION, Probe, calling
from cuca.errors import ConfigError, TemplateError

if TYPE_CHECKING:
    from cuca.chat.pictures import Picture

Parts = list[tuple[str, bool]]  # a prompt's text, each with whether it may hold control tokens
_IMAGE_PARTS = ("image_url", "input_image", "image")


class Sight(Protocol):
    """What a prompt needs of a `Projector`."""

    @property
    def placeholder(self) -> str: ...

    @property
    def mention(self) -> str: ...

    def pieces(self, width: int, height: int) -> Sequence[str | int]: ...


@dataclass(frozen=True)
class Shown:
    """An image in a prompt. Its rows go to these positions, in order."""

    picture: Picture
    runs: list[range]


def roles_with_images(probe: Probe, sight: Sight) -> frozenset[str]:
    """Those in whose messages the template writes the placeholder for an image."""
    parts = [{"type": "text", "text": "cuca_beside"}, {"type": "image"}]
    result = {"role": "tool", "tool_call_id": "cucacall0", "name": "f", "content": parts}
    trials: dict[str, list[Message]] = {
        "user": [{"role": "user", "content": parts}],
        "tool": [QUESTION, calling(("f", {"a": "A"})), result],
    }
    texts = {role: probe(messages) for role, messages in trials.items()}
    shown = (r for r, text in texts.items() if text.count(sight.placeholder) == 1)
    return frozenset(role for role in shown if "cuca_beside" in texts[role])


class Images:
    """Those of one conversation. In place of a `Sight`, a model without one gives the reason."""

    def __init__(self, sight: Sight | str) -> None:
        self._sight, self._word = sight, ""
        self.pictures: list[Picture] = []
        self._places: list[str] = []  # in the messages, for errors
        self._as_parts: list[int] = []  # the pictures that the template was given, in its order
        self._shown: list[Shown] = []
        # For each placeholder in the prompt: whose rows it stands for, and how many.
        self._slots: list[tuple[Shown, int] | None] = []

    def taken_from(self, messages: Messages) -> Messages:
        """The messages with a word for each image. What is malformed is left to `normalized`."""
        if isinstance(messages, str) or not isinstance(messages, Sequence):
            return messages
        limits.MESSAGES.check("`messages`", len(messages))
        found: list[tuple[Mapping[str, Any], str]] = []
        kept, count = [], 0
        for index, message in enumerate(map(plain_data, messages)):
            content = message.get("content") if isinstance(message, Mapping) else None
            if isinstance(content, list | tuple):
                limits.PARTS.check("`messages`", count := count + len(content))
                parts = list(map(plain_data, content))
                for at, part in enumerate(parts):
                    if isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS:
                        self._word = self._word or f"image{secrets.token_hex(12)}x"
                        parts[at] = {"type": "text", "text": f"{self._word}{len(found)}x"}
                        found.append((part, f"messages[{index}].content[{at}]"))
                message = {**message, "content": parts}
            kept.append(message)
        if found:
            self._read(found)
        return kept

    def _read(self, found: list[tuple[Mapping[str, Any], str]]) -> None:
        from cuca.chat.pictures import Picture  # Pillow is slow to import

        if isinstance(self._sight, str):
            part, where = found[0]
            raise ConfigError(f"{where} is of type `{part['type']}`, but {self._sight}")
        limits.IMAGES.check("`messages`", len(found))
        for part, where in found:
            checkpoint()
            self.pictures.append(Picture(part, where))
            self._places.append(where)

    def make_parts(self, messages: list[Message], roles: Collection[str]) -> None:
        """Turns the words into parts again, in the messages of these roles."""
        self._as_parts = []
        for message in (message for message in messages if message["role"] in roles):
            cut = re.split(rf"{self._word}([0-9]+)x", message["content"])
            if cut[1:]:
                self._as_parts += map(int, cut[1::2])
                message["content"] = [
                    {"type": "image"} if at % 2 else {"type": "text", "text": text}
                    for at, text in enumerate(cut)
                    if text
                ]

    def marked(self, parts: Parts) -> Parts:
        """The rendered prompt with each image's markers, and a placeholder for each run of rows."""
        sight, waiting = self._sight, iter(self._as_parts)
        assert not isinstance(sight, str)
        unseen = set(range(len(self.pictures)))

        def written(found: re.Match[str]) -> str:
            number = int(found[1]) if found[1] else next(waiting, None)
            if number is None:
                raise TemplateError("the chat template writes more images than it was given")
            unseen.discard(number)
            text = "".join(self._pieces(sight, self.pictures[number]))
            return sight.mention.format(text) if found[1] else text

        pattern = re.compile(rf"{self._word}([0-9]+)x|{re.escape(sight.placeholder)}")
        parts = [(pattern.sub(written, text) if own else text, own) for text, own in parts]
        if unseen:
            raise TemplateError(f"the chat template leaves out {self._places[min(unseen)]}")
        return parts

    def _pieces(self, sight: Sight, picture: Picture) -> Iterator[str]:
        self._shown.append(shown := Shown(picture, []))
        for piece in sight.pieces(*picture.size):
            if isinstance(piece, int):
                self._slots.append((shown, piece))
            else:  # Gemma 3's placeholder is also one of its markers
                self._slots += [None] * piece.count(sight.placeholder)
            yield sight.placeholder if isinstance(piece, int) else piece

    def expanded(self, tokens: list[int], placeholder: int) -> tuple[list[int], list[Shown]]:
        """The tokens of the `marked` prompt, with a placeholder for each row."""
        if tokens.count(placeholder) != len(self._slots):
            raise TemplateError("the chat template runs an image's placeholder into other text")
        slots = iter(self._slots)
        whole: list[int] = []
        for token in tokens:
            if token == placeholder and (slot := next(slots)):
                shown, count = slot
                shown.runs.append(range(len(whole), len(whole) + count))
                whole += [token] * count
            else:
                whole.append(token)
        return whole, self._shown
