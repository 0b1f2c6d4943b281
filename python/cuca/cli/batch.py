"""`cuca batch`: a table or a file of requests in, and a file of answers out."""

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
from cuca.cli.cluster_flags import RayFlag, ReplicasFlag, StagesFlag, check_cluster_flags, cluster
from cuca.cli.flags import Json, ModelFlags, RequestFlags, files_read
from cuca.cli.output import note, print_json, progress_bars, showing_log
from cuca.cli.table_flags import TableFlags
from cuca.sources.cache import refuse_to_replace

if TYPE_CHECKING:
    from cuca.batch import Job, Settings, Tally

_NOTE_EVERY_S = 10  # where stderr is not a terminal


def command(
    flags: ModelFlags,
    request: RequestFlags,
    table: TableFlags,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="The same command resumes its job.")
    ],
    requests: Annotated[
        Path | None,
        Argument(metavar="IN", help="A table, with --prompt, or OpenAI's batch format."),
    ] = None,
    ray: RayFlag = None,
    replicas: ReplicasFlag = None,
    stages: StagesFlag = None,
    as_json: Json = False,
) -> None:
    """Answer each row of a table or a file of requests, here or on a Ray cluster."""
    from cuca.batch import Job, Settings, check_has_valid_row
    from cuca.batch.tables import TableJob, journal_of
    from cuca.protocols.service import checked_defaults

    if flags.model is not None and requests is None and flags.source is not None:
        requests, flags = Path(flags.source), replace(flags, source=None)
    if requests is None:
        raise cuca.ConfigError("name a model and an input file")
    check_cluster_flags(ray, stages, replicas)
    config = flags.config()
    options = checked_defaults(request.options(), config)
    inputs = [str(requests), *files_read(flags, request), *table.files()]
    refuse_to_replace(output, inputs)
    if table.prompt is None:
        table.check_unused(requests, output)
        check_has_valid_row(requests)
        prompt, results = None, output
    else:
        with showing_log():
            prompt, results = table.read(requests, output), journal_of(output)
        refuse_to_replace(results, inputs)
    with progress_bars() as on_progress:
        if prompt is None:
            settings = Settings.of(config, options, on_progress)
            job = Job(requests, output, settings)
        else:
            task = table.task(config, options, on_progress)
            settings = Settings.of(config, options | task.options, on_progress)
            job = TableJob(prompt, task, output, settings)
    with closing(job):
        tally = job.tally
        if tally.resumed:
            note(f"Resuming: {tally.resumed} of {tally.total} rows are already in {results}")
        context = config.context_length if isinstance(config.context_length, int) else None
        if job.has_work(context) and ray is None:
            asyncio.run(_run_here(job, config, settings))
        elif job.has_work(context) and ray is not None:
            with cluster(ray, config, stages, replicas):
                asyncio.run(_run_on_ray(job, config, settings, replicas or 1, stages))
        if isinstance(job, TableJob):
            with showing_log():
                job.write(table.text_options().delimiter)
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
            at_once = requests_at_once(config, model.placement.max_sequences)
            await job.run(service.answer, at_once, model.context_length, on_row)


async def _run_on_ray(
    job: Job, config: cuca.LocalModelConfig, settings: Settings, replicas: int, stages: int | None
) -> None:
    from cuca.ray.pool import Pool

    async with Pool(config, settings.defaults, replicas, note, settings.weights, stages) as pool:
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
