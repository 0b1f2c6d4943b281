"""`cuca devices`."""

from __future__ import annotations

import cuca
from cuca.cli.flags import Json
from cuca.cli.output import print_json, print_table, size


def command(as_json: Json = False) -> None:
    """List devices and backends, and why any cannot be used."""
    devices, backends = cuca.devices(), cuca.backends()
    if as_json:
        return print_json(
            {
                "version": cuca.__version__,
                "devices": [vars(info) for info in devices],
                "backends": [vars(info) for info in backends],
            }
        )
    print_table(
        ["DEVICE", "NAME", "KIND", "TOTAL", "FREE", "DRIVER", "KERNELS"],
        [
            [
                *(d.device, d.name, d.kind, size(d.total_memory), size(d.free_memory), d.driver),
                f"{d.level} ({d.profile})" if d.level else "-",
            ]
            for d in devices
        ],
    )
    print()
    states = [[each.name, each.problem or "ready"] for each in backends]
    explained = {each.name for each in backends if each.problem}
    states += [
        [str(d.device), d.problem]
        for d in devices
        if d.problem and d.device.backend not in explained
    ]
    states += [[str(d.device), f"slower kernels, since {d.setback}"] for d in devices if d.setback]
    print_table(["BACKEND", "STATE"], states)
