"""`cuca run`: one reply, or a chat."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import cuca
from cuca._paths import cache_dir
from cuca.cli.chat import Chat, read_image, user_message
from cuca.cli.cluster_flags import RayFlag, StagesFlag, check_cluster_flags, cluster
from cuca.cli.flags import Json, ModelFlags, RequestFlags
from cuca.cli.output import print_json, progress_bars
from cuca.cli.piped import read_piped
from cuca.cli.replies import show_reply


def command(
    flags: ModelFlags,
    request: RequestFlags,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="Piped input is appended to it.")
    ] = None,
    system: Annotated[
        str | None, Option("--system", metavar="TEXT", help="The system message.")
    ] = None,
    image_files: Annotated[
        list[Path] | None,
        Option("--image", metavar="FILE", help="A picture for the first message. Repeatable."),
    ] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    wait: Annotated[
        bool, Option("--stdin", help="Wait for input even from the program that started cuca.")
    ] = False,
    no_history: Annotated[
        bool, Option("--no-history", help="Do not keep what is typed for later chats.")
    ] = False,
    ray: RayFlag = None,
    stages: StagesFlag = None,
    as_json: Json = False,
) -> None:
    """Answer a prompt, or chat where there is none."""
    if flags.model is not None and prompt is None:
        flags, prompt = dataclasses.replace(flags, source=None), flags.source
    check_cluster_flags(ray, stages)
    options = request.options()
    flags.config(sampling=request.sampling())  # Checks them before any wait for input or a model.
    if raw and system is not None:
        raise cuca.ConfigError("--raw has no system message")
    if raw and image_files:
        raise cuca.ConfigError("--raw takes no --image: the chat template gives an image its place")
    images = [read_image(path) for path in image_files or ()]
    if sys.stdin is not None and not sys.stdin.isatty():
        piped = read_piped(required=wait or prompt is None)
        prompt = "\n\n".join(part for part in (prompt, piped) if part)
    if (prompt == "" and not images) or (prompt is None and (raw or as_json)):
        raise cuca.ConfigError("give a prompt, as an argument or as piped input")

    with _loaded(flags, ray, stages or 1) as model:
        history = [] if system is None else [{"role": "system", "content": system}]
        if prompt is None:
            typed = None if no_history else cache_dir(model.config) / "chat-history"
            return Chat(model, history, options, images).run(typed)
        if raw:
            stream = model.complete_stream(prompt, **options)
        else:
            stream = model.chat_stream([*history, user_message(prompt, images)], **options)
        reply = show_reply(stream, quiet=as_json)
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


@contextmanager
def _loaded(flags: ModelFlags, ray: str | None, stages: int) -> Iterator[cuca.BlockingModel]:
    with cluster(ray, flags.config(), stages):
        with progress_bars() as on_progress:
            config = flags.config(on_progress=on_progress)
            if ray is None:
                model = cuca.load(config)
            else:
                from cuca.ray import load

                model = load(config, stages=stages)
        # Even after Ctrl-C, workers are ended before the cluster is left.
        with model if ray is None else closing(model):
            yield model
