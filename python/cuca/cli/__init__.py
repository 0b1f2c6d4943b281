"""The `cuca` command. Each name in `COMMANDS` is a module here, with a function `command`."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import cuca
from cuca._runtime import is_installed
from cuca.cli.flags import expand_groups, respell
from cuca.cli.output import print_error
from cuca.device import GPU_BACKENDS

COMMANDS: tuple[str, ...] = (
    # One a line, in the order of `cuca --help`.
    "run",
    "serve",
    "batch",
    "embed",
    "perplexity",
    "devices",
    "plan",
    "verify",
    "tune",
    "pull",
    "list",
    "show",
    "rm",
    "convert",
    "bench",
)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command and exits. An error is one line on stderr."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        status = _app()(respell(arguments) or ["--help"], "cuca", standalone_mode=False)
    except typer.TyperException as error:
        print_error(error.format_message())
        status = error.exit_code
    except (cuca.CucaError, OSError) as error:
        print_error(error)
        status = 1
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    sys.exit(status or 0)


def _app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name in COMMANDS:
        app.command(name)(expand_groups(importlib.import_module(f"cuca.cli.{name}").command))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        installed = ["cpu", *filter(is_installed, GPU_BACKENDS)]
        print(f"cuca {cuca.__version__} (backends: {', '.join(installed)})")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run GGUF language models on the CPU or any GPU."""
