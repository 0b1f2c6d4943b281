"""`cuca batch`: a file of requests to a file of answers."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import cuca
from cuca import sources
from cuca.cli.flags import Json, ModelFlags, RequestFlags, files_read
from cuca.cli.output import note, print_json, progress_bars, showing_log
from cuca.sources.cache import refuse_to_replace

if TYPE_CHECKING:
    from cuca.batch import Job, Settings, Tally

_NOTE_EVERY_S = 10  # where stderr is not a terminal


def command(
    flags: ModelFlags,
    request: RequestFlags,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.jsonl", help="If it exists, the job resumes.")
    ],
    requests: Annotated[
        Path | None, Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")
    ] = None,
    ray: Annotated[
        str | None, Option("--ray", metavar="ADDRESS", help="A Ray cluster, or local to start one.")
    ] = None,
    replicas: Annotated[
        int | None, Option("--replicas", metavar="N", min=1, help="Copies of the model, on Ray.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Answer a file of requests, on this machine or on a Ray cluster."""
    from cuca.batch import Job, Settings, check_has_valid_row
    from cuca.protocols.service import checked_defaults

    if flags.model is not None and requests is None and flags.source is not None:
        requests, flags = Path(flags.source), replace(flags, source=None)
    if requests is None:
        raise cuca.ConfigError("name a model and a file of requests")
    if replicas is not None and ray is None:
        raise cuca.ConfigError("--replicas needs --ray")
    config = flags.config()
    options = checked_defaults(request.options(), config)
    refuse_to_replace(output, [requests, *files_read(flags, request)])
    check_has_valid_row(requests)
    with progress_bars() as on_progress:
        settings = Settings.of(config, options, on_progress)
    with closing(Job(requests, output, settings)) as job:
        tally = job.tally
        if tally.resumed:
            note(f"Resuming: {tally.resumed} of {tally.total} rows are already in {output}")
        context = config.context_length if isinstance(config.context_length, int) else None
        if job.has_work(context) and ray is None:
            asyncio.run(_run_here(job, config, settings))
        elif job.has_work(context) and ray is not None:
            from cuca.ray.cluster import connected

            with connected(ray):
                asyncio.run(_run_on_ray(job, config, settings, replicas or 1))
    note(f"{tally.done} rows are in {output}, {tally.failed} of them errors")
    if as_json:
        print_json(asdict(tally))
    if tally.failed == tally.total:
        raise cuca.CucaError(f"every row failed: {output} has the causes")


async def _run_here(job: Job, config: cuca.LocalModelConfig, settings: Settings) -> None:
    from cuca.protocols.service import ModelService, requests_at_once

    with progress_bars() as on_progress:
        model = await cuca.LocalModel.load(replace(config, on_progress=on_progress))
    async with model:
        sources.confirm_identity(config, settings.weights)
        service = ModelService(model, defaults=settings.defaults)
        with _row_progress(job.tally) as on_row:
            await job.run(service.answer, requests_at_once(config), model.context_length, on_row)


async def _run_on_ray(
    job: Job, config: cuca.LocalModelConfig, settings: Settings, replicas: int
) -> None:
    from cuca.ray.pool import Pool

    async with Pool(config, settings.defaults, replicas, note, settings.weights) as pool:
        context_length = await pool.context_length()
        with _row_progress(job.tally) as on_row:
            await job.run(pool.answer, pool.capacity, context_length, on_row)


@contextmanager
def _row_progress(start: Tally) -> Iterator[Callable[[Tally], None]]:
    from rich import progress
    from rich.console import Console

    terminal, noted = sys.stderr.isatty(), time.monotonic()
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("rows, {task.fields[failed]} errors"),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not terminal,
    )
    task = bar.add_task("", total=start.total, completed=start.done, failed=start.failed)

    def update(tally: Tally) -> None:
        nonlocal noted
        if terminal:
            bar.update(task, completed=tally.done, failed=tally.failed)
        elif time.monotonic() > noted + _NOTE_EVERY_S:
            noted = time.monotonic()
            note(f"{tally.done} of {tally.total} rows, {tally.failed} errors")

    with showing_log(), bar:
        yield update
