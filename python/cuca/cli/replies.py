"""Prints a reply as it is generated, and its speed."""

from __future__ import annotations

import contextlib
import sys

from typer import style

import cuca
from cuca.cli.output import note, printable
from cuca.stream import BlockingStream


def show_reply(stream: BlockingStream, quiet: bool = False) -> cuca.Reply:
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
