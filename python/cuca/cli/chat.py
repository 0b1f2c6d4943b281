"""The chat of `cuca run`: its turns, its commands and its images."""

from __future__ import annotations

import difflib
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import cuca
from cuca._limits import IMAGE_BYTES
from cuca.chat import Message
from cuca.cli.output import note, print_error
from cuca.cli.replies import show_reply

_COMMANDS = ("/image", "/clear", "/help", "/exit")
_HELP = '''\
Enter           Send. Pasted lines wait for it
Alt-Enter       A new line; so is \\ before Enter, and Enter between """ and """
Up, Ctrl-R      Earlier messages, and a search among them
Ctrl-C          End a reply, or drop what is typed
/image FILE     Attach a picture to the next message
/clear          Forget the chat
/exit, Ctrl-D   Leave'''


def read_image(path: Path) -> bytes:
    """Its bytes, so that a file that changes later does not change the chat's past."""
    from cuca.chat.pictures import Picture  # Only images pay for importing Pillow.

    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(IMAGE_BYTES.most + 1)
    except OSError as error:
        raise cuca.ConfigError(f"cannot read the image {path}: {error.strerror}") from None
    Picture({"type": "image", "image": data}, str(path))  # A bad file is refused by its name.
    return data


def user_message(text: str, images: Sequence[bytes]) -> Message:
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


class Chat:
    def __init__(
        self,
        model: cuca.BlockingModel,
        start: list[Message],
        options: dict[str, Any],
        images: list[bytes],
    ) -> None:
        self._model, self._start, self._options = model, start, options
        self._messages = list(start)
        self._images = images  # for the next message

    def run(self, history: Path | None) -> None:
        """Until the user leaves. `history` is the file that keeps what is typed."""
        from cuca.cli.editor import turn_reader  # Only a chat pays for importing prompt_toolkit.

        self._check(self._images)
        note("Enter sends, Alt-Enter adds a line, Ctrl-D leaves. /help has more.")
        read_turn = turn_reader(_COMMANDS, history)
        while (line := read_turn()) not in (None, "/exit", "/bye", "/quit"):
            try:
                if line:
                    self._take(line)
            except cuca.ContextLengthError as error:
                print_error(f"{error}: /clear starts afresh")
            except (cuca.ConfigError, cuca.TemplateError, cuca.OutputError) as error:
                print_error(error)
            except KeyboardInterrupt:  # Outside a reply, as while a projector downloads.
                note("")

    def _check(self, images: list[bytes]) -> None:
        """Raises what any message with these options and images would."""
        self._model.chat_tokens([*self._start, user_message("Hi", images)], **self._options)

    def _take(self, line: str) -> None:
        word, _, rest = line.partition(" ")
        if line == "/clear":
            self._messages, self._images = list(self._start), []
            note("The chat is forgotten.")
        elif line in ("/help", "/?"):
            note(_HELP)
        elif word == "/image":
            self._attach(rest.strip())
        elif meant := _misspelt(line):
            raise cuca.ConfigError(f"there is no command {line}. Did you mean {meant}?")
        else:
            asked = [*self._messages, user_message(line, self._images)]
            reply = show_reply(self._model.chat_stream(asked, **self._options))
            self._messages, self._images = [*asked, reply.message], []

    def _attach(self, name: str) -> None:
        if not name:
            raise cuca.ConfigError("name the picture, as in /image photo.jpg")
        if not os.path.exists(os.path.expanduser(name)):
            with suppress(ValueError):  # A terminal quotes the path of a file dropped on it.
                [name] = shlex.split(name) if os.name == "posix" else [name.strip("\"'")]
        images = [*self._images, read_image(Path(name))]
        self._check(images)
        self._images = images
        note(f"{name} goes with your next message.")


def _misspelt(line: str) -> str | None:
    """The command that a lone word nearly is. Other text with a slash, such as a path or Qwen's
    /no_think, is for the model."""
    if not (line.startswith("/") and line[1:].isalpha()):
        return None
    return next(iter(difflib.get_close_matches(line.lower(), _COMMANDS, 1, 0.75)), None)
