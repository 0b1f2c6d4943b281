"""Reads the turns of a terminal chat, with editing keys, history, several lines and pasting."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from cuca.cli.output import note

_PROMPT, _MORE = ">>> ", "... "
_QUOTES = '"""'  # around several lines, as in Ollama


def turn_reader(commands: Collection[str], history: Path | None) -> Callable[[], str | None]:
    """Gives a function that reads a turn, or `None` at the end of input. Ctrl-C drops what was
    typed. Turns are kept in the file `history`, for the up arrow of later chats."""
    screen = next((stream for stream in (sys.stdout, sys.stderr) if stream.isatty()), None)
    read: Callable[[], str] = _read_lines
    if screen is not None and os.environ.get("TERM") != "dumb":
        read = PromptSession[str](
            _PROMPT,
            multiline=True,
            prompt_continuation=_MORE,
            input_processors=[TabsProcessor(4, " ", " ")],  # or pasted tabs would show as ^I
            key_bindings=_keys(),
            history=_history(history),
            completer=_Commands(commands),
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
            output=create_output(screen),
        ).prompt

    def read_turn() -> str | None:
        try:
            text = read().strip()
        except (KeyboardInterrupt, EOFError) as ending:
            if read is _read_lines:
                note("")
            return None if isinstance(ending, EOFError) else ""
        if text.startswith(_QUOTES) and text[3:].find(_QUOTES) == len(text) - 6 >= 0:
            return text[3:-3].strip("\n")
        return text

    return read_turn


def _is_open(text: str) -> bool:
    return text.startswith(_QUOTES) and _QUOTES not in text[3:]


def _read_lines() -> str:
    """Where there is no screen to draw on."""
    text = input(_PROMPT)
    while _is_open(text) or text.endswith("\\"):
        text = (text if _is_open(text) else text[:-1]) + "\n" + input(_MORE)
    return text


def _keys() -> KeyBindings:
    """A paste comes as one event, so its newlines never reach these."""
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def _(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _is_open(buffer.text):
            buffer.insert_text("\n")
        elif buffer.document.is_cursor_at_the_end and buffer.text.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _history(path: Path | None) -> History:
    if path is None:
        return InMemoryHistory()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))  # What people type is private.
    except OSError as error:
        note(f"warning: what you type is not kept for later chats: {error}")
        return InMemoryHistory()
    return FileHistory(path)


class _Commands(Completer):
    """Tab completes a command's name, and the path after `/image`."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterable[Completion]:
        word, space, rest = document.text_before_cursor.partition(" ")
        if word == "/image" and space:
            return PathCompleter(expanduser=True).get_completions(Document(rest), complete_event)
        names = self._names if word and not space else ()
        return [Completion(name, -len(word)) for name in names if name.startswith(word)]
