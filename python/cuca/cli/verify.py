"""`cuca verify`: does this device compute what the CPU does?"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import cuca
from cuca.cli.flags import CacheDirFlag, DeviceFlag, Json, parse_devices
from cuca.cli.output import note, print_error, print_json, printable, progress_bars

if TYPE_CHECKING:
    from cuca.verify.compare import Check


def command(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="Check this model, not the built-in ones.")
    ] = None,
    device: DeviceFlag = None,
    kernels: Annotated[
        str, Option("--kernels", metavar="KERNELS", help="tuned or burn.")
    ] = "tuned",
    only: Annotated[
        str, Option("--only", metavar="TEXT", help="The built-in checks whose name holds TEXT.")
    ] = "",
    cache_dir: CacheDirFlag = None,
    as_json: Json = False,
) -> None:
    """Compare a device's results with the CPU's."""
    from cuca.verify.suite import verify

    if model is not None and only:
        raise cuca.ConfigError("--only chooses among the built-in checks: leave MODEL out")

    def show(check: Check) -> None:
        error = "-" if check.error is None else f"{check.error:.1e}"
        line = f"{'ok  ' if check.passed else 'FAIL'} {check.name:28} error {error}"
        if check.top1_agreement is not None:
            line += f", top-1 agreement {check.top1_agreement:.0%}"
        line += f", first at {check.difference}" if check.difference else ""
        note(line) if as_json else print(printable(line), flush=True)

    fields: dict[str, Any] = {} if model is None else {"source": model}
    fields |= {"device": parse_devices(device), "kernels": kernels, "cache_dir": cache_dir}
    with progress_bars() as on_progress:
        config = cuca.LocalModelConfig(**fields, on_progress=on_progress)
        record = verify(config, model is not None, only, show)
    failed = [check for check in record.checks if not check.passed]
    if as_json:
        print_json(record.to_json())
    else:
        count = len(record.checks)
        where = f"{record.device} ({record.card}, {record.driver})"
        print(printable(f"{count - len(failed)} of {count} checks pass on {where}"))
    if failed:
        print_error(f"`{record.device}` first differs in {failed[0].name}: {failed[0].difference}")
        raise Exit(1)
