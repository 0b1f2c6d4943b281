"""`cuca run`: one reply, or a chat."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import sys
from typing import Annotated, Any

from typer import Argument, Exit, Option, style

import cuca
from cuca.cli.flags import Json, ModelFlags, RequestFlags
from cuca.cli.output import note, print_error, print_json, printable, progress_bars
from cuca.cli.piped import read_piped
from cuca.stream import BlockingStream

_HELP = "Ctrl-C ends a reply, /clear forgets the chat, /exit or Ctrl-D leaves. \\ continues a line."


def command(
    flags: ModelFlags,
    request: RequestFlags,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="Piped input is appended to it.")
    ] = None,
    system: Annotated[
        str | None, Option("--system", metavar="TEXT", help="The system message.")
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    wait: Annotated[
        bool, Option("--stdin", help="Wait for input even from the program that started cuca.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Answer a prompt, or chat where there is none."""
    if flags.model is not None and prompt is None:
        flags, prompt = dataclasses.replace(flags, source=None), flags.source
    options = request.options()
    flags.config(sampling=request.sampling())  # Checks them before any wait for input or a model.
    if raw and system is not None:
        raise cuca.ConfigError("--raw has no system message")
    if sys.stdin is not None and not sys.stdin.isatty():
        piped = read_piped(required=wait or prompt is None)
        prompt = "\n\n".join(part for part in (prompt, piped) if part)
    if prompt == "" or (prompt is None and (raw or as_json)):
        raise cuca.ConfigError("give a prompt, as an argument or as piped input")

    with progress_bars() as on_progress:
        model = cuca.load(flags.config(on_progress=on_progress))
    with model:
        history = [] if system is None else [{"role": "system", "content": system}]
        if prompt is None:
            return _chat(model, history, options)
        if raw:
            stream = model.complete_stream(prompt, **options)
        else:
            stream = model.chat_stream([*history, {"role": "user", "content": prompt}], **options)
        reply = _show(stream, quiet=as_json)
    if as_json:
        print_json(
            {
                "text": reply.text,
                "thinking": reply.thinking,
                "finish_reason": reply.finish_reason,
                "usage": dataclasses.asdict(reply.usage),
                "timings": dataclasses.asdict(reply.timings),
            }
        )
    if reply.finish_reason == "cancelled":
        raise Exit(130)
    if "schema" in options:
        _ = reply.parsed  # Raises where the JSON was cut short.


def _chat(model: cuca.BlockingModel, start: list[Any], options: dict[str, Any]) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` editing keys and history.
    model.chat_tokens([*start, {"role": "user", "content": "Hi"}], **options)  # Checks the flags.
    note(_HELP)
    history = list(start)
    while (line := _read_turn()) not in (None, "/exit"):
        if line == "/clear":
            history = list(start)
            note("The chat is forgotten.")
        elif line in ("/help", "/?"):
            note(_HELP)
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, _show(model.chat_stream(asked, **options)).message]
            except cuca.ContextLengthError as error:
                print_error(f"{error}: /clear starts afresh")
            except (cuca.ConfigError, cuca.TemplateError, cuca.OutputError) as error:
                print_error(error)


def _read_turn() -> str | None:
    """`None` at the end of input. Ctrl-C drops what was typed."""
    try:
        lines = [input(">>> ")]
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1][:-1], input("... ")]
    except (KeyboardInterrupt, EOFError) as ending:
        note("")
        return None if isinstance(ending, EOFError) else ""
    return "\n".join(lines).strip()


def _show(stream: BlockingStream, quiet: bool = False) -> cuca.Reply:
    """Prints a reply as it comes, with its thinking on stderr. Ctrl-C ends it."""
    open_line = None
    with contextlib.suppress(KeyboardInterrupt), stream:
        for event in stream:
            if quiet or not event.text:
                continue
            target = sys.stderr if isinstance(event, cuca.Thinking) else sys.stdout
            if open_line not in (None, target):
                print(file=open_line, flush=True)
            text = printable(event.text) if target.isatty() else event.text
            dim = target is sys.stderr and target.isatty()
            print(style(text, dim=True) if dim else text, end="", file=target, flush=True)
            open_line = None if text.endswith("\n") else target
    if open_line:
        print(file=open_line, flush=True)
    reply = stream.reply
    note(_summary(reply))
    return reply


def _summary(reply: cuca.Reply) -> str:
    usage, timings = reply.usage, reply.timings

    def speed(tokens: int, seconds: float) -> str:
        return f" at {tokens / seconds:.1f}/s" if tokens > 0 and seconds > 0 else ""

    cached = f" ({usage.cached_tokens} cached)" if usage.cached_tokens else ""
    ending = {"length": ", cut at the length limit", "cancelled": ", interrupted"}
    return (
        f"[prompt: {usage.prompt_tokens} tokens{cached}"
        f"{speed(usage.prompt_tokens - usage.cached_tokens, timings.prompt_s)}; "
        f"reply: {usage.completion_tokens} tokens"
        f"{speed(usage.completion_tokens - 1, timings.decode_s)}"
        f"{ending.get(reply.finish_reason or '', '')}]"
    )
