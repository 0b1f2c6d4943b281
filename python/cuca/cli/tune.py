"""`cuca tune`: the fastest tiles for this very card."""

from __future__ import annotations

import os

import cuca
from cuca.cli.flags import CacheDirFlag, DeviceFlag, Json, parse_devices
from cuca.cli.output import print_json, print_table, printable, progress_bars


def command(
    device: DeviceFlag = None, cache_dir: CacheDirFlag = None, as_json: Json = False
) -> None:
    """Time other tile sizes on a GPU, and keep the fastest. Nobody needs to."""
    from cuca.verify.tune import tune

    chosen = parse_devices(device or os.environ.get("CUCA_LOCAL_DEVICE") or "auto")
    with progress_bars() as on_progress:
        chosen = cuca.best_device() if chosen == "auto" else chosen
        config = cuca.LocalModelConfig(device=chosen, cache_dir=cache_dir)
        record = tune(config, lambda done, total: on_progress(cuca.Progress("tune", done, total)))
    if as_json:
        return print_json(record)
    times: dict[str, list[float]] = {}
    for trial in record["trials"]:
        if trial["outcome"] in ("start", "kept"):
            times.setdefault(trial["job"], []).append(1000 * trial["seconds"])
    print(printable(f"{record['device']} ({record['card']}), at the level {record['level']}"))
    print_table(
        ["WORK", "BEFORE", "NOW", "GAIN"],
        [
            [job, f"{ms[0]:.3g} ms", f"{ms[-1]:.3g} ms", f"{ms[0] / ms[-1] - 1:.0%}"]
            for job, ms in times.items()
        ],
    )
