"""`cuca serve`: models behind OpenAI's, Anthropic's and Ollama's HTTP APIs."""

from __future__ import annotations

import asyncio
import gc
import logging
import math
import os
import socket
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, cast

from typer import Argument, Option

import cuca
from cuca._extras import require
from cuca.cli.cluster_flags import RayFlag, ReplicasFlag, StagesFlag, check_cluster_flags, cluster
from cuca.cli.flags import ModelFlags, RequestFlags, decoded
from cuca.cli.output import note, progress_bars


def command(
    flags: ModelFlags,
    request: RequestFlags,
    more: Annotated[
        list[str] | None,
        Argument(metavar="MODEL", help="Several, or none for all that `cuca list` shows."),
    ] = None,
    file: Annotated[
        Path | None,
        Option("--config", metavar="FILE", help="TOML: models' names and their own settings."),
    ] = None,
    idle_timeout: Annotated[
        str | None,
        Option(
            "--idle-timeout",
            metavar="TIME",
            help="Unload a model after this, such as 90s or 1h; -1 is never. "
            "By default 5m, or never for a single model.",
        ),
    ] = None,
    host: Annotated[str, Option("--host", metavar="ADDRESS", help="To listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option("--port", metavar="N", min=0, max=65535, help="0 takes a free one.")
    ] = 8000,
    api_keys: Annotated[
        list[str] | None,
        Option(
            "--api-key",
            metavar="KEY",
            help="What clients must send, or @FILE. Repeatable. By default $CUCA_API_KEY.",
        ),
    ] = None,
    key_files: Annotated[
        list[Path] | None,
        Option("--api-key-file", metavar="FILE", help="Keys, one a line. Repeatable."),
    ] = None,
    name: Annotated[
        str | None, Option("--name", "--alias", metavar="NAME", help="The model's, in answers.")
    ] = None,
    hosts: Annotated[
        list[str] | None,
        Option("--allow-host", metavar="NAME", help="A name that the server goes by. Repeatable."),
    ] = None,
    origins: Annotated[
        list[str] | None,
        Option("--allow-origin", metavar="URL", help="A site whose pages may call. Repeatable."),
    ] = None,
    max_body_bytes: Annotated[
        int, Option("--max-body-bytes", metavar="N", min=1, help="The largest request.")
    ] = 16 << 20,
    drain_seconds: Annotated[
        int, Option("--drain-seconds", metavar="N", min=0, help="How long to finish, on SIGTERM.")
    ] = 120,
    ray: RayFlag = None,
    stages: StagesFlag = None,
    replicas: ReplicasFlag = None,
) -> None:
    """Serve models to OpenAI, Anthropic and Ollama clients."""
    require("server", "uvicorn", "httptools")
    from cuca.cli.serve_settings import read_settings
    from cuca.protocols.service import Service
    from cuca.server.access import Access, address_of
    from cuca.server.app import application
    from cuca.server.catalog import Catalog, on_this_machine
    from cuca.server.models import Models
    from cuca.server.running import Server

    # A wrong flag is reported before the port is taken.
    check_cluster_flags(ray, stages, replicas)
    settings = read_settings(flags, request, more or (), file, name, idle_timeout)
    if ray is not None and (len(settings.named) != 1 or settings.named[0].idle_s != math.inf):
        raise cuca.ConfigError("--ray serves one MODEL, and keeps it loaded: no --idle-timeout")
    access = Access.of(
        _keys(api_keys or [], key_files or []), [host, *(hosts or ())], origins or ()
    )

    async def listen(
        listener: socket.socket, service: Service, names: str, context: int | None
    ) -> None:
        logging.getLogger("cuca").addHandler(logging.StreamHandler())
        bound, bound_port = listener.getsockname()[:2]
        url = f"http://{f'[{bound}]' if ':' in bound else bound}:{bound_port}"
        ready = f"Serving {names or 'no model yet (see `cuca pull`)'} at {url}/v1"
        ready += f", with a context of {context}" * bool(context) + f". Chat at {url}/"
        server = Server(application(service, access, max_body_bytes, replicas or 1), drain_seconds)
        await server.serve_on(listener, lambda: note(ready))

    async def serve(listener: socket.socket, catalog: Catalog) -> None:
        models = Models(catalog, cast(int | None, settings.common.config.memory_limit))
        try:
            with progress_bars() as on_progress:
                context = await models.start(on_progress)
            names = ", ".join(entry.name for entry in catalog.entries)
            await listen(listener, models, names, context)
        finally:
            await models.pool.close()

    with _bind(host, port) as listener:
        address = address_of(listener.getsockname()[0])
        if not access.keys and not (address and address.is_loopback):
            note(
                f"warning: anyone who can reach {host} can use the model, as there is no --api-key"
            )
        if ray is not None:
            from cuca.ray.serve import staged_service

            entry = settings.named[0]
            with cluster(ray, entry.config, stages or 1, replicas), ExitStack() as loaded:
                with progress_bars() as on_progress:
                    staged = staged_service(entry, stages or 1, replicas or 1, on_progress)
                    router, context = loaded.enter_context(staged)
                return asyncio.run(listen(listener, router, router.name, context))
        with progress_bars() as on_progress:
            named = [entry.fetched(on_progress) for entry in settings.named]
        for entry in named if len(named) > 1 else ():
            if entry.problem:
                note(f"warning: `{entry.name}` cannot be loaded: {entry.problem}")
        # Each load and unload collects cycles, which need not search the imported modules.
        gc.collect()
        gc.freeze()
        asyncio.run(serve(listener, Catalog(named or partial(on_this_machine, settings.common))))


def _keys(given: list[str], files: list[Path]) -> list[str] | None:
    """A file has a key on each line that is neither blank nor a `#` comment."""
    keys = [key for key in given if not key.startswith("@")]
    for path in (*files, *(Path(key[1:]) for key in given if key.startswith("@"))):
        lines = map(str.strip, decoded(path.expanduser().read_bytes()).splitlines())
        if not (listed := [line for line in lines if line and not line.startswith("#")]):
            raise cuca.ConfigError(f"{path} holds no API key")
        keys += listed
    return keys or ([key] if (key := os.environ.get("CUCA_API_KEY")) else None)


def _bind(host: str, port: int) -> socket.socket:
    """Before the load, so that a port in use is reported at once."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    try:
        if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):  # On Windows it would share a busy port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise cuca.ConfigError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener
